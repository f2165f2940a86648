//! `cargo xtask rig`: a stock Linux guest with software cards, and the checks that run in it.
//!
//! [`table`] says what to boot and run. The guest's side is in `tests/guest`.

pub mod console;
mod guest;
mod image;
mod judge;
mod kernel;
pub mod plan;
mod programs;
pub mod server;
mod table;

use std::collections::HashSet;
use std::num::NonZeroUsize;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::ValueEnum;

pub use guest::{Guest, Show};
use image::Image;
use kernel::Kernel;
use plan::{Boot, Check};
pub use programs::Programs;
pub use table::boots;

/// The command line of `cargo xtask rig`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Checks to run, each by any words of its name: `mlx4`, `rc`, `newest/mlx4/intx` [default: all]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// The kernels to boot, with commas between them [default: all]
    #[arg(long, short, value_delimiter = ',')]
    kernel: Vec<Kernel>,
    /// How many guests run side by side
    #[arg(long, short, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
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
                println!("{:52} {mark:5} {}", boot.name_of(check), check.command);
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
    }
    let programs = Programs::build(&boots, args.release)?;
    if args.shell {
        return Guest::prepare(&boots[0], &programs)?.interact();
    }
    for &kernel in Kernel::value_variants() {
        if boots.iter().any(|boot| boot.kernel == kernel) {
            println!("The {kernel} kernel is {}.", Image::get(kernel)?.release()?);
        }
    }

    let started = Instant::now();
    let show = Show { console: args.verbose, output: args.run.is_some() };
    let failed = side_by_side(&boots, args.jobs, |boot| {
        Guest::prepare(boot, &programs).and_then(|guest| guest.check(show)).unwrap_or_else(
            |error| {
                println!("FAIL {}/{}: {error:#}", boot.kernel, boot.name);
                boot.checks.iter().map(|check| boot.name_of(check)).collect()
            },
        )
    });
    let total: usize = boots.iter().map(|boot| boot.checks.len()).sum();
    ensure!(failed.is_empty(), "these did not pass: {}", failed.join(" "));
    println!("All {total} checks passed in {} s.", started.elapsed().as_secs());
    Ok(())
}

/// Runs `check` on each boot, `jobs` at a time, and gathers the names that it returns.
fn side_by_side(
    boots: &[Boot],
    jobs: NonZeroUsize,
    check: impl Fn(&Boot) -> Vec<String> + Sync,
) -> Vec<String> {
    let waiting = Mutex::new(boots.iter());
    let next = || waiting.lock().expect("no job panics with the lock").next();
    let job = || std::iter::from_fn(next).flat_map(&check).collect::<Vec<_>>();
    thread::scope(|scope| {
        let jobs: Vec<_> = (0..jobs.get().min(boots.len())).map(|_| scope.spawn(job)).collect();
        jobs.into_iter().flat_map(|job| job.join().expect("no job panics")).collect()
    })
}

/// The table, cut down to what the command line names.
fn choose(args: &Args) -> Result<Vec<Boot>> {
    let mut boots = table::boots();
    boots.retain(|boot| args.kernel.is_empty() || args.kernel.contains(&boot.kernel));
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

/// The names that `pattern` spells out, with or without their kernel, or else those that have each
/// of its words.
fn find<'a>(pattern: &str, names: &'a [String]) -> Vec<&'a String> {
    let spells = |name: &str| name.eq_ignore_ascii_case(pattern);
    let is_whole =
        |name: &&String| spells(name) || name.split_once('/').is_some_and(|(_, rest)| spells(rest));
    if names.iter().any(|name| is_whole(&name)) {
        return names.iter().filter(is_whole).collect();
    }
    let has = |name: &str, word| name.split('/').any(|part| part.eq_ignore_ascii_case(word));
    names.iter().filter(|name| pattern.split_terminator('/').all(|word| has(name, word))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_a_whole_name_or_whole_words() {
        let names = ["k/a/rc", "k/a/intx/rc", "k/a/intx/rc-events", "k/b/rc", "l/a/rc"];
        let names = names.map(String::from);
        assert_eq!(find("K/A/RC", &names), ["k/a/rc"]);
        assert_eq!(find("a/rc", &names), ["k/a/rc", "l/a/rc"]);
        assert_eq!(find("rc/a/k/", &names), ["k/a/rc", "k/a/intx/rc"]);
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
