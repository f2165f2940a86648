//! The CQ ring of a ConnectX. A CQE is valid when its owner bit equals the parity of the pass.

use core::marker::PhantomData;
use core::ptr::NonNull;

use super::cq_buffer::CqBuffer;
use crate::Notify;
use crate::hal::barrier;
use crate::memory::Doorbell;
use crate::queue::{Completes, CqCursor, Cqe, likely};

/// The card counts CQEs in 24 bits.
const INDEX_MASK: u32 = 0xff_ffff;

/// What differs between the families. In each, a CQE's last byte says who owns it and what it is.
pub trait CqFormat {
    type Entry: Copy;

    /// That byte's owner bit.
    const OWNER: u8;
    /// The byte of a send's CQE on the first pass, but for any bits that tell sends apart.
    const FIRST_SEND: u8;
    /// What the byte is in a ring that the card has moved to, until a CQE is written there, if its
    /// owner bit may then look valid.
    const UNWRITTEN: Option<u8>;
    /// The sequence number of the first arming.
    const FIRST_ARM: u8;

    /// The CQE whose last word that is. `difference` has the bits in which its last byte differs
    /// from that of a send on this pass.
    fn entry(word: NonNull<u32>, difference: u8) -> Self::Entry;

    /// Whether a valid CQE is the marker of a resize.
    fn ends_ring(entry: Self::Entry) -> bool;

    /// A doorbell record, of which the second word counts, and the doorbell that goes with it.
    fn arming(cqn: u32, sequence: u8, notify: Notify, consumer: u32) -> [[u8; 8]; 2];
}

#[derive(Debug)]
#[repr(C)]
pub struct CompletionRing<F> {
    /// At the CQE with index `consumer`.
    cursor: CqCursor,
    /// [`CqFormat::FIRST_SEND`], with this pass's owner bit.
    valid_send: u8,
    consumer: u32,
    entries: u32,
    stride: usize,
    /// Where a cursor is at the first CQE, and after the last.
    first: NonNull<u32>,
    end: usize,
    record: NonNull<u32>,
    cqn: u32,
    /// Counts events, so that the card can tell a new arming from a repeated one.
    arm_sequence: u8,
    doorbell: Doorbell,
    format: PhantomData<F>,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl<F> Send for CompletionRing<F> {}
// SAFETY: a shared ring only reads that memory.
unsafe impl<F> Sync for CompletionRing<F> {}

/// A CQE's last word as it lies in memory, with just that last byte.
const fn word(byte: u8) -> u32 {
    u32::from_ne_bytes([0, 0, 0, byte])
}

impl<F: CqFormat> CompletionRing<F> {
    /// The fields of each entry `end` that many bytes into it.
    ///
    /// # Safety
    ///
    /// The buffer has entries of `stride` bytes. It, the record and the doorbell outlive the value.
    pub(crate) unsafe fn new(
        cqn: u32,
        buffer: &CqBuffer,
        (stride, end): (usize, usize),
        record: NonNull<u8>,
        doorbell: Doorbell,
        consumer: u32,
    ) -> Self {
        // SAFETY: it is inside the ring.
        let first = unsafe { buffer.buffer.cpu().add(end - size_of::<u32>()).cast() };
        let mut ring = Self {
            cursor: CqCursor { word: first, empty: 0, mask: 0 },
            valid_send: F::FIRST_SEND,
            consumer,
            entries: buffer.entries,
            stride,
            first,
            end: first.addr().get().wrapping_add(buffer.entries as usize * stride),
            record: record.cast(),
            cqn,
            arm_sequence: F::FIRST_ARM,
            doorbell,
            format: PhantomData,
        };
        ring.seek(consumer);
        ring
    }

    fn seek(&mut self, index: u32) {
        self.consumer = index & INDEX_MASK;
        let offset = (index & (self.entries - 1)) as usize * self.stride;
        // SAFETY: the masked index is inside the ring.
        self.cursor.word = unsafe { self.first.byte_add(offset) };
        self.valid_send = F::FIRST_SEND | if index & self.entries == 0 { 0 } else { F::OWNER };
        (self.cursor.empty, self.cursor.mask) = (word(!self.valid_send & F::OWNER), word(F::OWNER));
    }

    /// Lets the card reuse the entries before `consumer`.
    #[inline]
    fn publish(&self) {
        let consumer = self.consumer.to_be();
        barrier::before_release();
        // SAFETY: the record is this ring's. The index is already within its 24 bits.
        unsafe { self.record.write_volatile(consumer) }
    }
}

impl<F: CqFormat<Entry: Cqe>> Completes for CompletionRing<F> {
    type Cqe = F::Entry;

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
    unsafe fn read(&self, at: CqCursor) -> F::Entry {
        // SAFETY: the caller names a CQE's last word.
        let byte = unsafe { at.word.cast::<u8>().add(3).read_volatile() };
        F::entry(at.word, byte ^ self.valid_send)
    }

    #[inline]
    unsafe fn next(&self, at: CqCursor) -> CqCursor {
        at.after(self.stride)
    }

    #[inline]
    unsafe fn consume(&mut self, at: CqCursor, count: u32) {
        (self.cursor.word, self.consumer) = (at.word, self.consumer + count);
        if !likely(self.is_in_run(at)) {
            if F::UNWRITTEN.is_some() {
                self.cursor.mask = word(F::OWNER);
                self.cursor.empty = word(self.valid_send & F::OWNER);
            } else {
                self.cursor.empty ^= self.cursor.mask;
            }
            self.cursor.word = self.first;
            (self.consumer, self.valid_send) =
                (self.consumer & INDEX_MASK, self.valid_send ^ F::OWNER);
        }
        self.publish();
    }

    fn arm(&mut self, notify: Notify) {
        let [[.., a, b, c, d], doorbell] =
            F::arming(self.cqn, self.arm_sequence, notify, self.consumer);
        // SAFETY: the record and the doorbell are this ring's, and arming starts no DMA to a user.
        unsafe {
            // The card falls back on the record if it has to drop the doorbell.
            self.record.add(1).write_volatile(u32::from_ne_bytes([a, b, c, d]));
            barrier::before_handover();
            self.doorbell.write64(doorbell);
        }
    }

    fn count_events(&mut self, events: u32) {
        self.arm_sequence = self.arm_sequence.wrapping_add(events as u8);
    }

    /// The card ends the old ring with a marker, and goes on in the new one at the next index.
    fn hand_over(&mut self, new: &mut Self) -> bool {
        let is_marker = self.oldest(Cqe::is_valid).is_some_and(F::ends_ring);
        if is_marker {
            new.arm_sequence = self.arm_sequence;
            new.seek(self.consumer + 1);
            if let Some(unwritten) = F::UNWRITTEN {
                (new.cursor.empty, new.cursor.mask) = (word(unwritten), word(unwritten));
            }
            new.publish();
        }
        is_marker
    }
}
