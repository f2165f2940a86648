//! Page lists: how memory appears in the memory translation table (MTT).

use core::ops::Range;

use super::commands::Commands;
use super::icm::Table;
use super::layout::{ICM_PAGE_SHIFT, MttEntry};
use super::ranges::Ranges;
use crate::backend::DmaBuffer;
use crate::hal::BusAddr;
use crate::{Error, Result};

const LARGEST_SHIFT: u32 = 31;

/// Memory as the card will address it, in the largest pages that its bus addresses allow.
pub struct Pages<'a> {
    /// The addresses of the first and last byte.
    first: u64,
    last: u64,
    /// The bus address of the byte at an address.
    bus: &'a dyn Fn(u64) -> BusAddr,
    shift: u32,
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
        let shift = misaligned.trailing_zeros().min(enough).clamp(ICM_PAGE_SHIFT, LARGEST_SHIFT);
        Self { first: start, last, bus, shift }
    }

    /// Runs `with` on the pages of a ring, whose addresses count from zero.
    pub fn of_ring<R>(ring: &DmaBuffer, with: impl FnOnce(&Pages<'_>) -> R) -> R {
        with(&Pages::new(0, ring.size() as u64, None, &|at| ring.bus().offset(at as usize)))
    }

    fn count(&self) -> u64 {
        (self.last >> self.shift) - (self.first >> self.shift) + 1
    }

    fn page(&self, index: u32) -> u64 {
        let at = ((self.first >> self.shift) + u64::from(index)) << self.shift;
        (self.bus)(at.max(self.first)).0 >> self.shift << self.shift
    }
}

/// A page list in the table.
#[derive(Clone)]
pub struct PageList {
    entries: Range<u32>,
    /// Log2 of its page size.
    pub shift: u32,
}

impl PageList {
    /// Where it starts, in bytes from the start of the table.
    pub fn offset(&self) -> u64 {
        u64::from(self.entries.start) * MttEntry::SIZE as u64
    }

    /// Its page size, as queue contexts give it.
    pub fn log_page_size(&self) -> u8 {
        (self.shift - ICM_PAGE_SHIFT) as u8
    }
}

/// A translation table in context memory, which the driver writes directly.
pub struct Translations {
    pub table: Table,
    pub free: Ranges,
    /// How many entries `free` began with.
    pub capacity: u32,
}

impl Translations {
    /// Writes a page list. The card reads it only once a context names it.
    pub fn write(&mut self, commands: &mut Commands, pages: &Pages<'_>) -> Result<PageList> {
        let entries = u32::try_from(pages.count()).ok().and_then(|count| self.free.take(count));
        let entries =
            entries.ok_or(Error::NoPages { needed: pages.count(), limit: self.capacity })?;
        self.table
            .hold(commands, entries.clone())
            .inspect_err(|_| self.free.give(entries.clone()))?;
        for (index, entry) in (0..).zip(entries.clone()) {
            let value = MttEntry::ZERO
                .with(MttEntry::VALUE, pages.page(index))
                .with(MttEntry::PRESENT, true);
            if let Some(place) = self.table.entry(entry) {
                // SAFETY: the entry is aligned, mapped and ours.
                unsafe { place.cast().write_volatile(u64::from_ne_bytes(value.0)) };
            }
        }
        Ok(PageList { entries, shift: pages.shift })
    }

    /// Frees a page list that no context names any more.
    pub fn erase(&mut self, commands: &mut Commands, list: &PageList) {
        self.table.release(commands, list.entries.clone());
        self.free.give(list.entries.clone());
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
