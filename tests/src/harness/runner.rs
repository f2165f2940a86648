//! From the lists of tests to a run of them.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;

use bareverbs::Features;
use libtest_mimic::{Arguments, Failed, Trial};

use super::bed::Bed;
use super::case::{Case, Outcome};
use super::check::Verdict;
use super::lab::Lab;
use crate::cards::Row;

/// How many tests ended at each device's refusal of each feature.
static REFUSALS: Mutex<BTreeMap<(String, String), usize>> = Mutex::new(BTreeMap::new());

fn name_of<B>(device: &str, case: &Case<B>) -> String {
    let module = case.module.split_once("::").map_or("", |(_, module)| module);
    format!("{device}::{module}::{}", case.name)
}

fn judge(device: &str, lacks: Features, outcome: Outcome) -> Result<(), Failed> {
    match Verdict::of(outcome, lacks) {
        Verdict::Passed => {}
        Verdict::Unsupported(feature) => {
            *REFUSALS.lock()?.entry((device.into(), feature.to_string())).or_default() += 1
        }
        Verdict::Failed(why) | Verdict::Unanswered(why) | Verdict::KernelLacks(why) => {
            return Err(why.into());
        }
    }
    Ok(())
}

/// Every test, on new software cards for each of `rows`.
pub fn on_models(rows: &'static [Row]) -> Vec<Trial> {
    let mut trials = Vec::new();
    for row in rows {
        let judge = |outcome| judge(row.name, row.lacks, outcome);
        let is_wanted = |case: &&Case<Bed>| row.long || !case.module.ends_with("::long");
        trials.extend(inventory::iter::<Case<Bed>>().filter(is_wanted).map(|case| {
            let body = |lab: &Lab| (case.body)(lab);
            Trial::test(name_of(row.name, case), move || judge(Lab::run(*row, body)))
        }));
        trials.extend(inventory::iter::<Case<Lab>>().map(|case| {
            Trial::test(name_of(row.name, case), move || judge(Lab::run(*row, case.body)))
        }));
    }
    trials
}

/// Runs tests in the order of their names, and lists the features that were refused.
pub fn run(arguments: &Arguments, mut trials: Vec<Trial>) -> ExitCode {
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    let conclusion = libtest_mimic::run(arguments, trials);
    for ((device, feature), count) in REFUSALS.lock().iter().flat_map(|refusals| refusals.iter()) {
        println!("{device} lacks {feature}: {count} tests ended at its refusal");
    }
    conclusion.exit_code()
}
