//! Management datagrams (MADs), and the two special QPs that carry them, for any family.
//!
//! A subnet manager talks to agents in the card's firmware, but its packets arrive on QP0 and QP1
//! like any other. The host passes each one to the firmware, and sends the answer back. A family
//! takes part by implementing [`Agent`] and [`MadRings`].

mod agent;
pub mod headers;
mod layout;
mod queue;
mod relay;

pub use agent::Agent;
pub use layout::{Class, MAD_SIZE, Mad, Method, NodeInfo, SmpPortInfo};
pub use queue::{BUFFER_BYTES, BUFFERS, MadCqe, MadQueue, MadRings, Outcome, Packet};
pub use relay::{GENERAL_QKEY, HEADER_BYTES, PERMISSIVE, Peer};
