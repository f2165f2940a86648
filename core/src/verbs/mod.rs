//! The verbs: the same for every family and platform.

mod address;
mod address_handle;
mod cq;
mod device;
mod example;
pub(crate) mod level;
mod managed;
pub(crate) mod memory;
mod pd;
pub(crate) mod post;
mod qp;
mod reactor;
mod srq;
mod transport;
mod xrc;

pub(crate) use example::example;
pub(crate) use memory::region::MrCore;

/// What the crate's root offers.
pub(crate) mod public {
    pub use super::address_handle::{AddressHandle, Destination};
    pub use super::cq::{Completions, Cq, CqConfig, CqHandle};
    pub use super::device::Device;
    pub use super::level::{Completion, Level, Safe};
    pub use super::memory::buf::Buf;
    pub use super::memory::exposed::{Exposed, ExposedSlice};
    pub use super::memory::frozen::Frozen;
    pub use super::memory::pool::Pool;
    pub use super::memory::window::{Span, Window};
    pub use super::pd::Pd;
    pub use super::post::{Gather, RecvQueue, Rejected, Request, Scatter, SendQueue};
    pub use super::qp::{Cqs, Drained, Endpoint, QpConfig, QpControl, QueuePair};
    pub use super::reactor::Reactor;
    pub use super::srq::{Srq, SrqConfig, SrqHandle};
    pub use super::transport::{
        Acknowledged, Connected, Datagram, Receiving, Reliable, Transport, Unreliable, Xrc,
    };
    pub use super::xrc::{XrcDomain, XrcReceiver};
}
