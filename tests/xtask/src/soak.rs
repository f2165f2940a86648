//! The long run of the simulation in `tests/sim`, optimised.

use anyhow::Result;
use xshell::cmd;

use crate::workspace;

/// The simulation has its own options, and its own help.
#[derive(Debug, clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    options: Vec<String>,
}

pub fn run(Args { options }: &Args) -> Result<()> {
    let (sh, cargo) = (workspace::shell()?, env!("CARGO"));
    let which = ["--quiet", "--profile=soak", "--package=bareverbs-sim"];
    if options.is_empty() {
        cmd!(sh, "{cargo} test {which...} --test=stores").quiet().run()?;
    }
    Ok(cmd!(sh, "{cargo} run {which...} -- {options...}").quiet().run()?)
}
