//! RDMA for tokio: a listener and a stream that work as TCP's do, whole messages with no copy, and
//! reads, writes and atomics on a peer's memory.
//!
//! ```no_run
//! use bareverbs_tokio::RdmaListener;
//!
//! # async fn echo() -> std::io::Result<()> {
//! let mut listener = RdmaListener::bind("0.0.0.0:7471").await?;
//! loop {
//!     let (stream, _peer) = listener.accept().await?;
//!     let (mut from, mut to) = stream.into_split();
//!     tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
//! }
//! # }
//! ```
//!
//! That program takes the machine's card, or a software card under `bareverbs run`. To choose the
//! card or the sizes, or to test in one process, make an [`Rdma`]. The manual's `docs/tokio.md` has more.
#![cfg(target_os = "linux")]

mod buffers;
mod config;
mod engine;
mod error;
mod link;
mod listener;
mod memory;
mod open;
mod payload;
mod rdma;
mod stream;
mod tasks;
mod wire;

pub use bareverbs::connect::Address;
pub use bareverbs::{Access, Buf, Exposed, Frozen, RemoteRange};
pub use config::Config;
pub use listener::RdmaListener;
pub use memory::PeerMemory;
pub use payload::Payload;
pub use rdma::Rdma;
pub use stream::{RdmaStream, ReadHalf, WriteHalf};

#[cfg(doctest)]
#[doc = include_str!("../../docs/tokio.md")]
struct Manual;
