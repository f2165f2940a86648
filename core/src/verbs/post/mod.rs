//! Posting: work requests, and the queues that take them.
//!
//! A post is one call, so that it adds little code and stack to its caller. Each constructor of a
//! [`Request`] names functions that are compiled for just that kind of request, one for each family.
//! Whatever is rare or wrong goes to one general function instead.

mod batch;
mod check;
mod data;
mod lane;
mod poster;
mod recv;
mod request;
mod send;
mod stage;

pub(super) use data::Lent;
pub use data::{Gather, Rejected, Scatter};
pub(super) use lane::Lane;
pub(super) use poster::Poster;
pub use recv::RecvQueue;
pub(super) use recv::posts_receives;
pub use request::Request;
pub use send::SendQueue;
pub use stage::{Descriptor, Staged};
