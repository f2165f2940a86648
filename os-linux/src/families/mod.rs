//! What differs between families of cards: one folder each, and one row in [`FAMILIES`].

#[cfg(feature = "bnxt_re")]
mod bnxt_re;
#[cfg(feature = "mlx4")]
mod mlx4;
#[cfg(feature = "mlx5")]
mod mlx5;
#[cfg(feature = "mthca")]
mod mthca;
#[cfg(feature = "rxe")]
mod rxe;

use std::ops::RangeInclusive;

use bareverbs::Family;

/// Makes [`FAMILIES`] of each family's cargo feature and folder.
macro_rules! table {
    ($($feature:literal $module:ident,)*) => {
        /// Every family in this build.
        pub(crate) static FAMILIES: &[&Row] = &[$(#[cfg(feature = $feature)] &$module::ROW),*];

        const _: () = assert!([$($feature),*].len() == Family::ALL.len(), "a family has no row");
    };
}

table! {
    "mlx4" mlx4,
    "mthca" mthca,
    "bnxt_re" bnxt_re,
    "rxe" rxe,
    "mlx5" mlx5,
}

/// How to recognise a family's devices, and how to open one through uverbs.
#[derive(Debug)]
pub(crate) struct Row {
    pub family: Family,
    pub hardware: Hardware,
    /// The module that makes it an RDMA device.
    pub module: &'static str,
    /// The kernel's `rdma_driver_id`, which it checks in every ioctl.
    pub driver_id: u32,
    /// The versions of the driver's own ABI that the provider speaks.
    pub abi: RangeInclusive<u32>,
    /// Makes a device of a node that has just been opened.
    #[cfg(feature = "libc")]
    pub open: fn(crate::uverbs::Node) -> bareverbs::Result<bareverbs::Device>,
    /// Its records, to compare with the kernel's headers.
    #[cfg(test)]
    pub records: (&'static str, &'static [crate::abi::Shape]),
}

/// What a family's devices look like in sysfs. Their names say nothing: udev changes them.
#[derive(Debug)]
pub(crate) enum Hardware {
    /// A function that has this kernel driver, or a vendor and device ID that `has_id` accepts.
    Pci { driver: &'static str, has_id: fn(u16, u16) -> bool },
    /// An RDMA device with this attribute, which no other driver has.
    Software { attribute: &'static str },
}
