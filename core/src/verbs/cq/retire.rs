//! How a work queue leaves a CQ that another thread may be polling, or that nobody polls.
//!
//! The dropping thread stops the queue, takes its CQEs out of the ring, and removes it from the
//! device's table. Only then can its number and its buffers be used again.

use core::ptr::{self, NonNull};

use super::access::{DROPPED, Reader};
use super::{CqCore, Reservation};
use crate::Buf;
use crate::backend::Counted;
use crate::queue::{Side, Table, WorkQueue};
use crate::sync::{Acquire, AtomicPtr, Handoff, Relaxed, Release};
use crate::verbs::qp::QpCore;
use crate::verbs::srq::SrqCore;

/// A work queue that has been dropped, and the count that keeps it alive.
#[derive(Debug)]
pub(in crate::verbs) enum Retiree {
    Qp(Counted<QpCore>, Side),
    XrcSrq(Counted<SrqCore>),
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
    /// Takes a dropped work queue off the CQ.
    ///
    /// # Safety
    ///
    /// It is this reservation's queue and is in its table, and a QP's has been stopped. `node` is on
    /// no list. The retiree keeps `node` alive, and so does the caller, until this returns.
    pub unsafe fn retire(&self, node: &Retiring, retiree: Retiree) {
        // SAFETY: no one else knows of the node yet.
        unsafe { node.retiree.with(|place| *place = Some(retiree)) };
        _ = self.cq.dropped.0.fetch_update(Release, Relaxed, |head| {
            node.next.store(head, Relaxed);
            Some(ptr::from_ref(node).cast_mut())
        });
        self.cq.submit(DROPPED);
    }
}

impl CqCore {
    /// Returns a work queue's buffers to their pools, and removes it from `table`.
    ///
    /// # Safety
    ///
    /// The reader is this CQ's. The queue completes here and is in that table, the card has stopped
    /// it, and nothing posts to it.
    pub(in crate::verbs) unsafe fn remove(
        &self,
        reader: &mut Reader,
        table: &Table,
        queue: &WorkQueue,
    ) {
        // SAFETY: the caller's duty covers it, and each completion owns its buffer.
        unsafe {
            reader.collect(&self.signals, queue);
            while let Some(completed) = reader.poller.take(queue) {
                drop(completed.buf.map(|buf| Buf::from_raw(buf)));
            }
            table.remove(queue);
        }
    }

    /// Finishes with the work queues that have been dropped.
    pub(super) fn finish_dropped(&self, reader: &mut Reader) {
        for retiree in self.dropped.take() {
            match retiree {
                // SAFETY: `retire`'s caller has vouched for it.
                Retiree::Qp(core, side) => unsafe { core.leave_cq(reader, side) },
                // A queue that cannot be destroyed leaks its buffers, and there is no one to tell.
                Retiree::XrcSrq(core) => _ = core.leave_cq(reader, true),
            }
        }
    }
}
