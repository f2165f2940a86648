//! The card as a PCI function: taking it, resetting it, watching it and stopping it.

use core::ops::Deref;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use core::time::Duration;

use super::layout::{
    ICM_PAGE_SIZE, REGISTER_BAR, RESET_QUIET_TIME, RESET_REGISTER, RESET_VALUE, UAR_BAR,
};
use crate::backend::Deadline;
use crate::driver::guard::Guard;
use crate::hal::{Mmio, Platform};
use crate::logging::{step, warning};
use crate::pci::{Config, Enable, Saved};
use crate::{Error, Result};

/// The least size of the register BAR.
const REGISTER_BYTES: usize = 1 << 20;
/// The last owner may have let go only just now.
const OWNERSHIP_TIMEOUT: Duration = Duration::from_secs(1);
const SEMAPHORE_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// How many words of the error buffer are read.
const ERROR_WORDS: usize = 16;

/// What a word in the error buffer means.
#[derive(Clone, Copy)]
pub enum Watch {
    /// Nothing: as Linux does, we look at it only while the card is open (`mlx4_start_catas_poll`).
    Off,
    /// That bring-up has failed.
    Opening,
    Open,
}

/// Registers that are taken by reading zero from them, where a family has them.
#[derive(Clone, Copy)]
pub struct Locks {
    /// Keeps the drivers of the card's other PCI functions out (Linux, `mlx4_load_one`).
    pub ownership: Option<usize>,
    /// Keeps flash updates out during a reset.
    pub semaphore: Option<usize>,
}

/// One card, and whether it may still touch memory.
pub struct Function {
    guard: Guard,
    pub registers: &'static dyn Mmio,
    locks: Locks,
    saved: Saved,
    /// Whether we have taken the card and not given it back.
    owned: AtomicBool,
    watch: AtomicU8,
    /// The BAR and offset of the buffer that is zero until the card fails.
    error_bar: AtomicU8,
    error_offset: AtomicUsize,
}

impl Function {
    /// Finds the card's registers, and changes nothing.
    pub fn new(platform: &'static dyn Platform, locks: Locks) -> Result<Self> {
        let guard = Guard::new(platform);
        Ok(Self {
            registers: guard.bar(REGISTER_BAR, REGISTER_BYTES)?,
            guard,
            locks,
            saved: Config(platform.config()).save(),
            owned: AtomicBool::new(false),
            watch: AtomicU8::new(Watch::Off as u8),
            error_bar: AtomicU8::new(0),
            error_offset: AtomicUsize::new(0),
        })
    }

    /// Takes the card from whoever had it last, resets it and lets it reach memory.
    pub fn claim(&self) -> Result<()> {
        step!("taking the card");
        // SAFETY: this starts no DMA.
        unsafe { self.config().switch(Enable::MEMORY, Enable::empty()) };
        // The platform promises that nothing else drives this function. So on a card with no other,
        // only a driver that ended without closing can have left the word taken.
        if !self.config().has_siblings() {
            self.disown();
        }
        let taken = self.take(self.locks.ownership, "the card's ownership", OWNERSHIP_TIMEOUT);
        taken.map_err(|error| {
            if matches!(error, Error::Timeout { .. }) { Error::OwnedElsewhere } else { error }
        })?;
        self.owned.store(true, Relaxed);
        step!("resetting the card");
        self.reset()?;
        // SAFETY: the reset made the card forget every address.
        unsafe { self.config().switch(Enable::BUS_MASTER | Enable::NO_PIN, Enable::empty()) };
        Ok(())
    }

    fn disown(&self) {
        if let Some(ownership) = self.locks.ownership {
            // SAFETY: this starts no DMA.
            unsafe { self.registers.write32(ownership, 0) };
        }
    }

    /// Lets the card raise its interrupt pin.
    pub fn enable_pin(&self) {
        // SAFETY: this starts no DMA.
        unsafe { self.config().switch(Enable::empty(), Enable::NO_PIN) };
    }

