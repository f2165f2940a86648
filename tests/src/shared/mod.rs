//! The tests that need only two devices.

mod batches;
mod completions;
mod connecting;
pub mod datagrams;
mod device;
mod errors;
pub mod exchange;
mod futures;
mod inline;
mod lifetimes;
mod long;
mod notification;
mod posting;
mod regions;
mod revocation;
mod sharing;
mod srq;
mod staging;
mod states;
mod teardown;
mod timestamps;
mod transfers;
mod unreliable;
mod unwinding;
mod windows;
mod xrc;
