//! Completions that have left the CQ's ring, and wait to be polled.
//!
//! To take one QP's CQEs out of a ring, all are moved here, once. From here any queue's completions
//! can be taken out at no cost to the others. Flushes that are made in software wait here too.
//!
//! Each waits beside its request's slot, which the poster gets back only afterwards. So the backlog
//! allocates nothing and cannot overflow.

use core::cell::Cell;
use core::ptr::NonNull;

use super::{Completed, Side, WorkQueue};
use crate::memory::Private;
use crate::sync::{Relaxed, Release};
use crate::types::{Completion, Details};

/// The end of a [`Chain`].
const NONE: u32 = u32::MAX;

/// The part of a waiting completion that does not fit its request's slot.
#[derive(Debug)]
pub(super) struct Parked {
    older: Option<NonNull<Self>>,
    newer: Option<NonNull<Self>>,
    queue: NonNull<WorkQueue>,
    /// The index of its slot, and that of its queue's next completion.
    index: u32,
    next: u32,
    details: Details,
}

// SAFETY: it belongs to the poller that has matched or claimed its slot.
unsafe impl Send for Parked {}
// SAFETY: as above.
unsafe impl Sync for Parked {}

/// One queue's part of the backlog, as the slot indices of its oldest and newest completions.
#[derive(Debug)]
pub(super) struct Chain {
    oldest: Cell<u32>,
    newest: Cell<u32>,
}

impl Chain {
    pub fn new() -> Self {
        Self { oldest: Cell::new(NONE), newest: Cell::new(NONE) }
    }
}

impl WorkQueue {
    /// # Safety
    ///
    /// The index is that of one of its [`slots`](Self::slots).
    unsafe fn parked(&self, index: u32) -> NonNull<Parked> {
        // SAFETY: there is a place for each slot.
        unsafe { Private::as_ptr(&self.slots().parked).cast().add(index as usize) }
    }

    /// Gives the poster the slots of all matched requests, unless a completion waits among them.
    pub(super) fn release_matched(&self) {
        if self.backlog.oldest.get() == NONE {
            self.tail.store(self.matched.get(), Release);
        }
    }
}

/// One CQ's waiting completions, in order. A work queue stays alive while it has any here.
#[derive(Debug, Default)]
pub(super) struct Backlog {
    oldest: Option<NonNull<Parked>>,
    newest: Option<NonNull<Parked>>,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.oldest.is_none()
    }

    pub fn len(&self) -> usize {
        // SAFETY: each is alive while it waits.
        core::iter::successors(self.oldest, |it| unsafe { it.as_ref().newer }).count()
    }

    /// The queue that the oldest completion is for.
    pub fn next_queue<'a>(&self) -> Option<&'a WorkQueue> {
        // SAFETY: both are alive while the completion waits.
        self.oldest.map(|parked| unsafe { parked.as_ref().queue.as_ref() })
    }

    /// # Safety
    ///
    /// The queue completes on this CQ, and the caller has just matched or claimed that slot.
    pub unsafe fn push(&mut self, queue: &WorkQueue, index: u32, completion: Completion) {
        let (summary, details) = completion.split();
        // SAFETY: the slot and its place are the poller's, and so are those that it is linked with.
        unsafe {
            queue.slots().slots.get_unchecked(index as usize).wr.with(|wr| wr.summary = summary);
            let (place, older) = (queue.parked(index), self.newest);
            place.write(Parked {
                older,
                newer: None,
                queue: queue.into(),
                index,
                next: NONE,
                details,
            });
            self.newest = Some(place);
            *older.map_or(&mut self.oldest, |mut it| &mut it.as_mut().newer) = Some(place);
            match (queue.backlog.oldest.get(), queue.backlog.newest.replace(index)) {
                (NONE, _) => queue.backlog.oldest.set(index),
                (_, newest) => queue.parked(newest).as_mut().next = index,
            }
        }
    }

    /// Takes a queue's oldest completion, and gives its slot back.
    ///
    /// # Safety
    ///
    /// The queue completes on this CQ.
    pub unsafe fn pop(&mut self, queue: &WorkQueue) -> Option<Completed> {
        let oldest = Some(queue.backlog.oldest.get()).filter(|&index| index != NONE)?;
        // SAFETY: a slot on the chain is the poller's, and so are those that it is linked with.
        unsafe {
            let Parked { older, newer, index, next, details, .. } = queue.parked(oldest).read();
            *older.map_or(&mut self.oldest, |mut it| &mut it.as_mut().newer) = newer;
            *newer.map_or(&mut self.newest, |mut it| &mut it.as_mut().older) = older;
            queue.backlog.oldest.set(next);

            let slot = queue.slots().slots.get_unchecked(index as usize);
            let wr = slot.wr.with(|wr| *wr);
            match queue.shared() {
                Some(shared) => shared.give_back(index, index),
                None if next == NONE => queue.release_matched(),
                None => queue.tail.store(slot.sequence.load(Relaxed).wrapping_add(1), Release),
            }
            let completion = Completion::join(wr.summary, details);
            Some(Completed { completion, buf: wr.buf, is_receive: queue.side == Side::Recv })
        }
    }
}
