//! Receive queues. A shared one is filled in order too: only its completions come in any order.

use core::ptr::NonNull;

use super::bell::Bell;
use super::layout::{self, HEADER_SLOTS, ReceiveWqe, SLOT_SIZE, WqeControl, WqeOpcode};
use super::queues::RingGeometry;
use crate::memory::{Doorbell, store};
use crate::queue::{self, Payload, Segments, Work, likely};
use crate::types::Sge;

impl layout::Sge {
    #[inline]
    pub(super) fn of(sge: Sge) -> Self {
        Self::ZERO
            .with(Self::ADDRESS, sge.address)
            .with(Self::LKEY, sge.lkey)
            .with(Self::LENGTH, sge.len)
    }
}

#[derive(Debug)]
pub struct RecvRing {
    /// The entry to write next.
    next: NonNull<u8>,
    stride: usize,
    bell: Bell,
    /// What a write adds to the bell: 1, except where it wraps.
    step: u64,
    doorbell: Doorbell,
    start: NonNull<u8>,
    entries: u32,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl Send for RecvRing {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl Sync for RecvRing {}

impl RecvRing {
    /// # Safety
    ///
    /// `start` is the zeroed ring that `geometry` describes. It and the doorbell outlive the value.
    pub(super) unsafe fn new(
        start: NonNull<u8>,
        geometry: RingGeometry,
        bell: Bell,
        doorbell: Doorbell,
    ) -> Self {
        let (stride, entries) = (geometry.slots as usize * SLOT_SIZE, geometry.entries);
        // In a QP's own queue each entry's tag is its index, for good. A QP on an SRQ has no entries.
        for index in (0..entries).filter(|_| stride != 0) {
            // SAFETY: the entry is inside the ring, which the card has not been given work in.
            unsafe { Self::tag(start.add(index as usize * stride), index) };
        }
        Self { next: start, stride, bell, step: 1, doorbell, start, entries }
    }

    /// Says what the entry's completion must carry.
    ///
    /// # Safety
    ///
    /// It is an entry that the card does not own.
    #[inline]
    unsafe fn tag(entry: NonNull<u8>, tag: u32) {
        // SAFETY: the caller's duty is the same.
        unsafe { store(entry, ReceiveWqe::ZERO.with(ReceiveWqe::TAG, tag), ReceiveWqe::TAG) }
    }

    /// # Safety
    ///
    /// The entry has been opened, and the list fits it.
    #[inline(always)]
    unsafe fn put(&mut self, sges: &[Sge]) {
        let control = WqeControl::ZERO
            .with(WqeControl::OPCODE, WqeOpcode::RECEIVE)
            .with(WqeControl::SIZE_SLOTS, (HEADER_SLOTS + sges.len()) as u8);
        let header = ReceiveWqe::ZERO.with(ReceiveWqe::CONTROL, control);
        let entry = self.next;
        self.bell.0 = self.bell.0.wrapping_add(self.step);
        // SAFETY: the caller vouches for the room. The rest of the header is its tag, and zero.
        unsafe {
            self.next = entry.add(self.stride);
            store(entry, header, ReceiveWqe::CONTROL);
            let mut segments = Segments::new(entry, ReceiveWqe::SIZE);
            sges.iter().for_each(|&sge| segments.put(layout::Sge::of(sge)));
        }
    }
}

impl queue::Ring for RecvRing {
    const FLUSHES_IN_SOFTWARE: bool = true;

    /// The last entry is a run of its own.
    fn open(&mut self, _head: u32, room: u32) -> u32 {
        let index = self.bell.index();
        // SAFETY: the index is inside the ring.
        self.next = unsafe { self.start.add(index as usize * self.stride) };
        let before_last = self.entries - 1 - index;
        self.step =
            if before_last == 0 { self.bell.wrapped(0).0.wrapping_sub(self.bell.0) } else { 1 };
        room.min(before_last.max(1))
    }

    fn reset(&mut self) {
        self.bell = self.bell.restarted();
    }

    #[inline(always)]
    unsafe fn write(&mut self, _: u32, _: &Work<'_>, payload: Payload<'_>, alone: bool) {
        /// The card needs an entry, even in a receive that has no room.
        const NO_ROOM: &[Sge] = &[Sge { address: 0, len: 0, lkey: crate::Lkey(0) }];
        // SAFETY: the caller's duty is the same, and every receive has room for one entry.
        unsafe {
            self.put(if payload.sges().is_empty() { NO_ROOM } else { payload.sges() });
            if alone {
                self.bell.ring(&self.doorbell);
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, _head: u32) {
        // SAFETY: the doorbell is this queue's, and the caller vouches for the receives.
        unsafe { self.bell.ring(&self.doorbell) }
    }
}

/// It has more entries than may be outstanding, so the card has fetched the one that is overwritten.
#[derive(Debug)]
pub struct SharedRing(pub(super) RecvRing);

impl queue::SharedReceives for SharedRing {
    #[inline]
    unsafe fn write(&mut self, index: u32, _next: u32, sges: &[Sge]) {
        let ring = &mut self.0;
        // SAFETY: the next entry is free, and the caller has checked that the list fits it.
        unsafe {
            RecvRing::tag(ring.next, index);
            ring.put(sges);
        }
        if !likely(ring.bell.index() != ring.entries) {
            (ring.next, ring.bell) = (ring.start, ring.bell.wrapped(0));
        }
    }

    #[inline]
    unsafe fn ring(&mut self, _count: u32) {
        // SAFETY: the doorbell is this queue's, and the caller vouches for the receives.
        unsafe { self.0.bell.ring(&self.0.doorbell) }
    }
}
