//! DMA memory: blocks of the heap whose physical addresses have been checked.
//!
//! Hermit never moves or swaps a page, so nothing needs pinning. It builds its heap from large
//! pages, mostly in physical order, but promises no such thing. Its `mmap` would be no better: it
//! is an optional feature, and ends the program when memory runs out.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;

use bareverbs::hal::{BusAddr, DmaAlloc, DmaBlock, DmaError, DmaMapping};

use crate::machine::PageTables;

const PAGE_BYTES: usize = 4096;
/// How many of the heap's blocks are tried for one request.
const TRIES: usize = 16;

#[derive(Debug)]
pub struct Memory<H> {
    pub heap: H,
    pub pages: &'static dyn PageTables,
}

/// Why a card cannot use a block, and how many of its first bytes are to blame.
struct Unfit(DmaError, usize);

impl<H: GlobalAlloc> Memory<H> {
    /// The bus address of a block, if every page of it is where a card expects it.
    fn examine(&self, start: usize, layout: Layout, limit: BusAddr) -> Result<BusAddr, Unfit> {
        let all = |cause| Unfit(cause, layout.size());
        let run_at = |offset| self.pages.translate(start + offset).ok_or(all(DmaError::Unmappable));
        let first = run_at(0)?;
        let mut checked = first.bytes;
        while checked < layout.size() {
            let next = run_at(checked)?;
            if next.physical != first.physical + checked as u64 {
                return Err(Unfit(DmaError::Exhausted, checked));
            }
            checked += next.bytes;
        }
        let bus = BusAddr(first.physical);
        if bus.offset(layout.size() - 1) > limit {
            Err(all(DmaError::AboveLimit))
        } else if !bus.0.is_multiple_of(layout.align() as u64) {
            Err(all(DmaError::Exhausted))
        } else {
            Ok(bus)
        }
    }
}

/// A block of the heap that is held only so that the next try gets another.
struct Held<'a, H: GlobalAlloc> {
    heap: &'a H,
    start: NonNull<u8>,
    layout: Layout,
}

impl<H: GlobalAlloc> Held<'_, H> {
    /// Gives back all but the first `bytes`, so that the next try can start right behind a break.
    fn shrink(mut self, bytes: usize) -> Self {
        if bytes < self.layout.size()
            && let Ok(layout) = Layout::from_size_align(bytes, self.layout.align())
            // SAFETY: the block is the heap's, and a break never lies at its first byte.
            && let shrunk = unsafe { self.heap.realloc(self.start.as_ptr(), self.layout, bytes) }
            && let Some(start) = NonNull::new(shrunk)
        {
            (self.start, self.layout) = (start, layout);
        }
        self
    }
}

impl<H: GlobalAlloc> Drop for Held<'_, H> {
    fn drop(&mut self) {
        // SAFETY: the block is the heap's, has that layout, and was shown to nobody.
        unsafe { self.heap.dealloc(self.start.as_ptr(), self.layout) }
    }
}

// SAFETY: the heap's blocks are apart and stay in place, `examine` checks their bus addresses, and
// DMA is coherent on x86-64.
unsafe impl<H: GlobalAlloc + Sync> DmaAlloc for Memory<H> {
    fn page_size(&self) -> usize {
        PAGE_BYTES
    }

    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        if layout.size() == 0 {
            return Err(DmaError::Exhausted);
        }
        let (mut cause, mut last) = (DmaError::Exhausted, None);
        for held in &mut [const { None }; TRIES] {
            // SAFETY: the size is not zero.
            let Some(start) = NonNull::new(unsafe { self.heap.alloc(layout) }) else { break };
            match self.examine(start.addr().get(), layout, limit) {
                Ok(bus) => return Ok(DmaBlock::new(start, bus, layout)),
                Err(Unfit(why, bytes)) => {
                    // A heap that moves a block to shrink it offers the same place again.
                    let bytes = if last == Some(start) { layout.size() } else { bytes };
                    (cause, last) = (why, Some(start));
                    *held = Some(Held { heap: &self.heap, start, layout }.shrink(bytes));
                }
            }
        }
        Err(cause)
    }

    unsafe fn free(&self, block: DmaBlock) {
        // SAFETY: the caller says that it came from `alloc`, and is no longer used.
        unsafe { self.heap.dealloc(block.cpu().as_ptr(), block.layout()) }
    }

    unsafe fn map(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<DmaMapping, DmaError> {
        let mut at = start.addr().get();
        let end = at.checked_add(len).ok_or(DmaError::Unmappable)?;
        while at < end {
            let run = self.pages.translate(at).filter(|run| run.writable || !writable);
            at = at.saturating_add(run.ok_or(DmaError::Unmappable)?.bytes);
        }
        Ok(DmaMapping::new(start, len, 0))
    }

    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr {
        let first = mapping.start().addr().get() & !(PAGE_BYTES - 1);
        let run = self.pages.translate(first.wrapping_add(index.wrapping_mul(PAGE_BYTES)));
        // `map` found every page. One past the mapping gets an address where there is nothing.
        BusAddr(run.map_or(!(PAGE_BYTES as u64 - 1), |run| run.physical))
    }

    unsafe fn unmap(&self, _: DmaMapping) {}
}

