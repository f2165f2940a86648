//! The segments that all Mellanox families have in common.

use super::layout::*;
use crate::decode::walk::{Walk, Walked, schemas};
use crate::layout::Schema;

pub const SEGMENTS: &[&Schema] =
    schemas! { AtomicSegment, DataSegment, InlineSegment, OptionalMask, RemoteSegment };

/// The largest stride of a work queue.
pub const MAX_STRIDE: usize = 1024;

/// The segments that a read, a write or an atomic has before its gather list.
pub fn operands(walk: &mut Walk<'_, '_>, opcode: SendOpcode) -> Walked {
    use SendOpcode as O;
    match opcode {
        O::WRITE | O::WRITE_IMMEDIATE | O::READ => walk.take::<RemoteSegment>(),
        O::COMPARE_SWAP | O::FETCH_ADD | O::MASKED_COMPARE_SWAP | O::MASKED_FETCH_ADD => {
            walk.take::<RemoteSegment>()?;
            walk.take::<AtomicSegment>()
        }
        _ => Ok(()),
    }
}

/// Pointers and inline pieces, up to the request's end.
pub fn gather(walk: &mut Walk<'_, '_>) -> Walked {
    while walk.left() != 0 {
        let head: InlineSegment = walk.peek()?;
        if !head.get(InlineSegment::INLINE) {
            walk.take::<DataSegment>()?;
            continue;
        }
        walk.take::<InlineSegment>()?;
        let length = head.get(InlineSegment::LENGTH) as usize;
        if length > walk.left() {
            return walk.raw("inline data, which the request's end cuts off", walk.left());
        }
        walk.raw("inline data", length)?;
        let padding = walk.at().next_multiple_of(SEGMENT_SIZE) - walk.at();
        walk.raw("padding", padding.min(walk.left()))?;
    }
    Ok(())
}

/// Pointers, up to the one that ends the list.
pub fn scatter(walk: &mut Walk<'_, '_>) -> Walked {
    walk.at_most(MAX_STRIDE);
    loop {
        let is_last = walk.peek::<DataSegment>()?.get(DataSegment::LKEY) == END_OF_LIST;
        walk.take::<DataSegment>()?;
        if is_last || walk.left() == 0 {
            return Ok(());
        }
    }
}

/// Takes segments of `size` bytes, if the request's own size leaves room for them.
pub fn segments(
    walk: &mut Walk<'_, '_>,
    size: usize,
    take: impl FnOnce(&mut Walk<'_, '_>) -> Walked,
) -> Walked {
    if size > walk.left() {
        walk.raw("too few bytes for this opcode", walk.left())
    } else {
        take(walk)
    }
}
