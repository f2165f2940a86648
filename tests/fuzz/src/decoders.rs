//! Bytes and text that users paste, or that peers send.

use std::fmt::{self, Write};

use bareverbs::decode::{Decoder, Dump};
use bareverbs::layout::ByteOrder;
use bareverbs::trace::{ReadError, Reader, Timeline};
use bareverbs::{Endpoint, Family, exchange};
use bareverbs_model::{FaultSpec, Model};

/// Runs a value's `Display`, and keeps nothing.
fn show(value: impl fmt::Display) {
    struct Nowhere;
    impl Write for Nowhere {
        fn write_str(&mut self, _: &str) -> fmt::Result {
            Ok(())
        }
    }
    write!(Nowhere, "{value}").expect("showing fails only if the writer does");
}

/// An input that starts with a byte under 128 is a trace or other text. Any other starts with a
/// decoder's number.
pub fn run(input: &[u8]) {
    match input {
        [high @ (128..), low, bytes @ ..] => {
            let choice = usize::from(u16::from_be_bytes([high - 128, *low]));
            // There are far more layouts than recipes, and less to go wrong in each.
            let fits = |decoder: &Decoder| high % 8 == 0 || decoder.description().is_some();
            let decoders = Vec::from_iter(Decoder::all().filter(fits));
            binary(decoders[choice % decoders.len()], bytes);
        }
        [b'{', ..] => trace(input).unwrap_or_else(show),
        _ => text(&String::from_utf8_lossy(input)),
    }
}

fn binary(decoder: Decoder, bytes: &[u8]) {
    match decoder.decode(bytes) {
        Ok(decoded) => {
            show(decoded);
            let end = decoded.parts().fold(0, |at, part| {
                assert_eq!((part.offset(), part.bytes()), (at, &bytes[at..][..part.bytes().len()]));
                at + part.bytes().len()
            });
            assert_eq!(end, bytes.len(), "{decoder:?} leaves bytes out");
        }
        Err(error) => show(error),
    }
    if let Ok(endpoint) = Endpoint::from_bytes(bytes) {
        assert_eq!(Endpoint::from_bytes(&endpoint.to_bytes()), Ok(endpoint));
    }
}

fn trace(file: &[u8]) -> Result<(), ReadError> {
    let (mut reader, mut timeline) = (Reader::new(), Timeline::new());
    for line in file.split(|&byte| byte == b'\n') {
        if let Some(record) = reader.read(line)? {
            show(timeline.explain(&record));
        }
    }
    reader.finish().map(drop)
}

/// What has been read from text is read again from how it is shown.
fn both_ways<T>(text: &str)
where
    T: std::str::FromStr<Err: fmt::Display> + fmt::Display + fmt::Debug + PartialEq,
{
    match text.parse::<T>() {
        Ok(value) => assert_eq!(value.to_string().parse::<T>().ok(), Some(value)),
        Err(error) => show(error),
    }
}

fn text(text: &str) {
    for order in [ByteOrder::Big, ByteOrder::Little] {
        for dump in [Dump::read(text, order), Dump::read_as(text, order)] {
            dump.map_or_else(show, drop);
        }
    }
    both_ways::<Family>(text);
    both_ways::<FaultSpec>(text);
    both_ways::<Model>(text);
    both_ways::<exchange::Address>(text);
}
