//! Queue pairs: making them, ringing them, failing them and destroying them.

use alloc::boxed::Box;
use alloc::vec::Vec;

use bareverbs::Qpn;

use super::modify::Settings;
use super::receive::Receives;
use super::send_queue::{Search, SendQueue};
use super::{Casualty, Cause};
use crate::Rule;
use crate::families::bnxt_re::backing_store::Kind;
use crate::families::bnxt_re::doorbells::Rung;
use crate::families::bnxt_re::layout::*;
use crate::families::bnxt_re::pages::{Description, Pages};
use crate::families::bnxt_re::ring::Ring;
use crate::families::bnxt_re::{Card, Chip, Outcome, PORT, limits};
use crate::function::{Function, require, violation};
use crate::transport::Service;
use crate::wire::GSI_QPN;

pub(super) const WQE_SIZE: usize = FIXED_WQE_SLOTS * SLOT_SIZE;

/// How far a queue pair is with failing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    Sound,
    /// It reports no more work, and its terminal entries are due.
    Failing,
    Terminated,
}

pub(in crate::families::bnxt_re) struct Qp {
    pub(super) qpn: Qpn,
    pub(super) creation: CreateQp,
    pub(super) settings: Box<Settings>,
    pub(super) send: SendQueue,
    pub(super) receives: Receives,
    /// The tag of a receive that has been taken and not completed.
    pub(super) held: Option<u32>,
    pub(super) health: Health,
}

impl Qp {
    #[inline]
    pub(super) fn pd(&self) -> u32 {
        self.creation.get(CreateQp::PD)
    }

    /// The domains of the memory that the card writes for it: a read's, and a receive's.
    #[inline]
    pub(super) fn receive_pds(&self) -> [u32; 2] {
        match self.receives {
            Receives::Shared { pd, .. } => [self.pd(), pd],
            Receives::Own { .. } => [self.pd(); 2],
        }
    }

    #[inline]
    pub(super) fn is_reliable(&self) -> bool {
        self.creation.get(CreateQp::KIND) == QpKind::RC
    }

    /// Where its sends and its receives complete.
    #[inline]
    pub(super) fn cqs(&self) -> [u32; 2] {
        [CreateQp::SEND_CQ, CreateQp::RECEIVE_CQ].map(|field| self.creation.get(field))
    }

    pub(super) fn srq(&self) -> Option<u32> {
        self.creation.get(CreateQp::USES_SRQ).then(|| self.creation.get(CreateQp::SRQ))
    }
}

/// A ring of `stride` bytes an entry, with `extra` bytes in an area after it.
fn work_ring(
    function: &mut Function,
    (address, paging): (u64, Paging),
    (entries, most): (u32, u32),
    (stride, extra): (usize, u64),
) -> Result<Ring, Rule> {
    let sized = (1..=most).contains(&entries);
    require!(function, sized, BadParameter, "a work queue of {entries} entries, not 1 to {most}");
    let place =
        Description::coded(address, paging.get(Paging::LEVELS), paging.get(Paging::PAGE_SIZE));
    let pages = Pages::ring(function, place, u64::from(entries) * stride as u64 + extra)?;
    Ok(Ring::new(pages, entries, stride))
}

