//! Runs episodes until they add up to a number of operations. `cargo xtask soak` builds and runs this.

use std::process::ExitCode;

use bareverbs_model::Model;
use bareverbs_sim::{Counts, episode};
use clap::Parser;

/// After this many failures on one card, more would tell nothing new.
const MOST_FAILURES: usize = 10;

/// Runs random verbs programs under random faults, and checks them against a reference
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask soak")]
struct Args {
    /// The software cards to run on [default: all]
    models: Vec<Model>,
    /// How many work requests and control verbs to run on each
    #[arg(long, default_value_t = 10_000_000)]
    operations: u64,
    /// The first episode's seed; each later one has the next
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Run only the episode with this seed, and print each step
    #[arg(long, value_name = "SEED", conflicts_with_all = ["operations", "seed"])]
    replay: Option<u64>,
}

fn main() -> ExitCode {
    let (args, mut outcome) = (Args::parse(), ExitCode::SUCCESS);
    for &model in if args.models.is_empty() { Model::ALL } else { &args.models[..] } {
        let (mut counts, mut failures) = (Counts::default(), 0);
        let mut seed = args.replay.unwrap_or(args.seed);
        loop {
            if let Err(failure) = episode(model, seed, args.replay.is_some(), &mut counts) {
                eprintln!("{failure}");
                (failures, outcome) = (failures + 1, ExitCode::FAILURE);
            }
            let is_enough = counts.operations() >= args.operations || failures == MOST_FAILURES;
            if is_enough || args.replay.is_some() {
                break;
            }
            seed = seed.wrapping_add(1);
        }
        println!(
            "{model}: {} operations, {failures} episodes failed\n{counts}",
            counts.operations()
        );
    }
    outcome
}
