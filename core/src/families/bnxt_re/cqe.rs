//! Reading one CQE. It names its QP by the handle that we chose, which is its key.

use core::ptr::NonNull;

use super::layout::{
    Cqe, CqeKind, CqeTrailer, DatagramCqe, NO_INDEX, RawCqe, ReceiveCqe, ReceiveStatus, SendCqe,
    SendStatus, TerminalCqe,
};
use super::send::{Counting, Mark};
use crate::layout::{Field, Layout, Value};
use crate::memory::load;
use crate::queue::{self, CqCursor, FLUSH_ALL, Failure, Role, Side, WorkQueue, likely};
use crate::types::{Completion, Extra};
use crate::{Opcode, Qpn, Rkey, Source, Status};

/// Where the word lies that says whether a CQE is valid, what it is, and how it ended.
pub(super) const OWNER_OPCODE: usize = Cqe::TRAILER.offset();
pub(super) const PHASE: u32 = CqeTrailer::PHASE.mask() as u32;
const OUTCOME: u32 = PHASE | (CqeTrailer::KIND.mask() | CqeTrailer::SEND_STATUS.mask()) as u32;

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// The cursor's word.
    word: NonNull<u32>,
    /// The first word of its trailer, with the phase bit clear if it is valid.
    owner_opcode: u32,
}

impl Entry {
    #[inline]
    fn at(self) -> NonNull<u8> {
        // SAFETY: the word lies that far into its CQE.
        unsafe { self.word.cast().sub(OWNER_OPCODE) }
    }

    /// # Safety
    ///
    /// `at` is a place in a ring that outlives the value.
    #[inline]
    pub(super) unsafe fn read(at: CqCursor) -> Self {
        // SAFETY: the caller names a CQE's trailer.
        unsafe {
            let word = at.word.read_volatile() ^ (at.empty ^ PHASE.to_le());
            Self { word: at.word, owner_opcode: u32::from_le(word) }
        }
    }

    /// A field of the trailer's first word.
    #[inline(always)]
    pub(super) fn says<T: Value>(self, field: Field<CqeTrailer, T>) -> T {
        CqeTrailer(u64::from(self.owner_opcode).to_le_bytes()).get(field)
    }

    #[inline]
    pub(super) fn kind(self) -> CqeKind {
        self.says(CqeTrailer::KIND)
    }

    /// A field of any of the layouts that a whole entry has.
    #[inline(always)]
    fn get<L: Layout, T: Value>(self, field: Field<L, T>) -> T {
        const { assert!(L::SIZE == Cqe::SIZE) };
        // SAFETY: it is an entry of a live ring, and its fields are aligned.
        unsafe { load(self.at(), field) }
    }

    #[inline(always)]
    fn trailer<T: Value>(self, field: Field<CqeTrailer, T>) -> T {
        // SAFETY: as above.
        unsafe { load(self.at().add(OWNER_OPCODE), field) }
    }

    fn has_failed(self) -> bool {
        self.says(CqeTrailer::SEND_STATUS) != SendStatus::OK && self.kind() != CqeKind::TERMINAL
    }
}

impl queue::Cqe for Entry {
    const COALESCES: bool = true;

    #[inline]
    fn is_valid(self) -> bool {
        self.owner_opcode & PHASE == 0
    }

    /// Its kind and its status are both zero.
    #[inline]
    fn is_good_send(self) -> bool {
        self.owner_opcode & OUTCOME == 0
    }

    #[inline]
    fn is_good_recv(self) -> bool {
        let is = |CqeKind(kind)| {
            self.owner_opcode & OUTCOME == u32::from(kind) << CqeTrailer::KIND.shift()
        };
        is(CqeKind::RECEIVE) || is(CqeKind::DATAGRAM)
    }

    fn role(self) -> Role {
        match self.kind() {
            CqeKind::SEND => Role::Request(Side::Send),
            CqeKind::RECEIVE | CqeKind::DATAGRAM | CqeKind::RAW => Role::Request(Side::Recv),
            // Our handles have 32 bits.
            CqeKind::TERMINAL if self.get(TerminalCqe::QP_HANDLE) >> u32::BITS == 0 => {
                Role::Terminal { names_a_send: self.get(TerminalCqe::SEND_CONSUMER) != NO_INDEX }
            }
            CqeKind::NO_OP if !self.has_failed() => Role::Padding,
            // A resize takes its own cut-off CQE, so no poll meets one.
            CqeKind(kind) => Role::Nonsense(kind.into()),
        }
    }

    #[inline]
    fn key(self, side: Side) -> u32 {
        match side {
            Side::Send => self.get(SendCqe::QP_HANDLE) as u32,
            Side::Recv => self.get(ReceiveCqe::QP_HANDLE) as u32,
        }
    }

    fn failure(self) -> Option<Failure> {
        let (send, receive) =
            (self.says(CqeTrailer::SEND_STATUS), self.says(CqeTrailer::RECEIVE_STATUS));
        let is_send = self.kind() == CqeKind::SEND;
        let status = if is_send { send_status(send) } else { receive_status(receive) };
        self.has_failed().then_some(Failure { status, vendor_code: send.0.into() })
    }

