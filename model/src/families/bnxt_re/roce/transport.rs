//! The card's side of the transport engine: queues, memory, completions and events.

use bareverbs::layout::Layout;

use bareverbs::layout::Field;

use super::Cause;
use super::qp::{Health, Qp};
use super::receive::Receives;
use super::send::parse;
use crate::families::bnxt_re::Chip;
use crate::families::bnxt_re::layout::{
    Cqe, CqeKind, CqeTrailer, CreateQp, DatagramCqe, Network, ReceiveCqe, ReceiveStatus,
    RequesterFailure, ResponderFailure, RoceErrorCounters, SendCqe, SendStatus, WqeControl,
    WqeOpcode,
};
use crate::families::bnxt_re::pages::Pages;
use crate::fault::Faults;
use crate::function::{Function, violation};
use crate::subnet::PortEvent;
use crate::transport::{
    Access, Host, MemoryFault, Operation, QpEvent, Received, ReceivedKind, RecvWqe, SendWqe, Sge,
    Status, packet_count,
};
use crate::wire;

type Counter = Field<RoceErrorCounters, u64>;

/// A status that has no meaning, which drivers report as a general error.
const UNKNOWN_STATUS: u8 = 0xff;

/// How a failed send is reported: in its completion, in its queue pair's event, and in a counter.
fn send_failure(status: Status) -> (SendStatus, RequesterFailure, Option<Counter>) {
    use {RequesterFailure as F, RoceErrorCounters as C, SendStatus as S};
    match status {
        Status::LocalLength => (S::LOCAL_LENGTH, F::WQE_FORMAT, None),
        Status::LocalProtection | Status::LocalAccess => {
            (S::LOCAL_PROTECTION, F::SEND_MEMORY, Some(C::LOCAL_PROTECTION_ERRORS))
        }
        Status::WindowBind => (S::MEMORY_MANAGEMENT, F::BIND, None),
        Status::BadResponse => (S::BAD_RESPONSE, F::READ_RESPONSE, None),
        Status::RemoteInvalidRequest => {
            (S::REMOTE_INVALID_REQUEST, F::NAK_INVALID_REQUEST, Some(C::REMOTE_INVALID_REQUESTS))
        }
        Status::RemoteAccess => (S::REMOTE_ACCESS, F::NAK_ACCESS, Some(C::REMOTE_ACCESS_ERRORS)),
        Status::RemoteOperation => {
            (S::REMOTE_OPERATION, F::NAK_OPERATION, Some(C::REMOTE_OPERATION_ERRORS))
        }
        Status::RetryExceeded => (S::RETRIES, F::RETRIES, Some(C::RETRIES_EXCEEDED)),
        Status::RnrRetryExceeded => (S::RNR_RETRIES, F::RNR_RETRIES, Some(C::RETRIES_EXCEEDED)),
        Status::Flushed => (S::FLUSHED, F::WQE_FORMAT, None),
        Status::LocalOperation => {
            (S::LOCAL_OPERATION, F::WQE_FORMAT, Some(C::LOCAL_OPERATION_ERRORS))
        }
        Status::RemoteAborted => send_failure(Status::RemoteOperation),
        _ => (SendStatus(UNKNOWN_STATUS), F::WQE_FORMAT, None),
    }
}

fn receive_failure(status: Status) -> (ReceiveStatus, ResponderFailure) {
    use {ReceiveStatus as S, ResponderFailure as F};
    match status {
        Status::LocalLength => (S::LOCAL_LENGTH, F::EXCEEDS_WQE),
        Status::LocalProtection => (S::LOCAL_PROTECTION, F::MEMORY),
        Status::LocalAccess => (S::LOCAL_ACCESS, F::INVALID_KEY),
        Status::RemoteInvalidRequest => (S::REMOTE_INVALID_REQUEST, F::OPCODE),
        Status::WindowBind => (S::MEMORY_MANAGEMENT, F::MEMORY),
        Status::Flushed => (S::FLUSHED, F::WQE_FORMAT),
        Status::General | Status::Malformed => (ReceiveStatus(UNKNOWN_STATUS), F::WQE_FORMAT),
        _ => (S::LOCAL_OPERATION, F::WQE_FORMAT),
    }
}

fn datagram(handle: u64, trailer: CqeTrailer, received: &Received, immediate: u32) -> Cqe {
    use DatagramCqe as D;
    let network = match received.network {
        wire::Network::Ipv4 => Network::V2_IPV4,
        wire::Network::Ipv6 => Network::V2_IPV6,
        wire::Network::Grh | wire::Network::Local => Network::V1,
    };
    let trailer = trailer
        .with(CqeTrailer::NETWORK, network)
        .with(CqeTrailer::HAS_VLAN, received.vlan.is_some())
        .with(CqeTrailer::SOURCE_QPN_HIGH, (received.source_qpn.0 >> 16) as u8);
    let entry = D::ZERO
        .with(D::LENGTH, received.length as u16)
        .with(D::VLAN_TAG, received.vlan.unwrap_or(0))
        .with(D::IMMEDIATE, immediate)
        .with(D::QP_HANDLE, handle)
        .with(D::SOURCE_MAC, received.source_mac)
        .with(D::SOURCE_QPN_LOW, received.source_qpn.0 as u16);
    Cqe(entry.with(D::TRAILER, trailer).0)
}

