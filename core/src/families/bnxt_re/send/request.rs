//! A request as the card wants it: a header of two slots, and then gather entries or inline bytes.

use core::ptr::NonNull;

use crate::families::bnxt_re::layout::{
    self, AtomicWqe, BindWqe, HEADER_SLOTS, InvalidateWqe, RdmaWqe, RegionAccess, SLOT_SIZE,
    SendWqe, WqeControl, WqeOpcode,
};
use crate::families::bnxt_re::queues::address_number;
use crate::queue::{
    Action, Address, Bound, Payload, SHORT_COPY, Segments, Work, copy_short, copy_words,
};
use crate::{Access, Qpn, Remote, Rkey};

const HEADER_BYTES: usize = HEADER_SLOTS * SLOT_SIZE;

impl RegionAccess {
    pub(in crate::families::bnxt_re) fn of(access: Access) -> Self {
        Self::ZERO
            .with(Self::LOCAL_WRITE, access.contains(Access::LOCAL_WRITE))
            .with(Self::REMOTE_READ, access.contains(Access::REMOTE_READ))
            .with(Self::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE))
            .with(Self::REMOTE_ATOMIC, access.contains(Access::REMOTE_ATOMIC))
            .with(Self::BIND, access.contains(Access::BIND))
    }
}

#[inline(always)]
pub(super) fn opcode(action: &Action<'_>) -> WqeOpcode {
    match action {
        Action::Send | Action::Datagram { immediate: None, .. } => WqeOpcode::SEND,
        Action::SendImmediate(_) | Action::Datagram { .. } => WqeOpcode::SEND_IMMEDIATE,
        Action::SendInvalidate(_) => WqeOpcode::SEND_INVALIDATE,
        Action::Write(_) => WqeOpcode::WRITE,
        Action::WriteImmediate(..) => WqeOpcode::WRITE_IMMEDIATE,
        Action::Read(_) => WqeOpcode::READ,
        Action::CompareSwap { .. } => WqeOpcode::COMPARE_SWAP,
        Action::FetchAdd { .. } => WqeOpcode::FETCH_ADD,
        Action::Bind { .. } => WqeOpcode::BIND,
        Action::Invalidate(_) => WqeOpcode::LOCAL_INVALIDATE,
        Action::Recv => WqeOpcode::RECEIVE,
    }
}

/// How many slots a request with that payload fills.
#[inline(always)]
pub(super) fn slots(payload: Payload<'_>) -> usize {
    let inline = (payload.bytes() as usize + (SLOT_SIZE - 1)) >> SLOT_SIZE.ilog2();
    HEADER_SLOTS + if payload.is_inline() { inline } else { payload.sges().len() }
}

/// # Safety
///
/// `entry` has room for the request's [`slots`], and the card does not own it.
#[inline(always)]
pub(super) unsafe fn write(entry: NonNull<u8>, work: &Work<'_>, payload: Payload<'_>) {
    // SAFETY: the caller vouches for the room.
    unsafe {
        copy_words(&header(work, payload), entry);
        let data = entry.add(HEADER_BYTES);
        match payload {
            Payload::Inline(bytes) if bytes.len() <= SHORT_COPY => copy_short(bytes, data),
            Payload::Inline(bytes) => copy(bytes, data),
            Payload::InlineList(parts) => {
                let mut to = data;
                for part in parts {
                    copy(part, to);
                    to = to.add(part.len());
                }
            }
            _ => {
                let mut segments = Segments::new(data, 0);
                payload.sges().iter().for_each(|&sge| segments.put(layout::Sge::of(sge)));
            }
        }
    }
}

