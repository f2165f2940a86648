//! Receive queues, a queue pair's own and shared ones.

use super::qp::{Qp, WQE_SIZE};
use super::send::{Wqe, pieces};
use crate::Rule;
use crate::families::bnxt_re::backing_store::Kind;
use crate::families::bnxt_re::doorbells::{PRIVILEGED_PAGE, Rung};
use crate::families::bnxt_re::layout::*;
use crate::families::bnxt_re::notifications::Toggle;
use crate::families::bnxt_re::pages::{Description, Pages};
use crate::families::bnxt_re::ring::Ring;
use crate::families::bnxt_re::{Chip, Outcome, limits};
use crate::function::{Function, require, violation};
use crate::transport::{RecvWqe, Status};

/// Where a queue pair's receives come from.
pub(super) enum Receives {
    Own { ring: Ring, completed: u64 },
    Shared { id: u32, pd: u32 },
}

impl Receives {
    pub(super) fn restart(&mut self) {
        if let Self::Own { ring, completed } = self {
            ring.restart();
            *completed = 0;
        }
    }

    /// In its own ring, the index after the last receive that has ended.
    pub(super) fn consumer(&self) -> Option<u16> {
        match self {
            Self::Own { ring, completed } => Some(ring.index(*completed) as u16),
            Self::Shared { .. } => None,
        }
    }

    #[inline]
    pub(super) fn produce(
        &mut self,
        function: &mut Function,
        doorbell: Doorbell,
    ) -> Result<(), Rule> {
        match self {
            Self::Own { ring, completed } => ring.produce(function, doorbell, *completed),
            Self::Shared { id, .. } => Err(violation!(
                function,
                ObjectState,
                "a QP that uses SRQ {id} has no ring to ring"
            )),
        }
    }
}

pub(super) struct Srq {
    ring: Ring,
    pub(super) pd: u32,
    handle: u64,
    pub(super) notification_ring: u32,
    doorbell_page: u32,
    /// It notifies when a receive is taken and fewer than this many are left.
    limit: u32,
    /// Each notification must be allowed through the privileged page.
    enabled: bool,
    toggle: Toggle,
    pub(super) users: u32,
}

/// Takes the next receive, which must be waiting. In a queue pair's `own` ring it has a piece, and
/// its index as its tag.
#[inline]
fn take(
    function: &mut Function,
    ring: &mut Ring,
    own: bool,
    wqe: &mut RecvWqe,
) -> Result<(), Rule> {
    let index = ring.index(ring.consumed);
    let raw = Wqe::take(function, ring, 1)?;
    let (control, tag) =
        (raw.header::<WqeControl>(), raw.header::<ReceiveWqe>().get(ReceiveWqe::TAG));
    let (opcode, slots) = (control.get(WqeControl::OPCODE), control.get(WqeControl::SIZE_SLOTS));
    let sound =
        |body: &&[u8]| opcode == WqeOpcode::RECEIVE && (!own || tag == index && !body.is_empty());
    wqe.tag = tag.into();
    match raw.body(slots).filter(sound) {
        Some(body) => wqe.sges.extend(pieces(body)),
        None => {
            violation!(
                function,
                MalformedWqe,
                "receive {index} is {opcode:?} of {slots} slots, tagged {tag}"
            );
            wqe.fault = Some(Status::LocalOperation);
        }
    }
    Ok(())
}

impl Chip {
    /// Takes a queue pair's next receive, and tells whether there was one.
    #[inline]
    pub(super) fn take_receive(&mut self, qp: &mut Qp, wqe: &mut RecvWqe) -> Result<bool, Rule> {
        let (function, state) = (&mut self.function, &mut self.state);
        match &mut qp.receives {
            Receives::Own { ring, .. } if ring.waiting() > 0 => take(function, ring, true, wqe)?,
            Receives::Own { .. } => return Ok(false),
            Receives::Shared { id, .. } => {
                let Some(srq) = state.roce.srqs.get(*id).filter(|srq| srq.ring.waiting() > 0)
                else {
                    return Ok(false);
                };
                take(function, &mut srq.ring, false, wqe)?;
                let pd = srq.pd;
                if srq.enabled && srq.ring.waiting() < srq.limit.into() {
                    (srq.limit, srq.enabled) = (0, false);
                    let ring = srq.notification_ring;
                    state.notifications.notify(
                        function,
                        ring,
                        EntryKind::SRQ,
                        srq.handle,
                        srq.toggle.advance(),
                    );
                }
                wqe.fault = wqe.fault.or(state.roce.keys.check_domain(qp, pd, &wqe.sges));
            }
        }
        qp.held = Some(wqe.tag as u32);
        Ok(true)
    }

