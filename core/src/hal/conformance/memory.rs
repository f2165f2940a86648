//! The two allocators.

use core::alloc::{GlobalAlloc, Layout};
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use super::{Checked, Defect, Rule};
use crate::Error;
use crate::hal::{BusAddr, DmaAlloc, DmaBlock, DmaError, DmaMapping};

/// Sizes and alignments, with odd ones before strict ones so that none is aligned by chance.
const SMALL: [(usize, usize); 6] = [(1, 1), (8, 8), (20, 4), (64, 64), (3, 1), (256, 256)];
/// How often memory is taken and freed, unless an address comes round again sooner.
const ROUNDS: usize = 4096;

fn layout((size, align): (usize, usize)) -> Checked<Layout> {
    Layout::from_size_align(size, align).map_err(|_| {
        Defect::caused(Rule::PageSize, Error::Dma { bytes: size, cause: DmaError::Exhausted })
    })
}

fn aligned(rule: Rule, address: u64, align: usize) -> Checked {
    rule.equal(address & !(align as u64 - 1), address)
}

/// Writes different bytes to all the allocations, and then reads them all.
fn keep_their_contents(all: impl Iterator<Item = (NonNull<u8>, usize)> + Clone) -> Checked {
    let places = all.enumerate().flat_map(|(block, (start, size))| {
        // SAFETY: the byte is inside the allocation.
        (0..size).map(move |at| (unsafe { start.add(at) }, (at % 251 + 17 * block) as u8))
    });
    // SAFETY: the allocations are ours, and nothing else uses them.
    unsafe {
        places.clone().for_each(|(place, byte)| place.write_volatile(byte));
        { places }.try_for_each(|(place, byte)| Rule::Contents.equal(byte, place.read_volatile()))
    }
}

/// Takes and frees the same until an address comes again. An allocator that never frees runs out.
fn is_reused(mut take_and_free: impl FnMut() -> Option<usize>) -> Checked {
    let first = take_and_free();
    let mut rounds = (0..ROUNDS).map(|_| take_and_free());
    Rule::Freeing.holds(rounds.find(|&it| it.is_none() || it == first) != Some(None))
}

/// Private memory that is freed on drop.
struct Allocation<'a>(&'a dyn GlobalAlloc, NonNull<u8>, Layout);

impl Drop for Allocation<'_> {
    fn drop(&mut self) {
        // SAFETY: it came from there, with that layout.
        unsafe { self.0.dealloc(self.1.as_ptr(), self.2) }
    }
}

/// Checks that private memory is aligned, keeps its contents and can be freed.
pub fn private(allocator: &dyn GlobalAlloc) -> Checked {
    let take = |layout: Layout| {
        // SAFETY: no size here is zero.
        let start = NonNull::new(unsafe { allocator.alloc(layout) });
        start.map(|start| Allocation(allocator, start, layout))
    };
    let mut held = heapless::Vec::<_, { SMALL.len() }>::new();
    for request in SMALL {
        let allocation = take(layout(request)?);
        Rule::PrivateSupply.holds(allocation.is_some())?;
        held.extend(allocation);
    }
    for Allocation(_, start, layout) in &held {
        aligned(Rule::PointerAlignment, start.addr().get() as u64, layout.align())?;
    }
    keep_their_contents(held.iter().map(|it| (it.1, it.2.size())))?;
    drop(held);
    let large = layout((1024, 8))?;
    Rule::PrivateSupply.holds(take(large).is_some())?;
    is_reused(|| take(large).map(|it| it.1.addr().get()))
}

/// A block that is freed on drop.
struct Block<'a>(&'a dyn DmaAlloc, ManuallyDrop<DmaBlock>);

impl<'a> Block<'a> {
    fn new(source: &'a dyn DmaAlloc, layout: Layout, limit: BusAddr) -> Result<Self, DmaError> {
        source.alloc(layout, limit).map(|block| Self(source, ManuallyDrop::new(block)))
    }

    fn needed(source: &'a dyn DmaAlloc, request: (usize, usize)) -> Checked<Self> {
        let failed =
            |cause| Defect::caused(Rule::DmaSupply, Error::Dma { bytes: request.0, cause });
        let block = Self::new(source, layout(request)?, BusAddr::MAX).map_err(failed)?;
        block.is_as_asked(request).map(|()| block)
    }

    fn is_as_asked(&self, (size, align): (usize, usize)) -> Checked {
        Rule::BlockLayout.equal(size as u64, self.1.layout().size() as u64)?;
        Rule::BlockLayout.equal(align as u64, self.1.layout().align() as u64)?;
        let pointer = self.1.cpu().addr().get() as u64;
        aligned(Rule::PointerAlignment, pointer, align.min(self.0.page_size()))?;
        aligned(Rule::BusAlignment, self.first(), align)
    }

