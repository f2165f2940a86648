//! A platform that shows a test what the driver writes to registers, and where its memory lies.
//! A test can also step in between two of the driver's accesses, as the card or another thread may.

use std::alloc::{GlobalAlloc, Layout};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use bareverbs::hal::*;
use bareverbs_model::Host;

/// A store to a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Store {
    pub offset: usize,
    pub width: usize,
}

/// Where the driver is when a test steps in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    BeforeStore,
    AfterStore,
    AfterLoad,
    BeforeSleep,
}

struct Hook(Box<dyn FnMut(Step) + Send>);

impl std::fmt::Debug for Hook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Hook")
    }
}

#[derive(Debug, Default)]
pub struct Seen {
    hook: Option<Hook>,
    host: Weak<Host>,
    /// The stores since a test asked for them.
    pub stores: Option<Vec<Store>>,
    /// The addresses of the live DMA blocks, oldest first.
    pub blocks: Vec<Range<usize>>,
    /// How many times slower than its driver's clock the card works, if it does.
    pub slowness: Option<u32>,
    /// How far that has put the driver's clock ahead.
    lead: Duration,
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

    /// The DMA blocks that `action` allocates and keeps. It must free no older one.
    pub fn blocks<T>(&self, action: impl FnOnce() -> T) -> (T, Vec<Range<usize>>) {
        let older = self.seen().blocks.len();
        (action(), self.seen().blocks[older..].to_vec())
    }

    /// Calls `hook` at each step of `action`, but not at the hook's own.
    pub fn meddle<T>(
        &self,
        hook: impl FnMut(Step) + Send + 'static,
        action: impl FnOnce() -> T,
    ) -> T {
        self.seen().hook = Some(Hook(Box::new(hook)));
        let result = action();
        let hook = self.seen().hook.take();
        drop(hook);
        result
    }

    /// Whether the CPU would enter the card's interrupt handler now. That uses up an MSI-X
    /// message. INTx is a level, which only the driver can lower.
    pub fn takes_interrupt(&self) -> bool {
        const COMMAND: u16 = 4;
        const INTX_STATUS: u32 = 1 << 19;
        let host = self.seen().host.upgrade().expect("the device is open");
        if host.interrupt() == Interrupt::Pin {
            return host.config().read32(COMMAND) & INTX_STATUS != 0;
        }
        // A wait that an interrupt ends takes none of the fabric's time.
        let start = host.clock().now();
        host.wait_for_interrupt(Duration::from_nanos(1));
        host.clock().now() == start
    }

    fn pass(&self, step: Step) {
        let Some(mut hook) = self.seen().hook.take() else { return };
        hook.0(step);
        self.seen().hook = Some(hook);
    }
}

/// Reads DMA memory. A software card runs only when it is called, so it cannot be writing.
///
/// # Safety
///
/// The range is part of a live block.
pub unsafe fn peek(range: &Range<usize>) -> Vec<u8> {
    // SAFETY: the caller's duty covers it.
    unsafe { std::slice::from_raw_parts(ptr::with_exposed_provenance(range.start), range.len()) }
        .to_vec()
}

/// Writes DMA memory, as a card may.
///
/// # Safety
///
/// The bytes land in a live block.
pub unsafe fn poke(at: usize, bytes: &[u8]) {
    // SAFETY: the caller's duty covers it.
    unsafe { ptr::with_exposed_provenance_mut::<u8>(at).copy_from(bytes.as_ptr(), bytes.len()) }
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
        watch.seen().host = Arc::downgrade(&host);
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
        self
    }

    fn interrupt(&self) -> Interrupt {
        self.host.interrupt()
    }

    fn wait_for_interrupt(&self, timeout: Duration) {
        self.watch.pass(Step::BeforeSleep);
        self.host.wait_for_interrupt(timeout);
    }

    fn wants_idle(&self) -> bool {
        self.host.wants_idle()
    }

    fn idle(&self) {
        self.host.idle();
    }
}

impl Clock for Spy {
    fn now(&self) -> Duration {
        self.host.clock().now() + self.watch.seen().lead
    }

    fn pause(&self, duration: Duration) {
        let for_card = duration / self.watch.seen().slowness.unwrap_or(1);
        self.watch.seen().lead += duration - for_card;
        self.host.clock().pause(for_card);
    }

    fn seed(&self) -> u64 {
        self.host.clock().seed()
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

    fn store(&self, offset: usize, width: usize, write: impl FnOnce(&dyn Mmio)) {
        if let Some(stores) = &mut self.watch.seen().stores {
            stores.push(Store { offset, width });
        }
        self.watch.pass(Step::BeforeStore);
        write(self.inner());
        self.watch.pass(Step::AfterStore);
    }
}

// SAFETY: every call goes on to the host.
unsafe impl Mmio for Bar {
    fn size(&self) -> usize {
        self.inner().size()
    }

    fn read32(&self, offset: usize) -> u32 {
        let value = self.inner().read32(offset);
        self.watch.pass(Step::AfterLoad);
        value
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's duty is the same.
        self.store(offset, 4, |bar| unsafe { bar.write32(offset, value) });
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller's duty is the same.
        self.store(offset, 8, |bar| unsafe { bar.write64(offset, value) });
    }

    fn combine_writes(&self, range: Range<usize>) -> bool {
        self.inner().combine_writes(range)
    }
}