impl Chip {
    fn new_qp(&mut self, qpn: Qpn, creation: &CreateQp) -> Result<Qp, Rule> {
        use CreateQp as C;
        self.check_pd(creation.get(C::PD))?;
        self.check_doorbell_page(creation.get(C::DOORBELL_PAGE))?;
        let (is_p7, function, roce) = (self.is_p7(), &mut self.function, &mut self.state.roce);
        for cq in [C::SEND_CQ, C::RECEIVE_CQ] {
            roce.cqs.named(function, creation.get(cq))?;
        }
        let (uses_srq, is_variable) = (creation.get(C::USES_SRQ), creation.get(C::VARIABLE_WQES));
        require!(function, is_p7 || !is_variable, BadParameter, "a P5's WQEs have a fixed size");
        let (full, stride, most) = match is_variable {
            true => (VARIABLE_MAX_SGES, SLOT_SIZE, limits::MAX_SEND_SLOTS),
            false => (FIXED_MAX_SGES, WQE_SIZE, limits::MAX_QP_DEPTH + RESERVED_SENDS as u32),
        };
        let [sent, received] = [C::SEND_SGES, C::RECEIVE_SGES].map(|it| creation.get(it) as usize);
        let fits = sent <= full && (uses_srq || received == full || is_variable && received < full);
        require!(function, fits, BadParameter, "these requests have room for {full} pieces");
        let entries = creation.get(C::SEND_ENTRIES);
        let is_whole = !is_variable || entries.is_multiple_of(VARIABLE_RING_MULTIPLE as u32);
        require!(function, is_whole, BadParameter, "a send ring of {entries} slots");
        let search = Search::new(is_p7, is_variable, entries);
        let extra = if creation.get(C::KIND) == QpKind::RC { search.bytes(entries) } else { 0 };
        let place = (creation.get(C::SEND_ADDRESS), creation.get(C::SEND_PAGING));
        let send = work_ring(function, place, (entries, most), (stride, extra))?;
        let receives = if uses_srq {
            let id = creation.get(C::SRQ);
            Receives::Shared { id, pd: roce.srqs.named(function, id)?.pd }
        } else {
            let place = (creation.get(C::RECEIVE_ADDRESS), creation.get(C::RECEIVE_PAGING));
            let entries = (creation.get(C::RECEIVE_ENTRIES), limits::MAX_QP_DEPTH);
            let stride = (HEADER_SLOTS + received) * SLOT_SIZE;
            Receives::Own { ring: work_ring(function, place, entries, (stride, 0))?, completed: 0 }
        };
        Ok(Qp {
            qpn,
            creation: *creation,
            settings: Box::default(),
            send: SendQueue::new(send, search),
            receives,
            held: None,
            health: Health::Sound,
        })
    }

    /// Counts a queue pair in or out of the queues that it uses.
    fn count_user(&mut self, qp: &Qp, change: i32) {
        let roce = &mut self.state.roce;
        for id in qp.cqs() {
            roce.cqs
                .get(id)
                .into_iter()
                .for_each(|cq| cq.users = cq.users.wrapping_add_signed(change));
        }
        if let Some(srq) = qp.srq().and_then(|id| roce.srqs.get(id)) {
            srq.users = srq.users.wrapping_add_signed(change);
        }
    }

    /// Notes that a queue pair has failed while the engine ran.
    pub(super) fn doom(&mut self, qp: &mut Qp, cause: Cause) {
        if qp.health == Health::Sound {
            qp.health = Health::Failing;
            self.state.roce.casualties.push(Casualty::Qp(qp.qpn, cause));
        }
    }

    /// Ends a failed queue pair's part in each of its completion queues. The driver flushes the
    /// rest.
    fn terminate(&mut self, qp: &mut Qp, cause: Cause) {
        use {QpErrorEvent as E, TerminalCqe as T};
        qp.health = Health::Terminated;
        self.return_shared_receive(qp);
        let (sends, [send_cq, receive_cq]) = (qp.send.consumer(), qp.cqs());
        let receives = qp.receives.consumer().unwrap_or(NO_INDEX);
        for cq in [send_cq].into_iter().chain((receive_cq != send_cq).then_some(receive_cq)) {
            let entry = T::ZERO
                .with(T::QP_HANDLE, qp.creation.get(CreateQp::HANDLE))
                .with(T::SEND_CONSUMER, if cq == send_cq { sends } else { NO_INDEX })
                .with(T::RECEIVE_CONSUMER, if cq == receive_cq { receives } else { NO_INDEX })
                .with(T::TRAILER, CqeTrailer::ZERO.with(CqeTrailer::KIND, CqeKind::TERMINAL));
            self.complete(cq, Cqe(entry.0), true);
        }
        let failure = Some(cause).filter(|&cause| cause != Cause::ASKED);
        let last_receive = qp.srq().map(|_| Cause::ASKED);
        for Cause(requester, responder) in failure.into_iter().chain(last_receive) {
            let event = E::ZERO
                .with(E::KIND, EntryKind::COMMAND)
                .with(E::OPCODE, Opcode::QP_ERROR)
                .with(E::QPN, qp.qpn)
                .with(E::REQUESTER, requester)
                .with(E::RESPONDER, responder)
                .with(E::SEND_CONSUMER, sends)
                .with(E::RECEIVE_CONSUMER, receives);
            self.post_command_event(event.0);
        }
    }
}

