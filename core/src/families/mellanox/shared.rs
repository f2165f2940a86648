//! The shared receive queue: the card follows a link from each entry to the next.

use core::ptr::NonNull;

use super::layout::SrqLinkSegment;
use super::queues::RingGeometry;
use crate::families::hcr::segments::{publish_count, scatter};
use crate::memory::store;
use crate::queue::SharedReceives;
use crate::types::Sge;

#[derive(Debug)]
pub struct SharedRing {
    start: NonNull<u8>,
    stride: usize,
    record: NonNull<u8>,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl Send for SharedRing {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl Sync for SharedRing {}

impl SharedRing {
    /// # Safety
    ///
    /// `start` is the ring that `geometry` describes. It and the zeroed record outlive the value.
    pub(super) unsafe fn new(
        start: NonNull<u8>,
        geometry: RingGeometry,
        record: NonNull<u8>,
    ) -> Self {
        let mut ring = Self { start, stride: geometry.stride(), record };
        for index in 0..geometry.entries() {
            // SAFETY: both entries are in the ring, which offers the card nothing yet.
            unsafe { ring.write(index, (index + 1) % geometry.entries(), &[]) };
        }
        ring
    }
}

impl SharedReceives for SharedRing {
    #[inline]
    unsafe fn write(&mut self, index: u32, next: u32, sges: &[Sge]) {
        let link = SrqLinkSegment::ZERO.with(SrqLinkSegment::NEXT, next as u16);
        // SAFETY: the caller names a free entry, and has checked that the list fits it.
        unsafe {
            let entry = self.start.add(index as usize * self.stride);
            store(entry, link, SrqLinkSegment::NEXT);
            scatter(entry, SrqLinkSegment::SIZE, self.stride, sges);
        }
    }

    #[inline]
    unsafe fn ring(&mut self, count: u32) {
        // SAFETY: the record is this ring's, and the caller vouches for the receives.
        unsafe { publish_count(self.record, count) }
    }
}
