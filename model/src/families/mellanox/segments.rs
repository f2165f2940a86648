//! The parts of a work request that all families read alike, and how its status is reported.

use alloc::vec::Vec;

use bareverbs::layout::Layout;

use super::layout::{
    AtomicSegment, DataSegment, END_OF_LIST, InlineSegment, RemoteSegment, SEGMENT_SIZE,
    SendOpcode, Syndrome,
};
use crate::transport::{Operation, Remote, SendWqe, Sge, Status};

/// What a byte count of zero stands for.
const LONGEST_SGE: u32 = 1 << 31;
/// The inline bytes at the end of an MLX request, which the card replaces by the ICRC.
const ICRC_PLACEHOLDER: usize = 4;

/// Why a work request cannot be read.
pub(crate) type Malformed = &'static str;

/// What is left of a work request.
pub(crate) struct Segments<'a> {
    wqe: &'a [u8],
    at: usize,
}

impl<'a> Segments<'a> {
    pub(crate) fn new(wqe: &'a [u8]) -> Self {
        Self { wqe, at: 0 }
    }

    #[inline]
    fn peek<L: Layout>(&self) -> Option<L> {
        L::read_from(self.wqe.get(self.at..)?)
    }

    #[inline]
    pub(crate) fn take<L: Layout>(&mut self) -> Result<L, Malformed> {
        let segment = self.peek().ok_or("it is too short for its opcode")?;
        self.at += L::SIZE;
        Ok(segment)
    }

    /// Takes `length` bytes from `before` bytes back, and moves on to the next segment.
    pub(crate) fn take_bytes(
        &mut self,
        before: usize,
        length: usize,
    ) -> Result<&'a [u8], Malformed> {
        let start = self.at - before;
        self.at = self.at.max((start + length).next_multiple_of(SEGMENT_SIZE));
        self.wqe[start..].get(..length).ok_or("inline data runs past its end")
    }

    fn remote(&mut self) -> Result<Remote, Malformed> {
        let segment: RemoteSegment = self.take()?;
        Ok(Remote {
            address: segment.get(RemoteSegment::ADDRESS),
            key: segment.get(RemoteSegment::RKEY).0,
        })
    }

    /// Reads the segments of a send, write, read or atomic, or returns `None` for another opcode.
    #[inline]
    pub(crate) fn operation(
        &mut self,
        opcode: SendOpcode,
        immediate: u32,
    ) -> Result<Option<Operation>, Malformed> {
        Ok(Some(match opcode {
            SendOpcode::SEND => Operation::Send,
            SendOpcode::SEND_IMMEDIATE => Operation::SendWithImmediate(immediate),
            SendOpcode::WRITE => Operation::Write { remote: self.remote()?, immediate: None },
            SendOpcode::WRITE_IMMEDIATE => {
                Operation::Write { remote: self.remote()?, immediate: Some(immediate) }
            }
            SendOpcode::READ => Operation::Read(self.remote()?),
            SendOpcode::COMPARE_SWAP => {
                let (remote, operands) = (self.remote()?, self.take::<AtomicSegment>()?);
                let compare = operands.get(AtomicSegment::COMPARE);
                Operation::CompareSwap {
                    remote,
                    compare,
                    swap: operands.get(AtomicSegment::SWAP_ADD),
                }
            }
            SendOpcode::FETCH_ADD => Operation::FetchAdd {
                remote: self.remote()?,
                add: self.take::<AtomicSegment>()?.get(AtomicSegment::SWAP_ADD),
            },
            _ => return Ok(None),
        }))
    }

    /// Reads the rest as a gather list, in which no inline piece crosses a multiple of `block`.
    /// A request with software-built headers must end in the placeholder for the ICRC.
    #[inline]
    pub(crate) fn gather(mut self, block: usize, wqe: &mut SendWqe) -> Result<(), Malformed> {
        let mut needs_placeholder = matches!(wqe.operation, Operation::Raw { .. });
        while let Some(head) = self.peek::<InlineSegment>() {
            if !head.get(InlineSegment::INLINE) {
                wqe.sges.push(sge(&self.take()?));
                continue;
            }
            let (start, length) =
                (self.at + InlineSegment::SIZE, head.get(InlineSegment::LENGTH) as usize);
            let bytes = self.wqe[start..].get(..length).ok_or("inline data runs past its end")?;
            if self.at % block + InlineSegment::SIZE + length > block {
                return Err("an inline piece crosses the end of a block");
            }
            self.at = (start + length).next_multiple_of(SEGMENT_SIZE);
            if needs_placeholder && self.at == self.wqe.len() && length == ICRC_PLACEHOLDER {
                needs_placeholder = false;
            } else if wqe.sges.is_empty() || length == 0 {
                wqe.inline.extend_from_slice(bytes);
            } else {
                return Err("inline data follows a pointer");
            }
        }
        if needs_placeholder { Err("it has no placeholder for the ICRC") } else { Ok(()) }
    }
}

#[inline]
fn sge(segment: &DataSegment) -> Sge {
    let count = segment.get(DataSegment::BYTE_COUNT);
    Sge {
        address: segment.get(DataSegment::ADDRESS),
        length: if count == 0 { LONGEST_SGE } else { count & !LONGEST_SGE },
        key: segment.get(DataSegment::LKEY).0,
    }
}

/// Reads a scatter list, which fills `list` or ends at the reserved key.
#[inline]
pub(crate) fn scatter(list: &[u8], sges: &mut Vec<Sge>) {
    let segments = list.chunks_exact(DataSegment::SIZE).filter_map(DataSegment::read_from);
    let listed = segments.take_while(|segment| segment.get(DataSegment::LKEY) != END_OF_LIST);
    sges.extend(listed.map(|segment| sge(&segment)));
}

/// How a failure is coded in a completion entry, or `None` for success.
pub(crate) fn syndrome(status: Status) -> Option<Syndrome> {
    Some(match status {
        Status::Success => return None,
        Status::LocalLength => Syndrome::LOCAL_LENGTH,
        Status::LocalOperation => Syndrome::LOCAL_QP_OPERATION,
        Status::LocalProtection => Syndrome::LOCAL_PROTECTION,
        Status::Flushed => Syndrome::FLUSHED,
        Status::WindowBind => Syndrome::WINDOW_BIND,
        Status::BadResponse => Syndrome::BAD_RESPONSE,
        Status::LocalAccess => Syndrome::LOCAL_ACCESS,
        Status::RemoteInvalidRequest => Syndrome::REMOTE_INVALID_REQUEST,
        Status::RemoteAccess => Syndrome::REMOTE_ACCESS,
        Status::RemoteOperation => Syndrome::REMOTE_OPERATION,
        Status::RetryExceeded => Syndrome::RETRY_EXCEEDED,
        Status::RnrRetryExceeded => Syndrome::RNR_RETRY_EXCEEDED,
        Status::RemoteAborted => Syndrome::REMOTE_ABORTED,
        // It has no meaning, so drivers report a general error.
        _ => Syndrome(0xff),
    })
}
