//! Receive queues. A shared one is filled in order too: only its completions come in any order.

use core::ptr::NonNull;

use super::bell::Bell;
use super::layout::{self, HEADER_SLOTS, ReceiveWqe, SLOT_SIZE, WqeControl, WqeOpcode};
use super::queues::RingGeometry;
use crate::memory::{Doorbell, store};
use crate::queue::{self, Segments};
use crate::raw::Sge;

impl layout::Sge {
    #[cfg_attr(optimised, inline(always))]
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
        Self { next: start, stride, bell, step: 1, doorbell, start, entries }
    }

    /// # Safety
    ///
    /// The entry has been opened, and the list fits it.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn put(&mut self, tag: u32, sges: &[Sge]) {
        let control = WqeControl::ZERO
            .with(WqeControl::OPCODE, WqeOpcode::RECEIVE)
            .with(WqeControl::SIZE_SLOTS, (HEADER_SLOTS + sges.len()) as u8);
        let header = ReceiveWqe::ZERO.with(ReceiveWqe::CONTROL, control).with(ReceiveWqe::TAG, tag);
        let entry = self.next;
        self.bell.0 = self.bell.0.wrapping_add(self.step);
        // SAFETY: the caller vouches for the room. The rest of the header is never anything but zero.
        unsafe {
            self.next = entry.add(self.stride);
            store(entry, header, ReceiveWqe::CONTROL);
            store(entry, header, ReceiveWqe::TAG);
            let mut segments = Segments::new(entry, ReceiveWqe::SIZE);
            sges.iter().for_each(|&sge| segments.put(layout::Sge::of(sge)));
        }
    }
}

impl queue::Ring for RecvRing {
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
}

impl queue::Receives for RecvRing {
    #[cfg_attr(optimised, inline(always))]
    unsafe fn write(&mut self, _sequence: u32, sges: &[Sge]) {
        /// The card needs an entry, even in a receive that has no room.
        const NO_ROOM: &[Sge] = &[Sge { address: 0, len: 0, lkey: crate::Lkey(0) }];
        // SAFETY: the caller's duty is the same, and every receive has room for one entry.
        unsafe { self.put(self.bell.index(), if sges.is_empty() { NO_ROOM } else { sges }) }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn ring(&mut self, _head: u32) {
        // SAFETY: the doorbell is this queue's, and the caller vouches for the receives.
        unsafe { self.bell.ring(&self.doorbell) }
    }
}

/// It has more entries than may be outstanding, so the card has fetched the one that is overwritten.
#[derive(Debug)]
pub struct SharedRing(pub(super) RecvRing);

impl queue::SharedReceives for SharedRing {
    #[cfg_attr(optimised, inline(always))]
    unsafe fn write(&mut self, index: u32, sges: &[Sge]) {
        queue::Ring::open(&mut self.0, 0, 1);
        // SAFETY: the entry has just been opened, and the caller has checked that the list fits it.
        unsafe { self.0.put(index, sges) }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn ring(&mut self) {
        // SAFETY: the caller's duty is the same.
        unsafe { queue::Receives::ring(&mut self.0, 0) }
    }
}
