//! libibverbs.

mod address;
mod attributes;
mod buffer;
mod builder;
mod context;
mod cq;
mod device;
mod events;
mod keys;
mod memory;
mod names;
mod poll;
mod post;
mod qp;
mod query;
mod queues;
mod receive;
mod srq;
mod window;
mod xrc;

pub use address::Ah;
pub use buffer::Buffer;
pub use context::Context;
pub use cq::{Channel, Cq};
pub use device::list_of;
pub use events::pass_on_events;
pub use keys::Regions;
pub use memory::{Mr, Pd};
pub use qp::Qp;
pub use srq::Srq;
pub use window::Mw;
pub use xrc::{XrcFiles, Xrcd};
