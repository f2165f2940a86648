//! RDMA verbs in pure Rust, from a microcontroller to a Linux server.
#![no_std]

#[cfg(feature = "alloc")]
extern crate alloc;
#[cfg(test)]
extern crate std;

#[cfg(feature = "bnxt_re")]
pub mod bnxt_re;
pub mod hal;
mod ids;
pub mod layout;
#[cfg(any(feature = "mlx4", feature = "mthca"))]
mod mellanox;
#[cfg(feature = "mlx4")]
pub mod mlx4;
#[cfg(feature = "mthca")]
pub mod mthca;

pub use ids::{Gid, Guid, Lid, Lkey, Mtu, Psn, Qpn, Rkey, Srqn};
