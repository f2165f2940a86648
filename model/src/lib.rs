//! Register-level software RDMA cards and the fabric between them.
#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;

#[allow(dead_code, unused_imports)]
mod subnet;
#[allow(dead_code, unused_imports)]
mod switch;
#[allow(dead_code, unused_imports)]
mod transport;
#[allow(dead_code, unused_imports)]
pub mod wire;