    fn take(&self, lock: Option<usize>, what: &'static str, timeout: Duration) -> Result<()> {
        let Some(lock) = lock else { return Ok(()) };
        let mut word = 0;
        let taken = Deadline::after(self.clock(), timeout).wait_for(what, RETRY_INTERVAL, || {
            word = self.registers.read32(lock);
            (word == 0 || self.config().is_present())
                .then_some((word == 0).then_some(()))
                .ok_or(Error::DeviceGone)
        });
        taken.map_err(|error| {
            if word == u32::MAX && self.config().is_present() { Error::NoRegisters } else { error }
        })
    }

    fn reset(&self) -> Result<()> {
        self.watch(Watch::Off);
        let is_platforms = self.platform.reset();
        if !is_platforms {
            self.take(self.locks.semaphore, "the flash semaphore", SEMAPHORE_TIMEOUT)?;
            // SAFETY: a reset ends all DMA.
            unsafe { self.registers.write32(RESET_REGISTER, RESET_VALUE.swap_bytes()) };
        }
        self.config().await_reset(self.clock(), [RESET_QUIET_TIME, RETRY_INTERVAL], &self.saved)?;
        // That kind of reset may have freed the word, and a read takes it again.
        self.locks.ownership.filter(|_| is_platforms).map(|word| self.registers.read32(word));
        Ok(())
    }

    /// The window that starts with two to the `log_pages` doorbell pages, and their size.
    pub fn doorbells(&self, log_pages: u8) -> Result<(&'static dyn Mmio, usize)> {
        let bytes = ICM_PAGE_SIZE.checked_shl(log_pages.into()).filter(|&bytes| bytes != 0);
        let bytes = bytes.unwrap_or(usize::MAX);
        Ok((self.bar(UAR_BAR, bytes)?, bytes))
    }

    /// Checks that `bytes` at a place that the firmware named lie inside a BAR.
    pub fn locate(&self, bar: u8, offset: u64, bytes: usize) -> Result<(&'static dyn Mmio, usize)> {
        let fits = |&(window, at): &(&dyn Mmio, usize)| {
            at.is_multiple_of(4) && at.checked_add(bytes).is_some_and(|end| end <= window.size())
        };
        let place = self.platform.bar(bar).zip(usize::try_from(offset).ok()).filter(fits);
        place.ok_or(Error::bad_card("a register outside its BARs", offset as u32))
    }

    /// Notes where the firmware's error buffer is.
    pub fn place_errors(&self, bar: u8, offset: u64) -> Result<()> {
        self.error_offset.store(self.locate(bar, offset, 4)?.1, Relaxed);
        self.error_bar.store(bar, Relaxed);
        Ok(())
    }

    /// Says what [`check`](Self::check) makes of that buffer.
    pub fn watch(&self, watch: Watch) {
        self.watch.store(watch as u8, Release);
    }

    /// Asks the card whether it has failed, and stops it if so. One that has gone reads as all ones.
    pub fn check(&self) -> Result<()> {
        self.running()?;
        let watch = self.watch.load(Acquire);
        let window =
            self.platform.bar(self.error_bar.load(Relaxed)).filter(|_| watch != Watch::Off as u8);
        match (window, self.error_offset.load(Relaxed)) {
            (Some(window), at) if window.read32(at) != 0 => {
                Err(self.fail(window, at, watch == Watch::Opening as u8))
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn fail(&self, window: &dyn Mmio, at: usize, is_opening: bool) -> Error {
        let buffer: [u32; ERROR_WORDS] =
            core::array::from_fn(|index| window.read32(at + 4 * index).swap_bytes());
        for (index, word) in buffer.iter().enumerate() {
            warning!("the card has failed: word {} of its error buffer is {:#010x}", index, word);
        }
        let [a, b, c, d, ..] = buffer;
        match self.halt() {
            Error::DeviceGone if is_opening && a != u32::MAX => {
                Error::FirmwareFailed { words: [a, b, c, d] }
            }
            error => error,
        }
    }

    /// Stops the card and gives it back. Unless its firmware has been `closed` step by step, it is
    /// also reset, or it would use its old addresses when its next owner enables DMA.
    pub fn release(&self, closed: bool) -> Result<()> {
        if self.owned.swap(false, AcqRel) {
            self.halt();
            if !closed && self.config().is_present() && self.reset().is_ok() {
                self.halt();
            }
            self.disown();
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
