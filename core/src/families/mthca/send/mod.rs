//! The send queue.
//!
//! Requests form a chain: each one's opcode, size and fence are in the entry before it. The
//! doorbell repeats them for the first of a batch, because the card may have left the chain.

mod descriptor;
mod packet;
mod request;

use core::ptr::NonNull;

use super::layout::{
    ARBEL_MAX_SENDS, ArbelSendDoorbell, NextSegment, SEGMENT_SIZE, SendOpcode, TavorSendDoorbell,
};
use super::queues::{Entries, with_offset};
use crate::Qpn;
use crate::families::mellanox::segments::publish_count;
use crate::hal::barrier;
use crate::memory::{Doorbell, store};
use crate::queue::{self, Payload, Shape, Work, WorkQueue, copy_words, likely};

/// What a link or a doorbell says of a request.
#[derive(Clone, Copy)]
struct Link {
    opcode: SendOpcode,
    fenced: bool,
    units: u8,
}

#[derive(Debug)]
pub struct SendRing<const ARBEL: bool> {
    /// The entry to write next, and the one before it.
    next: NonNull<u8>,
    previous: NonNull<u8>,
    entries: Entries,
    doorbell: Doorbell,
    /// A doorbell that has just the queue pair's number, as it lies in memory.
    number: u64,
    /// Arbel's record.
    record: NonNull<u8>,
    /// The doorbell of the batch that is being written, but for its count, and that count.
    first: [u8; 8],
    batched: u32,
}

// SAFETY: the ring is the only CPU-side writer of the memory that it points to.
unsafe impl<const ARBEL: bool> Send for SendRing<ARBEL> {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl<const ARBEL: bool> Sync for SendRing<ARBEL> {}

impl<const ARBEL: bool> SendRing<ARBEL> {
    /// # Safety
    ///
    /// The zeroed entries, the doorbell and, on Arbel, the record outlive the value.
    pub(super) unsafe fn new(
        qpn: Qpn,
        entries: Entries,
        doorbell: Doorbell,
        record: NonNull<u8>,
    ) -> Self {
        if ARBEL {
            // SAFETY: the card does not know of the entries yet.
            unsafe { entries.link_in_order(NextSegment::ZERO) };
        }
        let number =
            u64::from_ne_bytes(TavorSendDoorbell::ZERO.with(TavorSendDoorbell::QPN, qpn).0);
        Self {
            next: entries.at(0),
            previous: entries.last(),
            entries,
            doorbell,
            number,
            record,
            first: [0; 8],
            batched: 0,
        }
    }

    /// Links the `bytes`-long request at `entry`, the next, to the one before it, and returns the doorbell that
    /// announces it, but for Arbel's count.
    #[inline(always)]
    unsafe fn link(
        &mut self,
        (entry, sequence): (NonNull<u8>, u32),
        (opcode, own): (SendOpcode, NextSegment),
        fenced: bool,
        bytes: usize,
        leads: bool,
    ) -> [u8; 8] {
        let previous = self.previous;
        let (offset, link) = (
            self.entries.offset_of(entry),
            Link { opcode, fenced, units: (bytes / SEGMENT_SIZE) as u8 },
        );
        let segment = NextSegment(with_offset(NextSegment::ZERO.0, offset))
            .with(NextSegment::NEXT_OPCODE, link.opcode)
            .with(NextSegment::NEXT_HAS_DOORBELL, ARBEL || leads)
            .with(NextSegment::NEXT_FENCE, link.fenced)
            .with(NextSegment::NEXT_SIZE_UNITS, link.units);
        // Tavor follows a link until one has no size, so a new entry's own is cleared.
        let start = if ARBEL { NextSegment::SIGNALED.offset() } else { 0 };
        // SAFETY: the entry is ours, the card only reads links, and one past the ring is in bounds.
        unsafe {
            (self.previous, self.next) = (entry, entry.add(self.entries.stride));
            copy_words(own.0.get(start..).unwrap_or_default(), entry.add(start));
            store(previous, segment, NextSegment::NEXT_OPCODE);
            barrier::before_handover();
            store(previous, segment, NextSegment::NEXT_SIZE_UNITS);
        }
        let doorbell = match ARBEL {
            true => link.arbel(sequence).0,
            false => link.tavor(offset).0,
        };
        (u64::from_ne_bytes(doorbell) | self.number).to_ne_bytes()
    }

