//! The initialisation segment.

use super::layout::*;
use super::{Card, Stage, limits};
use crate::function::violation;

/// In the word at [`STARTING`]: the driver may reset a card that has failed.
const CAN_RESET: u32 = 1 << 30;
/// The [`CommandQueue::MODE`] that asks for that, and the one that follows.
const RESET_MODE: u8 = 7;
const DISABLED_MODE: u8 = 1;
/// The [`Health::SYNDROME`] of a failure inside the firmware, and syslog's level for an error.
const FIRMWARE_FAILED: u8 = 1;
const ERROR_SEVERITY: u8 = 3;
const QUEUE_LOW: usize = COMMAND_QUEUE + 4;

fn word_at(offset: usize, start: usize, bytes: &[u8]) -> Option<[u8; 4]> {
    bytes.get(offset.checked_sub(start)?..)?.first_chunk().copied()
}

impl Card {
    fn health(&self) -> Health {
        match self.stage {
            Stage::Failed => Health::ZERO
                .with(Health::NEEDS_RESET, true)
                .with(Health::SEVERITY, ERROR_SEVERITY)
                .with(Health::SYNDROME, FIRMWARE_FAILED),
            _ => Health::ZERO,
        }
    }

    pub(super) fn read(&mut self, offset: usize) -> [u8; 4] {
        // No command ends before its driver has been seen to wait, or time has passed.
        self.run_commands();
        let function = &mut self.chip.function;
        if offset >= SEGMENT_BYTES {
            violation!(function, RegisterAccess, "a read of the UAR at {offset:#x}");
        }
        let now = function.now;
        let registers: [(usize, &[u8]); _] = [
            (COMMAND_QUEUE, &self.commands.register().0),
            (HEALTH, &self.health().0),
            (CLOCK, &now.to_be_bytes()),
            (HEALTH_COUNTER, &((now / 1_000_000) as u32 & 0xff_ffff).to_be_bytes()),
            (STARTING, &CAN_RESET.to_be_bytes()),
            (VERSIONS, &self.chip.spec.adjusted(limits::FIRMWARE).0),
        ];
        registers
            .into_iter()
            .find_map(|(start, bytes)| word_at(offset, start, bytes))
            .unwrap_or_default()
    }

    /// Tells whether the fabric should be stepped now.
    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) -> bool {
        match (offset, <[u8; 4]>::try_from(bytes)) {
            (COMMAND_QUEUE | QUEUE_LOW, Ok(word)) => {
                self.commands.place.0[offset - COMMAND_QUEUE..][..word.len()]
                    .copy_from_slice(&word);
                // As Linux recovers a card (`mlx5_error_sw_reset`).
                if self.commands.place.get(CommandQueue::MODE) == RESET_MODE {
                    self.restart(Stage::Booted);
                    self.commands.place.set(CommandQueue::MODE, DISABLED_MODE);
                }
            }
            (COMMAND_DOORBELL, Ok(_)) if self.stage == Stage::Failed => {}
            (COMMAND_DOORBELL, Ok(word)) => {
                self.start_commands(u32::from_be_bytes(word));
                return !self.chip.function.synchronous
                    || self.chip.listener(EventType::COMMAND).is_some();
            }
            _ => {
                _ = violation!(
                    self.chip.function,
                    RegisterAccess,
                    "a write of {} bytes at {offset:#x}",
                    bytes.len()
                )
            }
        }
        false
    }
}
