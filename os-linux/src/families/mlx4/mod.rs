//! Mellanox ConnectX, ConnectX-2 and ConnectX-3 under the kernel's `mlx4_ib`.

mod abi;
#[cfg(feature = "libc")]
mod provider;

use super::{Hardware, Row};

pub(super) static ROW: Row = Row {
    family: bareverbs::Family::Mlx4,
    hardware: Hardware::Pci { driver: "mlx4_core", has_id },
    module: "mlx4_ib",
    driver_id: 2,
    abi: abi::WITHOUT_CAPABILITIES..=4,
    #[cfg(feature = "libc")]
    open: provider::open,
    #[cfg(test)]
    records: ("rdma/mlx4-abi.h", abi::SHAPES),
};

/// Ethernet cards and virtual functions are included: the kernel drives those too.
fn has_id(vendor: u16, device: u16) -> bool {
    const BEFORE_CONNECTX_3: [u16; 13] = [
        0x6340, 0x634a, 0x6354, 0x6732, 0x673c, 0x6368, 0x6750, 0x6372, 0x675a, 0x6764, 0x6746,
        0x676e, 0x6778,
    ];
    vendor == 0x15b3 && (BEFORE_CONNECTX_3.contains(&device) || (0x1000..=0x1010).contains(&device))
}
