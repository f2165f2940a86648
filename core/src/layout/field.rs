//! Where a field lies, and how its value is read and written.

use core::fmt;
use core::marker::PhantomData;

use super::{Kind, Layout, Sealed};

/// The order of the bytes in a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum ByteOrder {
    /// The most significant byte comes first.
    Big,
    /// The least significant byte comes first.
    Little,
}

impl ByteOrder {
    /// The order of the CPU that this is built for.
    pub const NATIVE: Self = if cfg!(target_endian = "big") { Self::Big } else { Self::Little };
}

impl fmt::Display for ByteOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Big => "big-endian",
            Self::Little => "little-endian",
        })
    }
}

/// Some bits of a number at a byte offset, or a run of bytes there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

    /// The field's bits, in their place in its number. Zero for a run of bytes.
    pub(crate) const fn bits_in_number(self) -> u64 {
        if self.width == 0 { 0 } else { self.mask() << self.shift }
    }

    /// The same bits, in a number that has been copied out on its own.
    pub(crate) const fn alone(self) -> Self {
        Self { offset: 0, ..self }
    }

    #[inline(always)]
    const fn mask(self) -> u64 {
        u64::MAX >> (64 - self.width)
    }

    /// Where the `N` bytes of the place start in `size` bytes. Slicing would do, but a build for
    /// size leaves its helpers as calls, and then no access folds to a load or a store.
    #[inline(always)]
    fn within<const N: usize>(self, size: usize) -> usize {
        assert!(self.offset <= size && N <= size - self.offset, "the field lies outside its bytes");
        self.offset
    }

    #[inline(always)]
    fn run<const N: usize>(self, bytes: &[u8]) -> [u8; N] {
        // SAFETY: the run is inside the slice, and needs no alignment.
        unsafe { *bytes.as_ptr().add(self.within::<N>(bytes.len())).cast() }
    }

    #[inline(always)]
    fn put_run<const N: usize>(self, bytes: &mut [u8], run: [u8; N]) {
        let offset = self.within::<N>(bytes.len());
        // SAFETY: as in `run`.
        unsafe { *bytes.as_mut_ptr().add(offset).cast() = run }
    }

    #[inline(always)]
    fn load(self, bytes: &[u8], order: ByteOrder) -> u64 {
        match (self.unit, order) {
            (1, _) => u8::from_ne_bytes(self.run(bytes)).into(),
            (2, ByteOrder::Big) => u16::from_be_bytes(self.run(bytes)).into(),
            (2, ByteOrder::Little) => u16::from_le_bytes(self.run(bytes)).into(),
            (4, ByteOrder::Big) => u32::from_be_bytes(self.run(bytes)).into(),
            (4, ByteOrder::Little) => u32::from_le_bytes(self.run(bytes)).into(),
            (_, ByteOrder::Big) => u64::from_be_bytes(self.run(bytes)),
            (_, ByteOrder::Little) => u64::from_le_bytes(self.run(bytes)),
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
        match (self.unit, order) {
            (1, _) => self.put_run(bytes, [number as u8]),
            (2, ByteOrder::Big) => self.put_run(bytes, (number as u16).to_be_bytes()),
            (2, ByteOrder::Little) => self.put_run(bytes, (number as u16).to_le_bytes()),
            (4, ByteOrder::Big) => self.put_run(bytes, (number as u32).to_be_bytes()),
            (4, ByteOrder::Little) => self.put_run(bytes, (number as u32).to_le_bytes()),
            (_, ByteOrder::Big) => self.put_run(bytes, number.to_be_bytes()),
            (_, ByteOrder::Little) => self.put_run(bytes, number.to_le_bytes()),
        }
    }
}

/// A type that a field can have: a number, a flag, a code, a run of bytes or another layout.
///
/// This trait is sealed: it cannot be implemented outside this project.
pub trait Value: Copy + fmt::Debug + Sealed {
    #[doc(hidden)]
    const BITS: usize;
    #[doc(hidden)]
    const KIND: Kind;
    #[doc(hidden)]
    fn read(bytes: &[u8], place: Place, order: ByteOrder) -> Self;
    #[doc(hidden)]
    fn write(self, bytes: &mut [u8], place: Place, order: ByteOrder);
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Sealed for $number {}

        impl Value for $number {
            const KIND: Kind = Kind::Number;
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

impl Sealed for bool {}

impl Value for bool {
    const KIND: Kind = Kind::Flag;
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

impl<const N: usize> Sealed for [u8; N] {}

impl<const N: usize> Value for [u8; N] {
    const KIND: Kind = Kind::Bytes(N);
    const BITS: usize = 8 * N;

    #[inline(always)]
    fn read(bytes: &[u8], place: Place, _: ByteOrder) -> Self {
        place.run(bytes)
    }

    #[inline(always)]
    fn write(self, bytes: &mut [u8], place: Place, _: ByteOrder) {
        place.put_run(bytes, self);
    }
}

/// A field of type `T` in layout `L`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

    #[doc(hidden)]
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
        self.place.bits_in_number()
    }

    /// The largest number that the field holds: `set` drops higher bits. Zero for a run of bytes.
    pub const fn max(self) -> u64 {
        self.mask() >> self.place.shift
    }
}
