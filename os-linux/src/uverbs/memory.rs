//! Memory for rings and buffers. The kernel pins it and finds its bus addresses itself.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Mutex, PoisonError};

use bareverbs::hal::{BusAddr, DmaAlloc, DmaBlock, DmaError, DmaMapping};

use crate::fork::Guard;
use crate::sys::{self, Mapping};

/// Gives each block pages of its own, so that no child misses anything else, and so that a page
/// that the kernel still pins is never used again.
#[derive(Debug)]
pub struct Pages {
    guard_forks: bool,
    blocks: Mutex<BTreeMap<usize, (Option<Guard>, Mapping)>>,
}

impl Pages {
    pub fn get(guard_forks: bool) -> &'static Self {
        static PLAIN: Pages = Pages { guard_forks: false, blocks: Mutex::new(BTreeMap::new()) };
        static GUARDED: Pages = Pages { guard_forks: true, blocks: Mutex::new(BTreeMap::new()) };
        if guard_forks { &GUARDED } else { &PLAIN }
    }
}

// SAFETY: each block is a mapping of its own, and the kernel makes what it pins coherent. No bus
// address is ever used, and zero has every alignment.
unsafe impl DmaAlloc for Pages {
    fn page_size(&self) -> usize {
        sys::page_size()
    }

    fn alloc(&self, layout: Layout, _: BusAddr) -> Result<DmaBlock, DmaError> {
        let mapping = Mapping::anonymous(layout.size(), 0).map_err(|_| DmaError::Exhausted)?;
        let start = mapping.start();
        let guard =
            self.guard_forks.then(|| Guard::until_unmapped(start, layout.size())).transpose();
        let block = (guard.map_err(|_| DmaError::Exhausted)?, mapping);
        self.blocks
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(start.addr().get(), block);
        Ok(DmaBlock::new(start, BusAddr(0), layout))
    }

    unsafe fn free(&self, block: DmaBlock) {
        self.blocks
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .remove(&block.cpu().addr().get());
    }

    /// Memory reaches the card only by being registered.
    unsafe fn map(&self, _: NonNull<u8>, _: usize, _: bool) -> Result<DmaMapping, DmaError> {
        Err(DmaError::Unmappable)
    }

    fn page(&self, _: &DmaMapping, _: usize) -> BusAddr {
        BusAddr(0)
    }

    unsafe fn unmap(&self, _: DmaMapping) {}
}
