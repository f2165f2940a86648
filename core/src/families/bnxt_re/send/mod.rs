//! The send queue.
//!
//! A request takes eight slots, or on P7 only those that it fills. One of those may wrap, so the
//! request that could reach the ring's end is written aside, and copied in before the card hears of it.

mod descriptor;
mod request;
mod search;

use core::ptr::NonNull;

use search::Search;

use super::bell::Bell;
use super::layout::{FIXED_WQE_SLOTS, HEADER_SLOTS, SLOT_SIZE, VARIABLE_MAX_SGES};
use super::queues::{Nudge, SendGeometry};
use crate::layouts;
use crate::memory::Doorbell;
use crate::queue::{self, Action, Payload, Shape, Work, WorkQueue, likely};

/// Room for the longest request.
pub(super) type Aside = [u128; HEADER_SLOTS + VARIABLE_MAX_SGES];

/// After this many datagrams, a P4 card's queue stalls unless it is modified.
const STALL: u32 = 1 << 22;

layouts! {
    /// What a completion needs to know of a send. The lowest bit is the verbs' own.
    pub(super) struct Mark[4, Little] {
        /// Half of its doorbell index, which is enough: no request has less than two slots.
        HALF_START: u16 = word(0)[15:1];
        /// How many requests came before it, modulo the ring's entries.
        COUNT: u16 = word(0)[31:16];
    }
}

/// A send queue's [`Shape`].
#[derive(Clone, Copy)]
pub(super) struct Counting {
    /// What its CQEs count requests modulo.
    pub entries: u32,
    pub is_variable: bool,
}

