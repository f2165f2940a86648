//! A work request, as the segments of a WQE.

use core::ptr::NonNull;

use crate::families::mellanox::segments::put_remote;
use crate::families::mlx5::layout::{
    ANY_QP, ControlSegment, DataSegment, DatagramSegment, Fence, InlineSegment, KeyContext,
    RemoteSegment, SEGMENT_SIZE, SendOpcode, UmrSegment, WQE_BLOCK, XrcSegment,
};
use crate::queue::{Action, Bound, Payload, SHORT_COPY, Segments, Work, copy_short};
use crate::types::Sge;
use crate::{Access, Lkey, Qpn, Rkey};

/// The control segment of `work`, but for its index, queue and size.
#[inline(always)]
pub(super) fn control(work: &Work<'_>) -> ControlSegment {
    let (opcode, word) = match work.action {
        // It names the window by the key that the last bind gave it.
        Action::Bind { to: Bound { rkey: Rkey(key), .. }, .. } => {
            (SendOpcode::UMR, key & !0xff | key.wrapping_sub(1) & 0xff)
        }
        Action::Invalidate(Rkey(key)) => (SendOpcode::UMR, key),
        _ => (SendOpcode::of(&work.action), work.action.word()),
    };
    ControlSegment::ZERO
        .with(ControlSegment::OPCODE, opcode)
        .with(ControlSegment::SIGNALED, work.is_signaled())
        .with(ControlSegment::SOLICITED, work.is_solicited())
        .with(ControlSegment::IMMEDIATE, word)
        .with(ControlSegment::FENCE, if work.is_fenced() { Fence::READS } else { Fence::NONE })
}

/// How many inline bytes fit in a request's first block, unless it is through XRC.
#[inline(always)]
pub(super) fn room_in_first_block(action: &Action<'_>) -> usize {
    let header = match action {
        Action::Datagram { .. } => return 0,
        _ => ControlSegment::SIZE + action.remote().map_or(0, |_| RemoteSegment::SIZE),
    };
    WQE_BLOCK - header - InlineSegment::SIZE
}

/// Writes all after the control segment, and returns the WQE's size without any padding.
///
/// # Safety
///
/// The card does not own the memory at `entry`, and the request fits it.
#[inline(always)]
pub(super) unsafe fn write(
    entry: NonNull<u8>,
    qpn: Qpn,
    work: &Work<'_>,
    payload: Payload<'_>,
) -> usize {
    // SAFETY: the caller vouches for the room.
    unsafe {
        let mut segments = Segments::new(entry, ControlSegment::SIZE);
        match work.action {
            Action::Bind { is_type_2, access, to } => {
                return umr(entry, is_type_2.then_some(qpn), access, to);
            }
            Action::Invalidate(_) => {
                let nothing = Bound { address: 0, len: 0, lkey: Lkey(0), rkey: Rkey(0) };
                return umr(entry, Some(qpn), Access::empty(), nothing);
            }
            Action::Datagram { qpn, qkey, to, .. } => segments.put(
                DatagramSegment(to.vector.0)
                    .with(DatagramSegment::QKEY, qkey)
                    .with(DatagramSegment::EXTENDED, true)
                    .with(DatagramSegment::QPN, qpn),
            ),
            _ => {
                if work.has_srqn() {
                    segments.put(XrcSegment::ZERO.with(XrcSegment::SRQN, work.srqn()));
                }
                put_remote(&mut segments, &work.action);
            }
        }
        match payload {
            Payload::One(sge) => {
                segments.put(DataSegment::of(sge));
                segments.offset()
            }
            Payload::List(sges) => DataSegment::put_all(entry, segments.offset(), sges),
            Payload::Inline(bytes) => inline(entry, segments.offset(), &[bytes]),
            Payload::InlineList(parts) => inline(entry, segments.offset(), parts),
        }
    }
}

/// Writes inline data from `offset`, and returns where it ends. No data takes none.
#[inline(always)]
unsafe fn inline(entry: NonNull<u8>, offset: usize, parts: &[&[u8]]) -> usize {
    let mut len = 0;
    // SAFETY: the caller vouches for the room, which no caller's bytes can overlap.
    unsafe {
        for part in parts {
            let to = entry.add(offset + InlineSegment::SIZE + len);
            match part.len() {
                ..=SHORT_COPY => copy_short(part, to),
                _ => to.as_ptr().copy_from_nonoverlapping(part.as_ptr(), part.len()),
            }
            len += part.len();
        }
        if len == 0 {
            return offset;
        }
        entry.add(offset).cast().write(InlineSegment::of(len));
    }
    offset + InlineSegment::SIZE + len
}

/// A UMR that puts a window over `to`, or frees it if that is empty. One of type 2 has an `owner`.
/// The bits are those of rdma-core's `set_bind_wr`.
#[inline(never)]
unsafe fn umr(entry: NonNull<u8>, owner: Option<Qpn>, access: Access, to: Bound) -> usize {
    use UmrSegment as U;
    let (binds, has_owner) = (to.len != 0, owner.is_some());
    let mut change = U::ZERO
        .with(U::INLINE, true)
        .with(U::HAS_OFFSET, true)
        .with(U::CHECK_FREE, has_owner && binds)
        .with(U::CHECK_QPN, has_owner && !binds)
        .with(U::SET_FREE, true)
        .with(U::SET_VARIANT, true)
        .with(U::SET_QPN, has_owner);
    let mut key = KeyContext::ZERO
        .with(KeyContext::FREE, !binds)
        .with(KeyContext::QPN, owner.filter(|_| binds).unwrap_or(ANY_QP))
        .with(KeyContext::VARIANT, to.rkey.0 as u8);
    if binds {
        change = change
            .with(U::LIST_UNITS, (WQE_BLOCK / SEGMENT_SIZE) as u16)
            .with(U::SET_START, true)
            .with(U::SET_LENGTH, true)
            .with(U::SET_LOCAL_WRITE, true)
            .with(U::SET_REMOTE_READ, true)
            .with(U::SET_REMOTE_WRITE, true)
            .with(U::SET_REMOTE_ATOMIC, true);
        key = key
            .with_remote(access)
            .with(
                KeyContext::START,
                if access.contains(Access::ZERO_BASED) { 0 } else { to.address },
            )
            .with(KeyContext::LENGTH, to.len);
    }
    // SAFETY: the caller vouches for the room, which on a connection holds three blocks.
    let mut segments = unsafe { Segments::new(entry, ControlSegment::SIZE) };
    segments.put(change);
    segments.put(key);
    if binds {
        // A list is whole blocks.
        segments.put(DataSegment::of(Sge {
            address: to.address,
            len: to.len as u32,
            lkey: to.lkey,
        }));
        (1..WQE_BLOCK / DataSegment::SIZE).for_each(|_| segments.put(DataSegment::ZERO));
    }
    segments.offset()
}

impl KeyContext {
    /// With what `access` allows peers.
    pub(in crate::families::mlx5) fn with_remote(self, access: Access) -> Self {
        self.with(Self::REMOTE_READ, access.contains(Access::REMOTE_READ))
            .with(Self::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE))
            .with(Self::REMOTE_ATOMIC, access.contains(Access::REMOTE_ATOMIC))
    }
}
