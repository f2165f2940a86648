//! The receiving half of a connected queue pair: checks requests and carries them out.

use bareverbs::{Qpn, Srqn};

use super::memory::scatter;
use super::qp::{Context, Qp};
use super::replies::Replies;
use super::work::capacity;
use super::{
    ATOMIC_SIZE, Access, HALF_PSN_SPACE, Host, PSN_MASK, QpEvent, Received, ReceivedKind, RecvWqe,
    Service, Sge, State, Status, packet_count, psn_distance,
};
use crate::wire::{AtomicEth, Bth, Family, Link, Lrh, Nak, Network, Opcode, Packet, Reth, VlanTag};

/// An error that ends a reliable connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Fault {
    /// What the requester is told.
    pub nak: Nak,
    /// How the receive that is in use completes.
    pub status: Status,
    /// What is raised if none is.
    pub event: QpEvent,
}

impl Fault {
    const INVALID: Self = Self {
        nak: Nak::INVALID_REQUEST,
        status: Status::RemoteInvalidRequest,
        event: QpEvent::InvalidRequest,
    };
    pub(super) const ACCESS: Self =
        Self { nak: Nak::ACCESS, status: Status::LocalAccess, event: QpEvent::AccessViolation };

    /// The receive itself is at fault.
    fn of_receive(status: Status) -> Self {
        let nak = if status == Status::LocalLength { Nak::INVALID_REQUEST } else { Nak::OPERATION };
        Self { nak, status, event: QpEvent::Fatal }
    }
}

/// Why a packet that came in its turn was not carried out.
enum Refusal {
    NoReceive,
    Request(Fault),
    Receive(Status),
}

const INVALID: Refusal = Refusal::Request(Fault::INVALID);
const ACCESS: Refusal = Refusal::Request(Fault::ACCESS);

/// A message whose last packet has yet to come.
#[derive(Clone, Copy, Debug)]
struct Message {
    /// Where a write goes. A send has none.
    target: Option<Sge>,
    received: u32,
}

#[derive(Debug, Default)]
pub(super) struct Responder {
    pub expected: u32,
    /// How many messages have been finished.
    pub msn: u32,
    message: Option<Message>,
    wqe: RecvWqe,
    /// `wqe` has been taken from the front end and not completed.
    holds_wqe: bool,
    /// The shared queue that the current XRC message names.
    srqn: Srqn,
    pub replies: Replies,
}

impl Responder {
    pub(super) fn stop(&mut self) {
        (self.message, self.replies) = (None, Replies::default());
    }
}

