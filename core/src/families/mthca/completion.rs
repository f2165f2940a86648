//! The CQ. The card clears a CQE's owner bit, and the driver sets it again.

use core::ptr::NonNull;

use super::layout::{
    ArbelArmCommand, ArbelCqDoorbell, ArmRecord, Cqe, CqeOpcode, LastPacket, NextSegment, Record,
    RecordKind, TAVOR_ARM_VALUE, TavorCqCommand, TavorCqDoorbell, WQE_BLOCK,
};
use super::queues::Placing;
use crate::hal::barrier;
use crate::layout::{Field, Value};
use crate::memory::{Doorbell, load, store};
use crate::queue::{self, CqCursor, Failure, Role, Side, WorkQueue, likely};
use crate::types::{Completion, Extra};
use crate::{Notify, Opcode, Source};

/// Where a CQE's last word lies: its opcode, its side and its owner.
const OWNER_OPCODE: usize = Cqe::OPCODE.offset();

/// A field's bits in that word, as it lies in memory.
const fn bits(offset: usize, mask: u64) -> u32 {
    let mut bytes = [0; 4];
    bytes[offset - OWNER_OPCODE] = mask as u8;
    u32::from_ne_bytes(bytes)
}

const IS_CARDS: u32 = bits(Cqe::OWNER.offset(), Cqe::OWNER.mask());
const IS_SEND: u32 = bits(Cqe::IS_SEND.offset(), Cqe::IS_SEND.mask());
/// The opcode's top bit, which the errors have and no send does.
const MAY_BE_ERROR: u32 = bits(OWNER_OPCODE, 0x80);

/// Arbel's two records.
#[derive(Clone, Copy, Debug)]
pub(super) struct Records {
    pub consumer: NonNull<u8>,
    pub arm: NonNull<u8>,
}

#[derive(Debug)]
#[repr(C)]
pub struct CompletionRing<const ARBEL: bool> {
    /// At the oldest CQE.
    cursor: CqCursor,
    /// Where a cursor is at the first CQE, and after the last.
    first: NonNull<u32>,
    end: usize,
    /// The oldest CQE's index. Only Arbel counts.
    consumer: u32,
    entries: u32,
    records: Records,
    doorbell: Doorbell,
    /// Tavor's doorbell that frees one CQE.
    freeing: TavorCqDoorbell,
    cqn: u32,
    /// Counts events, so that Arbel can tell a new arming from a repeated one.
    arm_sequence: u8,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl<const ARBEL: bool> Send for CompletionRing<ARBEL> {}
// SAFETY: a shared ring only reads that memory.
unsafe impl<const ARBEL: bool> Sync for CompletionRing<ARBEL> {}

impl<const ARBEL: bool> CompletionRing<ARBEL> {
    /// # Safety
    ///
    /// `start` is a ring of `entries` entries. It, the doorbell and, on Arbel, the records outlive
    /// the value.
    pub(super) unsafe fn new(
        cqn: u32,
        start: NonNull<u8>,
        entries: u32,
        records: Records,
        doorbell: Doorbell,
        consumer: u32,
    ) -> Self {
        // SAFETY: it is inside the ring.
        let first = unsafe { start.add(OWNER_OPCODE).cast() };
        let mut ring = Self {
            cursor: CqCursor { word: first, empty: IS_CARDS, mask: IS_CARDS },
            first,
            end: first.addr().get().wrapping_add(entries as usize * Cqe::SIZE),
            consumer,
            entries,
            records,
            doorbell,
            freeing: TavorCqDoorbell::ZERO
                .with(TavorCqDoorbell::COMMAND, TavorCqCommand::CONSUME)
                .with(TavorCqDoorbell::CQN, cqn),
            cqn,
            arm_sequence: 1,
        };
        ring.seek(consumer);
        ring
    }

