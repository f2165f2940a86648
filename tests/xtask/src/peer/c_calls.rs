//! `cargo xtask cost --c-calls`: the same C program on rdma-core's libibverbs and on ours.

use anyhow::Result;

use super::{Peer, callgrind};
use crate::workspace;

/// The one device of the kernel's stand-in.
const DEVICE: &str = "peer0";
/// How many times fewer instructions ours must take in the mean. In each case it must take fewer.
const TARGET: f64 = 1.5;

/// The cards that miss it, each with the figure that `--check` keeps it from falling below.
const SHORT_OF_TARGET: [(&str, f64); 1] = [("mthca", 1.4)];

/// Prints the instructions of each, and returns whether ours has met both targets.
pub fn compare(peer: &Peer, cases: &[&str], annotate: bool) -> Result<bool> {
    let sh = workspace::shell()?;
    let library =
        workspace::build(&["build", "--release", "-p", "bareverbs-cli", "--bin=libbareverbs"])?;
    let ours = [format!("LD_PRELOAD={}", library.display()), format!("BAREVERBS_DEVICE={DEVICE}")];
    println!(
        "| rdma-core / ours | {} | mean |\n|{}",
        cases.join(" | "),
        "---|".repeat(cases.len() + 2)
    );
    let mut all_met = true;
    for card in &peer.cards {
        // Our library opens its device once, so each case has a process of its own.
        let count = |case: &str, settings: &[String]| {
            let profiles = callgrind::run_with(&card.name, |valgrind| {
                let wrapper: Vec<_> =
                    settings.iter().map(String::as_str).chain(valgrind.iter().copied()).collect();
                peer.command(&sh, &wrapper).args([
                    "cost",
                    &card.name,
                    "--levels=c",
                    "--cases",
                    case,
                ])
            })?;
            if annotate && !settings.is_empty() {
                profiles.iter().try_for_each(callgrind::Profile::annotate)?;
            }
            profiles.iter().map(callgrind::Profile::instructions).sum::<Result<f64>>()
        };
        let pairs = cases
            .iter()
            .map(|case| Ok((count(case, &[])?, count(case, &ours)?)))
            .collect::<Result<Vec<_>>>()?;
        let mean = pairs
            .iter()
            .map(|(theirs, ours)| theirs / ours)
            .product::<f64>()
            .powf(1.0 / pairs.len() as f64);
        let floor =
            SHORT_OF_TARGET.iter().find(|it| card.name.starts_with(it.0)).map_or(TARGET, |it| it.1);
        let is_fewer = pairs.iter().all(|(theirs, ours)| ours < theirs);
        let cells: Vec<_> =
            pairs.iter().map(|(theirs, ours)| format!("{theirs:.0}/{ours:.0}")).collect();
        println!(
            "| {} | {} | {mean:.2}{} |",
            card.name,
            cells.join(" | "),
            if is_fewer && mean >= TARGET { "" } else { ", MISSED" }
        );
        all_met &= is_fewer && mean >= floor;
    }
    Ok(all_met)
}
