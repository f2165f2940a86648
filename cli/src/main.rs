//! The `bareverbs` command.

mod bench;
mod buffers;
mod cards;
mod decode;
mod devices;
mod failure;
mod info;
mod lab;
#[cfg(target_os = "linux")]
mod libraries;
mod link;
mod logger;
mod messenger;
mod numbers;
mod output;
mod pingpong;
mod report;
mod route;
mod rping;
#[cfg(target_os = "linux")]
mod run;
mod selftest;
#[cfg(target_os = "linux")]
mod serve;
#[cfg(target_os = "linux")]
mod servicing;
mod site;
#[cfg(test)]
mod testing;
mod trace;
mod usage;
mod watch;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use output::Output;

/// The command line was wrong.
const USAGE: u8 = 2;
/// Nobody reads the output any more. A shell reports the same for a program that SIGPIPE ended.
const CLOSED_PIPE: u8 = 141;

/// List, test, measure and serve RDMA cards
#[derive(Debug, Parser)]
#[command(name = "bareverbs", version)]
struct Cli {
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
    /// Show the driver's log on standard error: each step of bring-up, refused command and event
    #[arg(long, global = true)]
    verbose: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// List this machine's cards, and the software models
    Devices,
    /// Show what a card is, what it can do, and the state of its ports
    Info(info::Args),
    /// Show a card's bytes field by field, or a trace as a timeline
    Decode(decode::Args),
    /// Bounce messages between two ends, and check every byte
    Pingpong(pingpong::Args),
    /// Ping a peer that is found by its address, as librdmacm's rping does
    Rping(rping::Args),
    /// Measure message rate, bandwidth and latency
    Bench(bench::Args),
    /// Run the verbs checks on a card, and print a report to send us
    Selftest(selftest::Args),
    /// Print a script with which a shell completes these commands and their flags
    Completions {
        /// The shell
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Run a program and its children on one fabric of software cards
    #[cfg(target_os = "linux")]
    Run(run::Args),
    /// Serve software cards to QEMU over vfio-user
    #[cfg(target_os = "linux")]
    Serve(serve::Args),
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return refuse(&error),
    };
    let error = match run(cli) {
        Ok(status) => return status,
        Err(error) => error,
    };
    // Only a write to standard output fails with no words of ours around it.
    let bare = error.chain().next().and_then(|first| first.downcast_ref::<io::Error>());
    if bare.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return CLOSED_PIPE.into();
    }
    output::complain(&format!("error: {error:#}"));
    ExitCode::FAILURE
}

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    logger::start(cli.verbose);
    let output = Output::new(cli.json);
    match cli.command {
        Command::Devices => output.report(&devices::list()?),
        Command::Info(args) => output.report(&info::query(&args)?),
        Command::Decode(args) => decode::run(&args, cli.json),
        Command::Pingpong(args) => output.report(&pingpong::run(&args, output)?),
        Command::Rping(args) => output.report(&rping::run(&args, output)?),
        Command::Bench(args) => output.report(&bench::run(&args, output)?),
        Command::Selftest(args) => selftest::run(&args, output),
        Command::Completions { shell } => {
            // The generator panics if its output fails.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "bareverbs", &mut script);
            Ok(io::stdout().write_all(&script)?)
        }
        #[cfg(target_os = "linux")]
        Command::Serve(args) => serve::run(&args, cli.json),
        #[cfg(target_os = "linux")]
        Command::Run(args) => return run::run(&args),
    }?;
    Ok(ExitCode::SUCCESS)
}

/// Prints the help that was asked for, or what is wrong with the command line on one line.
fn refuse(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let mut arguments = std::env::args_os().skip(1).map(|it| it.to_string_lossy().into_owned());
    let command = arguments.find(|it| !it.starts_with('-')).unwrap_or_default();
    output::complain(&usage::explain(error, &command));
    USAGE.into()
}
