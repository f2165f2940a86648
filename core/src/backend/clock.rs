//! The free-running clock of a Mellanox card.

use crate::hal::Mmio;
use crate::{Error, Result, Ticks};

/// Reads a 64-bit big-endian counter, which the card gives out a word at a time.
pub fn read_clock(window: &dyn Mmio, offset: usize) -> Result<Ticks> {
    let word = |index: usize| window.read32(offset + 4 * index).swap_bytes();
    let (first, low, high) = (word(0), word(1), word(0));
    // If the low word has just wrapped, it will not again for seconds.
    let low = if first == high { low } else { word(1) };
    match u64::from(high) << u32::BITS | u64::from(low) {
        u64::MAX => Err(Error::DeviceGone),
        ticks => Ok(Ticks(ticks)),
    }
}