#[derive(Debug)]
pub struct SendRing {
    /// Where to write the next request.
    next: NonNull<u8>,
    bell: Bell,
    /// The next request's [`Mark::COUNT`], or the ring's entries once that has to wrap.
    count: u32,
    is_variable: bool,
    /// Whether the open run is one request, which goes aside.
    is_aside: bool,
    search: Search,
    doorbell: Doorbell,
    start: NonNull<u8>,
    aside: NonNull<u8>,
    geometry: SendGeometry,
    /// For datagrams on P4: what keeps the queue going, and the request at which it last did.
    nudge: Option<(Nudge, u32)>,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl Send for SendRing {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl Sync for SendRing {}

impl SendRing {
    /// # Safety
    ///
    /// `start` is the memory that `geometry` describes. It, the room `aside` and the doorbell
    /// outlive the value.
    pub(super) unsafe fn new(
        start: NonNull<u8>,
        aside: NonNull<Aside>,
        geometry: SendGeometry,
        (bell, doorbell): (Bell, Doorbell),
        nudge: Option<Nudge>,
    ) -> Self {
        Self {
            next: start,
            bell,
            count: 0,
            is_variable: geometry.is_variable,
            is_aside: false,
            // SAFETY: the caller's duty is the same.
            search: unsafe { Search::new(start, &geometry) },
            doorbell,
            start,
            aside: aside.cast(),
            geometry,
            nudge: nudge.map(|nudge| (nudge, queue::FIRST)),
        }
    }

    /// The bytes that one step of the doorbell's index stands for.
    fn unit(&self) -> usize {
        if self.is_variable { SLOT_SIZE } else { FIXED_WQE_SLOTS * SLOT_SIZE }
    }

    /// Moves past a request that fills `slots`, and has been written at `next`.
    #[inline]
    unsafe fn advance(&mut self, slots: usize) {
        let (steps, taken) = if self.is_variable { (slots, slots) } else { (1, FIXED_WQE_SLOTS) };
        self.bell.0 += steps as u64;
        self.count += 1;
        // SAFETY: the request has taken those slots.
        self.next = unsafe { self.next.add(taken * SLOT_SIZE) };
    }

    /// Copies in the request that was written aside, if there is one, and wraps the index.
    fn settle(&mut self) {
        if !self.is_aside || self.next == self.aside {
            return;
        }
        let bytes = self.next.addr().get() - self.aside.addr().get();
        let at = self.bell.index() as usize * self.unit() - bytes;
        let before_end = bytes.min(self.geometry.ring_bytes() - at);
        // SAFETY: both parts are inside the ring, in slots that the card does not own.
        unsafe {
            self.start.add(at).copy_from_nonoverlapping(self.aside, before_end);
            self.start.copy_from_nonoverlapping(self.aside.add(before_end), bytes - before_end);
        }
        if let Some(index) = self.bell.index().checked_sub(self.geometry.entries) {
            self.bell = self.bell.wrapped(index);
        }
        self.is_aside = false;
    }

    #[cold]
    #[inline(never)]
    unsafe fn settle_and_ring(&mut self) {
        self.settle();
        // SAFETY: the doorbell is this queue's, and the caller vouches for the requests.
        unsafe { self.bell.ring(&self.doorbell) }
    }
}

impl queue::Ring for SendRing {
    const FLUSHES_IN_SOFTWARE: bool = true;

    fn shape(&self) -> Shape {
        Shape::new(Counting { entries: self.geometry.entries, is_variable: self.is_variable })
    }

    fn begin(&mut self, queue: &WorkQueue) {
        let (first, mtu) = queue.connection();
        self.search.begin(first, mtu);
    }

    fn open(&mut self, head: u32, mut room: u32) -> u32 {
        self.settle();
        if let Some((nudge, last)) = &mut self.nudge {
            if head.wrapping_sub(*last) >= STALL {
                nudge.run();
                *last = head;
            }
            room = room.min(STALL - head.wrapping_sub(*last));
        }
        let (index, entries) = (self.bell.index(), self.geometry.entries);
        if self.count == entries {
            self.count = 0;
        }
        let longest = if self.is_variable { self.geometry.most_slots } else { 1 };
        let short_of_end = (entries - 1 - index) / longest.max(1);
        self.is_aside = short_of_end == 0;
        self.next = match self.is_aside {
            true => self.aside,
            // SAFETY: the index is inside the ring.
            false => unsafe { self.start.add(index as usize * self.unit()) },
        };
        room.min(short_of_end.max(1)).min(entries - self.count)
    }

    fn reset(&mut self) {
        (self.bell, self.count, self.is_aside) = (self.bell.restarted(), 0, false);
        self.nudge = self.nudge.map(|(nudge, _)| (nudge, queue::FIRST));
    }

    #[inline]
    fn mark(&self, is_signaled: bool) -> Option<u32> {
        let place =
            self.count << Mark::COUNT.shift() | (self.bell.0 & Mark::HALF_START.mask()) as u32;
        Some(place | if is_signaled { queue::SIGNALED } else { 0 })
    }

    #[inline(always)]
    unsafe fn write(&mut self, sequence: u32, work: &Work<'_>, payload: Payload<'_>, alone: bool) {
        // SAFETY: the caller has opened the entry, and checked that the request fits it.
        unsafe { request::write(self.next, work, payload) };
        let (index, slots) = (self.bell.index(), request::slots(payload));
        if !matches!(work.action, Action::Datagram { .. }) {
            let len = (!work.action.is_local()).then_some(payload.bytes() as u32);
            // SAFETY: the QP is reliable, and the index is the open entry's.
            unsafe { self.search.note(index, request::opcode(&work.action), len) };
        }
        // SAFETY: the request has filled those slots, and the caller vouches for it.
        unsafe {
            self.advance(slots);
            if alone {
                self.ring(sequence.wrapping_add(1));
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, _head: u32) {
        // SAFETY: the doorbell is this queue's, and the caller vouches for the requests.
        unsafe {
            if likely(!self.is_aside) {
                self.bell.ring(&self.doorbell)
            } else {
                self.settle_and_ring()
            }
        }
    }
}

#[cfg(test)]
mod tests;
