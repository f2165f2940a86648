//! Which queue pairs need attention, so that the idle ones cost nothing.

use alloc::collections::{BTreeSet, VecDeque};
use alloc::vec;
use alloc::vec::Vec;

use bareverbs::Qpn;

use super::qp::Qp;

/// A queue pair's entries in the [`Schedule`].
#[derive(Debug, Default)]
pub(super) struct Ticket {
    /// The index of the port in whose queue it waits.
    ready: Option<usize>,
    timer: Option<u64>,
    failed: bool,
}

#[derive(Debug)]
pub(super) struct Schedule {
    /// For each port, so that one without credit holds up no other.
    ready: Vec<VecDeque<Qpn>>,
    /// An entry may be earlier than its deadline, which moves with every acknowledgement.
    timers: BTreeSet<(u64, Qpn)>,
    /// No timer is earlier.
    earliest: u64,
    /// Those whose receive queues are flushed whenever something is posted.
    pub failed: BTreeSet<Qpn>,
}

impl Schedule {
    pub(super) fn new(ports: usize) -> Self {
        Self {
            ready: vec![VecDeque::new(); ports],
            timers: BTreeSet::new(),
            earliest: u64::MAX,
            failed: BTreeSet::new(),
        }
    }

    /// Brings the queue pair's entries up to date, and gives it a turn if it is `ready`.
    pub(super) fn update<Q>(&mut self, qp: &mut Qp<Q>, ready: bool) {
        if ready && qp.ticket.ready.is_none() {
            qp.ticket.ready = Some(qp.port_index());
            self.ready[qp.port_index()].push_back(qp.qpn);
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
        let failed = qp.flushes_receives();
        match (core::mem::replace(&mut qp.ticket.failed, failed), failed) {
            (false, true) => _ = self.failed.insert(qp.qpn),
            (true, false) => _ = self.failed.remove(&qp.qpn),
            _ => {}
        }
    }

    pub(super) fn remove<Q>(&mut self, qp: &Qp<Q>) {
        if let Some(port) = qp.ticket.ready {
            self.ready[port].retain(|&qpn| qpn != qp.qpn);
        }
        if let Some(timer) = qp.ticket.timer {
            self.timers.remove(&(timer, qp.qpn));
        }
        self.failed.remove(&qp.qpn);
    }

    /// Whether a timer may have run out.
    #[inline]
    pub(super) fn has_due(&self, now: u64) -> bool {
        self.earliest <= now
    }

    #[inline]
    pub(super) fn is_idle(&self, now: u64) -> bool {
        !self.has_due(now) && self.ready.iter().all(VecDeque::is_empty)
    }

    #[inline]
    pub(super) fn ready_count(&self, port: usize) -> usize {
        self.ready[port].len()
    }

    pub(super) fn all_ready(&self) -> impl Iterator<Item = Qpn> {
        self.ready.iter().flatten().copied()
    }

    /// The caller tells the queue pair's ticket with [`Ticket::take_turn`].
    pub(super) fn next_ready(&mut self, port: usize) -> Option<Qpn> {
        self.ready[port].pop_front()
    }

    /// The caller tells the queue pair's ticket with [`Ticket::take_timer`].
    pub(super) fn next_due(&mut self, now: u64) -> Option<Qpn> {
        self.earliest = self.timers.first().map_or(u64::MAX, |&(time, _)| time);
        self.has_due(now).then_some(())?;
        self.timers.pop_first().map(|(_, qpn)| qpn)
    }

    pub(super) fn next_deadline(&self) -> Option<u64> {
        let ready = self.ready.iter().any(|queue| !queue.is_empty());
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