impl Chip {
    pub(super) fn report_receive(
        &mut self,
        qp: &mut Qp,
        tag: u32,
        result: Result<&Received, ReceiveStatus>,
    ) {
        use {CqeTrailer as T, ReceiveCqe as R, ReceivedKind as K};
        qp.held = None;
        if let Receives::Own { completed, .. } = &mut qp.receives {
            *completed += 1;
        }
        let kind = result.map_or(K::Send, |received| received.kind);
        let (word, key_handle) = match kind {
            K::Send => (0, 0),
            K::SendWithImmediate(word) | K::WriteWithImmediate(word) => (word, 0),
            K::SendWithInvalidate(key) => (key, self.state.roce.keys.handle(key)),
        };
        let trailer = T::ZERO
            .with(T::KIND, if qp.is_reliable() { CqeKind::RECEIVE } else { CqeKind::DATAGRAM })
            .with(T::RECEIVE_STATUS, result.err().unwrap_or(ReceiveStatus::OK))
            .with(T::FROM_SRQ, qp.srq().is_some())
            .with(
                T::HAS_IMMEDIATE,
                matches!(kind, K::SendWithImmediate(_) | K::WriteWithImmediate(_)),
            )
            .with(T::INVALIDATED, matches!(kind, K::SendWithInvalidate(_)))
            .with(T::IS_WRITE, matches!(kind, K::WriteWithImmediate(_)))
            .with(T::TAG, tag);
        let handle = qp.creation.get(CreateQp::HANDLE);
        let entry = match result {
            Ok(received) if !qp.is_reliable() => datagram(handle, trailer, received, word),
            _ => Cqe(R::ZERO
                .with(R::LENGTH, result.map_or(0, |received| received.length))
                .with(R::IMMEDIATE, word)
                .with(R::QP_HANDLE, handle)
                .with(R::KEY_HANDLE, key_handle)
                .with(R::TRAILER, trailer)
                .0),
        };
        self.complete(qp.cqs()[1], entry, result.map_or(true, |received| received.solicited));
    }

    /// The pages behind an access that is allowed, where it starts in them, and the way to them.
    #[inline]
    fn reach(
        &mut self,
        qp: &Qp,
        key: u32,
        (address, length): (u64, usize),
        access: Access,
    ) -> Result<(&mut Pages, u64, &mut Function), MemoryFault> {
        let found = self.state.roce.keys.resolve(qp, key, (address, length as u64), access);
        let (pages, offset) = found.ok_or(MemoryFault)?;
        // The card carries out an atomic as a PCI Express one.
        if access == Access::RemoteAtomic && !self.function.config.may_request_atomics() {
            violation!(self.function, AtomicsOff, "QP {} serves an atomic", qp.qpn);
            return Err(MemoryFault);
        }
        Ok((pages, offset, &mut self.function))
    }
}

impl Host for Chip {
    type Qp = Qp;

    fn faults(&mut self) -> &mut Faults {
        &mut self.function.faults
    }

    fn next_send(&mut self, qp: &mut Qp, wqe: &mut SendWqe) -> bool {
        if qp.health != Health::Sound || qp.send.ring.waiting() == 0 {
            return false;
        }
        let (function, index) = (&mut self.function, qp.send.ring.index(qp.send.ring.consumed));
        let Ok(raw) = qp.send.take(function) else {
            self.doom(qp, Cause::requester(RequesterFailure::SEND_MEMORY));
            return false;
        };
        wqe.fault = if let Err(why) = parse(&raw, wqe) {
            violation!(function, MalformedWqe, "WQE {index} of QP {}: {why}", qp.qpn);
            Some(Status::LocalOperation)
        } else if qp.is_reliable() {
            let packets = match wqe.operation {
                Operation::Local | Operation::LocalInvalidate(_) => 0,
                _ => packet_count(wqe.length() as u32, qp.settings.mtu()),
            };
            qp.send.check_psns(function, qp.qpn, packets).err().map(|_| Status::LocalOperation)
        } else if matches!(wqe.operation, Operation::Local | Operation::LocalInvalidate(_)) {
            None
        } else {
            self.state.roce.datagram(qp, &raw).map(|datagram| wqe.datagram = datagram).err()
        };
        wqe.fault = wqe.fault.or(self.state.roce.keys.check_domain(qp, qp.pd(), &wqe.sges));
        wqe.signaled |= qp.creation.get(CreateQp::SIGNAL_ALL);
        true
    }

