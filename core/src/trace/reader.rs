//! Reading a trace file.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;
use core::time::Duration;

use serde::Deserialize;

use super::{Channel, Event, FORMAT, Record, Space, VERSION};
use crate::hal::BusAddr;

/// Reads a trace file, one line at a time.
///
/// It passes over blank lines and keys that it does not know. A last line that its writer did not
/// finish is no error: [`finish`](Self::finish) reports it.
///
/// ```
/// use bareverbs::trace::{Ending, Reader, Timeline};
///
/// let file = r#"{"format":"bareverbs-trace","version":1,"ns":0,"card":1,"event":"start"}
/// {"ns":0,"card":1,"event":"identity","family":"mlx4","vendor":5555,"device":4099}
/// {"ns":1500,"card":1,"event":"doorbell","bar":2,"offset":524308,"data":"00004800"}
/// {"ns":1500,"card":1,"ev"#;
///
/// let (mut reader, mut timeline, mut text) = (Reader::new(), Timeline::new(), String::new());
/// for line in file.lines() {
///     if let Some(record) = reader.read(line.as_bytes())? {
///         text = timeline.explain(&record).to_string();
///     }
/// }
/// assert!(text.ends_with("SendDoorbell QPN=0x48"));
/// assert_eq!(reader.finish()?, Ending::CutShort);
/// # Ok::<(), bareverbs::trace::ReadError>(())
/// ```
#[derive(Debug, Default)]
pub struct Reader {
    line: u64,
    has_header: bool,
    /// The cards that have started and not ended.
    open: BTreeSet<u32>,
    /// The last line, if it was no JSON. That is an error only if another follows it.
    torn: Option<u64>,
    /// What the last record borrows.
    bytes: [Vec<u8>; 2],
}

/// How a trace file ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// Every card was closed.
    Whole,
    /// Its writer was killed, or is still running. All before that has been read.
    CutShort,
}

/// Why a trace file cannot be read. Lines count from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum ReadError {
    /// It does not start as a trace does.
    #[error("this is no trace: it does not start with a line that has \"format\":\"{FORMAT}\"")]
    NotATrace,
    /// A later release has written it.
    #[error(
        "this trace has format version {version}, and this release reads up to version {VERSION}; \
         use a newer bareverbs"
    )]
    Newer { version: u64 },
    /// A line before the last is no JSON object.
    #[error("line {line} is not one whole JSON object")]
    Syntax { line: u64 },
    /// A record has a value of the wrong type, a number out of range, or one key twice.
    #[error("line {line} has a value of the wrong type or range, or has a key twice")]
    Value { line: u64 },
    /// A record lacks a key, or has a wrong value for it.
    #[error("line {line}: `{key}` is missing or is not {expected}")]
    Key { line: u64, key: &'static str, expected: &'static str },
    /// A line has more than [`Reader::MAX_LINE`] bytes, or too many brackets, or too high a card.
    #[error("line {line} is past the limit of {limit} {what}")]
    TooLarge { line: u64, what: &'static str, limit: usize },
}

/// It bounds the parser's recursion in keys that it passes over.
const MAX_BRACKETS: usize = 64;

impl Reader {
    /// The most bytes in a line: 64 KiB.
    pub const MAX_LINE: usize = 1 << 16;
    /// The highest number of a card.
    pub const MAX_CARDS: usize = 1 << 12;

    /// A reader that is before the first line.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads the next line, with or without its newline. It gives `None` for one that is blank or
    /// unfinished.
    pub fn read<'a>(&'a mut self, line: &'a [u8]) -> Result<Option<Record<'a>>, ReadError> {
        self.line += 1;
        // A machine that crashed may leave zeros in place of a file's end.
        let text = &line[..line.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)];
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
        if text.is_empty() {
            return Ok(None);
        }
        self.torn.take().map_or(Ok(()), |line| Err(ReadError::Syntax { line }))?;
        let line = self.line;
        let too_large = |what, limit| match self.has_header {
            true => Err(ReadError::TooLarge { line, what, limit }),
            false => Err(ReadError::NotATrace),
        };
        if text.len() > Self::MAX_LINE {
            return too_large("bytes", Self::MAX_LINE);
        } else if text.iter().filter(|byte| b"[{".contains(byte)).count() > MAX_BRACKETS {
            return too_large("brackets", MAX_BRACKETS);
        }
        // The version comes before all else, since a newer one may change all else.
        match parse::<Header<'_>>(text) {
            Some(Header { format: Some(FORMAT) }) => match parse(text) {
                None | Some(Version { version: 0 }) => {
                    return Err(missing(line, "version", "a whole number from 1"));
                }
                Some(Version { version }) if version > u64::from(VERSION) => {
                    return Err(ReadError::Newer { version });
                }
                _ => self.has_header = true,
            },
            None if !self.has_header
                && text.windows(FORMAT.len()).any(|it| it == FORMAT.as_bytes()) =>
            {
                return Err(ReadError::Syntax { line });
            }
            _ if !self.has_header => return Err(ReadError::NotATrace),
            Some(_) => {}
            None => {
                self.torn = Some(line);
                return Ok(None);
            }
        }
        let common: Common<'_> = parse(text).ok_or(ReadError::Value { line })?;
        let time = Duration::from_nanos(common.ns.ok_or(missing(line, "ns", "a number"))?);
        let card = common.card.ok_or(missing(line, "card", "a number"))?;
        if card > Self::MAX_CARDS as u32 {
            return Err(ReadError::TooLarge { line, what: "cards", limit: Self::MAX_CARDS });
        }
        let is_plain = |name: &&str| {
            let mut letters = name.bytes();
            (1..=32).contains(&name.len())
                && letters.all(|c| c.is_ascii_alphanumeric() || c == b'_')
        };
        let plain = "a name of up to 32 letters, digits and underscores";
        let name = common.event.filter(is_plain).ok_or(missing(line, "event", plain))?;
        let event = event(name, text, line, &mut self.bytes)?;
        match event {
            Event::Start => self.open.insert(card),
            Event::End => self.open.remove(&card),
            _ => false,
        };
        Ok(Some(Record { time, card, event }))
    }

    /// Says how the file ended, after its last line.
    pub fn finish(self) -> Result<Ending, ReadError> {
        match self.has_header {
            false => Err(ReadError::NotATrace),
            true if self.torn.is_none() && self.open.is_empty() => Ok(Ending::Whole),
            true => Ok(Ending::CutShort),
        }
    }
}

