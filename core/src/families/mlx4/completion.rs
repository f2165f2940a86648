//! The CQ. A CQE is valid when its owner bit equals the parity of the pass.

use core::ptr::NonNull;

use super::layout::{ArmCommand, CqDoorbell, CqRecord, Cqe, CqeOpcode, XRC_QPN_BIT};
use crate::hal::barrier;
use crate::layout::{Field, Value};
use crate::memory::{Doorbell, load, store};
use crate::queue::{self, CqCursor, Failure, Role, Side, WorkQueue, likely};
use crate::types::{Completion, Extra};
use crate::{Notify, Opcode, Qpn, Rkey, Source};

/// The card counts CQEs in 24 bits.
const INDEX_MASK: u32 = CqRecord::CONSUMER.mask() as u32;
/// A CQE's last word. Its last byte says who owns the CQE, which side it is for, and its opcode.
const LAST_WORD: usize = Cqe::SIZE - size_of::<u32>();
const OWNER: u8 = Cqe::OWNER.mask() as u8;
const IS_SEND: u8 = Cqe::IS_SEND.mask() as u8;

#[derive(Debug)]
#[repr(C)]
pub struct CompletionRing {
    /// At the CQE with index `consumer`.
    cursor: CqCursor,
    /// The last byte of a send's CQE on this pass, but for its opcode.
    valid_send: u8,
    consumer: u32,
    entries: u32,
    stride: usize,
    /// Where a cursor is at the first CQE, and after the last.
    first: NonNull<u32>,
    end: usize,
    record: NonNull<u8>,
    cqn: u32,
    /// Counts events, so that the card can tell a new arming from a repeated one.
    arm_sequence: u8,
    doorbell: Doorbell,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl Send for CompletionRing {}
// SAFETY: a shared ring only reads that memory.
unsafe impl Sync for CompletionRing {}

impl CompletionRing {
    /// # Safety
    ///
    /// `start` is a ring of `entries` entries of `stride` bytes. It, the record and the doorbell
    /// outlive the value.
    pub(super) unsafe fn new(
        cqn: u32,
        start: NonNull<u8>,
        entries: u32,
        stride: u32,
        record: NonNull<u8>,
        doorbell: Doorbell,
        consumer: u32,
    ) -> Self {
        let stride = stride as usize;
        // A 64-byte entry has its fields in the second half; wider strides only add padding.
        let half = if stride == 2 * Cqe::SIZE { Cqe::SIZE } else { 0 };
        // SAFETY: it is inside the ring.
        let first = unsafe { start.add(half + LAST_WORD).cast() };
        let cursor = CqCursor { word: first, empty: 0, mask: u32::from_ne_bytes([0, 0, 0, OWNER]) };
        let end = first.addr().get().wrapping_add(entries as usize * stride);
        let mut ring = Self {
            cursor,
            valid_send: IS_SEND,
            consumer,
            entries,
            stride,
            first,
            end,
            record,
            cqn,
            arm_sequence: 1,
            doorbell,
        };
        ring.seek(consumer);
        ring
    }

    #[inline]
    fn seek(&mut self, index: u32) {
        self.consumer = index & INDEX_MASK;
        let offset = (index & (self.entries - 1)) as usize * self.stride;
        // SAFETY: the masked index is inside the ring.
        self.cursor.word = unsafe { self.first.byte_add(offset) };
        (self.cursor.empty, self.valid_send) = if index & self.entries == 0 {
            (self.cursor.mask, IS_SEND)
        } else {
            (0, OWNER | IS_SEND)
        };
    }

    /// Lets the card reuse the entries before `consumer`.
    #[inline]
    fn publish(&self) {
        let consumer = self.consumer.to_be();
        barrier::before_release();
        // SAFETY: the record is this ring's. The index is already within its 24 bits.
        unsafe { self.record.add(CqRecord::CONSUMER.offset()).cast().write_volatile(consumer) }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// The cursor's word.
    word: NonNull<u32>,
    /// Its last byte, with the owner bit clear if it is valid, and the next bit clear for a send.
    owner_opcode: u8,
}

impl Entry {
    #[inline]
    fn at(self) -> NonNull<u8> {
        // SAFETY: the word lies that far into its CQE.
        unsafe { self.word.cast().sub(LAST_WORD) }
    }

    #[inline(always)]
    fn get<T: Value>(self, field: Field<Cqe, T>) -> T {
        // SAFETY: it is a CQE of a live ring, and its fields are aligned.
        unsafe { load(self.at(), field) }
    }

    /// All of its fields.
    pub(super) fn copy(self) -> Cqe {
        // SAFETY: it is a CQE of a live ring.
        unsafe { crate::memory::copy_out(self.at()) }
    }

    #[inline]
    fn opcode(self) -> CqeOpcode {
        CqeOpcode(self.owner_opcode & Cqe::OPCODE.mask() as u8)
    }

    fn is_send(self) -> bool {
        self.owner_opcode & IS_SEND == 0
    }
}

impl queue::Cqe for Entry {
    #[inline]
    fn is_valid(self) -> bool {
        self.owner_opcode & OWNER == 0
    }

    /// Every send's opcode is below that of an error, so one comparison does.
    #[inline]
    fn is_good_send(self) -> bool {
        self.owner_opcode < CqeOpcode::ERROR.0
    }

    #[inline]
    fn is_good_recv(self) -> bool {
        self.owner_opcode.wrapping_sub(IS_SEND) <= CqeOpcode::SEND_INVALIDATE.0
    }

    fn role(self) -> Role {
        Role::Request(if self.is_send() { Side::Send } else { Side::Recv })
    }

    #[inline]
    fn key(self, _: Side) -> u32 {
        self.get(Cqe::QPN).0
    }

