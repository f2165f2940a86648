//! The `bareverbs` command.

#[cfg(target_os = "linux")]
mod serve;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// List, test, measure and serve RDMA cards
#[derive(Debug, Parser)]
#[command(name = "bareverbs", version)]
struct Cli {
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Serve software cards to QEMU over vfio-user
    #[cfg(target_os = "linux")]
    Serve(serve::Args),
}

fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> anyhow::Result<()> {
    match cli.command {
        #[cfg(target_os = "linux")]
        Command::Serve(args) => serve::run(&args, cli.json),
    }
}
