//! Queue pairs.

use super::DEFAULT_PKEY;
use super::card::{Card, Way};
use super::commands::naming;
use super::pages::{PAGE, PageList, Use};
use crate::backend::{
    AnyQp, DmaBuffer, Id, Lock, NewQp, Object, QpObject, QpSpec, Service, Transition,
};
use crate::driver::events::Queue;
use crate::families::bnxt_re::layout::{
    self, CreateQp, FIXED_MAX_SGES, ModifyQp, Opcode, QpAccess, QpAnswer, QpChanges, QpKind,
    READ_ENTRY_SIZE, incoming_read_entries, outgoing_read_entries,
};
use crate::families::bnxt_re::queues::QpMemory;
use crate::layout::{Field, Value};
use crate::{Access, Error, QpAttributes, QpState, Qpn, Result};

pub struct Qp {
    card: &'static Card,
    qpn: Qpn,
    /// What has been set since the last reset. The card does not give all of it back.
    attributes: Lock<QpAttributes>,
    _lists: (PageList, Option<PageList>),
    _reads: Option<DmaBuffer>,
    _memory: QpMemory,
}

pub fn create(card: &'static Card, spec: &QpSpec) -> Result<NewQp> {
    let (dma, limits) = (card.function.dma(), &card.context.dialect.limits);
    let memory = card.context.qp_memory(spec)?;
    let ((buffer, send), recv) = (&memory.send, memory.recv.as_ref());
    let send_list = PageList::of(dma, buffer, send.bytes(), Use::Ring)?;
    let recv_list = recv
        .map(|(buffer, ring)| PageList::of(dma, buffer, ring.bytes(), Use::Ring))
        .transpose()?;
    let kind = match spec.service {
        Service::Reliable => QpKind::RC,
        // On a P5 card QP1 works as any datagram QP does (Linux, `bnxt_re_init_qp_type`).
        _ if spec.is_qp1 => QpKind::GSI,
        _ => QpKind::UD,
    };
    let mut command = CreateQp::ZERO
        .with(CreateQp::HANDLE, memory.key.into())
        .with(CreateQp::KIND, kind)
        .with(CreateQp::PD, spec.pd.number)
        .with(CreateQp::SEND_CQ, spec.send_cq.number)
        .with(CreateQp::RECEIVE_CQ, spec.recv_cq.number)
        .with(CreateQp::USES_SRQ, spec.srq.is_some())
        .with(CreateQp::SRQ, spec.srq.map_or(0, |srq| srq.number))
        .with(CreateQp::SEND_ENTRIES, send.entries)
        .with(CreateQp::SEND_SGES, FIXED_MAX_SGES as u8)
        .with(CreateQp::SEND_PAGING, send_list.paging())
        .with(CreateQp::SEND_ADDRESS, send_list.address);
    if let Some(((_, ring), list)) = recv.zip(recv_list.as_ref()) {
        command.set(CreateQp::RECEIVE_ENTRIES, ring.entries);
        command.set(CreateQp::RECEIVE_SGES, ring.sges() as u8);
        command.set(CreateQp::RECEIVE_PAGING, list.paging());
        command.set(CreateQp::RECEIVE_ADDRESS, list.address);
    }
    // Linux starts each of the two read queues on a page (`bnxt_re_qp_alloc_init_xrrq`), and nothing
    // says that the card can do with less. With five pages for the send queue and its 128 reserved
    // WQEs, one for their list and one for receives, the smallest RC QP takes nine.
    let area = |entries: u16| (usize::from(entries) * READ_ENTRY_SIZE).next_multiple_of(PAGE);
    let (outgoing, incoming) = (
        area(outgoing_read_entries(limits.reads_out)),
        area(incoming_read_entries(limits.reads_in)),
    );
    let reads =
        (spec.service == Service::Reliable).then(|| dma.pages(outgoing + incoming)).transpose()?;
    if let Some(reads) = &reads {
        command.set(CreateQp::OUTGOING_READS_ADDRESS, reads.bus().0);
        command.set(CreateQp::INCOMING_READS_ADDRESS, reads.bus().offset(outgoing).0);
    }

    let qpn = Qpn(card.state().commands.run(Opcode::CREATE_QP, command)?);
    // SAFETY: the object owns the memory, and the card the context.
    let (key, rings) = (memory.key, unsafe { card.context.qp_rings(qpn, &memory, None) });
    let (attributes, lists) = (Lock::default(), (send_list, recv_list));
    let qp =
        card.own(Qp { card, qpn, attributes, _lists: lists, _reads: reads, _memory: memory })?;
    if spec.srq.is_some() {
        let users = &mut card.state().commands.events.srq_users;
        let handle = users.reserve()?;
        users.assign(handle, qpn.0);
    }
    Ok(NewQp { object: AnyQp::BnxtRe(qp), key, rings })
}

