//! What the drivers of all families share.
#![cfg_attr(not(all(feature = "mlx4", feature = "bnxt_re")), allow(dead_code))]

pub(crate) mod events;
pub(crate) mod guard;
pub(crate) mod numbers;
pub(crate) mod pages;