    /// Flushes a shared receive that a queue pair has begun to fill, of which the driver cannot
    /// know.
    pub(super) fn return_shared_receive(&mut self, qp: &mut Qp) {
        if let Some(tag) = qp.held.filter(|_| qp.srq().is_some()) {
            self.report_receive(qp, tag, Err(ReceiveStatus::FLUSHED));
        }
    }

    pub(super) fn create_srq(&mut self, command: CreateSrq) -> Outcome<u32> {
        use {CompactPaging as P, CreateSrq as C};
        let (pd, toggle) = (self.check_pd(command.get(C::PD))?, Toggle::new(self.is_p7()));
        let doorbell_page = self.check_doorbell_page(command.get(C::DOORBELL_PAGE))?;
        let (function, state) = (&mut self.function, &mut self.state);
        let notification_ring = command.get(C::NOTIFICATION_RING).into();
        state.notifications.check(function, notification_ring)?;
        let (entries, most) = (command.get(C::ENTRIES).into(), limits::MAX_SRQ_DEPTH);
        let sized = (1..=most).contains(&entries);
        require!(function, sized, BadParameter, "an SRQ of {entries} entries, not 1 to {most}");
        let (address, paging) = (command.get(C::ADDRESS), command.get(C::PAGING));
        let place = Description::coded(address, paging.get(P::LEVELS), paging.get(P::PAGE_SIZE));
        let pages = Pages::ring(function, place, u64::from(entries) * WQE_SIZE as u64)?;
        state.store.claim(function, Kind::Srq, state.roce.srqs.vacancy()?)?;
        Ok(state.roce.srqs.insert(Srq {
            ring: Ring::new(pages, entries, WQE_SIZE),
            pd,
            handle: command.get(C::HANDLE),
            notification_ring,
            doorbell_page,
            limit: 0,
            enabled: false,
            toggle,
            users: 0,
        })?)
    }

    pub(super) fn query_srq(&mut self, id: u32) -> Result<SrqAnswer, Rule> {
        let limit = self.state.roce.srqs.named(&mut self.function, id)?.limit;
        Ok(SrqAnswer::ZERO.with(SrqAnswer::SRQ, id).with(SrqAnswer::LIMIT, limit as u16))
    }

    pub(super) fn destroy_srq(&mut self, id: u32) -> Outcome {
        let (function, state) = (&mut self.function, &mut self.state);
        let users = state.roce.srqs.named(function, id)?.users;
        require!(function, users == 0, ObjectInUse, "SRQ {id} still serves {users} QPs");
        state.store.release(function, Kind::Srq, id);
        Ok(state.roce.srqs.remove(function, id).map(drop)?)
    }

    pub(in crate::families::bnxt_re) fn ring_srq(&mut self, rung: Rung) -> Result<(), Rule> {
        let (function, id) = (&mut self.function, rung.id());
        let srq = self.state.roce.srqs.named(function, id)?;
        let enables = rung.kind() == DoorbellKind::SRQ_ARM_ENABLE;
        rung.check_page(function, if enables { PRIVILEGED_PAGE } else { srq.doorbell_page })?;
        match rung.kind() {
            DoorbellKind::SRQ_ARM | DoorbellKind::SRQ_ARM_ENABLE
                if !srq.toggle.is_in(rung.doorbell) => {}
            _ if enables => srq.enabled = true,
            DoorbellKind::SRQ_ARM => {
                let limit = rung.doorbell.get(Doorbell::INDEX);
                require!(
                    function,
                    limit <= srq.ring.entries,
                    BadIndex,
                    "SRQ {id} has limit {limit}"
                );
                srq.limit = limit;
            }
            _ => srq.ring.produce(function, rung.doorbell, srq.ring.consumed)?,
        }
        Ok(())
    }
}