pub(super) fn missing(function: &mut Function, qpn: Qpn) -> Rule {
    violation!(function, ObjectState, "no QP {qpn}")
}

impl Card {
    pub(super) fn create_qp(&mut self, command: &CreateQp) -> Outcome<u32> {
        let (chip, kind) = (&mut self.chip, command.get(CreateQp::KIND));
        let (qpn, service) = match kind {
            QpKind::RC => (Qpn(chip.state.roce.qps.vacancy()?), Service::Rc),
            QpKind::UD => (Qpn(chip.state.roce.qps.vacancy()?), Service::Ud),
            QpKind::GSI => (GSI_QPN, Service::Gsi { port: PORT }),
            _ => return Err(violation!(chip.function, BadParameter, "a QP of {kind:?}").into()),
        };
        require!(chip.function, self.engine.state(qpn).is_none(), ObjectState, "QP {qpn} exists");
        let qp = chip.new_qp(qpn, command)?;
        chip.state.store.claim(&mut chip.function, Kind::Qp, qpn.0)?;
        if qpn != GSI_QPN {
            chip.state.roce.qps.insert(())?;
        }
        chip.count_user(&qp, 1);
        self.engine.create(qpn, service, qp).or(Err(Rule::ObjectState))?;
        Ok(qpn.0)
    }

    pub(super) fn destroy_qp(&mut self, qpn: Qpn) -> Outcome {
        let chip = &mut self.chip;
        let mut qp = self.engine.destroy(qpn).ok_or_else(|| missing(&mut chip.function, qpn))?;
        chip.return_shared_receive(&mut qp);
        chip.count_user(&qp, -1);
        chip.state.store.release(&mut chip.function, Kind::Qp, qpn.0);
        if qpn != GSI_QPN {
            chip.state.roce.qps.remove(&mut chip.function, qpn.0)?;
        }
        Ok(())
    }

    pub(in crate::families::bnxt_re) fn ring_qp(&mut self, rung: Rung) -> Result<(), Rule> {
        let (function, qpn) = (&mut self.chip.function, Qpn(rung.id()));
        let qp = self.engine.front_mut(qpn).ok_or_else(|| missing(function, qpn))?;
        rung.check_page(function, qp.creation.get(CreateQp::DOORBELL_PAGE))?;
        // The driver flushes a failed queue pair itself, so the card cannot tell how full it is.
        if qp.health != Health::Sound {
            return Ok(());
        }
        if rung.kind() == DoorbellKind::RQ {
            return qp.receives.produce(function, rung.doorbell);
        }
        qp.send.produce(function, rung.doorbell)?;
        self.engine.doorbell(qpn);
        Ok(())
    }

    /// Writes what the engine's step has left to report, and tells whether anything had failed.
    pub(in crate::families::bnxt_re) fn settle(&mut self) -> bool {
        self.chip.write_deferred();
        let any = !self.chip.state.roce.casualties.is_empty();
        while !self.chip.state.roce.casualties.is_empty() {
            for casualty in core::mem::take(&mut self.chip.state.roce.casualties) {
                match casualty {
                    Casualty::Qp(qpn, cause) => self.fail_qp(qpn, cause),
                    Casualty::Cq(cq) => self.fail_users(cq),
                }
            }
        }
        any
    }

    fn fail_users(&mut self, cq: u32) {
        let users = self.engine.qps().filter(|(_, qp)| qp.cqs().contains(&cq));
        for (qpn, sends) in users.map(|(qpn, qp)| (qpn, qp.cqs()[0] == cq)).collect::<Vec<_>>() {
            let cause = match sends {
                true => Cause::requester(RequesterFailure::COMPLETION),
                false => Cause::responder(ResponderFailure::COMPLETION),
            };
            self.fail_qp(qpn, cause);
        }
    }

    pub(super) fn fail_qp(&mut self, qpn: Qpn, cause: Cause) {
        if let Some(qp) = self.engine.front_mut(qpn).filter(|qp| qp.health != Health::Terminated) {
            self.chip.terminate(qp, cause);
            self.engine.fail(qpn);
        }
    }
}
