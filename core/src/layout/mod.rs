//! Hardware byte layouts, each field declared once.
//!
//! A layout is a plain array of bytes with a typed constant for each field. Any bytes are a valid
//! value, so decoding never fails and unknown values are kept. Each family's layouts are in its
//! own `layout` module.

mod declare;
mod field;

use core::fmt;

pub use field::{ByteOrder, Field, Place, Value};

/// What every layout can do, for tools that handle them all alike.
pub trait Layout: Copy + AsRef<[u8]> + AsMut<[u8]> {
    /// The layout's name.
    const NAME: &'static str;
    /// Its size in bytes.
    const SIZE: usize;
    /// The order of the bytes in its numbers.
    const ORDER: ByteOrder;
    /// The value with every byte zero.
    const ZERO: Self;

    /// Copies a value from the start of `bytes`, or returns `None` if they are too few.
    #[inline]
    fn read_from(bytes: &[u8]) -> Option<Self> {
        let mut value = Self::ZERO;
        value.as_mut().copy_from_slice(bytes.get(..Self::SIZE)?);
        Some(value)
    }

    /// Calls `visit` with the name, place and value of each field, in the order declared.
    fn visit(&self, visit: &mut dyn FnMut(&'static str, Place, &dyn fmt::Debug));
}
