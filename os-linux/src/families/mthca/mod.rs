//! Mellanox InfiniHost under the kernel's `ib_mthca`.

mod abi;
#[cfg(feature = "libc")]
mod addresses;
#[cfg(feature = "libc")]
mod provider;

use bareverbs::mthca::layout::Variant;

use super::{Hardware, Row};

pub(super) static ROW: Row = Row {
    family: bareverbs::Family::Mthca,
    hardware: Hardware::Pci {
        driver: "ib_mthca",
        has_id: |vendor, device| Variant::of(vendor, device).is_some(),
    },
    module: "ib_mthca",
    driver_id: 5,
    abi: 1..=1,
    #[cfg(feature = "libc")]
    open: provider::open,
    #[cfg(test)]
    records: ("rdma/mthca-abi.h", abi::SHAPES),
};
