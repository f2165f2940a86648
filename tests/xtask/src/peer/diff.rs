//! `cargo xtask diff`.

use anyhow::{Result, ensure};

use super::{Card, Choice, Peer};
use crate::workspace;

/// Enough for the flipped bit to land among wrapped rings.
const FLIP_OPERATIONS: &str = "2000";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Chooses the operations
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// How many posts, completions, polls, armings, resizes and resets to run on each card
    #[arg(long, default_value_t = 100_000)]
    operations: u64,
}

pub fn run(args: &Args) -> Result<()> {
    let (sh, peer) = (workspace::shell()?, Peer::build(&args.choice, false)?);
    for Card { name: card, .. } in &peer.cards {
        let diff = |operations: &str| {
            peer.command(&sh, &[]).args([
                "diff",
                card,
                "--seed",
                &args.seed.to_string(),
                "--operations",
                operations,
            ])
        };
        // The providers print on standard output when they meet a failed completion.
        diff(&args.operations.to_string()).ignore_stdout().run()?;
        let flipped = diff(FLIP_OPERATIONS).arg("--flip").ignore_status().read_stderr()?;
        ensure!(
            flipped.contains("ours sees"),
            "{card}: a flipped descriptor bit went unnoticed\n{flipped}"
        );
        println!("{card}: a flipped descriptor bit is noticed");
    }
    Ok(())
}
