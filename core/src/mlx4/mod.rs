//! Mellanox ConnectX, ConnectX-2 and ConnectX-3.

pub mod layout;
