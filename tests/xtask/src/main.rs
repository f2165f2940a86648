//! Rigs and measurements that need QEMU or C.

mod debian;
mod qemu;
mod rig;
mod workspace;

use clap::Parser;

/// Rigs and measurements that need QEMU or C. What they fetch and build stays under `target/`.
#[derive(Debug, Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Boot a stock Linux guest with software cards, and run checks in it
    Rig(rig::Args),
}

fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Rig(args) => rig::run(&args),
    }
}