    /// Rings for the `count` requests before `head`, whose first has that doorbell.
    #[inline]
    unsafe fn announce(&self, mut doorbell: [u8; 8], count: u32, head: u32) {
        // SAFETY: the record and the doorbell are this queue's, and its requests are sound.
        unsafe {
            if ARBEL {
                publish_count(self.record, head);
                let count = ArbelSendDoorbell::ZERO.with(ArbelSendDoorbell::COUNT, count as u8);
                doorbell =
                    (u64::from_ne_bytes(doorbell) | u64::from_ne_bytes(count.0)).to_ne_bytes();
            }
            barrier::before_handover();
            self.doorbell.write64(doorbell);
        }
    }

    /// Links the request at `entry`, the next, as one of a batch.
    #[inline(always)]
    unsafe fn append(
        &mut self,
        (entry, sequence): (NonNull<u8>, u32),
        own: (SendOpcode, NextSegment),
        fenced: bool,
        bytes: usize,
    ) {
        let batched = self.batched;
        self.batched = batched + 1;
        // SAFETY: the caller has written the rest of the request.
        unsafe {
            if batched == 0 {
                core::hint::cold_path();
                self.first = self.link((entry, sequence), own, fenced, bytes, true);
                return;
            }
            self.link((entry, sequence), own, fenced, bytes, false);
            if ARBEL && !likely(batched + 1 != ARBEL_MAX_SENDS) {
                queue::Ring::ring(self, sequence.wrapping_add(1));
            }
        }
    }

    #[inline(always)]
    unsafe fn launch(
        &mut self,
        (entry, sequence): (NonNull<u8>, u32),
        own: (SendOpcode, NextSegment),
        fenced: bool,
        bytes: usize,
    ) {
        // SAFETY: the caller has written the rest of the request.
        unsafe {
            let doorbell = self.link((entry, sequence), own, fenced, bytes, true);
            self.announce(doorbell, 1, sequence.wrapping_add(1));
        }
    }
}

impl Link {
    #[inline]
    fn tavor(self, offset: u32) -> TavorSendDoorbell {
        TavorSendDoorbell(with_offset(TavorSendDoorbell::ZERO.0, offset))
            .with(TavorSendDoorbell::FENCE, self.fenced)
            .with(TavorSendDoorbell::OPCODE, self.opcode)
            .with(TavorSendDoorbell::SIZE_UNITS, self.units)
    }

    #[inline]
    fn arbel(self, sequence: u32) -> ArbelSendDoorbell {
        ArbelSendDoorbell::ZERO
            .with(ArbelSendDoorbell::INDEX, sequence as u16)
            .with(ArbelSendDoorbell::FENCE, self.fenced)
            .with(ArbelSendDoorbell::OPCODE, self.opcode)
            .with(ArbelSendDoorbell::SIZE_UNITS, self.units)
    }
}

impl<const ARBEL: bool> queue::Ring for SendRing<ARBEL> {
    fn shape(&self) -> Shape {
        self.entries.shape()
    }

    /// Each send is marked with its offset, as its CQE will have it.
    fn begin(&mut self, queue: &WorkQueue) {
        queue.set_marks(|index| self.entries.offset_of(self.entries.at(index)).to_be());
    }

    /// The ring has as many entries as its work queue has slots, so a run never passes its end.
    fn open(&mut self, head: u32, room: u32) -> u32 {
        self.next = self.entries.at(head);
        room
    }

    fn reset(&mut self) {
        self.previous = self.entries.last();
        if ARBEL {
            // SAFETY: the record is this ring's, and a count of zero offers nothing.
            unsafe { publish_count(self.record, 0) }
        }
    }

    #[inline(always)]
    unsafe fn write(&mut self, sequence: u32, work: &Work<'_>, payload: Payload<'_>, alone: bool) {
        // SAFETY: the caller has opened the entry, and checked that the request fits it.
        unsafe {
            let entry = self.next;
            let offset = request::write_headers(entry, work);
            let bytes = request::write_payload(entry, offset, payload);
            match alone {
                true => {
                    self.launch((entry, sequence), request::describe(work), work.is_fenced(), bytes)
                }
                false => {
                    self.append((entry, sequence), request::describe(work), work.is_fenced(), bytes)
                }
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, head: u32) {
        let count = core::mem::take(&mut self.batched);
        if count != 0 {
            // SAFETY: that many requests have been written.
            unsafe { self.announce(self.first, count, head) }
        }
    }
}
