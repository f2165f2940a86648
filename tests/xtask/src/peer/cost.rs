//! `cargo xtask cost`.

use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use super::chart::{self, Panel};
use super::{Card, Choice, Peer, callgrind};
use crate::workspace;

/// The cases of every mean and target.
const NINE: [&str; 9] =
    ["write", "inline", "write16", "recv", "poll1", "poll16", "idle", "mixed16", "srq16"];
/// A whole request and reply, which is reported beside them.
const REPLY: &str = "reply";
const QUEUES: [&str; 6] = ["1", "2", "10", "100", "1000", "10000"];
/// Among more QPs than this, polls are only timed: valgrind takes minutes to map so many rings.
const MOST_COUNTED_QPS: u32 = 100;

// Each card has its own target for the mean of the raw level's instructions.
/// The cards that miss it, each with the figure that `--check` keeps it from falling below.
const SHORT_OF_TARGET: [(&str, f64); 1] = [("mlx5", 2.05)];
/// How many times fewer instructions than C the raw level takes in its worst case.
const CASE_TARGET: f64 = 1.5;
/// How many times the raw level's instructions the safe level may take, in the mean.
const SAFE_LIMIT: f64 = 1.15;
/// How many times less time than C the raw level takes, in the mean.
const TIME_TARGET: f64 = 3.0;
/// The share of C's time that the raw level may take to poll among the most QPs.
const QUEUES_LIMIT: f64 = 2.0 / 3.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Level {
    /// libibverbs, in each case by the fastest of the ways that it has for the card
    C,
    /// C's `ibv_wr_*` and `ibv_start_poll`, and the same with no locks. They run whenever C does.
    #[value(skip)]
    Extended,
    #[value(skip)]
    Unlocked,
    Raw,
    Safe,
}

impl Level {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    fn title(self) -> String {
        match self {
            Self::C => "libibverbs".into(),
            Self::Extended => "libibverbs, extended calls".into(),
            Self::Unlocked => "the same with no locks".into(),
            _ => self.name(),
        }
    }

    fn ways(self, card: &Card) -> Vec<Self> {
        match self {
            Self::C if card.has_extended_calls => vec![Self::C, Self::Extended, Self::Unlocked],
            _ => vec![self],
        }
    }
}

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,
    /// Run only these cases. A number is a poll among that many QPs
    #[arg(long = "case", value_name = "CASE", value_delimiter = ',')]
    cases: Vec<String>,
    /// Run only these levels [default: all, or raw with --tsv]
    #[arg(long = "level", value_name = "LEVEL", value_delimiter = ',', ignore_case = true)]
    levels: Vec<Level>,
    /// Poll among 1 to 10,000 QPs instead
    #[arg(long, conflicts_with = "cases")]
    queues: bool,
    /// Only count instructions
    #[arg(long)]
    no_time: bool,
    /// How many bursts of 256 are timed
    #[arg(long, default_value_t = 400, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Print one level's rows alone: family, case, instructions and nanoseconds
    #[arg(long, conflicts_with = "no_time")]
    tsv: bool,
    /// Also list each instruction that ran, with how often it does in one operation
    #[arg(long, requires = "cases", conflicts_with = "tsv")]
    annotate: bool,
    /// Also draw the instructions as a chart, in this SVG file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["levels", "tsv"])]
    chart: Option<PathBuf>,
    /// Compare our own libibverbs with rdma-core's instead, through the same C calls
    #[arg(long, conflicts_with_all = ["levels", "queues", "tsv", "chart"])]
    c_calls: bool,
    /// Fail if a target for instructions is missed. Time depends on the machine, and never fails
    #[arg(long, conflicts_with_all = ["tsv", "cases", "levels", "queues"])]
    check: bool,
}

impl Args {
    fn cases(&self) -> Vec<&str> {
        match &self.cases[..] {
            [] if self.queues => QUEUES.into(),
            [] if self.tsv => NINE.into(),
            [] => [&NINE[..], &[REPLY]].concat(),
            chosen => chosen.iter().map(String::as_str).collect(),
        }
    }

    fn levels(&self) -> &[Level] {
        match &self.levels[..] {
            [] if self.tsv => &[Level::Raw],
            [] => Level::value_variants(),
            chosen => chosen,
        }
    }

    fn plan(&self, card: &Card, is_counted: bool) -> Plan<'_> {
        let mut cases = self.cases();
        cases.retain(|case| {
            !(is_counted && case.parse().is_ok_and(|qps: u32| qps > MOST_COUNTED_QPS))
        });
        Plan { cases, levels: self.levels().iter().flat_map(|level| level.ways(card)).collect() }
    }
}

