//! A platform that shows a test what the driver writes to registers, and where its memory lies.

use std::alloc::{GlobalAlloc, Layout};
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bareverbs::hal::*;
use bareverbs_model::Host;

/// A store to a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Store {
    pub offset: usize,
    pub width: usize,
}

#[derive(Debug, Default)]
pub struct Seen {
    /// The stores since a test asked for them.
    pub stores: Option<Vec<Store>>,
    /// The addresses of the live DMA blocks, oldest first.
    pub blocks: Vec<Range<usize>>,
}

/// A test's view of a [`Spy`].
#[derive(Clone, Debug, Default)]
pub struct Watch(Arc<Mutex<Seen>>);

impl Watch {
    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().expect("nothing panics under this lock")
    }

    /// The stores that `action` makes.
    pub fn stores<T>(&self, action: impl FnOnce() -> T) -> (T, Vec<Store>) {
        self.seen().stores = Some(Vec::new());
        (action(), self.seen().stores.take().unwrap_or_default())
    }
}

pub struct Spy {
    host: Arc<Host>,
    watch: Watch,
    bars: Vec<Bar>,
}

struct Bar {
    host: Arc<Host>,
    watch: Watch,
    index: u8,
}

impl Spy {
    pub fn new(host: Host, watch: &Watch) -> Self {
        let host = Arc::new(host);
        let indices = (0..6).filter(|&index| host.bar(index).is_some());
        let bars = indices.map(|index| Bar { host: host.clone(), watch: watch.clone(), index });
        Self { bars: bars.collect(), host, watch: watch.clone() }
    }
}

// SAFETY: every call goes on to the host.
unsafe impl Platform for Spy {
    fn config(&self) -> &dyn PciConfig {
        self.host.config()
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        Some(self.bars.iter().find(|bar| bar.index == index)?)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        self
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        self.host.private()
    }

    fn clock(&self) -> &dyn Clock {
        self.host.clock()
    }

    fn interrupt(&self) -> Interrupt {
        self.host.interrupt()
    }

    fn wait_for_interrupt(&self, timeout: Duration) {
        self.host.wait_for_interrupt(timeout);
    }

    fn wants_idle(&self) -> bool {
        self.host.wants_idle()
    }

    fn idle(&self) {
        self.host.idle();
    }
}

// SAFETY: every call goes on to the host.
unsafe impl DmaAlloc for Spy {
    fn page_size(&self) -> usize {
        self.host.dma().page_size()
    }

    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        let block = self.host.dma().alloc(layout, limit)?;
        let start = block.cpu().as_ptr().expose_provenance();
        self.watch.seen().blocks.push(start..start + layout.size());
        Ok(block)
    }

    unsafe fn free(&self, block: DmaBlock) {
        self.watch.seen().blocks.retain(|it| it.start != block.cpu().addr().get());
        // SAFETY: the caller's duty is the same.
        unsafe { self.host.dma().free(block) }
    }

    unsafe fn map(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<DmaMapping, DmaError> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.host.dma().map(start, len, writable) }
    }

    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr {
        self.host.dma().page(mapping, index)
    }

    unsafe fn unmap(&self, mapping: DmaMapping) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.host.dma().unmap(mapping) }
    }
}

impl Bar {
    fn inner(&self) -> &dyn Mmio {
        self.host.bar(self.index).expect("the host had this BAR before")
    }

    fn note(&self, offset: usize, width: usize) -> &dyn Mmio {
        if let Some(stores) = &mut self.watch.seen().stores {
            stores.push(Store { offset, width });
        }
        self.inner()
    }
}

// SAFETY: every call goes on to the host.
unsafe impl Mmio for Bar {
    fn size(&self) -> usize {
        self.inner().size()
    }

    fn read32(&self, offset: usize) -> u32 {
        self.inner().read32(offset)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.note(offset, 4).write32(offset, value) }
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.note(offset, 8).write64(offset, value) }
    }

    fn combine_writes(&self, range: Range<usize>) -> bool {
        self.inner().combine_writes(range)
    }
}
