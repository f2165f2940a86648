//! Descriptors that the caller brings. The ring fills in the tag.

use core::mem::offset_of;
use core::ops::RangeInclusive;
use core::ptr::NonNull;

use super::{SendRing, fill};
use crate::Opcode;
use crate::families::rxe::layout::{Request, RequestCode, Segment};
use crate::queue::{DESCRIPTOR_UNIT, Descriptors, Outline, Payload, Work};
use crate::types::Service;

impl Descriptors for SendRing {
    fn sizes(&self) -> RangeInclusive<usize> {
        size_of::<Request>()..=self.queue.stride()
    }

    unsafe fn encode(&self, work: &Work<'_>, payload: Payload<'_>, into: NonNull<u8>) -> usize {
        // SAFETY: the caller vouches for the room.
        unsafe { fill(into.cast(), 0, work, payload) };
        let inline = if payload.is_inline() { payload.bytes() as usize } else { 0 };
        let after = inline + payload.sges().len() * size_of::<Segment>();
        (size_of::<Request>() + after).next_multiple_of(DESCRIPTOR_UNIT)
    }

    fn outline(&self, bytes: &[u8], _: Service) -> Outline {
        let word = |at: usize| bytes[at..].first_chunk().map_or(0, |&it| u32::from_ne_bytes(it));
        let code = word(offset_of!(Request, opcode));
        let known = [
            (RequestCode::Write, Opcode::Write),
            (RequestCode::WriteImmediate, Opcode::Write),
            (RequestCode::Read, Opcode::Read),
            (RequestCode::CompareSwap, Opcode::CompareSwap),
            (RequestCode::FetchAdd, Opcode::FetchAdd),
            (RequestCode::Invalidate, Opcode::Invalidate),
            (RequestCode::Bind, Opcode::Bind),
        ];
        let opcode =
            known.into_iter().find_map(|(it, opcode)| (it as u32 == code).then_some(opcode));
        Outline {
            opcode: opcode.unwrap_or(Opcode::Send),
            len: word(offset_of!(Request, transfer)),
            signaled: word(offset_of!(Request, flags)) & Request::SIGNALED != 0,
        }
    }

    unsafe fn write_descriptor(&mut self, sequence: u32, bytes: &[u8], _: Service) {
        let entry = self.take_entry().cast::<u8>();
        // SAFETY: the caller has checked that the ring has room, and that the bytes fit an entry.
        unsafe {
            entry.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            entry.add(offset_of!(Request, tag)).cast::<u64>().write(sequence.into());
        }
    }
}