fn parse<'a, T: Deserialize<'a>>(text: &'a [u8]) -> Option<T> {
    serde_json_core::from_slice(text).ok().map(|(value, _)| value)
}

fn missing(line: u64, key: &'static str, expected: &'static str) -> ReadError {
    ReadError::Key { line, key, expected }
}

#[derive(Deserialize)]
struct Header<'a> {
    format: Option<&'a str>,
}

#[derive(Deserialize)]
struct Version {
    version: u64,
}

#[derive(Deserialize)]
struct Common<'a> {
    ns: Option<u64>,
    card: Option<u32>,
    event: Option<&'a str>,
}

/// The keys of all the events that this release knows.
#[derive(Deserialize)]
struct Keys<'a> {
    family: Option<&'a str>,
    vendor: Option<u16>,
    device: Option<u16>,
    bar: Option<u8>,
    offset: Option<u64>,
    data: Option<&'a str>,
    channel: Option<&'a str>,
    opcode: Option<u16>,
    status: Option<u16>,
    message: Option<&'a str>,
    mailbox: Option<&'a str>,
    address: Option<&'a str>,
    size: Option<u64>,
}

fn event<'a>(
    name: &'a str,
    text: &'a [u8],
    line: u64,
    [first, second]: &'a mut [Vec<u8>; 2],
) -> Result<Event<'a>, ReadError> {
    // An unknown event may use these keys for other things, so only a known one looks at them.
    let keys = parse::<Keys<'_>>(text);
    let keys = || keys.as_ref().ok_or(ReadError::Value { line });
    macro_rules! number {
        ($key:ident) => {
            keys()?.$key.ok_or(missing(line, stringify!($key), "a number"))?
        };
    }
    macro_rules! bytes {
        ($key:ident, $room:ident) => {{
            let bytes = keys()?.$key.and_then(|digits| hex::decode(digits).ok());
            *$room = bytes.ok_or(missing(line, stringify!($key), "bytes in hex"))?;
            &$room[..]
        }};
    }
    let address = || {
        let digits = keys()?.address.and_then(|text| text.strip_prefix("0x"));
        let address = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
        address.map(BusAddr).ok_or(missing(line, "address", "0x and hex digits"))
    };
    let granted = || keys()?.address.map(|_| address()).transpose();
    Ok(match name {
        "start" => Event::Start,
        "end" => Event::End,
        "identity" => {
            let family = keys()?.family.and_then(|name| name.parse().ok());
            Event::Identity { family, vendor: number!(vendor), device: number!(device) }
        }
        "read" | "write" | "doorbell" | "config_read" | "config_write" => {
            let (offset, data) = (number!(offset), bytes!(data, first));
            match name {
                "config_read" => Event::Read { space: Space::Config, offset, data },
                "config_write" => Event::Write { space: Space::Config, offset, data },
                "read" => Event::Read { space: Space::Bar(number!(bar)), offset, data },
                "write" => Event::Write { space: Space::Bar(number!(bar)), offset, data },
                _ => Event::Doorbell { bar: number!(bar), offset, data },
            }
        }
        "command" | "reply" => {
            let channel = keys()?.channel.ok_or(missing(line, "channel", "a string"))?;
            let known = [Channel::Register, Channel::Window, Channel::Queue];
            let Some(channel) = known.into_iter().find(|known| known.name() == channel) else {
                return Ok(Event::Unknown { name });
            };
            let (message, mailbox) = (bytes!(message, first), bytes!(mailbox, second));
            let opcode = number!(opcode);
            match name {
                "command" => Event::Command { channel, opcode, message, mailbox },
                _ => Event::Reply { channel, opcode, status: number!(status), message, mailbox },
            }
        }
        "alloc" => Event::Alloc { address: granted()?, size: number!(size) },
        "map" => Event::Map { address: granted()?, size: number!(size) },
        "free" => Event::Free { address: address()?, size: number!(size) },
        "unmap" => Event::Unmap { address: address()?, size: number!(size) },
        _ => Event::Unknown { name },
    })
}
