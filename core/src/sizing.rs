//! How much memory a program's own queues and regions take, found by making them.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::NonNull;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use crate::hal::{
    BusAddr, Clock, CpuFence, DmaAlloc, DmaBlock, DmaError, DmaMapping, Interrupt, Mmio, PciConfig,
    Platform, Region,
};
use crate::{Device, Error, MemoryNeeds, Profile, Result};

impl Profile {
    /// As [`memory`](Self::memory), with the most that `make` holds at any time on top.
    ///
    /// It opens the card, lets `make` create the program's queues, pools and regions, and counts. So
    /// run it once where there is room: on the board with all its memory, or on a software card with
    /// the real one's figures. A 64-bit machine gives figures that are safe for a 32-bit one.
    ///
    /// ```
    /// use bareverbs::{Profile, QpConfig};
    /// use bareverbs_model::{Fabric, Model};
    ///
    /// let platform = Fabric::new().add(Model::Mlx4)?.host()?;
    /// let needs = Profile::small().memory_with(platform, |device| {
    ///     let (pd, cq) = (device.create_pd()?, device.create_cq(256)?);
    ///     Ok((pd.create_qp(&cq, &cq, QpConfig::reliable().depth(128))?, pd.create_pool(128, 4096)?))
    /// })?;
    /// assert!(needs.dma_bytes > 128 * 4096);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn memory_with<P: Platform, T>(
        &self,
        mut platform: P,
        make: impl FnOnce(&Device) -> Result<T>,
    ) -> Result<MemoryNeeds> {
        let mut needs = self.memory(&mut platform)?;
        let device = Device::open_with(
            Counting { platform, dma: Gauge::default(), private: Gauge::default() },
            self,
        )?;
        // SAFETY: the device outlives the reference.
        let platform =
            unsafe { device.platform() }.ok_or(Error::Invalid("the device has no platform"))?;
        // SAFETY: that is the value which it was opened with.
        let Counting::<P> { dma, private, .. } = unsafe { &*core::ptr::from_ref(platform).cast() };
        let before = [dma, private].map(Gauge::restart);
        make(&device)?;
        needs.dma_bytes = needs.dma_bytes.saturating_add(dma.peak.load(Relaxed) - before[0]);
        needs.private_bytes =
            needs.private_bytes.saturating_add(private.peak.load(Relaxed) - before[1]);
        Ok(needs)
    }
}

#[derive(Default)]
struct Gauge {
    now: AtomicUsize,
    peak: AtomicUsize,
}

impl Gauge {
    fn add(&self, bytes: usize) {
        self.peak.fetch_max(self.now.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }

    /// Forgets the peak, and returns what is in use.
    fn restart(&self) -> usize {
        let now = self.now.load(Relaxed);
        self.peak.store(now, Relaxed);
        now
    }
}

struct Counting<P> {
    platform: P,
    dma: Gauge,
    private: Gauge,
}

impl<P: Platform> Counting<P> {
    /// Most blocks start at a page, so whatever lies between two takes whole pages.
    fn dma_bytes(&self, layout: Layout) -> usize {
        let page = self.page_size();
        layout.size().next_multiple_of(page) + layout.align().saturating_sub(page)
    }
}

/// The most of a [`Region`] that an allocation takes, with the gap that aligns it.
fn private_bytes(layout: Layout) -> usize {
    Region::footprint(layout.size()) + layout.align().saturating_sub(Region::footprint(1))
}

// SAFETY: every part is the platform's, or passes each call on to the platform's.
unsafe impl<P: Platform> Platform for Counting<P> {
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
        self
    }

    fn clock(&self) -> &dyn Clock {
        self.platform.clock()
    }

    fn reset(&self) -> bool {
        self.platform.reset()
    }

    fn interrupt(&self) -> Interrupt {
        self.platform.interrupt()
    }

    fn wait_for_interrupt(&self, timeout: Duration) {
        self.platform.wait_for_interrupt(timeout);
    }

    fn cpu_fence(&self) -> Option<CpuFence> {
        self.platform.cpu_fence()
    }

    fn wants_idle(&self) -> bool {
        self.platform.wants_idle()
    }

    fn idle(&self) {
        self.platform.idle();
    }
}

// SAFETY: every call goes unchanged to the platform's allocator.
unsafe impl<P: Platform> GlobalAlloc for Counting<P> {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.private.add(private_bytes(layout));
        // SAFETY: the caller's duty is the same.
        unsafe { self.platform.private().alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        self.private.now.fetch_sub(private_bytes(layout), Relaxed);
        // SAFETY: the caller's duty is the same.
        unsafe { self.platform.private().dealloc(start, layout) }
    }
}

// SAFETY: as above.
unsafe impl<P: Platform> DmaAlloc for Counting<P> {
    fn page_size(&self) -> usize {
        self.platform.dma().page_size()
    }

    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        self.platform.dma().alloc(layout, limit).inspect(|_| self.dma.add(self.dma_bytes(layout)))
    }

    unsafe fn free(&self, block: DmaBlock) {
        self.dma.now.fetch_sub(self.dma_bytes(block.layout()), Relaxed);
        // SAFETY: the caller's duty is the same.
        unsafe { self.platform.dma().free(block) }
    }

    unsafe fn map(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<DmaMapping, DmaError> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.platform.dma().map(start, len, writable) }
    }

    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr {
        self.platform.dma().page(mapping, index)
    }

    unsafe fn unmap(&self, mapping: DmaMapping) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.platform.dma().unmap(mapping) }
    }
}
