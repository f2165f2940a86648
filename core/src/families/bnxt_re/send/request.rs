//! A request as the card wants it: a header of two slots, and then gather entries or inline bytes.

use core::ptr::NonNull;

use crate::families::bnxt_re::layout::{
    self, AtomicWqe, BindWqe, HEADER_SLOTS, InvalidateWqe, RdmaWqe, RegionAccess, SLOT_SIZE,
    SendWqe, WqeControl, WqeOpcode,
};
use crate::families::bnxt_re::queues::address_number;
use crate::queue::{
    Action, Bind, Payload, SHORT_COPY, Segments, Target, Work, copy_short, copy_words,
};
use crate::{Access, Remote, WindowKind};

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

#[inline]
pub(super) fn opcode(action: &Action<'_>) -> WqeOpcode {
    match action {
        Action::Send => WqeOpcode::SEND,
        Action::SendImmediate(_) => WqeOpcode::SEND_IMMEDIATE,
        Action::SendInvalidate(_) => WqeOpcode::SEND_INVALIDATE,
        Action::Write(_) => WqeOpcode::WRITE,
        Action::WriteImmediate(..) => WqeOpcode::WRITE_IMMEDIATE,
        Action::Read(_) => WqeOpcode::READ,
        Action::CompareSwap { .. } => WqeOpcode::COMPARE_SWAP,
        Action::FetchAdd { .. } => WqeOpcode::FETCH_ADD,
        Action::Bind(_) => WqeOpcode::BIND,
        Action::Invalidate(_) => WqeOpcode::LOCAL_INVALIDATE,
    }
}

/// How many slots a request with that payload fills.
#[inline]
pub(super) fn slots(payload: Payload<'_>) -> usize {
    let inline = (payload.bytes() as usize + (SLOT_SIZE - 1)) >> SLOT_SIZE.ilog2();
    HEADER_SLOTS + if payload.is_inline() { inline } else { payload.sges().len() }
}

/// # Safety
///
/// `entry` has room for the request's [`slots`], and the card does not own it.
#[inline]
pub(super) unsafe fn write(entry: NonNull<u8>, work: &Work<'_>, payload: Payload<'_>) {
    // SAFETY: the caller vouches for the room.
    unsafe {
        copy_words(&header(work, payload), entry);
        let data = entry.add(HEADER_BYTES);
        match payload {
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

/// Copies with no call, which would cost the caller its registers.
#[inline]
unsafe fn copy(mut bytes: &[u8], mut to: NonNull<u8>) {
    // SAFETY: the caller vouches for the room, and no part is too long for a short copy.
    unsafe {
        while bytes.len() > SHORT_COPY {
            let (part, rest) = bytes.split_at(SHORT_COPY);
            copy_short(part, to);
            // It also keeps the compiler from making a `memcpy` of the loop.
            crate::hal::barrier::before_handover();
            (bytes, to) = (rest, to.add(SHORT_COPY));
        }
        copy_short(bytes, to);
    }
}

#[inline]
fn header(work: &Work<'_>, payload: Payload<'_>) -> [u8; HEADER_BYTES] {
    let flags = WqeControl::ZERO
        .with(WqeControl::OPCODE, opcode(&work.action))
        .with(WqeControl::SIGNALED, work.signaled)
        .with(WqeControl::FENCE, work.fenced)
        .with(WqeControl::SOLICITED, work.solicited);
    let control = flags
        .with(WqeControl::INLINE, payload.is_inline())
        .with(WqeControl::SIZE_SLOTS, slots(payload) as u8);
    let len = payload.bytes() as u32;
    match work.action {
        Action::Send => send(control, len, 0, work.target),
        Action::SendImmediate(word) => send(control, len, word, work.target),
        Action::SendInvalidate(rkey) => send(control, len, rkey.0, work.target),
        Action::Write(at) | Action::Read(at) => rdma(control, len, 0, at),
        Action::WriteImmediate(at, word) => rdma(control, len, word, at),
        Action::CompareSwap { at, compare, swap } => atomic(control, at, compare, swap),
        Action::FetchAdd { at, add } => atomic(control, at, 0, add),
        Action::Bind(window) => bind(flags, window),
        Action::Invalidate(rkey) => {
            InvalidateWqe::ZERO
                .with(InvalidateWqe::CONTROL, flags)
                .with(InvalidateWqe::KEY, rkey.0)
                .0
        }
    }
}

#[inline]
fn send(control: WqeControl, len: u32, word: u32, target: Target<'_>) -> [u8; HEADER_BYTES] {
    let mut header = SendWqe::ZERO
        .with(SendWqe::CONTROL, control)
        .with(SendWqe::IMMEDIATE, word)
        .with(SendWqe::LENGTH, len);
    if let Target::Datagram(to) = target {
        header.set(SendWqe::QKEY, to.qkey);
        header.set(SendWqe::DESTINATION_QPN, to.qpn);
        header.set(SendWqe::AH, address_number(&to.address.vector));
    }
    header.0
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

fn bind(control: WqeControl, bind: Bind<'_>) -> [u8; HEADER_BYTES] {
    let header = BindWqe::ZERO
        .with(BindWqe::CONTROL, control)
        .with(BindWqe::ACCESS, RegionAccess::of(bind.access))
        .with(BindWqe::ZERO_BASED, bind.access.contains(Access::ZERO_BASED))
        .with(BindWqe::TYPE_2, bind.window.kind() == WindowKind::Type2)
        .with(BindWqe::REGION, bind.lkey())
        .with(BindWqe::KEY, bind.rkey())
        .with(BindWqe::START, bind.address())
        .with(BindWqe::LENGTH, bind.len as u64);
    header.0
}
