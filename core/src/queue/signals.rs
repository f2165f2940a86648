//! How other threads tell a CQ's poller that a QP has failed, on a card that leaves flushing to
//! software (bnxt_re), and how they wake it.
//!
//! Such a card never sees a request that is posted to a failed QP, so the poster has to report it.
//! A poster looks at one flag after each doorbell. The poller sets that flag, runs the platform's
//! [`CpuFence`] and then looks for requests, so one of the two sees the other.

use core::cell::Cell;
use core::ptr::{self, NonNull};

use super::{WorkQueue, likely};
use crate::backend::CqObject;
use crate::hal::CpuFence;
use crate::sync::{
    AcqRel, Acquire, AtomicBool, AtomicPtr, AtomicU32, Relaxed, Release, SeqCst, fence, light_fence,
};

/// The bit of the attention word that says that a failed queue has been listed.
pub(crate) const FAILED: u32 = 1;

/// The part of a CQ that any thread may use.
#[derive(Debug)]
pub(crate) struct Signals {
    /// A poll takes the slow way unless all its bits are clear. The verbs define the others.
    pub attention: AtomicU32,
    /// A stack of the work queues that have failed, or have been posted to since.
    failed: AtomicPtr<WorkQueue>,
    /// An event has been asked for, and none has been raised or taken since.
    is_armed: core::sync::atomic::AtomicBool,
    cq: NonNull<dyn CqObject>,
    cpu_fence: Option<CpuFence>,
}

// SAFETY: it points to a `CqObject`, which is `Sync`.
unsafe impl Send for Signals {}
// SAFETY: as above.
unsafe impl Sync for Signals {}

impl Signals {
    /// # Safety
    ///
    /// The object stays in place for as long as the value is used.
    pub unsafe fn new(attention: u32, cq: &dyn CqObject, cpu_fence: Option<CpuFence>) -> Self {
        let (attention, failed) = (AtomicU32::new(attention), AtomicPtr::new(ptr::null_mut()));
        Self { attention, failed, is_armed: false.into(), cq: cq.into(), cpu_fence }
    }

    pub fn arm(&self) {
        self.is_armed.store(true, Relaxed);
        // With the fence in `wake`: the poster sees the flag, or the next poll sees its report.
        core::sync::atomic::fence(SeqCst);
    }

    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Relaxed)
    }

    pub fn disarm(&self) {
        self.is_armed.store(false, Relaxed);
    }

    /// Raises the CQ's event, if it has been asked for.
    pub fn wake(&self) {
        core::sync::atomic::fence(SeqCst);
        if self.is_armed.swap(false, Relaxed) {
            // SAFETY: `new`'s caller keeps it in place.
            unsafe { self.cq.as_ref() }.raise();
        }
    }

    /// Pushes a queue that is marked as listed.
    pub(super) fn list(&self, queue: &WorkQueue) {
        _ = self.failed.fetch_update(Release, Relaxed, |top| {
            queue.failure.next.store(top, Relaxed);
            Some(ptr::from_ref(queue).cast_mut())
        });
        self.attention.fetch_or(FAILED, Release);
    }

    /// Takes the list, unless it is empty. Only the poller does.
    pub(super) fn take_failed<'a>(&self) -> Option<Failed<'a>> {
        self.attention.fetch_and(!FAILED, Acquire);
        // SAFETY: a queue lives until the poller has collected it, which takes it off the list.
        unsafe { self.failed.swap(ptr::null_mut(), Acquire).as_ref() }.map(|it| Failed(Some(it)))
    }

    /// Has the posters of those queues report each later request. It returns false if one that is
    /// being posted now may be neither reported nor seen.
    pub(super) fn watch_posts(&self, queues: Failed<'_>) -> bool {
        let new = || queues.clone().filter(|queue| !queue.failure.is_fenced.get());
        let count = new().inspect(|it| it.failure.watch.store(HAS_FAILED, Relaxed)).count();
        fence(SeqCst);
        let is_sure = count == 0 || self.cpu_fence.is_none_or(CpuFence::run);
        new().for_each(|queue| queue.failure.is_fenced.set(is_sure));
        is_sure
    }
}

/// Listed queues. Each one's link is read before it is handed out, so it may be listed again at once.
#[derive(Clone)]
pub(super) struct Failed<'a>(Option<&'a WorkQueue>);

impl<'a> Iterator for Failed<'a> {
    type Item = &'a WorkQueue;

    fn next(&mut self) -> Option<&'a WorkQueue> {
        let queue = self.0?;
        // SAFETY: a listed queue is alive.
        self.0 = unsafe { queue.failure.next.load(Relaxed).as_ref() };
        Some(queue)
    }
}

// What a poster finds after its doorbell.
const HEALTHY: u32 = 0;
/// The platform has no `CpuFence`, so the poster must run a fence and look again.
const UNFENCED: u32 = 1;
const HAS_FAILED: u32 = 2;

/// A work queue's part in all this.
#[derive(Debug)]
pub(super) struct FailureState {
    watch: AtomicU32,
    /// Whether the poster is sure to see `watch`. Only the poller touches it.
    is_fenced: Cell<bool>,
    is_listed: AtomicBool,
    next: AtomicPtr<WorkQueue>,
    signals: NonNull<Signals>,
}

impl FailureState {
    pub fn new(signals: &Signals) -> Self {
        Self {
            watch: AtomicU32::new(if signals.cpu_fence.is_some() { HEALTHY } else { UNFENCED }),
            is_fenced: Cell::new(false),
            is_listed: AtomicBool::new(false),
            next: AtomicPtr::new(ptr::null_mut()),
            signals: signals.into(),
        }
    }

    fn signals(&self) -> &Signals {
        // SAFETY: `WorkQueue::new`'s caller keeps them alive.
        unsafe { self.signals.as_ref() }
    }

    /// Forgets a failure. The queue is not listed, and nothing posts.
    pub fn reset(&self) {
        self.is_fenced.set(false);
        let has_fence = self.signals().cpu_fence.is_some();
        self.watch.store(if has_fence { HEALTHY } else { UNFENCED }, Relaxed);
    }

    /// Lets the queue be listed again. Requests that found it still listed are seen from here on.
    pub fn unlist(&self) {
        self.is_listed.swap(false, AcqRel);
    }

    /// Puts its queue, which has been taken off the CQ's list, before the `others`.
    pub fn keep_listed<'a>(&self, queue: &'a WorkQueue, others: Option<Failed<'a>>) -> Failed<'a> {
        let next = others.and_then(|it| it.0).map_or(ptr::null(), ptr::from_ref);
        self.next.store(next.cast_mut(), Relaxed);
        Failed(Some(queue))
    }
}

impl WorkQueue {
    /// Has the poller flush the queue, which the card has stopped. It is in its table.
    pub fn report_failure(&self) {
        if !self.failure.is_listed.swap(true, AcqRel) {
            self.failure.signals().list(self);
        }
    }

    /// Reports the requests that have just been posted, if the QP has failed.
    #[inline]
    pub(super) fn after_doorbell(&self) {
        light_fence();
        if !likely(self.failure.watch.load(Relaxed) == HEALTHY) {
            self.report_late_post();
        }
    }

    #[cold]
    #[inline(never)]
    fn report_late_post(&self) {
        fence(SeqCst);
        if self.failure.watch.load(Relaxed) == HAS_FAILED {
            self.report_failure();
            self.failure.signals().wake();
        }
    }
}
