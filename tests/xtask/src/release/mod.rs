//! What a release promises, and whether it can be used outside this checkout.

pub mod api;
pub mod package;
