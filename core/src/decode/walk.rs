//! How a family says what its bytes hold.

use super::part::Hidden;
use super::{Error, Part};
use crate::layout::{ByteOrder, Layout, Schema};

pub(crate) type Walked = Result<(), Error>;
pub(crate) type Walker = fn(&mut Walk<'_, '_>) -> Walked;

/// All that can be decoded for one family.
pub(crate) struct Catalog {
    pub order: ByteOrder,
    pub recipes: &'static [Recipe],
    /// Names that other families have and that say too little here, each with the reason.
    pub ambiguous: &'static [(&'static str, &'static str)],
    pub layouts: &'static [&'static [&'static Schema]],
}

pub(crate) struct Recipe {
    pub name: &'static str,
    pub description: &'static str,
    /// The size of each entry, if there may be any number of them.
    pub stride: Option<usize>,
    pub walk: Walker,
}

impl Recipe {
    pub const fn one(name: &'static str, description: &'static str, walk: Walker) -> Self {
        Self { name, description, stride: None, walk }
    }

    /// For bytes that are one layout.
    pub const fn of<L: Layout>(name: &'static str, description: &'static str) -> Self {
        Self::one(name, description, |walk| walk.take::<L>())
    }

    pub const fn entries(self, size: usize) -> Self {
        Self { stride: Some(size), ..self }
    }
}

/// The schemas of some layouts.
macro_rules! schemas {
    ($($layout:ty),* $(,)?) => { &[$(<$layout as $crate::layout::Layout>::SCHEMA),*] };
}

/// The names of some fields of a layout, which must exist.
macro_rules! names {
    ($layout:ident: $($field:ident),*) => {
        const { &[$({ let _ = $layout::$field; stringify!($field) }),*] as &[&str] }
    };
}

pub(crate) use {names, schemas};

/// A cursor that reports each part that it passes.
pub(crate) struct Walk<'a, 'v> {
    bytes: &'a [u8],
    /// Where they start in the input.
    start: usize,
    at: usize,
    /// Where what is being read says that it ends, or else where the bytes do.
    end: usize,
    visit: &'v mut dyn FnMut(Part<'a>),
}

impl<'a, 'v> Walk<'a, 'v> {
    pub fn new(bytes: &'a [u8], start: usize, visit: &'v mut dyn FnMut(Part<'a>)) -> Self {
        Self { bytes, start, at: 0, end: bytes.len(), visit }
    }

    pub fn at(&self) -> usize {
        self.at
    }

    /// How many bytes are left before the end.
    pub fn left(&self) -> usize {
        self.end.saturating_sub(self.at)
    }

    /// Says that what is being read has `size` bytes, which must be there.
    pub fn expect(&mut self, what: &'static str, size: usize) -> Walked {
        self.require(what, size)?;
        self.end = size;
        Ok(())
    }

    /// Says that what is being read has at most `size` bytes.
    pub fn at_most(&mut self, size: usize) {
        self.end = self.end.min(size);
    }

    fn require(&self, what: &'static str, needed: usize) -> Walked {
        let bytes = self.bytes.len();
        if needed > bytes { Err(Error::Short { what, needed, bytes }) } else { Ok(()) }
    }

    /// A copy of what comes next.
    pub fn peek<L: Layout>(&self) -> Result<L, Error> {
        self.require(L::NAME, self.at + L::SIZE)?;
        Ok(L::read_padded(&self.bytes[self.at..]))
    }

    pub fn take<L: Layout>(&mut self) -> Walked {
        self.part(L::SCHEMA, &[])
    }

    pub fn take_without<L: Layout>(&mut self, hidden: Hidden) -> Walked {
        self.part(L::SCHEMA, hidden)
    }

    pub fn part(&mut self, schema: &'static Schema, hidden: Hidden) -> Walked {
        self.pass(schema.name, schema.size, Some(schema), hidden)
    }

    /// Passes bytes that have no layout.
    pub fn raw(&mut self, name: &'static str, size: usize) -> Walked {
        if size == 0 { Ok(()) } else { self.pass(name, size, None, &[]) }
    }

    fn pass(
        &mut self,
        name: &'static str,
        size: usize,
        schema: Option<&'static Schema>,
        hidden: Hidden,
    ) -> Walked {
        self.require(name, self.at.saturating_add(size))?;
        let bytes = &self.bytes[self.at..][..size];
        (self.visit)(Part { name, offset: self.start + self.at, bytes, schema, hidden });
        self.at += size;
        Ok(())
    }

    /// Passes all that nothing has described.
    pub fn finish(mut self) {
        _ = self.raw("the rest", self.bytes.len() - self.at);
    }
}
