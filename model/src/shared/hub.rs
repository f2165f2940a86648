//! The process that holds a fabric's memory, and the settings that it leaves there.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::os::fd::AsRawFd;
use std::string::String;
use std::vec::Vec;
use std::{format, process};

use super::SharedError;
use super::memory::Memory;
use crate::{Card, Fabric, FaultSpec, Model};

/// What a shared fabric is made of.
#[derive(Debug)]
#[must_use]
pub struct HubOptions {
    settings: Settings,
    capture: Option<File>,
}

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub model: Model,
    pub seed: u64,
    /// Where members find the capture's file.
    pub capture: Option<String>,
    pub faults: Vec<FaultSpec>,
}

impl HubOptions {
    /// Cards of that kind, with no faults.
    pub fn new(model: Model) -> Self {
        Self {
            settings: Settings { model, seed: 0, capture: None, faults: Vec::new() },
            capture: None,
        }
    }

    /// The seed of the faults that have a rate. Time is real, so it does not repeat a run.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = seed;
        self
    }

    /// Arms a fault in each card, or in the Nth to join. Each card counts the packets that it sends.
    pub fn fault(mut self, fault: FaultSpec) -> Self {
        self.settings.faults.push(fault);
        self
    }

    /// Has every card write the packets that it sends to this empty file, for Wireshark.
    pub fn capture(self, file: File) -> Self {
        Self { capture: Some(file), ..self }
    }
}

/// Lines that only this release reads. The first is the [place](Hub::place), which a later process with
/// the same ID does not have.
impl Settings {
    fn write(&self, place: &str) -> String {
        let Self { model, seed, capture, faults } = self;
        let head =
            format!("{place}\n{VERSION}\n{model}\n{seed}\n{}", capture.as_deref().unwrap_or(""));
        faults.iter().fold(head, |text, fault| format!("{text}\n{fault}"))
    }

    pub(super) fn read(text: &str, place: &str) -> Result<Self, SharedError> {
        let mut lines = text.split('\n');
        let mut next = || lines.next().unwrap_or_default();
        if next() != place {
            return Err(SharedError::Unreachable(
                "the `bareverbs run` that held it has ended".into(),
            ));
        }
        let (version, model, seed, capture) = (next(), next(), next(), next());
        let read = || {
            let capture = (!capture.is_empty()).then(|| capture.into());
            let faults = lines.map(|line| line.parse().ok()).collect::<Option<_>>()?;
            Some(Self { model: model.parse().ok()?, seed: seed.parse().ok()?, capture, faults })
        };
        (version == VERSION).then(read).flatten().ok_or_else(|| {
            SharedError::Unreachable(format!(
                "it is of release {version:?}, and this program of {VERSION}"
            ))
        })
    }
}

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Holds a shared fabric open for processes to join. It takes no part in their traffic, and needs no
/// thread. Those that have joined go on after it has been dropped, and the memory goes with the last.
///
/// Processes reach it through `/proc`, so they must be the same user's, and see its process ID.
///
/// ```
/// use bareverbs_model::Model;
/// use bareverbs_model::shared::{Hub, HubOptions, VARIABLE};
///
/// let hub = Hub::new(HubOptions::new(Model::Mlx4))?;
/// let mut server = std::process::Command::new("my-server");
/// server.env(VARIABLE, hub.place());
/// // This process can have a card too.
/// let device = hub.card()?.open()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Hub {
    place: String,
    _memory: Memory,
    _capture: Option<File>,
}

fn path_of(file: &impl AsRawFd) -> String {
    format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd())
}

impl Hub {
    /// Makes a fabric with no cards.
    pub fn new(HubOptions { mut settings, capture }: HubOptions) -> Result<Self, SharedError> {
        if let Some(file) = &capture {
            // A capture of nothing is the file's header.
            Fabric::new().capture(file.try_clone()?)?.finish()?;
            settings.capture = Some(path_of(file));
        }
        let mut place = String::new();
        let memory = Memory::create(|file| {
            place = format!("{}#{:x}", path_of(file), RandomState::new().hash_one(0));
            settings.write(&place)
        })?;
        Ok(Self { place, _memory: memory, _capture: capture })
    }

    /// The value that [`VARIABLE`](super::VARIABLE) must have in a process that is to join.
    pub fn place(&self) -> &str {
        &self.place
    }

    /// Gives this process a card on the fabric.
    pub fn card(&self) -> Result<Card, SharedError> {
        super::member::join(&self.place)
    }
}
