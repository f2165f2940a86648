//! From the lists of tests to a run of them.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::sync::Mutex;

use bareverbs::{Device, Error, Features};
use libtest_mimic::{Arguments, Failed, Trial};

use super::bed::Bed;
use super::case::{Case, Outcome};
use super::lab::Lab;
use crate::cards::Row;

/// How many tests ended at each device's refusal of each feature.
static REFUSALS: Mutex<BTreeMap<(String, String), usize>> = Mutex::new(BTreeMap::new());

fn name_of<B>(device: &str, case: &Case<B>) -> String {
    let module = case.module.split_once("::").map_or("", |(_, module)| module);
    format!("{device}::{module}::{}", case.name)
}

/// An error passes only if it refuses a feature that the device does not claim.
fn judge(device: &str, lacks: Features, outcome: Outcome) -> Result<(), Failed> {
    let Err(failure) = outcome else { return Ok(()) };
    match failure.verbs_error() {
        Some(Error::Unsupported(feature)) if lacks.intersects(feature) => {
            *REFUSALS.lock()?.entry((device.into(), feature.to_string())).or_default() += 1;
            Ok(())
        }
        _ => Err(format!("{}: {}", failure.at, failure.error).into()),
    }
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

/// The tests that need no hooks, between `port` of two devices, or of one that is given twice.
/// They share the devices' events, so they must run one at a time.
pub fn on_devices(name: &str, devices: &[Device; 2], port: u8) -> Result<Vec<Trial>, Error> {
    // A port that is down is one error, and not one for each test.
    Bed::new(devices.clone(), port)?;
    let lacks = !(devices[0].info().features & devices[1].info().features);
    let trial = |case: &'static Case<Bed>| {
        let (name, devices) = (name.to_owned(), devices.clone());
        Trial::test(name_of(&name, case), move || {
            judge(&name, lacks, (case.body)(&Bed::new(devices, port)?))
        })
    };
    Ok(inventory::iter::<Case<Bed>>().map(trial).collect())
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
