//! The verbs tests that every family and platform must pass.
//!
//! A test in `shared` needs only two open devices, which may be one and the same. It runs on every
//! row of [`cards::ALL`] under `cargo test`, and on real devices through the `verbs-tests` program.
//! A test in `faults` also needs a software card's hooks. The attribute `#[apply(case)]` is all
//! that lists a test, and one that is generic over `L: Kit` runs at both levels.
//!
//! No test is skipped. On a device that lacks a feature, a test runs up to the call that needs it,
//! and passes only if that call is refused with an error that names the feature.

pub mod cards;
mod faults;
mod harness;
mod shared;

pub use harness::{on_devices, on_models, run};
