//! The two macros that declare layouts and codes. The model's wire formats use them too.

/// Declares layouts. A place is `byte`, `half`, `word` or `quad` (a number of 1, 2, 4 or 8 bytes,
/// at any offset) with an optional bit or range of bits, or `bytes` for an array or a layout.
///
/// ```
/// bareverbs::layouts! {
///     /// An example.
///     pub struct Entry[16, Big] {
///         /// A queue number.
///         QUEUE: u32 = word(0x00)[23:0];
///         /// Who owns the entry.
///         OWNER: bool = byte(0x0f)[7];
///         /// A station address.
///         MAC: [u8; 6] = bytes(0x04);
///     }
/// }
///
/// let entry = Entry::ZERO.with(Entry::QUEUE, 0xff12_3456).with(Entry::OWNER, true);
/// assert_eq!(entry.0[..4], [0, 0x12, 0x34, 0x56]);
/// assert_eq!(entry.0[15], 0x80);
/// assert_eq!(entry.get(Entry::QUEUE), 0x12_3456);
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! layouts {
    ($(
        $(#[$doc:meta])*
        $vis:vis struct $name:ident[$size:expr, $order:ident] {$(
            $(#[$field_doc:meta])*
            $field:ident: $type:ty = $unit:ident($offset:expr) $([$high:literal $(: $low:literal)?])?;
        )*}
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        $vis struct $name(pub [u8; $size]);

        #[allow(dead_code, reason = "a private layout need not use them all")]
        impl $name {
            /// The size in bytes.
            pub const SIZE: usize = $size;
            /// The value with every byte zero.
            pub const ZERO: Self = Self([0; $size]);
            $(
                $(#[$field_doc])*
                pub const $field: $crate::layout::Field<Self, $type> = $crate::layout::Field::new(
                    $crate::layouts!(@bits $crate::layouts!(@$unit $offset) $(, $high $(, $low)?)?),
                );
            )*

            /// Reads a field.
            #[inline(always)]
            pub fn get<T: $crate::layout::Value>(&self, field: $crate::layout::Field<Self, T>) -> T {
                T::read(&self.0, field.place(), $crate::layout::ByteOrder::$order)
            }

            /// Writes a field. Bits that do not fit are dropped.
            #[inline(always)]
            pub fn set<T: $crate::layout::Value>(&mut self, field: $crate::layout::Field<Self, T>, value: T) {
                value.write(&mut self.0, field.place(), $crate::layout::ByteOrder::$order);
            }

            /// Returns this value with a field changed.
            #[inline(always)]
            #[must_use]
            pub fn with<T: $crate::layout::Value>(mut self, field: $crate::layout::Field<Self, T>, value: T) -> Self {
                self.set(field, value);
                self
            }
        }

        // Evaluates every field, so that one that does not fit fails the build.
        const _: &$crate::layout::Schema = <$name as $crate::layout::Layout>::SCHEMA;

        impl $crate::layout::Sealed for $name {}

        impl $crate::layout::Layout for $name {
            const NAME: &'static str = stringify!($name);
            const SIZE: usize = $size;
            const ORDER: $crate::layout::ByteOrder = $crate::layout::ByteOrder::$order;
            const ZERO: Self = Self([0; $size]);
            const SCHEMA: &'static $crate::layout::Schema = &$crate::layout::Schema {
                name: stringify!($name),
                size: $size,
                order: $crate::layout::ByteOrder::$order,
                fields: &[$($crate::layout::Declared {
                    name: stringify!($field),
                    place: Self::$field.place(),
                    kind: <$type as $crate::layout::Value>::KIND,
                },)*],
            };
        }

        impl $crate::layout::Value for $name {
            const BITS: usize = 8 * $size;
            const KIND: $crate::layout::Kind =
                $crate::layout::Kind::Layout(<Self as $crate::layout::Layout>::SCHEMA);

            #[inline(always)]
            fn read(bytes: &[u8], place: $crate::layout::Place, order: $crate::layout::ByteOrder) -> Self {
                Self($crate::layout::Value::read(bytes, place, order))
            }

            #[inline(always)]
            fn write(self, bytes: &mut [u8], place: $crate::layout::Place, order: $crate::layout::ByteOrder) {
                $crate::layout::Value::write(self.0, bytes, place, order);
            }
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                Self::ZERO
            }
        }

        impl From<[u8; $size]> for $name {
            #[inline]
            fn from(bytes: [u8; $size]) -> Self {
                Self(bytes)
            }
        }

        impl From<$name> for [u8; $size] {
            #[inline]
            fn from(value: $name) -> Self {
                value.0
            }
        }

        impl AsRef<[u8]> for $name {
            #[inline(always)]
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }

        impl AsMut<[u8]> for $name {
            #[inline(always)]
            fn as_mut(&mut self) -> &mut [u8] {
                &mut self.0
            }
        }

        impl ::core::fmt::Debug for $name {
            #[inline]
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                f.debug_struct(stringify!($name))
                    $(.field(stringify!($field), &self.get(Self::$field)))*
                    .finish()
            }
        }
    )*};
    (@bytes $offset:expr) => { $crate::layout::Place::number($offset, 0) };
    (@byte $offset:expr) => { $crate::layout::Place::number($offset, 1) };
    (@half $offset:expr) => { $crate::layout::Place::number($offset, 2) };
    (@word $offset:expr) => { $crate::layout::Place::number($offset, 4) };
    (@quad $offset:expr) => { $crate::layout::Place::number($offset, 8) };
    (@bits $place:expr) => { $place };
    (@bits $place:expr, $bit:literal) => { $place.bits($bit, $bit) };
    (@bits $place:expr, $high:literal, $low:literal) => { $place.bits($high, $low) };
}

