//! One fabric for several processes, as `bareverbs run` holds it.
//!
//! Each process has its own card, and only packets pass between them, through shared memory. So a
//! server and its clients can be tested as the programs that they are, with no card and no root.
//!
//! ```no_run
//! // Under `bareverbs run -- PROGRAM`, in that program and in any process that it starts:
//! let device = bareverbs_model::shared::open()?;
//! let listener = device.listen(([0, 0, 0, 0], 7471), bareverbs::connect::Config::new())?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Any IP address of the machine reaches the fabric's [listeners](bareverbs::connect). Time is real,
//! and a thread runs each card. A process that dies looks like a pulled cable. One that is slow or
//! stopped loses no packet, and requests to it wait instead of timing out.

mod directory;
mod hub;
mod member;
#[allow(unsafe_code)]
mod memory;

use std::io;
use std::string::String;

use bareverbs::{Device, ErrorKind};
pub use hub::{Hub, HubOptions};

use crate::Card;

/// The environment variable through which a process finds its fabric.
pub const VARIABLE: &str = "BAREVERBS_FABRIC";
/// The most cards that a fabric holds at a time.
pub const MAX_CARDS: usize = 64;

/// Why a shared fabric could not be made or joined.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SharedError {
    /// The process has no fabric.
    #[error("there is no shared fabric; start this program with `bareverbs run -- PROGRAM`")]
    Absent,
    /// The fabric's hub has ended, is another user's, or is of another release.
    #[error("cannot join the shared fabric: {0}")]
    Unreachable(String),
    /// It has [`MAX_CARDS`].
    #[error("the shared fabric is full: all {MAX_CARDS} of its cards are in use")]
    Full,
    /// The system has refused memory, a lock or the capture's file.
    #[error("cannot set up the shared fabric: {0}")]
    System(#[from] io::Error),
    /// The card could not be built or brought up.
    #[error(transparent)]
    Card(#[from] crate::Error),
}

impl SharedError {
    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Absent | Self::Unreachable(_) => ErrorKind::NoDevice,
            Self::Full => ErrorKind::Exhausted,
            Self::System(error) => ErrorKind::of_errno(error.raw_os_error().unwrap_or(0)),
            Self::Card(error) => error.kind(),
        }
    }
}

/// Whether this process has been started with a fabric.
pub fn is_present() -> bool {
    std::env::var_os(VARIABLE).is_some_and(|it| !it.is_empty())
}

/// Gives this process a card on its fabric, and brings that up. The card goes with the last handle.
pub fn open() -> Result<Device, SharedError> {
    Ok(card()?.open()?)
}

/// Gives this process a card on its fabric, to open, watch and break as any other. Each call gives
/// one more.
pub fn card() -> Result<Card, SharedError> {
    let place = std::env::var(VARIABLE).ok().filter(|it| !it.is_empty());
    member::join(&place.ok_or(SharedError::Absent)?)
}
