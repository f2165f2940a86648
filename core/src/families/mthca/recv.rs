//! The receive queue. Arbel reads a record when a packet arrives; Tavor needs links and a doorbell.

use core::ptr::NonNull;

use super::layout::{
    DataSegment, NextSegment, RECEIVE_LINK, SEGMENT_SIZE, TAVOR_MAX_RECEIVES, TavorReceiveDoorbell,
};
use super::queues::{Entries, with_offset};
use crate::families::mellanox::segments::{publish_count, scatter};
use crate::hal::barrier;
use crate::memory::{Doorbell, store};
use crate::queue::{self, Payload, Shape, Work, copy_words, likely};

/// The link of a Tavor's receive that nothing follows yet.
#[inline]
fn waiting() -> NextSegment {
    NextSegment::ZERO.with(NextSegment::NEXT_HAS_DOORBELL, true)
}

/// The first segment of a new receive in a Tavor's own queue.
#[inline]
fn signaled() -> NextSegment {
    waiting().with(NextSegment::SIGNALED, true)
}

/// Chains and announces the receives of a Tavor's queue, its own or a shared one.
#[derive(Debug)]
pub(super) struct Chain {
    previous: NonNull<u8>,
    /// The offset and the size of the first receive that has not been announced, and how many there are.
    first: u32,
    count: u32,
    /// A doorbell that has just the queue's number.
    number: TavorReceiveDoorbell,
    doorbell: Doorbell,
}

impl Chain {
    pub fn new(queue: u32, entries: &Entries, doorbell: Doorbell) -> Self {
        let number = TavorReceiveDoorbell::ZERO.with(TavorReceiveDoorbell::QUEUE, queue);
        Self { previous: entries.last(), first: 0, count: 0, number, doorbell }
    }

    /// Adds the receive at `entry`, which has been written, and rings for it if it is `alone`. A
    /// shared queue's has no `units`.
    ///
    /// # Safety
    ///
    /// It is the next of `entries`, and is sound.
    #[inline]
    pub unsafe fn add(&mut self, entries: &Entries, entry: NonNull<u8>, units: u8, alone: bool) {
        let previous = core::mem::replace(&mut self.previous, entry);
        let place = entries.offset_of(entry) | u32::from(units);
        barrier::before_handover();
        // SAFETY: the card only reads links, and the caller vouches for the receives.
        unsafe {
            store(
                previous,
                waiting().with(NextSegment::NEXT_SIZE_UNITS, units),
                NextSegment::NEXT_SIZE_UNITS,
            );
            if alone {
                return self.announce(place, 1);
            }
            if self.count == 0 {
                self.first = place;
            }
            self.count += 1;
            if !likely(self.count != TAVOR_MAX_RECEIVES) {
                self.ring();
            }
        }
    }

    /// # Safety
    ///
    /// The receives that have been added are sound.
    #[inline]
    pub unsafe fn ring(&mut self) {
        let count = core::mem::take(&mut self.count);
        if count != 0 {
            // SAFETY: the caller's duty is the same.
            unsafe { self.announce(self.first, count) }
        }
    }

    #[inline]
    unsafe fn announce(&self, first: u32, count: u32) {
        let own = with_offset(
            TavorReceiveDoorbell::ZERO.with(TavorReceiveDoorbell::COUNT, count as u8).0,
            first,
        );
        barrier::before_handover();
        // SAFETY: the doorbell is this queue's.
        unsafe {
            self.doorbell.write64(
                (u64::from_ne_bytes(own) | u64::from_ne_bytes(self.number.0)).to_ne_bytes(),
            )
        }
    }
}

#[derive(Debug)]
pub struct RecvRing<const ARBEL: bool> {
    /// The entry to write next.
    next: NonNull<u8>,
    entries: Entries,
    /// Arbel's record.
    record: NonNull<u8>,
    chain: Chain,
}

// SAFETY: the ring is the only CPU-side writer of the memory that it points to.
unsafe impl<const ARBEL: bool> Send for RecvRing<ARBEL> {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl<const ARBEL: bool> Sync for RecvRing<ARBEL> {}

impl<const ARBEL: bool> RecvRing<ARBEL> {
    /// # Safety
    ///
    /// The zeroed entries, the doorbell and, on Arbel, the record outlive the value.
    pub(super) unsafe fn new(
        qpn: u32,
        entries: Entries,
        sges: u32,
        doorbell: Doorbell,
        record: NonNull<u8>,
    ) -> Self {
        let link = match ARBEL {
            true => NextSegment::ZERO.with(NextSegment::NEXT_SIZE_UNITS, 1 + sges as u8),
            false => NextSegment::ZERO.with(NextSegment::NEXT_OPCODE, RECEIVE_LINK),
        };
        // SAFETY: the card does not know of the entries yet.
        unsafe { entries.link_in_order(link) };
        Self { next: entries.at(0), entries, record, chain: Chain::new(qpn, &entries, doorbell) }
    }
}

impl<const ARBEL: bool> queue::Ring for RecvRing<ARBEL> {
    fn shape(&self) -> Shape {
        self.entries.shape()
    }

    /// The ring has as many entries as its work queue has slots, so a run never passes its end.
    fn open(&mut self, head: u32, room: u32) -> u32 {
        self.next = self.entries.at(head);
        room
    }

    fn reset(&mut self) {
        self.chain.previous = self.entries.last();
        if ARBEL {
            // SAFETY: the record is this ring's, and a count of zero offers nothing.
            unsafe { publish_count(self.record, 0) }
        }
    }

    #[inline(always)]
    unsafe fn write(&mut self, sequence: u32, _: &Work<'_>, payload: Payload<'_>, alone: bool) {
        let entry = self.next;
        // SAFETY: the caller has opened the entry, and checked that the list fits it.
        unsafe {
            self.next = entry.add(self.entries.stride);
            if !ARBEL {
                let own = NextSegment::NEXT_SIZE_UNITS.offset()..NextSegment::IMMEDIATE.offset();
                copy_words(&signaled().0[own.clone()], entry.add(own.start));
                let end = DataSegment::put_all(entry, NextSegment::SIZE, payload.sges());
                return self.chain.add(&self.entries, entry, (end / SEGMENT_SIZE) as u8, alone);
            }
            scatter(entry, NextSegment::SIZE, self.entries.stride, payload.sges());
            if alone {
                self.ring(sequence.wrapping_add(1));
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, head: u32) {
        // SAFETY: the record is this ring's, and the caller vouches for the receives.
        unsafe { if ARBEL { publish_count(self.record, head) } else { self.chain.ring() } }
    }
}
