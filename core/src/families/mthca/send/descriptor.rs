//! Descriptors that the caller brings.
//!
//! In the ring, a request's opcode and fence are in the entry before it. A descriptor has its own in
//! those fields of its first segment, and they are moved when it is linked.

use core::ops::RangeInclusive;
use core::ptr::NonNull;

use super::{SendRing, request};
use crate::families::mellanox::descriptor::outline;
use crate::families::mthca::layout::{MAX_WQE, NextSegment as Next, SEGMENT_SIZE};
use crate::layout::Layout;
use crate::queue::{Descriptors, Outline, Payload, Work};
use crate::types::Service;

impl<const ARBEL: bool> Descriptors for SendRing<ARBEL> {
    fn sizes(&self) -> RangeInclusive<usize> {
        Next::SIZE..=self.entries.stride.min(MAX_WQE)
    }

    unsafe fn encode(&self, work: &Work<'_>, payload: Payload<'_>, into: NonNull<u8>) -> usize {
        let (opcode, first) = request::describe(work);
        // SAFETY: the caller vouches for the room.
        unsafe {
            let bytes = request::write_payload(into, request::write_headers(into, work), payload);
            let first = first
                .with(Next::NEXT_OPCODE, opcode)
                .with(Next::NEXT_FENCE, work.is_fenced())
                .with(Next::NEXT_SIZE_UNITS, (bytes / SEGMENT_SIZE) as u8);
            into.cast().write(first);
            bytes
        }
    }

    fn outline(&self, bytes: &[u8], service: Service) -> Outline {
        let first = Next::read_padded(bytes);
        outline(bytes, first.get(Next::NEXT_OPCODE), service, first.get(Next::SIGNALED))
    }

    unsafe fn write_descriptor(&mut self, sequence: u32, bytes: &[u8], _: Service) {
        let (mut first, rest) =
            (Next::read_padded(bytes), bytes.get(Next::SIZE..).unwrap_or_default());
        let (opcode, fenced) = (first.get(Next::NEXT_OPCODE), first.get(Next::NEXT_FENCE));
        first.0[..Next::SIGNALED.offset()].fill(0);
        // SAFETY: the caller has opened the entry, and the bytes fit it.
        unsafe {
            self.next.add(Next::SIZE).as_ptr().copy_from_nonoverlapping(rest.as_ptr(), rest.len());
            self.append((self.next, sequence), (opcode, first), fenced, bytes.len());
        }
    }
}