    #[inline]
    fn tag(self, _: Side) -> u32 {
        // SAFETY: it is a CQE of a live ring, and its words are aligned.
        unsafe { self.at().add(Cqe::QPN.offset()).cast().read_volatile() }
    }

    fn xrc(self) -> Option<(u32, Qpn)> {
        let qpn = self.get(Cqe::QPN);
        (qpn.0 & XRC_QPN_BIT != 0 && !self.is_send()).then(|| (self.get(Cqe::XRC_SRQN).0, qpn))
    }

    fn failure(self) -> Option<Failure> {
        (self.opcode() == CqeOpcode::ERROR).then(|| Failure {
            status: self.get(Cqe::SYNDROME).status(),
            vendor_code: self.get(Cqe::VENDOR_SYNDROME).into(),
        })
    }

    #[inline]
    fn ahead(self, oldest: u32, _: &WorkQueue) -> u32 {
        self.get(Cqe::WQE_INDEX).wrapping_sub(oldest as u16).into()
    }

    #[inline]
    fn is_for(self, sequence: u32, _: impl FnOnce() -> u32) -> bool {
        self.get(Cqe::WQE_INDEX) == sequence as u16
    }

    #[inline]
    fn shared_index(self, _: &WorkQueue) -> u32 {
        self.get(Cqe::WQE_INDEX).into()
    }

    #[inline(always)]
    fn arrival(self) -> Option<Completion> {
        let len = self.get(Cqe::BYTE_COUNT);
        if likely(self.owner_opcode == IS_SEND | CqeOpcode::SEND.0) {
            return Some(Completion::arrived(Opcode::Recv, len, Extra::None));
        }
        let word = self.get(Cqe::IMMEDIATE);
        let (opcode, extra) = match self.opcode() {
            CqeOpcode::SEND => (Opcode::Recv, Extra::None),
            CqeOpcode::SEND_IMMEDIATE => (Opcode::Recv, Extra::Immediate(word)),
            CqeOpcode::SEND_INVALIDATE => (Opcode::Recv, Extra::Invalidated(Rkey(word))),
            CqeOpcode::WRITE_IMMEDIATE => (Opcode::RecvWrite, Extra::Immediate(word)),
            _ => return None,
        };
        Some(Completion::arrived(opcode, len, extra))
    }

    #[inline]
    fn source(self) -> Source {
        Source {
            qpn: self.get(Cqe::SOURCE_QPN),
            lid: self.get(Cqe::SLID),
            service_level: self.get(Cqe::SL),
            path_bits: self.get(Cqe::PATH_BITS),
            has_route_header: self.get(Cqe::HAS_GRH),
        }
    }
}

impl queue::Completes for CompletionRing {
    type Cqe = Entry;

    #[inline]
    fn cursor(&self) -> &CqCursor {
        &self.cursor
    }

    #[inline]
    fn run_len(&self) -> usize {
        (!self.consumer & (self.entries - 1)) as usize + 1
    }

    #[inline]
    fn is_in_run(&self, at: CqCursor) -> bool {
        at.word.addr().get() != self.end
    }

    #[inline]
    unsafe fn read(&self, at: CqCursor) -> Entry {
        // SAFETY: the caller names a CQE's last word.
        let byte = unsafe { at.word.cast::<u8>().add(3).read_volatile() };
        Entry { word: at.word, owner_opcode: byte ^ self.valid_send }
    }

    #[inline]
    unsafe fn next(&self, at: CqCursor) -> CqCursor {
        at.after(self.stride)
    }

    #[inline]
    unsafe fn consume(&mut self, at: CqCursor, count: u32) {
        (self.cursor.word, self.consumer) = (at.word, self.consumer + count);
        if !likely(self.is_in_run(at)) {
            (self.cursor.word, self.cursor.empty) =
                (self.first, self.cursor.empty ^ self.cursor.mask);
            (self.consumer, self.valid_send) =
                (self.consumer & INDEX_MASK, self.valid_send ^ OWNER);
        }
        self.publish();
    }

    fn arm(&mut self, notify: Notify) {
        let command = match notify {
            Notify::Any => ArmCommand::ANY,
            Notify::Solicited => ArmCommand::SOLICITED,
        };
        // The card falls back on the record if it has to drop the doorbell.
        let record = CqRecord::ZERO
            .with(CqRecord::ARM_SEQUENCE, self.arm_sequence)
            .with(CqRecord::ARM_COMMAND, command)
            .with(CqRecord::ARM_CONSUMER, self.consumer);
        let doorbell = CqDoorbell::ZERO
            .with(CqDoorbell::SEQUENCE, self.arm_sequence)
            .with(CqDoorbell::COMMAND, command)
            .with(CqDoorbell::CQN, self.cqn)
            .with(CqDoorbell::CONSUMER, self.consumer);
        // SAFETY: the record and the doorbell are this ring's, and arming starts no DMA to a user.
        unsafe {
            store(self.record, record, CqRecord::ARM_CONSUMER);
            barrier::before_handover();
            self.doorbell.write64(doorbell.0);
        }
    }

    fn count_events(&mut self, events: u32) {
        self.arm_sequence = self.arm_sequence.wrapping_add(events as u8);
    }

    /// The card ends the old ring with a marker, and goes on in the new one at the next index.
    fn hand_over(&mut self, new: &mut Self) -> bool {
        let is_marker = self
            .oldest(queue::Cqe::is_valid)
            .is_some_and(|it| !it.is_send() && it.opcode() == CqeOpcode::RESIZE);
        if is_marker {
            new.arm_sequence = self.arm_sequence;
            new.seek(self.consumer + 1);
            new.publish();
        }
        is_marker
    }
}
