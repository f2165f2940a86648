//! Descriptors that the caller brings. The ring fills in the index, the queue's number and the size.

use core::ops::RangeInclusive;
use core::ptr::NonNull;

use super::{SendRing, request};
use crate::families::mellanox::descriptor::outline;
use crate::families::mlx5::layout::{
    ControlSegment as Control, Fence, SEGMENT_SIZE, SendOpcode, UmrSegment, XrcSegment,
};
use crate::layout::Layout;
use crate::queue::{Descriptors, Outline, Payload, Work};
use crate::types::Service;
use crate::{Opcode, Qpn};

impl Descriptors for SendRing {
    fn sizes(&self) -> RangeInclusive<usize> {
        Control::SIZE..=self.wqe_bytes
    }

    unsafe fn encode(&self, work: &Work<'_>, payload: Payload<'_>, into: NonNull<u8>) -> usize {
        // SAFETY: the caller vouches for the room.
        unsafe {
            let bytes =
                request::write(into, self.qpn(), work, payload).next_multiple_of(SEGMENT_SIZE);
            let units = (bytes / SEGMENT_SIZE) as u8;
            into.cast().write(request::control(work).with(Control::SIZE_UNITS, units));
            bytes
        }
    }

    fn outline(&self, bytes: &[u8], service: Service) -> Outline {
        let control = Control::read_padded(bytes);
        let (code, signaled) = (control.get(Control::OPCODE), control.get(Control::SIGNALED));
        if code == SendOpcode::UMR {
            let change = UmrSegment::read_padded(bytes.get(Control::SIZE..).unwrap_or_default());
            let frees = change.get(UmrSegment::CHECK_QPN);
            return Outline {
                opcode: if frees { Opcode::Invalidate } else { Opcode::Bind },
                len: 0,
                signaled,
            };
        }
        let skip = if service == Service::XrcSend { XrcSegment::SIZE } else { 0 };
        outline(bytes.get(skip..).unwrap_or_default(), code, service, signaled)
    }

    unsafe fn write_descriptor(&mut self, _: u32, bytes: &[u8], _: Service) {
        let control =
            Control::read_padded(bytes).with(Control::INDEX, 0).with(Control::QPN, Qpn(0));
        let is_umr = control.get(Control::OPCODE) == SendOpcode::UMR;
        let (entry, next_fence) = (self.entry(), if is_umr { Fence::SMALL } else { Fence::NONE });
        // SAFETY: the caller has checked the size, and there is room for any WQE of that size.
        unsafe {
            entry.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            self.last = self.finish((entry, self.position), control, bytes.len(), next_fence);
        }
    }
}
