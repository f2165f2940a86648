//! Broadcom NetXtreme under the kernel's `bnxt_re`.

mod abi;
#[cfg(feature = "libc")]
mod pacing;
#[cfg(feature = "libc")]
mod pages;
#[cfg(feature = "libc")]
mod provider;

use super::{Hardware, Row};

pub(super) static ROW: Row = Row {
    family: bareverbs::Family::BnxtRe,
    hardware: Hardware::Pci { driver: "bnxt_en", has_id },
    module: "bnxt_re",
    driver_id: 6,
    abi: 1..=1,
    #[cfg(feature = "libc")]
    open: provider::open,
    #[cfg(test)]
    records: ("rdma/bnxt_re-abi.h", abi::SHAPES),
};

/// Partitions and virtual functions are included: the kernel drives those too.
fn has_id(vendor: u16, device: u16) -> bool {
    const P4: [u16; 23] = [
        0x1605, 0x1606, 0x1614, 0x16c0, 0x16c1, 0x16ce, 0x16cf, 0x16d6, 0x16d7, 0x16d8, 0x16d9,
        0x16df, 0x16e2, 0x16e3, 0x16e5, 0x16eb, 0x16ed, 0x16ef, 0x16f0, 0x16f1, 0xd800, 0xd802,
        0xd804,
    ];
    let is_later =
        matches!(device, 0x1750..=0x1752 | 0x1760..=0x1763 | 0x1800..=0x1809 | 0x1819 | 0x181b);
    vendor == bareverbs::bnxt_re::layout::VENDOR_ID && (is_later || P4.contains(&device))
}
