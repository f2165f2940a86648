//! Keeps a card whose bus addresses are off by a page from spoiling the port's allocator.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use crate::hal::{
    BusAddr, Clock, DmaAlloc, DmaBlock, DmaError, DmaMapping, Mmio, PciConfig, Platform,
};

/// A platform whose first block, where every card writes its first answer, has a spare page on each side.
pub(super) struct Guarded {
    platform: &'static dyn Platform,
    first: AtomicPtr<u8>,
}

impl Guarded {
    pub(super) fn new(platform: &'static dyn Platform) -> Self {
        Self { platform, first: AtomicPtr::default() }
    }

    /// The room on each side of a block, and the layout of the whole.
    fn padded(&self, layout: Layout) -> Option<(usize, Layout)> {
        let side = self.page_size().max(layout.align());
        let size = layout.size().checked_add(side.checked_mul(2)?)?;
        Some((side, Layout::from_size_align(size, layout.align()).ok()?))
    }
}

// SAFETY: every part is the platform's, or passes each call on to the platform's.
unsafe impl Platform for Guarded {
    fn config(&self) -> &dyn PciConfig {
        self.platform.config()
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        self.platform.bar(index)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        self
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        self.platform.private()
    }

    fn clock(&self) -> &dyn Clock {
        self.platform.clock()
    }

    fn reset(&self) -> bool {
        self.platform.reset()
    }
}

// SAFETY: a block is one of the platform's, or lies inside one and keeps its alignment.
unsafe impl DmaAlloc for Guarded {
    fn page_size(&self) -> usize {
        self.platform.dma().page_size()
    }

    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        let padded = self.padded(layout).filter(|_| self.first.load(Relaxed).is_null());
        let Some((side, whole)) = padded else { return self.platform.dma().alloc(layout, limit) };
        let block = self.platform.dma().alloc(whole, limit)?;
        // SAFETY: that is inside the block.
        let cpu = unsafe { block.cpu().add(side) };
        self.first.store(cpu.as_ptr(), Relaxed);
        Ok(DmaBlock::new(cpu, block.bus().offset(side), layout))
    }

    unsafe fn free(&self, mut block: DmaBlock) {
        if self.first.load(Relaxed) == block.cpu().as_ptr()
            && let Some((side, whole)) = self.padded(block.layout())
        {
            self.first.store(ptr::null_mut(), Relaxed);
            // SAFETY: `alloc` added as much.
            let cpu = unsafe { block.cpu().sub(side) };
            block = DmaBlock::new(cpu, BusAddr(block.bus().0 - side as u64), whole);
        }
        // SAFETY: the caller's duty is the same.
        unsafe { self.platform.dma().free(block) }
    }

    unsafe fn map(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<DmaMapping, DmaError> {
        // SAFETY: as above.
        unsafe { self.platform.dma().map(start, len, writable) }
    }

    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr {
        self.platform.dma().page(mapping, index)
    }

    unsafe fn unmap(&self, mapping: DmaMapping) {
        // SAFETY: as above.
        unsafe { self.platform.dma().unmap(mapping) }
    }
}
