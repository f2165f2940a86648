//! The card's side of the transport engine: queues, memory, completions and events.

use alloc::vec::Vec;

use bareverbs::layout::Layout;
use bareverbs::{Gid, Qpn, Srqn};

use super::qp_commands::members;
use super::send::{MAX_WQE, Sender, TAG_OPCODE_SHIFT, parse};
use super::{Hca, Qp};
use crate::families::hcr::card::Casualty;
use crate::families::hcr::events::port_event;
use crate::families::hcr::layout::{
    BindSegment, Cqe, CqeOpcode, FastRegisterSegment, MulticastMember, Path, QpContext, SendOpcode,
    SrqContext, Syndrome,
};
use crate::families::hcr::qp::{carries_frames, migrate};
use crate::families::mellanox::receive::TAG_SRQ_SHIFT;
use crate::families::mellanox::segments::syndrome;
use crate::families::mellanox::states::qp_event_type;
use crate::fault::Faults;
use crate::function::violation;
use crate::subnet::PortEvent;
use crate::transport::{
    Access, Host, MemoryFault, QpEvent, Received, ReceivedKind, RecvWqe, SendWqe, Sge, Status,
};

fn send_opcode(wqe: &SendWqe) -> SendOpcode {
    SendOpcode((wqe.tag >> TAG_OPCODE_SHIFT) as u8)
}

fn failed(entry: Cqe, syndrome: Syndrome) -> Cqe {
    entry.with(Cqe::OPCODE, CqeOpcode::ERROR).with(Cqe::SYNDROME, syndrome)
}

fn arrived(entry: Cqe, received: &Received) -> Cqe {
    let (opcode, immediate) = match received.kind {
        ReceivedKind::Send => (CqeOpcode::SEND, received.pkey_index.into()),
        ReceivedKind::SendWithImmediate(value) => (CqeOpcode::SEND_IMMEDIATE, value),
        ReceivedKind::SendWithInvalidate(key) => (CqeOpcode::SEND_INVALIDATE, key),
        ReceivedKind::WriteWithImmediate(value) => (CqeOpcode::WRITE_IMMEDIATE, value),
    };
    let mut entry = entry
        .with(Cqe::OPCODE, opcode)
        .with(Cqe::IMMEDIATE, immediate)
        .with(Cqe::BYTE_COUNT, received.length)
        .with(Cqe::HAS_GRH, received.grh)
        .with(Cqe::PATH_BITS, received.path_bits)
        .with(Cqe::SOURCE_QPN, received.source_qpn)
        .with(Cqe::SL, received.sl)
        .with(Cqe::SLID, received.slid);
    if received.source_mac != [0; _] {
        entry.set(Cqe::SOURCE_MAC, received.source_mac);
    }
    // The tag lies where the service level would.
    if let Some(tag) = received.vlan {
        entry =
            entry.with(Cqe::HAS_VLAN, true).with(Cqe::SL, (tag >> 12) as u8).with(Cqe::VLAN, tag);
    }
    entry
}

impl Host for Hca {
    type Qp = Qp;

    fn faults(&mut self) -> &mut Faults {
        &mut self.chip.function.faults
    }

    fn next_send(&mut self, qp: &mut Qp, wqe: &mut SendWqe) -> bool {
        let (chip, qpn, mut buffer) = (&mut self.chip, qp.asker.qpn, [0; MAX_WQE]);
        let Some(queue) = &mut qp.send else { return false };
        let (index, length) = match queue.fetch(chip, &mut buffer) {
            Ok(Some(fetched)) => fetched,
            Ok(None) => return false,
            Err(_) => {
                queue.stop();
                self.objects.casualties.push(Casualty::Qp(qpn));
                return false;
            }
        };
        let service = qp.context.get(QpContext::SERVICE);
        let port = qp.context.get(QpContext::PRIMARY_PATH).get(Path::PORT_INDEX) + 1;
        let sender = Sender {
            service,
            pd: qp.asker.pd,
            port: self.profile.check_av_port.then_some(port),
            is_ethernet: self.objects.own.ethernet.is_chosen(port),
            carries_frames: carries_frames(&qp.context),
        };
        wqe.tag = index.into();
        let bytes = queue.as_prefetched(chip, (qpn, service), (index, length), &mut buffer);
        if let Err(why) = bytes.and_then(|bytes| parse(bytes, &sender, wqe)) {
            violation!(chip, MalformedWqe, "WQE {index} of QP {qpn}: {why}");
            wqe.fault = Some(Status::LocalOperation);
        }
        true
    }

    fn next_recv(&mut self, qp: &mut Qp, wqe: &mut RecvWqe) -> bool {
        match (&mut qp.receive, qp.srqn) {
            (Some(ring), _) => ring.next(&mut self.chip, wqe).unwrap_or_else(|_| {
                qp.receive = None;
                self.objects.casualties.push(Casualty::Qp(qp.asker.qpn));
                false
            }),
            (None, Some(srqn)) => self.next_shared(srqn, wqe),
            (None, None) => false,
        }
    }

