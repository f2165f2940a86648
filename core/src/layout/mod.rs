//! Hardware byte layouts, each field declared once.
//!
//! A layout is a plain array of bytes with a typed constant for each field. Any bytes are a valid
//! value, so reading never fails and unknown values are kept. Each family's layouts are in its
//! own `layout` module, and [`decode`](crate::decode) lists the fields of any of them.
//!
//! ```
//! use bareverbs::Qpn;
//! use bareverbs::layout::Layout;
//! use bareverbs::mlx4::layout::{Cqe, Syndrome};
//!
//! let entry = Cqe::ZERO.with(Cqe::QPN, Qpn(0x48)).with(Cqe::SYNDROME, Syndrome(0x77));
//! let copy = Cqe::read_from(entry.as_ref()).ok_or("too short")?;
//! assert_eq!(copy.get(Cqe::QPN), Qpn(0x48));
//! assert_eq!(copy.get(Cqe::SYNDROME).name(), None);
//! assert_eq!((Cqe::QPN.offset(), Cqe::QPN.max()), (0, 0xff_ffff));
//! # Ok::<(), &str>(())
//! ```
//!
//! A later release may name more fields and more values of a code. It changes no layout's size,
//! and moves no field.

mod declare;
mod field;
mod schema;

use core::fmt;
use core::hash::Hash;

pub use field::{ByteOrder, Field, Value};
#[doc(hidden)]
pub use {
    field::Place,
    schema::{Declared, Kind, Schema, Sealed},
};

/// What every layout can do, for tools that handle them all alike.
///
/// This trait is sealed: it cannot be implemented outside this project.
pub trait Layout: Value + Default + Eq + Hash + AsRef<[u8]> + AsMut<[u8]> {
    /// The layout's name.
    const NAME: &'static str;
    /// Its size in bytes.
    const SIZE: usize;
    /// The order of the bytes in its numbers.
    const ORDER: ByteOrder;
    /// The value with every byte zero.
    const ZERO: Self;
    #[doc(hidden)]
    const SCHEMA: &'static Schema;

    /// Copies a value from the start of `bytes`, or returns `None` if they are too few.
    #[inline]
    fn read_from(bytes: &[u8]) -> Option<Self> {
        let mut value = Self::ZERO;
        let into = value.as_mut();
        let from = bytes.get(..into.len())?;
        // SAFETY: both have that length. `copy_from_slice` would leave a panic in a build for size.
        unsafe { into.as_mut_ptr().copy_from_nonoverlapping(from.as_ptr(), from.len()) };
        Some(value)
    }

    /// Copies a value from the start of `bytes`. Those that are missing count as zero.
    fn read_padded(bytes: &[u8]) -> Self {
        let mut value = Self::ZERO;
        value.as_mut().iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
        value
    }
}

/// Two digits for each byte, with nothing between them.
pub(crate) struct Hex<'a>(pub &'a [u8]);

impl fmt::Display for Hex<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}
