//! What mlx4 and mthca share: the host command register (HCR), context memory (ICM), and most
//! firmware commands. It names neither family; each plugs in through a trait.

pub mod layout;

pub(crate) mod commands;
pub(crate) mod decode;
pub(crate) mod firmware;
pub(crate) mod function;
pub(crate) mod icm;
pub(crate) mod management;
pub(crate) mod multicast;
pub(crate) mod pages;
pub(crate) mod ranges;
#[cfg(feature = "json")]
pub(crate) mod timeline;
pub(crate) mod trace;
