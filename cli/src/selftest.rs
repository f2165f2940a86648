//! `bareverbs selftest`: the verbs checks on one card, and a report that its owner can send.

use std::fmt;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bareverbs::{Device, Profile};
use bareverbs_tests::{Check, Verdict};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::Value;

use crate::cards::{self, Card, Links};
use crate::info;
use crate::lab::{self, WithStrikes};
use crate::numbers;
use crate::output::{Output, printable};
use crate::report::{self, Like, Recording};
use crate::trace::Trace;

/// Each check waits a minute for a silent card, so this many in a row end the run.
const MOST_UNANSWERED: usize = 3;
/// The characters of a failure that are kept. One can hold two whole buffers.
const MOST_DETAIL: usize = 400;

/// Starts the detail of a check that is unsupported because of the kernel, not of the card.
const KERNEL: &str = "on this kernel, ";

/// The command line of `bareverbs selftest`.
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Run only the checks whose names have one of these in them
    #[arg(value_name = "WORDS")]
    only: Vec<String>,
    /// A model, a kernel name (mlx4_0), a GUID, or vfio: and a PCI address
    #[arg(short, long, alias = "ib-dev", default_value = cards::default())]
    device: String,
    /// A second card on the same network, for the other end [default: loopback]
    #[arg(long, value_name = "DEVICE")]
    peer: Option<String>,
    /// The port of each card [default: 1]
    #[arg(short, long, value_name = "N", value_parser = numbers::port)]
    ib_port: Option<u8>,
    #[command(flatten)]
    links: Links,
    /// Write all that we need for a bug report to this file, even if the card does not open
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Test a software card that has the figures of the card in such a file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["device", "peer"])]
    like: Option<PathBuf>,
    /// Leave out the checks whose names have this in them. Repeat it for more
    #[arg(long, value_name = "WORDS")]
    skip: Vec<String>,
    /// Also run the checks with over 65,536 messages or thousands of queue pairs
    #[arg(long)]
    long: bool,
    /// Show the driver's log on standard error, and how each check ended
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    lab: lab::Args,
}

#[derive(Debug, Serialize)]
pub struct Report {
    version: &'static str,
    os: &'static str,
    arch: &'static str,
    card: info::Report,
    peer: Option<info::Report>,
    port: u8,
    passed: usize,
    unsupported: usize,
    failed: usize,
    not_run: usize,
    seconds: f64,
    checks: Vec<Row>,
}

#[derive(Debug, Serialize)]
struct Row {
    name: String,
    outcome: Outcome,
    detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Passed,
    Unsupported,
    Failed,
    NotRun,
}

/// Prints the report, and then fails if a check did.
pub fn run(args: &Args, output: Output) -> Result<()> {
    let checks = choose(args)?;
    let like = args.like.as_deref().map(Like::read).transpose()?;
    if let Some(path) = &args.report {
        // Better now than after the checks.
        std::fs::File::options()
            .append(true)
            .create(true)
            .open(path)
            .with_context(|| format!("cannot write {path:?}"))?;
    }
    let names: Vec<_> = match &like {
        Some(like) => vec![like.card.model().name(); 1 + usize::from(like.has_peer)],
        None => [&args.device].into_iter().chain(&args.peer).map(String::as_str).collect(),
    };
    let (recording, profile, mut found) =
        (Recording::default(), args.links.of(Profile::new()), Value::Null);
    let port = args.ib_port.or(like.as_ref().map(|it| it.port)).unwrap_or(1);
    let outcome: Result<WithStrikes<_>> = args.lab.run(&names, names.len(), |fabric| {
        let mut open = |(index, &name): (usize, &&str)| {
            let is_reported = index == 0 && args.report.is_some();
            let trace =
                if is_reported { Trace::for_report(recording.clone()) } else { Trace::default() };
            let card = match &like {
                Some(like) => Card::build_with(fabric, (name.into(), like.card), &trace, &profile),
                None => Card::open_with(name, fabric, &trace, &profile),
            }?;
            // A port that stays down is worth a report too.
            let waited = card.wait_for_port(port, output);
            let info = info::describe(&card).map(info::Report::without_addresses);
            if let (true, Ok(info)) = (is_reported, &info) {
                found = serde_json::to_value(info)?;
            }
            waited.and(info).map(|info| (card, info))
        };
        let cards = names.iter().enumerate().map(&mut open).collect::<Result<_>>()?;
        test(args, &checks, cards, port)
    });
    if let Some(path) = &args.report {
        let told = outcome.as_ref().map_err(|error| format!("{error:#}"));
        report::write(path, port, &found, told.map(|it| serde_json::json!(it)), &recording)?;
        output.note(format_args!("The report is in {path:?}"))?;
    }
    let report = outcome?;
    output.report(&report)?;
    let failed = report.report.failed;
    ensure!(failed == 0, "{failed} of {} checks failed", checks.len());
    Ok(())
}

