//! Registered memory: raw regions, and the safe types that are built on them.

pub(crate) mod access;
mod addresses;
pub(crate) mod buf;
pub(crate) mod exposed;
pub(crate) mod pool;
pub(crate) mod region;
pub(crate) mod window;