impl<Q> Qp<Q> {
    pub(super) fn receive_request<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) {
        if !self.service.is_reliable() {
            return self.receive_unreliable(cx, packet);
        }
        if self.responder.replies.is_closing() {
            return;
        }
        let psn = packet.headers.bth.get(Bth::PSN).0;
        let distance = psn_distance(self.responder.expected, psn);
        if distance != 0 && packet.packets > 1 {
            return packet.uncouple().for_each(|packet| self.receive_request(cx, &packet));
        }
        match distance {
            0 => match self.execute(cx, packet) {
                Ok(()) => {
                    let last = (psn + packet.packets - 1) & PSN_MASK;
                    self.responder.replies.accept(last, packet.headers.bth)
                }
                Err(Refusal::NoReceive) => {
                    self.responder.replies.not_ready(psn, self.attributes.min_rnr_timer)
                }
                Err(Refusal::Request(fault)) => self.responder.replies.close(psn, fault),
                Err(Refusal::Receive(status)) => {
                    self.responder.replies.close(psn, Fault::of_receive(status))
                }
            },
            1..HALF_PSN_SPACE => self.responder.replies.report_gap(self.responder.expected),
            _ => {
                self.responder.replies.repeat(packet, self.responder.expected, self.attributes.mtu)
            }
        }
    }

    /// An unreliable connection drops a damaged message, and keeps its receive for the next.
    fn receive_unreliable<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) {
        let (psn, opcode) =
            (packet.headers.bth.get(Bth::PSN).0, packet.headers.bth.get(Bth::OPCODE));
        if opcode.position().starts() || psn != self.responder.expected {
            (self.responder.message, self.responder.expected) = (None, psn);
        }
        let possible =
            matches!(opcode.family(), Family::Send | Family::Write) && !opcode.invalidates();
        match if possible { self.execute(cx, packet) } else { Err(INVALID) } {
            Ok(()) => {}
            Err(Refusal::Receive(status)) => self.fail_receive(cx, status),
            Err(_) => self.responder.message = None,
        }
    }

    fn execute<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) -> Result<(), Refusal> {
        let opcode = packet.headers.bth.get(Bth::OPCODE);
        let (family, position) = (opcode.family(), opcode.position());
        let in_sequence = match self.responder.message {
            None => position.starts(),
            Some(message) => {
                !position.starts() && message.target.is_some() == (family == Family::Write)
            }
        };
        let mtu = (self.attributes.mtu.bytes() * packet.packets) as usize;
        let lengths = match family {
            Family::Send | Family::Write if position.ends() => {
                usize::from(!position.starts())..=mtu
            }
            Family::Send | Family::Write => mtu..=mtu,
            _ => 0..=0,
        };
        if !in_sequence || !lengths.contains(&packet.payload.len()) {
            return Err(INVALID);
        }
        if self.service == Service::Xrc {
            let srqn = packet.headers.srqn();
            if (!position.starts() && srqn != self.responder.srqn)
                || !cx.host.select_srq(&mut self.front, srqn)
            {
                return Err(INVALID);
            }
            self.responder.srqn = srqn;
        }
        let packets = match family {
            Family::Send => self.take_send(cx, packet).map(|()| packet.packets),
            Family::Write => self.take_write(cx, packet).map(|()| packet.packets),
            Family::Read => self.take_read(cx, packet),
            Family::Atomic => self.take_atomic(cx, packet).map(|()| 1),
            _ => Err(INVALID),
        }?;
        let responder = &mut self.responder;
        responder.expected = (responder.expected + packets) & PSN_MASK;
        if position.ends() {
            (responder.message, responder.msn) = (None, responder.msn.wrapping_add(1));
        }
        Ok(())
    }

    fn take_send<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) -> Result<(), Refusal> {
        if !self.take_receive(cx) {
            return Err(Refusal::NoReceive);
        }
        let offset = self.responder.message.map_or(0, |message| message.received);
        let received = self.store(cx, offset, packet.payload).map_err(Refusal::Receive)?;
        self.responder.message = Some(Message { target: None, received });
        let (opcode, word) =
            (packet.headers.bth.get(Bth::OPCODE), u32::from_be_bytes(packet.headers.immediate));
        let kind = if !opcode.position().ends() {
            return Ok(());
        } else if opcode.invalidates() {
            cx.host.invalidate(&mut self.front, word, true).or(Err(INVALID))?;
            ReceivedKind::SendWithInvalidate(word)
        } else if opcode.has_immediate() {
            ReceivedKind::SendWithImmediate(word)
        } else {
            ReceivedKind::Send
        };
        self.complete_from_peer(cx, packet, kind, received);
        Ok(())
    }

    fn complete_from_peer<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
        kind: ReceivedKind,
        len: u32,
    ) {
        let (peer, pkey_index) = (self.attributes.remote_qpn, self.attributes.path.pkey_index);
        self.complete_receive(cx, packet, kind, len, peer, pkey_index);
    }

    fn take_write<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) -> Result<(), Refusal> {
        let opcode = packet.headers.bth.get(Bth::OPCODE);
        let (target, offset) = match self.responder.message {
            Some(Message { target: Some(target), received }) => (target, received),
            _ => (range_of(packet.headers.reth), 0),
        };
        let (received, ends) = (offset + packet.payload.len() as u32, opcode.position().ends());
        let fits = if ends { received == target.length } else { received < target.length };
        if !self.attributes.remote_write || !fits || target.length > self.attributes.max_message {
            return Err(INVALID);
        }
        if opcode.has_immediate() {
            self.take_receive(cx).then_some(()).ok_or(Refusal::NoReceive)?;
            self.responder.wqe.fault.map_or(Ok(()), |status| Err(Refusal::Receive(status)))?;
        }
        // A write that would run out of bounds changes nothing. An empty one needs no key.
        if offset == 0 && !ends {
            cx.host.check(&mut self.front, target, Access::RemoteWrite).or(Err(ACCESS))?;
        }
        if !packet.payload.is_empty() {
            let address = target.address.wrapping_add(offset.into());
            cx.host
                .write(&mut self.front, target.key, address, Access::RemoteWrite, packet.payload)
                .or(Err(ACCESS))?;
        }
        self.responder.message = Some(Message { target: Some(target), received });
        if opcode.has_immediate() {
            let kind =
                ReceivedKind::WriteWithImmediate(u32::from_be_bytes(packet.headers.immediate));
            self.complete_from_peer(cx, packet, kind, received);
        }
        Ok(())
    }

    /// Queues the response, and returns how many packets it has.
    fn take_read<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) -> Result<u32, Refusal> {
        let range = range_of(packet.headers.reth);
        let room = self.responder.replies.make_room(self.attributes.max_reads_in);
        if !self.attributes.remote_read || !room || range.length > self.attributes.max_message {
            return Err(INVALID);
        }
        if range.length != 0 {
            cx.host.check(&mut self.front, range, Access::RemoteRead).or(Err(ACCESS))?;
        }
        let packets = packet_count(range.length, self.attributes.mtu);
        self.responder.replies.add_read(
            &packet.headers,
            self.responder.msn.wrapping_add(1),
            range,
            packets,
        );
        Ok(packets)
    }

    fn take_atomic<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) -> Result<(), Refusal> {
        let request = packet.headers.atomic;
        let (key, address) = (request.get(AtomicEth::KEY), request.get(AtomicEth::ADDRESS));
        let room = self.responder.replies.make_room(self.attributes.max_reads_in);
        if !self.attributes.remote_atomic || !room || !address.is_multiple_of(ATOMIC_SIZE.into()) {
            return Err(INVALID);
        }
        let mut bytes = [0; ATOMIC_SIZE as usize];
        cx.host
            .read(&mut self.front, key, address, Access::RemoteAtomic, &mut bytes)
            .or(Err(ACCESS))?;
        let (original, operand) = (u64::from_ne_bytes(bytes), request.get(AtomicEth::OPERAND));
        let new = match packet.headers.bth.get(Bth::OPCODE) {
            Opcode::FETCH_ADD => Some(original.wrapping_add(operand)),
            _ => (original == request.get(AtomicEth::COMPARE)).then_some(operand),
        };
        if let Some(new) = new {
            cx.host
                .write(&mut self.front, key, address, Access::RemoteAtomic, &new.to_ne_bytes())
                .or(Err(ACCESS))?;
        }
        self.responder.replies.add_atomic(
            &packet.headers,
            self.responder.msn.wrapping_add(1),
            original,
        );
        Ok(())
    }

    /// Makes sure that a receive is in hand. Returns false if there is none.
    pub(super) fn take_receive<H: Host<Qp = Q>>(&mut self, cx: &mut Context<'_, H>) -> bool {
        let responder = &mut self.responder;
        if !responder.holds_wqe {
            responder.wqe.clear();
            responder.holds_wqe = cx.host.next_recv(&mut self.front, &mut responder.wqe);
            if responder.holds_wqe && self.state != State::Error {
                responder.wqe.fault = cx.host.faults().receive().or(responder.wqe.fault);
            }
        }
        responder.holds_wqe
    }

    /// Puts bytes into the receive that is in hand, and returns the offset of their end.
    pub(super) fn store<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        offset: u32,
        bytes: &[u8],
    ) -> Result<u32, Status> {
        let (wqe, end) = (&self.responder.wqe, offset + bytes.len() as u32);
        wqe.fault.map_or(Ok(()), Err)?;
        if u64::from(end) > capacity(&wqe.sges).min(self.attributes.max_message.into()) {
            return Err(Status::LocalLength);
        }
        scatter(cx.host, &mut self.front, &wqe.sges, offset, bytes)
            .or(Err(Status::LocalProtection))?;
        Ok(end)
    }

    pub(super) fn complete_receive<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
        kind: ReceivedKind,
        length: u32,
        source_qpn: Qpn,
        pkey_index: u16,
    ) {
        let (lrh, source_mac, vlan) = match packet.envelope.link {
            Link::InfiniBand(lrh) => (lrh, [0; 6], None),
            Link::Ethernet { source, vlan, .. } => (Lrh::ZERO, source, vlan),
        };
        let priority =
            |control| VlanTag::ZERO.with(VlanTag::CONTROL, control).get(VlanTag::PRIORITY);
        let received = Received {
            kind,
            length,
            solicited: packet.headers.bth.get(Bth::SOLICITED),
            source_qpn,
            slid: lrh.get(Lrh::SOURCE),
            sl: vlan.map_or(lrh.get(Lrh::SERVICE_LEVEL), priority),
            path_bits: cx.ports[self.port_index()]
                .path_bits(lrh.get(Lrh::DESTINATION))
                .unwrap_or(0),
            pkey: packet.headers.bth.get(Bth::PKEY),
            pkey_index,
            grh: packet.envelope.network != Network::Local,
            network: packet.envelope.network,
            source_mac,
            vlan,
        };
        self.finish_receive(cx, &received);
    }

    #[inline]
    pub(super) fn finish_receive<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        received: &Received,
    ) {
        self.responder.holds_wqe = false;
        cx.host.complete_recv(&mut self.front, &self.responder.wqe, Ok(received));
    }

    /// Completes the receive that is in hand with an error. Returns false if there is none.
    pub(super) fn abandon_receive<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        status: Status,
    ) -> bool {
        let held = core::mem::take(&mut self.responder.holds_wqe)
            && (self.service != Service::Xrc
                || cx.host.select_srq(&mut self.front, self.responder.srqn));
        if held {
            cx.host.complete_recv(&mut self.front, &self.responder.wqe, Err(status));
        }
        held
    }

    pub(super) fn fail_receive<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        status: Status,
    ) {
        self.abandon_receive(cx, status);
        self.fail();
    }
}

pub(super) fn range_of(reth: Reth) -> Sge {
    Sge {
        address: reth.get(Reth::ADDRESS),
        length: reth.get(Reth::LENGTH),
        key: reth.get(Reth::KEY),
    }
}
