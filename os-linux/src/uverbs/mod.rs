//! The control path through the kernel's driver.
//!
//! What is the same for all families is done here. A family's [`Provider`] adds its own part to
//! the commands that create queues, and turns their memory into rings.

mod access;
mod clock;
mod control;
mod cq_events;
mod events;
mod gids;
mod handle;
mod interfaces;
mod memory;
mod neighbour;
mod objects;
mod placement;
mod provider;
mod readiness;
mod session;
mod tables;
mod xrc;

pub use clock::ClockPage;
pub use control::device;
pub use handle::{Handle, Kind};
pub use provider::{CqRings, Provider, QpParts, Quirks, SrqCommand, SrqParts};
pub use session::{Node, Session};
