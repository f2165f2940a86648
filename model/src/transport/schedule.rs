//! Which queue pairs need attention, so that the idle ones cost nothing.

use alloc::collections::{BTreeMap, BTreeSet, VecDeque};
use alloc::vec;
use alloc::vec::Vec;

use bareverbs::Qpn;

use super::qp::Qp;

/// How many failed queue pairs a [`Recheck::Some`] takes from the latest, and as many from the rest.
const RECHECKED: usize = 32;

/// Which failed queue pairs to look at for receives that were posted with no doorbell.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Recheck {
    /// Those that failed last, and the next few of the others in turn. The cost is bounded, so a
    /// driver's every empty poll may ask for it.
    Some,
    All,
}

/// A queue pair's entries in the [`Schedule`].
#[derive(Debug, Default)]
pub(super) struct Ticket {
    /// The index of the port in whose queue it waits, and its place there.
    ready: Option<(usize, usize)>,
    timer: Option<u64>,
    /// Its key among the failed.
    failed: Option<u64>,
}

/// The queue pairs that wait for a turn at one port. Places count from the first that ever waited.
#[derive(Clone, Debug, Default)]
struct Turns {
    /// A destroyed queue pair leaves a gap, but never at the front.
    waiting: VecDeque<Option<Qpn>>,
    front: usize,
}

impl Turns {
    fn join(&mut self, qpn: Qpn) -> usize {
        self.waiting.push_back(Some(qpn));
        self.front.wrapping_add(self.waiting.len() - 1)
    }

    fn leave(&mut self, place: usize) -> Option<Qpn> {
        let qpn = self.waiting.get_mut(place.wrapping_sub(self.front))?.take();
        while self.waiting.pop_front_if(|it| it.is_none()).is_some() {
            self.front = self.front.wrapping_add(1);
        }
        qpn
    }
}

#[derive(Debug)]
pub(super) struct Schedule {
    /// For each port, so that one without credit holds up no other.
    ready: Vec<Turns>,
    /// An entry may be earlier than its deadline, which moves with every acknowledgement.
    timers: BTreeSet<(u64, Qpn)>,
    /// No timer is earlier.
    earliest: u64,
    /// Those whose receive queues are flushed whenever something is posted, in the order of their failure.
    failed: BTreeMap<u64, Qpn>,
    failures: u64,
    /// Where among those the next [`Recheck::Some`] goes on.
    next_recheck: u64,
}

impl Schedule {
    pub(super) fn new(ports: usize) -> Self {
        Self {
            ready: vec![Turns::default(); ports],
            timers: BTreeSet::new(),
            earliest: u64::MAX,
            failed: BTreeMap::new(),
            failures: 0,
            next_recheck: 0,
        }
    }

    /// Brings the queue pair's entries up to date, and gives it a turn if it is `ready`.
    pub(super) fn update<Q>(&mut self, qp: &mut Qp<Q>, ready: bool) {
        if ready && qp.ticket.ready.is_none() {
            let port = qp.port_index();
            qp.ticket.ready = Some((port, self.ready[port].join(qp.qpn)));
        }
        if let Some(deadline) = qp.requester.deadline
            && qp.ticket.timer.is_none_or(|timer| deadline < timer)
        {
            if let Some(timer) = qp.ticket.timer.replace(deadline) {
                self.timers.remove(&(timer, qp.qpn));
            }
            self.timers.insert((deadline, qp.qpn));
            self.earliest = self.earliest.min(deadline);
        }
        match (qp.ticket.failed, qp.flushes_receives()) {
            (None, true) => {
                self.failures += 1;
                self.failed.insert(*qp.ticket.failed.insert(self.failures), qp.qpn);
            }
            (Some(key), false) => {
                self.failed.remove(&key);
                qp.ticket.failed = None;
            }
            _ => {}
        }
    }

    pub(super) fn remove<Q>(&mut self, qp: &Qp<Q>) {
        if let Some((port, place)) = qp.ticket.ready {
            self.ready[port].leave(place);
        }
        if let Some(timer) = qp.ticket.timer {
            self.timers.remove(&(timer, qp.qpn));
        }
        if let Some(key) = qp.ticket.failed {
            self.failed.remove(&key);
        }
    }

