//! What all Mellanox families share: most segments and codes, and the rings that ConnectX cards of
//! every age have alike. It names no family.

pub mod layout;

pub(crate) mod attributes;
pub(crate) mod completion;
pub(crate) mod cq_buffer;
pub(crate) mod decode;
pub(crate) mod descriptor;
pub(crate) mod events;
pub(crate) mod geometry;
pub(crate) mod push;
pub(crate) mod recv;
pub(crate) mod segments;
pub(crate) mod shared;
pub(crate) mod states;