fn choose(args: &Args) -> Result<Vec<Check>> {
    let has = |check: &Check, words: &String| {
        check.name().contains(&words.trim().to_ascii_lowercase().replace([' ', '-'], "_"))
    };
    let mut checks = Check::all();
    for words in args.only.iter().chain(&args.skip) {
        ensure!(checks.iter().any(|check| has(check, words)), "no check has {words:?} in its name");
    }
    checks.retain(|check| {
        (args.long || !check.is_long())
            && (args.only.is_empty() || args.only.iter().any(|words| has(check, words)))
            && !args.skip.iter().any(|words| has(check, words))
    });
    ensure!(!checks.is_empty(), "no check is left: they are all skipped, or need --long");
    Ok(checks)
}

fn test(
    args: &Args,
    checks: &[Check],
    cards: Vec<(Card, info::Report)>,
    port: u8,
) -> Result<Report> {
    let mut cards = cards.into_iter();
    let ((near, card), (far, peer)) =
        (cards.next().context("there is no card")?, cards.next().unzip());
    let far = far.as_ref().unwrap_or(&near);
    let devices: [&Device; 2] = [&near.device, &far.device];

    let style = ProgressStyle::with_template("{bar:20} {pos}/{len} {wide_msg}")?;
    let bar = ProgressBar::new(checks.len() as u64)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    let (start, mut unanswered) = (Instant::now(), 0);
    let mut judge = |check: &Check| {
        if unanswered == MOST_UNANSWERED {
            return (Outcome::NotRun, None);
        }
        bar.set_message(check.name().to_owned());
        let verdict = check.run(devices, port);
        bar.inc(1);
        unanswered = if matches!(verdict, Verdict::Unanswered(_)) { unanswered + 1 } else { 0 };
        match (near.check().and(far.check()), verdict) {
            (Err(violation), _) => (Outcome::Failed, Some(violation.to_string())),
            (_, Verdict::Passed) => (Outcome::Passed, None),
            (_, Verdict::Unsupported(feature)) => (Outcome::Unsupported, Some(feature.to_string())),
            (_, Verdict::KernelLacks(why)) => {
                (Outcome::Unsupported, Some(format!("{KERNEL}{why}")))
            }
            (_, Verdict::Failed(why) | Verdict::Unanswered(why)) => (Outcome::Failed, Some(why)),
            (_, other) => (Outcome::Failed, Some(format!("{other:?}"))),
        }
    };
    let row = |check: &Check| {
        let began = Instant::now();
        let (outcome, detail) = judge(check);
        if args.verbose {
            let seconds = began.elapsed().as_secs_f32();
            bar.suspend(|| {
                eprintln!("{seconds:5.1} s {:11} {}", format!("{outcome:?}"), check.name())
            });
        }
        let detail = detail.map(|text| text.chars().take(MOST_DETAIL).collect());
        Row { name: check.name().into(), outcome, detail }
    };
    let checks: Vec<_> = checks.iter().map(row).collect();
    let count = |outcome| checks.iter().filter(|row| row.outcome == outcome).count();
    Ok(Report {
        version: env!("CARGO_PKG_VERSION"),
        os: std::env::consts::OS,
        arch: std::env::consts::ARCH,
        card,
        peer,
        port,
        passed: count(Outcome::Passed),
        unsupported: count(Outcome::Unsupported),
        failed: count(Outcome::Failed),
        not_run: count(Outcome::NotRun),
        seconds: start.elapsed().as_secs_f64(),
        checks,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, os, arch, card, port, passed, unsupported, failed, seconds, .. } = self;
        let ends = if self.peer.is_some() { "between two cards" } else { "in loopback" };
        writeln!(f, "bareverbs {version} on {os} {arch}: port {port}, {ends}\n\n{card}")?;
        self.peer.iter().try_for_each(|peer| writeln!(f, "{peer}"))?;

        let details = |outcome| {
            let rows = self.checks.iter().filter(move |row| row.outcome == outcome);
            rows.map(|row| (&row.name, row.detail.as_deref().unwrap_or_default()))
        };
        for (name, detail) in details(Outcome::Failed) {
            writeln!(f, "FAILED {name}")?;
            detail.lines().try_for_each(|line| writeln!(f, "    {}", printable(line.trim())))?;
        }
        let mut lacking: Vec<_> = details(Outcome::Unsupported).map(|(_, what)| what).collect();
        lacking.sort_unstable();
        for same in lacking.chunk_by(|a, b| a == b) {
            let (what, count) = (same[0], same.len());
            match what.starts_with(KERNEL) {
                true => writeln!(f, "Unsupported: {what} ({count})")?,
                false => writeln!(f, "Not offered, and rightly refused: {what} ({count})")?,
            }
        }
        if self.not_run != 0 {
            writeln!(f, "{} were not run, because the card no longer answered.", self.not_run)?;
        }
        write!(f, "{passed} passed, {unsupported} unsupported, {failed} failed, in {seconds:.1} s")
    }
}
