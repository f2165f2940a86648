//! What the tests are written with, and what runs them.

mod bed;
mod case;
mod check;
mod end;
mod habits;
mod kit;
#[cfg(feature = "lab")]
mod lab;
#[cfg(feature = "lab")]
mod runner;
#[cfg(feature = "lab")]
mod spy;
pub mod tasks;

pub use check::{Check, Verdict};
#[cfg(feature = "lab")]
pub use runner::{on_models, run};

/// All that a test file needs.
pub(crate) mod prelude {
    pub(crate) use std::time::Duration;

    pub(crate) use assert_matches::assert_matches;
    pub(crate) use bareverbs::raw::Raw;
    pub(crate) use bareverbs::*;
    pub(crate) use macro_rules_attribute::apply;

    pub(crate) use super::bed::{
        Bed, MOMENT, PATIENCE, assert_past, contents, none, pattern, poll_for, too_large, until,
    };
    pub(crate) use super::case::{Case, Outcome, case};
    pub(crate) use super::end::{End, Plan, QKEY, join};
    pub(crate) use super::habits::Habits;
    pub(crate) use super::kit::Kit;
    #[cfg(feature = "lab")]
    pub(crate) use super::lab::Lab;
    #[cfg(feature = "lab")]
    pub(crate) use super::spy::{Spy, Step, Watch, peek, poke};
}
