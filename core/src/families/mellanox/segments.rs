//! What the data paths of all Mellanox families share: segments, records and error syndromes.

use core::ptr::NonNull;

use super::layout::{
    AtomicSegment, DataSegment, END_OF_LIST, InlineSegment, RemoteSegment, SendOpcode, Syndrome,
};
use crate::hal::barrier;
use crate::queue::{Action, Segments};
use crate::types::Sge;
use crate::{Remote, Status};

impl DataSegment {
    #[inline]
    pub(crate) fn of(sge: Sge) -> Self {
        Self::ZERO
            .with(Self::BYTE_COUNT, sge.len)
            .with(Self::LKEY, sge.lkey)
            .with(Self::ADDRESS, sge.address)
    }

    /// Writes a list from `offset`, and returns where it ends. An entry of no bytes is left out,
    /// because the card takes a count of zero for 2 GiB.
    ///
    /// # Safety
    ///
    /// The card does not own those bytes of `entry`, and the list fits them.
    #[inline(always)]
    pub(crate) unsafe fn put_all(entry: NonNull<u8>, offset: usize, sges: &[Sge]) -> usize {
        // SAFETY: the caller vouches for the room.
        let mut segments = unsafe { Segments::new(entry, offset) };
        for &sge in sges {
            if sge.len != 0 {
                segments.put(Self::of(sge));
            }
        }
        segments.offset()
    }
}

impl RemoteSegment {
    #[inline]
    fn of(at: Remote) -> Self {
        Self::ZERO.with(Self::ADDRESS, at.address).with(Self::RKEY, at.rkey)
    }
}

impl AtomicSegment {
    #[inline]
    fn of((swap_add, compare): (u64, u64)) -> Self {
        Self::ZERO.with(Self::SWAP_ADD, swap_add).with(Self::COMPARE, compare)
    }
}

/// Writes the peer's address and an atomic's operands, for an action that has them.
#[inline(always)]
pub(crate) fn put_remote(segments: &mut Segments, action: &Action<'_>) {
    if let Some(at) = action.remote() {
        segments.put(RemoteSegment::of(at));
    }
    if let Some(operands) = action.operands() {
        segments.put(AtomicSegment::of(operands));
    }
}

impl SendOpcode {
    #[inline(always)]
    pub(crate) fn of(action: &Action<'_>) -> Self {
        match action {
            Action::Send | Action::Datagram { immediate: None, .. } => Self::SEND,
            Action::SendImmediate(_) | Action::Datagram { .. } => Self::SEND_IMMEDIATE,
            Action::SendInvalidate(_) => Self::SEND_INVALIDATE,
            Action::Write(_) => Self::WRITE,
            Action::WriteImmediate(..) => Self::WRITE_IMMEDIATE,
            Action::Read(_) => Self::READ,
            Action::CompareSwap { .. } => Self::COMPARE_SWAP,
            Action::FetchAdd { .. } => Self::FETCH_ADD,
            Action::Bind { .. } => Self::BIND,
            Action::Invalidate(_) => Self::LOCAL_INVALIDATE,
            Action::Recv => Self::NOP,
        }
    }
}

impl InlineSegment {
    #[inline]
    pub(crate) fn of(len: usize) -> Self {
        Self::ZERO.with(Self::INLINE, true).with(Self::LENGTH, len as u32)
    }
}

/// Writes a scatter list from `offset` to at most `end`, and ends it if it is shorter.
///
/// # Safety
///
/// The card does not own those bytes of `entry`, and the list fits them.
#[inline(always)]
pub(crate) unsafe fn scatter(entry: NonNull<u8>, offset: usize, end: usize, sges: &[Sge]) {
    // SAFETY: the caller vouches for the room.
    unsafe {
        let offset = DataSegment::put_all(entry, offset, sges);
        if offset < end {
            Segments::new(entry, offset)
                .put(DataSegment::ZERO.with(DataSegment::LKEY, END_OF_LIST));
        }
    }
}

/// Tells the card how many requests have ever been posted, in the low half of a record's first word.
///
/// # Safety
///
/// `record` is a work queue's record, and those requests are sound.
#[inline]
pub(crate) unsafe fn publish_count(record: NonNull<u8>, count: u32) {
    barrier::before_handover();
    // SAFETY: the caller vouches for the record.
    unsafe { record.cast().write_volatile(u32::from(count as u16).to_be()) }
}

impl Syndrome {
    pub(crate) fn status(self) -> Status {
        match self {
            Self::LOCAL_LENGTH => Status::LocalLength,
            Self::LOCAL_QP_OPERATION => Status::LocalOperation,
            Self::LOCAL_PROTECTION => Status::LocalProtection,
            Self::FLUSHED => Status::Flushed,
            Self::WINDOW_BIND => Status::WindowBind,
            Self::BAD_RESPONSE => Status::BadResponse,
            Self::LOCAL_ACCESS => Status::LocalAccess,
            Self::REMOTE_INVALID_REQUEST => Status::RemoteInvalidRequest,
            Self::REMOTE_ACCESS => Status::RemoteAccess,
            Self::REMOTE_OPERATION => Status::RemoteOperation,
            Self::RETRY_EXCEEDED => Status::RetryExceeded,
            Self::RNR_RETRY_EXCEEDED => Status::RnrRetryExceeded,
            Self::REMOTE_ABORTED => Status::RemoteAborted,
            _ => Status::General,
        }
    }
}
