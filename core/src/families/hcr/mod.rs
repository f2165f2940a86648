//! What the two Mellanox families, mlx4 and mthca, have in common.

pub mod layout;

pub(crate) mod commands;
pub(crate) mod descriptor;
pub(crate) mod events;
pub(crate) mod firmware;
pub(crate) mod function;
pub(crate) mod icm;
pub(crate) mod management;
pub(crate) mod multicast;
pub(crate) mod pages;
pub(crate) mod ranges;
pub(crate) mod relay;
pub(crate) mod segments;
pub(crate) mod states;
