//! The receive queue. It has no doorbell: the card reads the record when a packet arrives.

use core::marker::PhantomData;
use core::ptr::NonNull;

use super::geometry::RingGeometry;
use super::segments::{publish_count, scatter};
use crate::queue::{self, Payload, Work};

/// `F` only tells one family's rings from another's.
#[derive(Debug)]
pub struct RecvRing<F> {
    /// The entry to write next.
    next: NonNull<u8>,
    stride: usize,
    record: NonNull<u8>,
    start: NonNull<u8>,
    entries: u32,
    family: PhantomData<F>,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl<F> Send for RecvRing<F> {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl<F> Sync for RecvRing<F> {}

impl<F> RecvRing<F> {
    /// The ring of a queue pair that has none.
    pub(crate) const NONE: Self = {
        let nowhere = NonNull::dangling();
        Self {
            next: nowhere,
            stride: 0,
            record: nowhere,
            start: nowhere,
            entries: 0,
            family: PhantomData,
        }
    };

    /// # Safety
    ///
    /// `start` is the ring that `geometry` describes. It and the zeroed record outlive the value.
    pub(crate) unsafe fn new(
        start: NonNull<u8>,
        geometry: RingGeometry,
        record: NonNull<u8>,
    ) -> Self {
        Self {
            next: start,
            stride: geometry.stride(),
            record,
            start,
            entries: geometry.entries(),
            family: PhantomData,
        }
    }
}

impl<F> queue::Ring for RecvRing<F> {
    fn open(&mut self, head: u32, room: u32) -> u32 {
        let index = head & (self.entries - 1);
        // SAFETY: the index is inside the ring.
        self.next = unsafe { self.start.add(index as usize * self.stride) };
        room.min(self.entries - index)
    }

    fn reset(&mut self) {
        if self.entries != 0 {
            // SAFETY: the record is this ring's, and a count of zero offers nothing.
            unsafe { publish_count(self.record, 0) }
        }
    }

    #[inline(always)]
    unsafe fn write(&mut self, sequence: u32, _: &Work<'_>, payload: Payload<'_>, alone: bool) {
        // SAFETY: the caller has opened the entry, and checked that the list fits it.
        unsafe {
            let entry = self.next;
            self.next = entry.add(self.stride);
            scatter(entry, 0, self.stride, payload.sges());
            if alone {
                self.ring(sequence.wrapping_add(1));
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, head: u32) {
        // SAFETY: the record is this ring's, and the caller vouches for the receives.
        unsafe { publish_count(self.record, head) }
    }
}
