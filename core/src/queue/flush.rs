//! Flushing in software, for cards that report no more than the first failure of a queue.
//!
//! A track that is owed flushes is on its poller's list. While that list has any, the completion
//! queue's attention word says so, and every poll takes the slow way. So no common path looks here.

use core::iter;
use core::ptr::{self, NonNull};

use super::{Done, Track, Waker};
use crate::sync::{AtomicBool, AtomicPtr, AtomicU32, Relaxed};

/// For [`Entry::flushes`](super::Entry::flushes): every request, even one that is posted later,
/// until the queue is reset. Whatever else the card says of the queue is ignored.
pub(crate) const FLUSH_ALL: u32 = u32::MAX;
/// The same, but only once the ring has been found empty: it may still hold the queue's successes.
const FLUSH_ALL_LATER: u32 = u32::MAX - 1;

/// The bit of the attention word that is set while the list is not empty.
pub(crate) const FLUSHING: u32 = 1;

/// What a track is owed. Only the poller touches it.
#[derive(Debug)]
pub(super) struct Debt {
    owed: AtomicU32,
    is_listed: AtomicBool,
    next: AtomicPtr<Track>,
}

impl Debt {
    pub fn none() -> Self {
        let next = AtomicPtr::new(ptr::null_mut());
        Self { owed: AtomicU32::new(0), is_listed: AtomicBool::new(false), next }
    }
}

impl Track {
    fn owed(&self) -> u32 {
        self.debt.owed.load(Relaxed)
    }

    /// Has that many of its oldest requests flushed. A shared queue's receives never are.
    pub(super) fn owe(&self, flushes: u32) {
        if self.shared().is_none() {
            self.debt.owed.store(self.owed().max(flushes), Relaxed);
        }
    }

    /// Whether the card's entries for it no longer count.
    pub(super) fn is_given_up(&self) -> bool {
        self.owed() == FLUSH_ALL
    }

    /// Flushes the oldest request, if that must come before the card's next entry for this queue.
    pub(super) fn flush_counted(&self) -> Option<Done> {
        let left = Some(self.owed()).filter(|&owed| owed < FLUSH_ALL_LATER)?.checked_sub(1)?;
        let done = self.flush_oldest();
        self.debt.owed.store(if done.is_some() { left } else { 0 }, Relaxed);
        done
    }

    fn flush_oldest(&self) -> Option<Done> {
        // SAFETY: only the poller calls this, for a queue that the card says it has stopped.
        unsafe { self.abandon() }.map(|note| Done::flushed(note, self))
    }
}

/// One poller's tracks that are owed flushes. Each stays alive until it has been forgotten.
#[derive(Debug)]
pub(super) struct Flushing {
    first: AtomicPtr<Track>,
    attention: NonNull<AtomicU32>,
    waker: NonNull<Waker>,
}

impl Flushing {
    /// # Safety
    ///
    /// The word and the waker outlive the list, and the waker every track that joins it.
    pub unsafe fn new(attention: NonNull<AtomicU32>, waker: NonNull<Waker>) -> Self {
        Self { first: AtomicPtr::new(ptr::null_mut()), attention, waker }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.first.load(Relaxed).is_null()
    }

    /// Whether a listed track has a request to flush.
    pub fn is_due(&self) -> bool {
        // SAFETY: a listed track is alive.
        let follow = |link: &AtomicPtr<Track>| unsafe { link.load(Relaxed).as_ref() };
        iter::successors(follow(&self.first), |track| follow(&track.debt.next))
            .any(|track| track.owed() != 0 && track.mark(track.tail.load(Relaxed)).is_some())
    }

    fn signal(&self) {
        let bit = if self.is_empty() { 0 } else { FLUSHING };
        let update = |word| Some(word & !FLUSHING | bit);
        // SAFETY: `new`'s caller keeps it alive.
        _ = unsafe { self.attention.as_ref() }.fetch_update(Relaxed, Relaxed, update);
    }

    /// Lists a track, if it is owed anything.
    pub fn admit(&mut self, track: &Track) {
        if cfg!(feature = "bnxt_re") && track.owed() >= FLUSH_ALL_LATER {
            // SAFETY: `new`'s caller keeps the waker alive.
            unsafe { track.gate.close(self.waker.as_ref()) };
        }
        if track.owed() != 0 && !track.debt.is_listed.swap(true, Relaxed) {
            let next = self.first.swap(ptr::from_ref(track).cast_mut(), Relaxed);
            track.debt.next.store(next, Relaxed);
            self.signal();
        }
    }

    /// Lists a track that the card has stopped, and whose entries may still be in the ring.
    pub fn admit_stopped(&mut self, track: &Track) {
        track.owe(FLUSH_ALL_LATER);
        self.admit(track);
    }

    /// Takes a track off the list, and cancels what it is owed.
    pub fn forget(&mut self, track: &Track) {
        track.debt.owed.store(0, Relaxed);
        if track.debt.is_listed.load(Relaxed) {
            self.search(|_| None);
        }
    }

    /// The next flush, when the ring is empty.
    pub fn next(&mut self) -> Option<Done> {
        self.search(|track| {
            if track.owed() < FLUSH_ALL_LATER {
                return track.flush_counted();
            }
            track.owe(FLUSH_ALL);
            track.flush_oldest()
        })
    }

    /// Tries each track until one gives a completion, and drops those that are owed nothing.
    fn search(&mut self, mut flush: impl FnMut(&Track) -> Option<Done>) -> Option<Done> {
        let mut link = &self.first;
        // SAFETY: a listed track is alive.
        while let Some(track) = unsafe { link.load(Relaxed).as_ref() } {
            if track.owed() == 0 {
                link.store(track.debt.next.load(Relaxed), Relaxed);
                track.debt.is_listed.store(false, Relaxed);
                self.signal();
            } else if let Some(done) = flush(track) {
                return Some(done);
            } else {
                link = &track.debt.next;
            }
        }
        None
    }
}
