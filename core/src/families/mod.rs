//! The families that cargo features have selected, as one enum for each kind of ring.

#[cfg(feature = "bnxt_re")]
pub mod bnxt_re;
#[cfg(any(feature = "mlx4", feature = "mthca"))]
pub(crate) mod hcr;
#[cfg(feature = "mlx4")]
pub mod mlx4;
#[cfg(feature = "mthca")]
pub mod mthca;
#[cfg(feature = "rxe")]
pub(crate) mod rxe;

#[cfg(not(any(feature = "mlx4", feature = "bnxt_re", feature = "mthca", feature = "rxe")))]
compile_error!("select at least one card family, such as the feature `mlx4`");

/// The table of families: variant, feature and module. It calls `$then` with its rows.
macro_rules! families {
    ($then:ident! $arguments:tt) => {
        $crate::families::$then! { $arguments
            Mlx4 "mlx4" mlx4;
            BnxtRe "bnxt_re" bnxt_re;
            Arbel "mthca" mthca::arbel;
            Tavor "mthca" mthca::tavor;
            Rxe "rxe" rxe;
        }
    };
}

macro_rules! rows {
    (() $($variant:ident $feature:literal $($module:ident)::+;)*) => {
        /// A family's place in the table.
        #[allow(dead_code, reason = "a feature may leave a family out")]
        pub(crate) enum Row {
            $($variant,)*
        }
    };
}

macro_rules! declare {
    (($(#[$doc:meta])* $ring:ident) $($variant:ident $feature:literal $($module:ident)::+;)*) => {
        $(#[$doc])*
        #[derive(Debug)]
        #[repr(u8)]
        #[allow(missing_docs, clippy::large_enum_variant, reason = "rings are used in place")]
        pub enum $ring {
            $(#[cfg(feature = $feature)] $variant(crate::families::$($module)::+::$ring) = 1 << Row::$variant as u8,)*
        }

        impl $ring {
            /// Whether it is that family's. Testing one bit after another is quicker than a jump
            /// table, and needs no register.
            #[inline]
            pub(crate) fn is(&self, row: Row) -> bool {
                // SAFETY: an enum with this representation starts with its tag.
                unsafe { *core::ptr::from_ref(self).cast::<u8>() & 1 << row as u8 != 0 }
            }
        }
    };
}

macro_rules! arms {
    (($ring:ident, $value:expr, $name:ident => $body:expr) $($variant:ident $feature:literal $($module:ident)::+;)*) => {
        match $value {
            $(#[cfg(feature = $feature)] ring if ring.is($crate::families::Row::$variant) => match ring {
                $crate::families::$ring::$variant($name) => $body,
                // SAFETY: each family's tag is its own bit.
                #[allow(unreachable_patterns, unused_unsafe)]
                _ => unsafe { core::hint::unreachable_unchecked() },
            },)*
            // SAFETY: every family has been tried.
            #[allow(unused_unsafe)]
            _ => unsafe { core::hint::unreachable_unchecked() },
        }
    };
    (($ring:ident, $values:expr, ($a:ident, $b:ident) => $body:expr, else $other:expr) $($variant:ident $feature:literal $($module:ident)::+;)*) => {
        match $values {
            $(#[cfg(feature = $feature)] ($crate::families::$ring::$variant($a), $crate::families::$ring::$variant($b)) => $body,)*
            #[allow(unreachable_patterns)]
            _ => $other,
        }
    };
}

/// Runs an expression on whichever family's ring an enum holds, or on two of the same family.
macro_rules! dispatch {
    ($($arguments:tt)*) => { $crate::families::families!(arms!($($arguments)*)) };
}

pub(crate) use {arms, declare, dispatch, families, rows};

families!(rows!());

families!(declare!(
    /// The poster's side of a send queue.
    SendRing
));
families!(declare!(
    /// The poster's side of a receive queue.
    RecvRing
));
families!(declare!(
    /// The poster's side of a shared receive queue.
    SharedRing
));
families!(declare!(
    /// The poller's side of a completion queue.
    CompletionRing
));

/// A path as a family's datagram descriptors want it. Only that family reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(align(8))]
pub struct AddressVector(pub [u8; 48]);
