//! The shape of a ConnectX card's receive rings. Linux works it out again from the same figures and
//! pins that much, so these rules are part of its ABI.

use super::layout::SEGMENT_SIZE;
use crate::{Quantity, Result};

/// One ring of equal entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingGeometry {
    /// Log2 of the number of entries.
    pub log_entries: u8,
    /// Log2 of an entry's size in bytes.
    pub log_stride: u8,
    /// Where the ring starts in its buffer.
    pub offset: usize,
}

impl RingGeometry {
    /// The smallest for that many entries of that size.
    pub(crate) fn new(entries: u32, entry_bytes: usize) -> Self {
        let log_entries = entries.next_power_of_two().ilog2() as u8;
        Self { log_entries, log_stride: entry_bytes.next_power_of_two().ilog2() as u8, offset: 0 }
    }

    /// The number of entries.
    pub fn entries(&self) -> u32 {
        1 << self.log_entries
    }

    /// An entry's size in bytes.
    pub fn stride(&self) -> usize {
        1 << self.log_stride
    }

    /// How many 16-byte segments an entry holds.
    pub fn segments(&self) -> u32 {
        (self.stride() / SEGMENT_SIZE) as u32
    }

    /// The ring's size in bytes.
    pub fn bytes(&self) -> usize {
        self.stride() << self.log_entries
    }
}

/// The ring of a shared receive queue. One entry is always spare, and each starts with a link.
pub fn srq_geometry(depth: u32, sges: u32) -> Result<RingGeometry> {
    // A link has 16 bits.
    Quantity::SrqDepth.at_most(depth, u16::MAX)?;
    Quantity::RecvSges.at_most(sges, 64u32)?;
    Ok(RingGeometry::new(depth + 1, (1 + sges.max(1) as usize) * SEGMENT_SIZE))
}
