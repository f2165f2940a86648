//! Rigs and measurements that need QEMU or C.

mod debian;
mod qemu;
mod rig;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Rigs and measurements that need QEMU or C. What they fetch and build stays under `target/`.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Boot a stock Linux guest with software cards, and run checks in it
    Rig(rig::Args),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Rig(args) => rig::run(&args),
    };
    result
        .inspect_err(|error| eprintln!("error: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
