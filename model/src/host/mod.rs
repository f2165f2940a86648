//! A card in this process, as a platform for a driver. This is the model's only `unsafe` code.

mod alloc;
mod memory;
mod plugged;

use ::alloc::boxed::Box;
use ::alloc::sync::Arc;
use core::alloc::GlobalAlloc;
use core::any::Any;
use core::ops::Range;
use core::time::Duration;

use bareverbs::hal::{Clock, Directory, DmaAlloc, Interrupt, Mmio, PciConfig, Platform};

use crate::function::Function;
use crate::function::config::{self, Config};
use crate::time::nanoseconds;
use crate::transport::Recheck;
use crate::world::World;
use crate::{Card, Error, lock};
use memory::Memory;
pub use memory::Resources;
pub use plugged::Plugged;

/// Where the host puts the first BAR, and how far apart the others are.
const BAR_SPACING: u32 = 0x1000_0000;
/// A wait for an interrupt gives other threads this part of its timeout in real time...
const REAL_WAIT_DIVISOR: u32 = 8;
/// ...and at most this much.
const MAX_REAL_WAIT: Duration = Duration::from_millis(100);
/// On a shared fabric, a wait polls until it has been quiet for this many nanoseconds.
const SPIN: u64 = 200_000;

/// How a [`Host`] behaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct HostOptions {
    page_size: usize,
    combine_writes: bool,
    interrupt: Interrupt,
    forwards_dma: bool,
}

impl HostOptions {
    /// Pages of 4 KiB, write-combining and MSI-X.
    pub const fn new() -> Self {
        Self {
            page_size: 4096,
            combine_writes: true,
            interrupt: Interrupt::MsiX,
            forwards_dma: true,
        }
    }

    /// The size of a page: a power of two from 4 to 64 KiB.
    pub const fn page_size(self, page_size: usize) -> Self {
        Self { page_size, ..self }
    }

    /// Whether the host grants write-combining, without which a driver cannot use BlueFlame.
    pub const fn combine_writes(self, combine_writes: bool) -> Self {
        Self { combine_writes, ..self }
    }

    /// Whether the bridges above the card are bus masters. If not, its writes to memory vanish,
    /// and its reads give all ones.
    pub const fn forwards_dma(self, forwards_dma: bool) -> Self {
        Self { forwards_dma, ..self }
    }

    /// How the card's interrupt is wired.
    pub const fn interrupt(self, interrupt: Interrupt) -> Self {
        Self { interrupt, ..self }
    }
}

impl Default for HostOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// A machine with one [`Card`] in it, for a driver in this process.
///
/// It punishes shortcuts: bus addresses differ from pointers and need all 64 bits, mapped pages
/// are not contiguous, new memory holds junk, and DMA to anything else is a violation. Its clock
/// is the fabric's, so in virtual time sleeping costs nothing. The card keeps its state when the host is dropped,
/// as a real one does when its driver exits.
pub struct Host {
    card: Card,
    options: HostOptions,
    bars: [Bar; 3],
    directory: Option<Arc<dyn Directory>>,
}

impl core::fmt::Debug for Host {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Host").field("card", &self.card).finish_non_exhaustive()
    }
}

struct Bar {
    card: Card,
    index: u8,
    size: usize,
    combines: bool,
}

impl Card {
    /// Puts the card into a host with the default options.
    pub fn host(&self) -> Result<Host, Error> {
        self.host_with(HostOptions::new())
    }

    /// Puts the card into a host, which gives its BARs addresses. Bus mastering is left to the
    /// driver.
    pub fn host_with(&self, options: HostOptions) -> Result<Host, Error> {
        if !options.page_size.is_power_of_two() || !(4096..=65536).contains(&options.page_size) {
            return Err(Error::PageSize(options.page_size));
        }
        let mut world = self.fabric.world();
        self.take(&mut world)?;
        let directory = world.directory.clone();
        let function = world.card(self.index).function();
        if memory_of(function).is_none() {
            function.bus = Box::new(Memory::default());
        }
        (function.synchronous, function.is_cut_off) = (true, !options.forwards_dma);
        if function.is_harsh {
            function.config.raise_payload();
            function.root_payload = Some(function.config.payload());
        }
        let config = &mut function.config;
        let bars = [0, 2, 4].map(|index| {
            config.write(Config::bar_register(index), BAR_SPACING * u32::from(index + 1), !0);
            let size = config.bar_size(index) as usize;
            Bar { card: self.clone(), index, size, combines: options.combine_writes }
        });
        config.write(config::COMMAND, !0, config::MEMORY_SPACE);
        let host = Host { card: self.clone(), options, bars, directory };
        host.wire_interrupt(function);
        Ok(host)
    }

    /// What drivers have taken from this card's hosts and not given back.
    pub fn resources(&self) -> Resources {
        self.function(|function| memory_of(function).map(|memory| memory.resources))
            .unwrap_or_default()
    }
}

fn memory_of(function: &mut Function) -> Option<&mut Memory> {
    (&mut *function.bus as &mut dyn Any).downcast_mut()
}

impl Host {
    fn memory_in<'a>(&self, world: &'a mut World) -> &'a mut Memory {
        let function = world.card(self.card.index).function();
        memory_of(function).expect("a card keeps its host's memory while the host lives")
    }

    fn memory<T>(&self, action: impl FnOnce(&mut Memory) -> T) -> T {
        action(self.memory_in(&mut self.card.fabric.world()))
    }

    /// MSI-X is the platform's to enable, and again after a reset of the card has cleared it.
    fn wire_interrupt(&self, function: &mut Function) {
        let enable = if self.options.interrupt == Interrupt::MsiX { !0 } else { 0 };
        function.config.write(config::MSIX, enable, config::MSIX_ENABLE);
    }

    fn is_interrupted(&self, world: &mut World) -> bool {
        let memory = self.memory_in(world);
        match self.options.interrupt {
            Interrupt::Pin => memory.interrupted || memory.pin,
            _ => memory.interrupted,
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.card.fabric.world().seats[self.card.index].taken = false;
    }
}

