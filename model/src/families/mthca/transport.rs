//! The card's side of the transport engine: queues, memory, completions and events.

use alloc::vec::Vec;

use bareverbs::mthca::layout::*;
use bareverbs::{Gid, Mtu, Qpn};

use super::chain::{Chain, Tag};
use super::context::Kept;
use super::qp::members;
use super::receive::ReceiveQueue;
use super::{Hca, Qp};
use crate::Rule;
use crate::families::hcr::card::Casualty;
use crate::families::hcr::events::port_event;
use crate::families::hcr::qp::migrate;
use crate::families::mellanox::segments::syndrome;
use crate::families::mellanox::states::qp_event_type;
use crate::fault::Faults;
use crate::subnet::PortEvent;
use crate::transport::{
    Access, Host, MemoryFault, QpEvent, Received, ReceivedKind, RecvWqe, SendWqe, Sge, Status,
};

/// A packet's opcode has its transport above its operation.
const TRANSPORT_SHIFT: u32 = 5;

fn arrived(entry: Cqe, context: &Kept, received: &Received) -> Cqe {
    use LastPacket as L;
    let service = context.get(Kept::SERVICE);
    let is_datagram = matches!(service, ServiceType::UD | ServiceType::MLX);
    let mtu = Mtu::from_code(context.get(Kept::MTU)).map_or(0, Mtu::bytes);
    let pick = |only, last| if is_datagram || received.length <= mtu { only } else { last };
    let (operation, entry) = match received.kind {
        ReceivedKind::SendWithImmediate(value) => (
            pick(L::SEND_ONLY_IMMEDIATE, L::SEND_LAST_IMMEDIATE),
            entry.with(Cqe::IMMEDIATE, value),
        ),
        ReceivedKind::WriteWithImmediate(value) => (
            pick(L::WRITE_ONLY_IMMEDIATE, L::WRITE_LAST_IMMEDIATE),
            entry.with(Cqe::IMMEDIATE, value),
        ),
        _ => (pick(L::SEND_ONLY, L::SEND_LAST), entry.with(Cqe::PKEY_INDEX, received.pkey_index)),
    };
    let transport = if is_datagram { ServiceType::UD } else { service };
    entry
        .with(Cqe::OPCODE, CqeOpcode(transport.0 << TRANSPORT_SHIFT | operation.0))
        .with(Cqe::BYTE_COUNT, received.length)
        .with(Cqe::HAS_GRH, received.grh)
        .with(Cqe::PATH_BITS, received.path_bits)
        .with(Cqe::SOURCE_QPN, received.source_qpn)
        .with(Cqe::SL, received.sl)
        .with(Cqe::SLID, received.slid)
}

fn entry_for(qp: &Qp, tag: Tag) -> Cqe {
    Cqe::ZERO.with(Cqe::QPN, qp.asker.qpn).with(Cqe::WQE_OFFSET, tag.offset)
}

/// The error entry for a request, unless an earlier one stands for the whole of this `chain`.
fn failed(
    entry: Cqe,
    opcode: CqeOpcode,
    status: Status,
    tag: Tag,
    chain: Option<&mut Chain>,
) -> Option<Cqe> {
    let entry = entry.with(Cqe::OPCODE, opcode).with(Cqe::SYNDROME, syndrome(status)?);
    Some(entry.with(Cqe::DOORBELLS, chain.map_or(Some(0), |chain| chain.flush(tag))?))
}

impl Hca {
    /// A ring that cannot be read takes its queue pair with it.
    fn survive(&mut self, qpn: Qpn, taken: Result<bool, Rule>) -> bool {
        taken.inspect_err(|_| self.objects.casualties.push(Casualty::Qp(qpn))) == Ok(true)
    }
}

impl Host for Hca {
    type Qp = Qp;

    fn faults(&mut self) -> &mut Faults {
        &mut self.chip.function.faults
    }

    fn next_send(&mut self, qp: &mut Qp, wqe: &mut SendWqe) -> bool {
        let Some(queue) = &mut qp.send else { return false };
        let taken = queue.next(self, &qp.context, wqe);
        self.survive(qp.asker.qpn, taken)
    }

    fn next_recv(&mut self, qp: &mut Qp, wqe: &mut RecvWqe) -> bool {
        let Some(queue) = &mut qp.receive else {
            return qp.srqn.is_some_and(|srqn| self.next_shared(srqn, wqe));
        };
        let taken = queue.next(self, wqe).inspect_err(|_| qp.receive = None);
        self.survive(qp.asker.qpn, taken)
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
        let (tag, cqn) = (Tag::from(wqe.tag), qp.context.get(Kept::SEND_CQN));
        let entry = entry_for(qp, tag);
        let Some(queue) = &mut qp.send else { return };
        queue.completed += 1;
        let chain = (self.profile.variant() == Variant::Tavor).then_some(&mut queue.chain);
        if let Some(entry) = failed(entry, CqeOpcode::SEND_ERROR, status, tag, chain) {
            self.complete(cqn, entry, true);
        } else if status == Status::Success && wqe.signaled {
            let entry = entry.with(Cqe::IS_SEND, true).with(Cqe::SEND_OPCODE, tag.opcode);
            self.complete(cqn, entry.with(Cqe::BYTE_COUNT, wqe.length() as u32), false);
        }
    }

    fn complete_recv(&mut self, qp: &mut Qp, wqe: &RecvWqe, result: Result<&Received, Status>) {
        let (tag, cqn) = (Tag::from(wqe.tag), qp.context.get(Kept::RECEIVE_CQN));
        let entry = entry_for(qp, tag);
        let chain =
            if let Some(ReceiveQueue::Tavor(chain)) = &mut qp.receive { Some(chain) } else { None };
        match result {
            Ok(received) => {
                self.complete(cqn, arrived(entry, &qp.context, received), received.solicited)
            }
            Err(status) => {
                if let Some(entry) = failed(entry, CqeOpcode::RECEIVE_ERROR, status, tag, chain) {
                    self.complete(cqn, entry, true);
                }
            }
        }
    }

    fn qp_event(&mut self, qp: &mut Qp, event: QpEvent) {
        if event == QpEvent::PathMigrated {
            migrate(&mut qp.context);
        }
        self.raise(qp_event_type(event), qp.asker.qpn.0);
    }

    fn port_event(&mut self, port: u8, event: PortEvent) {
        if let Some(event) = port_event(port, event) {
            self.objects.events.post(&mut self.chip, event);
        }
    }

    fn multicast_members(&mut self, _port: u8, group: Gid, found: &mut Vec<Qpn>) {
        if !self.objects.qps.is_empty()
            && let Some(entry) = self.profile.multicast.find(&mut self.chip, group)
        {
            found.extend(members(&entry).map(|member| member.get(MulticastMember::QPN)));
        }
    }
}
