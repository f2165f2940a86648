//! Where each byte goes, and what it must be. `tests/guest/verbs-peer/traffic.c` has the same.
//!
//! Each end exposes one region: a word for each round, then an inbox that the peer writes, then a
//! shelf that the peer reads. A round has its own range in both, with a zero byte on either side.

use core::ops::Range;

/// Odd lengths, so that ranges start unaligned. The last takes two packets at the largest MTU.
const LENGTHS: [usize; ROUNDS] = [1, 61, 1024, 2049, LONGEST];
pub const ROUNDS: usize = 5;
pub const LONGEST: usize = 4099;

pub const INBOX: usize = 64;
pub const SHELF: usize = 8192;
pub const REGION_BYTES: usize = 2 * SHELF;

/// Added to a word's first value, this carries into its upper half.
pub const ADDEND: u64 = 0x0102_0304_f506_0708;

/// Which of the two ends. Their bytes differ, so that an echo fails.
#[derive(Clone, Copy, Debug)]
pub enum Side {
    Server,
    Client,
}

/// How bytes travel.
#[derive(Clone, Copy, Debug)]
pub enum Way {
    Send,
    Write,
    Read,
}

impl Side {
    pub fn other(self) -> Self {
        match self {
            Self::Server => Self::Client,
            Self::Client => Self::Server,
        }
    }

    /// The byte at `index` of those that leave this end in that way.
    pub fn byte(self, way: Way, index: usize) -> u8 {
        let place = (self as u32 * 3 + way as u32) << 16 | index as u32;
        let mixed = place.wrapping_mul(0x9e37_79b1);
        ((mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 24) as u8
    }

    /// What a round's word in this end's region starts as. It ends as the complement.
    pub fn word(self, round: usize) -> u64 {
        0x1122_3344_8899_aa00 + 16 * self as u64 + round as u64
    }
}

/// A round's place in the inbox, on the shelf and among the bytes.
pub fn range(round: usize) -> Range<usize> {
    let start = 1 + LENGTHS[..round].iter().map(|length| length + 1).sum::<usize>();
    start..start + LENGTHS[round]
}
