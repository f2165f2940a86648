//! Sends on QP0 and QP1, whose headers are built by software.

use super::SendRing;
use crate::families::mlx4::layout::{
    ControlSegment, DataSegment, InlineSegment, MlxSegment, SEGMENT_SIZE, SendOpcode, WQE_BLOCK,
};
use crate::hal::barrier;
use crate::queue::Ring;
use crate::types::Sge;

/// The size of an entry that holds the longest headers.
const ENTRY: usize = 2 * WQE_BLOCK;
/// Where the card puts the invariant CRC.
const ICRC: [u8; 4] = [0; 4];

impl SendRing {
    /// Sends request `sequence`: a packet of `headers` and `payload`.
    ///
    /// # Safety
    ///
    /// The ring's entries have two blocks, and one is free. The payload is the card's until the
    /// request completes.
    pub(in crate::families::mlx4) unsafe fn post_packet(
        &mut self,
        sequence: u32,
        segment: MlxSegment,
        headers: &[u8],
        payload: Sge,
    ) {
        let (mut image, mut end) = ([0; ENTRY], MlxSegment::SIZE);
        let mut append = |align, bytes: &[u8]| {
            let start = end.next_multiple_of(align);
            if let Some(place) = image.get_mut(start..start + bytes.len()) {
                place.copy_from_slice(bytes);
                end = start + bytes.len();
            }
        };
        let inline = |bytes: &[u8]| {
            InlineSegment::ZERO
                .with(InlineSegment::INLINE, true)
                .with(InlineSegment::LENGTH, bytes.len() as u32)
                .0
        };
        // No inline piece crosses the end of a block.
        let (first, second) =
            headers.split_at(headers.len().min(WQE_BLOCK - MlxSegment::SIZE - InlineSegment::SIZE));
        for piece in [first, second].into_iter().filter(|piece| !piece.is_empty()) {
            append(1, &inline(piece));
            append(1, piece);
        }
        append(SEGMENT_SIZE, &DataSegment::of(payload).0);
        append(SEGMENT_SIZE, &inline(&ICRC));
        append(1, &ICRC);

        self.open(sequence, 1);
        let control = ControlSegment(segment.0).with(ControlSegment::OPCODE, SendOpcode::SEND);
        // SAFETY: the entry is ours and has that size. The second block's first word replaces its
        // stamp, so it goes after the rest of the block.
        unsafe {
            let (entry, from) = (self.next.as_ptr(), image.as_ptr());
            for range in [MlxSegment::SIZE..WQE_BLOCK, WQE_BLOCK + size_of::<u32>()..ENTRY] {
                entry.add(range.start).copy_from_nonoverlapping(from.add(range.start), range.len());
            }
            barrier::before_handover();
            entry
                .add(WQE_BLOCK)
                .cast::<u32>()
                .write_volatile(from.add(WQE_BLOCK).cast::<u32>().read_unaligned());
            self.hand_over(self.next, sequence, control, end.next_multiple_of(SEGMENT_SIZE));
            self.ring(sequence.wrapping_add(1));
        }
    }
}
