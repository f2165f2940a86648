//! Register-level software RDMA cards and the fabric between them.
#![no_std]

extern crate alloc;
#[cfg(feature = "std")]
extern crate std;