    pub(super) fn any_failed(&self) -> bool {
        !self.failed.is_empty()
    }

    /// The failed queue pairs to look at now.
    pub(super) fn take_rechecks(&mut self, which: Recheck) -> Vec<Qpn> {
        if matches!(which, Recheck::All) || self.failed.len() <= 2 * RECHECKED {
            return self.failed.values().copied().collect();
        }
        let mut in_turn = self.failed.range(self.next_recheck..);
        let mut chosen: Vec<_> = in_turn.by_ref().take(RECHECKED).map(|(_, &qpn)| qpn).collect();
        self.next_recheck = in_turn.next().map_or(0, |(&key, _)| key);
        chosen.extend(self.failed.values().rev().take(RECHECKED));
        chosen
    }

    /// Whether a timer may have run out.
    #[inline]
    pub(super) fn has_due(&self, now: u64) -> bool {
        self.earliest <= now
    }

    #[inline]
    pub(super) fn is_idle(&self, now: u64) -> bool {
        !self.has_due(now) && self.ready.iter().all(|turns| turns.waiting.is_empty())
    }

    /// At least as many as wait at the port, and zero if none does.
    #[inline]
    pub(super) fn ready_count(&self, port: usize) -> usize {
        self.ready[port].waiting.len()
    }

    pub(super) fn all_ready(&self) -> impl Iterator<Item = Qpn> {
        self.ready.iter().flat_map(|turns| &turns.waiting).flatten().copied()
    }

    /// The caller tells the queue pair's ticket with [`Ticket::take_turn`].
    pub(super) fn next_ready(&mut self, port: usize) -> Option<Qpn> {
        let turns = &mut self.ready[port];
        turns.leave(turns.front)
    }

    /// The caller tells the queue pair's ticket with [`Ticket::take_timer`].
    pub(super) fn next_due(&mut self, now: u64) -> Option<Qpn> {
        self.earliest = self.timers.first().map_or(u64::MAX, |&(time, _)| time);
        self.has_due(now).then_some(())?;
        self.timers.pop_first().map(|(_, qpn)| qpn)
    }

    pub(super) fn next_deadline(&self) -> Option<u64> {
        let ready = self.ready.iter().any(|turns| !turns.waiting.is_empty());
        if ready { Some(0) } else { self.timers.first().map(|&(time, _)| time) }
    }
}

impl Ticket {
    pub(super) fn take_turn(&mut self) {
        self.ready = None;
    }

    pub(super) fn take_timer(&mut self) {
        self.timer = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn those_that_leave_get_no_turn_and_the_rest_keep_their_order() {
        let mut turns = Turns { front: usize::MAX - 2, ..Turns::default() };
        let places = [0, 1, 2, 3, 4, 5].map(|qpn| turns.join(Qpn(qpn)));
        for gone in [3, 1, 0, 5] {
            assert_eq!(turns.leave(places[gone]), Some(Qpn(gone as u32)));
        }
        let served = [(); 2].map(|()| turns.leave(turns.front));
        assert_eq!(served, [Some(Qpn(2)), Some(Qpn(4))]);
        assert!(turns.waiting.is_empty());
    }

    #[test]
    fn bounded_rechecks_always_take_the_latest_failure_and_in_time_every_one() {
        let mut schedule = Schedule::new(1);
        schedule.failed.extend((0..1000).map(|qpn| (3 * u64::from(qpn), Qpn(qpn))));
        let mut seen = BTreeSet::new();
        for round in 0..2 {
            for _ in 0..1000usize.div_ceil(RECHECKED) {
                let chosen = schedule.take_rechecks(Recheck::Some);
                assert!(chosen.len() <= 2 * RECHECKED && chosen.contains(&Qpn(999)));
                seen.extend(chosen);
            }
            assert_eq!(core::mem::take(&mut seen).len(), 1000, "round {round}");
        }
    }
}
