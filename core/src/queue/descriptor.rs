//! What a family's send queue does for those who bring their own descriptors.

use core::ops::RangeInclusive;
use core::ptr::NonNull;

use super::{Payload, Ring, Work};
use crate::Opcode;
use crate::backend::Service;

/// Every descriptor is a multiple of these bytes.
pub(crate) const DESCRIPTOR_UNIT: usize = 16;

/// What a descriptor's completion says of it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Outline {
    pub opcode: Opcode,
    pub len: u32,
    pub signaled: bool,
}

/// A send queue that takes bytes. It is apart from [`Ring`], which every program uses.
pub(crate) trait Descriptors: Ring {
    /// The sizes that a descriptor may have.
    fn sizes(&self) -> RangeInclusive<usize>;

    /// Writes the descriptor of a request, and returns its size.
    ///
    /// # Safety
    ///
    /// The request is within the queue's sizes. `into` is aligned as an entry is, and is zero for
    /// the largest of [`sizes`](Self::sizes).
    unsafe fn encode(&self, work: &Work<'_>, payload: Payload<'_>, into: NonNull<u8>) -> usize;

    /// Reads a descriptor that has one of those sizes, and may hold anything.
    fn outline(&self, bytes: &[u8], service: Service) -> Outline;

    /// As [`Ring::write`], for a descriptor that has one of those sizes.
    ///
    /// # Safety
    ///
    /// `open` has allowed it, `service` is the queue pair's, and what the card does for it is sound.
    unsafe fn write_descriptor(&mut self, sequence: u32, bytes: &[u8], service: Service);
}
