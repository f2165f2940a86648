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
        /// A kind of ring's place in the table.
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
            $(#[cfg(feature = $feature)] ring if ring.is($crate::families::rings::Row::$variant) => match ring {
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
    ($($arguments:tt)*) => { $crate::families::rings::rings!(arms!($($arguments)*)) };
}

pub(crate) use {arms, declare, dispatch, flatten, rings, rows};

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
