//! Completion queues.

use bareverbs::Qpn;

use super::Casualty;
use crate::families::bnxt_re::backing_store::Kind;
use crate::families::bnxt_re::doorbells::{PRIVILEGED_PAGE, Rung};
use crate::families::bnxt_re::layout::*;
use crate::families::bnxt_re::notifications::{Notifications, Toggle};
use crate::families::bnxt_re::pages::{Description, Pages};
use crate::families::bnxt_re::ring::Ring;
use crate::families::bnxt_re::{Chip, Outcome, Refusal, limits};
use crate::function::{Function, require};
use crate::{Fault, Rule};

const PHASE: usize = Cqe::TRAILER.offset() + CqeTrailer::PHASE.offset();

pub(super) struct Cq {
    ring: Ring,
    /// After a resize, the old ring, to which doorbells refer until the cut-off is acknowledged.
    closing: Option<Ring>,
    handle: u64,
    pub(super) notification_ring: u32,
    doorbell_page: u32,
    ignores_overflow: bool,
    /// The doorbell that armed it.
    armed: Option<DoorbellKind>,
    /// Each notification must be allowed through the privileged page.
    enabled: bool,
    toggle: Toggle,
    /// What acknowledges the last cut-off.
    resize_toggle: Toggle,
    /// The count of entries just after the last one that was solicited or had failed.
    solicited: u64,
    notifications: u16,
    /// How many work queues complete here.
    pub(super) users: u32,
    failed: bool,
}

impl Cq {
    fn notify_if_due(&mut self, function: &mut Function, notifications: &mut Notifications) {
        // The cut-off is no completion.
        let behind = self.closing.as_ref().is_some_and(|old| old.waiting() > 1);
        let due = match self.armed {
            Some(DoorbellKind::CQ_ARM_ALL) => self.ring.waiting() > 0 || behind,
            Some(_) => self.solicited > self.ring.consumed,
            None => false,
        };
        if due && self.enabled {
            (self.armed, self.enabled) = (None, false);
            self.notifications = self.notifications.wrapping_add(1);
            notifications.notify(
                function,
                self.notification_ring,
                EntryKind::CQ,
                self.handle,
                self.toggle.advance(),
            );
        }
    }
}

fn ring_of(function: &mut Function, place: Description, entries: u32) -> Result<Ring, Rule> {
    let most = limits::MAX_CQ_DEPTH + 1;
    let sized = (2..=most).contains(&entries);
    require!(function, sized, BadParameter, "a CQ of {entries} entries, not 2 to {most}");
    let pages = Pages::ring(function, place, u64::from(entries) * Cqe::SIZE as u64)?;
    let mut ring = Ring::new(pages, entries, Cqe::SIZE);
    ring.check_blank(function, PHASE)?;
    Ok(ring)
}

impl Chip {
    pub(super) fn create_cq(&mut self, command: CreateCq) -> Outcome<u32> {
        use {CompactPaging as P, CreateCq as C};
        let doorbell_page = self.check_doorbell_page(command.get(C::DOORBELL_PAGE))?;
        let toggle = Toggle::new(self.is_p7());
        let (function, state) = (&mut self.function, &mut self.state);
        let (notification_ring, paging) =
            (command.get(C::NOTIFICATION_RING).into(), command.get(C::PAGING));
        state.notifications.check(function, notification_ring)?;
        let place = Description::coded(
            command.get(C::ADDRESS),
            paging.get(P::LEVELS),
            paging.get(P::PAGE_SIZE),
        );
        let ring = ring_of(function, place, command.get(C::ENTRIES))?;
        state.store.claim(function, Kind::Cq, state.roce.cqs.vacancy()?)?;
        Ok(state.roce.cqs.insert(Cq {
            ring,
            closing: None,
            handle: command.get(C::HANDLE),
            notification_ring,
            doorbell_page,
            ignores_overflow: command.get(C::IGNORE_OVERFLOW),
            armed: None,
            enabled: false,
            toggle,
            resize_toggle: toggle,
            solicited: 0,
            notifications: 0,
            users: 0,
            failed: false,
        })?)
    }

    /// Returns how many notifications the queue has sent.
    pub(super) fn destroy_cq(&mut self, id: u32) -> Outcome<u16> {
        let (function, state) = (&mut self.function, &mut self.state);
        let users = state.roce.cqs.named(function, id)?.users;
        require!(function, users == 0, ObjectInUse, "CQ {id} still serves {users} work queues");
        state.store.release(function, Kind::Cq, id);
        Ok(state.roce.cqs.remove(function, id)?.notifications)
    }

