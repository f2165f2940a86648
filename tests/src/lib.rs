//! The verbs tests that every family and platform must pass.
//!
//! A test in `shared` needs only two open devices, which may be one and the same. It runs on every
//! software card under `cargo test`, and as a [`Check`] on any device, as in `bareverbs selftest`.
//! A test in `faults` also needs a software card's hooks. The attribute `#[apply(case)]` is all
//! that lists a test, and one that is generic over `L: Kit` runs at both levels.
//!
//! No test is skipped. On a device that lacks a feature, a test runs up to the call that needs it,
//! and passes only if that call is refused with an error that names the feature.
// Some of the harness serves only the tests in `faults`.
#![cfg_attr(not(feature = "lab"), allow(dead_code, unused_imports))]

#[cfg(feature = "lab")]
#[doc(hidden)]
pub mod cards;
#[cfg(feature = "lab")]
mod faults;
mod harness;
mod shared;

pub use harness::{Check, Verdict};
#[cfg(feature = "lab")]
#[doc(hidden)]
pub use harness::{on_models, run};
