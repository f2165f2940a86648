//! A [`Model`] as text.

use core::fmt;
use core::str::FromStr;

use super::Model;

const PREFIX: &str = "model:";

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Model {
    type Err = UnknownModel;

    /// Takes a name in any letter case, with or without `model:`.
    fn from_str(text: &str) -> Result<Self, UnknownModel> {
        Self::ALL
            .iter()
            .chain(Self::SERVED_ONLY)
            .copied()
            .find(|model| is_named(model.name(), text))
            .ok_or(UnknownModel)
    }
}

pub(crate) fn is_named(name: &str, text: &str) -> bool {
    [name, &name[PREFIX.len()..]].iter().any(|it| it.eq_ignore_ascii_case(text.trim()))
}

/// A name that is no [`Model`]'s. Its message lists the names that are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnknownModel;

impl fmt::Display for UnknownModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("no such model; the models are")?;
        for (index, model) in Model::ALL.iter().chain(Model::SERVED_ONLY).enumerate() {
            write!(f, "{} {model}", if index == 0 { "" } else { "," })?;
        }
        Ok(())
    }
}

impl core::error::Error for UnknownModel {}
