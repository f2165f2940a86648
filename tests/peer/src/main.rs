//! Runs libibverbs' own providers and bareverbs side by side in one process.
//!
//! Both open a device through the same stand-in for the kernel, and each gets its own stand-in for
//! the card. `cargo xtask cost` and `cargo xtask diff` fetch rdma-core, build `c/verbs.c` and run this.

mod cards;
mod cost;
mod diff;
mod kernel;
mod libibverbs;

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};

#[derive(Debug, Parser)]
struct Args {
    /// The shared library built from `c/verbs.c`
    #[arg(long)]
    library: PathBuf,
    #[command(subcommand)]
    task: Task,
}

#[derive(Debug, Subcommand)]
enum Task {
    /// List the cards, each with its target for `cost` and whether C has the extended calls for it
    Cards,
    /// Run cases of posting and polling, to time them or for callgrind to count
    Cost {
        card: String,
        #[command(flatten)]
        args: cost::Args,
    },
    /// Compare the two stacks on random operations
    Diff {
        card: String,
        #[arg(long)]
        seed: u64,
        #[arg(long)]
        operations: u64,
        /// Flip one bit of one of our descriptors, which must be noticed
        #[arg(long)]
        flip: bool,
    },
}

fn main() -> Result<()> {
    let Args { library, task } = Args::parse();
    let set_up = |name: &str| -> Result<_> {
        let row = cards::all().find(|row| row.name == name).context("no such card")?;
        let kernel = kernel::Kernel::start(row)?;
        libibverbs::load(&library)?;
        Ok(kernel)
    };
    match task {
        Task::Cards => {
            for row in cards::all() {
                let target = row.target.map_or("-".into(), |it| it.to_string());
                println!("{}\t{target}\t{}", row.name, row.habits.has_extended_calls);
            }
        }
        Task::Cost { card, args } => cost::run(&set_up(&card)?, &args)?,
        Task::Diff { card, seed, operations, flip } => {
            diff::run(&set_up(&card)?, seed, operations, flip)?
        }
    }
    Ok(())
}
