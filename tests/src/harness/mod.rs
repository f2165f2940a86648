//! What the tests are written with, and what runs them.

mod bed;
mod case;
mod end;
mod habits;
mod kit;
mod lab;
mod runner;
mod spy;

pub use runner::{on_devices, on_models, run};

/// All that a test file needs.
pub(crate) mod prelude {
    pub(crate) use std::time::Duration;

    pub(crate) use bareverbs::raw::Raw;
    pub(crate) use bareverbs::*;
    pub(crate) use macro_rules_attribute::apply;

    pub(crate) use super::bed::{
        Bed, MOMENT, PATIENCE, contents, none, pattern, poll_for, too_large, until,
    };
    pub(crate) use super::case::{Case, Outcome, case};
    pub(crate) use super::end::{End, Plan, QKEY, join};
    pub(crate) use super::habits::Habits;
    pub(crate) use super::kit::Kit;
    pub(crate) use super::lab::Lab;
    pub(crate) use super::spy::{Step, peek, poke};
}
