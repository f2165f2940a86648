//! Page lists: how memory appears in the memory translation table (MTT).

use core::ops::Range;

use super::commands::Commands;
use super::icm::Table;
use super::layout::{ICM_PAGE_SHIFT, MAX_WRITE_MTT, MttEntry, Opcode, WriteMtt};
use super::ranges::Ranges;
use crate::driver::pages::Pages;
use crate::{Error, Result};

/// A page list in the table.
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

/// Where the table lies.
pub enum Store {
    /// In memory that we lend, and write directly.
    Host(Table),
    /// At that address of the card's own memory, which a command writes.
    Card(u64),
}

/// The translation table.
pub struct Translations {
    pub store: Store,
    pub free: Ranges,
    /// A list takes a multiple of this many entries.
    pub segment: u32,
    /// How many pages the profile asked for.
    pub capacity: u32,
}

impl Translations {
    /// Writes a page list. The card reads it only once a context names it.
    pub fn write(&mut self, commands: &mut Commands, pages: &Pages<'_>) -> Result<PageList> {
        let count: u32 = u32::try_from(pages.count()).unwrap_or(u32::MAX);
        let entries = count
            .checked_next_multiple_of(self.segment)
            .and_then(|count| self.free.take(count))
            .ok_or(Error::NoPages { needed: pages.count(), limit: self.capacity })?;
        let list = PageList { entries, shift: pages.shift };
        let value = |index| {
            MttEntry::ZERO.with(MttEntry::VALUE, pages.page(index)).with(MttEntry::PRESENT, true)
        };
        let written = match &mut self.store {
            Store::Host(table) => table.hold(commands, list.entries.clone()).map(|()| {
                for index in 0..count {
                    if let Some(place) = table.entry(list.entries.start + index) {
                        // SAFETY: the entry is aligned, mapped and ours.
                        unsafe { place.cast().write_volatile(u64::from_ne_bytes(value(index).0)) };
                    }
                }
            }),
            Store::Card(base) => (0u32..count).step_by(MAX_WRITE_MTT).try_for_each(|first| {
                let address = *base + list.offset() + u64::from(first) * MttEntry::SIZE as u64;
                let batch = first..count.min(first.saturating_add(MAX_WRITE_MTT as u32));
                commands.stage(&WriteMtt::ZERO.with(WriteMtt::ADDRESS, address).0);
                for (at, index) in (WriteMtt::SIZE..).step_by(MttEntry::SIZE).zip(batch.clone()) {
                    commands.put(at, &value(index).0);
                }
                // The padding is an absent page, inside the list's last segment.
                let even = (batch.end - first).next_multiple_of(2);
                commands.order(Opcode::WRITE_MTT.on(even).staged())
            }),
        };
        written.inspect_err(|_| self.free.give(list.entries.clone()))?;
        Ok(list)
    }

    /// Frees a page list that no context names any more.
    pub fn erase(&mut self, commands: &mut Commands, list: &PageList) {
        if let Store::Host(table) = &mut self.store {
            table.release(commands, list.entries.clone());
        }
        self.free.give(list.entries.clone());
    }
}
