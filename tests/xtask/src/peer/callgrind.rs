//! Instructions, as callgrind counts them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use xshell::{Cmd, cmd};

use super::Peer;
use crate::workspace;

/// What callgrind saw of one case at one level.
pub struct Profile {
    dump: String,
    operations: f64,
}

/// Runs the program with `args`, and returns a profile for each line that it prints. Callgrind's
/// own files stay in `target/peer/CARD`.
pub fn run(peer: &Peer, card: &str, args: &[String]) -> Result<Vec<Profile>> {
    let sh = workspace::shell()?;
    run_with(card, |callgrind| peer.command(&sh, callgrind).args(args))
}

/// The same for the command that `wrap` makes of callgrind's.
pub fn run_with<'a>(card: &str, wrap: impl FnOnce(&[&str]) -> Cmd<'a>) -> Result<Vec<Profile>> {
    let (sh, folder) = (workspace::shell()?, workspace::target().join("peer").join(card));
    sh.remove_path(&folder)?;
    let file = sh.create_dir(&folder)?.join("callgrind.out").display().to_string();
    let callgrind = [
        "valgrind",
        "-q",
        "--tool=callgrind",
        "--fair-sched=yes",
        "--toggle-collect=measured",
        "--dump-after=case_ended",
        "--dump-instr=yes",
        "--dump-line=no",
        "--compress-pos=no",
        "--compress-strings=no",
        &format!("--callgrind-out-file={file}"),
    ];
    let lines = wrap(&callgrind).read();
    let profile = |(line, number): (&str, u32)| {
        Ok(Profile { dump: sh.read_file(format!("{file}.{number}"))?, operations: line.parse()? })
    };
    lines.context("the run under valgrind failed")?.lines().zip(1..).map(profile).collect()
}

/// How often the instruction at each address ran.
type Counts = BTreeMap<u64, u64>;

impl Profile {
    /// The instructions of one operation.
    pub fn instructions(&self) -> Result<f64> {
        let total = self.dump.lines().find_map(|line| line.strip_prefix("totals:"));
        let total = total.and_then(|it| it.trim().parse::<f64>().ok()).filter(|&it| it > 0.0);
        Ok(total.context("callgrind counted nothing")? / self.operations)
    }

    /// The instructions of one operation outside the calls of functions that are `left_out`, and
    /// the functions that it reaches outside those.
    pub fn beyond(&self, left_out: fn(&str) -> bool) -> Result<(f64, BTreeSet<&str>)> {
        let (mut calls, mut ends, mut lines) = (Vec::new(), ("", ""), self.dump.lines());
        while let Some(line) = lines.next() {
            match line.split_once('=') {
                Some(("fn", caller)) => ends.0 = caller,
                Some(("cfn", callee)) => ends.1 = callee,
                Some(("calls", _)) => {
                    let cost = lines.next().and_then(|it| it.split(' ').nth(1)?.parse().ok());
                    calls.extend(cost.filter(|&it: &f64| it > 0.0).map(|cost| (ends, cost)));
                }
                _ => {}
            }
        }
        let (mut reached, mut next, mut saved) = (BTreeSet::new(), vec!["measured"], 0.0);
        while let Some(function) = next.pop() {
            if reached.insert(function) {
                for &((_, callee), cost) in calls.iter().filter(|it| it.0.0 == function) {
                    if left_out(callee) { saved += cost } else { next.push(callee) }
                }
            }
        }
        Ok((self.instructions()? - saved / self.operations, reached))
    }

    /// The counts, by file and function.
    fn functions(&self) -> BTreeMap<(&str, &str), Counts> {
        let (mut functions, mut place) = (BTreeMap::<_, Counts>::new(), ("", ""));
        let mut lines = self.dump.lines();
        while let Some(line) = lines.next() {
            match line.split_once('=') {
                Some(("ob", file)) => place.0 = file,
                Some(("fn", function)) => place.1 = function,
                // The next line is the cost of the function that is called.
                Some(("calls", _)) => _ = lines.next(),
                _ => {
                    if let Some((address, count)) = line.split_once(' ')
                        && let Some(Ok(address)) =
                            address.strip_prefix("0x").map(|it| u64::from_str_radix(it, 16))
                        && let Ok(count @ 1..) = count.parse::<u64>()
                    {
                        *functions.entry(place).or_default().entry(address).or_default() += count;
                    }
                }
            }
        }
        functions
    }

    /// Prints each instruction that ran, with how often it does in one operation.
    pub fn annotate(&self) -> Result<()> {
        let sh = workspace::shell()?;
        for ((file, function), counts) in self.functions() {
            let share = |count: u64| count as f64 / self.operations;
            println!("\n{:7.3}  {function}", share(counts.values().sum()));
            let mut addresses = counts.keys();
            let first = *addresses.next().context("a function has no counts")?;
            // No instruction is longer than this.
            let end = addresses.next_back().unwrap_or(&first) + 16;
            let range = [format!("--start-address={first}"), format!("--stop-address={end}")];
            let code = cmd!(sh, "objdump -dC --no-show-raw-insn {range...} {file}").quiet().read();
            for line in code.context("annotating needs objdump")?.lines() {
                if let Some((address, _)) = line.split_once(":\t")
                    && let Ok(address) = u64::from_str_radix(address.trim(), 16)
                    && let Some(&count) = counts.get(&address)
                {
                    println!("{:7.3}{line}", share(count));
                }
            }
        }
        println!();
        Ok(())
    }
}
