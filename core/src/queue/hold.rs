//! What a send request names besides its buffer: an address handle, or a window and its region.
//!
//! The poster leaves a [`Hold`] beside the request's slot, and the poller ends it when it matches
//! the request with a CQE or flushes it.

use core::ptr::{self, NonNull};

use super::WorkQueue;
use crate::Result;
use crate::memory::{Allocator, Private};
use crate::sync::{Acquire, AtomicPtr, Handoff, Relaxed, Release};

/// Keeps an object alive until its request ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Hold {
    pub object: NonNull<()>,
    end: unsafe fn(NonNull<()>, bool),
}

// SAFETY: `new`'s caller lets any thread end it.
unsafe impl Send for Hold {}
// SAFETY: a shared hold gives no access to its object.
unsafe impl Sync for Hold {}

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
    /// Owns the places. Only the poster touches it.
    places: Handoff<Option<Private<[Place]>>>,
}

impl Holds {
    pub fn none() -> Self {
        let first = AtomicPtr::new(ptr::null_mut());
        Self { first, places: Handoff::new(None) }
    }
}

impl WorkQueue {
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
        // SAFETY: there is a place for each slot, for as long as the queue lives.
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
            self.has_holds.store(true, Relaxed);
        }
    }

    /// Ends the holds of the requests from `first` up to `end`.
    ///
    /// # Safety
    ///
    /// The caller is the poller and has matched those requests, and the tail has not passed them.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn end_holds(&self, first: u32, end: u32, succeeded: bool) {
        for ahead in 0..end.wrapping_sub(first) {
            // SAFETY: the poster wrote the hold before the slot's number, and leaves it until the
            // tail passes. It is taken, so it ends once.
            unsafe {
                let place = self.place(first.wrapping_add(ahead));
                if let Some(hold) = place.and_then(|it| it.with(Option::take)) {
                    (hold.end)(hold.object, succeeded);
                }
            }
        }
    }
}
