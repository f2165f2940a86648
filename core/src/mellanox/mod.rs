//! What the two Mellanox families, mlx4 and mthca, have in common.

pub mod layout;
pub(crate) mod segments;
