//! These have moved to `types`.

pub use crate::types::{AlternatePath, Attribute, Migration, QpAttributes, QpState};
