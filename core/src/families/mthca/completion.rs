//! The completion queue. The card clears an entry's owner bit, and the driver sets it again.

use core::ptr::NonNull;

use super::layout::{
    ArbelArmCommand, ArbelCqDoorbell, ArmRecord, Cqe, CqeOpcode, LastPacket, NextSegment, Record,
    RecordKind, TAVOR_ARM_VALUE, TavorCqCommand, TavorCqDoorbell, WQE_BLOCK,
};
use crate::hal::barrier;
use crate::layout::{Field, Value};
use crate::memory::{Doorbell, load, store};
use crate::queue::{self, Arrival, Extra, Failure, Side, Track};
use crate::sync::Deadline;
use crate::{Error, Notify, Opcode, Result, Source};

const OWNER: u8 = Cqe::OWNER.mask() as u8;
/// The last word of an entry: its opcode, its queue and its owner.
const VERDICT: usize = Cqe::OPCODE.offset();

/// A flag's bit in that word, as it lies in memory.
const fn verdict_bit(offset: usize, mask: u64) -> u32 {
    let mut bytes = [0; 4];
    bytes[offset - VERDICT] = mask as u8;
    u32::from_ne_bytes(bytes)
}

const IS_CARDS: u32 = verdict_bit(Cqe::OWNER.offset(), Cqe::OWNER.mask());
const IS_SEND: u32 = verdict_bit(Cqe::IS_SEND.offset(), Cqe::IS_SEND.mask());
/// The opcode's top bit, which the errors have and no send does.
const MAY_BE_ERROR: u32 = verdict_bit(VERDICT, 0x80);

/// Arbel's two records.
#[derive(Clone, Copy, Debug)]
pub(super) struct Records {
    pub consumer: NonNull<u8>,
    pub arm: NonNull<u8>,
}

#[derive(Debug)]
pub struct CompletionRing<const ARBEL: bool> {
    /// The entry at `consumer`.
    next: NonNull<u8>,
    /// The entry whose successor is the first.
    last: NonNull<u8>,
    /// Only Arbel counts.
    consumer: u32,
    records: Records,
    doorbell: Doorbell,
    /// Tavor's doorbell that frees one entry.
    freeing: TavorCqDoorbell,
    first: NonNull<u8>,
    entries: u32,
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
    /// `first` starts a ring of `entries` entries. It, the doorbell and, on Arbel, the records
    /// outlive the value.
    pub(super) unsafe fn new(
        cqn: u32,
        first: NonNull<u8>,
        entries: u32,
        records: Records,
        doorbell: Doorbell,
        consumer: u32,
    ) -> Self {
        // SAFETY: it is inside the ring.
        let last = unsafe { first.add((entries as usize - 1) * Cqe::SIZE) };
        let freeing = TavorCqDoorbell::ZERO
            .with(TavorCqDoorbell::COMMAND, TavorCqCommand::CONSUME)
            .with(TavorCqDoorbell::CQN, cqn);
        let mut ring = Self {
            next: first,
            last,
            consumer,
            records,
            doorbell,
            freeing,
            first,
            entries,
            cqn,
            arm_sequence: 1,
        };
        ring.seek(consumer);
        ring
    }

    fn place(&self, index: u32) -> NonNull<u8> {
        // SAFETY: the masked index is inside the ring.
        unsafe { self.first.add((index & (self.entries - 1)) as usize * Cqe::SIZE) }
    }

    fn seek(&mut self, index: u32) {
        (self.consumer, self.next) = (index, self.place(index));
    }

    /// The index of the oldest entry. Tavor counts modulo the ring's size.
    fn index(&self) -> u32 {
        if ARBEL {
            self.consumer
        } else {
            ((self.next.addr().get() - self.first.addr().get()) / Cqe::SIZE) as u32
        }
    }
}

/// A valid entry.
#[derive(Clone, Copy)]
pub(crate) struct Entry<const ARBEL: bool> {
    at: NonNull<u8>,
    verdict: u32,
}

