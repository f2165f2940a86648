//! An allocator over a fixed piece of memory.

use core::alloc::{GlobalAlloc, Layout};
use core::fmt;
use core::mem::MaybeUninit;
use core::ptr::{self, NonNull};

use spin::mutex::SpinMutex;

use super::heap::{GRAIN, Heap};
use super::{BusAddr, DmaAlloc, DmaBlock, DmaError, DmaMapping};

/// A fixed piece of memory that serves as a [`DmaAlloc`] or as private memory.
///
/// It keeps its records of the free blocks inside them. A region used for DMA therefore trusts the card
/// not to write memory that was freed, and private memory should be a second region.
///
/// ```
/// use bareverbs::hal::{BusAddr, DmaAlloc, Region};
/// use core::{alloc::Layout, mem::MaybeUninit};
///
/// let memory = Box::leak(Box::new([MaybeUninit::uninit(); 65536]));
/// let bus = BusAddr(memory.as_ptr() as u64);
/// // SAFETY: no card exists here; on a board with no IOMMU this is the memory's bus address.
/// let region = unsafe { Region::for_dma(memory, bus, 4096) };
/// let block = region.alloc(Layout::from_size_align(8192, 4096)?, BusAddr::MAX)?;
/// assert_eq!(block.bus().0 % 4096, 0);
/// assert_eq!(region.used(), 8192);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Region {
    heap: SpinMutex<Heap>,
    start: usize,
    size: usize,
    /// `None` for private memory.
    bus: Option<BusAddr>,
    page_size: usize,
}

impl Region {
    /// Private memory, which no card is given.
    pub fn private(memory: &'static mut [MaybeUninit<u8>]) -> Self {
        let (start, size) = (memory.as_ptr().addr(), memory.len());
        // SAFETY: the memory is borrowed exclusively, for ever.
        let heap = unsafe { Heap::new(memory.as_mut_ptr().cast(), size) };
        Self { heap: SpinMutex::new(heap), start, size, bus: None, page_size: 4096 }
    }

    /// DMA memory whose first byte the card finds at `bus`.
    ///
    /// # Safety
    ///
    /// The memory is coherent and contiguous on the bus. `page_size` is a power of two, 4096 or
    /// more, and `bus` has the same offset in its page as the memory has.
    pub unsafe fn for_dma(
        memory: &'static mut [MaybeUninit<u8>],
        bus: BusAddr,
        page_size: usize,
    ) -> Self {
        Self { bus: Some(bus), page_size, ..Self::private(memory) }
    }

    /// How many bytes are allocated.
    pub fn used(&self) -> usize {
        self.heap.lock().used
    }

    /// The most that is lost at a region's two ends, if they are not aligned.
    pub(crate) const EDGES: usize = 2 * GRAIN;

    /// What an allocation of `bytes` takes, if it needs no more alignment than four words.
    pub(crate) const fn footprint(bytes: usize) -> usize {
        bytes.next_multiple_of(GRAIN)
    }

    fn bus_of(&self, cpu: NonNull<u8>, len: usize) -> Result<BusAddr, DmaError> {
        let offset = cpu.addr().get().checked_sub(self.start).ok_or(DmaError::Unmappable)?;
        let inside = offset.checked_add(len).is_some_and(|end| end <= self.size);
        self.bus.filter(|_| inside).map(|bus| bus.offset(offset)).ok_or(DmaError::Unmappable)
    }

    /// What to take from the heap for `layout`, and how far into it the block starts. The second
    /// is zero unless bus addresses and pointers are aligned differently.
    fn padded(&self, layout: Layout) -> Result<(Layout, usize), DmaError> {
        let bus = self.bus.ok_or(DmaError::Unmappable)?;
        let skip = self.start.wrapping_sub(bus.0 as usize) & (layout.align() - 1);
        let padded = Layout::from_size_align(layout.size() + skip, layout.align());
        Ok((padded.map_err(|_| DmaError::Exhausted)?, skip))
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region").field("size", &self.size).field("bus", &self.bus).finish()
    }
}

