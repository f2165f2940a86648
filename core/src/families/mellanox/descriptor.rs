//! What a send descriptor of any Mellanox family does, read from its bytes.

use super::layout::{DataSegment, InlineSegment, SEGMENT_SIZE, SendOpcode};
use crate::Opcode;
use crate::layout::Layout;
use crate::queue::Outline;
use crate::types::Service;

/// The size of a datagram segment, in every family.
const DATAGRAM_BYTES: usize = 48;

/// An opcode that the verbs do not have counts as a send of nothing. Of the first segment of
/// `bytes`, nothing is read.
pub(crate) fn outline(bytes: &[u8], code: SendOpcode, service: Service, signaled: bool) -> Outline {
    use SendOpcode as O;
    // How many segments come before the gather list, with the first.
    let (opcode, segments) = match code {
        O::SEND | O::SEND_IMMEDIATE | O::SEND_INVALIDATE => (Opcode::Send, Some(1)),
        O::WRITE | O::WRITE_IMMEDIATE => (Opcode::Write, Some(2)),
        O::READ => (Opcode::Read, Some(2)),
        O::COMPARE_SWAP => (Opcode::CompareSwap, Some(3)),
        O::MASKED_COMPARE_SWAP => (Opcode::CompareSwap, Some(4)),
        O::FETCH_ADD | O::MASKED_FETCH_ADD => (Opcode::FetchAdd, Some(3)),
        O::BIND => (Opcode::Bind, None),
        O::LOCAL_INVALIDATE => (Opcode::Invalidate, None),
        _ => (Opcode::Send, None),
    };
    let address = if service == Service::Datagram { DATAGRAM_BYTES } else { 0 };
    let list = segments.and_then(|segments| bytes.get(address + segments * SEGMENT_SIZE..));
    Outline { opcode, len: gathered(list.unwrap_or_default()), signaled }
}

fn gathered(mut list: &[u8]) -> u32 {
    let mut total = 0u32;
    while let Some(head) = InlineSegment::read_from(list) {
        let len = head.get(InlineSegment::LENGTH);
        let size = match head.get(InlineSegment::INLINE) {
            true => (InlineSegment::SIZE + len as usize).next_multiple_of(SEGMENT_SIZE),
            false => DataSegment::SIZE,
        };
        (total, list) = (total.saturating_add(len), list.get(size..).unwrap_or_default());
    }
    total
}
