//! The rules of the source tree, checked by reading it.
#![cfg(not(loom))]

mod crates;
mod layers;
mod names;
mod source;
