//! Mellanox InfiniHost: Tavor, which has its own memory, and the mem-free Arbel and Sinai.

pub mod layout;
