//! Sends on QP0 and QP1, whose headers are built by software.

use super::SendRing;
use crate::families::mthca::layout::{
    DataSegment, InlineSegment, MlxSegment, NextSegment, SEGMENT_SIZE, SendOpcode,
};
use crate::memory::store;
use crate::queue::Ring;
use crate::types::Sge;

/// The inline bytes that the card replaces by the invariant CRC.
const ICRC_BYTES: usize = 4;

impl<const ARBEL: bool> SendRing<ARBEL> {
    /// Sends request `sequence`: a packet whose `parts` are its headers and its payload.
    ///
    /// # Safety
    ///
    /// An entry is free. The parts are the card's until the request completes.
    pub(in crate::families::mthca) unsafe fn post_packet(
        &mut self,
        sequence: u32,
        segment: MlxSegment,
        parts: [Sge; 2],
    ) {
        self.open(sequence, 1);
        // SAFETY: the entry is ours, and even the smallest has room for four segments.
        unsafe {
            let end = DataSegment::put_all(self.next, MlxSegment::SIZE, &parts);
            store(self.next.add(end), InlineSegment::of(ICRC_BYTES), InlineSegment::LENGTH);
            self.next.add(end + InlineSegment::SIZE).write_bytes(0, ICRC_BYTES);
            let own = (SendOpcode::SEND, NextSegment(segment.0));
            self.launch((self.next, sequence), own, false, end + SEGMENT_SIZE);
        }
    }
}
