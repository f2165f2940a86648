//! Doorbells that come in two halves.

use alloc::collections::BTreeMap;

use crate::Rule;
use crate::function::{Function, require, violation};

/// For each doorbell page, the first word of a 64-bit doorbell from a 32-bit CPU, and its offset.
#[derive(Default)]
pub(crate) struct Halves(BTreeMap<u32, (usize, [u8; 4])>);

impl Halves {
    /// Takes a store to a 64-bit doorbell, and returns the doorbell once it is whole.
    pub(crate) fn join(
        &mut self,
        function: &mut Function,
        (page, offset): (u32, usize),
        bytes: &[u8],
    ) -> Result<Option<[u8; 8]>, Rule> {
        let (first, starts) = (self.0.remove(&page), offset.is_multiple_of(8));
        require!(
            function,
            !starts || first.is_none(),
            RegisterAccess,
            "two doorbells are mixed in page {page}"
        );
        match (first, bytes) {
            (None, &[a, b, c, d]) if starts => {
                self.0.insert(page, (offset, [a, b, c, d]));
                Ok(None)
            }
            (Some((at, [a, b, c, d])), &[e, f, g, h]) if at + 4 == offset => {
                Ok(Some([a, b, c, d, e, f, g, h]))
            }
            (None, _) if starts && bytes.len() == 8 => Ok(bytes.try_into().ok()),
            _ => Err(violation!(
                function,
                RegisterAccess,
                "part of a doorbell at {offset:#x} in page {page}"
            )),
        }
    }
}