// SAFETY: a card has one host or slot at a time; every part is the host itself or a field of it;
// allocations live on the heap; and private memory has no bus address.
unsafe impl Platform for Host {
    fn config(&self) -> &dyn PciConfig {
        self
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        Some(self.bars.iter().find(|bar| bar.index == index && bar.size != 0)?)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        self
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        alloc::Private::of(self)
    }

    fn clock(&self) -> &dyn Clock {
        self
    }

    fn interrupt(&self) -> Interrupt {
        self.card.function(|function| self.wire_interrupt(function));
        self.options.interrupt
    }

    fn wait_for_interrupt(&self, timeout: Duration) {
        let fabric = &self.card.fabric;
        let mut world = fabric.world();
        self.wire_interrupt(world.card(self.card.index).function());
        world.recheck(Recheck::Some);
        let (end, mut busy) = (world.now.saturating_add(nanoseconds(timeout)), world.run());
        if !self.is_interrupted(&mut world) {
            // The driver is about to sleep, so none of its failed queue pairs may be passed over.
            world.recheck(Recheck::All);
            busy |= world.run();
        }
        // Another process is likely to answer sooner than a thread can sleep and be woken.
        let start = world.now;
        let is_near = |world: &World| {
            world.switch.uplink_traffic().is_some_and(|(last, _)| {
                world.now < end.min(last.saturating_add(SPIN)).min(start + 4 * SPIN)
            })
        };
        while world.pace.is_real() && is_near(&world) && !self.is_interrupted(&mut world) {
            world.pace.is_attended = true;
            drop(world);
            lock::yield_now();
            world = fabric.world();
            busy |= world.run();
        }
        if busy && world.sleepers != 0 {
            fabric.0.wake();
        }
        // In virtual time only a thread that has not used the fabric yet can end this wait before
        // the next timer, so that gets a little real time to.
        let is_quiet = world.next_timer().is_none_or(|timer| timer > end);
        let grace = if is_quiet {
            (timeout / REAL_WAIT_DIVISOR).min(MAX_REAL_WAIT)
        } else {
            Duration::ZERO
        };
        let watch = lock::Stopwatch::start();
        while !self.is_interrupted(&mut world) {
            let left = match world.pace.is_real() {
                true => end.checked_sub(world.now).map(Duration::from_nanos),
                false => watch.left_of(grace),
            };
            let Some(left) = left else {
                world.advance(end, |world| self.is_interrupted(world));
                break;
            };
            world.pace.leave_unattended();
            fabric.schedule(&mut world);
            world.sleepers += 1;
            world = fabric.0.wait(world, left);
            world.sleepers -= 1;
            world.now = world.now.saturating_add(world.pace.enter());
        }
        fabric.schedule(&mut world);
        self.memory_in(&mut world).interrupted = false;
        if world.sleepers != 0 {
            fabric.0.wake();
        }
    }

    fn directory(&self) -> Option<&dyn Directory> {
        self.directory.as_deref()
    }

    fn wants_idle(&self) -> bool {
        true
    }

    fn idle(&self) {
        let busy = self.card.fabric.change(|world| {
            world.recheck(Recheck::Some);
            world.pace.is_attended = true;
            let busy = world.run();
            match world.next_timer() {
                Some(timer) if !busy && !world.pace.is_real() => world.now = world.now.max(timer),
                _ => return busy,
            }
            world.run()
        });
        if !busy {
            lock::yield_now();
        }
    }
}

impl Clock for Host {
    fn now(&self) -> Duration {
        self.card.fabric.now()
    }

    /// A process may take the seat of one that has died, and must not repeat its numbers.
    fn seed(&self) -> u64 {
        self.directory.as_ref().map_or(0, |_| self.card.fabric.world().switch.epoch)
    }

    fn pause(&self, duration: Duration) {
        let (is_real, time) = self.card.fabric.change(|world| {
            let skipped = if world.pace.is_real() { 0 } else { nanoseconds(duration).max(1) };
            world.advance(world.now.saturating_add(skipped), |_| false);
            (world.pace.is_real(), world.pace.time)
        });
        // Otherwise this thread is the only user, and on a busy machine a yield would cost it its turn.
        if is_real {
            lock::sleep(duration);
        } else if time == crate::Time::Virtual {
            lock::yield_now();
        }
    }
}

// SAFETY: accesses go to this host's card alone.
unsafe impl PciConfig for Host {
    fn read32(&self, offset: u16) -> u32 {
        let mut bytes = [0; 4];
        self.card.fabric.world().card(self.card.index).config_read(offset.into(), &mut bytes);
        u32::from_le_bytes(bytes)
    }

    unsafe fn write32(&self, offset: u16, value: u32) {
        self.card.access(|front| {
            front.config_write(offset.into(), &value.to_le_bytes());
            false
        });
    }
}

// SAFETY: each call is one access under the fabric's lock, and there is no direct pointer.
unsafe impl Mmio for Bar {
    fn size(&self) -> usize {
        self.size
    }

    fn read32(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        self.card.access(|front| {
            front.bar_read(self.index, offset as u64, &mut bytes);
            false
        });
        u32::from_le_bytes(bytes)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        self.card.access(|front| front.bar_write(self.index, offset as u64, &value.to_le_bytes()));
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        self.card.access(|front| front.bar_write(self.index, offset as u64, &value.to_le_bytes()));
    }

    fn combine_writes(&self, _: Range<usize>) -> bool {
        self.combines
    }
}
