//! Firmware commands, taken apart by the declared layouts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use bareverbs::decode::{Part, Value};
use bareverbs::layout::Layout;

bareverbs::layouts! {
    /// The start of a management datagram.
    pub struct MadHeader[24, Big] {
        BASE_VERSION: u8 = byte(0);
        CLASS: u8 = byte(1);
        CLASS_VERSION: u8 = byte(2);
        METHOD: u8 = byte(3);
        ATTRIBUTE: u16 = half(16);
        ATTRIBUTE_MODIFIER: u32 = word(20);
    }
}

/// A command as the card saw it.
pub struct Sent<'a> {
    pub opcode: u16,
    pub variant: u8,
    pub modifier: u32,
    pub input: u64,
    pub inbox: &'a [u8],
}

impl Sent<'_> {
    /// The start of its [`Kind::detail`].
    pub fn detail(&self) -> String {
        if self.variant == 0 { String::new() } else { format!("/{}", self.variant) }
    }
}

/// Commands that are compared with each other.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    pub name: &'static str,
    /// The operation modifier, and the transport or the kind of key.
    pub detail: String,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, self.detail)
    }
}

type Fields = BTreeMap<String, BTreeSet<String>>;

/// For each kind of command, every value that each field had.
#[derive(Default)]
pub struct Trace(pub BTreeMap<Kind, Fields>);

impl Trace {
    pub fn add(&mut self, (kind, found): (Kind, Found)) {
        let fields = self.0.entry(kind).or_default();
        for (field, value) in found.0 {
            fields.entry(field).or_default().insert(value);
        }
    }
}

/// The fields of one command, and their values.
#[derive(Default)]
pub struct Found(pub Vec<(String, String)>);

impl Found {
    /// Notes each field, and each bit that is set but in no field.
    pub fn read<L: Layout>(&mut self, bytes: &[u8]) -> L {
        let value = L::read_padded(bytes);
        self.note(Part::of(&value));
        value
    }

    pub fn note(&mut self, part: Part<'_>) {
        self.take_apart(part.name(), part);
        for (offset, stray) in part.unknown_bits() {
            self.0.push((format!("{}.byte {offset:#x}", part.name()), format!("{stray:#x}")));
        }
    }

    fn take_apart(&mut self, prefix: &str, part: Part<'_>) {
        for field in part.fields() {
            match field.value() {
                Value::Layout(nested) => self.take_apart(field.name(), nested),
                value => self.0.push((format!("{prefix}.{}", field.name()), value.to_string())),
            }
        }
    }
}
