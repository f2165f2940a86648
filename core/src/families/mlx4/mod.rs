//! Mellanox ConnectX, ConnectX-2 and ConnectX-3.

mod completion;
pub(crate) mod firmware;
pub mod layout;
pub(crate) mod queues;
mod recv;
mod send;
mod shared;

pub use crate::families::hcr::firmware::raw::Command;
pub(crate) use completion::CompletionRing;
pub(crate) use recv::RecvRing;
pub(crate) use send::SendRing;
pub(crate) use shared::SharedRing;
