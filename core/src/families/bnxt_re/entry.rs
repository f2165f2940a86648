//! Reading one completion. It names its queue pair by the handle that we chose, which is its key.

use core::ptr::NonNull;

use super::layout::{
    Cqe, CqeKind, CqeTrailer, DatagramCqe, NO_INDEX, RawCqe, ReceiveCqe, ReceiveStatus, SendCqe,
    SendStatus, TerminalCqe,
};
use super::send::{Hint, Mark};
use crate::hal::barrier;
use crate::layout::{Field, Layout, Value};
use crate::memory::load;
use crate::queue::{self, Arrival, Extra, FLUSH_ALL, Failure, Role, SIGNALED, Track, likely};
use crate::{Opcode, Qpn, Rkey, Source, Status};

/// Where the word lies that says whether an entry is valid, what it is, and how it ended.
pub(super) const VERDICT: usize = Cqe::TRAILER.offset();
pub(super) const PHASE: u32 = CqeTrailer::PHASE.mask() as u32;

/// A valid entry.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub(super) at: NonNull<u8>,
    /// The first word of its trailer, whose phase bit has been used up.
    pub(super) verdict: u32,
}

impl Entry {
    /// # Safety
    ///
    /// `at` is an entry of a ring that outlives the value.
    #[inline]
    pub(super) unsafe fn valid(at: NonNull<u8>, phase: u32) -> Option<Self> {
        // SAFETY: the caller vouches for the entry, whose words are aligned.
        let verdict = u32::from_le(unsafe { at.add(VERDICT).cast().read_volatile() }) ^ phase;
        if verdict & PHASE != 0 {
            return None;
        }
        barrier::after_ownership();
        Some(Self { at, verdict })
    }

    /// A field of the trailer's first word.
    #[inline]
    pub(super) fn says<T: Value>(self, field: Field<CqeTrailer, T>) -> T {
        CqeTrailer(u64::from(self.verdict).to_le_bytes()).get(field)
    }

    #[inline]
    pub(super) fn kind(self) -> CqeKind {
        self.says(CqeTrailer::KIND)
    }

    /// A field of any of the layouts that a whole entry has.
    #[inline]
    fn get<L: Layout, T: Value>(self, field: Field<L, T>) -> T {
        const { assert!(L::SIZE == Cqe::SIZE) };
        // SAFETY: it is an entry of a live ring, and its fields are aligned.
        unsafe { load(self.at, field) }
    }

    #[inline]
    fn trailer<T: Value>(self, field: Field<CqeTrailer, T>) -> T {
        // SAFETY: as above.
        unsafe { load(self.at.add(VERDICT), field) }
    }

    /// Where a datagram came from. It always has a network header before it.
    #[inline]
    fn source(self) -> Source {
        let high = u32::from(self.trailer(CqeTrailer::SOURCE_QPN_HIGH));
        let qpn = Qpn(high << u16::BITS | u32::from(self.get(DatagramCqe::SOURCE_QPN_LOW)));
        let tag = if self.says(CqeTrailer::HAS_VLAN) { self.get(DatagramCqe::VLAN_TAG) } else { 0 };
        Source { qpn, has_route_header: true, service_level: (tag >> 12) as u8, ..Source::NONE }
    }
}

impl queue::Entry for Entry {
    const COALESCES: bool = true;

    fn role(self) -> Role {
        match self.kind() {
            CqeKind::SEND | CqeKind::RECEIVE | CqeKind::DATAGRAM | CqeKind::RAW => Role::Request,
            // Our handles have 32 bits.
            CqeKind::TERMINAL if self.get(TerminalCqe::QP_HANDLE) >> u32::BITS == 0 => Role::Last,
            CqeKind::NO_OP if !self.failed() => Role::Padding,
            // A resize takes its own cut-off entry, so no poll meets one.
            CqeKind(kind) => Role::Nonsense(kind.into()),
        }
    }

    #[inline]
    fn is_send(self) -> bool {
        match self.kind() {
            CqeKind::SEND => true,
            CqeKind::TERMINAL => self.get(TerminalCqe::SEND_CONSUMER) != NO_INDEX,
            _ => false,
        }
    }