impl Object for Qp {
    fn id(&self) -> Id {
        Id { number: self.qpn.0, handle: 0 }
    }

    fn destroy(&self) -> Result<()> {
        let commands = &mut self.card.state().commands;
        commands.take_back(Opcode::DESTROY_QP, naming(self.qpn.0))?;
        commands.forget_events(Queue::Qp(self.qpn));
        if let Some(index) = commands.events.srq_users.index(self.qpn.0) {
            commands.events.srq_users.free(index);
        }
        Ok(())
    }
}

/// A command that says which of its fields count.
struct Change(ModifyQp);

impl Change {
    fn to(qpn: Qpn, state: QpState) -> Self {
        let mut change = Self(ModifyQp::ZERO.with(ModifyQp::QPN, qpn));
        // The card numbers the states as the verbs do.
        change.set(QpChanges::STATE, ModifyQp::STATE, Some(layout::QpState(state as u8)));
        change
    }

    #[inline]
    fn set<T: Value>(
        &mut self,
        flag: Field<QpChanges, bool>,
        field: Field<ModifyQp, T>,
        value: Option<T>,
    ) {
        if let Some(value) = value {
            self.0.set(field, value);
            self.0.set(ModifyQp::CHANGES, self.0.get(ModifyQp::CHANGES).with(flag, true));
        }
    }

    fn way(&mut self, Way { route, source, network, mac }: Way) {
        self.0.set(ModifyQp::NETWORK, network);
        self.set(QpChanges::DGID, ModifyQp::DGID, Some(route.gid));
        self.set(QpChanges::DMAC, ModifyQp::DMAC, Some(mac));
        self.set(QpChanges::SGID_INDEX, ModifyQp::SGID_INDEX, Some(source));
        self.set(QpChanges::FLOW_LABEL, ModifyQp::FLOW_LABEL, Some(route.flow_label));
        self.set(QpChanges::HOP_LIMIT, ModifyQp::HOP_LIMIT, Some(route.hop_limit));
        self.set(QpChanges::TRAFFIC_CLASS, ModifyQp::TRAFFIC_CLASS, Some(route.traffic_class));
        self.set(QpChanges::VLAN, ModifyQp::VLAN_TAG, Some(0));
    }

    /// All but the path, the MTU and the timer that the peer is asked to wait for.
    fn attributes(&mut self, changes: &QpAttributes) {
        let access = |access: Access| {
            QpAccess::ZERO
                .with(QpAccess::LOCAL_WRITE, true)
                .with(QpAccess::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE))
                .with(QpAccess::REMOTE_READ, access.contains(Access::REMOTE_READ))
                .with(QpAccess::REMOTE_ATOMIC, access.contains(Access::REMOTE_ATOMIC))
        };
        // The firmware insists on room for a read each way.
        let reads_out = changes.reads_out.map(|reads| outgoing_read_entries(reads.max(1)) as u8);
        let reads_in = changes.reads_in.map(|reads| incoming_read_entries(reads.max(1)) as u8);
        self.set(QpChanges::ACCESS, ModifyQp::ACCESS, changes.access.map(access));
        self.set(QpChanges::PKEY, ModifyQp::PKEY, changes.pkey_index.map(|_| DEFAULT_PKEY));
        self.set(QpChanges::QKEY, ModifyQp::QKEY, changes.qkey);
        self.set(QpChanges::DESTINATION_QPN, ModifyQp::DESTINATION_QPN, changes.remote_qpn);
        self.set(QpChanges::RECEIVE_PSN, ModifyQp::RECEIVE_PSN, changes.recv_psn);
        self.set(QpChanges::SEND_PSN, ModifyQp::SEND_PSN, changes.send_psn);
        self.set(QpChanges::OUTGOING_READS, ModifyQp::OUTGOING_READ_ENTRIES, reads_out);
        self.set(QpChanges::INCOMING_READS, ModifyQp::INCOMING_READ_ENTRIES, reads_in);
        self.set(QpChanges::TIMEOUT, ModifyQp::TIMEOUT, changes.timeout);
        self.set(QpChanges::RETRY_COUNT, ModifyQp::RETRY_COUNT, changes.retries);
        self.set(QpChanges::RNR_RETRY, ModifyQp::RNR_RETRY, changes.rnr_retries);
    }
}

