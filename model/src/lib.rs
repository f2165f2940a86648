//! Register-level software RDMA cards and the fabric between them.
//!
//! A card sees only what a real one sees: register accesses and bus addresses. It exchanges real
//! InfiniBand packets with the other cards of its [`Fabric`], and reports each mistake of its
//! driver as a named [`Violation`]. A driver in this process gets it as a [`Host`]; a virtual
//! machine gets it through a [`Slot`].
//!
//! ```
//! use std::time::Duration;
//!
//! use bareverbs::{Access, QpConfig, Request};
//! use bareverbs_model::{Fabric, Fault, Model, When};
//!
//! let fabric = Fabric::new();
//! let [a, b] = fabric.open_pair(Model::Mlx4)?;
//!
//! let (pd_a, mut cq_a) = (a.create_pd()?, a.create_cq(32)?);
//! let (pd_b, cq_b) = (b.create_pd()?, b.create_cq(32)?);
//! let mut qp_a = pd_a.create_qp(&cq_a, &cq_a, QpConfig::reliable())?;
//! let mut qp_b = pd_b.create_qp(&cq_b, &cq_b, QpConfig::reliable())?;
//! qp_a.connect(&qp_b.endpoint()?)?;
//! qp_b.connect(&qp_a.endpoint()?)?;
//!
//! // The first packet is lost, and the write arrives all the same.
//! fabric.inject(Fault::PacketLoss, When::Nth(1));
//! let (mut pool, target) = (pd_a.create_pool(1, 5)?, pd_b.expose(5, Access::REMOTE_WRITE)?);
//! qp_a.post_send(Request::write(pool.take_with(b"hello")?, target.remote()))?;
//! cq_a.wait(Duration::from_secs(5))?.check()?;
//!
//! let mut written = [0; 5];
//! target.read(0, &mut written)?;
//! assert_eq!((&written, fabric.statistics().lost), (b"hello", 1));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![no_std]
#![deny(unsafe_code)]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

mod bus;
mod card;
mod error;
mod fabric;
mod families;
mod fault;
mod figure;
mod foreign;
mod function;
#[allow(unsafe_code)]
mod host;
mod lock;
mod open;
mod pace;
#[cfg(feature = "pcap")]
mod pcap;
mod personality;
#[cfg(all(feature = "serve", target_os = "linux"))]
pub mod serve;
#[cfg(all(feature = "shared", target_os = "linux"))]
pub mod shared;
mod slot;
mod spec;
mod subnet;
mod switch;
mod time;
mod transport;
mod violation;
pub mod wire;
mod world;

pub use bus::{Bus, BusError};
pub use card::Card;
pub use error::Error;
pub use fabric::{Fabric, FabricOptions};
pub use families::{Model, UnknownModel};
pub use fault::{Fault, FaultSpec, ParseFaultError, When};
pub use figure::Figure;
pub use function::Command;
pub use host::{Host, HostOptions, Plugged, Resources};
pub use pace::Time;
#[cfg(feature = "pcap")]
pub use pcap::Capture;
pub use personality::Personality;
pub use slot::Slot;
pub use spec::{CardSpec, ParseCardError};
pub use switch::{Captured, Statistics};
pub use violation::{Rule, Violation};

/// Runs the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../docs/model.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../../docs/connecting.md")]
struct Connecting;

/// Runs the README's example.
#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;
