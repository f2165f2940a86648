//! The register BAR.

use core::mem;
use core::ops::Range;

use super::limits::{CLEAR_INTERRUPT, ERROR_BUFFER, ERROR_BUFFER_WORDS, INTERRUPT_PIN};
use super::{Card, Stage};
use crate::fabric::nanoseconds;
use crate::function::violation;
use crate::mellanox::layout::*;

const COMMAND: Range<usize> = COMMAND_REGISTER..COMMAND_REGISTER + CommandRegister::SIZE;
const ERRORS: Range<usize> = ERROR_BUFFER..ERROR_BUFFER + 4 * ERROR_BUFFER_WORDS;
const CLEAR: Range<usize> = CLEAR_INTERRUPT..CLEAR_INTERRUPT + 8;
/// What a failed card shows in each word of its error buffer.
const FATAL_ERROR: u32 = 0xdead;
/// Behind a socket the write that resets may arrive late, so only this part of the wait is held.
const LATE_RESET_DIVISOR: u32 = 20;

impl Card {
    pub(super) fn read(&mut self, bar: u8, offset: usize) -> [u8; 4] {
        let value = match (bar, offset) {
            (REGISTER_BAR, _) if COMMAND.contains(&offset) => {
                if self.commands.has_waited(offset - COMMAND.start) {
                    self.run_command();
                }
                return self.commands.read(offset - COMMAND.start);
            }
            (REGISTER_BAR, OWNERSHIP_REGISTER) => mem::replace(&mut self.owned, true).into(),
            (REGISTER_BAR, SEMAPHORE_REGISTER) => {
                mem::replace(&mut self.semaphore_held, true).into()
            }
            (REGISTER_BAR, _) if ERRORS.contains(&offset) => {
                if self.stage == Stage::Failed {
                    FATAL_ERROR
                } else {
                    0
                }
            }
            _ => {
                violation!(self.hca.chip, RegisterAccess, "a read of BAR {bar} + {offset:#x}");
                u32::MAX
            }
        };
        value.to_be_bytes()
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) -> bool {
        let function = &mut self.hca.chip.function;
        match (offset, <[u8; 4]>::try_from(bytes)) {
            (_, Ok(word)) if COMMAND.contains(&offset) => {
                return self.commands.write(function, offset - COMMAND.start, word);
            }
            (OWNERSHIP_REGISTER, Ok([0, 0, 0, 0])) => self.owned = false,
            (SEMAPHORE_REGISTER, Ok([0, 0, 0, 0])) => self.semaphore_held = false,
            (RESET_REGISTER, Ok(word)) if u32::from_be_bytes(word) == RESET_VALUE => {
                if !(self.owned && self.semaphore_held) {
                    violation!(
                        function,
                        NotOwner,
                        "a reset without the ownership word and the semaphore"
                    );
                }
                let divisor = if function.synchronous { 1 } else { LATE_RESET_DIVISOR };
                function.reset(nanoseconds(RESET_QUIET_TIME / divisor));
                self.reboot();
                return true;
            }
            _ if CLEAR.contains(&offset) && offset + bytes.len() <= CLEAR.end => {
                let mut mask = [0; 8];
                mask[offset - CLEAR.start..][..bytes.len()].copy_from_slice(bytes);
                if u64::from_be_bytes(mask) >> INTERRUPT_PIN & 1 != 0 {
                    function.clear_interrupt();
                }
            }
            _ => {
                let length = bytes.len();
                violation!(
                    function,
                    RegisterAccess,
                    "a write of {length} bytes to BAR 0 + {offset:#x}"
                );
            }
        }
        false
    }
}
