//! The stream's wire format, version 1. `docs/stream-format.md` specifies it.

use std::io::{self, ErrorKind};

const MAGIC: [u8; 4] = *b"BVST";
const VERSION: u8 = 1;
/// The least [`Terms::message_bytes`], and so the most that is ever sent inline.
pub const SHORT: usize = 64;

/// What one end takes from the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terms {
    pub window: u16,
    pub message_bytes: u32,
}

/// Why a greeting is refused. Its number is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("it is no bareverbs stream")]
    Foreign = 1,
    #[error("the two ends have different versions of the stream")]
    Version,
    #[error("the window or the message size is impossible")]
    Terms,
    #[error("the server has no room for another connection")]
    Full,
}

impl Terms {
    pub fn are_possible(self) -> bool {
        self.window != 0 && (SHORT as u32..=1 << 30).contains(&self.message_bytes)
    }

    /// The private data of a request, or of its acceptance.
    pub fn greeting(self) -> Vec<u8> {
        [&MAGIC[..], &[VERSION, 0], &self.window.to_be_bytes(), &self.message_bytes.to_be_bytes()]
            .concat()
    }

    pub fn of(greeting: &[u8]) -> Result<Self, Refusal> {
        match greeting.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk::<8>) {
            Some(&[VERSION, _, high, low, ref size @ ..]) => {
                let (window, message_bytes) =
                    (u16::from_be_bytes([high, low]), u32::from_be_bytes(*size));
                Some(Self { window, message_bytes })
                    .filter(|it| it.are_possible())
                    .ok_or(Refusal::Terms)
            }
            Some(_) => Err(Refusal::Version),
            None => Err(Refusal::Foreign),
        }
    }
}

impl Refusal {
    /// The private data of a rejection.
    pub fn data(self) -> Vec<u8> {
        [&MAGIC[..], &[VERSION, self as u8]].concat()
    }

    /// What a server's rejection says, if it is one of a stream.
    pub fn explain(data: &[u8]) -> Option<io::Error> {
        let &[version, reason] = data.strip_prefix(&MAGIC)?.first_chunk()?;
        let known = [Self::Foreign, Self::Version, Self::Terms, Self::Full];
        let why = known.into_iter().find(|&it| it as u8 == reason)?;
        let text =
            format!("the server refused: {why} (it has version {version}, and we have {VERSION})");
        Some(io::Error::new(ErrorKind::ConnectionRefused, text))
    }
}

/// The immediate of each send: flags, and the credits that it returns in the low half.
#[derive(Clone, Copy, Debug)]
pub struct Mark(pub u32);

impl Mark {
    /// Its bytes are a message. That costs a credit, unless it has `END` too.
    pub const DATA: u32 = 1 << 16;
    /// No data follows.
    pub const END: u32 = 1 << 17;
    /// The sender reads no more either, and is about to disconnect.
    pub const CLOSED: u32 = 1 << 18;

    pub fn credits(self) -> u16 {
        self.0 as u16
    }

    pub fn has(self, flag: u32) -> bool {
        self.0 & flag != 0
    }

    pub fn is_known(self) -> bool {
        self.0 < Self::CLOSED << 1 && (self.has(Self::END) || !self.has(Self::CLOSED))
    }
}
