//! The card's side of the transport engine: queues, memory, completions and events.

use alloc::vec::Vec;

use bareverbs::{Gid, Qpn, Srqn};

use super::completions::outcome;
use super::layout::{
    Cqe, CqeOpcode, Eqe, EventType, NO_USER_INDEX, PortChange, QpContext, SendOpcode,
    WorkQueueContext, XrcSrqContext,
};
use super::limits::MAX_SEND_WQE;
use super::qp::{Casualty, Qp};
use super::send::{TAG_OPCODE_SHIFT, parse};
use super::{Chip, qp_context};
use crate::families::mellanox::receive::TAG_SRQ_SHIFT;
use crate::families::mellanox::states::qp_event_type;
use crate::fault::Faults;
use crate::function::violation;
use crate::subnet::PortEvent;
use crate::transport::{
    Access, Host, MemoryFault, Operation, QpEvent, Received, ReceivedKind, RecvWqe, SendWqe, Sge,
    Status,
};
use crate::wire::Network;

fn send_opcode(wqe: &SendWqe) -> SendOpcode {
    SendOpcode((wqe.tag >> TAG_OPCODE_SHIFT) as u8)
}

fn arrived(received: &Received, is_ethernet: bool) -> Cqe {
    let (opcode, word) = match received.kind {
        ReceivedKind::Send => (CqeOpcode::SEND, received.pkey.into()),
        ReceivedKind::SendWithImmediate(value) => (CqeOpcode::SEND_IMMEDIATE, value),
        ReceivedKind::SendWithInvalidate(key) => (CqeOpcode::SEND_INVALIDATE, key),
        ReceivedKind::WriteWithImmediate(value) => (CqeOpcode::WRITE_IMMEDIATE, value),
    };
    let level = match received.network {
        Network::Ipv6 => 1,
        Network::Ipv4 => 2,
        _ if is_ethernet => 0,
        _ => received.sl,
    };
    Cqe::ZERO
        .with(Cqe::OPCODE, opcode)
        .with(Cqe::SOLICITED, received.solicited)
        .with(Cqe::IMMEDIATE, word)
        .with(Cqe::BYTE_COUNT, received.length)
        .with(Cqe::GRH, received.grh.into())
        .with(Cqe::PATH_BITS, received.path_bits)
        .with(Cqe::SOURCE_QPN, received.source_qpn)
        .with(Cqe::SL, level)
        .with(Cqe::SLID, received.slid)
        .with(Cqe::HAS_VLAN, received.vlan.is_some())
        .with(Cqe::VLAN, received.vlan.unwrap_or(0))
}

impl Chip {
    /// What a CQE has in [`Cqe::SRQN`]: its queue's user index, if the card and the queue have those.
    pub(super) fn label(&self, user_index: u32, srqn: u32) -> u32 {
        if self.spec.early_firmware || user_index == NO_USER_INDEX { srqn } else { user_index }
    }
}

impl Host for Chip {
    type Qp = Qp;

    fn faults(&mut self) -> &mut Faults {
        &mut self.function.faults
    }

    fn next_send(&mut self, qp: &mut Qp, wqe: &mut SendWqe) -> bool {
        let (qpn, mut buffer) = (qp.asker.qpn, [0; MAX_SEND_WQE]);
        let Some(ring) = qp.send.as_mut().filter(|ring| !ring.is_empty()) else { return false };
        let Ok((index, bytes)) = ring.fetch(&mut self.function, &mut buffer) else {
            // The rest waits for the next doorbell.
            ring.posted = ring.fetched;
            self.objects.casualties.push(Casualty::Qp(qpn));
            return false;
        };
        wqe.tag = index.into();
        if let Err(why) = bytes.and_then(|bytes| {
            parse(bytes, qp.context.get(QpContext::SERVICE), self.is_ethernet, wqe)
        }) {
            violation!(self.function, MalformedWqe, "WQE {index} of QP {qpn}: {why}");
            wqe.fault = Some(Status::LocalOperation);
        }
        if matches!(wqe.operation, Operation::CompareSwap { .. } | Operation::FetchAdd { .. })
            && !self.choices.host_order
        {
            violation!(
                self.function,
                AtomicsOff,
                "QP {qpn} has an atomic, and no byte order has been chosen"
            );
        }
        let address = &mut wqe.datagram.address;
        address.vlan =
            address.global.and_then(|global| self.objects.ethernet.vlan(global.sgid_index));
        true
    }

    fn next_recv(&mut self, qp: &mut Qp, wqe: &mut RecvWqe) -> bool {
        let Some(ring) = &mut qp.receive else {
            return qp.srqn.is_some_and(|srqn| self.next_shared(srqn, wqe));
        };
        let taken = ring.next(&mut self.function, wqe);
        taken
            .inspect_err(|_| self.objects.casualties.push(Casualty::Qp(qp.asker.qpn)))
            .unwrap_or(false)
    }

    fn check(&mut self, qp: &mut Qp, range: Sge, access: Access) -> Result<(), MemoryFault> {
        self.objects.keys.reach(&mut self.function, qp.asker, range, access, None)
    }

