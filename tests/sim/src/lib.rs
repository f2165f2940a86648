//! Random verbs programs under random faults, checked against a reference.
//!
//! An *episode* opens software cards, runs a few thousand random steps on them, and closes them.
//! Its seed decides everything: the hosts, the level, the faults and each step. A traffic episode
//! is a `world`, whose reference is `ledger`. `lifetimes` has the other kind. Neither reference
//! knows of rings or families.
//!
//! Two episodes in three test traffic. An operation is a posted request or a verb that changes an
//! object.
//!
//! # Traffic
//!
//! An episode takes up to 3,000 steps on two cards, or on one in loopback. Its seed decides all of
//! this:
//!
//! | | |
//! |---|---|
//! | The machine | The level, the page size, the entry size, BlueFlame, counters just short of a wrap, and whether polls take a real card's path |
//! | Objects | Up to six links of RC, UC, UD or XRC, on three completion queues and two shared receive queues a side. Queues hold 1 to 299 requests, and completion queues often have no entry to spare. |
//! | Requests | Sends, writes, reads and atomics of up to three parts or inline, and binds; signalled or not, solicited, fenced; alone or in batches; some too large, too many, misaligned, or with a bad key |
//! | Under traffic | Resizing, arming and holding packets; failing, draining, reconnecting, closing and dropping queue pairs; replacing shared and completion queues, address handles, windows and regions |
//! | Faults to make good | Lost, repeated, overtaken and damaged packets; lost and spurious interrupts; a refused command or allocation at any step of a verb |
//! | Faults that end connections | Failed sends and receives; link flaps |
//! | Faults that end the episode | A DMA fault, an overrun, a malformed entry, a fatal error, removal, a hung command |
//!
//! The reference, `ledger`, is a few lists and a copy of each peer's memory. It demands:
//!
//! - Every request ends exactly once, in order, on its own queue, and never after its queue pair
//!   has gone.
//! - A failure has a cause, and all that follows it is flushed. Nothing waits for ever.
//! - Messages, reads, atomics and the peer's memory are exact. An acknowledged message has arrived.
//! - A queue is full exactly when it should be, and an armed one raises its event.
//! - A shared queue still holds its whole depth after its queue pairs have come and gone.
//! - At the end every buffer is back, the driver holds no memory, and the cards have seen no
//!   violation.
//!
//! After a malformed entry only identifiers and buffers are checked, because the entry that it
//! replaced is lost. An object whose drop meets a DMA fault may leak, because the card may still be
//! using it.

mod faults;
mod handles;
mod ledger;
mod lifetimes;
mod memory;
mod node;
mod objects;
mod plain;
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
use bareverbs_model::{Card, Model};
use fastrand::Rng;

use lifetimes::Server;
use world::World;

/// Prints a line of a replay.
macro_rules! say {
    ($world:expr, $($text:tt)*) => {
        if $world.verbose {
            println!($($text)*);
        }
    };
}
use say;

/// Shows the violations, which are the likely cause of a panic.
struct Witness<const N: usize>([Card; N]);

impl<const N: usize> Drop for Witness<N> {
    fn drop(&mut self) {
        self.0.iter().flat_map(Card::take_violations).for_each(|it| eprintln!("{it}"));
    }
}

/// A random index, each as likely as its weight says.
fn weighted(random: &mut Rng, weights: &[u32]) -> usize {
    let mut pick = random.u32(..weights.iter().sum::<u32>());
    weights.iter().take_while(|&&it| pick.checked_sub(it).map(|left| pick = left).is_some()).count()
}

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
    let run = || match seed % 6 {
        0 | 2 => World::<Safe>::run(model, seed, verbose, counts),
        1 | 3 => World::<Raw>::run(model, seed, verbose, counts),
        4 => Server::<Safe>::run(model, seed, verbose, counts),
        _ => Server::<Raw>::run(model, seed, verbose, counts),
    };
    catch_unwind(AssertUnwindSafe(run)).map_err(|_| Failure { model, seed })
}