    fn check(&mut self, qp: &mut Qp, range: Sge, access: Access) -> Result<(), MemoryFault> {
        self.check_memory(qp.asker, range, access)
    }

    fn read(
        &mut self,
        qp: &mut Qp,
        key: u32,
        address: u64,
        access: Access,
        into: &mut [u8],
    ) -> Result<(), MemoryFault> {
        self.read_memory(qp.asker, key, address, access, into)
    }

    fn write(
        &mut self,
        qp: &mut Qp,
        key: u32,
        address: u64,
        access: Access,
        from: &[u8],
    ) -> Result<(), MemoryFault> {
        self.write_memory(qp.asker, key, address, access, from)
    }

    fn complete_send(&mut self, qp: &mut Qp, wqe: &SendWqe, status: Status) {
        if let Some(queue) = &mut qp.send {
            queue.completed = (wqe.tag as u16).wrapping_add(1);
        }
        if !wqe.signaled && status == Status::Success {
            return;
        }
        let entry = Cqe::ZERO
            .with(Cqe::QPN, qp.asker.qpn)
            .with(Cqe::WQE_INDEX, wqe.tag as u16)
            .with(Cqe::IS_SEND, true);
        let entry = match syndrome(status) {
            Some(syndrome) => failed(entry, syndrome),
            None => entry
                .with(Cqe::SEND_OPCODE, send_opcode(wqe))
                .with(Cqe::BYTE_COUNT, wqe.length() as u32),
        };
        self.complete(qp.context.get(QpContext::SEND_CQN), entry, false);
    }

    fn complete_recv(&mut self, qp: &mut Qp, wqe: &RecvWqe, result: Result<&Received, Status>) {
        let entry = Cqe::ZERO.with(Cqe::QPN, qp.asker.qpn).with(Cqe::WQE_INDEX, wqe.tag as u16);
        let mut entry = match result {
            Ok(received) => arrived(entry, received),
            Err(status) => failed(entry, syndrome(status).unwrap_or(Syndrome::FLUSHED)),
        };
        let mut cqn = qp.context.get(QpContext::RECEIVE_CQN);
        if qp.is_xrc_receiver() {
            let srqn = (wqe.tag >> TAG_SRQ_SHIFT) as u32;
            let Some(srq) = self.objects.srqs.get(&srqn) else { return };
            cqn = srq.context.get(SrqContext::CQN);
            entry.set(Cqe::XRC_SRQN, Srqn(srqn));
        }
        self.complete(cqn, entry, result.is_ok_and(|received| received.solicited));
    }

    fn qp_event(&mut self, qp: &mut Qp, event: QpEvent) {
        match event {
            QpEvent::PathMigrated => migrate(&mut qp.context),
            QpEvent::LastWqe if qp.fixed_srq().is_none() && !qp.is_xrc_receiver() => return,
            _ => {}
        }
        self.raise(qp_event_type(event), qp.asker.qpn.0);
    }

    fn steer(&mut self, port: u8, frame: &[u8]) -> Option<Qpn> {
        self.steer_frame(port, frame)
    }

    fn port_event(&mut self, port: u8, event: PortEvent) {
        if let Some(event) = port_event(port, event) {
            self.objects.events.post(&mut self.chip, event);
        }
    }

    fn invalidate(&mut self, qp: &mut Qp, key: u32, by_peer: bool) -> Result<(), MemoryFault> {
        self.invalidate_key(qp.asker, key, by_peer).ok_or(MemoryFault)
    }

    fn execute_local(&mut self, qp: &mut Qp, wqe: &SendWqe) -> Result<(), Status> {
        let done = match send_opcode(wqe) {
            SendOpcode::NOP => Some(()),
            SendOpcode::BIND => {
                BindSegment::read_from(&wqe.inline).and_then(|bind| self.bind(qp.asker, &bind))
            }
            _ if !qp.context.get(QpContext::FAST_REGISTER) => return Err(Status::LocalOperation),
            _ => FastRegisterSegment::read_from(&wqe.inline)
                .and_then(|request| self.fast_register(qp.asker, &request)),
        };
        done.ok_or(Status::WindowBind)
    }

    fn select_srq(&mut self, qp: &mut Qp, srqn: Srqn) -> bool {
        let Some(srq) = self.objects.srqs.get(&srqn.0) else { return false };
        let is_xrc = srq.context.get(SrqContext::CQN) != 0;
        let allowed = is_xrc
            && qp.is_xrc_receiver()
            && srq.context.get(SrqContext::XRCD) == qp.context.get(QpContext::XRCD);
        if allowed {
            (qp.srqn, qp.asker.pd) = (Some(srqn.0), srq.context.get(SrqContext::PD));
        }
        allowed
    }

    fn multicast_members(&mut self, _port: u8, group: Gid, found: &mut Vec<Qpn>) {
        if !self.objects.qps.is_empty()
            && let Some(entry) = self.profile.multicast.find(&mut self.chip, group)
        {
            found.extend(members(&entry).map(|member| member.get(MulticastMember::QPN)));
        }
    }
}
