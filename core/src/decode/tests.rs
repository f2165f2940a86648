use std::string::{String, ToString};
use std::vec::Vec;
use std::{fs, vec};

use super::*;

/// Bytes from a fixed seed. Small values are common, so that sizes and opcodes often make sense.
fn noise(seed: &mut u64, size: usize) -> Vec<u8> {
    let mut next = || {
        *seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (*seed >> 56) as u8 >> (*seed >> 40 & 7)
    };
    (0..size).map(|_| next()).collect()
}

/// Copies the bits that `part`'s fields show back to where they came from.
fn rebuild(part: Part<'_>, order: ByteOrder, into: &mut [u8]) {
    for field in part.fields() {
        let (to, shift) =
            (&mut into[field.offset()..][..field.size()], field.mask().trailing_zeros());
        let mut bytes = match field.value() {
            Value::Flag(set) => (u64::from(set) << shift).to_le_bytes().to_vec(),
            Value::Number(number) | Value::Code(number, _) => {
                (number << shift).to_le_bytes().to_vec()
            }
            Value::Bytes(bytes) => bytes.to_vec(),
            Value::Gid(gid) => gid.0.to_vec(),
            Value::Layout(nested) => {
                rebuild(nested, order, into);
                continue;
            }
        };
        bytes.truncate(to.len());
        if order == ByteOrder::Big && field.mask() != 0 {
            bytes.reverse();
        }
        to.iter_mut().zip(bytes).for_each(|(to, from)| *to |= from);
    }
}

#[test]
fn every_bit_of_any_input_is_shown() {
    let mut seed = 1;
    for decoder in Decoder::all() {
        let rounds = if decoder.description().is_some() { 12 } else { 1 };
        let mut accepted = 0;
        for size in [7, 16, 48, 64, 128, 192, 576, 1024].repeat(rounds) {
            let mut bytes = noise(&mut seed, size);
            // Counts of 32 bits are seldom small enough by chance.
            if accepted == 0 {
                bytes[size / 64..].fill(0);
            }
            let Ok(decoded) = decoder.decode(&bytes) else { continue };
            let (mut rebuilt, mut end) = (vec![0; size], 0);
            for part in decoded.parts() {
                assert_eq!(part.offset(), end, "{decoder:?}");
                end += part.bytes().len();
                if part.fields().next().is_none() {
                    rebuilt[part.offset()..end].copy_from_slice(part.bytes());
                }
                rebuild(part, decoder.order(), &mut rebuilt);
                for (offset, bits) in part.unknown_bits() {
                    assert_eq!(rebuilt[offset] & bits, 0, "{decoder:?}");
                    rebuilt[offset] |= bits;
                }
            }
            assert_eq!((rebuilt, end), (bytes, size), "{decoder:?}");
            accepted += 1;
        }
        assert_ne!(accepted, 0, "{decoder:?}");
    }
}

#[test]
fn every_declared_layout_has_a_decoder() {
    let mut checked = 0;
    for &family in Family::ALL.iter().filter(|family| family.is_built()) {
        let own = ["src/families/", family.name()].concat();
        let shares = fs::read_to_string([&own, "/decode.rs"].concat()).unwrap().contains("hcr::");
        let folders = [&*own].into_iter().chain(shares.then_some("src/families/hcr"));
        let files = folders.filter_map(|it| fs::read_dir([it, "/layout"].concat()).ok()).flatten();
        let source: String =
            files.map(|it| fs::read_to_string(it.unwrap().path()).unwrap()).collect();
        let declared =
            source.lines().filter_map(|it| it.trim().strip_prefix("pub struct ")?.split_once('['));
        for (name, _) in declared {
            assert!(Decoder::new(family, name).is_ok(), "{family} {name}");
            checked += 1;
        }
    }
    assert!(checked > 20);
}

/// One line for each part of the bytes that `hex` has in their order.
#[cfg(feature = "alloc")]
pub(crate) fn lines(family: Family, name: &str, hex: &str) -> Result<Vec<String>, Error> {
    let dump = Dump::read_as(hex, ByteOrder::Big).unwrap();
    let decoded = Decoder::new(family, name)?.decode(dump.bytes())?;
    Ok(decoded.parts().map(|part| part.to_string()).collect())
}

#[test]
fn a_refusal_names_its_cause() {
    let decoder = Decoder::all().next().unwrap();
    assert_eq!(decoder.decode(&[]).unwrap_err(), Error::Empty);
    assert!(matches!(decoder.decode(&vec![0; MAX_BYTES + 1]), Err(Error::TooLong { .. })));
    assert!(Decoder::new(decoder.family(), "nothing").unwrap_err().to_string().contains(" cqe, "));
    assert_eq!(
        (" BNXT-re".parse(), "mlx6".parse::<Family>()),
        (Ok(Family::BnxtRe), Err(Error::UnknownFamily))
    );
}