/// Declares codes: numbers with named values, which keep the values that have no name.
///
/// ```
/// bareverbs::codes! {
///     /// An example.
///     pub struct Status(u8) {
///         /// It worked.
///         OK = 0;
///     }
/// }
///
/// assert_eq!(format!("{:?} {:?}", Status::OK, Status(0x21)), "OK Status(0x21)");
/// assert_eq!(format!("{} {}", Status::OK, Status(0x21)), "OK 0x21");
/// ```
#[doc(hidden)]
#[macro_export]
macro_rules! codes {
    ($(
        $(#[$doc:meta])*
        $vis:vis struct $name:ident($number:ty) {$(
            $(#[$value_doc:meta])*
            $value:ident = $code:expr;
        )*}
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(transparent)]
        $vis struct $name(pub $number);

        impl $name {
            $($(#[$value_doc])* pub const $value: Self = Self($code);)*

            /// The value's name, if it has one.
            #[inline]
            pub const fn name(self) -> Option<&'static str> {
                // One string of all the names takes far less room than a `match` with one for each.
                const CODES: &[($number, u8)] = &[$(($name::$value.0, stringify!($value).len() as u8)),*];
                let (mut codes, mut names) = (CODES, concat!($(stringify!($value)),*));
                while let [(code, len), rest @ ..] = codes
                    && let Some((name, later)) = names.split_at_checked(*len as usize)
                {
                    if *code == self.0 {
                        return Some(name);
                    }
                    (codes, names) = (rest, later);
                }
                None
            }
        }

        impl ::core::fmt::Debug for $name {
            #[inline]
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "{}({:#x})", stringify!($name), self.0),
                }
            }
        }

        impl ::core::fmt::Display for $name {
            #[inline]
            fn fmt(&self, f: &mut ::core::fmt::Formatter<'_>) -> ::core::fmt::Result {
                match self.name() {
                    Some(name) => f.pad(name),
                    None => write!(f, "{:#x}", self.0),
                }
            }
        }

        impl From<$number> for $name {
            #[inline]
            fn from(number: $number) -> Self {
                Self(number)
            }
        }

        impl From<$name> for $number {
            #[inline]
            fn from(code: $name) -> Self {
                code.0
            }
        }

        $crate::codes!(@value $name($number) $crate::layout::Kind::Code(|number| $name(number as _).name()));
    )*};
    (@value $name:ident($inner:ty) $kind:expr) => {
        impl $crate::layout::Sealed for $name {}

        impl $crate::layout::Value for $name {
            const BITS: usize = <$inner as $crate::layout::Value>::BITS;
            const KIND: $crate::layout::Kind = $kind;

            #[inline(always)]
            fn read(bytes: &[u8], place: $crate::layout::Place, order: $crate::layout::ByteOrder) -> Self {
                Self($crate::layout::Value::read(bytes, place, order))
            }

            #[inline(always)]
            fn write(self, bytes: &mut [u8], place: $crate::layout::Place, order: $crate::layout::ByteOrder) {
                $crate::layout::Value::write(self.0, bytes, place, order);
            }
        }
    };
}
