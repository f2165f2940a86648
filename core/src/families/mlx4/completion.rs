//! The completion queue. An entry is valid when its owner bit equals the parity of the pass.

use core::ptr::NonNull;

use super::layout::{ArmCommand, CqDoorbell, CqRecord, Cqe, CqeOpcode, XRC_QPN_BIT};
use crate::hal::barrier;
use crate::layout::{Field, Value};
use crate::memory::{Doorbell, load, store};
use crate::queue::{self, Arrival, Extra, Failure, Track};
use crate::sync::Deadline;
use crate::{Notify, Opcode, Qpn, Result, Rkey, Source};

/// The card counts entries in 24 bits.
const INDEX_MASK: u32 = CqRecord::CONSUMER.mask() as u32;
/// The last byte of an entry: who owns it, which queue it is for, and its opcode.
const VERDICT: usize = Cqe::OWNER.offset();
const OWNER: u8 = Cqe::OWNER.mask() as u8;

#[derive(Debug)]
pub struct CompletionRing {
    /// The entry at `consumer`.
    next: NonNull<u8>,
    /// The owner bit that makes it valid.
    pass: u8,
    consumer: u32,
    stride: usize,
    /// The entry whose successor is the first.
    last: NonNull<u8>,
    record: NonNull<u8>,
    first: NonNull<u8>,
    entries: u32,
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
        // SAFETY: both are inside the ring.
        let (first, last) =
            unsafe { (start.add(half), start.add(half + (entries as usize - 1) * stride)) };
        let mut ring = Self {
            next: first,
            pass: 0,
            consumer,
            stride,
            last,
            record,
            first,
            entries,
            cqn,
            arm_sequence: 1,
            doorbell,
        };
        ring.seek(consumer);
        ring
    }

    /// The place of the entry with that index, and the owner bit that makes it valid.
    #[inline]
    fn place(&self, index: u32) -> (NonNull<u8>, u8) {
        // SAFETY: the masked index is inside the ring.
        let at = unsafe { self.first.add((index & (self.entries - 1)) as usize * self.stride) };
        (at, if index & self.entries == 0 { 0 } else { OWNER })
    }

    #[inline]
    fn seek(&mut self, index: u32) {
        self.consumer = index & INDEX_MASK;
        (self.next, self.pass) = self.place(index);
    }

    /// Lets the card reuse the entries before `consumer`.
    #[inline]
    fn publish(&self, consumer: u32) {
        barrier::before_release();
        // SAFETY: the record is this ring's. The index is already within its 24 bits.
        unsafe {
            self.record.add(CqRecord::CONSUMER.offset()).cast().write_volatile(consumer.to_be())
        }
    }

    /// Makes the entry with that index a copy of `entry`.
    fn overwrite(&mut self, index: u32, entry: Entry) {
        let (to, pass) = self.place(index);
        // SAFETY: both are entries that the card has finished with, or will skip.
        unsafe {
            to.copy_from_nonoverlapping(entry.at, VERDICT);
            to.add(VERDICT).write(entry.verdict & !OWNER | pass);
        }
    }
}

/// A valid entry.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    at: NonNull<u8>,
    /// Its last byte, whose owner bit has been used up.
    verdict: u8,
}

