//! A piece of the input, its fields and their values.

use crate::Gid;
use crate::layout::{self, ByteOrder, Declared, Kind, Layout, Schema};

/// The names of the fields that do not apply, because their bits have another meaning here.
pub(crate) type Hidden = &'static [&'static str];

/// Bytes that one layout describes, or that none does, such as inline data.
///
/// ```
/// use bareverbs::decode::Part;
/// use bareverbs::mlx4::layout::SendDoorbell;
///
/// let doorbell = SendDoorbell([0, 0, 0x48, 0x80]);
/// let part = Part::of(&doorbell);
/// assert_eq!(part.to_string(), "SendDoorbell QPN=0x48 byte[0x3]=0x80");
/// assert!(part.unknown_bits().eq([(3, 0x80)]));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Part<'a> {
    pub(super) name: &'static str,
    pub(super) offset: usize,
    /// As many as the schema has, if there is one.
    pub(super) bytes: &'a [u8],
    pub(super) schema: Option<&'static Schema>,
    pub(super) hidden: Hidden,
}

impl<'a> Part<'a> {
    /// A whole layout, with all its fields.
    pub fn of<L: Layout>(value: &'a L) -> Self {
        Self {
            name: L::NAME,
            offset: 0,
            bytes: value.as_ref(),
            schema: Some(L::SCHEMA),
            hidden: &[],
        }
    }

    /// The name of its layout, or a few words for bytes that have none.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// Where it starts in the input.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Its bytes.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// Its fields, in the order declared. Where the bytes tell which of several fields with the
    /// same bits applies, the others are left out.
    pub fn fields(&self) -> impl Iterator<Item = Field<'a>> + use<'a> {
        let part = *self;
        let order = self.schema.map_or(ByteOrder::Big, |schema| schema.order);
        let declared = self.schema.map_or(&[][..], |schema| schema.fields);
        let shown = declared.iter().filter(move |it| !part.hidden.contains(&it.name));
        shown.map(move |declared| Field { part, declared, order })
    }

    /// The value of the field with that name.
    pub fn get(&self, name: &str) -> Option<Value<'a>> {
        self.fields().find(|field| field.name() == name).map(|field| field.value())
    }

    /// The bits that are set but lie in no field: each such byte's offset in the input, and those
    /// of its bits. Fields of nested layouts count. A part with no layout has none.
    pub fn unknown_bits(&self) -> impl Iterator<Item = (usize, u8)> + use<'a> {
        let part = *self;
        let bytes = (self.offset..).zip(self.bytes).filter(move |_| part.schema.is_some());
        bytes
            .filter(|(_, byte)| **byte != 0)
            .map(move |(offset, byte)| (offset, byte & !part.covered(offset)))
            .filter(|&(_, bits)| bits != 0)
    }

    /// The bits that fields have of the input's byte at `offset`.
    fn covered(&self, offset: usize) -> u8 {
        let within = |field: &Field<'_>| (field.offset()..field.end()).contains(&offset);
        self.fields().filter(within).fold(0, |bits, field| {
            bits | match (field.value(), field.order) {
                (Value::Layout(nested), _) => nested.covered(offset),
                (Value::Bytes(_) | Value::Gid(_), _) => u8::MAX,
                (_, ByteOrder::Little) => (field.mask() >> (8 * (offset - field.offset()))) as u8,
                (_, ByteOrder::Big) => (field.mask() >> (8 * (field.end() - 1 - offset))) as u8,
            }
        })
    }
}

impl PartialEq for Part<'_> {
    fn eq(&self, other: &Self) -> bool {
        (self.name, self.offset, self.bytes) == (other.name, other.offset, other.bytes)
    }
}

impl Eq for Part<'_> {}

/// One field of a [`Part`].
#[derive(Clone, Copy, Debug)]
pub struct Field<'a> {
    part: Part<'a>,
    declared: &'static Declared,
    order: ByteOrder,
}

impl<'a> Field<'a> {
    /// The name of its constant in the layout.
    pub fn name(&self) -> &'static str {
        self.declared.name
    }

    /// Where the number or the run of bytes that holds it starts in the input.
    pub fn offset(&self) -> usize {
        self.part.offset + self.declared.place.offset()
    }

    /// The size of that number or run, in bytes.
    pub fn size(&self) -> usize {
        match self.declared.kind {
            Kind::Flag | Kind::Number | Kind::Code(_) => self.declared.place.unit(),
            Kind::Bytes(size) => size,
            Kind::Gid => size_of::<Gid>(),
            Kind::Layout(schema) => schema.size,
        }
    }

    /// Its bits, in their place in that number. Zero for a run of bytes.
    pub fn mask(&self) -> u64 {
        self.declared.place.bits_in_number()
    }

    /// What it holds.
    pub fn value(&self) -> Value<'a> {
        let (place, bytes) = (self.declared.place, self.part.bytes);
        let number = || layout::Value::read(bytes, place, self.order);
        let run = &bytes[place.offset()..][..self.size()];
        match self.declared.kind {
            Kind::Flag => Value::Flag(number() != 0),
            Kind::Number => Value::Number(number()),
            Kind::Code(name) => Value::Code(number(), name(number())),
            Kind::Bytes(_) => Value::Bytes(run),
            Kind::Gid => Value::Gid(layout::Value::read(bytes, place, self.order)),
            Kind::Layout(schema) => Value::Layout(Part {
                name: schema.name,
                offset: self.offset(),
                bytes: run,
                schema: Some(schema),
                hidden: self.part.hidden,
            }),
        }
    }

    fn end(&self) -> usize {
        self.offset() + self.size()
    }
}

/// What a [`Field`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value<'a> {
    /// One bit.
    Flag(bool),
    /// A count, an address, a key or the number of an object.
    Number(u64),
    /// A number that stands for something, and its name if it has one.
    Code(u64, Option<&'static str>),
    /// A run of bytes.
    Bytes(&'a [u8]),
    /// A global address.
    Gid(Gid),
    /// Another layout.
    Layout(Part<'a>),
}
