//! Unreliable datagrams, and the packets that software builds for the management queue pairs.

use bareverbs::layout::Layout;
use bareverbs::{Mtu, Psn, Qpn};

use super::memory::gather;
use super::output::{envelope, transmit};
use super::qp::{Context, Qp};
use super::{Host, Operation, ReceivedKind, SendWqe, Service, Status};
use crate::switch::Fare;
use crate::wire::{
    Bth, Deth, Envelope, Frame, GSI_QKEY, GSI_QPN, Grh, Link, LinkLayer, Lrh, MANAGEMENT_LANE,
    MULTICAST_QPN, Opcode, PERMISSIVE_LID, Packet, SMI_QPN,
};

/// A Q_Key with this bit is privileged: a request that names one sends its queue pair's instead.
const CONTROLLED_QKEY: u32 = 1 << 31;
/// The longest packet that software may build: the largest payload, and room for any headers.
const MAX_RAW_PACKET: u32 = Mtu::B4096.bytes() + 128;

impl<Q> Qp<Q> {
    fn wire_qpn(&self) -> Qpn {
        match self.service {
            Service::Smi { .. } => SMI_QPN,
            Service::Gsi { .. } => GSI_QPN,
            _ => self.qpn,
        }
    }

    fn qkey(&self) -> u32 {
        if matches!(self.service, Service::Gsi { .. }) { GSI_QKEY } else { self.attributes.qkey }
    }

    pub(super) fn send_datagram<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        wqe: &SendWqe,
        length: u32,
    ) -> Result<(), Status> {
        if self.service == Service::Frames {
            return self.send_frame(cx, wqe, length);
        }
        let mut frame = cx.switch.frame();
        let (envelope, loopback) = match wqe.operation {
            Operation::Raw { loopback } => (self.build_raw(cx, wqe, length, &mut frame)?, loopback),
            _ => (self.build_datagram(cx, wqe, length, &mut frame)?, false),
        };
        transmit(
            cx.switch,
            &mut cx.ports[self.port_index()],
            &envelope,
            frame,
            loopback,
            Fare::Credit,
        );
        self.requester.start_at(Psn(self.requester.psn().0 + 1));
        Ok(())
    }

    fn build_datagram<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        wqe: &SendWqe,
        length: u32,
        frame: &mut Frame,
    ) -> Result<Envelope, Status> {
        if length > self.attributes.mtu.bytes() {
            return Err(Status::LocalLength);
        }
        let (to, port) = (&wqe.datagram, &cx.ports[self.port_index()]);
        let mut envelope = envelope(port, &to.address, self.qpn).ok_or(Status::LocalOperation)?;
        if let (Service::Smi { .. }, Link::InfiniBand(lrh)) = (self.service, &mut envelope.link) {
            lrh.set(Lrh::LANE, MANAGEMENT_LANE);
            // A directed route starts and ends at the permissive LID (InfiniBand, 14.2.2).
            if to.address.dlid == PERMISSIVE_LID {
                lrh.set(Lrh::SOURCE, PERMISSIVE_LID);
            }
        }
        let mut headers = self.headers(cx, Opcode::SEND_ONLY, self.requester.psn().0);
        if let Operation::SendWithImmediate(value) = wqe.operation {
            headers.bth.set(Bth::OPCODE, Opcode::SEND_ONLY_IMMEDIATE);
            headers.immediate = value.to_be_bytes();
        }
        headers.bth =
            headers.bth.with(Bth::DESTINATION, to.qpn).with(Bth::SOLICITED, wqe.solicited);
        let qkey = if to.qkey & CONTROLLED_QKEY == 0 { to.qkey } else { self.qkey() };
        headers.deth = Deth::ZERO.with(Deth::QKEY, qkey).with(Deth::SOURCE, self.wire_qpn());
        let payload = frame.build(&envelope, headers, length as usize);
        gather(cx.host, &mut self.front, wqe, 0, payload).or(Err(Status::LocalProtection))?;
        Ok(envelope)
    }

    fn build_raw<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        wqe: &SendWqe,
        length: u32,
        frame: &mut Frame,
    ) -> Result<Envelope, Status> {
        if length > MAX_RAW_PACKET {
            return Err(Status::LocalLength);
        }
        gather(cx.host, &mut self.front, wqe, 0, frame.resize(length as usize))
            .or(Err(Status::LocalProtection))?;
        let port = &cx.ports[self.port_index()];
        if port.jack().layer() == LinkLayer::InfiniBand {
            let mut lrh = Lrh::read_from(frame.bytes()).ok_or(Status::LocalOperation)?;
            // Software writes only the path bits of the source.
            if lrh.get(Lrh::SOURCE) != PERMISSIVE_LID {
                lrh.set(Lrh::SOURCE, port.lid_with(lrh.get(Lrh::SOURCE).0 as u8));
            }
            if matches!(self.service, Service::Smi { .. }) {
                lrh.set(Lrh::LANE, MANAGEMENT_LANE);
            }
            frame.complete_raw(lrh);
        } else {
            frame.resize(length as usize + size_of::<u32>());
        }
        frame
            .parse(port.jack().layer())
            .map(|packet| packet.envelope)
            .or(Err(Status::LocalOperation))
    }

    pub(super) fn receive_datagram<H: Host<Qp = Q>>(
        &mut self,
        cx: &mut Context<'_, H>,
        packet: &Packet<'_>,
    ) {
        let (bth, deth) = (packet.headers.bth, packet.headers.deth);
        let kind = match bth.get(Bth::OPCODE) {
            Opcode::SEND_ONLY => ReceivedKind::Send,
            Opcode::SEND_ONLY_IMMEDIATE => {
                ReceivedKind::SendWithImmediate(u32::from_be_bytes(packet.headers.immediate))
            }
            _ => return,
        };
        let (port, own_index) = (&mut cx.ports[self.port_index()], self.attributes.path.pkey_index);
        let management = matches!(self.service, Service::Smi { .. });
        let pkey_index = match self.service {
            Service::Smi { .. } => Some(0),
            Service::Gsi { .. } => port.find_pkey(bth.get(Bth::PKEY)),
            _ => port.pkey_admits(own_index, bth.get(Bth::PKEY)).then_some(own_index),
        };
        let Some(pkey_index) = pkey_index else { return port.count_pkey_violation() };
        if !management && deth.get(Deth::QKEY) != self.qkey() {
            return port.count_qkey_violation();
        }
        if self.attributes.block_multicast_loopback
            && (bth.get(Bth::DESTINATION), deth.get(Deth::SOURCE)) == (MULTICAST_QPN, self.qpn)
            && port.has_gid(packet.envelope.global.get(Grh::SOURCE))
        {
            return;
        }
        if !self.take_receive(cx) {
            cx.ports[self.port_index()].counters().management_dropped += u64::from(management);
            return;
        }
        // The payload starts after the room for a GRH, whether there is one or not.
        let (offset, header) = packet.routing_header();
        let stored = self.store(cx, Grh::SIZE as u32, packet.payload);
        match stored.and_then(|end| self.store(cx, offset as u32, header).map(|_| end)) {
            Ok(end) => {
                self.complete_receive(cx, packet, kind, end, deth.get(Deth::SOURCE), pkey_index)
            }
            Err(status) => self.fail_receive(cx, status),
        }
    }
}
