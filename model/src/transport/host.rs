//! What the engine needs from a card's front end.

use alloc::vec::Vec;

use bareverbs::{Gid, Qpn, Srqn};

use super::{Received, RecvWqe, SendWqe, Sge, Status};
use crate::fault::Faults;
use crate::subnet::PortEvent;

/// The right that an access to memory needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    LocalRead,
    LocalWrite,
    RemoteRead,
    RemoteWrite,
    /// An atomic is a read and a write with this right, in the CPU's byte order.
    RemoteAtomic,
}

/// A key does not allow an access, or the memory behind it cannot be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MemoryFault;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum QpEvent {
    /// A connected queue pair in RTR has had its first packet.
    Established,
    Drained,
    /// A failed queue pair will take no more from its shared receive queue.
    LastWqe,
    Fatal,
    InvalidRequest,
    AccessViolation,
    PathMigrated,
    /// The peer has moved to a path that is not this end's alternate.
    MigrationFailed,
}

pub(crate) trait Host {
    /// The front end's state for a queue pair, which the engine keeps for it.
    type Qp;

    /// The faults that wait for requests.
    fn faults(&mut self) -> &mut Faults;

    /// Takes the next send request into `wqe`, which comes cleared. Each is taken once.
    fn next_send(&mut self, qp: &mut Self::Qp, wqe: &mut SendWqe) -> bool;

    /// Takes the next receive request, from the queue pair's own queue or its shared one.
    fn next_recv(&mut self, qp: &mut Self::Qp, wqe: &mut RecvWqe) -> bool;

    /// Checks key, protection domain, bounds and rights for a range that is not empty.
    fn check(&mut self, qp: &mut Self::Qp, range: Sge, access: Access) -> Result<(), MemoryFault>;

    /// Checks and reads at most a burst of packets' worth.
    fn read(
        &mut self,
        qp: &mut Self::Qp,
        key: u32,
        address: u64,
        access: Access,
        into: &mut [u8],
    ) -> Result<(), MemoryFault>;

    /// Checks and writes at most a burst of packets' worth.
    fn write(
        &mut self,
        qp: &mut Self::Qp,
        key: u32,
        address: u64,
        access: Access,
        from: &[u8],
    ) -> Result<(), MemoryFault>;

    /// Called once for every send request, in order, whether it is signalled or not.
    fn complete_send(&mut self, qp: &mut Self::Qp, wqe: &SendWqe, status: Status);

    fn complete_recv(
        &mut self,
        qp: &mut Self::Qp,
        wqe: &RecvWqe,
        result: Result<&Received, Status>,
    );

    fn qp_event(&mut self, qp: &mut Self::Qp, event: QpEvent);

    fn port_event(&mut self, port: u8, event: PortEvent);

    /// Invalidates a key, for a local request or for a peer's send.
    fn invalidate(
        &mut self,
        _qp: &mut Self::Qp,
        _key: u32,
        _by_peer: bool,
    ) -> Result<(), MemoryFault> {
        Err(MemoryFault)
    }

    /// Carries out an [`Operation::Local`](super::Operation::Local), once all earlier requests are complete.
    fn execute_local(&mut self, _qp: &mut Self::Qp, _wqe: &SendWqe) -> Result<(), Status> {
        Err(Status::LocalOperation)
    }

    /// Makes `srqn` the queue whose receives, completions and protection domain an XRC target's
    /// next calls mean. Returns false if the queue pair may not use it.
    fn select_srq(&mut self, _qp: &mut Self::Qp, _srqn: Srqn) -> bool {
        false
    }

    /// Lists the queue pairs that are attached to a group.
    fn multicast_members(&mut self, _port: u8, _group: Gid, _members: &mut Vec<Qpn>) {}

    /// Whether a RoCE packet for an Ethernet port's own address gets past the card's filters.
    fn admits(&mut self, _port: u8, _destination: [u8; 6]) -> bool {
        true
    }

    /// The queue pair that takes an Ethernet frame which is not RoCE, on a card that has such.
    fn steer(&mut self, _port: u8, _frame: &[u8]) -> Option<Qpn> {
        None
    }

    /// Takes any other such frame.
    fn ethernet(&mut self, _port: u8, _frame: &[u8]) {}
}
