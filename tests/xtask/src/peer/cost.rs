//! `cargo xtask cost`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::chart::{self, Panel};
use super::{Choice, Peer};
use crate::workspace;

/// Counts are the same in every round but for ring wraps, so a few are enough.
const COUNTED_ROUNDS: &str = "16";
/// The one case that is reported, and is not part of the means.
const EXTRA_CASE: &str = "mixed16";
/// How many times fewer instructions than C: the means of both levels, and any one raw case.
const RAW_TARGET: f64 = 2.5;
const SAFE_TARGET: f64 = 2.0;
const CASE_TARGET: f64 = 1.4;
/// How many times dearer a completion may be among any number of queue pairs than among two.
const GROWTH_TARGET: f64 = 1.1;
/// How many times less time than C, at the raw level.
const TIME_TARGET: f64 = 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Level {
    Raw,
    Safe,
    /// libibverbs
    C,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Print one level's rows alone: family, case, instructions and nanoseconds
    #[arg(long)]
    tsv: bool,
    /// The level for --tsv
    #[arg(long, value_enum, ignore_case = true, default_value = "raw", requires = "tsv")]
    level: Level,
    /// How many bursts of 256 are timed. The fastest counts
    #[arg(long, default_value_t = 4000, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Measure a completion's cost among 1 to 10,000 queue pairs instead
    #[arg(long)]
    queues: bool,
    /// Also draw the instructions as a chart, in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Fail if a target for instructions is missed. Time depends on the machine, and never fails
    #[arg(long, conflicts_with = "tsv")]
    check: bool,
}

/// The cost of one operation.
struct Row {
    level: Level,
    case: String,
    instructions: f64,
    nanoseconds: f64,
}

fn measure(peer: &Peer, card: &str, args: &Args) -> Result<Vec<Row>> {
    let cost = |wrapper: &[&str], rounds: &str| {
        let command = peer.command(wrapper).args(["cost", card, "--rounds", rounds]);
        command.args(args.queues.then_some("--queues")).read()
    };
    let timed = cost(&[], &args.rounds.to_string())?;
    let counts = workspace::target().join("peer").join(card);
    peer.sh.remove_path(&counts)?;
    let file = peer.sh.create_dir(&counts)?.join("callgrind.out").display().to_string();
    let output = format!("--callgrind-out-file={file}");
    let callgrind = [
        "valgrind",
        "-q",
        "--tool=callgrind",
        "--toggle-collect=measured",
        "--dump-after=case_ended",
        &output,
    ];
    let counted = cost(&callgrind, COUNTED_ROUNDS).context("counting needs valgrind")?;

    let row = |((timed, counted), dump): ((&str, &str), u32)| -> Option<Row> {
        let [timed, counted] = [timed, counted].map(|line| line.split('\t').collect::<Vec<_>>());
        let ([level, case, _, nanoseconds], [_, _, operations, _]) = (&timed[..], &counted[..])
        else {
            return None;
        };
        let dump = peer.sh.read_file(format!("{file}.{dump}")).ok()?;
        let total: f64 =
            dump.lines().find_map(|line| line.strip_prefix("totals:"))?.trim().parse().ok()?;
        let instructions = total / operations.parse::<f64>().ok()?;
        Some(Row {
            level: Level::from_str(level, true).ok()?,
            case: case.to_string(),
            instructions,
            nanoseconds: nanoseconds.parse().ok()?,
        })
    };
    let rows: Option<Vec<_>> = timed.lines().zip(counted.lines()).zip(1..).map(row).collect();
    rows.filter(|rows| rows.iter().all(|row| row.instructions > 0.0))
        .context("callgrind's counts cannot be read")
}

