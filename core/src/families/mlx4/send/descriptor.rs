//! Descriptors that the caller brings. The ring fills in the owner bit and the size.

use core::ops::RangeInclusive;
use core::ptr::NonNull;

use super::{SendRing, data, request};
use crate::families::mellanox::descriptor::outline;
use crate::families::mlx4::layout::{ControlSegment as Control, SEGMENT_SIZE, SIGNALED, WQE_BLOCK};
use crate::hal::barrier;
use crate::layout::Layout;
use crate::queue::{Descriptors, Outline, Payload, Work};
use crate::types::Service;

impl Descriptors for SendRing {
    fn sizes(&self) -> RangeInclusive<usize> {
        Control::SIZE..=self.stride.min(Control::SIZE_UNITS.max() as usize * SEGMENT_SIZE)
    }

    unsafe fn encode(&self, work: &Work<'_>, payload: Payload<'_>, into: NonNull<u8>) -> usize {
        // SAFETY: the caller vouches for the room.
        unsafe {
            let bytes = data::write(into, request::write_headers(into, work), payload);
            let units = (bytes / SEGMENT_SIZE) as u8;
            into.cast().write(request::control(work).with(Control::SIZE_UNITS, units));
            bytes
        }
    }

    fn outline(&self, bytes: &[u8], service: Service) -> Outline {
        let control = Control::read_padded(bytes);
        let signaled = control.get(Control::COMPLETION) == SIGNALED;
        outline(bytes, control.get(Control::OPCODE), service, signaled)
    }

    unsafe fn write_descriptor(&mut self, sequence: u32, bytes: &[u8], _: Service) {
        let (entry, control) = (self.next, Control::read_padded(bytes).with(Control::OWNER, false));
        // SAFETY: the caller has opened the entry, and the bytes are whole segments that fit it.
        unsafe {
            // A block's first word replaces its stamp or its owner bit, so it goes last.
            for (index, block) in bytes.chunks(WQE_BLOCK).enumerate().rev() {
                let Some((first, rest)) = block.split_first_chunk::<4>() else { continue };
                let at = entry.add(index * WQE_BLOCK);
                at.add(4).as_ptr().copy_from_nonoverlapping(rest.as_ptr(), rest.len());
                if index != 0 {
                    barrier::before_handover();
                    at.cast::<u32>().write_volatile(u32::from_ne_bytes(*first));
                }
            }
            self.hand_over(entry, sequence, control, bytes.len());
        }
    }
}
