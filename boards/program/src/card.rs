//! A card on a board, as the driver's platform.

use core::alloc::GlobalAlloc;
use core::marker::PhantomData;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use bareverbs::hal::{Clock, DmaAlloc, Interrupt, Mmio, PciConfig, Platform};

use crate::memory::Share;
use crate::pci::{Bus, Function};
use crate::{Board, Wiring};

/// How many sleeps an interrupt has ended. All cards share one, and a needless wake does no harm.
static INTERRUPTS: AtomicU32 = AtomicU32::new(0);
/// How many of those sleeps were waits for an interrupt.
pub static WAKES: AtomicU32 = AtomicU32::new(0);

pub struct Card<B> {
    function: Function,
    memory: &'static Share,
    /// [`INTERRUPTS`] at the end of this card's last wait.
    heard: AtomicU32,
    board: PhantomData<fn() -> B>,
}

impl<B: Board> Card<B> {
    /// The next card on the bus.
    #[inline(never)]
    pub fn next(bus: &mut Bus<B>, memory: &'static Share) -> Self {
        let function = defmt::expect!(bus.next(), "too few cards of a family that is built in");
        Self { function, memory, heard: AtomicU32::new(0), board: PhantomData }
    }
}

// SAFETY: the program has one value for a function at a time. The parts are fields, the memory is static, and
// no bus address of private memory is ever given out.
unsafe impl<B: Board> Platform for Card<B> {
    fn config(&self) -> &dyn PciConfig {
        &self.function
    }

    fn cpu_fence(&self) -> Option<bareverbs::hal::CpuFence> {
        // SAFETY: a board has one CPU.
        Some(unsafe { bareverbs::hal::CpuFence::one_cpu() })
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        self.function.bar(index)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        &self.memory.dma
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        &self.memory.private
    }

    fn clock(&self) -> &dyn Clock {
        self
    }

    fn interrupt(&self) -> Interrupt {
        match B::WIRING {
            Wiring::None => Interrupt::None,
            Wiring::Pin => Interrupt::Pin,
            Wiring::Message { address, data } => {
                let enabled = self.function.enable_msix(address, data);
                enabled.map_or(Interrupt::None, |()| Interrupt::MsiX)
            }
        }
    }

    fn wait_for_interrupt(&self, timeout: Duration) {
        const POLL_INTERVAL: Duration = Duration::from_micros(100);
        let before = INTERRUPTS.load(Relaxed);
        if self.heard.load(Relaxed) == before {
            self.pause(if B::WIRING == Wiring::None {
                timeout.min(POLL_INTERVAL)
            } else {
                timeout
            });
        }
        let after = INTERRUPTS.load(Relaxed);
        WAKES.fetch_add(after.wrapping_sub(before), Relaxed);
        self.heard.store(after, Relaxed);
    }
}

impl<B: Board> Clock for Card<B> {
    fn now(&self) -> Duration {
        B::now()
    }

    fn pause(&self, duration: Duration) {
        INTERRUPTS.fetch_add(B::sleep(duration).into(), Relaxed);
    }
}