    fn first(&self) -> u64 {
        self.1.bus().0
    }

    fn last(&self) -> u64 {
        self.first().saturating_add(self.1.layout().size().saturating_sub(1) as u64)
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        // SAFETY: it came from there, is taken once, and no card has heard of it.
        unsafe { self.0.free(ManuallyDrop::take(&mut self.1)) }
    }
}

/// Checks a [`DmaAlloc`]'s alignment, bus addresses, limits, mappings and freeing.
///
/// It holds about a dozen pages at a time. Whether a card finds the memory at those addresses is
/// for [`platform`](super::platform) to tell.
pub fn dma(source: &dyn DmaAlloc) -> Checked {
    let page = source.page_size();
    let is_sane = page.is_power_of_two() && (4096..=usize::MAX / 8).contains(&page);
    Rule::PageSize.compare(is_sane, 4096, page as u64)?;
    blocks(source, page)?;
    limits(source, page)?;
    mappings(&Block::needed(source, (3 * page, page))?, page)?;
    let large = layout((4 * page, page))?;
    is_reused(|| Block::new(source, large, BusAddr::MAX).ok().map(|it| it.1.cpu().addr().get()))?;
    Rule::PageSize.equal(page as u64, source.page_size() as u64)
}

fn blocks(source: &dyn DmaAlloc, page: usize) -> Checked {
    let mut held = heapless::Vec::<_, { SMALL.len() + 5 }>::new();
    for request in SMALL.into_iter().chain([(page, page), (1, 1), (2 * page, page)]) {
        _ = held.push(Block::needed(source, request)?);
    }
    // A platform may refuse more than a page's alignment, but must not ignore it.
    for request in [(page, 4 * page); 2] {
        if let Ok(block) = Block::new(source, layout(request)?, BusAddr::MAX) {
            block.is_as_asked(request)?;
            _ = held.push(block);
        }
    }
    keep_their_contents(held.iter().map(|it| (it.1.cpu(), it.1.layout().size())))?;
    for (index, block) in held.iter().enumerate() {
        for other in held.iter().take(index) {
            let is_apart = block.first() > other.last() || block.last() < other.first();
            Rule::BusOverlap.compare(is_apart, other.last().wrapping_add(1), block.first())?;
        }
    }
    Ok(())
}

/// Asks for limits that the next block misses by all of its bytes, and by one.
fn limits(source: &dyn DmaAlloc, page: usize) -> Checked {
    let request = (2 * page, page);
    let last = Block::needed(source, request)?.last();
    for limit in [last - 1, u32::MAX.into(), 0] {
        if let Ok(block) = Block::new(source, layout(request)?, BusAddr(limit)) {
            Rule::AddressLimit.compare(block.last() <= limit, limit, block.last())?;
        }
    }
    Ok(())
}

/// Maps a range that starts and ends inside a page. A platform may refuse to map at all.
fn mappings(block: &Block<'_>, page: usize) -> Checked {
    let (source, skip, len) = (block.0, page - 3, page + 6);
    // SAFETY: the range is inside the block, which outlives the mapping. No card hears of either.
    unsafe {
        let start = block.1.cpu().add(skip);
        let Ok(mapping) = source.map(start, len, true) else { return Ok(()) };
        let outcome = Rule::MappedRange
            .equal(start.addr().get() as u64, mapping.start().addr().get() as u64)
            .and(Rule::MappedRange.equal(len as u64, mapping.size() as u64))
            .and_then(|()| pages(block, &mapping, page));
        source.unmap(mapping);
        outcome
    }
}

fn pages(block: &Block<'_>, mapping: &DmaMapping, page: usize) -> Checked {
    let pages = [0, 1, 2].map(|index| block.0.page(mapping, index).0);
    // An IOMMU may give the memory a second address, so only what cannot be one is refused.
    for (index, &found) in pages.iter().enumerate() {
        let own = block.1.bus().offset(index * page).0;
        aligned(Rule::MappedPages, found, page)?;
        let is_cut_off = own > u32::MAX.into() && found == u64::from(own as u32);
        let is_misplaced = (block.first()..=block.last()).contains(&found) && found != own;
        let is_repeated = pages[..index].contains(&found);
        Rule::MappedPages.compare(!(is_cut_off || is_misplaced || is_repeated), own, found)?;
    }
    Ok(())
}