/// What one run of the program measures.
struct Plan<'a> {
    cases: Vec<&'a str>,
    levels: Vec<Level>,
}

impl<'a> Plan<'a> {
    /// In the program's order.
    fn runs(&self) -> impl Iterator<Item = (&'a str, Level)> {
        self.cases.iter().flat_map(|&case| self.levels.iter().map(move |&level| (case, level)))
    }

    fn for_peer(&self, card: &Card) -> Vec<String> {
        let levels: Vec<_> = self.levels.iter().map(|level| level.name()).collect();
        let cases = self.cases.iter().map(|case| format!("--cases={case}"));
        let start = ["cost".into(), card.name.clone(), format!("--levels={}", levels.join(","))];
        start.into_iter().chain(cases).collect()
    }
}

/// One card's instructions, or its nanoseconds, for one operation of each case at each level.
struct Figures<'a>(Vec<((&'a str, Level), f64)>);

impl<'a> Figures<'a> {
    fn new(plan: &Plan<'a>, figures: impl Iterator<Item = Result<f64>>) -> Result<Self> {
        let figures = figures.collect::<Result<Vec<_>>>()?;
        ensure!(figures.len() == plan.runs().count(), "the program left a case out");
        Ok(Self(plan.runs().zip(figures).collect()))
    }

    fn of_run(&self, case: &str, level: Level) -> Option<f64> {
        self.0.iter().find(|(run, _)| *run == (case, level)).map(|it| it.1)
    }

    /// C's is the least of its ways.
    fn get(&self, case: &str, level: Level) -> Option<f64> {
        let others = [Level::Extended, Level::Unlocked].into_iter().filter(|_| level == Level::C);
        let others = others.filter_map(|way| self.of_run(case, way));
        Some(others.fold(self.of_run(case, level)?, f64::min))
    }

    /// How many times less than C that level takes.
    fn ratio(&self, case: &str, level: Level) -> Option<f64> {
        Some(self.get(case, Level::C)? / self.get(case, level)?)
    }

    /// The geometric mean of that ratio, if all nine cases ran.
    fn mean(&self, level: Level) -> Option<f64> {
        let ratio = |case| Some(self.get(case, Level::C)? / self.of_run(case, level)?);
        let product: Option<f64> = NINE.into_iter().map(ratio).product();
        Some(product?.powf(1.0 / NINE.len() as f64))
    }

    fn print(&self, title: &str, card: &Card, args: &Args) {
        let cell = |figure: Option<f64>| figure.map_or(String::new(), |it| format!("{it:.1}"));
        let times = |ratio: Option<f64>| ratio.map_or(String::new(), |it| format!("{it:.2}x"));
        let (mut columns, has_mean) = (args.cases(), self.mean(Level::C).is_some());
        if has_mean {
            columns.insert(
                columns.iter().position(|&it| it == REPLY).unwrap_or(columns.len()),
                "mean of nine",
            );
        }
        let row = |name: &str, cell: &dyn Fn(&str) -> String| {
            let cells: Vec<_> = columns.iter().map(|column| cell(column)).collect();
            println!("| {name} | {} |", cells.join(" | "));
        };
        row(title, &|column| column.into());
        println!("|{}", "---|".repeat(columns.len() + 1));
        for level in args.levels().iter().flat_map(|level| level.ways(card)) {
            row(&level.title(), &|case| {
                self.of_run(case, level).map_or(times(self.mean(level)), |it| cell(Some(it)))
            });
        }
        if [Level::C, Level::Raw].iter().all(|level| args.levels().contains(level)) {
            row("C over raw", &|case| {
                times(self.ratio(case, Level::Raw).or(self.mean(Level::Raw)))
            });
        }
        println!();
    }

    fn panel(&self, card: &Card, args: &Args) -> Panel {
        let bars =
            |case| [Level::C, Level::Raw, Level::Safe].map(|it| self.get(case, it).unwrap_or(0.0));
        let cases = args.cases().into_iter().filter(|&case| case != REPLY);
        Panel { title: card.name.clone(), groups: cases.map(|it| (it.into(), bars(it))).collect() }
    }
}

