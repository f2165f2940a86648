//! Follows a running guest, and decides how each check went.

use std::path::Path;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result};

use super::console::Event;
use super::guest::Show;
use super::plan::{Boot, Check};

const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
/// How many lines of each log a failure shows.
const TAIL: usize = 60;

/// Kernel warnings that tell of a slow host and of nothing in the guest.
const EMULATION: &[&str] = &["hrtimer: interrupt took", "sched: DL replenish lagged"];

/// What the newest kernel says, as a warning, of each reset that VFIO asks for.
const RESET: &[&str] = &[": resetting", ": reset done"];

/// The host's side of one boot.
#[derive(Debug)]
pub struct Judge<'a> {
    pub boot: &'a Boot,
    pub folder: &'a Path,
    pub events: Receiver<Event>,
    pub show: Show,
}

/// What happened during one check.
#[derive(Default)]
struct Record {
    began: Option<Instant>,
    console: Vec<String>,
    faults: Vec<String>,
}

impl Judge<'_> {
    /// Prints a line for each check, and returns the names of those that did not pass.
    pub fn follow(self) -> Vec<String> {
        let mut failed = Vec::new();
        let mut checks = self.boot.checks.iter();
        for check in &mut checks {
            let mut record = Record::default();
            let ended = self.watch(check, &mut record);
            record.faults.extend(ended.as_ref().err().map(ToString::to_string));
            self.report(check, &record);
            if !record.faults.is_empty() {
                failed.push(self.boot.name_of(check));
            }
            if ended.is_err() {
                break;
            }
        }
        for name in checks.map(|check| self.boot.name_of(check)) {
            println!("FAIL {name}: not run");
            failed.push(name);
        }
        failed
    }

    /// Fails if the guest cannot go on to the next check.
    fn watch(&self, check: &Check, record: &mut Record) -> Result<()> {
        let mut limit = BOOT_TIMEOUT;
        let mut deadline = Instant::now() + limit;
        loop {
            let event = (deadline.checked_duration_since(Instant::now()))
                .and_then(|left| self.events.recv_timeout(left).ok())
                .with_context(|| format!("timed out after {} s", limit.as_secs()))?;
            let line = match event {
                Event::Begin => {
                    limit = check.timeout;
                    deadline = *record.began.insert(Instant::now()) + limit;
                    continue;
                }
                Event::End(status) => {
                    record.faults.extend((status != "0").then(|| format!("exit status {status}")));
                    return Ok(());
                }
                Event::Complaint(line) => {
                    let is_reset = line.contains(" vfio-pci ")
                        && RESET.iter().any(|text| line.trim_end().ends_with(text));
                    let mut harmless =
                        EMULATION.iter().chain(&self.boot.expected).chain(&check.expected);
                    if !is_reset && !harmless.any(|text| line.contains(text)) {
                        record.faults.push(line.clone());
                    }
                    line
                }
                Event::Line(line) => line,
                Event::GuestEnded => anyhow::bail!("the guest ended"),
                Event::ServerEnded => anyhow::bail!("the server ended"),
            };
            if self.show.console {
                println!("     {line}");
            }
            record.console.push(line);
        }
    }

    fn report(&self, check: &Check, record: &Record) {
        let passed = record.faults.is_empty();
        let seconds = record.began.map_or(0.0, |began| began.elapsed().as_secs_f32());
        let verdict = if passed { "ok  " } else { "FAIL" };
        let output = fs::read(self.folder.join(check.log())).unwrap_or_default();
        let output = String::from_utf8_lossy(&output);
        let summary = output.lines().find_map(|line| line.strip_prefix("summary:")).unwrap_or("");
        // Other boots print too.
        let _whole = io::stdout().lock();
        println!("{verdict} {:52} {seconds:5.1} s{summary}", self.boot.name_of(check));
        if self.show.output {
            print!("{output}");
        }
        if !passed {
            if !self.show.output {
                print_section("output", last(&output.lines().collect::<Vec<_>>()));
            }
            print_section("console", last(&record.console));
            print_section("why it failed", &record.faults[..record.faults.len().min(10)]);
            println!("  The whole logs are in {}", self.folder.display());
        }
    }
}

fn last<T>(lines: &[T]) -> &[T] {
    &lines[lines.len().saturating_sub(TAIL)..]
}

fn print_section(title: &str, lines: &[impl AsRef<str>]) {
    println!("  {title}:");
    lines.iter().for_each(|line| println!("  | {}", line.as_ref()));
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::super::plan::check;
    use super::*;

    /// The checks that fail, of `first` and a second one, when the guest says only this.
    fn failures(first: Check, said: impl IntoIterator<Item = Event>) -> Vec<String> {
        let checks = vec![first, check("second", "")];
        let boot = Boot { name: "boot".into(), checks, ..Boot::default() };
        let (sender, events) = mpsc::channel();
        said.into_iter().for_each(|event| sender.send(event).unwrap());
        Judge { boot: &boot, folder: Path::new(""), events, show: Show::default() }.follow()
    }

    fn run(complaint: Option<&str>, status: &str) -> impl Iterator<Item = Event> {
        let complaint = complaint.map(|text| Event::Complaint(text.into()));
        [Some(Event::Begin), complaint, Some(Event::End(status.into()))].into_iter().flatten()
    }

    #[test]
    fn a_status_or_an_unexpected_complaint_fails_only_its_own_check() {
        let first = Check { expected: vec!["provoked"], ..check("first", "") };
        let judge = |complaint, status| {
            failures(first.clone(), run(complaint, status).chain(run(None, "0")))
        };
        assert!(judge(Some("a provoked warning"), "0").is_empty());
        assert_eq!(judge(Some("a warning"), "0"), ["stable/boot/first"]);
        assert_eq!(judge(None, "1"), ["stable/boot/first"]);
    }

    #[test]
    fn a_timeout_or_a_crash_fails_every_check_that_is_left() {
        let both = ["stable/boot/first", "stable/boot/second"];
        let hasty = Check { timeout: Duration::ZERO, ..check("first", "") };
        assert_eq!(failures(hasty, [Event::Begin]), both);
        for end in [Event::GuestEnded, Event::ServerEnded] {
            assert_eq!(failures(check("first", ""), [Event::Begin, end]), both);
        }
    }
}
