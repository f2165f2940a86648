//! RDMA verbs in pure Rust, from a microcontroller to a Linux server.
//!
//! Open a [`Device`], create a protection domain ([`Pd`]) and a completion queue ([`Cq`]), and from
//! them a [`QueuePair`]. Trade [`Endpoint`]s with a peer, connect, post [`Request`]s, and poll for
//! their [`Completion`]s.
//!
//! There are two levels. At the safe level, which these names stand for, a [`Buf`] moves into the
//! queue and comes back in its completion, and memory that peers may touch is [`Exposed`]. The
//! [`raw`] level has the semantics of C's verbs, and posting there is `unsafe`.
//!
//! The crate needs no operating system and no heap: [`hal`] says what it needs instead.
#![no_std]
// A build that leaves a family out has no use for some of the neutral code.
#![cfg_attr(not(feature = "default"), allow(dead_code, unused_imports, unused_macros))]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(test)]
extern crate std;

#[doc(hidden)]
pub mod backend;
pub mod decode;
mod driver;
mod error;
pub mod exchange;
mod families;
pub mod hal;
mod ids;
pub mod layout;
mod memory;
mod open;
mod pci;
mod profile;
mod queue;
pub mod raw;
mod sync;
pub mod trace;
mod types;
mod verbs;

pub use error::{CloseError, Error, ErrorKind, Quantity, Result};
pub use families::public::*;
pub use ids::{Cqn, Gid, Guid, Lid, Lkey, Mtu, Psn, Qpn, Rkey, Srqn};
pub use profile::{MemoryNeeds, Profile};
pub use types::public::*;
pub use verbs::public::*;