// SAFETY: the heap hands out disjoint, aligned blocks of memory that it alone owns.
unsafe impl GlobalAlloc for Region {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.heap.lock().allocate(layout).map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        // SAFETY: the caller returns a block that `alloc` gave for this layout.
        unsafe { self.heap.lock().free(ptr, layout) }
    }
}

// SAFETY: blocks are disjoint, `padded` aligns the bus address, and `for_dma`'s caller vouches
// for coherence and for the page offset that aligns the pointer too.
unsafe impl DmaAlloc for Region {
    fn page_size(&self) -> usize {
        self.page_size
    }

    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        let (padded, skip) = self.padded(layout)?;
        let taken = self.heap.lock().allocate(padded).ok_or(DmaError::Exhausted)?;
        // SAFETY: the allocation is `skip` bytes longer than the block.
        let cpu = unsafe { taken.add(skip) };
        let block = DmaBlock::new(cpu, self.bus_of(cpu, layout.size())?, layout);
        if block.bus().offset(layout.size().saturating_sub(1)) > limit {
            // First fit gave the lowest block, so no other would do.
            // SAFETY: the block is ours, and nothing has seen it.
            unsafe { self.free(block) };
            return Err(DmaError::AboveLimit);
        }
        Ok(block)
    }

    unsafe fn free(&self, block: DmaBlock) {
        if let Ok((padded, skip)) = self.padded(block.layout()) {
            // SAFETY: `alloc` took exactly this from the heap.
            unsafe { self.heap.lock().free(block.cpu().sub(skip).as_ptr(), padded) }
        }
    }

    /// Maps memory that lies inside the region. Nothing outside it has a known bus address.
    unsafe fn map(&self, start: NonNull<u8>, len: usize, _: bool) -> Result<DmaMapping, DmaError> {
        let first_page = self.bus_of(start, len)?.0 & !(self.page_size as u64 - 1);
        Ok(DmaMapping::new(start, len, first_page))
    }

    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr {
        BusAddr(mapping.token()).offset(index.wrapping_mul(self.page_size))
    }

    unsafe fn unmap(&self, _: DmaMapping) {}
}

#[cfg(test)]
mod tests {
    use std::vec;

    use super::*;

    const SIZE: usize = 1 << 20;

    /// A region whose bus addresses are above 4 GiB, and one page out of step with its pointers.
    fn region() -> Region {
        let memory = vec![MaybeUninit::uninit(); SIZE].leak();
        let bus = BusAddr((1 << 40) + (memory.as_ptr().addr() as u64 & 0xf_ffff) + 4096);
        // SAFETY: no card exists.
        unsafe { Region::for_dma(memory, bus, 4096) }
    }

    fn block(region: &Region, size: usize, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        DmaAlloc::alloc(region, Layout::from_size_align(size, size).unwrap(), limit)
    }

    #[test]
    fn bus_addresses_are_aligned_where_pointers_are_not() {
        let region = region();
        let block = block(&region, 65536, BusAddr::MAX).unwrap();
        assert_eq!((block.bus().0 % 65536, block.bus().0 >> 40), (0, 1));
        assert_eq!(block.cpu().addr().get() % 4096, 0);
        // SAFETY: the block is unused.
        unsafe { region.free(block) };
        assert_eq!(region.used(), 0);
    }

    #[test]
    fn a_refusal_names_its_cause_and_keeps_nothing() {
        let region = region();
        assert_eq!(
            block(&region, 4096, BusAddr(u32::MAX.into())).unwrap_err(),
            DmaError::AboveLimit
        );
        assert_eq!(block(&region, 2 * SIZE, BusAddr::MAX).unwrap_err(), DmaError::Exhausted);
        assert_eq!(region.used(), 0);
    }

    #[test]
    fn only_memory_inside_the_region_maps() {
        let region = region();
        let block = block(&region, 8192, BusAddr::MAX).unwrap();
        // SAFETY: both ranges are allocated, and no card exists.
        unsafe {
            let mapping = region.map(block.cpu().add(100), 5000, true).unwrap();
            assert_eq!(region.page(&mapping, 1), block.bus().offset(4096));
            let outside = region.map(NonNull::from(&mut 0u8), 1, true);
            assert_eq!(outside.unwrap_err(), DmaError::Unmappable);
        }
    }
}
