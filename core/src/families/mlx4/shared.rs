//! The shared receive queue: the card follows a link from each entry to the next.

use core::ptr::NonNull;

use super::layout::SrqLinkSegment;
use super::queues::RingGeometry;
use crate::families::hcr::segments::{publish_count, scatter};
use crate::memory::store;
use crate::queue::{self, SharedReceives};
use crate::raw::Sge;

#[derive(Debug)]
pub struct SharedRing {
    start: NonNull<u8>,
    stride: usize,
    record: NonNull<u8>,
    posted: u32,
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
        let mut ring = Self { start, stride: geometry.stride(), record, posted: 0 };
        for index in 0..geometry.entries() {
            // SAFETY: both entries are in the ring, which offers the card nothing yet.
            unsafe {
                ring.link(index, (index + 1) % geometry.entries());
                scatter(ring.entry(index), SrqLinkSegment::SIZE, ring.stride, &[]);
            }
        }
        ring
    }

    #[inline]
    unsafe fn entry(&self, index: u32) -> NonNull<u8> {
        // SAFETY: the caller keeps inside the ring.
        unsafe { self.start.add(index as usize * self.stride) }
    }
}

impl queue::SharedReceives for SharedRing {
    #[inline]
    unsafe fn link(&mut self, index: u32, next: u32) {
        let link = SrqLinkSegment::ZERO.with(SrqLinkSegment::NEXT, next as u16);
        // SAFETY: the caller names an entry that has not been posted.
        unsafe { store(self.entry(index), link, SrqLinkSegment::NEXT) }
    }

    #[inline]
    unsafe fn write(&mut self, index: u32, sges: &[Sge]) {
        self.posted = self.posted.wrapping_add(1);
        // SAFETY: the caller names a free entry, and has checked that the list fits it.
        unsafe { scatter(self.entry(index), SrqLinkSegment::SIZE, self.stride, sges) }
    }

    #[inline]
    unsafe fn ring(&mut self) {
        // SAFETY: the record is this ring's, and the caller vouches for the receives.
        unsafe { publish_count(self.record, self.posted) }
    }
}
