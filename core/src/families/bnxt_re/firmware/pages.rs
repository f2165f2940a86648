//! Page lists, by which the card finds rings, regions and its own tables.

use crate::backend::{Dma, DmaBuffer};
use crate::driver::pages::Pages;
use crate::families::bnxt_re::layout::{CompactPaging, PageEntry, Paging};
use crate::{Quantity, Result};

/// The size of a list's own pages, and of those of every ring and table.
pub const PAGE_SHIFT: u32 = 12;
pub const PAGE: usize = 1 << PAGE_SHIFT;
const PER_PAGE: usize = PAGE / PageEntry::SIZE;
/// What one directory reaches.
const MOST_PAGES: usize = PER_PAGE * PER_PAGE;

/// What a list is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Its last two pages are marked, so that the card can read ahead across the wrap.
    Ring,
    Region,
    /// It has a list even for one page.
    Table,
}

pub struct PageList {
    pub levels: u8,
    /// The only page, the list, or the directory.
    pub address: u64,
    _memory: Option<DmaBuffer>,
}

impl PageList {
    /// The most DMA memory that the list of `bytes` in small pages takes.
    pub fn bytes(bytes: usize) -> usize {
        let lists = bytes.div_ceil(PAGE).div_ceil(PER_PAGE);
        (lists + usize::from(lists > 1)) * PAGE
    }

    /// The list of the first `bytes` of a buffer.
    pub fn of(dma: Dma, buffer: &DmaBuffer, bytes: usize, purpose: Use) -> Result<Self> {
        let bus = |at| buffer.bus().offset(at as usize);
        Self::new(dma, &Pages::new(0, bytes as u64, None, &bus).at_most(PAGE_SHIFT), purpose)
    }

    pub fn new(dma: Dma, pages: &Pages<'_>, purpose: Use) -> Result<Self> {
        Quantity::RegionBytes
            .at_most(pages.count() << pages.shift, (MOST_PAGES as u64) << pages.shift)?;
        let count = pages.count() as usize;
        if count == 1 && purpose != Use::Table {
            return Ok(Self { levels: 0, address: pages.page(0), _memory: None });
        }
        let memory = dma.pages(Self::bytes(count * PAGE))?;
        let put = |index: usize, address: u64, from_end: usize| {
            let entry = PageEntry::ZERO
                .with(PageEntry::FRAME, address >> PAGE_SHIFT)
                .with(PageEntry::VALID, true)
                .with(PageEntry::LAST, purpose == Use::Ring && from_end == 1)
                .with(PageEntry::NEXT_TO_LAST, purpose == Use::Ring && from_end == 2);
            // SAFETY: the memory is new, and has a page for each list and one for their directory.
            unsafe { memory.cpu().cast::<PageEntry>().add(index).write(entry) }
        };
        (0..count).for_each(|index| put(index, pages.page(index as u32), count - index));
        let lists = count.div_ceil(PER_PAGE);
        if lists == 1 {
            return Ok(Self { levels: 1, address: memory.bus().0, _memory: Some(memory) });
        }
        (0..lists)
            .for_each(|list| put(lists * PER_PAGE + list, memory.bus().offset(list * PAGE).0, 0));
        Ok(Self { levels: 2, address: memory.bus().offset(lists * PAGE).0, _memory: Some(memory) })
    }

    pub fn paging(&self) -> Paging {
        Paging::ZERO.with(Paging::LEVELS, self.levels)
    }

    pub fn compact_paging(&self) -> CompactPaging {
        CompactPaging::ZERO.with(CompactPaging::LEVELS, self.levels)
    }
}
