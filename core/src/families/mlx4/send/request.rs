//! A work request, as the segments of a send queue entry.

use core::ptr::NonNull;

use crate::families::mellanox::segments::put_remote;
use crate::families::mlx4::layout::{
    BindSegment, ControlSegment, DatagramSegment, InvalidateSegment, RemoteSegment, SIGNALED,
    SendOpcode,
};
use crate::queue::{Action, Address, Bound, Segments, Work};
use crate::{Access, Qpn, Rkey};

/// The control segment of `work`, but for its size and its owner bit.
#[inline(always)]
pub(super) fn control(work: &Work<'_>) -> ControlSegment {
    // A key must not change under an earlier request that still uses it.
    let is_ordered = work.action.is_local();
    ControlSegment::of(work, SendOpcode::of(&work.action), work.action.word(), is_ordered)
}

impl ControlSegment {
    #[inline]
    fn of(work: &Work<'_>, opcode: SendOpcode, immediate: u32, is_ordered: bool) -> Self {
        Self::ZERO
            .with(Self::XRC_SRQN, work.srqn())
            .with(Self::OPCODE, opcode)
            .with(Self::FENCE, work.is_fenced())
            .with(Self::COMPLETION, if work.is_signaled() { SIGNALED } else { 0 })
            .with(Self::SOLICITED, work.is_solicited())
            .with(Self::STRONG_ORDER, is_ordered)
            .with(Self::IMMEDIATE, immediate)
    }
}

/// Writes all between the control segment and the payload, and returns where the payload goes.
///
/// # Safety
///
/// `entry` is a send queue entry that the card does not own, and the request fits it.
#[inline(always)]
pub(super) unsafe fn write_headers(entry: NonNull<u8>, work: &Work<'_>) -> usize {
    // SAFETY: the caller vouches for the room.
    let mut segments = unsafe { Segments::new(entry, ControlSegment::SIZE) };
    match work.action {
        Action::Datagram { qpn, qkey, to, .. } => segments.put(datagram(to, qpn, qkey)),
        Action::Bind { is_type_2, access, to } => segments.put(bind(is_type_2, access, to)),
        Action::Invalidate(rkey) => segments.put(invalidate(rkey)),
        _ => put_remote(&mut segments, &work.action),
    }
    segments.offset()
}

/// What [`write_headers`] returns for an action that may have inline data.
#[inline(always)]
pub(super) fn inline_offset(action: &Action<'_>) -> usize {
    ControlSegment::SIZE
        + match action {
            Action::Datagram { .. } => DatagramSegment::SIZE,
            _ => action.remote().map_or(0, |_| RemoteSegment::SIZE),
        }
}

#[inline]
fn datagram(to: &Address, qpn: Qpn, qkey: u32) -> DatagramSegment {
    DatagramSegment(to.vector.0).with(DatagramSegment::QPN, qpn).with(DatagramSegment::QKEY, qkey)
}

fn invalidate(rkey: Rkey) -> InvalidateSegment {
    InvalidateSegment::ZERO.with(InvalidateSegment::KEY, rkey)
}

fn bind(is_type_2: bool, access: Access, to: Bound) -> BindSegment {
    BindSegment::ZERO
        .with(BindSegment::REMOTE_READ, access.contains(Access::REMOTE_READ))
        .with(BindSegment::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE))
        .with(BindSegment::REMOTE_ATOMIC, access.contains(Access::REMOTE_ATOMIC))
        .with(BindSegment::ZERO_BASED, access.contains(Access::ZERO_BASED))
        .with(BindSegment::TYPE_2, is_type_2)
        .with(BindSegment::NEW_RKEY, to.rkey)
        .with(BindSegment::LKEY, to.lkey)
        .with(BindSegment::ADDRESS, to.address)
        .with(BindSegment::LENGTH, to.len)
}
