//! The families that cargo features have selected, as one enum for each kind of ring.

#[cfg(feature = "bnxt_re")]
pub mod bnxt_re;
#[cfg(any(feature = "mlx4", feature = "mthca"))]
pub(crate) mod hcr;
#[cfg(feature = "mlx4")]
pub mod mlx4;
#[cfg(feature = "mthca")]
pub mod mthca;
pub(crate) mod rings;
#[cfg(feature = "rxe")]
pub(crate) mod rxe;

#[cfg(not(any(feature = "mlx4", feature = "bnxt_re", feature = "mthca", feature = "rxe")))]
compile_error!("select at least one card family, such as the feature `mlx4`");

/// The table of families. It calls the macro `$then` with `$arguments` and then its rows.
///
/// A row has the visibility of `bareverbs::<module>`, the variant of `Family`, the cargo feature,
/// the module, and the variants of the ring enums. A post tries the rings in this order.
macro_rules! families {
    ($($then:tt)::+, $arguments:tt) => {
        $($then)::+! { $arguments
            /// Mellanox ConnectX, ConnectX-2 and ConnectX-3.
            pub Mlx4 "mlx4" mlx4 [Mlx4];
            /// Broadcom NetXtreme.
            pub BnxtRe "bnxt_re" bnxt_re [BnxtRe];
            /// Mellanox InfiniHost: Tavor, Arbel and Sinai.
            pub Mthca "mthca" mthca [Arbel in arbel, Tavor in tavor];
            /// Soft-RoCE, the software device of Linux.
            pub(crate) Rxe "rxe" rxe [Rxe];
        }
    };
}

pub(crate) use families;
pub(crate) use rings::dispatch;
pub use rings::{CompletionRing, RecvRing, SendRing, SharedRing};
