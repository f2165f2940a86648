//! The engine, driven through a front end that keeps everything in plain memory.

mod errors;
mod hostile;
mod reliable;
pub(crate) mod rig;
mod states;
mod unreliable;
