//! The registers that both families have.

use core::ops::Range;

use super::card::{Card, Family, Stage};
use super::layout::*;
use super::limits::{ERROR_BUFFER, ERROR_BUFFER_WORDS, INTERRUPT_PIN};
use crate::function::violation;
use crate::time::nanoseconds;

const COMMAND: Range<usize> = COMMAND_REGISTER..COMMAND_REGISTER + CommandRegister::SIZE;
const ERRORS: Range<usize> = ERROR_BUFFER..ERROR_BUFFER + 4 * ERROR_BUFFER_WORDS;
/// What a failed card shows in each word of its error buffer.
const FATAL_ERROR: u32 = 0xdead;
/// Behind a socket the write that resets may arrive late, so only this part of the wait is held.
const LATE_RESET_DIVISOR: u32 = 20;

/// The bits that a write sets in the 64-bit register at `register`, if it lies inside it.
pub(crate) fn bits_written(register: usize, offset: usize, bytes: &[u8]) -> Option<u64> {
    let mut bits = [0; 8];
    bits.get_mut(offset.checked_sub(register)?..)?.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(u64::from_be_bytes(bits))
}

pub(crate) fn is_reset(offset: usize, bytes: &[u8]) -> bool {
    offset == RESET_REGISTER && bytes == RESET_VALUE.to_be_bytes()
}

impl<F: Family> Card<F> {
    pub(crate) fn read_common(&mut self, bar: u8, offset: usize) -> [u8; 4] {
        match bar {
            REGISTER_BAR if COMMAND.contains(&offset) => {
                if self.commands.has_waited(offset - COMMAND.start) {
                    self.run_command();
                }
                self.commands.read(offset - COMMAND.start)
            }
            REGISTER_BAR if ERRORS.contains(&offset) => {
                let is_junk = self.stage == Stage::Booted && self.spec.harsh;
                if self.stage == Stage::Failed || is_junk { FATAL_ERROR } else { 0 }.to_be_bytes()
            }
            _ => {
                violation!(self.hca.chip, RegisterAccess, "a read of BAR {bar} + {offset:#x}");
                [0xff; 4]
            }
        }
    }

    /// Writes the register BAR, where the register that lowers INTx lies at `clear`.
    pub(crate) fn write_common(&mut self, clear: usize, offset: usize, bytes: &[u8]) -> bool {
        let (function, length) = (&mut self.hca.chip.function, bytes.len());
        if let (true, Ok(word)) = (COMMAND.contains(&offset), bytes.try_into()) {
            return self.commands.write(function, offset - COMMAND.start, word);
        }
        if is_reset(offset, bytes) {
            let divisor = if function.synchronous { 1 } else { LATE_RESET_DIVISOR };
            function.reset(nanoseconds(RESET_QUIET_TIME / divisor));
            function.linger();
            self.reboot();
            return true;
        }
        match bits_written(clear, offset, bytes) {
            Some(bits) if bits >> INTERRUPT_PIN & 1 != 0 => function.clear_interrupt(),
            Some(_) => {}
            None => {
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
