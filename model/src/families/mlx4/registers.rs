//! The register BAR.

use core::mem;

use super::Card;
use super::limits::CLOCK;
use crate::families::hcr::layout::{OWNERSHIP_REGISTER, REGISTER_BAR, SEMAPHORE_REGISTER};
use crate::families::hcr::limits::CLEAR_INTERRUPT;
use crate::families::hcr::registers::is_reset;
use crate::function::violation;

const CLOCK_LOW: usize = CLOCK + 4;

impl Card {
    pub(super) fn read(&mut self, bar: u8, offset: usize) -> [u8; 4] {
        let now = self.hca.chip.function.now;
        let lock = match (bar, offset) {
            (REGISTER_BAR, CLOCK) => return ((now >> u32::BITS) as u32).to_be_bytes(),
            (REGISTER_BAR, CLOCK_LOW) => return (now as u32).to_be_bytes(),
            (REGISTER_BAR, OWNERSHIP_REGISTER) => &mut self.own.owned,
            (REGISTER_BAR, SEMAPHORE_REGISTER) => &mut self.own.semaphore_held,
            _ => return self.read_common(bar, offset),
        };
        u32::from(mem::replace(lock, true)).to_be_bytes()
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) -> bool {
        if is_reset(offset, bytes) && !(mem::take(&mut self.own.semaphore_held) && self.own.owned) {
            violation!(
                self.hca.chip,
                NotOwner,
                "a reset without the ownership word and the semaphore"
            );
        }
        match (offset, bytes) {
            (OWNERSHIP_REGISTER, [0, 0, 0, 0]) => self.own.owned = false,
            (SEMAPHORE_REGISTER, [0, 0, 0, 0]) => self.own.semaphore_held = false,
            _ => return self.write_common(CLEAR_INTERRUPT, offset, bytes),
        }
        false
    }
}
