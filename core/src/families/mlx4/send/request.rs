//! A work request, as the segments of a send queue entry.

use core::ptr::NonNull;

use crate::families::hcr::segments::put_remote;
use crate::families::mlx4::layout::{
    BindSegment, ControlSegment, DatagramSegment, InvalidateSegment, SIGNALED, SendOpcode,
};
use crate::queue::{Action, Bind, Segments, Target, Work};
use crate::{Access, WindowKind};

/// The control segment of `work`, but for its size and its owner bit.
#[inline]
pub(super) fn control(work: &Work<'_>) -> ControlSegment {
    let (opcode, immediate) = match work.action {
        Action::Send => (SendOpcode::SEND, 0),
        Action::SendImmediate(value) => (SendOpcode::SEND_IMMEDIATE, value),
        Action::SendInvalidate(rkey) => (SendOpcode::SEND_INVALIDATE, rkey.0),
        Action::Write(_) => (SendOpcode::WRITE, 0),
        Action::WriteImmediate(_, value) => (SendOpcode::WRITE_IMMEDIATE, value),
        Action::Read(_) => (SendOpcode::READ, 0),
        Action::CompareSwap { .. } => (SendOpcode::COMPARE_SWAP, 0),
        Action::FetchAdd { .. } => (SendOpcode::FETCH_ADD, 0),
        Action::Bind(_) => (SendOpcode::BIND, 0),
        Action::Invalidate(_) => (SendOpcode::LOCAL_INVALIDATE, 0),
    };
    let mut control = ControlSegment::ZERO
        .with(ControlSegment::OPCODE, opcode)
        .with(ControlSegment::FENCE, work.fenced)
        .with(ControlSegment::COMPLETION, if work.signaled { SIGNALED } else { 0 })
        .with(ControlSegment::SOLICITED, work.solicited)
        // A key must not change under an earlier request that still uses it.
        .with(
            ControlSegment::STRONG_ORDER,
            matches!(work.action, Action::Bind(_) | Action::Invalidate(_)),
        )
        .with(ControlSegment::IMMEDIATE, immediate);
    if let Target::Xrc(srqn) = work.target {
        control.set(ControlSegment::XRC_SRQN, srqn);
    }
    control
}

/// Writes all between the control segment and the payload, and returns where the payload goes.
///
/// # Safety
///
/// `entry` is a send queue entry that the card does not own, and the request fits it.
#[inline]
pub(super) unsafe fn write_headers(entry: NonNull<u8>, work: &Work<'_>) -> usize {
    // SAFETY: the caller vouches for the room.
    let mut segments = unsafe { Segments::new(entry, ControlSegment::SIZE) };
    if let Target::Datagram(to) = work.target {
        let segment = DatagramSegment(to.address.vector.0);
        segments
            .put(segment.with(DatagramSegment::QPN, to.qpn).with(DatagramSegment::QKEY, to.qkey));
    }
    put_remote(&mut segments, &work.action);
    match work.action {
        Action::Bind(request) => segments.put(bind(&request)),
        Action::Invalidate(rkey) => {
            segments.put(InvalidateSegment::ZERO.with(InvalidateSegment::KEY, rkey))
        }
        _ => {}
    }
    segments.offset()
}

#[inline]
fn bind(request: &Bind<'_>) -> BindSegment {
    BindSegment::ZERO
        .with(BindSegment::REMOTE_READ, request.access.contains(Access::REMOTE_READ))
        .with(BindSegment::REMOTE_WRITE, request.access.contains(Access::REMOTE_WRITE))
        .with(BindSegment::REMOTE_ATOMIC, request.access.contains(Access::REMOTE_ATOMIC))
        .with(BindSegment::ZERO_BASED, request.access.contains(Access::ZERO_BASED))
        .with(BindSegment::TYPE_2, request.window.kind() == WindowKind::Type2)
        .with(BindSegment::NEW_RKEY, request.rkey())
        .with(BindSegment::LKEY, request.lkey())
        .with(BindSegment::ADDRESS, request.address())
        .with(BindSegment::LENGTH, request.len as u64)
}
