//! Posting: requests, and the queues that take them.

mod data;
mod recv;
mod request;
mod send;

pub use data::{Gather, Rejected, Scatter};
pub use recv::RecvQueue;
pub(super) use recv::{Intake, Offers, posts_receives, submits_receives};
pub use request::Request;
pub use send::SendQueue;
