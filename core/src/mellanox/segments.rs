//! What the data paths of both families share: scatter lists and error syndromes.

use core::ptr::NonNull;

use super::layout::{DataSegment, END_OF_LIST, Syndrome};
use crate::Status;
use crate::queue::Segments;
use crate::raw::Sge;

impl DataSegment {
    #[inline(always)]
    pub(crate) fn of(sge: Sge) -> Self {
        Self::ZERO
            .with(Self::BYTE_COUNT, sge.len)
            .with(Self::LKEY, sge.lkey)
            .with(Self::ADDRESS, sge.address)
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
    let mut segments = unsafe { Segments::new(entry, offset) };
    for &sge in sges {
        // The card takes a count of zero for 2 GiB.
        if sge.len != 0 {
            segments.put(DataSegment::of(sge));
        }
    }
    if segments.offset() < end {
        segments.put(DataSegment::ZERO.with(DataSegment::LKEY, END_OF_LIST));
    }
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
