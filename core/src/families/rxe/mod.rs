//! Soft-RoCE: rings that the Linux kernel shares with a process, and works through as a card would.
//!
//! The kernel allocates the rings and keeps their indices at their start. It hands back each
//! request's 64-bit tag, in which we say which request of which queue it was.

mod completion;
pub(crate) mod layout;
pub(crate) mod queues;
mod recv;
mod send;

pub(crate) use completion::CompletionRing;
pub(crate) use recv::{RecvRing, SharedRing};
pub(crate) use send::SendRing;
