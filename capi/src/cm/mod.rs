//! librdmacm.
//!
//! It drives the device's connection manager, ours or the kernel's, which never touches the QP. As in
//! librdmacm, we take the QP through its states here, or leave that to a program that has its own.

mod addresses;
mod binding;
mod connection;
mod endpoint;
mod events;
mod groups;
mod id;
mod lookup;
mod progress;
mod queues;

pub use events::EventChannel;
pub use id::{Common, Id};
