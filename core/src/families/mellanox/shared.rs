//! The shared receive queue: the card follows a link from each entry to the next.

use core::marker::PhantomData;
use core::ptr::NonNull;

use super::geometry::{RingGeometry, srq_geometry};
use super::segments::{publish_count, scatter};
use crate::backend::{Dma, DmaBuffer, Record};
use crate::memory::store;
use crate::queue::SharedReceives;
use crate::types::Sge;
use crate::{Result, layouts};

layouts! {
    /// The start of a shared receive queue's WQE. The scatter list follows.
    pub struct SrqLinkSegment[16, Big] {
        /// The WQE that the card takes after this one.
        NEXT: u16 = half(0x02);
    }
}

/// `F` only tells one family's rings from another's.
#[derive(Debug)]
pub struct SharedRing<F> {
    start: NonNull<u8>,
    stride: usize,
    record: NonNull<u8>,
    family: PhantomData<F>,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl<F> Send for SharedRing<F> {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl<F> Sync for SharedRing<F> {}

impl<F> SharedReceives for SharedRing<F> {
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

/// The memory of a shared receive queue.
#[derive(Debug)]
pub struct SrqMemory {
    /// Whole pages.
    pub buffer: DmaBuffer,
    /// Its record.
    pub record: Record,
    /// The ring's shape.
    pub geometry: RingGeometry,
}

impl SrqMemory {
    pub(crate) fn new(dma: Dma, depth: u32, sges: u32, record: Record) -> Result<Self> {
        let geometry = srq_geometry(depth, sges)?;
        Ok(Self { buffer: dma.pages(geometry.bytes())?, record, geometry })
    }

    /// How many scatter entries fit in a receive, after its link.
    pub fn sges(&self) -> u32 {
        self.geometry.segments() - 1
    }

    /// Links the entries in order, and returns the poster's side.
    ///
    /// # Safety
    ///
    /// The memory outlives the ring, and serves no other. The card has not been told of it.
    pub(crate) unsafe fn ring<F>(&self) -> SharedRing<F> {
        let (start, stride, entries) =
            (self.buffer.cpu(), self.geometry.stride(), self.geometry.entries());
        let mut ring = SharedRing { start, stride, record: self.record.cpu(), family: PhantomData };
        for index in 0..entries {
            // SAFETY: both entries are in the ring, which offers the card nothing yet.
            unsafe { ring.write(index, (index + 1) % entries, &[]) };
        }
        ring
    }
}
