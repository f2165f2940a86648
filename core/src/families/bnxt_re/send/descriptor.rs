//! Descriptors that the caller brings. They are copied as they are, and their packets are counted.

use core::ops::RangeInclusive;
use core::ptr::NonNull;

use super::{SendRing, request};
use crate::Opcode;
use crate::families::bnxt_re::layout::{
    FIXED_WQE_SLOTS, HEADER_SLOTS, SLOT_SIZE, SendWqe, WqeControl, WqeOpcode as O,
};
use crate::layout::Layout;
use crate::queue::{Descriptors, Outline, Payload, Work};
use crate::types::Service;

const ATOMIC_BYTES: u32 = 8;

/// What a descriptor does, and how many bytes it moves if it sends packets. An opcode that the
/// verbs do not have counts as a send that sends none.
fn meaning(bytes: &[u8]) -> (Opcode, Option<u32>) {
    // A write and a read have their length where a send has.
    let len = SendWqe::read_padded(bytes).get(SendWqe::LENGTH);
    match WqeControl::read_padded(bytes).get(WqeControl::OPCODE) {
        O::SEND | O::SEND_IMMEDIATE | O::SEND_INVALIDATE => (Opcode::Send, Some(len)),
        O::WRITE | O::WRITE_IMMEDIATE => (Opcode::Write, Some(len)),
        O::READ => (Opcode::Read, Some(len)),
        O::COMPARE_SWAP => (Opcode::CompareSwap, Some(ATOMIC_BYTES)),
        O::FETCH_ADD => (Opcode::FetchAdd, Some(ATOMIC_BYTES)),
        O::BIND => (Opcode::Bind, None),
        O::LOCAL_INVALIDATE => (Opcode::Invalidate, None),
        _ => (Opcode::Send, None),
    }
}

impl Descriptors for SendRing {
    fn sizes(&self) -> RangeInclusive<usize> {
        let most =
            if self.is_variable { self.geometry.most_slots as usize } else { FIXED_WQE_SLOTS };
        HEADER_SLOTS * SLOT_SIZE..=most * SLOT_SIZE
    }

    unsafe fn encode(&self, work: &Work<'_>, payload: Payload<'_>, into: NonNull<u8>) -> usize {
        // SAFETY: the caller vouches for the room.
        unsafe { request::write(into, work, payload) };
        request::slots(payload) * SLOT_SIZE
    }

    fn outline(&self, bytes: &[u8], _: Service) -> Outline {
        let ((opcode, len), control) = (meaning(bytes), WqeControl::read_padded(bytes));
        Outline { opcode, len: len.unwrap_or(0), signaled: control.get(WqeControl::SIGNALED) }
    }

    unsafe fn write_descriptor(&mut self, _: u32, bytes: &[u8], service: Service) {
        let opcode = WqeControl::read_padded(bytes).get(WqeControl::OPCODE);
        // SAFETY: the caller has opened the entry, and the bytes are whole slots that fit it. A
        // reliable queue pair has a search area.
        unsafe {
            self.next.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            if service == Service::Reliable {
                self.search.note(self.bell.index(), opcode, meaning(bytes).1);
            }
            self.advance(bytes.len() / SLOT_SIZE);
        }
    }
}
