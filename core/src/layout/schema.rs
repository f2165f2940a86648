//! A layout's declaration as data, which the decoders read. Only the macros name these items.
#![allow(missing_docs)]

use super::{ByteOrder, Place};

pub trait Sealed {}

#[derive(Debug)]
pub struct Schema {
    pub name: &'static str,
    pub size: usize,
    pub order: ByteOrder,
    pub fields: &'static [Declared],
}

#[derive(Debug)]
pub struct Declared {
    pub name: &'static str,
    pub place: Place,
    pub kind: Kind,
}

/// How a field's value is shown.
#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Flag,
    Number,
    /// With the function that names a value.
    Code(fn(u64) -> Option<&'static str>),
    /// With how many there are.
    Bytes(usize),
    Gid,
    Layout(&'static Schema),
}
