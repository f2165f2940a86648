//! A card in a user's own port, for its tests.

use core::alloc::GlobalAlloc;
use core::ptr::NonNull;
use core::time::Duration;

use ::alloc::sync::Arc;
use bareverbs::hal::{BusAddr, Clock, CpuFence, DmaAlloc, Mmio, PciConfig, Platform};

use super::BAR_SPACING;
use crate::function::config::Config;
use crate::{Bus, BusError, Card, Error, Fabric, Slot};

/// A user's [`Platform`] with a software card in place of its own, from [`Card::plug_into`].
pub struct Plugged<P> {
    wiring: Arc<Wiring<P>>,
    bars: [Bar<P>; 3],
}

/// The slot goes first, so that the card has stopped before the port's memory may go.
struct Wiring<P> {
    slot: Slot,
    fabric: Fabric,
    port: P,
}

struct Bar<P> {
    wiring: Arc<Wiring<P>>,
    index: u8,
    size: usize,
}

/// The memory that the card reaches.
struct Window(NonNull<[u8]>, BusAddr);

// SAFETY: the caller of `plug_into` has lent the memory to the card, on any thread.
unsafe impl Send for Window {}

impl Window {
    fn find(&self, address: u64, len: usize) -> Result<*mut u8, BusError> {
        let offset = address.checked_sub(self.1.0).and_then(|it| usize::try_from(it).ok());
        let offset = offset.filter(|it| it.checked_add(len).is_some_and(|end| end <= self.0.len()));
        offset.map(|it| self.0.cast::<u8>().as_ptr().wrapping_add(it)).ok_or(BusError::Unmapped)
    }
}

impl Bus for Window {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), BusError> {
        // SAFETY: the range is inside the window.
        self.find(address, into.len())
            .map(|from| unsafe { from.copy_to(into.as_mut_ptr(), into.len()) })
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), BusError> {
        // SAFETY: as above.
        self.find(address, from.len()).map(|to| unsafe { to.copy_from(from.as_ptr(), from.len()) })
    }

    fn set_intx(&mut self, _: bool) {}

    fn send_msix(&mut self, _: u16) {}
}

impl Card {
    /// Puts the card into your own port, to test that with no hardware.
    ///
    /// The result has the port's DMA memory, private memory and clock, and this card's configuration
    /// space and BARs. It has no interrupt. The card reaches `memory`, whose first byte is at `bus`:
    /// say what is true of your hardware, since the port's own addresses are what is being tested.
    /// The manual's `porting.md` has an example.
    ///
    /// # Safety
    ///
    /// `memory` may be read and written for as long as the result lives, and holds nothing but what
    /// the port's DMA allocator hands out.
    pub unsafe fn plug_into<P: Platform>(
        &self,
        port: P,
        memory: NonNull<[u8]>,
        bus: BusAddr,
    ) -> Result<Plugged<P>, Error> {
        let slot = self.connect(Window(memory, bus))?;
        let wiring = Arc::new(Wiring { slot, fabric: self.fabric.clone(), port });
        let bars = [0, 2, 4].map(|index| {
            let address = BAR_SPACING * u32::from(index + 1);
            wiring.slot.config_write(Config::bar_register(index) as u64, &address.to_le_bytes());
            Bar { wiring: wiring.clone(), index, size: wiring.slot.bar_size(index) as usize }
        });
        Ok(Plugged { wiring, bars })
    }
}

impl<P: Platform> Wiring<P> {
    /// The slot, once the fabric has caught up with the port's clock.
    fn slot(&self) -> &Slot {
        self.fabric.advance_to(self.port.clock().now());
        &self.slot
    }
}

impl<P> core::fmt::Debug for Plugged<P> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Plugged").field("slot", &self.wiring.slot).finish_non_exhaustive()
    }
}

// SAFETY: a card has one slot at a time, the parts are on the heap or the port's own, and the card
// reaches only what the caller has vouched for.
unsafe impl<P: Platform> Platform for Plugged<P> {
    fn config(&self) -> &dyn PciConfig {
        &*self.wiring
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        Some(self.bars.iter().find(|bar| bar.index == index && bar.size != 0)?)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        self.wiring.port.dma()
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        self.wiring.port.private()
    }

    fn clock(&self) -> &dyn Clock {
        &*self.wiring
    }

    fn cpu_fence(&self) -> Option<CpuFence> {
        self.wiring.port.cpu_fence()
    }

    fn wants_idle(&self) -> bool {
        true
    }

    fn idle(&self) {
        self.wiring.slot();
    }
}

impl<P: Platform> Clock for Wiring<P> {
    fn now(&self) -> Duration {
        self.port.clock().now()
    }

    fn pause(&self, duration: Duration) {
        self.port.clock().pause(duration);
        self.slot();
    }

    fn seed(&self) -> u64 {
        self.port.clock().seed()
    }
}

// SAFETY: a slot reaches its own card, and checks every access.
unsafe impl<P: Platform> PciConfig for Wiring<P> {
    fn read32(&self, offset: u16) -> u32 {
        let mut word = [0; 4];
        self.slot().config_read(offset.into(), &mut word);
        u32::from_le_bytes(word)
    }

    unsafe fn write32(&self, offset: u16, value: u32) {
        self.slot().config_write(offset.into(), &value.to_le_bytes());
    }
}

// SAFETY: as above.
unsafe impl<P: Platform> Mmio for Bar<P> {
    fn size(&self) -> usize {
        self.size
    }

    fn read32(&self, offset: usize) -> u32 {
        let mut word = [0; 4];
        self.wiring.slot().bar_read(self.index, offset as u64, &mut word);
        u32::from_le_bytes(word)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        self.wiring.slot().bar_write(self.index, offset as u64, &value.to_le_bytes());
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        self.wiring.slot().bar_write(self.index, offset as u64, &value.to_le_bytes());
    }
}
