//! `cargo xtask rig`: a stock Linux guest with software cards, and the checks that run in it.
//!
//! [`table`] says what to boot and run. The guest's side is in `tests/guest`.

pub mod console;
mod guest;
mod image;
mod judge;
pub mod plan;
pub mod server;
mod table;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

pub use guest::{Guest, Show};
use plan::{Boot, Check};

/// The command line of `cargo xtask rig`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Checks to run, each by any words of its name: `mlx4`, `rc`, `mlx4/intx/rc` [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// List the checks instead of running them
    #[arg(long, group = "mode")]
    list: bool,
    /// Run only a few checks of each family and adapter
    #[arg(long)]
    quick: bool,
    /// Give a prompt in the guest of the first chosen check
    #[arg(long, group = "mode")]
    shell: bool,
    /// Run this bash command instead, in the guest of the first chosen check, and show its output
    #[arg(long, group = "mode", value_name = "COMMAND")]
    run: Option<String>,
    /// With --shell or --run, leave the drivers unloaded; `up` loads them
    #[arg(long, requires = "mode")]
    bare: bool,
    /// Give each check this long instead of its own limit
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<u32>,
    /// Show the kernel's console and the server's log as they come
    #[arg(long, short)]
    verbose: bool,
    /// Optimise the server and our programs in the guest
    #[arg(long)]
    release: bool,
}

/// Does what the command line asks.
pub fn run(args: &Args) -> Result<()> {
    let mut boots = choose(args)?;
    if args.list {
        for boot in &boots {
            for check in &boot.checks {
                let mark = if is_quick(&boot.name_of(check)) { "quick" } else { "" };
                println!("{:44} {mark:5} {}", boot.name_of(check), check.command);
            }
        }
        return Ok(());
    }
    if args.shell || args.run.is_some() {
        boots.truncate(1);
        boots[0].checks.truncate(1);
        let check = &mut boots[0].checks[0];
        *check = Check { name: "run".into(), needs_drivers: !args.bare, ..check.clone() };
        check.command = args.run.clone().unwrap_or_else(|| "prompt".into());
        if args.shell {
            return Guest::prepare(&boots[0], args.release)?.interact();
        }
    }

    let started = Instant::now();
    let mut failed = Vec::new();
    for boot in &boots {
        let show = Show { console: args.verbose, output: args.run.is_some() };
        failed.extend(Guest::prepare(boot, args.release)?.check(show)?);
    }
    let total: usize = boots.iter().map(|boot| boot.checks.len()).sum();
    ensure!(failed.is_empty(), "these did not pass: {}", failed.join(" "));
    println!("All {total} checks passed in {} s.", started.elapsed().as_secs());
    Ok(())
}

/// The table, cut down to what the command line names.
fn choose(args: &Args) -> Result<Vec<Boot>> {
    let mut boots = table::boots();
    let all: Vec<_> = boots.iter().flat_map(|b| b.checks.iter().map(|c| b.name_of(c))).collect();
    let mut named = HashSet::new();
    for pattern in &args.names {
        let found = find(pattern, &all);
        ensure!(
            !found.is_empty(),
            "no check is called {pattern:?}: `cargo xtask rig --list` names them"
        );
        named.extend(found);
    }
    for boot in &mut boots {
        let mut checks = std::mem::take(&mut boot.checks);
        checks.retain(|check| {
            let wanted = args.names.is_empty() || named.contains(&boot.name_of(check));
            wanted && (!args.quick || is_quick(&boot.name_of(check)))
        });
        if let Some(seconds) = args.timeout {
            checks.iter_mut().for_each(|check| check.timeout = Duration::from_secs(seconds.into()));
        }
        boot.checks = checks;
    }
    boots.retain(|boot| !boot.checks.is_empty());
    ensure!(!boots.is_empty(), "none of those checks is quick");
    Ok(boots)
}

fn is_quick(name: &str) -> bool {
    table::QUICK.contains(&name)
}

/// The name that `pattern` spells out, or else those that have each of its words.
fn find<'a>(pattern: &str, names: &'a [String]) -> Vec<&'a String> {
    if let Some(name) = names.iter().find(|name| name.eq_ignore_ascii_case(pattern)) {
        return vec![name];
    }
    let has = |name: &str, word| name.split('/').any(|part| part.eq_ignore_ascii_case(word));
    names.iter().filter(|name| pattern.split_terminator('/').all(|word| has(name, word))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_a_whole_name_or_whole_words() {
        let names = ["a/rc", "a/intx/rc", "a/intx/rc-events", "b/rc"].map(String::from);
        assert_eq!(find("A/RC", &names), ["a/rc"]);
        assert_eq!(find("rc/a/", &names), ["a/rc", "a/intx/rc"]);
        assert!(find("b/intx", &names).is_empty());
    }

    #[test]
    fn no_two_checks_share_a_name_and_each_quick_one_exists() {
        let mut names = HashSet::new();
        for boot in table::boots() {
            for check in &boot.checks {
                assert!(names.insert(boot.name_of(check)), "{}", boot.name_of(check));
            }
        }
        table::QUICK.iter().for_each(|&name| assert!(names.contains(name), "{name}"));
    }
}
