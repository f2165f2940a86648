//! Registered memory: raw regions, and the safe types that are built on them.

mod addresses;
pub(crate) mod buf;
pub(crate) mod exposed;
pub(crate) mod frozen;
pub(crate) mod pool;
pub(crate) mod region;
pub(crate) mod window;