    pub(super) fn resize_cq(&mut self, command: ResizeCq) -> Outcome {
        use ResizeCq as R;
        let (function, id) = (&mut self.function, command.get(R::CQ));
        let cq = self.state.roce.cqs.named(function, id)?;
        let settled = cq.closing.is_none();
        require!(function, settled, ObjectState, "CQ {id} has not acknowledged its last resize");
        if cq.failed {
            return Err(Refusal::Failed);
        }
        let place = Description::coded(
            command.get(R::ADDRESS),
            command.get(R::LEVELS),
            command.get(R::PAGE_SIZE),
        );
        let mut ring = ring_of(function, place, command.get(R::ENTRIES))?;
        ring.checks_epoch = false;
        // It takes the entry that is always free.
        let trailer = CqeTrailer::ZERO
            .with(CqeTrailer::KIND, CqeKind::CUTOFF)
            .with(CqeTrailer::RESIZE_TOGGLE, cq.resize_toggle.advance());
        cq.ring.push(function, &mut Cqe::ZERO.with(Cqe::TRAILER, trailer).0, PHASE)?;
        (cq.closing, cq.solicited) = (Some(core::mem::replace(&mut cq.ring, ring)), 0);
        Ok(())
    }

    pub(in crate::families::bnxt_re) fn ring_cq(&mut self, rung: Rung) -> Result<(), Rule> {
        let (function, state, id) = (&mut self.function, &mut self.state, rung.id());
        let cq = state.roce.cqs.named(function, id)?;
        let enables = rung.kind() == DoorbellKind::CQ_ARM_ENABLE;
        rung.check_page(function, if enables { PRIVILEGED_PAGE } else { cq.doorbell_page })?;
        let is_current = cq.toggle.is_in(rung.doorbell);
        match rung.kind() {
            _ if enables => cq.enabled |= is_current,
            DoorbellKind::CQ_CUTOFF_ACK => {
                let resized =
                    cq.closing.take_if(|_| cq.resize_toggle.is_in(rung.doorbell)).is_some();
                require!(
                    function,
                    resized,
                    ObjectState,
                    "CQ {id} has no such cut-off to acknowledge"
                );
            }
            kind => {
                let ring = cq.closing.as_mut().unwrap_or(&mut cq.ring);
                ring.consume(function, rung.doorbell)?;
                // Asking for solicited entries does not take back a wish for all.
                if is_current
                    && kind != DoorbellKind::CQ
                    && cq.armed != Some(DoorbellKind::CQ_ARM_ALL)
                {
                    cq.armed = Some(kind);
                }
            }
        }
        cq.notify_if_due(function, &mut state.notifications);
        Ok(())
    }

    /// Reports a queue pair's successful sends. Those that end in one step share one entry.
    #[inline]
    pub(super) fn complete_sends(&mut self, qpn: Qpn, cq: u32, entry: SendCqe) {
        if self.state.roce.deferred.is_some_and(|(other, ..)| other != qpn) {
            self.write_deferred();
        }
        self.state.roce.deferred = Some((qpn, cq, entry));
    }

    #[inline]
    pub(super) fn write_deferred(&mut self) {
        if let Some((_, cq, entry)) = self.state.roce.deferred.take() {
            self.write_completion(cq, Cqe(entry.0), false);
        }
    }

    /// Writes an entry, unless its queue has failed.
    #[inline]
    pub(super) fn complete(&mut self, cq: u32, entry: Cqe, solicited: bool) {
        self.write_deferred();
        self.write_completion(cq, entry, solicited);
    }

    fn write_completion(&mut self, id: u32, mut entry: Cqe, solicited: bool) {
        let (function, state) = (&mut self.function, &mut self.state);
        let Some(cq) = state.roce.cqs.get(id).filter(|cq| !cq.failed) else { return };
        let (overflow, unreachable) = match entry.get(Cqe::TRAILER).get(CqeTrailer::KIND) {
            CqeKind::SEND => (CqFailure::SEND_OVERFLOW, CqFailure::SEND_LOAD),
            _ => (CqFailure::RECEIVE_OVERFLOW, CqFailure::RECEIVE_LOAD),
        };
        if cq.ring.room() == 0 && cq.ignores_overflow {
            cq.ring.consumed += 1;
        }
        if function.faults.strikes(Fault::MalformedCqe) {
            function.faults.random.fill(&mut entry.0);
        }
        let failure = if cq.ring.room() == 0 || function.faults.strikes(Fault::CqOverrun) {
            overflow
        } else if cq.ring.push(function, &mut entry.0, PHASE).is_err() {
            unreachable
        } else {
            cq.solicited = if solicited { cq.ring.produced } else { cq.solicited };
            return cq.notify_if_due(function, &mut state.notifications);
        };
        cq.failed = true;
        state.roce.casualties.push(Casualty::Cq(id));
        let event = CqErrorEvent::ZERO
            .with(CqErrorEvent::KIND, EntryKind::COMMAND)
            .with(CqErrorEvent::OPCODE, Opcode::CQ_ERROR)
            .with(CqErrorEvent::FAILURE, failure)
            .with(CqErrorEvent::CQ, id);
        self.post_command_event(event.0);
    }
}
