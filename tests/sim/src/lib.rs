//! Random verbs programs under random faults, checked against a reference.
//!
//! An *episode* opens two software cards, runs a few thousand random steps on them, and closes
//! them. Its seed decides everything: the hosts, the level, the faults and each step. `ledger` is
//! the reference, and knows nothing of rings or families. `docs/hardening.md` lists what it checks.

mod faults;
mod ledger;
mod memory;
mod node;
mod objects;
mod polling;
mod posting;
mod queues;
mod settling;
mod world;

use std::collections::BTreeMap;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bareverbs::Safe;
use bareverbs::raw::Raw;
use bareverbs_model::Model;

use world::World;

/// How often each kind of thing has happened.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Counts(BTreeMap<&'static str, u64>);

impl Counts {
    /// Work requests that were posted, and verbs that changed an object. Polls do not count.
    pub fn operations(&self) -> u64 {
        self.of("sends") + self.of("receives") + self.of("control verbs")
    }

    /// The count with that name.
    pub fn of(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }

    fn add(&mut self, what: &'static str, times: u64) {
        *self.0.entry(what).or_default() += times;
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(what, count)| writeln!(f, "{count:>12}  {what}"))
    }
}

/// An episode that broke a rule. The panic that says which has been printed.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    model: Model,
    seed: u64,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { model, seed } = self;
        write!(f, "an episode failed; to replay it: cargo xtask soak {model} --replay {seed}")
    }
}

/// Runs the episode of `seed`. With `verbose` it prints each step and each completion.
pub fn episode(model: Model, seed: u64, verbose: bool, counts: &mut Counts) -> Result<(), Failure> {
    counts.add("episodes", 1);
    let run = || match seed % 2 {
        0 => World::<Safe>::run(model, seed, verbose, counts),
        _ => World::<Raw>::run(model, seed, verbose, counts),
    };
    catch_unwind(AssertUnwindSafe(run)).map_err(|_| Failure { model, seed })
}