impl Entry {
    #[inline]
    fn valid(at: NonNull<u8>, pass: u8) -> Option<Self> {
        // SAFETY: `at` is an entry of a live ring.
        let verdict = unsafe { at.add(VERDICT).read_volatile() } ^ pass;
        if verdict & OWNER != 0 {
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

    /// All of its fields.
    pub(super) fn copy(self) -> Cqe {
        // SAFETY: it is an entry of a live ring.
        unsafe { crate::memory::copy_out(self.at) }
    }

    #[inline]
    fn opcode(self) -> CqeOpcode {
        CqeOpcode(self.verdict & Cqe::OPCODE.mask() as u8)
    }
}

impl queue::Entry for Entry {
    #[inline]
    fn is_send(self) -> bool {
        self.verdict & Cqe::IS_SEND.mask() as u8 != 0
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
    fn xrc(self) -> Option<(u32, Qpn)> {
        let qpn = self.get(Cqe::QPN);
        (qpn.0 & XRC_QPN_BIT != 0 && !self.is_send()).then(|| (self.get(Cqe::XRC_SRQN).0, qpn))
    }

    #[inline]
    fn failed(self) -> bool {
        self.opcode() == CqeOpcode::ERROR
    }

    /// Every send's opcode is below that of an error, so one comparison does.
    #[inline]
    fn is_good_send(self) -> bool {
        self.verdict.wrapping_sub(Cqe::IS_SEND.mask() as u8) < CqeOpcode::ERROR.0
    }

    fn failure(self) -> Failure {
        Failure {
            status: self.get(Cqe::SYNDROME).status(),
            vendor_code: self.get(Cqe::VENDOR_SYNDROME).into(),
        }
    }

    #[inline]
    fn ahead(self, tail: u32, _: &Track) -> u32 {
        self.get(Cqe::WQE_INDEX).wrapping_sub(tail as u16).into()
    }

    #[inline]
    fn ends(self, _: bool, sequence: u32, _: impl FnOnce() -> u32) -> bool {
        self.get(Cqe::WQE_INDEX) == sequence as u16
    }

    #[inline]
    fn shared_index(self, _: &Track) -> u32 {
        self.get(Cqe::WQE_INDEX).into()
    }

    #[inline]
    fn arrival(self) -> Option<Arrival> {
        let word = self.get(Cqe::IMMEDIATE);
        let (opcode, extra) = match self.opcode() {
            CqeOpcode::SEND => (Opcode::Recv, Extra::None),
            CqeOpcode::SEND_IMMEDIATE => (Opcode::Recv, Extra::Immediate(word)),
            CqeOpcode::SEND_INVALIDATE => (Opcode::Recv, Extra::Invalidated(Rkey(word))),
            CqeOpcode::WRITE_IMMEDIATE => (Opcode::RecvWrite, Extra::Immediate(word)),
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

impl queue::Completes for CompletionRing {
    type Entry = Entry;

    #[inline]
    fn peek(&self) -> Option<Entry> {
        Entry::valid(self.next, self.pass)
    }

    #[inline]
    fn consume(&mut self) {
        let mut consumer = self.consumer.wrapping_add(1);
        if self.next == self.last {
            core::hint::cold_path();
            (self.next, self.pass) = (self.first, self.pass ^ OWNER);
            consumer &= INDEX_MASK;
        } else {
            // SAFETY: it is not the last entry.
            self.next = unsafe { self.next.add(self.stride) };
        }
        self.consumer = consumer;
        self.publish(consumer);
    }

    #[inline]
    fn row(&self, most: u32) -> impl Iterator<Item = Entry> {
        let Self { next, pass, stride, .. } = *self;
        let until_wrap = (!self.consumer & (self.entries - 1)) + 1;
        // SAFETY: the row ends with the ring.
        let entry = move |ahead| Entry::valid(unsafe { next.add(ahead * stride) }, pass);
        (0..most.min(until_wrap) as usize).map_while(entry)
    }

    #[inline]
    fn consume_row(&mut self, count: u32) {
        self.consumer += count - 1;
        // SAFETY: that is the row's last entry.
        self.next = unsafe { self.next.add((count - 1) as usize * self.stride) };
        self.consume();
    }

    fn peek_at(&self, ahead: u32) -> Option<Entry> {
        let (at, pass) = self.place(self.consumer.wrapping_add(ahead));
        Entry::valid(at, pass).filter(|_| ahead < self.entries)
    }

    fn shift(&mut self, from: u32, to: u32) {
        if let Some(entry) = self.peek_at(from) {
            self.overwrite(self.consumer.wrapping_add(to), entry);
        }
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

    /// The card ends the old ring with a marker, and goes on in the new one at the next index. The
    /// entries before the marker move up by one, into the gap that it leaves.
    fn move_to(&mut self, mut new: Self, deadline: Deadline<'_>) -> Result<()> {
        let is_marker =
            |entry: &Entry| !queue::Entry::is_send(*entry) && entry.opcode() == CqeOpcode::RESIZE;
        let pending = deadline.wait_for(
            "the end of a completion queue's resize",
            queue::RESIZE_POLL,
            || Ok((0..).map_while(|ahead| self.peek_at(ahead)).position(|entry| is_marker(&entry))),
        )? as u32;
        if pending >= new.entries {
            return Err(crate::Error::CqOverrun);
        }
        new.arm_sequence = self.arm_sequence;
        new.seek(self.consumer.wrapping_add(1));
        for (ahead, entry) in (0..pending).filter_map(|ahead| Some((ahead, self.peek_at(ahead)?))) {
            new.overwrite(new.consumer.wrapping_add(ahead), entry);
        }
        new.publish(new.consumer);
        *self = new;
        Ok(())
    }
}
