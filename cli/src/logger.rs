//! The driver's log: shown with `--verbose`, and kept for a report and for a failed open.

use std::sync::{Mutex, MutexGuard, PoisonError};

use log::{LevelFilter, Log, Metadata, Record};

use crate::output;

/// The most lines that are kept.
const MOST_LINES: usize = 10_000;

#[derive(Default)]
struct Kept {
    lines: Vec<String>,
    step: Option<String>,
}

static KEPT: Mutex<Kept> = Mutex::new(Kept { lines: Vec::new(), step: None });

fn kept() -> MutexGuard<'static, Kept> {
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Logger {
    is_shown: bool,
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("bareverbs")
    }

    fn log(&self, record: &Record<'_>) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (line, mut kept) = (record.args().to_string(), kept());
        if self.is_shown {
            output::complain(&format!("driver: {line}"));
        }
        if record.target() == "bareverbs::step" {
            kept.step = Some(line.clone());
        }
        if kept.lines.len() < MOST_LINES {
            kept.lines.push(line);
        }
    }

    fn flush(&self) {}
}

pub fn start(is_shown: bool) {
    if log::set_logger(Box::leak(Box::new(Logger { is_shown }))).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
}

/// The step of bring-up that has begun since the last call.
pub fn take_step() -> Option<String> {
    kept().step.take()
}

pub fn lines() -> Vec<String> {
    kept().lines.clone()
}
