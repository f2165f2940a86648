//! How a work queue leaves a CQ that another thread may be polling, or that nobody polls.
//!
//! The dropping thread stops the queue, takes its CQEs out of the ring and its track out of the
//! table. Only then can its number, its track and its buffers be used again.
//!
//! A second list tells the poller of a QP that was found in the error state, on a card that leaves
//! flushing to software.

use core::ptr::{self, NonNull};

use super::access::{DROPPED, FAILED, Reader};
use super::{CqCore, Reservation};
use crate::QpState;
use crate::backend::Counted;
use crate::families::dispatch;
use crate::queue::{Done, Side, Track};
use crate::sync::{Acquire, AtomicPtr, Handoff, Relaxed, Release};
use crate::verbs::qp::QpCore;
use crate::verbs::srq::SrqCore;

/// A work queue that has been dropped or has failed, and the count that keeps it alive.
#[derive(Debug)]
pub(in crate::verbs) enum Retiree {
    Qp(Counted<QpCore>, Side),
    XrcSrq(Counted<SrqCore>),
    /// It has not been dropped, but has failed.
    Failed(Counted<QpCore>, Side),
}

/// A work queue's place on a list. It lies in what its retiree keeps alive.
#[derive(Debug)]
pub(in crate::verbs) struct Retiring {
    next: AtomicPtr<Self>,
    retiree: Handoff<Option<Retiree>>,
}

impl Default for Retiring {
    fn default() -> Self {
        Self { next: AtomicPtr::new(ptr::null_mut()), retiree: Handoff::new(None) }
    }
}

/// A stack that any thread pushes on.
#[derive(Debug)]
pub(super) struct Retired(AtomicPtr<Retiring>);

impl Retired {
    pub fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    fn take(&self) -> impl Iterator<Item = Retiree> + use<> {
        let mut next = NonNull::new(self.0.swap(ptr::null_mut(), Acquire));
        // SAFETY: a node on the list is alive until its retiree is dropped, and is the taker's alone.
        core::iter::from_fn(move || unsafe {
            let node = next?.as_ref();
            next = NonNull::new(node.next.load(Relaxed));
            node.retiree.with(Option::take)
        })
    }
}

impl Reservation {
    /// Takes a dropped work queue off the CQ, or tells the poller of a failed one.
    ///
    /// # Safety
    ///
    /// It is this reservation's queue, is seated, and `node` is on no list. The retiree keeps `node`
    /// alive, and so does the caller, until this returns.
    pub unsafe fn retire(&self, node: &Retiring, retiree: Retiree) {
        let has_failed = matches!(retiree, Retiree::Failed(..));
        // SAFETY: no one else knows of the node yet.
        unsafe { node.retiree.with(|place| *place = Some(retiree)) };
        let Retired(list) = if has_failed { &self.cq.failed } else { &self.cq.dropped };
        _ = list.fetch_update(Release, Relaxed, |head| {
            node.next.store(head, Relaxed);
            Some(ptr::from_ref(node).cast_mut())
        });
        if has_failed { self.cq.access.raise(FAILED) } else { self.cq.submit(DROPPED) }
    }
}

impl Reader {
    /// Takes a stopped queue's CQEs out of the ring, and forgets its track. With `every`, an
    /// unsignalled send is delivered too. `xrc` says that the track is an XRC SRQ's.
    pub fn clean(&mut self, every: bool, track: &Track, xrc: bool, deliver: &mut dyn FnMut(Done)) {
        dispatch!(CompletionRing, &mut self.ring, ring => self.poller.clean(every, ring, track, xrc, deliver));
    }
}

impl CqCore {
    /// Has the poller flush the QPs that have been found in the error state.
    pub(super) fn admit_failed(&self, reader: &mut Reader) {
        if self.access.take(FAILED) == 0 {
            return;
        }
        for retiree in self.failed.take() {
            if let Retiree::Failed(core, side) = &retiree
                && core.take_failure(*side) == QpState::Error
            {
                // SAFETY: a queue pair leaves the error state before it leaves its seats.
                unsafe { reader.poller.flush(core.track(*side)) };
            }
        }
    }

    /// Finishes with the work queues that have been dropped.
    pub(super) fn finish_dropped(&self, reader: &mut Reader) {
        let mut clean = |track: &Track, xrc| reader.clean(true, track, xrc, &mut Done::discard);
        for retiree in self.dropped.take() {
            match retiree {
                Retiree::Qp(core, side) => {
                    clean(core.track(side), false);
                    // SAFETY: the track is seated, and the poller has just forgotten it.
                    unsafe { self.device.tables().qps.remove(core.track(side)) }
                }
                // A queue that cannot be destroyed leaks its buffers, and there is no one to tell.
                Retiree::XrcSrq(core) => drop(core.leave_cq(|track| clean(track, true))),
                Retiree::Failed(..) => {}
            }
        }
    }
}
