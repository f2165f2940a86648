//! Whether a card may still touch memory.

use core::alloc::Layout;
use core::ptr::NonNull;
use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::{Acquire, Release};
use core::time::Duration;

use crate::backend::{Allocator, Deadline, Dma, Private, Services};
use crate::hal::{BusAddr, Clock, DmaAlloc, DmaBlock, DmaError, DmaMapping, Mmio, Platform};
use crate::logging::step;
use crate::pci::{Config, Enable};
use crate::{Error, Result};

/// A wait for the firmware looks at first this often, and in the end that often.
const INTERVALS: [Duration; 2] = [Duration::from_micros(2), Duration::from_millis(10)];

const RUNNING: u8 = 0;
const STOPPED: u8 = 1;
const RUNAWAY: u8 = 2;

/// Boxes a value that the card's objects refer to, with a reference that lasts as long as the box.
///
/// # Safety
///
/// The box is dropped after everything that has the reference.
pub unsafe fn pinned<T>(
    platform: &'static dyn Platform,
    value: T,
) -> Result<(Private<T>, &'static T)> {
    let boxed = Allocator(platform.private()).boxed(value)?;
    // SAFETY: a box never moves its value, and the caller keeps it.
    let reference = unsafe { Private::as_ptr(&boxed).as_ref() };
    Ok((boxed, reference))
}

/// A card's platform, whose memory is freed only while the card can be stopped.
pub struct Guard {
    pub platform: &'static dyn Platform,
    health: AtomicU8,
}

impl Guard {
    pub fn new(platform: &'static dyn Platform) -> Self {
        Self { platform, health: AtomicU8::new(RUNNING) }
    }

    pub fn config(&self) -> Config<'static> {
        Config(self.platform.config())
    }

    pub fn clock(&self) -> &'static dyn Clock {
        self.platform.clock()
    }

    pub fn private(&self) -> Allocator {
        Allocator(self.platform.private())
    }

    /// DMA memory that is leaked, not freed, if the card cannot be stopped.
    pub fn dma(&'static self) -> Dma {
        Dma { source: self, limit: BusAddr::MAX }
    }

    pub fn services(&'static self) -> Services {
        Services { private: self.private(), dma: self.dma(), clock: self.clock() }
    }

    /// The BAR with that index, which must have at least `bytes`.
    pub fn bar(&self, index: u8, bytes: usize) -> Result<&'static dyn Mmio> {
        let bar = self.platform.bar(index).filter(|bar| bar.size() >= bytes);
        bar.ok_or(Error::MissingBar { index, bytes })
    }

    /// Fails if the card is known to have failed.
    pub fn running(&self) -> Result<()> {
        match self.health.load(Acquire) {
            RUNNING => Ok(()),
            STOPPED => Err(Error::DeviceGone),
            _ => Err(Error::Unstoppable),
        }
    }

    /// The outcome of taking something from the card. One that had to be stopped on the way has
    /// let go of it too, which [`Error::DeviceGone`] tells the caller.
    pub fn let_go(&self, outcome: Result<()>) -> Result<()> {
        outcome.or_else(|error| self.running().and(Err(error)))
    }

    /// Ends the card's DMA at once, and returns what calls give from now on.
    ///
    /// Other threads may go on ringing doorbells, which now start nothing. They must not during a
    /// reset, so that is left until the card is closed.
    pub fn halt(&self) -> Error {
        if !self.config().stop() {
            self.health.store(RUNAWAY, Release);
            return Error::Unstoppable;
        }
        self.health.store(STOPPED, Release);
        Error::DeviceGone
    }

    /// Resets the function in PCI Express's own way, waits until its firmware has `booted`, and lets
    /// it reach memory.
    pub fn reset_and_start(
        &self,
        timeout: Duration,
        booted: impl FnMut() -> Result<Option<()>>,
    ) -> Result<()> {
        step!("resetting the card");
        self.config().reset_function(self.clock())?;
        step!("waiting for the firmware to start");
        let deadline = Deadline::after(self.clock(), timeout);
        deadline.wait_for("the firmware's start", INTERVALS[1], booted)?;
        // SAFETY: the reset made the card forget every address.
        unsafe { self.config().switch(Enable::BUS_MASTER | Enable::NO_PIN, Enable::empty()) };
        Ok(())
    }

    /// Waits for the firmware. One that does not answer could still act later, so it is stopped.
    pub fn await_firmware<T>(
        &self,
        what: &'static str,
        timeout: Duration,
        mut answer: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let deadline = Deadline::after(self.clock(), timeout);
        loop {
            let left = deadline.remaining(what);
            if let Some(answer) = answer()? {
                return Ok(answer);
            }
            let left = left.inspect_err(|_| _ = self.halt())?;
            self.clock()
                .pause((timeout.saturating_sub(left) / 4).clamp(INTERVALS[0], INTERVALS[1]));
        }
    }

    /// Stops the card. Unless its firmware has been `closed` step by step, it is also reset, or it
    /// would use its old addresses when its next owner enables DMA.
    pub fn stop_or_reset(&self, closed: bool) -> Result<()> {
        self.halt();
        if !closed && self.config().reset_function(self.clock()).is_ok() {
            self.halt();
        }
        crate::backend::stopped(self.running())
    }
}

// SAFETY: every call goes unchanged to the platform's allocator, or leaks.
unsafe impl DmaAlloc for Guard {
    fn page_size(&self) -> usize {
        self.platform.dma().page_size()
    }

    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        self.platform.dma().alloc(layout, limit)
    }

    unsafe fn free(&self, block: DmaBlock) {
        if !matches!(self.running(), Err(Error::Unstoppable)) {
            // SAFETY: the caller's duty is the same.
            unsafe { self.platform.dma().free(block) }
        }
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
        if !matches!(self.running(), Err(Error::Unstoppable)) {
            // SAFETY: the caller's duty is the same.
            unsafe { self.platform.dma().unmap(mapping) }
        }
    }
}