/// Prints the table of one figure, and returns each level's mean and least ratio to C.
fn table(rows: &[Row], title: &str, decimals: usize, figure: fn(&Row) -> f64) -> [(f64, f64); 2] {
    let of = |level| rows.iter().filter(move |row| row.level == level);
    let cases: Vec<_> = of(Level::C).map(|row| row.case.as_str()).collect();
    println!(
        "| {title} | {} | against C |\n|{}",
        cases.join(" | "),
        "---|".repeat(cases.len() + 2)
    );
    let line = |name: &str, level| {
        let ratios: Vec<_> = of(Level::C)
            .zip(of(level))
            .filter(|(c, _)| c.case != EXTRA_CASE)
            .map(|(c, ours)| figure(c) / figure(ours))
            .collect();
        let mean = ratios.iter().product::<f64>().powf(1.0 / ratios.len() as f64);
        let figures: Vec<_> = of(level).map(|row| format!("{:.decimals$}", figure(row))).collect();
        println!("| {name} | {} | {mean:.2}x |", figures.join(" | "));
        (mean, ratios.into_iter().fold(f64::INFINITY, f64::min))
    };
    line("libibverbs", Level::C);
    let ratios = [line("raw", Level::Raw), line("safe", Level::Safe)];
    println!();
    ratios
}

/// Each case has a row for C, for the raw level and for the safe one, in that order.
fn panel(card: &str, rows: &[Row]) -> Panel {
    let group = |rows: &[Row; 3]| (rows[0].case.clone(), rows.each_ref().map(|it| it.instructions));
    Panel { title: card.into(), groups: rows.as_chunks().0.iter().map(group).collect() }
}

/// Says how a completion's instructions grow with the queue pairs, and whether that meets the target.
fn is_flat(card: &str, rows: &[Row]) -> bool {
    let growth = |level| {
        let ours = || rows.iter().filter(move |row| row.level == level);
        let two = ours().find(|row| row.case == "2").map_or(f64::NAN, |row| row.instructions);
        ours().map(|row| row.instructions).fold(0.0, f64::max) / two
    };
    let growth = growth(Level::Raw).max(growth(Level::Safe));
    let verdict = if growth <= GROWTH_TARGET { "met" } else { "MISSED" };
    println!("{card}, the dearest against two: {growth:.2}x, target {GROWTH_TARGET}x: {verdict}\n");
    growth <= GROWTH_TARGET
}

pub fn run(args: &Args) -> Result<()> {
    let peer = Peer::build(&args.choice, true)?;
    if args.tsv {
        println!("family\tcase\tinstructions\tns");
    }
    let (mut all_met, mut panels) = (true, Vec::new());
    for card in &peer.cards {
        let rows = measure(&peer, card, args)?;
        panels.push(panel(card, &rows));
        if args.tsv {
            for row in rows.iter().filter(|row| row.level == args.level && row.case != EXTRA_CASE) {
                println!("{card}\t{}\t{:.1}\t{:.1}", row.case, row.instructions, row.nanoseconds);
            }
            continue;
        }
        let [(raw, least), (safe, _)] =
            table(&rows, &format!("{card}, instructions"), 0, |row| row.instructions);
        let [(time, _), _] =
            table(&rows, &format!("{card}, nanoseconds"), 1, |row| row.nanoseconds);
        if args.queues {
            all_met &= is_flat(card, &rows);
            continue;
        }
        let judge = |what: &str, ratio: f64, target: f64| {
            println!(
                "{card}, {what}: {ratio:.2}x, target {target}x: {}",
                if ratio >= target { "met" } else { "MISSED" }
            );
            ratio >= target
        };
        all_met &= judge("raw instructions", raw, RAW_TARGET);
        all_met &= judge("worst raw case", least, CASE_TARGET);
        all_met &= judge("safe instructions", safe, SAFE_TARGET);
        judge("raw time", time, TIME_TARGET);
        println!();
    }
    if let Some(file) = &args.chart {
        let title = "Instructions for one request or completion (fewer is better)";
        std::fs::write(file, chart::draw(title, &panels)?)?;
    }
    ensure!(all_met || !args.check, "a target for instructions was missed");
    Ok(())
}