    fn read(
        &mut self,
        qp: &mut Qp,
        key: u32,
        address: u64,
        access: Access,
        into: &mut [u8],
    ) -> Result<(), MemoryFault> {
        self.objects.keys.read(&mut self.function, qp.asker, (key, address), access, into)
    }

    fn write(
        &mut self,
        qp: &mut Qp,
        key: u32,
        address: u64,
        access: Access,
        from: &[u8],
    ) -> Result<(), MemoryFault> {
        self.objects.keys.write(&mut self.function, qp.asker, (key, address), access, from)
    }

    fn complete_send(&mut self, qp: &mut Qp, wqe: &SendWqe, status: Status) {
        if wqe.signaled || status != Status::Success {
            // Only what has come back is counted.
            let length = if wqe.operation.fetches() { wqe.length() as u32 } else { 0 };
            let entry = outcome(status, true, || Cqe::ZERO.with(Cqe::BYTE_COUNT, length))
                .with(Cqe::SRQN, self.label(qp.context.get(QpContext::USER_INDEX), 0))
                .with(Cqe::SEND_OPCODE, send_opcode(wqe))
                .with(Cqe::QPN, qp.asker.qpn)
                .with(Cqe::WQE_INDEX, wqe.tag as u16);
            self.complete(qp.context.get(QpContext::SEND_CQN), entry);
        }
    }

    fn complete_recv(&mut self, qp: &mut Qp, wqe: &RecvWqe, result: Result<&Received, Status>) {
        let srqn = (wqe.tag >> TAG_SRQ_SHIFT) as u32;
        let (cqn, user_index) = match self.objects.srqs.get(srqn).and_then(|srq| srq.xrc) {
            Some(xrc) => (xrc.get(XrcSrqContext::CQN), xrc.get(XrcSrqContext::USER_INDEX)),
            None if qp.is_xrc() => return,
            None => (qp.context.get(QpContext::RECEIVE_CQN), qp.context.get(QpContext::USER_INDEX)),
        };
        let entry = result.map_or_else(
            |status| outcome(status, false, Cqe::default),
            |it| arrived(it, self.is_ethernet),
        );
        let entry =
            entry.with(Cqe::SRQN, self.label(user_index, srqn)).with(Cqe::QPN, qp.asker.qpn);
        self.complete(cqn, entry.with(Cqe::WQE_INDEX, wqe.tag as u16));
    }

    fn qp_event(&mut self, qp: &mut Qp, event: QpEvent) {
        match event {
            QpEvent::PathMigrated => *qp.context = qp_context::migrated(*qp.context),
            QpEvent::LastWqe if qp.is_xrc() && qp.send.is_some() => return,
            _ => {}
        }
        self.raise(qp_event_type(event), qp.asker.qpn.0);
    }

    fn port_event(&mut self, port: u8, event: PortEvent) {
        let change = match event {
            PortEvent::Down => PortChange::DOWN,
            PortEvent::Active => PortChange::ACTIVE,
            PortEvent::LidChanged => PortChange::LID,
            PortEvent::PkeysChanged => PortChange::PKEYS,
            PortEvent::GuidsChanged => PortChange::GUIDS,
            PortEvent::Reregister => PortChange::REREGISTER,
        };
        self.post(
            Eqe::ZERO
                .with(Eqe::TYPE, EventType::PORT_CHANGE)
                .with(Eqe::PORT_CHANGE, change)
                .with(Eqe::PORT, port),
        );
    }

    fn invalidate(&mut self, qp: &mut Qp, key: u32, _by_peer: bool) -> Result<(), MemoryFault> {
        self.invalidate_for_peer(qp.asker, key).ok_or(MemoryFault)
    }

    fn execute_local(&mut self, qp: &mut Qp, wqe: &SendWqe) -> Result<(), Status> {
        match send_opcode(wqe) {
            SendOpcode::UMR => self.change_key(qp, &wqe.inline).ok_or(Status::WindowBind),
            _ => Ok(()),
        }
    }

    fn select_srq(&mut self, qp: &mut Qp, srqn: Srqn) -> bool {
        let domain = qp.context.get(QpContext::XRCD);
        let srq = self
            .objects
            .srqs
            .get(srqn.0)
            .filter(|srq| srq.xrc.is_some_and(|xrc| xrc.get(XrcSrqContext::XRCD) == domain));
        let srq = srq.filter(|_| qp.send.is_none());
        srq.map(|srq| {
            (qp.srqn, qp.asker.pd) = (Some(srqn.0), srq.context.get(WorkQueueContext::PD))
        })
        .is_some()
    }

    fn multicast_members(&mut self, _port: u8, group: Gid, members: &mut Vec<Qpn>) {
        members.extend(self.objects.groups.get(&group).into_iter().flatten());
    }

    fn admits(&mut self, _port: u8, _destination: [u8; 6]) -> bool {
        self.objects.ethernet.has_roce
    }

    fn ethernet(&mut self, _port: u8, frame: &[u8]) {
        self.receive_frame(frame);
    }
}
