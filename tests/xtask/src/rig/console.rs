//! Turns the guest's console into events.
//!
//! The guest reports through its kernel's log, so that each warning falls between the start and the
//! end of the check that caused it. `console_msg_format=syslog` puts the level before each line.

use std::fs::File;
use std::io::{BufRead, Write};
use std::sync::mpsc::Sender;
use std::thread;

/// Something that the guest or the server said.
#[derive(Debug, PartialEq)]
pub enum Event {
    /// The next check starts.
    Begin,
    /// It ended with this exit status.
    End(String),
    /// A kernel message of warning level or worse, or a model violation.
    Complaint(String),
    Line(String),
    GuestEnded,
    ServerEnded,
}

const KERN_WARNING: u32 = 4;

/// What one line of the console means.
pub fn parse(line: String) -> Event {
    let kernel = line.strip_prefix('<').and_then(|rest| {
        let (priority, rest) = rest.split_once(">[")?;
        Some((priority.parse::<u32>().ok()? % 8, rest.split_once("] ")?.1))
    });
    let Some((level, text)) = kernel else { return Event::Line(line) };
    match text.strip_prefix("rig: ").and_then(|report| report.split_once(' ')) {
        Some(("begin", _)) => Event::Begin,
        Some(("end", status)) => Event::End(status.into()),
        _ if level <= KERN_WARNING => Event::Complaint(line),
        _ => Event::Line(line),
    }
}

/// Copies the lines of `input` to `log` and sends each as an event, and then `last`.
pub fn follow(
    input: impl BufRead + Send + 'static,
    mut log: File,
    events: Sender<Event>,
    last: Event,
    parse: fn(String) -> Event,
) {
    thread::spawn(move || {
        for line in input.split(b'\n').map_while(Result::ok) {
            let line = String::from_utf8_lossy(&line).trim_end().to_owned();
            if writeln!(log, "{line}").is_err() || events.send(parse(line)).is_err() {
                break;
            }
        }
        // Nobody listens once the run is over.
        let _ = events.send(last);
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warnings_and_worse_are_complaints() {
        let complains = |line: &str| matches!(parse(line.into()), Event::Complaint(_));
        assert!(complains("<4>[    7.1] WARNING: CPU: 0 PID: 1"));
        assert!(complains("<0>[    7.1] Kernel panic"));
        assert!(complains("<11>[    7.1] an error from a program"));
        assert!(!complains("<6>[    7.1] mlx4_core: Initializing"));
    }

    #[test]
    fn a_report_carries_the_exit_status() {
        assert_eq!(parse("<14>[   12.000001] rig: end 3".into()), Event::End("3".into()));
    }
}