impl Qp {
    fn ask(&self) -> Result<QpAnswer> {
        self.card.state().commands.query(Opcode::QUERY_QP, naming(self.qpn.0))
    }
}

fn state_in(answer: &QpAnswer) -> Result<QpState> {
    let layout::QpState(code) = answer.get(QpAnswer::STATE);
    let state = QpState::ALL.get(usize::from(code)).copied();
    state.ok_or(Error::bad_card("an unknown queue pair state", code.into()))
}

impl QpObject for Qp {
    fn modify(&self, &Transition { from, to, changes, all }: &Transition<'_>) -> Result<()> {
        let card = self.card;
        let (mut change, mut later) = (Change::to(self.qpn, to), Change::to(self.qpn, to));
        change.attributes(changes);
        if to == QpState::ReadyToReceive {
            let mtu = changes.mtu.unwrap_or(card.roce.mtu);
            if mtu > card.roce.mtu {
                let (asked, limit) = (mtu.bytes(), card.roce.mtu.bytes());
                return Err(Error::AttributeTooLarge {
                    attribute: crate::Attribute::Mtu,
                    asked,
                    limit,
                });
            }
            // Even a datagram queue pair needs both.
            change.set(QpChanges::PATH_MTU, ModifyQp::PATH_MTU, Some(mtu.into()));
            change.set(QpChanges::SGID_INDEX, ModifyQp::SGID_INDEX, card.source(0));
        }
        if let Some(path) = &changes.path {
            change.way(card.way(path)?);
        }
        // On the way to ready-to-send, the firmware lets nothing change about the receiving side.
        let is_deferred = from == QpState::ReadyToReceive && changes.rnr_timer.is_some();
        let timed = if is_deferred { &mut later } else { &mut change };
        timed.set(QpChanges::MIN_RNR_TIMER, ModifyQp::MIN_RNR_TIMER, changes.rnr_timer);

        for Change(command) in [change].into_iter().chain(is_deferred.then_some(later)) {
            let outcome = card.state().commands.run(Opcode::MODIFY_QP, command).map(drop);
            if matches!(to, QpState::Reset | QpState::Error) {
                card.function.let_go(outcome)?
            } else {
                outcome?
            }
        }
        if to == QpState::Reset
            && let Some(entry) = card.state().commands.events.srq_users.find(self.qpn.0)
        {
            entry.has_failed = false;
        }
        *self.attributes.lock(card.function.clock()) = *all;
        Ok(())
    }

    fn state(&self) -> Result<QpState> {
        state_in(&self.ask()?)
    }

    fn query(&self) -> Result<(QpState, QpAttributes)> {
        let answer = self.ask()?;
        let state = state_in(&answer)?;
        let mut all = *self.attributes.lock(self.card.function.clock());
        all.send_psn = all.send_psn.and(Some(answer.get(QpAnswer::SEND_PSN)));
        all.recv_psn = all.recv_psn.and(Some(answer.get(QpAnswer::RECEIVE_PSN)));
        all.remote_qpn = all.remote_qpn.and(Some(answer.get(QpAnswer::DESTINATION_QPN)));
        all.mtu = all.mtu.and(answer.get(QpAnswer::PATH_MTU).mtu());
        all.qkey = all.qkey.and(Some(answer.get(QpAnswer::QKEY)));
        all.timeout = all.timeout.and(Some(answer.get(QpAnswer::TIMEOUT)));
        all.retries = all.retries.and(Some(answer.get(QpAnswer::RETRY_COUNT)));
        all.rnr_retries = all.rnr_retries.and(Some(answer.get(QpAnswer::RNR_RETRY)));
        all.rnr_timer = all.rnr_timer.and(Some(answer.get(QpAnswer::MIN_RNR_TIMER)));
        Ok((state, all))
    }
}
