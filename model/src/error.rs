//! Why a fabric or card could not be set up as asked.

use bareverbs::ErrorKind;

/// Why a fabric or card could not be set up as asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Every port of the switch is taken.
    #[error("the fabric's switch has no free port")]
    SwitchFull,
    /// The card has no such port, or cannot have that many.
    #[error("port {port} is out of range; the valid ports are 1 to {last}")]
    #[non_exhaustive]
    Port {
        /// What was asked for.
        port: u8,
        /// The highest valid port.
        last: u8,
    },
    /// The page size is not one that a host can have.
    #[error("{0} is not a page size; use a power of two from 4096 to 65536")]
    PageSize(usize),
    /// The model has no figure of that name.
    #[error("this model has no figure {0:?}")]
    UnknownFigure(&'static str),
    /// A figure does not fit its field.
    #[error("the figure {name} is {value}, but the most allowed is {limit}")]
    #[non_exhaustive]
    Figure {
        /// Its name.
        name: &'static str,
        /// What was asked for.
        value: u64,
        /// The most that its field holds.
        limit: u64,
    },
    /// Another host or slot holds the card.
    #[error("the card is in use; drop its host or slot first")]
    InUse,
    /// The driver could not bring the card up.
    #[error(transparent)]
    Open(#[from] bareverbs::Error),
}

impl Error {
    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::SwitchFull => ErrorKind::Exhausted,
            Self::Port { .. }
            | Self::PageSize(_)
            | Self::UnknownFigure(_)
            | Self::Figure { .. } => ErrorKind::InvalidInput,
            Self::InUse => ErrorKind::InUse,
            Self::Open(error) => error.kind(),
        }
    }
}
