//! One enum for each kind of ring, with a variant for each ring that the table lists.

/// Calls `$then` with a row for each ring of the table: variant, feature and module.
macro_rules! rings {
    ($then:ident! $arguments:tt) => {
        $crate::families::families! { $crate::families::rings::flatten, ($then $arguments) }
    };
}

macro_rules! flatten {
    (($then:ident $arguments:tt) $(
        $(#[$doc:meta])* $vis:vis $family:ident $feature:literal $module:ident [$($variant:ident $(in $inner:ident)?),*];
    )*) => {
        $crate::families::rings::$then! { $arguments $($($variant $feature $module $(::$inner)?;)*)* }
    };
}

macro_rules! rows {
    (() $($variant:ident $feature:literal $($module:ident)::+;)*) => {
        /// A ring's place among those that are built.
        #[derive(Clone, Copy)]
        pub(crate) enum Row {
            $(#[cfg(feature = $feature)] $variant,)*
        }

        const ROWS: usize = [$(#[cfg(feature = $feature)] Row::$variant,)*].len();
    };
}

/// Something for each ring, such as a function that is compiled for it alone. The data path picks
/// one with a single load, however many families are built.
#[derive(Debug)]
pub(crate) struct ByRing<T>(pub [T; ROWS]);

impl<T: Copy> ByRing<T> {
    #[inline]
    pub fn get(&self, row: Row) -> T {
        self.0[row as usize]
    }
}

/// One family's ring, as a variant of the enum `E`.
pub(crate) trait Variant<E> {
    /// # Safety
    ///
    /// The enum holds this variant.
    unsafe fn of(ring: &mut E) -> &mut Self;
}

macro_rules! declare {
    (($(#[$doc:meta])* $ring:ident) $($variant:ident $feature:literal $($module:ident)::+;)*) => {
        $(#[$doc])*
        #[derive(Debug)]
        #[repr(C, u8)]
        #[allow(missing_docs, clippy::large_enum_variant, reason = "rings are used in place")]
        pub enum $ring {
            $(#[cfg(feature = $feature)] $variant(crate::families::$($module)::+::$ring),)*
        }

        impl $ring {
            #[inline]
            pub(crate) fn row(&self) -> Row {
                match self {
                    $(#[cfg(feature = $feature)] Self::$variant(_) => Row::$variant,)*
                }
            }
        }

        $(
            #[cfg(feature = $feature)]
            impl Variant<$ring> for crate::families::$($module)::+::$ring {
                #[inline]
                unsafe fn of(ring: &mut $ring) -> &mut Self {
                    match ring {
                        $ring::$variant(ring) => ring,
                        // SAFETY: the caller's duty covers it.
                        #[allow(unreachable_patterns)]
                        _ => unsafe { core::hint::unreachable_unchecked() },
                    }
                }
            }
        )*
    };
}

macro_rules! arms {
    (($ring:ident, $value:expr, $name:ident => $body:expr) $($variant:ident $feature:literal $($module:ident)::+;)*) => {
        match $value {
            $(#[cfg(feature = $feature)] $crate::families::$ring::$variant($name) => $body,)*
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
    ($($arguments:tt)*) => { $crate::families::rings::rings!(arms!($($arguments)*)) };
}

macro_rules! items {
    (($ring:ident, $name:ident => $item:expr) $($variant:ident $feature:literal $($module:ident)::+;)*) => {
        $crate::families::rings::ByRing([$(
            #[cfg(feature = $feature)]
            {
                type $name = $crate::families::$($module)::+::$ring;
                $item
            },
        )*])
    };
}

/// Makes a [`ByRing`] from an expression in which `$name` is the type of each ring in turn.
macro_rules! by_ring {
    ($($arguments:tt)*) => { $crate::families::rings::rings!(items!($($arguments)*)) };
}

pub(crate) use {arms, by_ring, declare, dispatch, flatten, items, rings, rows};

rings!(rows!());

rings!(declare!(
    /// The poster's side of a send queue.
    SendRing
));
rings!(declare!(
    /// The poster's side of a receive queue.
    RecvRing
));
rings!(declare!(
    /// The poster's side of a shared receive queue.
    SharedRing
));
rings!(declare!(
    /// The poller's side of a completion queue.
    CompletionRing
));