    fn seek(&mut self, index: u32) {
        let offset = (index & (self.entries - 1)) as usize * Cqe::SIZE;
        // SAFETY: the masked index is inside the ring.
        (self.consumer, self.cursor.word) = (index, unsafe { self.first.byte_add(offset) });
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Entry<const ARBEL: bool> {
    /// The cursor's word.
    word: NonNull<u32>,
    owner_opcode: u32,
}

impl<const ARBEL: bool> Entry<ARBEL> {
    #[inline]
    fn at(self) -> NonNull<u8> {
        // SAFETY: the word lies that far into its CQE.
        unsafe { self.word.cast().sub(OWNER_OPCODE) }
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
        CqeOpcode(self.owner_opcode.to_ne_bytes()[0])
    }

    /// The index of its WQE in a ring, which may lie outside it.
    #[inline]
    fn index(self, queue: &WorkQueue) -> u32 {
        let Placing { offset, log_stride, .. } = *placing(queue);
        self.get(Cqe::WQE_OFFSET).wrapping_sub(offset).wrapping_shr(log_stride)
    }
}

#[inline]
fn placing(queue: &WorkQueue) -> &Placing {
    // SAFETY: every ring of this family gives its queue that shape.
    unsafe { queue.shape.get() }
}

impl<const ARBEL: bool> queue::Cqe for Entry<ARBEL> {
    #[inline]
    fn is_valid(self) -> bool {
        self.owner_opcode & IS_CARDS == 0
    }

    #[inline]
    fn is_good_send(self) -> bool {
        self.owner_opcode & (IS_CARDS | IS_SEND | MAY_BE_ERROR) == IS_SEND
    }

    #[inline]
    fn is_good_recv(self) -> bool {
        self.owner_opcode & (IS_CARDS | IS_SEND | MAY_BE_ERROR) == 0
    }

    fn role(self) -> Role {
        Role::Request(match self.opcode() {
            CqeOpcode::SEND_ERROR => Side::Send,
            CqeOpcode::RECEIVE_ERROR => Side::Recv,
            _ if self.owner_opcode & IS_SEND != 0 => Side::Send,
            _ => Side::Recv,
        })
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

    fn failure(self) -> Option<Failure> {
        (self.opcode().0 >= CqeOpcode::RECEIVE_ERROR.0).then(|| Failure {
            status: self.get(Cqe::SYNDROME).status(),
            vendor_code: self.get(Cqe::VENDOR_SYNDROME).into(),
        })
    }

    /// Tavor's CQE stands for the requests that are linked after its own, up to the end of the
    /// chain or of the doorbells that it had heard. An SRQ has a CQE for each.
    fn flushes(self, queue: &WorkQueue) -> u32 {
        if ARBEL || queue.depth == 0 {
            return 0;
        }
        let Placing { start, log_stride, .. } = *placing(queue);
        let own = if queue.side == Side::Send { self.index(queue) } else { queue.oldest() };
        let mut doorbells = self.get(Cqe::DOORBELLS);
        let is_followed = |ahead: &u32| {
            let index = (own.wrapping_add(*ahead) & queue.mask) as usize;
            // SAFETY: the index is inside the ring. The poster may be writing the word, in one access.
            let (units, waits) = unsafe {
                let entry = start.add(index << log_stride);
                let units = load(entry, NextSegment::NEXT_SIZE_UNITS);
                barrier::after_ownership();
                (units, load(entry, NextSegment::NEXT_HAS_DOORBELL))
            };
            units != 0 && doorbells.checked_sub(waits.into()).map(|left| doorbells = left).is_some()
        };
        (0..queue.depth - 1).take_while(is_followed).count() as u32
    }

    #[inline]
    fn ahead(self, oldest: u32, queue: &WorkQueue) -> u32 {
        match self.index(queue) {
            // A whole ring ahead, nothing can have been posted.
            index if !likely(index <= queue.mask) => queue.mask + 1,
            index => index.wrapping_sub(oldest) & queue.mask,
        }
    }

    #[inline]
    fn is_for(self, _: u32, offset: impl FnOnce() -> u32) -> bool {
        (self.get(Cqe::WQE_OFFSET) & !(WQE_BLOCK as u32 - 1)).to_be() == offset()
    }

    #[inline]
    unsafe fn release(self) {
        barrier::before_release();
        // SAFETY: the CQE is ours, and this only lets the card reuse it.
        unsafe { self.at().add(Cqe::OWNER.offset()).write_volatile(Cqe::OWNER.mask() as u8) }
    }

    #[inline]
    fn shared_index(self, queue: &WorkQueue) -> u32 {
        self.index(queue)
    }

    #[inline(always)]
    fn arrival(self) -> Option<Completion> {
        let last = LastPacket(self.opcode().0 & Cqe::LAST_PACKET.mask() as u8);
        let len = self.get(Cqe::BYTE_COUNT);
        if likely(last == LastPacket::SEND_ONLY || last == LastPacket::SEND_LAST) {
            return Some(Completion::arrived(Opcode::Recv, len, Extra::None));
        }
        let immediate = Extra::Immediate(self.get(Cqe::IMMEDIATE));
        let opcode = match last {
            LastPacket::SEND_LAST_IMMEDIATE | LastPacket::SEND_ONLY_IMMEDIATE => Opcode::Recv,
            LastPacket::WRITE_LAST_IMMEDIATE | LastPacket::WRITE_ONLY_IMMEDIATE => {
                Opcode::RecvWrite
            }
            _ => return None,
        };
        Some(Completion::arrived(opcode, len, immediate))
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

impl<const ARBEL: bool> queue::Completes for CompletionRing<ARBEL> {
    type Cqe = Entry<ARBEL>;

    #[inline]
    fn cursor(&self) -> &CqCursor {
        &self.cursor
    }

    #[inline]
    fn run_len(&self) -> usize {
        self.end.wrapping_sub(self.cursor.word.addr().get()) / Cqe::SIZE
    }

    #[inline]
    fn is_in_run(&self, at: CqCursor) -> bool {
        at.word.addr().get() != self.end
    }

    #[inline]
    unsafe fn read(&self, at: CqCursor) -> Self::Cqe {
        // SAFETY: the caller names a CQE's last word.
        unsafe { Entry { word: at.word, owner_opcode: at.word.read_volatile() } }
    }

    #[inline]
    unsafe fn next(&self, at: CqCursor) -> CqCursor {
        at.after(Cqe::SIZE)
    }

    #[inline]
    unsafe fn consume(&mut self, at: CqCursor, count: u32) {
        self.cursor.word = if likely(self.is_in_run(at)) { at.word } else { self.first };
        barrier::before_handover();
        // SAFETY: the record and the doorbell are this ring's, and only let the card reuse entries.
        unsafe {
            if ARBEL {
                self.consumer = self.consumer.wrapping_add(count);
                let record = Record::ZERO.with(Record::CONSUMER, self.consumer);
                store(self.records.consumer, record, Record::CONSUMER);
            } else {
                let more = TavorCqDoorbell::ZERO.with(TavorCqDoorbell::VALUE, count - 1);
                let doorbell = u64::from_ne_bytes(self.freeing.0) | u64::from_ne_bytes(more.0);
                self.doorbell.write64(doorbell.to_ne_bytes());
            }
        }
    }

    #[inline]
    fn consumes_quickly(&self) -> bool {
        ARBEL || cfg!(target_pointer_width = "64") && self.doorbell.direct().is_some()
    }

    fn arm(&mut self, notify: Notify) {
        let (tavor, arbel) = match notify {
            Notify::Any => (TavorCqCommand::ARM_ANY, ArbelArmCommand::ANY),
            Notify::Solicited => (TavorCqCommand::ARM_SOLICITED, ArbelArmCommand::SOLICITED),
        };
        let doorbell = if ARBEL {
            // The card falls back on the record if it has to drop the doorbell. On a 32-bit CPU the
            // index goes first, so that the new command never stands beside the old index.
            let record = ArmRecord::ZERO
                .with(ArmRecord::CONSUMER, self.consumer)
                .with(ArmRecord::CQN, self.cqn)
                .with(ArmRecord::KIND, RecordKind::ARM)
                .with(ArmRecord::SEQUENCE, self.arm_sequence)
                .with(ArmRecord::COMMAND, arbel);
            // SAFETY: the record is this ring's, and is aligned to its size.
            unsafe {
                if cfg!(target_pointer_width = "64") {
                    self.records.arm.cast().write_volatile(u64::from_ne_bytes(record.0));
                } else {
                    store(self.records.arm, record, ArmRecord::CONSUMER);
                    barrier::before_handover();
                    store(self.records.arm, record, ArmRecord::COMMAND);
                }
            }
            let doorbell = ArbelCqDoorbell::ZERO
                .with(ArbelCqDoorbell::SEQUENCE, self.arm_sequence)
                .with(ArbelCqDoorbell::COMMAND, arbel)
                .with(ArbelCqDoorbell::CQN, self.cqn);
            doorbell.with(ArbelCqDoorbell::CONSUMER, self.consumer).0
        } else {
            self.freeing
                .with(TavorCqDoorbell::COMMAND, tavor)
                .with(TavorCqDoorbell::VALUE, TAVOR_ARM_VALUE)
                .0
        };
        barrier::before_handover();
        // SAFETY: the doorbell is this ring's, and arming starts no DMA to a user.
        unsafe { self.doorbell.write64(doorbell) }
    }

    fn count_events(&mut self, events: u32) {
        self.arm_sequence = self.arm_sequence.wrapping_add(events as u8);
    }

    /// The card has left the old ring by the time that the command ends, and goes on in the new one
    /// at the same index. Tavor counts that modulo the old ring's size.
    fn hand_over(&mut self, new: &mut Self) -> bool {
        new.seek(if ARBEL { self.consumer } else { self.entries - self.run_len() as u32 });
        new.arm_sequence = self.arm_sequence;
        self.oldest(queue::Cqe::is_valid).is_none()
    }
}