    #[inline]
    fn key(self) -> u32 {
        let is_first =
            self.is_good_send() || matches!(self.kind(), CqeKind::SEND | CqeKind::TERMINAL);
        (if is_first { self.get(SendCqe::QP_HANDLE) } else { self.get(ReceiveCqe::QP_HANDLE) })
            as u32
    }

    #[inline]
    fn send_tag(self) -> u32 {
        self.get(SendCqe::QP_HANDLE) as u32
    }

    #[inline]
    fn failed(self) -> bool {
        self.says(CqeTrailer::SEND_STATUS) != SendStatus::OK && self.kind() != CqeKind::TERMINAL
    }

    /// Its kind and its status are both zero.
    #[inline]
    fn is_good_send(self) -> bool {
        self.verdict & (CqeTrailer::KIND.mask() | CqeTrailer::SEND_STATUS.mask()) as u32 == 0
    }

    fn failure(self) -> Failure {
        let (send, receive) =
            (self.says(CqeTrailer::SEND_STATUS), self.says(CqeTrailer::RECEIVE_STATUS));
        let status = if self.is_send() { send_status(send) } else { receive_status(receive) };
        Failure { status, vendor_code: send.0.into() }
    }

    fn flushes(self, _: &Track) -> u32 {
        FLUSH_ALL
    }

    #[inline]
    fn ahead(self, tail: u32, track: &Track) -> u32 {
        let mark = |ahead| track.mark(tail.wrapping_add(ahead)).map(|it| Mark(it.to_le_bytes()));
        let (consumer, hint) = (self.get(SendCqe::CONSUMER), Hint(track.hint.to_le_bytes()));
        if !self.is_good_send() && self.failed() && hint.get(Hint::VARIABLE) {
            // Among requests of variable size, a failure names the slot that its own starts in.
            let found =
                (0..).map_while(mark).position(|it| it.get(Mark::HALF_START) == consumer / 2);
            return found.map_or(track.depth, |ahead| ahead as u32);
        }
        let Some(oldest) = mark(0) else { return 0 };
        let ahead = i32::from(consumer) - 1 - i32::from(oldest.get(Mark::COUNT));
        if likely(ahead == 0) {
            return 0;
        }
        ahead.checked_rem_euclid(hint.get(Hint::ENTRIES) as i32).map_or(0, |ahead| ahead as u32)
    }

    /// It says no of the request at which the count wraps.
    #[inline]
    fn ends(self, every: bool, _: u32, mark: impl FnOnce() -> u32) -> bool {
        let mark = mark();
        let before = Mark(mark.to_le_bytes()).get(Mark::COUNT);
        likely(u32::from(self.get(SendCqe::CONSUMER)) == u32::from(before) + 1)
            && (every || mark & SIGNALED != 0)
    }

    #[inline]
    fn shared_index(self, _: &Track) -> u32 {
        self.trailer(CqeTrailer::TAG)
    }

    #[inline]
    fn arrival(self) -> Option<Arrival> {
        let word = self.get(ReceiveCqe::IMMEDIATE);
        let has_immediate = self.says(CqeTrailer::HAS_IMMEDIATE);
        let extra = if has_immediate { Extra::Immediate(word) } else { Extra::None };
        let plain = Arrival { opcode: Opcode::Recv, len: 0, extra, source: Source::NONE };
        Some(match self.kind() {
            CqeKind::RECEIVE => Arrival {
                opcode: if has_immediate && self.says(CqeTrailer::IS_WRITE) {
                    Opcode::RecvWrite
                } else {
                    Opcode::Recv
                },
                len: self.get(ReceiveCqe::LENGTH),
                extra: if self.says(CqeTrailer::INVALIDATED) {
                    Extra::Invalidated(Rkey(word))
                } else {
                    extra
                },
                ..plain
            },
            CqeKind::DATAGRAM => Arrival {
                len: self.get(DatagramCqe::LENGTH).into(),
                source: self.source(),
                ..plain
            },
            CqeKind::RAW => {
                Arrival { len: self.get(RawCqe::LENGTH).into(), extra: Extra::None, ..plain }
            }
            _ => return None,
        })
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
