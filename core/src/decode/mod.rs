//! Takes descriptors, completions, events, contexts and firmware messages apart, field by field.
//!
//! A [`Decoder`] knows one kind of thing of one family. It cuts bytes into [`Part`]s, such as the
//! segments of a request, and each part lists its [`Field`]s and the bits that lie in none. No
//! byte is left out, and a value that has no name is shown as a number. Only [`Dump`], which reads
//! hex as people paste it, needs a heap.
//!
//! ```
//! use bareverbs::Family;
//! use bareverbs::decode::{Decoder, Dump, Value};
//!
//! let log = "[   71.042] <mlx4_ib> dump_cqe: CQE contents 00000048 00000000 00000000 00000000 \
//!            00000000 00000000 00036b02 0000005e";
//! let decoder = Decoder::new(Family::Mlx4, "cqe")?;
//! let dump = Dump::read(log, decoder.order())?;
//! let decoded = decoder.decode(dump.bytes())?;
//! println!("{decoded}");
//!
//! let entry = decoded.parts().next().ok_or("no entry")?;
//! assert_eq!(entry.get("QPN"), Some(Value::Number(0x48)));
//! assert_eq!(entry.get("SYNDROME").ok_or("no error")?.to_string(), "LOCAL_QP_OPERATION (0x2)");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(feature = "alloc")]
mod dump;
mod error;
mod part;
mod show;
#[cfg(test)]
pub(crate) mod tests;
pub(crate) mod walk;

use core::fmt;

#[cfg(feature = "alloc")]
pub use dump::{Dump, DumpError};
pub use error::Error;
pub use part::{Field, Part, Value};
use walk::{Catalog, Recipe, Walk};

use crate::Family;
use crate::families::{Driver, with_driver};
use crate::layout::{ByteOrder, Schema};

/// The most bytes that are decoded at once: 1 MiB.
pub const MAX_BYTES: usize = 1 << 20;

fn catalog(family: Family) -> Option<&'static Catalog> {
    with_driver!(family, D => D::CATALOG)
}

/// Whether two names differ in no more than letter case, hyphens and underscores.
pub(crate) fn same_name(a: &str, b: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = u8> {
        name.trim().bytes().filter(|c| !b"-_".contains(c)).map(|c| c.to_ascii_lowercase())
    }
    letters(a).eq(letters(b))
}

/// Reads one kind of thing of one family.
#[derive(Clone, Copy)]
pub struct Decoder {
    family: Family,
    order: ByteOrder,
    way: Way,
}

#[derive(Clone, Copy)]
enum Way {
    Recipe(&'static Recipe),
    Layout(&'static Schema),
}

impl Decoder {
    /// The decoder with a name from [`all`](Self::all), such as `wqe`, `cqe`, `eqe` or `qp`, or with
    /// that of any of the family's layouts. Letter case, hyphens and underscores do not count.
    pub fn new(family: Family, name: &str) -> Result<Self, Error> {
        let catalog = catalog(family).ok_or(Error::NotBuilt(family))?;
        if let Some((_, why)) = catalog.ambiguous.iter().find(|(it, _)| same_name(it, name)) {
            return Err(Error::Ambiguous(why));
        }
        Self::of(family, catalog)
            .find(|it| same_name(it.name(), name))
            .ok_or(Error::UnknownName(family))
    }

    /// Every decoder of the families that cargo features have selected.
    pub fn all() -> impl Iterator<Item = Self> {
        Family::ALL.iter().filter_map(|&family| Some(Self::of(family, catalog(family)?))).flatten()
    }

    fn of(family: Family, catalog: &'static Catalog) -> impl Iterator<Item = Self> {
        let is_free = |name| !catalog.recipes.iter().any(|it| same_name(it.name, name));
        let layouts = catalog.layouts.iter().copied().flatten().filter(move |it| is_free(it.name));
        let ways = catalog.recipes.iter().map(Way::Recipe).chain(layouts.map(|it| Way::Layout(it)));
        ways.map(move |way| Self { family, order: catalog.order, way })
    }

    /// The family that it belongs to.
    pub fn family(self) -> Family {
        self.family
    }

    /// Its name.
    pub fn name(self) -> &'static str {
        match self.way {
            Way::Recipe(recipe) => recipe.name,
            Way::Layout(schema) => schema.name,
        }
    }

    /// What it reads, in a few words. It is `None` for a decoder that only has a layout's name.
    pub fn description(self) -> Option<&'static str> {
        match self.way {
            Way::Recipe(recipe) => Some(recipe.description),
            Way::Layout(_) => None,
        }
    }

    /// The order of the bytes in the family's numbers.
    pub fn order(self) -> ByteOrder {
        self.order
    }

    /// Cuts `bytes` into parts. Completions and events may be many, as in a ring. After anything
    /// else, what is left over is one more part.
    pub fn decode(self, bytes: &[u8]) -> Result<Decoded<'_>, Error> {
        if bytes.len() > MAX_BYTES {
            return Err(Error::TooLong { bytes: bytes.len(), limit: MAX_BYTES });
        }
        let stride = match self.way {
            _ if bytes.is_empty() => return Err(Error::Empty),
            Way::Recipe(&Recipe { stride: Some(size), .. }) => size,
            _ => bytes.len(),
        };
        if !bytes.len().is_multiple_of(stride) {
            return Err(Error::PartialEntry { bytes: bytes.len(), size: stride });
        }
        let decoded = Decoded { decoder: self, bytes, stride };
        (0..bytes.len() / stride).try_for_each(|entry| decoded.walk(entry, &mut |_| {}))?;
        Ok(decoded)
    }
}

impl fmt::Debug for Decoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Decoder({} {})", self.family(), self.name())
    }
}

/// Bytes that a [`Decoder`] has accepted. `Display` shows a line for each field.
#[derive(Clone, Copy, Debug)]
pub struct Decoded<'a> {
    decoder: Decoder,
    bytes: &'a [u8],
    stride: usize,
}

impl<'a> Decoded<'a> {
    /// The parts, in order. Each byte is in exactly one.
    pub fn parts(&self) -> impl Iterator<Item = Part<'a>> + use<'a> {
        let decoded = *self;
        // With no heap to keep them in, an entry is walked again for each of its few parts.
        let nth = move |entry, wanted| {
            let (mut index, mut found) = (0, None);
            _ = decoded.walk(entry, &mut |part| {
                found = found.or((index == wanted).then_some(part));
                index += 1;
            });
            found
        };
        (0..self.bytes.len() / self.stride)
            .flat_map(move |entry| (0..).map_while(move |index| nth(entry, index)))
    }

    fn walk(&self, entry: usize, visit: &mut dyn FnMut(Part<'a>)) -> Result<(), Error> {
        let start = entry * self.stride;
        let mut walk = Walk::new(&self.bytes[start..][..self.stride], start, visit);
        match self.decoder.way {
            Way::Recipe(recipe) => (recipe.walk)(&mut walk)?,
            Way::Layout(schema) => walk.part(schema, &[])?,
        }
        walk.finish();
        Ok(())
    }
}
