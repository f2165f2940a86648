//! `cargo xtask streams`: what a message costs in `bareverbs-tokio`, and a race with rust-rdma-io.

use std::collections::BTreeMap;
use std::slice;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use super::callgrind;
use crate::rig::plan::{Boot, Check, check};
use crate::rig::{Guest, Programs, Show};
use crate::{rdma_core, workspace};

const TARGET: f64 = 400.0;
/// That is missed, so this keeps the figure from growing.
const MOST: f64 = 1200.0;
const CASES: [&str; 3] = ["64 bytes, inline", "256 bytes, copied", "a message, with no copy"];

/// Whether a function is where a post or a poll enters the core.
fn is_verb(function: &str) -> bool {
    ["bareverbs::verbs::post::", "bareverbs::verbs::cq::"].iter().any(|it| function.starts_with(it))
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Also run our stream and rust-rdma-io's on Soft-RoCE, in one boot of the guest
    #[arg(long)]
    race: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let (sh, program) = (
        workspace::shell()?,
        workspace::build(&["bench", "--no-run", "-p", "bareverbs-tokio", "--bench=streams"])?,
    );
    let profiles = callgrind::run_with("streams", |valgrind| {
        cmd!(sh, "env {valgrind...} {program} --instructions").quiet()
    })?;
    ensure!(profiles.len() == CASES.len(), "the benchmark has other cases");
    println!("Instructions to send and to receive one message, beyond its posts and polls:");
    for (case, profile) in CASES.iter().zip(&profiles) {
        let (instructions, reached) = profile.beyond(is_verb)?;
        println!("{instructions:7.0}  {case}");
        ensure!(!reached.iter().any(|it| it.ends_with("alloc")), "that allocates");
        ensure!(instructions <= MOST, "it used to take under {MOST}");
        if instructions > TARGET {
            println!("         MISSED: the target is {TARGET}");
        }
    }
    if args.race { race() } else { Ok(()) }
}

fn race() -> Result<()> {
    let (sh, prefix, cargo) = (workspace::shell()?, rdma_core::fetch()?, env!("CARGO"));
    let built = workspace::target().join("streams");
    cmd!(sh, "{cargo} build --quiet --release --manifest-path tests/streams/Cargo.toml --target-dir {built}")
        .env("CFLAGS", format!("-I{}", prefix.join("include").display()))
        .env("LIBRARY_PATH", prefix.join("lib"))
        .run()?;
    // One of the other crate's transports overruns its CQ.
    let expected = vec!["rxe_cq_post"];
    let checks = vec![Check {
        timeout: Duration::from_secs(1800),
        expected,
        ..check("race", "stream_race")
    }];
    let boot = Boot { name: "streams".into(), family: "rxe", checks, ..Boot::default() };
    let guest = Guest::prepare(&boot, &Programs::build(slice::from_ref(&boot), true)?)?;
    sh.copy_file(built.join("release/stream-race"), boot.folder().join("bin"))?;
    ensure!(guest.check(Show::default())?.is_empty(), "the race did not finish");

    let (log, mut turns) =
        (sh.read_file(boot.folder().join("race.log"))?, BTreeMap::<_, Vec<(f64, f64)>>::new());
    for mut words in
        log.lines().filter_map(|line| line.strip_prefix("raced ")).map(str::split_whitespace)
    {
        let figures = turns.entry(words.next().context("a line has no stack")?).or_default();
        figures.extend(
            words
                .next()
                .and_then(|it| it.parse().ok())
                .zip(words.next().and_then(|it| it.parse().ok())),
        );
    }
    let medians = |figures: &[(f64, f64)]| {
        let (mut trips, mut rates): (Vec<_>, Vec<_>) = figures.iter().copied().unzip();
        [&mut trips, &mut rates].into_iter().for_each(|it| it.sort_by(f64::total_cmp));
        trips.get(trips.len() / 2).copied().zip(rates.get(rates.len() / 2).copied())
    };
    let ours =
        turns.get("bareverbs").and_then(|it| medians(it)).context("our stream has failed")?;
    println!("{:15} round trip, us   MB/s   times faster that ours is   turns that ended", "");
    for (stack, figures) in &turns {
        let (trip, rate) = medians(figures).unwrap_or((f64::NAN, f64::NAN));
        println!(
            "{stack:15} {trip:14.0} {rate:6.1} {:14.2} and {:.2} {:14}",
            trip / ours.0,
            ours.1 / rate,
            figures.len()
        );
    }
    Ok(())
}
