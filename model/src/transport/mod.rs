//! The InfiniBand transport, shared by every family of card.
//!
//! A card's front end owns an [`Engine`] and implements [`Host`], through which the engine takes
//! work requests, reaches memory and reports completions. The engine knows no descriptor layout.

mod attributes;
mod datagram;
mod directory;
mod engine;
mod frames;
mod host;
mod memory;
mod output;
mod qp;
mod replies;
mod requester;
mod responder;
mod responses;
mod schedule;
#[cfg(test)]
pub(crate) mod tests;
mod work;

pub(crate) use attributes::{Address, Attributes, Global, Path, QpError, Service, State};
pub(crate) use bareverbs::Status;
pub(crate) use engine::Engine;
pub(crate) use host::{Access, Host, MemoryFault, QpEvent};
pub(crate) use schedule::Recheck;
pub(crate) use work::{Datagram, Operation, Received, ReceivedKind, RecvWqe, Remote, SendWqe, Sge};

/// Sequence numbers on the wire have 24 bits.
pub(crate) const PSN_MASK: u32 = 0xff_ffff;
/// Of the numbers that are not the expected one, half lie behind it and half ahead.
const HALF_PSN_SPACE: u32 = 1 << 23;
/// The longest message that InfiniBand allows.
const MAX_MESSAGE: u32 = 1 << 31;
/// The size and alignment of an atomic's operand.
const ATOMIC_SIZE: u32 = 8;
/// The most packets or completions that a queue makes before another has its turn.
const BURST: usize = 16;

/// How far `psn` is ahead of `base`, going round if need be.
fn psn_distance(base: u32, psn: u32) -> u32 {
    psn.wrapping_sub(base) & PSN_MASK
}

/// How many packets carry `length` bytes. An empty message takes one.
pub(crate) fn packet_count(length: u32, mtu: bareverbs::Mtu) -> u32 {
    length.div_ceil(mtu.bytes()).max(1)
}
