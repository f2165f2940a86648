//! A request's payload: gather entries or inline bytes.
//!
//! The first word of a block replaces its stamp, so it is written last, behind a barrier.
//! Otherwise the card could prefetch a block that looks whole and is not.

use core::ptr::NonNull;

use crate::families::mlx4::layout::{
    DataSegment, EMPTY_BYTE_COUNT, InlineSegment, SEGMENT_SIZE, WQE_BLOCK,
};
use crate::hal::barrier;
use crate::memory::store;
use crate::queue::{Payload, SHORT_COPY, copy_short, copy_words};
use crate::types::Sge;

/// Whether there are inline bytes, and at `offset` they end in the block that they start in.
#[inline]
pub(super) fn is_one_piece(offset: usize, bytes: &[u8]) -> bool {
    (1..=WQE_BLOCK - offset % WQE_BLOCK - InlineSegment::SIZE).contains(&bytes.len())
}

/// Does as [`write`] does, for inline bytes that are [one piece](is_one_piece).
#[inline(always)]
unsafe fn one_piece(entry: NonNull<u8>, offset: usize, bytes: &[u8]) -> usize {
    const { assert!(WQE_BLOCK <= SHORT_COPY) };
    let end = (offset + InlineSegment::SIZE + bytes.len() + SEGMENT_SIZE - 1) & !(SEGMENT_SIZE - 1);
    // SAFETY: the caller vouches for the room, and the piece stays inside its block.
    unsafe {
        copy_short(bytes, entry.add(offset + InlineSegment::SIZE));
        close_piece(entry, offset, bytes.len());
        core::hint::assert_unchecked(end <= (offset + 1).next_multiple_of(WQE_BLOCK));
    }
    end
}

/// Writes `payload` at `offset`, and returns where the request ends.
///
/// # Safety
///
/// `entry` is a send queue entry that the card does not own, and the payload fits it.
#[inline(always)]
pub(super) unsafe fn write(entry: NonNull<u8>, offset: usize, payload: Payload<'_>) -> usize {
    // SAFETY: the caller vouches for the room.
    unsafe {
        match payload {
            Payload::One(sge) => {
                gather(entry, offset, sge);
                offset + DataSegment::SIZE
            }
            Payload::List(sges) => gather_list(entry, offset, sges),
            Payload::Inline([]) => offset,
            Payload::Inline(bytes) if is_one_piece(offset, bytes) => {
                one_piece(entry, offset, bytes)
            }
            Payload::Inline(bytes) => inline_long(entry, offset, bytes),
            Payload::InlineList(parts) => inline_list(entry, offset, parts),
        }
    }
}

#[inline(always)]
unsafe fn gather(entry: NonNull<u8>, offset: usize, sge: Sge) {
    let segment = DataSegment::of(sge);
    // SAFETY: the caller vouches for the room.
    unsafe {
        let at = entry.add(offset);
        if !offset.is_multiple_of(WQE_BLOCK) {
            return copy_words(&segment.0, at);
        }
        at.add(4)
            .copy_from_nonoverlapping(NonNull::from(&segment).cast().add(4), DataSegment::SIZE - 4);
        barrier::before_handover();
        store(at, segment, DataSegment::BYTE_COUNT);
    }
}

#[inline]
unsafe fn gather_list(entry: NonNull<u8>, offset: usize, sges: &[Sge]) -> usize {
    for (index, &sge) in sges.iter().enumerate().rev() {
        let len = if sge.len == 0 { EMPTY_BYTE_COUNT } else { sge.len };
        // SAFETY: the caller vouches for the room.
        unsafe { gather(entry, offset + index * DataSegment::SIZE, Sge { len, ..sge }) };
    }
    offset + sges.len() * DataSegment::SIZE
}

/// Writes the count of the inline piece at `offset`, whose bytes are in place.
#[inline]
unsafe fn close_piece(entry: NonNull<u8>, offset: usize, len: usize) {
    if offset.is_multiple_of(WQE_BLOCK) {
        barrier::before_handover();
    }
    let count = InlineSegment::of(len);
    // SAFETY: the caller vouches for the room.
    unsafe { store(entry.add(offset), count, InlineSegment::LENGTH) }
}

#[inline(never)]
unsafe fn inline_long(entry: NonNull<u8>, offset: usize, bytes: &[u8]) -> usize {
    // SAFETY: the caller's duty is the same.
    unsafe { inline_list(entry, offset, &[bytes]) }
}

/// Packs `parts` into pieces, none of which crosses the end of a block.
unsafe fn inline_list(entry: NonNull<u8>, offset: usize, parts: &[&[u8]]) -> usize {
    let (mut piece, mut filled) = (offset, 0);
    for mut rest in parts.iter().copied() {
        while !rest.is_empty() {
            let at = piece + InlineSegment::SIZE + filled;
            let (now, later) = rest.split_at(rest.len().min(WQE_BLOCK - at % WQE_BLOCK));
            // SAFETY: the caller vouches for the room, and `now` is shorter than a block.
            unsafe { copy_short(now, entry.add(at)) };
            (filled, rest) = (filled + now.len(), later);
            if (at + now.len()).is_multiple_of(WQE_BLOCK) {
                // SAFETY: as above.
                unsafe { close_piece(entry, piece, filled) };
                (piece, filled) = (at + now.len(), 0);
            }
        }
    }
    if filled == 0 {
        return piece;
    }
    // SAFETY: as above.
    unsafe { close_piece(entry, piece, filled) };
    (piece + InlineSegment::SIZE + filled).next_multiple_of(SEGMENT_SIZE)
}
