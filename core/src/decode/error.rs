//! Why bytes cannot be decoded.

use core::fmt;
use core::str::FromStr;

use super::{Decoder, same_name};
use crate::Family;

/// Why there is no such decoder, or why it refuses the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what its fields are")]
pub enum Error {
    /// No family has that name.
    #[error("no such family; the families are {}", fmt::from_fn(families))]
    UnknownFamily,
    /// The family's cargo feature is off.
    #[error("this build lacks the cargo feature `{0}`")]
    NotBuilt(Family),
    /// The family has no decoder of that name.
    #[error("{0} has no such decoder; it has {names}and one for each of its layouts", names = Names(*.0))]
    UnknownName(Family),
    /// The name could mean several things, which the bytes do not tell apart.
    #[error("{0}")]
    Ambiguous(&'static str),
    /// There are no bytes.
    #[error("the input is empty")]
    Empty,
    /// The bytes end before something that must be there.
    #[error("the input has {bytes} bytes, but {what} needs {needed}")]
    Short { what: &'static str, needed: usize, bytes: usize },
    /// The bytes are no whole number of entries.
    #[error("the input has {bytes} bytes, but each entry has {size}")]
    PartialEntry { bytes: usize, size: usize },
    /// There are more than [`MAX_BYTES`](super::MAX_BYTES).
    #[error("the input has {bytes} bytes, but the most allowed is {limit}")]
    TooLong { bytes: usize, limit: usize },
}

fn families(f: &mut fmt::Formatter<'_>) -> fmt::Result {
    Family::ALL.iter().enumerate().try_for_each(|(index, family)| match index {
        0 => write!(f, "{family}"),
        _ if index + 1 < Family::ALL.len() => write!(f, ", {family}"),
        _ => write!(f, " and {family}"),
    })
}

struct Names(Family);

impl fmt::Display for Names {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Decoder::all()
            .filter(|decoder| decoder.family() == self.0 && decoder.description().is_some())
            .try_for_each(|decoder| write!(f, "{}, ", decoder.name()))
    }
}

impl FromStr for Family {
    type Err = Error;

    /// Takes the name that `Display` gives. Letter case, hyphens and underscores do not count.
    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL
            .iter()
            .copied()
            .find(|family| same_name(family.name(), text))
            .ok_or(Error::UnknownFamily)
    }
}
