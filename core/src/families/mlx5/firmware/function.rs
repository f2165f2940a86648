//! The card as a PCI function: resetting it and watching it.

use core::ops::Deref;
use core::time::Duration;

use crate::driver::guard::Guard;
use crate::families::mlx5::layout::{
    COMMAND_QUEUE, CommandQueue, HEALTH, Health, SEGMENT_BYTES, STARTING,
};
use crate::hal::{Mmio, Platform};
use crate::layout::Layout;
use crate::logging::warning;
use crate::{Error, Result};

/// How long the firmware may take to start (Linux, `MLX5_TO_FW_PRE_INIT_TIMEOUT_MS`).
const START_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Function {
    guard: Guard,
    /// BAR 0: the initialisation segment, and then the UARs.
    pub registers: &'static dyn Mmio,
}

impl Function {
    /// Finds the card's registers, and changes nothing.
    pub fn new(platform: &'static dyn Platform) -> Result<Self> {
        let guard = Guard::new(platform);
        Ok(Self { registers: guard.bar(0, SEGMENT_BYTES)?, guard })
    }

    /// Resets the function, waits for its firmware, and lets it reach memory.
    pub fn claim(&self) -> Result<()> {
        self.reset_and_start(START_TIMEOUT, || match self.registers.read32(STARTING).swap_bytes() {
            u32::MAX => self.config().is_present().then_some(None).ok_or(Error::DeviceGone),
            word => Ok((word >> (u32::BITS - 1) == 0).then_some(())),
        })
    }

    /// Reads the layout at `offset`, from its byte `first` on.
    pub fn read<L: Layout>(&self, offset: usize, first: usize) -> L {
        let mut value = L::ZERO;
        let words = (0..).step_by(size_of::<u32>()).zip(value.as_mut().as_chunks_mut().0);
        for (at, word) in words.filter(|(at, _)| *at >= first) {
            *word = self.registers.read32(offset + at).to_le_bytes();
        }
        value
    }

    /// # Safety
    ///
    /// The DMA that it starts is sound.
    pub unsafe fn write(&self, offset: usize, word: [u8; 4]) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.registers.write32(offset, u32::from_le_bytes(word)) }
    }

    /// Asks the card whether it has failed, and stops it if so. One that has gone reads as all ones.
    /// As in Linux's `mlx5_health_check_fatal_sensors`, a syndrome alone is only a warning.
    pub fn check(&self) -> Result<()> {
        self.running()?;
        let queue: CommandQueue = self.read(COMMAND_QUEUE, CommandQueue::MODE.offset());
        let health: Health = self.read(HEALTH, Health::NEEDS_RESET.offset());
        let has_failed = health.get(Health::NEEDS_RESET) && health.get(Health::SYNDROME) != 0;
        if has_failed || matches!(queue.get(CommandQueue::MODE), 1 | 7) {
            warning!("the card has failed, with syndrome {:#04x}", health.get(Health::SYNDROME));
            return Err(self.halt());
        }
        Ok(())
    }
}

impl Deref for Function {
    type Target = Guard;

    fn deref(&self) -> &Guard {
        &self.guard
    }
}
