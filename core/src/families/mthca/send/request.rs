//! A work request, as the segments of a send queue entry.

use core::ptr::NonNull;

use crate::Qpn;
use crate::families::mellanox::segments::put_remote;
use crate::families::mthca::layout::{
    ArbelDatagramSegment, DataSegment, InlineSegment, NextSegment, SEGMENT_SIZE, SendOpcode,
};
use crate::memory::store;
use crate::queue::{Action, Address, Payload, SHORT_COPY, Segments, Work, copy_short};

/// The opcode, and the request's own half of its first segment. The verbs have refused whatever
/// the family lacks.
#[inline(always)]
pub(super) fn describe(work: &Work<'_>) -> (SendOpcode, NextSegment) {
    (SendOpcode::of(&work.action), own_half(work, work.action.word()))
}

#[inline]
fn own_half(work: &Work<'_>, immediate: u32) -> NextSegment {
    NextSegment::ZERO
        .with(NextSegment::ALWAYS_SET, true)
        .with(NextSegment::SIGNALED, work.is_signaled())
        .with(NextSegment::SOLICITED, work.is_solicited())
        .with(NextSegment::IMMEDIATE, immediate)
}

/// The variants differ only in the part that the address handle has made.
#[inline]
fn datagram(to: &Address, qpn: Qpn, qkey: u32) -> ArbelDatagramSegment {
    ArbelDatagramSegment(to.vector.0)
        .with(ArbelDatagramSegment::QPN, qpn)
        .with(ArbelDatagramSegment::QKEY, qkey)
}

/// Writes all between the first segment and the payload, and returns where the payload goes.
///
/// # Safety
///
/// `entry` is a send queue entry that the card does not own, and the request fits it.
#[inline(always)]
pub(super) unsafe fn write_headers(entry: NonNull<u8>, work: &Work<'_>) -> usize {
    // SAFETY: the caller vouches for the room.
    let mut segments = unsafe { Segments::new(entry, NextSegment::SIZE) };
    if let Action::Datagram { qpn, qkey, to, .. } = work.action {
        segments.put(datagram(to, qpn, qkey));
    }
    put_remote(&mut segments, &work.action);
    segments.offset()
}

/// Writes `payload` at `offset`, and returns where the request ends.
///
/// # Safety
///
/// As for [`write_headers`].
#[inline(always)]
pub(super) unsafe fn write_payload(
    entry: NonNull<u8>,
    offset: usize,
    payload: Payload<'_>,
) -> usize {
    // SAFETY: the caller vouches for the room.
    unsafe {
        let len = match payload {
            Payload::Inline(bytes) if bytes.len() <= SHORT_COPY => {
                copy_short(bytes, entry.add(offset + InlineSegment::SIZE));
                bytes.len()
            }
            Payload::Inline(bytes) => copy_parts(&[bytes], entry.add(offset + InlineSegment::SIZE)),
            Payload::InlineList(parts) => {
                copy_parts(parts, entry.add(offset + InlineSegment::SIZE))
            }
            Payload::One(_) | Payload::List(_) => {
                return DataSegment::put_all(entry, offset, payload.sges());
            }
        };
        if len == 0 {
            return offset;
        }
        store(entry.add(offset), InlineSegment::of(len), InlineSegment::LENGTH);
        (offset + InlineSegment::SIZE + len + SEGMENT_SIZE - 1) & !(SEGMENT_SIZE - 1)
    }
}

#[inline]
unsafe fn copy_parts(parts: &[&[u8]], to: NonNull<u8>) -> usize {
    parts.iter().fold(0, |len, part| {
        // SAFETY: the caller vouches for the room.
        unsafe { to.add(len).as_ptr().copy_from_nonoverlapping(part.as_ptr(), part.len()) };
        len + part.len()
    })
}
