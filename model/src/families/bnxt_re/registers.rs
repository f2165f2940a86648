//! The register BAR.

use core::ops::Range;

use super::Card;
use super::layout::*;
use crate::function::violation;

const WINDOW: Range<usize> = REQUEST_WINDOW..REQUEST_WINDOW + REQUEST_WINDOW_SIZE;
const SETUP: Range<usize> = COMMAND_QUEUE_SETUP..COMMAND_QUEUE_SETUP + CommandQueueSetup::SIZE;
/// The pages that show the chip's internal registers, of which the model has none.
const INTERNAL: Range<usize> = 0x1000..0x1_0000;
const BASES: Range<usize> = WINDOW_BASES..WINDOW_BASES + 4 * (INTERNAL.end / INTERNAL.start - 1);
const FAILED: u16 = HEALTHY + 1;
const TRIGGER: [u8; 4] = 1u32.to_le_bytes();

impl Card {
    pub(super) fn read(&mut self, bar: u8, offset: usize) -> u32 {
        match (bar, offset) {
            (REGISTER_BAR, HEALTH_REGISTER) if self.chip.spec.harsh => 0,
            (REGISTER_BAR, HEALTH_REGISTER) => if self.failed { FAILED } else { HEALTHY }.into(),
            (REGISTER_BAR, _) if INTERNAL.contains(&offset) => 0,
            _ => {
                violation!(self.chip.function, RegisterAccess, "a read of BAR {bar} + {offset:#x}");
                u32::MAX
            }
        }
    }

    pub(super) fn write(&mut self, bar: u8, offset: usize, bytes: &[u8]) -> bool {
        let mut triggered = false;
        for (offset, &word) in (offset..).step_by(4).zip(bytes.as_chunks().0) {
            match (bar, offset, word) {
                (REGISTER_BAR, ..) if WINDOW.contains(&offset) => {
                    self.requests.window[offset - WINDOW.start..][..4].copy_from_slice(&word);
                }
                (REGISTER_BAR, ..) if SETUP.contains(&offset) => {
                    let setup = &mut self.chip.state.commands.setup;
                    setup.0[offset - SETUP.start..][..4].copy_from_slice(&word);
                }
                (REGISTER_BAR, ..) if BASES.contains(&offset) => {}
                (REGISTER_BAR, REQUEST_TRIGGER, TRIGGER) => {
                    self.chip.function.start_command();
                    triggered |= self.requests.trigger(&mut self.chip.function).is_ok();
                }
                (REGISTER_BAR, COMMAND_TRIGGER, TRIGGER) => {
                    self.chip.function.start_command();
                    triggered |= self.chip.trigger_commands().is_ok();
                }
                _ => {
                    violation!(
                        self.chip.function,
                        RegisterAccess,
                        "a write to BAR {bar} + {offset:#x}"
                    );
                    break;
                }
            }
        }
        // In process the firmware runs only once time passes, so that a driver which does not wait
        // is caught.
        triggered && !self.chip.function.synchronous
    }
}
