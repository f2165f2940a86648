//! How a post to a failed QP wakes its CQ, on a card that never sees such a post (bnxt_re).
//!
//! A poster has to load its doorbell's address anyway, and finds it in its queue's [`Gate`]. The
//! poller that learns of the failure takes the address away. Posts then go the slow way, which
//! raises the CQ's event in software. So a post to a healthy QP tests nothing more.
#![cfg_attr(not(feature = "bnxt_re"), allow(dead_code))]

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, fence};

use crate::backend::CqObject;
use crate::hal::CpuFence;

/// A CQ's arming, as its posters see it.
#[derive(Debug)]
pub(crate) struct Waker {
    /// An event has been asked for, and none has been raised or taken since.
    is_armed: AtomicBool,
    cq: NonNull<dyn CqObject>,
    cpu_fence: Option<CpuFence>,
}

// SAFETY: it points to a `CqObject`, which is `Sync`.
unsafe impl Send for Waker {}
// SAFETY: as above.
unsafe impl Sync for Waker {}

impl Waker {
    /// # Safety
    ///
    /// The object stays in place for as long as the value is used.
    pub unsafe fn new(cq: &dyn CqObject, cpu_fence: Option<CpuFence>) -> Self {
        Self { is_armed: AtomicBool::new(false), cq: cq.into(), cpu_fence }
    }

    pub fn arm(&self) {
        self.is_armed.store(true, Relaxed);
        // With the fence in `wake`: the poster sees the flag, or the next poll sees its request.
        fence(SeqCst);
    }

    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Relaxed)
    }

    pub fn disarm(&self) {
        self.is_armed.store(false, Relaxed);
    }

    /// Raises the event, if it has been asked for.
    pub fn wake(&self) {
        fence(SeqCst);
        if self.is_armed.swap(false, Relaxed) {
            // SAFETY: `new`'s caller keeps it in place.
            unsafe { self.cq.as_ref() }.raise();
        }
    }
}

/// Where a work queue's poster finds its doorbell.
#[derive(Debug)]
pub(crate) struct Gate {
    /// Null if posts must go the slow way.
    doorbell: AtomicPtr<u8>,
    /// Null until the QP has failed.
    waker: AtomicPtr<Waker>,
}

impl Gate {
    pub const fn new() -> Self {
        Self { doorbell: AtomicPtr::new(ptr::null_mut()), waker: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Where a plain store rings the doorbell. Without one, the poster rings it some other way and
    /// then calls [`posted`](Self::posted).
    #[inline]
    pub fn doorbell(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.doorbell.load(Relaxed))
    }

    /// Lets the poster ring at `doorbell`, unless the QP has failed already.
    pub fn open(&self, doorbell: NonNull<u8>) {
        self.doorbell.store(doorbell.as_ptr(), SeqCst);
        if !self.waker.load(SeqCst).is_null() {
            self.doorbell.store(ptr::null_mut(), SeqCst);
        }
    }

    /// Has each later post wake the CQ. The caller then looks for the earlier ones.
    ///
    /// # Safety
    ///
    /// The waker stays in place for as long as anything is posted to the queue.
    pub unsafe fn close(&self, waker: &Waker) {
        if self.waker.swap(ptr::from_ref(waker).cast_mut(), SeqCst).is_null() {
            self.doorbell.store(ptr::null_mut(), SeqCst);
            // A poster runs no fence between its request and its look at the gate.
            waker.cpu_fence.map(CpuFence::run);
        }
    }

    /// Raises the CQ's event, if the QP has failed and the CQ is armed.
    pub fn posted(&self) {
        // SAFETY: `close`'s caller keeps it in place.
        if let Some(waker) = unsafe { self.waker.load(Acquire).as_ref() } {
            waker.wake();
        }
    }

    /// Forgets the failure. Nothing posts or polls.
    pub fn reset(&self) {
        self.waker.store(ptr::null_mut(), Relaxed);
    }
}
