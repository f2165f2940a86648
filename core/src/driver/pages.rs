//! Memory as the pages that a card is given.

use core::mem::ManuallyDrop;

use crate::backend::{DmaBuffer, MrSpec};
use crate::hal::{BusAddr, DmaAlloc, DmaMapping};
use crate::{Access, Error, Result};

const SMALLEST_SHIFT: u32 = 12;
const LARGEST_SHIFT: u32 = 31;

/// Memory as the card will address it, in the largest pages that its bus addresses allow.
pub struct Pages<'a> {
    /// The addresses of the first and last byte.
    first: u64,
    last: u64,
    /// The bus address of the byte at an address.
    bus: &'a dyn Fn(u64) -> BusAddr,
    /// Log2 of the page size.
    pub shift: u32,
}

impl<'a> Pages<'a> {
    /// `len` bytes at `start`, which are contiguous on the bus within each `step` of addresses, or
    /// throughout if there is none.
    pub fn new(start: u64, len: u64, step: Option<u64>, bus: &'a dyn Fn(u64) -> BusAddr) -> Self {
        let last = start.saturating_add(len.saturating_sub(1));
        // Within a page an address and its bus address agree, and no jump may lie inside one.
        let mut distance = bus(start).0.wrapping_sub(start);
        let mut misaligned = distance;
        let mut at = start;
        while let Some(next) =
            step.and_then(|step| (at | (step - 1)).checked_add(1)).filter(|&next| next <= last)
        {
            at = next;
            let here = bus(at).0.wrapping_sub(at);
            if here != distance {
                misaligned |= at | here;
                distance = here;
            }
        }
        let enough = u64::BITS - (last - start).leading_zeros();
        let shift = misaligned.trailing_zeros().min(enough).clamp(SMALLEST_SHIFT, LARGEST_SHIFT);
        Self { first: start, last, bus, shift }
    }

    /// Runs `with` on the pages of a ring, whose addresses count from zero.
    pub fn of_ring<R>(ring: &DmaBuffer, with: impl FnOnce(&Pages<'_>) -> R) -> R {
        Self::of_start(ring, ring.size(), with)
    }

    /// The same, for its first `bytes` alone.
    pub fn of_start<R>(ring: &DmaBuffer, bytes: usize, with: impl FnOnce(&Pages<'_>) -> R) -> R {
        with(&Pages::new(0, bytes as u64, None, &|at| ring.bus().offset(at as usize)))
    }

    /// Runs `with` on the pages of a region, and pins them if they are the caller's own.
    ///
    /// # Safety
    ///
    /// The memory outlives the pin, which outlives the card's use of it.
    pub unsafe fn of_region<R>(
        dma: &'static dyn DmaAlloc,
        spec: &MrSpec,
        with: impl FnOnce(&Pages<'_>) -> Result<R>,
    ) -> Result<(R, Option<Pinned>)> {
        let (start, len) = (spec.address, spec.len as u64);
        if let Some(bus) = spec.bus {
            let bus = |at| bus.offset((at - start) as usize);
            return Ok((with(&Pages::new(start, len, None, &bus))?, None));
        }
        let writable = spec.access.contains(Access::LOCAL_WRITE);
        // SAFETY: the caller keeps the memory, and asks for writes only where it may be written.
        let mapping = unsafe { dma.map(spec.start, spec.len, writable) };
        let mapping = mapping.map_err(|cause| Error::Dma { bytes: spec.len, cause })?;
        let pinned = Pinned { mapping: ManuallyDrop::new(mapping), dma };
        let shift = dma.page_size().trailing_zeros();
        let bus = |at: u64| {
            let page = dma.page(&pinned.mapping, ((at >> shift) - (start >> shift)) as usize);
            page.offset(at as usize & ((1 << shift) - 1))
        };
        Ok((with(&Pages::new(start, len, Some(1 << shift), &bus))?, Some(pinned)))
    }

    /// The same memory, in pages whose size has a logarithm of at most `shift`.
    pub fn at_most(&self, shift: u32) -> Self {
        Self { shift: self.shift.min(shift), ..*self }
    }

    pub fn count(&self) -> u64 {
        (self.last >> self.shift) - (self.first >> self.shift) + 1
    }

    /// The bus address of a page.
    pub fn page(&self, index: u32) -> u64 {
        let at = ((self.first >> self.shift) + u64::from(index)) << self.shift;
        (self.bus)(at.max(self.first)).0 >> self.shift << self.shift
    }
}

/// A caller's own memory, pinned until this is dropped.
pub struct Pinned {
    mapping: ManuallyDrop<DmaMapping>,
    dma: &'static dyn DmaAlloc,
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the mapping came from there, and its region has been taken from the card.
        unsafe { self.dma.unmap(ManuallyDrop::take(&mut self.mapping)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The page size chosen, after checking that every 4 KiB translates as it should.
    fn shift(start: u64, len: u64, bus: impl Fn(u64) -> u64) -> u32 {
        let lookup = |at| BusAddr(bus(at));
        let pages = Pages::new(start, len, Some(4096), &lookup);
        for at in (start..start + len).step_by(4096).chain([start + len - 1]) {
            let index = (at >> pages.shift) - (start >> pages.shift);
            assert!(index < pages.count());
            assert_eq!(pages.page(index as u32) + at % (1 << pages.shift), bus(at));
        }
        pages.shift
    }

    #[test]
    fn pages_are_as_large_as_the_bus_addresses_allow() {
        const HUGE: u64 = 2 << 20;
        assert_eq!(shift(HUGE + 5, 3 * HUGE, |at| at ^ (5 * HUGE)), 21);
        assert_eq!(shift(HUGE + 5, 3 * HUGE, |at| at + 0x1_0000), 16);
        assert_eq!(shift(HUGE - 1, 2, |at| at + (1 << 40)), 12);
        assert_eq!(shift(0, HUGE, |at| if at < 0x3000 { at } else { at + HUGE }), 12);
        assert_eq!(shift(0x1234, 5 << 30, |at| at + (1 << 40)), 31);
    }
}
