//! `--trace`: the file that every card of a run records to.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use bareverbs::hal::Platform;
use bareverbs::trace::Traced;
use bareverbs::{Device, Profile};

use crate::report::Recording;

/// The flag, and its file. Each line is written at once, so a run that is killed loses none.
#[derive(Debug, Default, clap::Args)]
#[group(id = "tracing")]
pub struct Trace {
    /// Record register accesses, doorbells and firmware commands in this file, for `decode`
    #[arg(long = "trace", value_name = "FILE")]
    path: Option<PathBuf>,
    #[arg(skip)]
    log: Arc<Mutex<Log>>,
    /// Takes the place of the file, for a report.
    #[arg(skip)]
    recording: Option<Recording>,
}

#[derive(Debug, Default)]
struct Log {
    /// It is created for the first card, so a run that is refused leaves an earlier trace alone.
    file: Option<File>,
    cards: u32,
    /// Nothing more is written after this, so the file has no hole.
    failure: Option<io::Error>,
}

fn lock(log: &Mutex<Log>) -> MutexGuard<'_, Log> {
    log.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Trace {
    pub fn for_report(recording: Recording) -> Self {
        Self { recording: Some(recording), ..Self::default() }
    }

    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub fn is_wanted(&self) -> bool {
        self.path.is_some()
    }

    /// Brings a card up, as the trace's next if there is one. The outer error is the file's.
    pub fn open(
        &self,
        platform: impl Platform,
        profile: &Profile,
    ) -> Result<bareverbs::Result<Device>> {
        if let Some(recording) = &self.recording {
            return Ok(Device::open_with(recording.watch(platform), profile));
        }
        let Some(path) = &self.path else { return Ok(Device::open_with(platform, profile)) };
        let (shared, mut log) = (self.log.clone(), lock(&self.log));
        if log.file.is_none() {
            log.file = Some(File::create(path).with_context(|| format!("cannot write {path:?}"))?);
        }
        log.cards += 1;
        let number = log.cards;
        drop(log);
        let platform = Traced::new(platform, move |record| {
            let line = format!("{}\n", record.json());
            if let Log { file: Some(file), failure: failure @ None, .. } = &mut *lock(&shared) {
                *failure = file.write_all(line.as_bytes()).err();
            }
        });
        Ok(Device::open_with(platform.card(number), profile))
    }

    /// Gives a run's `outcome`, unless it succeeded and a line could not be written.
    pub fn finish<T>(&self, outcome: Result<T>) -> Result<T> {
        match (outcome?, lock(&self.log).failure.take().zip(self.path.as_ref())) {
            (_, Some((error, path))) => {
                Err(error).with_context(|| format!("cannot write {path:?}"))
            }
            (value, None) => Ok(value),
        }
    }
}
