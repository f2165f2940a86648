//! The shared receive queue: the card follows a link from each entry to the next.

use core::ptr::NonNull;

use super::layout::{NextSegment, RECEIVE_LINK};
use super::queues::{Entries, with_offset};
use super::recv::Chain;
use crate::families::mellanox::segments::{publish_count, scatter};
use crate::memory::{Doorbell, store};
use crate::queue::{self, Shape};
use crate::types::Sge;

#[derive(Debug)]
pub struct SharedRing<const ARBEL: bool> {
    entries: Entries,
    /// Arbel's record.
    record: NonNull<u8>,
    chain: Chain,
}

// SAFETY: the ring is the only CPU-side writer of the memory that it points to.
unsafe impl<const ARBEL: bool> Send for SharedRing<ARBEL> {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl<const ARBEL: bool> Sync for SharedRing<ARBEL> {}

/// Links a new ring's entries in order, and empties their lists.
///
/// # Safety
///
/// The entries are zeroed, and the card does not know of them yet.
pub(super) unsafe fn prepare(entries: &Entries) {
    // SAFETY: the caller's duty is the same.
    unsafe {
        entries.link_in_order(NextSegment::ZERO.with(NextSegment::NEXT_OPCODE, RECEIVE_LINK));
        (0..entries.count)
            .for_each(|index| scatter(entries.nth(index), NextSegment::SIZE, entries.stride, &[]));
    }
}

impl<const ARBEL: bool> SharedRing<ARBEL> {
    /// # Safety
    ///
    /// The entries have been [prepared](prepare). They, the doorbell and, on Arbel, the record
    /// outlive the value.
    pub(super) unsafe fn new(
        srqn: u32,
        entries: Entries,
        doorbell: Doorbell,
        record: NonNull<u8>,
    ) -> Self {
        Self { entries, record, chain: Chain::new(srqn, &entries, doorbell) }
    }
}

impl<const ARBEL: bool> queue::SharedReceives for SharedRing<ARBEL> {
    fn shape(&self) -> Shape {
        self.entries.shape()
    }

    #[inline]
    unsafe fn write(&mut self, index: u32, next: u32, sges: &[Sge]) {
        // SAFETY: the caller names free entries, and has checked that the list fits one.
        unsafe {
            let (entry, next) = (self.entries.nth(index), self.entries.nth(next));
            let link = NextSegment(with_offset(NextSegment::ZERO.0, self.entries.offset_of(next)));
            store(
                entry,
                link.with(NextSegment::NEXT_OPCODE, RECEIVE_LINK),
                NextSegment::NEXT_OPCODE,
            );
            scatter(entry, NextSegment::SIZE, self.entries.stride, sges);
            if !ARBEL {
                store(entry, NextSegment::ZERO, NextSegment::NEXT_HAS_DOORBELL);
                self.chain.add(&self.entries, entry, 0, false);
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, count: u32) {
        // SAFETY: the record is this ring's, and the caller vouches for the receives.
        unsafe { if ARBEL { publish_count(self.record, count) } else { self.chain.ring() } }
    }
}
