//! Memory that shows a leak or a use after free, and a clock whose pauses let loom switch threads.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::NonNull;
use std::sync::Mutex;
use std::time::Duration;

use bareverbs::backend::{Allocator, Dma, Services};
use bareverbs::hal::{BusAddr, Clock, DmaAlloc, DmaBlock, DmaError, DmaMapping};

/// Each block, and whether it is live. None is reused, and one that is freed is filled with junk.
#[derive(Default)]
struct Host(Mutex<Vec<(usize, Layout, bool)>>);

/// Runs `body`, which must free all that it allocates and keep no copy of the services.
pub fn with_services(body: impl FnOnce(Services)) {
    let pointer = Box::into_raw(Box::<Host>::default());
    // SAFETY: the box is freed below, after every user.
    let host = unsafe { &*pointer };
    body(Services {
        private: Allocator(host),
        dma: Dma { source: host, limit: BusAddr::MAX },
        clock: host,
    });
    // SAFETY: the pointer came from a box, and the body is over.
    for (block, layout, is_live) in unsafe { Box::from_raw(pointer) }.0.into_inner().unwrap() {
        assert!(!is_live, "{} bytes have leaked", layout.size());
        // SAFETY: the system gave this block for this layout.
        unsafe { System.dealloc(block as *mut u8, layout) };
    }
}

// SAFETY: every block comes from the system.
unsafe impl GlobalAlloc for Host {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's duty is the same.
        let block = unsafe { System.alloc(layout) };
        self.0.lock().unwrap().push((block as usize, layout, true));
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let mut blocks = self.0.lock().unwrap();
        let known = blocks.iter_mut().find(|known| **known == (block as usize, layout, true));
        known.expect("the block is live").2 = false;
        // SAFETY: the caller gives the block up.
        unsafe { block.write_bytes(0xdd, layout.size()) };
    }
}

// SAFETY: no card uses the memory.
unsafe impl DmaAlloc for Host {
    fn page_size(&self) -> usize {
        4096
    }

    fn alloc(&self, layout: Layout, _: BusAddr) -> Result<DmaBlock, DmaError> {
        // SAFETY: the driver never asks for zero bytes.
        let block = NonNull::new(unsafe { GlobalAlloc::alloc(self, layout) }).unwrap();
        Ok(DmaBlock::new(block, BusAddr(block.addr().get() as u64), layout))
    }

    unsafe fn free(&self, block: DmaBlock) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.dealloc(block.cpu().as_ptr(), block.layout()) }
    }

    unsafe fn map(&self, _: NonNull<u8>, _: usize, _: bool) -> Result<DmaMapping, DmaError> {
        Err(DmaError::Unmappable)
    }

    fn page(&self, _: &DmaMapping, _: usize) -> BusAddr {
        unreachable!("nothing is mapped")
    }

    unsafe fn unmap(&self, _: DmaMapping) {}
}

impl Clock for Host {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn pause(&self, _: Duration) {
        loom::thread::yield_now();
    }
}
