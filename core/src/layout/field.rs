//! Where a field lies, and how its value is read and written.

use core::fmt;
use core::marker::PhantomData;

use super::Layout;

/// The order of the bytes in a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    /// The most significant byte comes first.
    Big,
    /// The least significant byte comes first.
    Little,
}

/// Some bits of a number at a byte offset, or a run of bytes there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    offset: usize,
    /// The size of the number in bytes, or zero for a run of bytes.
    unit: usize,
    shift: u32,
    width: u32,
}

/// The words that a declaration uses to name a place.
#[doc(hidden)]
impl Place {
    pub const fn number(offset: usize, unit: usize) -> Self {
        Self { offset, unit, shift: 0, width: 8 * unit as u32 }
    }

    pub const fn bits(self, high: u32, low: u32) -> Self {
        assert!(low <= high && high < self.width, "the bits lie outside their number");
        Self { shift: low, width: high - low + 1, ..self }
    }
}

impl Place {
    /// The offset of the number or run that holds the field.
    pub const fn offset(self) -> usize {
        self.offset
    }

    /// The size of the number that holds the field.
    pub(crate) const fn unit(self) -> usize {
        self.unit
    }

    /// The same bits, in a number that has been copied out on its own.
    pub(crate) const fn alone(self) -> Self {
        Self { offset: 0, ..self }
    }

    #[inline(always)]
    const fn mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    #[inline(always)]
    fn load(self, bytes: &[u8], order: ByteOrder) -> u64 {
        let (source, mut number) = (&bytes[self.offset..][..self.unit], [0; 8]);
        match order {
            ByteOrder::Big => {
                number[8 - self.unit..].copy_from_slice(source);
                u64::from_be_bytes(number)
            }
            ByteOrder::Little => {
                number[..self.unit].copy_from_slice(source);
                u64::from_le_bytes(number)
            }
        }
    }

    #[inline(always)]
    fn get(self, bytes: &[u8], order: ByteOrder) -> u64 {
        self.load(bytes, order) >> self.shift & self.mask()
    }

    #[inline(always)]
    fn set(self, bytes: &mut [u8], order: ByteOrder, value: u64) {
        let others = self.load(bytes, order) & !(self.mask() << self.shift);
        let number = others | (value & self.mask()) << self.shift;
        let target = &mut bytes[self.offset..][..self.unit];
        match order {
            ByteOrder::Big => target.copy_from_slice(&number.to_be_bytes()[8 - self.unit..]),
            ByteOrder::Little => target.copy_from_slice(&number.to_le_bytes()[..self.unit]),
        }
    }
}

/// A type that a field can have: a number, a flag, a code, a run of bytes or another layout.
///
/// Its items serve the layout declarations, and are not for other use.
pub trait Value: Copy + fmt::Debug {
    #[doc(hidden)]
    const BITS: usize;
    #[doc(hidden)]
    fn read(bytes: &[u8], place: Place, order: ByteOrder) -> Self;
    #[doc(hidden)]
    fn write(self, bytes: &mut [u8], place: Place, order: ByteOrder);
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Value for $number {
            const BITS: usize = <$number>::BITS as usize;

            #[inline(always)]
            fn read(bytes: &[u8], place: Place, order: ByteOrder) -> Self {
                place.get(bytes, order) as Self
            }

            #[inline(always)]
            fn write(self, bytes: &mut [u8], place: Place, order: ByteOrder) {
                place.set(bytes, order, self.into());
            }
        }
    )*};
}
numbers!(u8, u16, u32, u64);

impl Value for bool {
    const BITS: usize = 1;

    #[inline(always)]
    fn read(bytes: &[u8], place: Place, order: ByteOrder) -> Self {
        place.get(bytes, order) != 0
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8], place: Place, order: ByteOrder) {
        place.set(bytes, order, self.into());
    }
}

impl<const N: usize> Value for [u8; N] {
    const BITS: usize = 8 * N;

    #[inline(always)]
    fn read(bytes: &[u8], place: Place, _: ByteOrder) -> Self {
        let mut run = [0; N];
        run.copy_from_slice(&bytes[place.offset..][..N]);
        run
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8], place: Place, _: ByteOrder) {
        bytes[place.offset..][..N].copy_from_slice(&self);
    }
}

/// A field of type `T` in layout `L`.
#[derive(Clone, Copy, Debug)]
pub struct Field<L, T> {
    place: Place,
    types: PhantomData<fn(L) -> T>,
}

impl<L: Layout, T: Value> Field<L, T> {
    /// Checked when the declaration is compiled, so that no access can be out of bounds.
    #[doc(hidden)]
    pub const fn new(place: Place) -> Self {
        let size = if place.unit == 0 { T::BITS / 8 } else { place.unit };
        assert!(place.offset + size <= L::SIZE, "the field lies outside its layout");
        assert!(place.width as usize <= T::BITS, "the field is wider than its type");
        Self { place, types: PhantomData }
    }

    /// Where the field lies.
    pub const fn place(self) -> Place {
        self.place
    }

    /// The offset of the number or run that holds the field.
    pub const fn offset(self) -> usize {
        self.place.offset
    }

    /// The position of the field's lowest bit in its number.
    pub const fn shift(self) -> u32 {
        self.place.shift
    }

    /// The field's bits, in their place in its number. Zero for a run of bytes.
    pub const fn mask(self) -> u64 {
        if self.place.width == 0 { 0 } else { self.place.mask() << self.place.shift }
    }
}
