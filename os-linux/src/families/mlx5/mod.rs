//! NVIDIA (Mellanox) Connect-IB, ConnectX-4 and later, and BlueField, under the kernel's `mlx5_ib`.

mod abi;
#[cfg(feature = "libc")]
mod provider;
#[cfg(feature = "libc")]
mod uars;

use super::{Hardware, Row};

pub(super) static ROW: Row = Row {
    family: bareverbs::Family::Mlx5,
    hardware: Hardware::Pci { driver: "mlx5_core", has_id },
    module: "mlx5_ib",
    driver_id: 1,
    abi: 1..=1,
    #[cfg(feature = "libc")]
    open: provider::open,
    #[cfg(test)]
    records: ("rdma/mlx5-abi.h", abi::SHAPES),
};

/// Those of rdma-core's `mlx5_hca_table`, virtual functions included. A newer card is known by its
/// driver.
fn has_id(vendor: u16, device: u16) -> bool {
    const LATER: [u16; 10] =
        [0x1021, 0x1023, 0x1025, 0x1027, 0x2101, 0xa2d2, 0xa2d3, 0xa2d6, 0xa2dc, 0xa2df];
    vendor == 0x15b3 && ((0x1011..=0x101f).contains(&device) || LATER.contains(&device))
}