#[cfg(test)]
mod tests {
    use std::mem::MaybeUninit;

    use bareverbs::hal::Region;

    use super::*;
    use crate::machine::Run;

    const PAGES: usize = 16;

    /// The frame of each page of a heap. The last page is read-only.
    #[derive(Debug)]
    struct Frames(usize, [u64; PAGES]);

    impl PageTables for Frames {
        fn translate(&self, address: usize) -> Option<Run> {
            let (page, offset) = (address.checked_sub(self.0)? / PAGE_BYTES, address % PAGE_BYTES);
            let physical = self.1.get(page)? * PAGE_BYTES as u64 + offset as u64;
            Some(Run { physical, bytes: PAGE_BYTES - offset, writable: page < PAGES - 1 })
        }
    }

    fn heap(frame: impl Fn(u64) -> u64) -> (Memory<Region>, NonNull<u8>) {
        #[repr(align(65536))]
        struct Arena([MaybeUninit<u8>; PAGES * PAGE_BYTES]);
        let arena = &mut Box::leak(Box::new(Arena([MaybeUninit::uninit(); _]))).0;
        let start = NonNull::from(&*arena).cast();
        let frames = Frames(start.addr().get(), std::array::from_fn(|page| frame(page as u64)));
        (Memory { heap: Region::private(arena), pages: Box::leak(Box::new(frames)) }, start)
    }

    /// The first frame of a new block. Nothing but that block may stay allocated.
    fn frame(
        memory: &Memory<Region>,
        pages: usize,
        align: usize,
        limit: u64,
    ) -> Result<u64, DmaError> {
        let layout = Layout::from_size_align(pages * PAGE_BYTES, align * PAGE_BYTES).unwrap();
        let block = DmaAlloc::alloc(memory, layout, BusAddr(limit));
        assert_eq!(memory.heap.used(), block.as_ref().map_or(0, |_| layout.size()));
        Ok(block?.bus().0 / PAGE_BYTES as u64)
    }

    #[test]
    fn a_block_never_spans_a_break_in_physical_memory() {
        let (memory, _) = heap(|page| if page < 2 { 100 + page } else { 200 + page });
        assert!(frame(&memory, 3, 1, u64::MAX).unwrap() >= 202);
    }

    #[test]
    fn a_heap_with_room_but_no_contiguous_pages_says_so() {
        let (memory, _) = heap(|page| 100 - page);
        assert_eq!(frame(&memory, 2, 1, u64::MAX), Err(DmaError::Exhausted));
        assert_eq!(frame(&memory, 1, 1, u64::MAX), Ok(100));
    }

    #[test]
    fn the_bus_address_has_the_alignment_and_keeps_to_the_limit() {
        let (memory, _) = heap(|page| if page < 4 { 101 + page } else { 200 + page });
        assert_eq!(frame(&memory, 2, 2, u64::MAX), Ok(204));
        let (memory, _) = heap(|page| 100 - page);
        assert_eq!(frame(&memory, 1, 1, 4096), Err(DmaError::AboveLimit));
        assert_eq!(frame(&memory, 1, 1, 100 * 4096 - 2), Ok(98));
    }

    #[test]
    fn a_mapping_lists_scattered_pages_and_refuses_absent_or_read_only_ones() {
        let (memory, start) = heap(|page| 100 - page);
        // SAFETY: no card exists, and the offset lies in the heap.
        let map = |len, writable| unsafe { memory.map(start.add(4097), len, writable) };
        let to_the_end = (PAGES - 1) * PAGE_BYTES - 1;
        let mapping = map(to_the_end, false).unwrap();
        assert_eq!([0, 1].map(|page| memory.page(&mapping, page).0), [99 * 4096, 98 * 4096]);
        for (len, writable) in [(to_the_end, true), (to_the_end + 1, false), (usize::MAX, false)] {
            assert_eq!(map(len, writable).unwrap_err(), DmaError::Unmappable);
        }
    }
}
