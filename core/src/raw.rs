//! The raw level: the semantics of C's verbs, at the least cost.
//!
//! Requests name memory by [`Sge`], and nothing tracks it, so posting is `unsafe`. An unsignalled
//! send yields no completion unless it fails, and keeping a completion queue from overrunning is
//! the caller's task. All else is the same as at the safe level, checks included.
//!
//! A queue pair takes its level from its completion queues: start with
//! [`Device::create_raw_cq`](crate::Device::create_raw_cq).

use crate::Reliable;
pub use crate::verbs::completion::Completion;
pub use crate::verbs::level::Raw;
pub use crate::verbs::memory::region::{Mr, Sge};

/// A completion queue at the raw level.
pub type Cq = crate::Cq<Raw>;
/// A queue pair at the raw level.
pub type QueuePair<T = Reliable> = crate::QueuePair<T, Raw>;
/// A queue pair's send half at the raw level.
pub type SendQueue<T = Reliable> = crate::SendQueue<T, Raw>;
/// A queue pair's receive half at the raw level.
pub type RecvQueue<T = Reliable> = crate::RecvQueue<T, Raw>;
/// A shared receive queue at the raw level.
pub type Srq<T = Reliable> = crate::Srq<T, Raw>;
/// A send request at the raw level.
pub type Request<'a, T = Reliable> = crate::Request<'a, T, Raw>;
