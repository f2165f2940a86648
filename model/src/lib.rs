//! Register-level software RDMA cards and the fabric between them.
//!
//! A card sees only what a real one sees: register accesses and bus addresses. It exchanges real
//! InfiniBand packets with the other cards of its [`Fabric`], and reports each mistake of its
//! driver as a named [`Violation`]. A driver in this process gets it as a [`Host`]; a virtual
//! machine gets it through a [`Slot`].
#![no_std]
#![deny(unsafe_code)]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod bus;
mod card;
mod error;
mod fabric;
mod fault;
mod function;
#[allow(unsafe_code)]
mod host;
mod lock;
mod mellanox;
mod mlx4;
mod mthca;
#[cfg(all(feature = "serve", target_os = "linux"))]
pub mod serve;
mod slot;
mod spec;
#[allow(dead_code, unused_imports)]
mod subnet;
#[allow(dead_code, unused_imports)]
mod switch;
#[allow(dead_code, unused_imports)]
mod transport;
mod violation;
#[allow(dead_code, unused_imports)]
pub mod wire;
mod world;

pub use bus::{Bus, BusError};
pub use card::Card;
pub use error::Error;
pub use fabric::{Fabric, FabricOptions, Tap};
pub use fault::{Fault, When};
pub use function::Command;
pub use host::{Host, HostOptions, Resources};
pub use slot::Slot;
pub use spec::{CardSpec, Model, UnknownModel};
pub use switch::{Captured, Mishap, PacketFault, Statistics};
pub use transport::Status as CompletionStatus;
pub use violation::{Rule, Violation};
