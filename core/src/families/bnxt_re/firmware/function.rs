//! The card as a PCI function: resetting it, watching it and stopping it.

use core::ops::Deref;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use super::interrupt::SoftInterrupt;
use crate::Result;
use crate::backend::Doorbell;
use crate::driver::guard::Guard;
use crate::families::bnxt_re::layout::{
    self, DOORBELL_BAR, HEALTH_REGISTER, HEALTHY, P5_DOORBELL_BASE, REGISTER_BAR,
};
use crate::hal::{Mmio, Platform};
use crate::logging::warning;

/// The least size of the register BAR.
const REGISTER_BYTES: usize = 1 << 12;
/// The longest that the firmware takes over anything, its own start included.
pub const TIMEOUT: Duration = Duration::from_secs(40);

pub struct Function {
    guard: Guard,
    pub registers: &'static dyn Mmio,
    pub doorbells: &'static dyn Mmio,
    /// The privileged doorbell page, which serves every queue here.
    doorbell: Doorbell,
    pub soft_interrupt: SoftInterrupt,
    /// Whether the firmware keeps its health at [`HEALTH_REGISTER`].
    shows_health: AtomicBool,
}

impl Function {
    /// Finds the card's registers, and changes nothing.
    pub fn new(platform: &'static dyn Platform) -> Result<Self> {
        let (guard, soft_interrupt) = (Guard::new(platform), SoftInterrupt::default());
        let registers = guard.bar(REGISTER_BAR, REGISTER_BYTES)?;
        let doorbells = guard.bar(DOORBELL_BAR, P5_DOORBELL_BASE + layout::Doorbell::SIZE)?;
        let doorbell = Doorbell::in_page(doorbells, P5_DOORBELL_BASE, layout::Doorbell::SIZE)?;
        Ok(Self {
            guard,
            registers,
            doorbells,
            doorbell,
            soft_interrupt,
            shows_health: AtomicBool::new(false),
        })
    }

    /// Resets the function, and lets it reach memory. Only `VER_GET` tells when its firmware has started.
    pub fn claim(&self) -> Result<()> {
        self.reset_and_start(TIMEOUT, || Ok(Some(())))
    }

    /// Finds out whether firmware that has just answered shows its health in the usual place. It may
    /// name another (Linux, `bnxt_try_map_fw_health_reg`), and then only its silence tells.
    pub fn find_health(&self) {
        self.shows_health.store(self.registers.read32(HEALTH_REGISTER) as u16 == HEALTHY, Relaxed);
    }

    /// Asks the card whether it has failed, and stops it if so. One that has gone reads as all ones.
    pub fn check(&self) -> Result<()> {
        self.running()?;
        let health = self.registers.read32(HEALTH_REGISTER);
        let has_failed = match self.shows_health.load(Relaxed) {
            true => health as u16 != HEALTHY,
            false => health == u32::MAX && !self.config().is_present(),
        };
        if has_failed {
            warning!("the card has failed, with status {:#010x}", health);
            return Err(self.halt());
        }
        Ok(())
    }

    /// Waits for the firmware. One that does not answer could still act later, so it is stopped.
    pub fn wait_for<T>(
        &self,
        what: &'static str,
        mut answer: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        self.await_firmware(what, TIMEOUT, || {
            answer().map_or_else(|| self.check().map(|()| None), |it| Ok(Some(it)))
        })
    }

    /// Rings a doorbell that starts no DMA but to the driver's own rings.
    pub fn ring(&self, bell: layout::Doorbell) {
        crate::hal::barrier::before_release();
        // SAFETY: the page holds the doorbell, and the rings outlive the card's DMA.
        unsafe { self.doorbell.write64(bell.0) }
    }
}

impl Deref for Function {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}
