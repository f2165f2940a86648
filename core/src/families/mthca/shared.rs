//! The shared receive queue: the card follows a link from each entry to the next.

use core::ptr::NonNull;

use super::layout::{NextSegment, RECEIVE_LINK};
use super::queues::{Entries, with_offset};
use super::recv::Chain;
use crate::families::hcr::segments::{publish_count, scatter};
use crate::memory::{Doorbell, store};
use crate::queue::{self, Shape};
use crate::raw::Sge;

#[derive(Debug)]
pub struct SharedRing<const ARBEL: bool> {
    entries: Entries,
    /// Arbel's record, and what it counts.
    record: NonNull<u8>,
    posted: u32,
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
        Self { entries, record, posted: 0, chain: Chain::new(srqn, &entries, doorbell) }
    }
}

impl<const ARBEL: bool> queue::SharedReceives for SharedRing<ARBEL> {
    fn shape(&self) -> Shape {
        self.entries.shape()
    }

    #[inline]
    unsafe fn link(&mut self, index: u32, next: u32) {
        // SAFETY: the caller names entries that have not been posted.
        unsafe {
            let link = NextSegment(with_offset(
                NextSegment::ZERO.0,
                self.entries.offset_of(self.entries.nth(next)),
            ));
            store(
                self.entries.nth(index),
                link.with(NextSegment::NEXT_OPCODE, RECEIVE_LINK),
                NextSegment::NEXT_OPCODE,
            );
        }
    }

    #[inline]
    unsafe fn write(&mut self, index: u32, sges: &[Sge]) {
        // SAFETY: the caller names a free entry, and has checked that the list fits it.
        unsafe {
            let entry = self.entries.nth(index);
            scatter(entry, NextSegment::SIZE, self.entries.stride, sges);
            if ARBEL {
                self.posted = self.posted.wrapping_add(1);
            } else {
                store(entry, NextSegment::ZERO, NextSegment::NEXT_HAS_DOORBELL);
                self.chain.add(&self.entries, entry, 0, false);
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self) {
        // SAFETY: the record is this ring's, and the caller vouches for the receives.
        unsafe { if ARBEL { publish_count(self.record, self.posted) } else { self.chain.ring() } }
    }
}
