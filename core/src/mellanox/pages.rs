//! Page lists: how memory appears in the memory translation table (MTT).

use core::ops::Range;

use super::commands::Commands;
use super::icm::Table;
use super::layout::{ICM_PAGE_SHIFT, MttEntry};
use super::ranges::Ranges;
use crate::driver::pages::Pages;
use crate::{Error, Result};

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