    fn next_recv(&mut self, qp: &mut Qp, wqe: &mut RecvWqe) -> bool {
        qp.health == Health::Sound
            && self.take_receive(qp, wqe).unwrap_or_else(|_| {
                let failure = qp.srq().map_or(ResponderFailure::MEMORY, |_| ResponderFailure::SRQ);
                self.doom(qp, Cause::responder(failure));
                false
            })
    }

    fn check(&mut self, qp: &mut Qp, range: Sge, access: Access) -> Result<(), MemoryFault> {
        self.reach(qp, range.key, (range.address, range.length as usize), access).map(drop)
    }

    fn read(
        &mut self,
        qp: &mut Qp,
        key: u32,
        address: u64,
        access: Access,
        into: &mut [u8],
    ) -> Result<(), MemoryFault> {
        let (pages, offset, function) = self.reach(qp, key, (address, into.len()), access)?;
        pages
            .walk(function, offset, into.len(), |function, bus, part| {
                function.read(bus, &mut into[part])
            })
            .or(Err(MemoryFault))
    }

    fn write(
        &mut self,
        qp: &mut Qp,
        key: u32,
        address: u64,
        access: Access,
        from: &[u8],
    ) -> Result<(), MemoryFault> {
        let (pages, offset, function) = self.reach(qp, key, (address, from.len()), access)?;
        pages
            .walk(function, offset, from.len(), |function, bus, part| {
                function.write(bus, &from[part])
            })
            .or(Err(MemoryFault))
    }

    fn complete_send(&mut self, qp: &mut Qp, wqe: &SendWqe, status: Status) {
        // The driver flushes what follows a failure.
        if qp.health != Health::Sound {
            return;
        }
        let consumer = qp.send.complete(status != Status::Success);
        let entry = |status| {
            let trailer = CqeTrailer::ZERO
                .with(CqeTrailer::KIND, CqeKind::SEND)
                .with(CqeTrailer::SEND_STATUS, status);
            SendCqe::ZERO
                .with(SendCqe::QP_HANDLE, qp.creation.get(CreateQp::HANDLE))
                .with(SendCqe::CONSUMER, consumer)
                .with(SendCqe::TRAILER, trailer)
        };
        if status != Status::Success {
            let (status, failure, counter) = send_failure(status);
            let errors = &mut self.state.roce.errors;
            counter.into_iter().for_each(|field| errors.set(field, errors.get(field) + 1));
            self.complete(qp.cqs()[0], Cqe(entry(status).0), true);
            self.doom(qp, Cause::requester(failure));
        } else if wqe.signaled {
            self.complete_sends(qp.qpn, qp.cqs()[0], entry(SendStatus::OK));
        }
    }

    fn complete_recv(&mut self, qp: &mut Qp, wqe: &RecvWqe, result: Result<&Received, Status>) {
        match result {
            _ if qp.health != Health::Sound => {}
            Ok(received) => self.report_receive(qp, wqe.tag as u32, Ok(received)),
            Err(status) => {
                let (status, failure) = receive_failure(status);
                self.report_receive(qp, wqe.tag as u32, Err(status));
                self.doom(qp, Cause::responder(failure));
            }
        }
    }

    fn qp_event(&mut self, qp: &mut Qp, event: QpEvent) {
        let failure = match event {
            QpEvent::Fatal => ResponderFailure::MEMORY,
            QpEvent::InvalidRequest => ResponderFailure::OPCODE,
            QpEvent::AccessViolation => ResponderFailure::INVALID_KEY,
            // The card has no event for the first three, and reports the last with its terminal
            // entry.
            QpEvent::Established
            | QpEvent::Drained
            | QpEvent::PathMigrated
            | QpEvent::MigrationFailed
            | QpEvent::LastWqe => {
                return;
            }
        };
        self.doom(qp, Cause::responder(failure));
    }

    fn port_event(&mut self, _port: u8, event: PortEvent) {
        if matches!(event, PortEvent::Active | PortEvent::Down) {
            self.report_link(event == PortEvent::Active);
        }
    }

    fn invalidate(&mut self, qp: &mut Qp, key: u32, _by_peer: bool) -> Result<(), MemoryFault> {
        self.state.roce.keys.invalidate(qp, key).ok_or(MemoryFault)
    }

    fn execute_local(&mut self, qp: &mut Qp, wqe: &SendWqe) -> Result<(), Status> {
        let (keys, header) = (&mut self.state.roce.keys, &wqe.inline);
        let done = match WqeControl::read_padded(header).get(WqeControl::OPCODE) {
            WqeOpcode::BIND => keys.bind(qp, Layout::read_padded(header)),
            _ if !qp.creation.get(CreateQp::FAST_REGISTER) => return Err(Status::LocalOperation),
            _ => keys.fast_register(&mut self.function, qp, Layout::read_padded(header)),
        };
        done.ok_or(Status::WindowBind)
    }

    fn admits(&mut self, _port: u8, destination: [u8; 6]) -> bool {
        self.takes_roce(destination)
    }

    fn ethernet(&mut self, _port: u8, frame: &[u8]) {
        self.receive_frame(frame);
    }
}
