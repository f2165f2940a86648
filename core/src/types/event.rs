//! Things that happen to a device without being asked for.

use crate::{Cqn, Qpn, Srqn};

/// An asynchronous event, from [`Device::next_event`](crate::Device::next_event).
///
/// An event names only the queue that raised it. Numbers are given out again, so a queue's events
/// are discarded when it is destroyed: take those that you want before you close or drop it.
///
/// If one thread takes events while another destroys and creates queues, have them share a lock
/// from taking an event until its number has been looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Event {
    /// Something happened to the port with this number.
    Port(u8, PortEvent),
    /// Something happened to a queue pair.
    Qp(Qpn, QpEvent),
    /// A completion queue overran or could not be written. It and its queue pairs are unusable.
    CqError(Cqn),
    /// A shared receive queue fell below its limit, which is now zero.
    SrqLimit(Srqn),
    /// A shared receive queue failed.
    SrqError(Srqn),
    /// The card failed or was removed. All that is left is to drop its handles.
    DeviceFatal,
    /// Events came faster than they were taken, and some were lost.
    Overflow,
}

/// What happened to a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum PortEvent {
    /// It now carries traffic.
    Active,
    /// It no longer does.
    Down,
    /// Its LID changed.
    LidChanged,
    /// Its GID table changed.
    GidsChanged,
    /// Its P_Key table changed.
    PkeysChanged,
    /// Another subnet manager took over.
    SmChanged,
    /// The subnet manager asks that multicast groups be joined again.
    Reregister,
}

/// What happened to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum QpEvent {
    /// Its first packet came while it was ready only to receive.
    Established,
    /// Its send queue has drained.
    Drained,
    /// It has failed, and will take no more receives from its shared queue.
    LastReceive,
    /// It moved to its alternate path.
    PathMigrated,
    /// It could not move to its alternate path.
    MigrationFailed,
    /// A peer's request made no sense, and it is now in the error state.
    InvalidRequest,
    /// A peer's request broke an access rule, and it is now in the error state.
    AccessViolation,
    /// It failed in a way that no completion could report.
    Fatal,
    /// The peer has ended its [connection](crate::connect::Connection), so it is in the error state.
    Disconnected,
}
