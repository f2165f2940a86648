//! When a completion queue gives an event, and how it fails.

use alloc::collections::{BTreeMap, BTreeSet};

use super::INDEX_MASK;
use super::layout::CqErrorSyndrome;
use crate::Fault;
use crate::function::Function;

const STATUS_OVERRUN: u8 = 9;
const STATUS_WRITE_FAILED: u8 = 10;

/// The status in the context of a queue that has failed.
pub(crate) fn failure_status(syndrome: CqErrorSyndrome) -> u8 {
    if syndrome == CqErrorSyndrome::OVERRUN { STATUS_OVERRUN } else { STATUS_WRITE_FAILED }
}

/// The entry as the injected faults leave it, unless its queue overruns.
#[inline]
pub(crate) fn spoil<const N: usize>(
    function: &mut Function,
    full: bool,
    mut entry: [u8; N],
) -> Result<[u8; N], CqErrorSyndrome> {
    if full || function.faults.strikes(Fault::CqOverrun) {
        return Err(CqErrorSyndrome::OVERRUN);
    }
    if function.faults.strikes(Fault::MalformedCqe) {
        function.faults.random.fill(&mut entry);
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
    /// For a queue whose first arm has the sequence number after `answered`.
    pub(crate) fn after(answered: u8) -> Self {
        Self { answered, ..Self::default() }
    }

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

/// The events that moderation is holding back.
#[derive(Default)]
pub(crate) struct Moderator {
    /// For each CQ: until when, and its entries so far.
    held: BTreeMap<u32, (u64, u16)>,
    timers: BTreeSet<(u64, u32)>,
}

impl Moderator {
    /// Counts an entry of an armed CQ, and tells whether its event can wait. It waits for at most
    /// `period` microseconds, and `most` entries.
    #[inline]
    pub(crate) fn holds(&mut self, cqn: u32, now: u64, period: u16, most: u16) -> bool {
        if period == 0 {
            return false;
        }
        let first = (now.saturating_add(1000 * u64::from(period)), 0);
        let (due, count) = self.held.entry(cqn).or_insert(first);
        self.timers.insert((*due, cqn));
        *count = count.saturating_add(1);
        *count < most
    }

    /// Forgets a CQ's event, which has been given or is no longer needed.
    pub(crate) fn cancel(&mut self, cqn: u32) {
        if let Some((due, _)) = self.held.remove(&cqn) {
            self.timers.remove(&(due, cqn));
        }
    }

    pub(crate) fn next_deadline(&self) -> Option<u64> {
        self.timers.first().map(|&(due, _)| due)
    }

    /// A CQ whose event can wait no longer.
    pub(crate) fn overdue(&self, now: u64) -> Option<u32> {
        self.timers.first().filter(|(due, _)| *due <= now).map(|&(_, cqn)| cqn)
    }
}
