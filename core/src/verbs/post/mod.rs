//! Posting: requests, and the queues that take them.

mod data;
mod intake;
mod poster;
mod recv;
mod request;
mod send;
mod stage;

pub use data::{Gather, Rejected, Scatter};
pub(super) use intake::{Intake, Offers};
pub use recv::RecvQueue;
pub(super) use recv::{posts_receives, submits_receives};
pub use request::Request;
pub use send::SendQueue;
pub use stage::{Descriptor, Staged};