impl<const ARBEL: bool> Entry<ARBEL> {
    #[inline]
    fn valid(at: NonNull<u8>) -> Option<Self> {
        // SAFETY: `at` is an entry of a live ring.
        let verdict: u32 = unsafe { at.add(VERDICT).cast().read_volatile() };
        if verdict & IS_CARDS != 0 {
            return None;
        }
        barrier::after_ownership();
        Some(Self { at, verdict })
    }

    #[inline]
    fn get<T: Value>(self, field: Field<Cqe, T>) -> T {
        // SAFETY: it is an entry of a live ring, and its fields are aligned.
        unsafe { load(self.at, field) }
    }

    #[inline]
    fn opcode(self) -> CqeOpcode {
        CqeOpcode(self.verdict.to_ne_bytes()[0])
    }

    /// The index of its request in a ring, which may lie outside it.
    #[inline]
    fn index(self, track: &Track) -> u32 {
        self.get(Cqe::WQE_OFFSET)
            .wrapping_sub(track.shape.offset)
            .wrapping_shr(track.shape.log_stride)
    }

    pub(super) fn copy(self) -> Cqe {
        // SAFETY: it is an entry of a live ring.
        unsafe { crate::memory::copy_out(self.at) }
    }
}

impl<const ARBEL: bool> queue::Entry for Entry<ARBEL> {
    #[inline]
    fn is_send(self) -> bool {
        if self.failed() {
            self.opcode() == CqeOpcode::SEND_ERROR
        } else {
            self.verdict & IS_SEND != 0
        }
    }

    #[inline]
    fn is_good_send(self) -> bool {
        self.verdict & (IS_SEND | MAY_BE_ERROR) == IS_SEND
    }

    #[inline]
    fn key(self) -> u32 {
        self.get(Cqe::QPN).0
    }

    #[inline]
    fn tag(self) -> u32 {
        // SAFETY: it is an entry of a live ring, and its words are aligned.
        unsafe { self.at.add(Cqe::QPN.offset()).cast().read_volatile() }
    }

    #[inline]
    fn failed(self) -> bool {
        self.opcode().0 >= CqeOpcode::RECEIVE_ERROR.0
    }

    fn failure(self) -> Failure {
        Failure {
            status: self.get(Cqe::SYNDROME).status(),
            vendor_code: self.get(Cqe::VENDOR_SYNDROME).into(),
        }
    }

    /// Tavor's entry stands for the requests that are linked after its own, up to the end of the
    /// chain or of the doorbells that it had heard. A shared queue has an entry for each.
    fn flushes(self, track: &Track) -> u32 {
        let Some(start) = track.shape.start.filter(|_| !ARBEL && track.depth != 0) else {
            return 0;
        };
        let own = if track.side == Side::Send { self.index(track) } else { track.oldest() };
        let mut doorbells = self.get(Cqe::DOORBELLS);
        let is_followed = |ahead: &u32| {
            let index = (own.wrapping_add(*ahead) & track.mask()) as usize;
            // SAFETY: the index is inside the ring, which lives as long as its track is seated.
            // The poster may be writing the word, in one access.
            let (units, waits) = unsafe {
                let entry = start.add(index << track.shape.log_stride);
                let units = load(entry, NextSegment::NEXT_SIZE_UNITS);
                barrier::after_ownership();
                (units, load(entry, NextSegment::NEXT_HAS_DOORBELL))
            };
            units != 0 && doorbells.checked_sub(waits.into()).map(|left| doorbells = left).is_some()
        };
        (0..track.depth - 1).take_while(is_followed).count() as u32
    }

    #[inline]
    fn ahead(self, tail: u32, track: &Track) -> u32 {
        match self.index(track) {
            // A whole ring ahead, nothing can have been posted.
            index if !queue::likely(index <= track.mask()) => track.mask() + 1,
            index => index.wrapping_sub(tail) & track.mask(),
        }
    }

    #[inline]
    fn ends(self, _: bool, _: u32, offset: impl FnOnce() -> u32) -> bool {
        self.get(Cqe::WQE_OFFSET) & !(WQE_BLOCK as u32 - 1) == offset()
    }

    #[inline]
    fn release(self) {
        barrier::before_release();
        // SAFETY: the entry is ours, and this only lets the card reuse it.
        unsafe { self.at.add(Cqe::OWNER.offset()).write_volatile(OWNER) }
    }

