//! What the drivers of all families share.

pub(crate) mod events;
pub(crate) mod guard;
pub(crate) mod neighbours;
pub(crate) mod numbers;
pub(crate) mod pages;
pub(crate) mod receivers;
pub(crate) mod roce;
