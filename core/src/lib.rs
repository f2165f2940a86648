//! RDMA verbs in pure Rust, from a microcontroller to a Linux server.
//!
//! You post work requests to a queue pair (QP), and the card reports each on a completion queue
//! (CQ). Here one software card from `bareverbs-model` sends a message to another:
//!
//! ```
//! use std::time::Duration;
//!
//! use bareverbs::{QpConfig, Request};
//! use bareverbs_model::{Fabric, Model};
//!
//! // On Linux, `bareverbs_linux::open("mlx4_0")?` gives a real card.
//! let [device, peer] = Fabric::new().open_pair(Model::Mlx4)?;
//!
//! let (pd, mut cq) = (device.create_pd()?, device.create_cq(32)?);
//! let (peer_pd, mut peer_cq) = (peer.create_pd()?, peer.create_cq(32)?);
//! let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
//! let mut peer_qp = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable())?;
//!
//! // Between two hosts, trade the endpoints by any means, such as TCP.
//! qp.connect(&peer_qp.endpoint()?)?;
//! peer_qp.connect(&qp.endpoint()?)?;
//!
//! // A buffer moves into its queue, and comes back in the completion.
//! let (mut pool, mut peer_pool) = (pd.create_pool(16, 4096)?, peer_pd.create_pool(16, 4096)?);
//! peer_qp.post_recv(0, peer_pool.take()?)?;
//! qp.post_send(Request::send(pool.take_with(b"hello")?))?;
//!
//! let timeout = Duration::from_secs(1);
//! cq.wait(timeout)?.success()?;
//! assert_eq!(peer_cq.wait(timeout)?.success()?.data(), b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where things are
//!
//! | To | See |
//! |---|---|
//! | Open a card | [`Device`]; the crates `bareverbs-linux`, `bareverbs-hermit` and `bareverbs-model` |
//! | Get memory | A protection domain ([`Pd`]) makes a [`Pool`] of [`Buf`]s for you, and [`Exposed`] memory for peers |
//! | Create queues | [`Cq`], [`QueuePair`] with its [`QpConfig`], and [`Srq`] to share receives |
//! | Connect | By address with [`connect`]; by hand with [`Endpoint`] and [`QpControl::connect`]; [`exchange`] where there is no subnet administrator |
//! | Post and poll | [`Request`], [`Completion`], and [`Completions`] for a batch |
//! | Handle failures | [`Error::kind`], a completion's [`Status`], and a device's [`Event`]s |
//! | Use your own memory, as in C | [`raw`], where posting is `unsafe` |
//! | Run with no operating system or heap | [`hal`] and [`Profile`] |
//! | Debug a driver | [`decode`], [`trace`] and [`layout`] |
//!
//! The repository's manual, in `docs/`, starts with `getting-started.md` and `guide.md`.
//!
//! # Cargo features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | One for each [`Family`], by its name | All but `rxe` | That family's driver. At least one is needed. |
//! | `alloc` | Yes | Conveniences that need a global allocator |
//! | `serde` | | `Serialize` and `Deserialize` for endpoints and identifiers |
//! | `log` | Yes | Each step of bring-up, refused command and event, through the `log` crate |
//! | `defmt` | | The same through `defmt`, and `defmt::Format` for errors and identifiers |
//! | `json` | | Reading trace files |
//! | `critical-section` | | Doorbells that interrupt handlers may ring on a 32-bit CPU |
#![no_std]
// A build that leaves a family out has no use for some of the neutral code.
#![cfg_attr(not(feature = "default"), allow(dead_code, unused_imports, unused_macros))]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(test)]
extern crate std;

#[doc(hidden)]
pub mod backend;
pub mod connect;
pub mod decode;
mod driver;
mod error;
pub mod exchange;
mod families;
pub mod hal;
mod ids;
pub mod layout;
mod logging;
mod mad;
mod memory;
mod open;
mod pci;
mod profile;
mod queue;
pub mod raw;
mod sizing;
mod sync;
pub mod trace;
mod types;
mod verbs;

pub use error::{CloseError, Error, ErrorKind, Quantity, Result};
pub use families::public::*;
pub use ids::{Cqn, Gid, Guid, Lid, Lkey, Mtu, Psn, Qpn, Rkey, Srqn};
#[doc(hidden)]
pub use mad::headers;
pub use profile::{MemoryNeeds, Profile};
pub use types::public::*;
pub use verbs::public::*;
