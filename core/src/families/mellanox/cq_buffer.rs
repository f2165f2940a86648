//! The ring of a completion queue.

use crate::backend::{Dma, DmaBuffer};
use crate::{Error, Quantity, Result};

/// The consumer index has 24 bits, and the owner bit takes one more than the index.
const MAX_ENTRIES: u32 = 1 << 23;

/// Why a driver refuses a resize, and why the firmware does.
pub(crate) const UNFINISHED_RESIZE: Error =
    Error::Invalid("the card never finished this completion queue's last resize");
pub(crate) const TOO_FULL_TO_RESIZE: Error =
    Error::Invalid("the completion queue holds more completions than its new capacity");

/// The ring of a completion queue.
#[derive(Debug)]
pub struct CqBuffer {
    /// Whole pages.
    pub buffer: DmaBuffer,
    /// How many entries it has: a power of two. One stays free, for the marker of a resize.
    pub entries: u32,
}

impl CqBuffer {
    /// A ring for at least `capacity` CQEs of `cqe_bytes` each, all with their `owner` bit set. On
    /// the first pass that means "not written yet".
    pub(crate) fn new(dma: Dma, capacity: u32, cqe_bytes: usize, owner: u8) -> Result<Self> {
        Quantity::CqCapacity.at_most(capacity, MAX_ENTRIES - 1)?;
        let entries = (capacity + 1).next_power_of_two();
        let buffer = dma.pages(entries as usize * cqe_bytes)?;
        // SAFETY: the buffer is new, and no card knows of it.
        unsafe { buffer.cpu().write_bytes(owner, buffer.size()) };
        Ok(Self { buffer, entries })
    }
}