    #[inline]
    fn shared_index(self, track: &Track) -> u32 {
        self.index(track)
    }

    #[inline]
    fn arrival(self) -> Option<Arrival> {
        let immediate = Extra::Immediate(self.get(Cqe::IMMEDIATE));
        let (opcode, extra) = match LastPacket(self.opcode().0 & Cqe::LAST_PACKET.mask() as u8) {
            LastPacket::SEND_LAST | LastPacket::SEND_ONLY => (Opcode::Recv, Extra::None),
            LastPacket::SEND_LAST_IMMEDIATE | LastPacket::SEND_ONLY_IMMEDIATE => {
                (Opcode::Recv, immediate)
            }
            LastPacket::WRITE_LAST_IMMEDIATE | LastPacket::WRITE_ONLY_IMMEDIATE => {
                (Opcode::RecvWrite, immediate)
            }
            _ => return None,
        };
        let source = Source {
            qpn: self.get(Cqe::SOURCE_QPN),
            lid: self.get(Cqe::SLID),
            service_level: self.get(Cqe::SL),
            path_bits: self.get(Cqe::PATH_BITS),
            has_route_header: self.get(Cqe::HAS_GRH),
        };
        Some(Arrival { opcode, len: self.get(Cqe::BYTE_COUNT), extra, source })
    }
}

impl<const ARBEL: bool> queue::Completes for CompletionRing<ARBEL> {
    type Entry = Entry<ARBEL>;

    #[inline]
    fn peek(&self) -> Option<Self::Entry> {
        Entry::valid(self.next)
    }

    #[inline]
    fn consume(&mut self) {
        queue::Entry::release(Entry::<ARBEL> { at: self.next, verdict: 0 });
        self.consume_row(1);
    }

    #[inline]
    fn row(&self, most: u32) -> impl Iterator<Item = Self::Entry> {
        let next = self.next;
        let until_wrap = (self.last.addr().get() - next.addr().get()) / Cqe::SIZE + 1;
        // SAFETY: the row ends with the ring.
        let entry = move |ahead| Entry::valid(unsafe { next.add(ahead * Cqe::SIZE) });
        (0..until_wrap.min(most as usize)).map_while(entry)
    }

    #[inline]
    fn consume_row(&mut self, count: u32) {
        // SAFETY: the row is inside the ring. The record and the doorbell are this ring's, and only
        // let the card reuse the entries.
        unsafe {
            let entry = self.next.add((count - 1) as usize * Cqe::SIZE);
            self.next =
                if queue::likely(entry != self.last) { entry.add(Cqe::SIZE) } else { self.first };
            barrier::before_handover();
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

    fn peek_at(&self, ahead: u32) -> Option<Self::Entry> {
        Entry::valid(self.place(self.index().wrapping_add(ahead))).filter(|_| ahead < self.entries)
    }

    fn shift(&mut self, from: u32, to: u32) {
        let [from, to] = [from, to].map(|ahead| self.place(self.index().wrapping_add(ahead)));
        // SAFETY: both are entries that the card has finished with.
        unsafe { to.copy_from_nonoverlapping(from, Cqe::SIZE) }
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
    /// at the same index.
    fn move_to(&mut self, mut new: Self, _: Deadline<'_>) -> Result<()> {
        let pending = (0..).map_while(|ahead| self.peek_at(ahead)).count() as u32;
        if pending >= new.entries {
            return Err(Error::CqOverrun);
        }
        // Tavor's own index has wrapped at the old size, so what is pending lies before zero.
        let has_wrapped = !ARBEL && self.index() + pending >= self.entries;
        new.seek(self.index().wrapping_sub(if has_wrapped { self.entries } else { 0 }));
        for ahead in 0..pending {
            let (from, to) = (
                self.place(self.index().wrapping_add(ahead)),
                new.place(new.index().wrapping_add(ahead)),
            );
            // SAFETY: the card has finished with the one, and has passed the other.
            unsafe { to.copy_from_nonoverlapping(from, Cqe::SIZE) };
        }
        new.arm_sequence = self.arm_sequence;
        *self = new;
        Ok(())
    }
}
