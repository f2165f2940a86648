//! When a completion queue gives an event, and how it fails.

use super::layout::CqErrorSyndrome;
use super::{Chip, INDEX_MASK};
use crate::Fault;

const STATUS_OVERRUN: u8 = 9;
const STATUS_WRITE_FAILED: u8 = 10;

/// The status in the context of a queue that has failed.
pub(crate) fn failure_status(syndrome: CqErrorSyndrome) -> u8 {
    if syndrome == CqErrorSyndrome::OVERRUN { STATUS_OVERRUN } else { STATUS_WRITE_FAILED }
}

/// The entry as the injected faults leave it, unless its queue overruns.
#[inline]
pub(crate) fn spoil(
    chip: &mut Chip,
    full: bool,
    mut entry: [u8; 32],
) -> Result<[u8; 32], CqErrorSyndrome> {
    if full || chip.function.faults.strikes(Fault::CqOverrun) {
        return Err(CqErrorSyndrome::OVERRUN);
    }
    if chip.function.faults.strikes(Fault::MalformedCqe) {
        chip.function.faults.random.fill(&mut entry);
    }
    Ok(entry)
}

#[derive(Clone, Copy)]
struct Arm {
    sequence: u8,
    solicited_only: bool,
}

#[derive(Default)]
pub(crate) struct Arming {
    /// The producer index after the last entry that was solicited or failed.
    pub(crate) solicited: Option<u32>,
    armed: Option<Arm>,
    /// The sequence number of the last arm that was answered.
    pub(crate) answered: u8,
}

impl Arming {
    /// Notes the entry before index `producer`, and tells whether an event is due.
    #[inline]
    pub(crate) fn note(&mut self, producer: u32, solicited: bool) -> bool {
        if solicited {
            self.solicited = Some(producer);
        }
        self.armed.is_some_and(|arm| solicited || !arm.solicited_only)
    }

    /// Takes an arm for the entries from index `first` on, and tells whether an event is due.
    pub(crate) fn arm(
        &mut self,
        sequence: u8,
        solicited_only: bool,
        producer: u32,
        first: u32,
    ) -> bool {
        // The driver has not yet seen the event for this sequence number, so it needs no other.
        if sequence == self.answered {
            return false;
        }
        let solicited_only = solicited_only && self.armed.is_none_or(|arm| arm.solicited_only);
        self.armed = Some(Arm { sequence, solicited_only });
        let age = |index: u32| producer.wrapping_sub(index) & INDEX_MASK;
        self.solicited = self.solicited.filter(|&after| age(after) < age(first));
        age(first) != 0 && (!solicited_only || self.solicited.is_some())
    }

    /// Disarms the queue, and tells whether it was armed.
    pub(crate) fn answer(&mut self) -> bool {
        self.armed.take().map(|arm| self.answered = arm.sequence).is_some()
    }
}
