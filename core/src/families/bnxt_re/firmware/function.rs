//! The card as a PCI function: resetting it, watching it and stopping it.

use core::ops::Deref;
use core::time::Duration;

use super::interrupt::SoftInterrupt;
use crate::Result;
use crate::backend::{Deadline, Doorbell};
use crate::driver::guard::Guard;
use crate::families::bnxt_re::layout::{
    self, DOORBELL_BAR, HEALTH_REGISTER, HEALTHY, P5_DOORBELL_BASE, REGISTER_BAR,
};
use crate::hal::{Mmio, Platform};
use crate::pci::Enable;

/// The least size of the register BAR.
const REGISTER_BYTES: usize = 1 << 12;
/// The longest that the firmware takes over anything, its own start included.
const TIMEOUT: Duration = Duration::from_secs(40);
/// A wait looks at first this often, and in the end that often.
const INTERVALS: [Duration; 2] = [Duration::from_micros(2), Duration::from_millis(10)];

pub struct Function {
    guard: Guard,
    pub registers: &'static dyn Mmio,
    pub doorbells: &'static dyn Mmio,
    /// The privileged doorbell page, which serves every queue here.
    doorbell: Doorbell,
    pub soft_interrupt: SoftInterrupt,
}

impl Function {
    /// Finds the card's registers, and changes nothing.
    pub fn new(platform: &'static dyn Platform) -> Result<Self> {
        let (guard, soft_interrupt) = (Guard::new(platform), SoftInterrupt::default());
        let registers = guard.bar(REGISTER_BAR, REGISTER_BYTES)?;
        let doorbells = guard.bar(DOORBELL_BAR, P5_DOORBELL_BASE + layout::Doorbell::SIZE)?;
        let doorbell = Doorbell::in_page(doorbells, P5_DOORBELL_BASE, layout::Doorbell::SIZE)?;
        Ok(Self { guard, registers, doorbells, doorbell, soft_interrupt })
    }

    /// Resets the function, waits for its firmware, and lets it reach memory.
    pub fn claim(&self) -> Result<()> {
        self.config().reset_function(self.clock())?;
        let booted = || match self.registers.read32(HEALTH_REGISTER) as u16 {
            ..HEALTHY => Ok(None),
            _ => self.check().map(Some),
        };
        Deadline::after(self.clock(), TIMEOUT).wait_for(
            "the firmware's start",
            INTERVALS[1],
            booted,
        )?;
        // SAFETY: the reset made the card forget every address.
        unsafe { self.config().switch(Enable::BUS_MASTER | Enable::NO_PIN, Enable::empty()) };
        Ok(())
    }

    /// Asks the card whether it has failed, and stops it if so. One that has gone reads as all ones.
    pub fn check(&self) -> Result<()> {
        self.running()?;
        if self.registers.read32(HEALTH_REGISTER) as u16 == HEALTHY {
            Ok(())
        } else {
            Err(self.halt())
        }
    }

    /// Waits for the firmware. One that does not answer could still act later, so it is stopped.
    pub fn wait_for<T>(
        &self,
        what: &'static str,
        mut answer: impl FnMut() -> Option<T>,
    ) -> Result<T> {
        let deadline = Deadline::after(self.clock(), TIMEOUT);
        loop {
            let left = deadline.remaining(what);
            if let Some(answer) = answer() {
                return Ok(answer);
            }
            self.check()?;
            let left = left.inspect_err(|_| _ = self.halt())?;
            self.clock()
                .pause((TIMEOUT.saturating_sub(left) / 4).clamp(INTERVALS[0], INTERVALS[1]));
        }
    }

    /// Rings a doorbell that starts no DMA but to the driver's own rings.
    pub fn ring(&self, bell: layout::Doorbell) {
        crate::hal::barrier::before_release();
        // SAFETY: the page holds the doorbell, and the rings outlive the card's DMA.
        unsafe { self.doorbell.write64(bell.0) }
    }

    /// Stops the card. Unless its firmware has been `closed` step by step, it is also reset, or it
    /// would use its old addresses when its next owner enables DMA.
    pub fn release(&self, closed: bool) -> Result<()> {
        self.halt();
        if !closed && self.config().reset_function(self.clock()).is_ok() {
            self.halt();
        }
        crate::backend::stopped(self.running())
    }
}

impl Deref for Function {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}
