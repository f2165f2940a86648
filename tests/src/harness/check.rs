//! The tests that need only two devices, for a program to run and report.

mod departures;

use std::cell::RefCell;
use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::Once;

use bareverbs::{Device, Error, Features};

use super::bed::Bed;
use super::case::{Case, Outcome};
use departures::{BRIEF_PATIENCE, Departure};

/// One rule of the verbs, and a way to try it on real or software cards.
///
/// ```
/// use bareverbs_model::{Fabric, Model};
/// use bareverbs_tests::{Check, Verdict};
///
/// let [a, b] = Fabric::new().open_pair(Model::Mlx4)?;
/// for check in Check::all().iter().filter(|check| check.name().starts_with("device::")) {
///     assert_eq!(check.run([&a, &b], 1), Verdict::Passed);
/// }
/// # Ok::<(), bareverbs_model::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Check {
    name: String,
    body: fn(&Bed) -> Outcome,
}

/// How a [`Check`] ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The devices kept the rule.
    Passed,
    /// It needs a feature that a device does not claim, and that was refused by name.
    Unsupported(Features),
    /// The kernel that drives a device cannot keep the rule. The text says what it does instead.
    KernelLacks(String),
    /// The devices broke the rule. The text says how, and at which line of the check.
    Failed(String),
    /// The same, because a device has gone, is down, or did not answer in time.
    Unanswered(String),
}

impl Check {
    /// Every check, in the order of their names. Later releases may add, drop and rename some.
    pub fn all() -> Vec<Self> {
        let check = |case: &Case<Bed>| {
            let group = case.module.rsplit("::").next().unwrap_or_default();
            Self { name: format!("{group}::{}", case.name), body: case.body }
        };
        let mut all: Vec<_> = inventory::iter::<Case<Bed>>().map(check).collect();
        all.sort_by(|a, b| a.name.cmp(&b.name));
        all
    }

    /// Its group, its rule and perhaps its level, with `::` between them.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it takes tens of thousands of requests, or thousands of objects.
    pub fn is_long(&self) -> bool {
        self.name.starts_with("long::")
    }

    /// Runs it between `port` of two devices on one network, or of one that is given twice.
    ///
    /// It takes the devices' events, so nothing else may use them meanwhile. A check fails by
    /// panicking, which is caught: the first call wraps the panic hook, to keep just those quiet.
    pub fn run(&self, [a, b]: [&Device; 2], port: u8) -> Verdict {
        let lacks = !(a.info().features & b.info().features);
        let departures = Departure::of(&self.name, [a, b]);
        if let Some(harm) = departures.iter().find(|departure| departure.is_harmful()) {
            return Verdict::KernelLacks(harm.reason.into());
        }
        let outcome = catch(|| {
            let mut bed = Bed::new([a.clone(), b.clone()], port)?;
            if departures.iter().any(|departure| departure.is_silence()) {
                bed.patience = BRIEF_PATIENCE;
            }
            (self.body)(&bed)
        });
        let verdict = outcome.map_or_else(Verdict::Failed, |outcome| Verdict::of(outcome, lacks));
        let (Verdict::Failed(why) | Verdict::Unanswered(why)) = &verdict else { return verdict };
        match departures.iter().find(|departure| departure.explains(why)) {
            Some(departure) => Verdict::KernelLacks(departure.reason.into()),
            None => verdict,
        }
    }
}

impl Verdict {
    /// An error passes only if it refuses one of the features that a device `lacks`.
    pub(super) fn of(outcome: Outcome, lacks: Features) -> Self {
        let Err(failure) = outcome else { return Self::Passed };
        let text = format!("{}: {}", place(failure.at), failure.error);
        match failure.verbs_error() {
            Some(Error::Unsupported(feature)) if lacks.intersects(feature) => {
                Self::Unsupported(feature)
            }
            Some(error @ Error::AccessNotLimited { .. }) => Self::KernelLacks(error.to_string()),
            Some(Error::Timeout { .. } | Error::DeviceGone | Error::PortDown { .. }) => {
                Self::Unanswered(text)
            }
            _ => Self::Failed(text),
        }
    }
}

/// A line of source, without the folders of whoever built it.
fn place(at: &Location<'_>) -> String {
    format!("{}:{}", at.file().rsplit_once("src/").map_or(at.file(), |(_, file)| file), at.line())
}

/// Runs `body`, and turns its panic into text.
fn catch<T>(body: impl FnOnce() -> T) -> Result<T, String> {
    thread_local! {
        /// What the panic said, while this thread runs a check.
        static CAUGHT: RefCell<Option<String>> = const { RefCell::new(None) };
    }
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let at = info.location().map(place).unwrap_or_default();
            let text = format!("{at}: {}", info.payload_as_str().unwrap_or("a panic"));
            let keep = |caught: &RefCell<Option<String>>| {
                caught.borrow_mut().as_mut().map(|caught| *caught = text)
            };
            CAUGHT.try_with(keep).ok().flatten().unwrap_or_else(|| usual(info));
        }));
    });
    CAUGHT.set(Some("a panic".into()));
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    let caught = CAUGHT.take().unwrap_or_default();
    outcome.map_err(|_| caught)
}
