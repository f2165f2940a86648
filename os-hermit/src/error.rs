//! Why a card cannot be found or opened, and what to do about it.

use std::io;

use bareverbs::ErrorKind;

use crate::Card;

/// Why a card cannot be found or opened. Once it is open, its verbs return [`bareverbs::Error`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum Error {
    /// The program was built for another system or architecture.
    #[error(
        "bareverbs-hermit reaches cards only on Hermit for x86_64, but this program was built for \
         {os} on {architecture}"
    )]
    #[non_exhaustive]
    Unsupported { os: &'static str, architecture: &'static str },
    /// The program may not touch ports and page tables.
    #[error("this program does not run in ring 0; build Hermit without its `common-os` feature")]
    Unprivileged,
    /// No PCI function is a card of a selected family.
    #[error(
        "there is no RDMA card on the PCI bus; give the machine one, and select its family \
         among the features of bareverbs-hermit"
    )]
    NoCard,
    /// This program has the card already.
    #[error(
        "the card {card} is already open; clone its `Device`, or drop all of its handles first"
    )]
    #[non_exhaustive]
    Busy { card: Card },
    /// The card's registers cannot be reached.
    #[error("cannot map BAR {index} of the card {card}: {reason}")]
    #[non_exhaustive]
    Bar { card: Card, index: u8, reason: &'static str },
    /// A verb or the card's bring-up failed, such as for want of contiguous memory.
    #[error(transparent)]
    Verbs(#[from] bareverbs::Error),
}

impl Error {
    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Unsupported { .. } => ErrorKind::Unsupported,
            Self::Unprivileged => ErrorKind::PermissionDenied,
            Self::NoCard => ErrorKind::NoDevice,
            Self::Busy { .. } => ErrorKind::InUse,
            Self::Bar { .. } => ErrorKind::DeviceFault,
            Self::Verbs(error) => error.kind(),
        }
    }
}

/// Keeps the error inside, under the nearest of `std`'s kinds.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::QueueFull => io::ErrorKind::WouldBlock,
            ErrorKind::Exhausted => io::ErrorKind::OutOfMemory,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            ErrorKind::InUse => io::ErrorKind::ResourceBusy,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Unreachable => io::ErrorKind::NetworkDown,
            ErrorKind::Refused => io::ErrorKind::ConnectionRefused,
            ErrorKind::NoDevice => io::ErrorKind::NotFound,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
