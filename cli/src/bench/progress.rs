//! Tells a terminal, and the server, that a run goes on.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::Word;
use crate::link::Link;

/// How often a client tells the server, which may see none of its requests, that it still runs.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// The bar's steps for one size.
const STEPS: u64 = 1000;

#[derive(Debug)]
pub struct Progress {
    /// It is drawn only if standard error is a terminal.
    bar: ProgressBar,
    sizes_begun: u64,
    last_beat: Instant,
}

impl Progress {
    pub fn new(sizes: usize) -> Result<Self> {
        let style = ProgressStyle::with_template("{msg:>16} {wide_bar} {percent:>3}%")?;
        let bar = ProgressBar::new(STEPS * sizes as u64)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Ok(Self { bar, sizes_begun: 0, last_beat: Instant::now() })
    }

    pub fn begin(&mut self, size: u32) {
        self.bar.set_message(format!("{size} bytes"));
        self.bar.set_position(STEPS * self.sizes_begun);
        self.sizes_begun += 1;
    }

    /// Notes that this `share` of the size has run, from 0 to 1.
    pub fn note(&mut self, share: f64, link: Option<&mut Link>) -> Result<()> {
        if self.last_beat.elapsed() < HEARTBEAT {
            return Ok(());
        }
        self.last_beat = Instant::now();
        self.bar.set_position(STEPS * (self.sizes_begun - 1) + (share * STEPS as f64) as u64);
        link.map_or(Ok(()), |link| link.send(&Word::Running))
    }
}
