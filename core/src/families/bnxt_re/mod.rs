//! Broadcom NetXtreme RoCE cards.

mod bell;
mod completion;
mod entry;
pub(crate) mod firmware;
pub mod layout;
pub(crate) mod queues;
mod recv;
mod send;

pub(crate) use completion::CompletionRing;
pub use firmware::raw::{command, request};
pub(crate) use recv::{RecvRing, SharedRing};
pub(crate) use send::SendRing;
