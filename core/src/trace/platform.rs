//! The wrapper around a platform.

use core::alloc::{GlobalAlloc, Layout};
use core::fmt;
use core::ops::Range;
use core::ptr::{self, NonNull};
use core::time::Duration;

use super::recorder::{AnyWatcher, Blocks, Recorder};
use super::{Event, Record, Space};
use crate::hal::{
    BusAddr, Clock, DmaAlloc, DmaBlock, DmaError, DmaMapping, Interrupt, Mmio, PciConfig, Platform,
};
use crate::sync::Lock;

/// A [`Platform`] that reports all that goes through its [`Mmio`], [`PciConfig`] and [`DmaAlloc`].
///
/// It makes no access and no allocation of its own, so a software card runs as it would without
/// it. On a real card each doorbell becomes a call. Each access is made and reported under one
/// lock, so records have the order that the card saw, from any number of threads. Reporting a
/// firmware command takes 4 KiB of stack, and its mailboxes are read only if they lie in the first
/// 24 live DMA blocks. A write is reported before it is made. If the sink panics, the program
/// aborts.
///
/// The [module's example](super) uses it.
pub struct Traced<P: Platform, F: FnMut(&Record<'_>) + Send + 'static> {
    recorder: Lock<Recorder<F>>,
    platform: P,
}

impl<P: Platform, F: FnMut(&Record<'_>) + Send + 'static> Traced<P, F> {
    /// Wraps `platform`. `sink` gets each record. It must not use the card, whose lock is held.
    /// If it panics the program aborts, because a driver cannot stop half way through a command.
    pub fn new(platform: P, sink: F) -> Self {
        Self { recorder: Lock::new(Recorder::new(sink)), platform }
    }

    /// Sets the [`Record::card`] that tells this card from others in one file. The default is 1,
    /// and a reader takes up to 4096.
    #[must_use]
    pub fn card(mut self, number: u32) -> Self {
        self.recorder.get_mut().card = number;
        self
    }

    fn note(&self, event: Event<'_>, change: impl FnOnce(&mut Blocks)) {
        let mut recorder = self.recorder.lock(self.clock());
        recorder.watch(self.clock(), |watcher, scene| {
            watcher.look(scene);
            (scene.emit)(event);
        });
        change(&mut recorder.blocks);
    }

    fn read(&self, at: (Space, u64), access: &dyn Fn() -> u32) -> u32 {
        let mut recorder = self.recorder.lock(self.clock());
        let value = access();
        recorder.watch(self.clock(), |it, scene| it.read(scene, at, &value.to_le_bytes()));
        value
    }

    /// The record comes first, so that a write that hangs the machine is its trace's last line.
    fn write(&self, at: (Space, u64), data: &[u8], access: &dyn Fn()) {
        let mut recorder = self.recorder.lock(self.clock());
        recorder.watch(self.clock(), |watcher, scene| watcher.write(scene, at, data));
        access();
        recorder.watch(self.clock(), AnyWatcher::look);
    }

    fn view<const N: u8>(&self) -> &View<P, F, N> {
        // SAFETY: a view is a transparent wrapper around this type.
        unsafe { &*ptr::from_ref(self).cast() }
    }
}

impl<P: Platform, F: FnMut(&Record<'_>) + Send + 'static> Drop for Traced<P, F> {
    fn drop(&mut self) {
        self.note(Event::End, |_| {});
    }
}

impl<P: Platform + fmt::Debug, F: FnMut(&Record<'_>) + Send + 'static> fmt::Debug for Traced<P, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Traced").field(&self.platform).finish()
    }
}

/// The wrapper as BAR `N`, or as the configuration space and the allocator. It holds no pointer to
/// the wrapper, which may therefore move.
#[repr(transparent)]
struct View<P: Platform, F: FnMut(&Record<'_>) + Send + 'static, const N: u8>(Traced<P, F>);

// SAFETY: every call goes on to the platform, and each method returns the same view every time.
unsafe impl<P: Platform, F: FnMut(&Record<'_>) + Send + 'static> Platform for Traced<P, F> {
    fn config(&self) -> &dyn PciConfig {
        self.view::<0>()
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        self.platform.bar(index)?;
        Some(match index {
            0 => self.view::<0>(),
            1 => self.view::<1>(),
            2 => self.view::<2>(),
            3 => self.view::<3>(),
            4 => self.view::<4>(),
            5 => self.view::<5>(),
            _ => return None,
        })
    }

    fn dma(&self) -> &dyn DmaAlloc {
        self.view::<0>()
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

    fn interrupt(&self) -> Interrupt {
        self.platform.interrupt()
    }

    fn wait_for_interrupt(&self, timeout: Duration) {
        self.platform.wait_for_interrupt(timeout);
    }

    fn cpu_fence(&self) -> Option<crate::hal::CpuFence> {
        self.platform.cpu_fence()
    }

    fn directory(&self) -> Option<&dyn crate::hal::Directory> {
        self.platform.directory()
    }

    fn wants_idle(&self) -> bool {
        self.platform.wants_idle()
    }

    fn idle(&self) {
        self.platform.idle();
    }
}

// SAFETY: each call is the same one call of the platform's BAR, and there is no direct pointer.
unsafe impl<P: Platform, F: FnMut(&Record<'_>) + Send + 'static, const N: u8> Mmio
    for View<P, F, N>
{
    fn size(&self) -> usize {
        self.0.platform.bar(N).map_or(0, Mmio::size)
    }

    fn read32(&self, offset: usize) -> u32 {
        let Some(bar) = self.0.platform.bar(N) else { return u32::MAX };
        self.0.read((Space::Bar(N), offset as u64), &|| bar.read32(offset))
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        let Some(bar) = self.0.platform.bar(N) else { return };
        // SAFETY: the caller's duty is the same.
        let access = || unsafe { bar.write32(offset, value) };
        self.0.write((Space::Bar(N), offset as u64), &value.to_le_bytes(), &access);
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        let Some(bar) = self.0.platform.bar(N) else { return };
        // SAFETY: the caller's duty is the same.
        let access = || unsafe { bar.write64(offset, value) };
        self.0.write((Space::Bar(N), offset as u64), &value.to_le_bytes(), &access);
    }

    fn combine_writes(&self, range: Range<usize>) -> bool {
        self.0.platform.bar(N).is_some_and(|bar| bar.combine_writes(range))
    }
}

// SAFETY: each call is the same one call of the platform's.
unsafe impl<P: Platform, F: FnMut(&Record<'_>) + Send + 'static> PciConfig for View<P, F, 0> {
    fn read32(&self, offset: u16) -> u32 {
        self.0.read((Space::Config, offset.into()), &|| self.0.platform.config().read32(offset))
    }

    unsafe fn write32(&self, offset: u16, value: u32) {
        // SAFETY: the caller's duty is the same.
        let access = || unsafe { self.0.platform.config().write32(offset, value) };
        self.0.write((Space::Config, offset.into()), &value.to_le_bytes(), &access);
    }
}

// SAFETY: the memory is the platform's, and is only read here.
unsafe impl<P: Platform, F: FnMut(&Record<'_>) + Send + 'static> DmaAlloc for View<P, F, 0> {
    fn page_size(&self) -> usize {
        self.0.platform.dma().page_size()
    }

    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        let outcome = self.0.platform.dma().alloc(layout, limit);
        let copy = outcome.as_ref().ok().map(|it| DmaBlock::new(it.cpu(), it.bus(), layout));
        let (address, size) = (copy.as_ref().map(DmaBlock::bus), layout.size() as u64);
        self.0.note(Event::Alloc { address, size }, |blocks| {
            if let Some(room) = blocks.0.iter_mut().find(|room| room.is_none()) {
                *room = copy;
            }
        });
        outcome
    }

    unsafe fn free(&self, block: DmaBlock) {
        let (address, size) = (block.bus(), block.layout().size() as u64);
        self.0.note(Event::Free { address, size }, |blocks| {
            blocks.0.iter_mut().for_each(|it| _ = it.take_if(|it| it.bus() == address));
        });
        // SAFETY: the caller's duty is the same.
        unsafe { self.0.platform.dma().free(block) }
    }

    unsafe fn map(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<DmaMapping, DmaError> {
        // SAFETY: the caller's duty is the same.
        let outcome = unsafe { self.0.platform.dma().map(start, len, writable) };
        let address = outcome.as_ref().ok().map(|mapping| self.page(mapping, 0));
        self.0.note(Event::Map { address, size: len as u64 }, |_| {});
        outcome
    }

    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr {
        self.0.platform.dma().page(mapping, index)
    }

    unsafe fn unmap(&self, mapping: DmaMapping) {
        let (address, size) = (self.page(&mapping, 0), mapping.size() as u64);
        self.0.note(Event::Unmap { address, size }, |_| {});
        // SAFETY: the caller's duty is the same.
        unsafe { self.0.platform.dma().unmap(mapping) }
    }
}
