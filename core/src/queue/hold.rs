//! What a send request names besides its buffer: an address handle, or a window and its region.
//!
//! The poster leaves a [`Hold`] beside the request's slot, and whoever moves the tail past that slot
//! ends it. A poll's fast paths leave a queue that has holds to the general one.

use core::ptr::{self, NonNull};

use super::Track;
use crate::Result;
use crate::memory::{Allocator, Private};
use crate::sync::{Acquire, AtomicPtr, AtomicU32, Handoff, Relaxed, Release};

/// Keeps an object alive until its request ends.
#[derive(Debug)]
pub(crate) struct Hold {
    object: NonNull<()>,
    end: unsafe fn(NonNull<()>, bool),
}

// SAFETY: `new`'s caller lets any thread end it.
unsafe impl Send for Hold {}

impl Hold {
    /// # Safety
    ///
    /// Any thread may call `end` once with `object`, and with whether the request is known to have
    /// succeeded.
    pub unsafe fn new(object: NonNull<()>, end: unsafe fn(NonNull<()>, bool)) -> Self {
        Self { object, end }
    }
}

type Place = Handoff<Option<Hold>>;

/// A send queue's holds. Most queues never have any, so their room is made on demand.
#[derive(Debug)]
pub(super) struct Holds {
    /// One place for each slot, or null.
    first: AtomicPtr<Place>,
    /// The number after that of the last request with a hold.
    until: AtomicU32,
    /// Owns the places. Only the poster touches it.
    places: Handoff<Option<Private<[Place]>>>,
}

impl Holds {
    pub fn none() -> Self {
        let first = AtomicPtr::new(ptr::null_mut());
        Self { first, until: AtomicU32::new(0), places: Handoff::new(None) }
    }
}

impl Track {
    /// Makes room for a hold in each slot, if there is none yet.
    ///
    /// # Safety
    ///
    /// The caller is the poster.
    pub unsafe fn allow_holds(&self, allocator: Allocator) -> Result<()> {
        if self.holds.first.load(Relaxed).is_null() {
            let places = allocator.slice(self.mask as usize + 1, |_| Handoff::new(None))?;
            self.holds.first.store(Private::as_ptr(&places).cast().as_ptr(), Release);
            // SAFETY: the caller is the poster.
            unsafe { self.holds.places.with(|owner| *owner = Some(places)) }
        }
        Ok(())
    }

    fn place(&self, sequence: u32) -> Option<&Place> {
        let first = NonNull::new(self.holds.first.load(Acquire))?;
        // SAFETY: there is a place for each slot, for as long as the track lives.
        Some(unsafe { first.add((sequence & self.mask) as usize).as_ref() })
    }

    /// Gives request `sequence` a hold.
    ///
    /// # Safety
    ///
    /// The caller is the poster and has allowed holds. That request is the next, and has room.
    pub(super) unsafe fn hold(&self, sequence: u32, hold: Hold) {
        if let Some(place) = self.place(sequence) {
            // SAFETY: the poller has given the slot back, and will not read it until it is posted.
            unsafe { place.with(|place| *place = Some(hold)) };
            self.holds.until.store(sequence.wrapping_add(1), Relaxed);
        }
    }

    /// Whether a request from `tail` on may have a hold. It tells of each whose slot has been read.
    #[inline]
    pub(super) fn has_holds(&self, tail: u32) -> bool {
        !super::likely(self.holds.first.load(Relaxed).is_null())
            && self.holds.until.load(Relaxed).wrapping_sub(tail).wrapping_sub(1) < self.depth
    }

    /// Ends the holds of up to `count` requests from `first`, as far as those have been posted.
    ///
    /// # Safety
    ///
    /// The caller is the poller, `first` is not before the tail, and the card is done with them.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn end_holds(&self, first: u32, count: u32, succeeded: bool) {
        let sequences = (0..count.min(self.depth)).map(|ahead| first.wrapping_add(ahead));
        for sequence in sequences.take_while(|&sequence| self.mark(sequence).is_some()) {
            // SAFETY: the poster wrote the hold before the slot's number, and leaves it until the
            // tail passes. It is taken, so it ends once.
            unsafe {
                if let Some(hold) = self.place(sequence).and_then(|it| it.with(Option::take)) {
                    (hold.end)(hold.object, succeeded);
                }
            }
        }
    }

    /// Gives the slots from `tail` up to `end` back to the poster, and ends their holds.
    ///
    /// # Safety
    ///
    /// The caller is the poller, `tail` is the tail, and the card is done with those requests.
    #[inline]
    pub(super) unsafe fn advance(&self, tail: u32, end: u32, succeeded: bool) {
        if self.has_holds(tail) {
            // SAFETY: the caller's duty is the same.
            unsafe { self.end_holds(tail, end.wrapping_sub(tail), succeeded) }
        }
        self.tail.store(end, Release);
    }
}