/// Says how each target fares that the cases which ran can tell of. Returns whether those for
/// instructions are met.
fn judge(card: &Card, counts: &Figures<'_>, times: Option<&Figures<'_>>) -> bool {
    let say = |what: &str, ratio: f64, bound: &str, target: f64, is_met: bool| {
        let verdict = if is_met { "met" } else { "MISSED" };
        println!("{}, {what}: {ratio:.3}x, {bound} {target:.2}x: {verdict}", card.name);
        is_met
    };
    let at_least =
        |what: &str, ratio, target| say(what, ratio, "at least", target, ratio >= target);
    let at_most = |what: &str, ratio, limit| say(what, ratio, "at most", limit, ratio <= limit);
    let mut all_met = true;
    if let (Some(raw), Some(safe)) = (counts.mean(Level::Raw), counts.mean(Level::Safe)) {
        let is_met = card.target.is_none_or(|it| at_least("C's instructions over raw", raw, it));
        let floor = SHORT_OF_TARGET.iter().find(|it| it.0 == card.name);
        all_met &=
            is_met || floor.is_some_and(|it| at_least("the same against its floor", raw, it.1));
        let ratios = NINE.iter().filter_map(|case| Some((case, counts.ratio(case, Level::Raw)?)));
        if let Some((case, ratio)) = ratios.min_by(|a, b| a.1.total_cmp(&b.1)) {
            all_met &= at_least(&format!("the worst case, {case}"), ratio, CASE_TARGET);
        }
        all_met &= at_most("safe instructions over raw", raw / safe, SAFE_LIMIT);
    }
    if let Some(ratio) = times.and_then(|it| it.mean(Level::Raw)) {
        at_least("C's time over raw", ratio, TIME_TARGET);
    }
    let [.., most] = QUEUES;
    if let Some(ratio) = times.and_then(|it| it.ratio(most, Level::Raw)) {
        at_most(&format!("raw time over C's among {most} QPs"), 1.0 / ratio, QUEUES_LIMIT);
    }
    println!();
    all_met
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(!args.tsv || args.levels().len() == 1, "--tsv prints one level");
    let (sh, peer) = (workspace::shell()?, &Peer::build(&args.choice, true)?);
    if args.c_calls {
        let cases = if args.cases.is_empty() { NINE.into() } else { args.cases() };
        let all_met = super::c_calls::compare(peer, &cases, args.annotate)?;
        ensure!(all_met || !args.check, "a target for instructions was missed");
        return Ok(());
    }
    // Counts do not depend on what else runs, but times do.
    let profiles: Vec<_> = thread::scope(|scope| {
        let start = |card| {
            let (card, run): (&Card, _) = (card, args.plan(card, true).for_peer(card));
            scope.spawn(move || callgrind::run(peer, &card.name, &run))
        };
        let runs: Vec<_> = peer.cards.iter().map(start).collect();
        runs.into_iter().map(|run| run.join().expect("no count panics")).collect()
    });
    let time = |card| {
        let timed = args.plan(card, false);
        let command = peer.command(&sh, &[]).args(timed.for_peer(card));
        let lines = command.args(["--time", &args.rounds.to_string()]).read()?;
        Figures::new(&timed, lines.lines().map(|line| Ok(line.parse()?)))
    };

    if args.tsv {
        println!("family\tcase\tinstructions\tns");
    }
    let (mut all_met, mut panels) = (true, Vec::new());
    for (card, profiles) in peer.cards.iter().zip(profiles) {
        let (name, profiles, counted) = (&card.name, profiles?, args.plan(card, true));
        let counts = Figures::new(&counted, profiles.iter().map(callgrind::Profile::instructions))?;
        let times = (!args.no_time).then(|| time(card)).transpose()?;
        if let Some(times) = times.as_ref().filter(|_| args.tsv) {
            for case in args.cases() {
                let level = args.levels()[0];
                let time = times.get(case, level).context("a case was not timed")?;
                let count = counts.get(case, level).map_or(String::new(), |it| format!("{it:.1}"));
                println!("{name}\t{case}\t{count}\t{time:.1}");
            }
            continue;
        }
        for ((case, level), profile) in counted.runs().zip(&profiles).filter(|_| args.annotate) {
            println!("{name}, {case}, {}", level.name());
            profile.annotate()?;
        }
        counts.print(&format!("{name}, instructions"), card, args);
        times.iter().for_each(|times| times.print(&format!("{name}, nanoseconds"), card, args));
        all_met &= judge(card, &counts, times.as_ref());
        panels.push(counts.panel(card, args));
    }
    if let Some(file) = &args.chart {
        let title = "Instructions for one request or completion (fewer is better)";
        std::fs::write(file, chart::draw(title, &panels)?)?;
    }
    ensure!(all_met || !args.check, "a target for instructions was missed");
    Ok(())
}