/// # Safety
///
/// The bytes fit at `to`.
#[inline]
unsafe fn copy(bytes: &[u8], to: NonNull<u8>) {
    // SAFETY: the caller vouches for the room.
    unsafe { to.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
}

#[inline(always)]
fn header(work: &Work<'_>, payload: Payload<'_>) -> [u8; HEADER_BYTES] {
    let (action, len) = (&work.action, payload.bytes() as u32);
    let sized = (!action.is_local()).then_some((payload.is_inline(), slots(payload)));
    let control = control(work, opcode(action), sized.unwrap_or_default());
    match (*action, action.remote(), action.operands()) {
        (_, Some(at), Some((operand, compare))) => atomic(control, at, compare, operand),
        (_, Some(at), None) => rdma(control, len, action.word(), at),
        (Action::Datagram { qpn, qkey, to, .. }, ..) => {
            datagram(send(control, len, action.word()), to, qpn, qkey)
        }
        (Action::Bind { is_type_2, access, to }, ..) => bind(control, is_type_2, access, to),
        (Action::Invalidate(rkey), ..) => invalidate(control, rkey),
        _ => send(control, len, action.word()).0,
    }
}

#[inline]
fn control(work: &Work<'_>, opcode: WqeOpcode, (is_inline, slots): (bool, usize)) -> WqeControl {
    WqeControl::ZERO
        .with(WqeControl::OPCODE, opcode)
        .with(WqeControl::SIGNALED, work.is_signaled())
        .with(WqeControl::FENCE, work.is_fenced())
        .with(WqeControl::SOLICITED, work.is_solicited())
        .with(WqeControl::INLINE, is_inline)
        .with(WqeControl::SIZE_SLOTS, slots as u8)
}

#[inline]
fn send(control: WqeControl, len: u32, word: u32) -> SendWqe {
    SendWqe::ZERO
        .with(SendWqe::CONTROL, control)
        .with(SendWqe::IMMEDIATE, word)
        .with(SendWqe::LENGTH, len)
}

#[inline]
fn datagram(header: SendWqe, to: &Address, qpn: Qpn, qkey: u32) -> [u8; HEADER_BYTES] {
    let header = header.with(SendWqe::QKEY, qkey).with(SendWqe::DESTINATION_QPN, qpn);
    header.with(SendWqe::AH, address_number(&to.vector)).0
}

fn invalidate(control: WqeControl, rkey: Rkey) -> [u8; HEADER_BYTES] {
    InvalidateWqe::ZERO.with(InvalidateWqe::CONTROL, control).with(InvalidateWqe::KEY, rkey.0).0
}

#[inline]
fn rdma(control: WqeControl, len: u32, word: u32, at: Remote) -> [u8; HEADER_BYTES] {
    let header = RdmaWqe::ZERO
        .with(RdmaWqe::CONTROL, control)
        .with(RdmaWqe::IMMEDIATE, word)
        .with(RdmaWqe::LENGTH, len)
        .with(RdmaWqe::REMOTE_ADDRESS, at.address)
        .with(RdmaWqe::RKEY, at.rkey);
    header.0
}

#[inline]
fn atomic(control: WqeControl, at: Remote, compare: u64, operand: u64) -> [u8; HEADER_BYTES] {
    let header = AtomicWqe::ZERO
        .with(AtomicWqe::CONTROL, control)
        .with(AtomicWqe::RKEY, at.rkey)
        .with(AtomicWqe::REMOTE_ADDRESS, at.address)
        .with(AtomicWqe::SWAP_OR_ADD, operand)
        .with(AtomicWqe::COMPARE, compare);
    header.0
}

fn bind(control: WqeControl, is_type_2: bool, access: Access, to: Bound) -> [u8; HEADER_BYTES] {
    let header = BindWqe::ZERO
        .with(BindWqe::CONTROL, control)
        .with(BindWqe::ACCESS, RegionAccess::of(access))
        .with(BindWqe::ZERO_BASED, access.contains(Access::ZERO_BASED))
        .with(BindWqe::TYPE_2, is_type_2)
        .with(BindWqe::REGION, to.lkey)
        .with(BindWqe::KEY, to.rkey)
        .with(BindWqe::START, to.address)
        .with(BindWqe::LENGTH, to.len);
    header.0
}