    fn flushes(self, _: &WorkQueue) -> u32 {
        FLUSH_ALL
    }

    #[inline]
    fn ahead(self, oldest: u32, queue: &WorkQueue) -> u32 {
        let mark = |ahead| queue.mark(oldest.wrapping_add(ahead)).map(|it| Mark(it.to_le_bytes()));
        // SAFETY: a send ring of this family gives its queue that shape.
        let Counting { entries, is_variable } = *unsafe { queue.shape.get() };
        let consumer = self.get(SendCqe::CONSUMER);
        if !self.is_good_send() && self.has_failed() && is_variable {
            // Among requests of variable size, a failure names the slot that its own starts in.
            let found =
                (0..).map_while(mark).position(|it| it.get(Mark::HALF_START) == consumer / 2);
            return found.map_or(queue.depth, |ahead| ahead as u32);
        }
        let Some(oldest) = mark(0) else { return 0 };
        let ahead = i32::from(consumer) - 1 - i32::from(oldest.get(Mark::COUNT));
        if likely(ahead >= 0 && ahead.cast_unsigned() < entries) {
            return ahead.cast_unsigned();
        }
        ahead.checked_rem_euclid(entries as i32).map_or(0, i32::cast_unsigned)
    }

    /// It says no of the request at which the count wraps.
    #[inline]
    fn is_for(self, _: u32, mark: impl FnOnce() -> u32) -> bool {
        let before = Mark(mark().to_le_bytes()).get(Mark::COUNT);
        u32::from(self.get(SendCqe::CONSUMER)) == u32::from(before) + 1
    }

    #[inline]
    fn shared_index(self, _: &WorkQueue) -> u32 {
        self.trailer(CqeTrailer::TAG)
    }

    #[inline(always)]
    fn arrival(self) -> Option<Completion> {
        let (kind, has_immediate) = (self.kind(), self.says(CqeTrailer::HAS_IMMEDIATE));
        let is_connected = kind == CqeKind::RECEIVE;
        let is_invalidating = is_connected && self.says(CqeTrailer::INVALIDATED);
        let len = match kind {
            _ if likely(is_connected) => self.get(ReceiveCqe::LENGTH),
            CqeKind::DATAGRAM => self.get(DatagramCqe::LENGTH).into(),
            CqeKind::RAW => self.get(RawCqe::LENGTH).into(),
            _ => return None,
        };
        if likely(!has_immediate && !is_invalidating) || kind == CqeKind::RAW {
            return Some(Completion::arrived(Opcode::Recv, len, Extra::None));
        }
        let word = self.get(ReceiveCqe::IMMEDIATE);
        let extra =
            if is_invalidating { Extra::Invalidated(Rkey(word)) } else { Extra::Immediate(word) };
        let is_write = is_connected && has_immediate && self.says(CqeTrailer::IS_WRITE);
        Some(Completion::arrived(
            if is_write { Opcode::RecvWrite } else { Opcode::Recv },
            len,
            extra,
        ))
    }

    /// A datagram always has a network header before it.
    #[inline]
    fn source(self) -> Source {
        let high = u32::from(self.trailer(CqeTrailer::SOURCE_QPN_HIGH));
        let qpn = Qpn(high << u16::BITS | u32::from(self.get(DatagramCqe::SOURCE_QPN_LOW)));
        let tag = if self.says(CqeTrailer::HAS_VLAN) { self.get(DatagramCqe::VLAN_TAG) } else { 0 };
        Source { qpn, has_route_header: true, service_level: (tag >> 12) as u8, ..Source::NONE }
    }
}

fn send_status(status: SendStatus) -> Status {
    match status {
        SendStatus::BAD_RESPONSE => Status::BadResponse,
        SendStatus::LOCAL_LENGTH => Status::LocalLength,
        SendStatus::LOCAL_OPERATION => Status::LocalOperation,
        SendStatus::LOCAL_PROTECTION => Status::LocalProtection,
        SendStatus::MEMORY_MANAGEMENT => Status::WindowBind,
        SendStatus::REMOTE_INVALID_REQUEST => Status::RemoteInvalidRequest,
        SendStatus::REMOTE_ACCESS => Status::RemoteAccess,
        SendStatus::REMOTE_OPERATION => Status::RemoteOperation,
        SendStatus::RNR_RETRIES => Status::RnrRetryExceeded,
        SendStatus::RETRIES => Status::RetryExceeded,
        SendStatus::FLUSHED => Status::Flushed,
        _ => Status::General,
    }
}

fn receive_status(status: ReceiveStatus) -> Status {
    match status {
        ReceiveStatus::LOCAL_ACCESS => Status::LocalAccess,
        ReceiveStatus::LOCAL_LENGTH => Status::LocalLength,
        ReceiveStatus::LOCAL_PROTECTION => Status::LocalProtection,
        ReceiveStatus::LOCAL_OPERATION => Status::LocalOperation,
        ReceiveStatus::MEMORY_MANAGEMENT => Status::WindowBind,
        ReceiveStatus::REMOTE_INVALID_REQUEST => Status::RemoteInvalidRequest,
        ReceiveStatus::FLUSHED | ReceiveStatus::HARDWARE_FLUSHED => Status::Flushed,
        _ => Status::General,
    }
}
