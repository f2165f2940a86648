//! Soft-RoCE: the kernel's `rdma_rxe`, over any Ethernet interface.

mod abi;
#[cfg(feature = "libc")]
mod groups;
#[cfg(feature = "libc")]
mod provider;

use super::{Hardware, Row};

pub(super) static ROW: Row = Row {
    family: bareverbs::Family::Rxe,
    hardware: Hardware::Software { attribute: "parent" },
    module: "rdma_rxe",
    driver_id: 14,
    // Version 2 made the 32-bit layouts the same as the 64-bit ones.
    abi: (if cfg!(target_pointer_width = "64") { 1 } else { 2 })..=2,
    #[cfg(feature = "libc")]
    open: provider::open,
    #[cfg(test)]
    records: ("rdma/rdma_user_rxe.h", abi::SHAPES),
};
