//! How a work queue that is dropped on one thread leaves a completion queue that another polls.
//!
//! The dropping thread stops the queue and pushes it on the completion queue's list. The next poll
//! takes its entries out of the ring and its track out of the table. Only then can its number, its
//! track and its buffers be used again. Once the completion queue has been dropped there is no
//! poller, and the dropping thread does that itself.
//!
//! The same list tells the poller of a queue pair that was found in the error state, on a card that
//! leaves flushing to software.

use core::ptr::{self, NonNull};

use super::{Cq, Reservation};
use crate::backend::Counted;
use crate::queue::{FLUSHING, Side, Track};
use crate::sync::{AcqRel, Acquire, AtomicPtr, Handoff, Relaxed};
use crate::verbs::qp::QpCore;
use crate::verbs::srq::SrqCore;
use crate::{Level, QpState};

/// Flags in the low bits of the list's head, so that a poll has one word to look at.
const WANTS_IDLE: usize = 1;
const NO_POLLER: usize = 2;
/// Those that outlast a change of the list.
const KEPT: usize = WANTS_IDLE | FLUSHING;

/// A work queue that has been dropped, and the hold that keeps it alive.
#[derive(Debug)]
pub(in crate::verbs) enum Retiree {
    Qp(Counted<QpCore>, Side),
    XrcSrq(Counted<SrqCore>),
    /// It has not been dropped, but has failed.
    Failed(Counted<QpCore>, Side),
}

impl Retiree {
    /// The caller is the poller, and `clean` takes a track's entries out of its ring; or there is none.
    fn finish(self, clean: impl FnOnce(&Track, bool)) {
        match self {
            Self::Qp(core, side) => {
                clean(core.track(side), false);
                // SAFETY: the track is seated, and the poller, if there is one, has just forgotten it.
                unsafe { core.pd.device().tables().qps.remove(core.track(side)) }
            }
            // A queue that cannot be destroyed leaks its buffers, and there is no one to tell.
            Self::XrcSrq(core) => drop(core.leave_cq(|track| clean(track, true))),
            Self::Failed(..) => {}
        }
    }
}

/// A work queue's place on the list. It lies in what its retiree keeps alive.
#[derive(Debug)]
#[repr(align(8))]
pub(in crate::verbs) struct Retiring {
    next: AtomicPtr<()>,
    retiree: Handoff<Option<Retiree>>,
}

impl Default for Retiring {
    fn default() -> Self {
        Self { next: AtomicPtr::new(ptr::null_mut()), retiree: Handoff::new(None) }
    }
}

#[derive(Debug)]
pub(super) struct Retired(AtomicPtr<()>);

impl Retired {
    pub fn new(wants_idle: bool) -> Self {
        Self(AtomicPtr::new(ptr::without_provenance_mut(if wants_idle { WANTS_IDLE } else { 0 })))
    }

    /// Whether a poll has nothing to do but look at the ring.
    #[cfg_attr(optimised, inline(always))]
    pub fn is_quiet(&self) -> bool {
        self.0.load(Relaxed).is_null()
    }

    pub fn word(&self) -> &AtomicPtr<()> {
        &self.0
    }

    fn node(link: *mut ()) -> Option<NonNull<Retiring>> {
        NonNull::new(link.map_addr(|address| address & !(KEPT | NO_POLLER)).cast())
    }

    /// Takes the whole list, and adds `flags` to the head. Only the poller does.
    fn take(&self, flags: usize) -> impl Iterator<Item = Retiree> + use<> {
        let head = self.0.load(Relaxed);
        let mut next = None;
        if flags != 0 || Self::node(head).is_some() {
            let emptied = ptr::without_provenance_mut(head.addr() & KEPT | flags);
            next = Self::node(self.0.swap(emptied, AcqRel));
        }
        // SAFETY: a node on the list is alive until its retiree is dropped, and is the taker's alone.
        core::iter::from_fn(move || unsafe {
            let node = next?.as_ref();
            next = Self::node(node.next.load(Relaxed));
            node.retiree.with(Option::take)
        })
    }
}

impl Reservation {
    /// Hands a work queue to the poller, or finishes with it at once if there is none.
    ///
    /// # Safety
    ///
    /// It is this reservation's queue, is seated, and `node` is on no list. The retiree keeps `node`
    /// alive, and so does the caller, until this returns.
    pub unsafe fn retire(&self, node: &Retiring, retiree: Retiree) {
        // SAFETY: no one else knows of the node yet.
        unsafe { node.retiree.with(|place| *place = Some(retiree)) };
        let pushed = self.cq.retired.0.fetch_update(AcqRel, Acquire, |head| {
            node.next.store(head, Relaxed);
            let ours = ptr::from_ref(node)
                .cast::<()>()
                .cast_mut()
                .map_addr(|address| address | head.addr() & KEPT);
            (head.addr() & NO_POLLER == 0).then_some(ours)
        });
        if pushed.is_err()
        // SAFETY: the node was not pushed, so it is still ours.
            && let Some(retiree) = unsafe { node.retiree.with(Option::take) }
        {
            retiree.finish(|_, _| {});
        }
    }
}

impl<L: Level> Cq<L> {
    /// Finishes with the work queues that have been dropped.
    pub(in crate::verbs) fn acknowledge(&mut self) {
        self.finish_retired(0);
    }

    fn finish_retired(&mut self, flags: usize) {
        for retiree in self.handle.core.retired.take(flags) {
            if let Retiree::Failed(core, side) = &retiree
                && flags & NO_POLLER == 0
                && core.take_failure(*side) == QpState::Error
            {
                // SAFETY: a queue pair leaves the error state before it leaves its seats.
                unsafe { self.poller.flush(core.track(*side)) };
            }
            retiree.finish(|track, xrc| self.clean(track, xrc, drop));
        }
    }
}

impl<L: Level> Drop for Cq<L> {
    fn drop(&mut self) {
        // From here on, other threads free their tracks without a word to this one.
        self.poller.stop_flushing();
        self.finish_retired(NO_POLLER);
    }
}
