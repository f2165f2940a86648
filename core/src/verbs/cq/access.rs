//! Who may touch a CQ's ring.
//!
//! The thread that owns the [`Cq`] takes a [`Turn`] for each poll, which costs two plain stores.
//! Any other thread that needs the ring, such as one that drops a QP, takes the lock and waits for
//! the turn to end. Each sets its own flag and then reads the other's, so one of the two must run a
//! fence in between. Where the platform has a [`CpuFence`](crate::hal::CpuFence), the rare thread
//! runs it for both.
//!
//! No thread waits for the lock to leave work: whoever holds it does all that has been asked for
//! before it lets go. So a QP may be dropped from inside another's `drain`.

use core::ptr::NonNull;
use core::time::Duration;

use super::{CqCore, Notify};
use crate::backend::CompletionRing;
use crate::families::dispatch;
use crate::queue::{Completes, FLUSHING, Poller, likely};
use crate::sync::{
    AcqRel, Acquire, AtomicBool, AtomicU32, Handoff, Relaxed, Release, SeqCst, fence,
};

// The bits of the attention word, after `FLUSHING`. A poll takes the slow way unless all are clear.
/// Each turn runs its own fence.
const FENCED: u32 = FLUSHING << 1;
const LOCKED: u32 = FLUSHING << 2;
/// A QP has been found in the error state. The next turn sees to it.
pub(super) const FAILED: u32 = FLUSHING << 3;
/// A work queue has been dropped.
pub(super) const DROPPED: u32 = FLUSHING << 4;
/// A window that is being freed wants to know whether its binds have completed.
const END_HOLDS: u32 = FLUSHING << 5;
const ARM_ANY: u32 = FLUSHING << 6;
const ARM_SOLICITED: u32 = FLUSHING << 7;
/// The ring must grow, because a QP is being created.
const GROW: u32 = FLUSHING << 8;
/// Until the lock is released, a poll finds nothing instead of waiting. An interrupt handler may
/// poll while the thread that it has interrupted creates a QP.
const NO_WAITING: u32 = FLUSHING << 9;
/// A poll has found nothing for that reason, so the CQ's event is raised afterwards.
const TURNED_AWAY: u32 = FLUSHING << 10;
/// What the holder of the lock has to do.
const WORK: u32 = DROPPED | END_HOLDS | ARM_ANY | ARM_SOLICITED | GROW;

const PAUSE: Duration = Duration::from_micros(1);

/// A ring and its reader.
#[derive(Debug)]
pub(in crate::verbs) struct Reader {
    pub ring: CompletionRing,
    pub poller: Poller,
}

#[derive(Debug)]
pub(super) struct Access {
    attention: AtomicU32,
    has_turn: AtomicBool,
    /// Completion events that have been taken since the ring was last armed.
    pub events: AtomicU32,
    reader: Handoff<Reader>,
}

impl Access {
    /// With `is_fenced`, every poll takes the slow way.
    pub fn new(reader: Reader, is_fenced: bool) -> Self {
        Self {
            attention: AtomicU32::new(if is_fenced { FENCED } else { 0 }),
            has_turn: AtomicBool::new(false),
            events: AtomicU32::new(0),
            reader: Handoff::new(reader),
        }
    }

    /// Where the attention word of the core at `place` lies.
    pub fn attention_in(place: NonNull<CqCore>) -> NonNull<AtomicU32> {
        // SAFETY: the offset is that of a field.
        unsafe { place.byte_add(core::mem::offset_of!(CqCore, access.attention)).cast() }
    }

    /// Whether a QP's requests are being flushed in software, or are about to be.
    pub fn is_flushing(&self) -> bool {
        self.attention.load(Relaxed) & (FLUSHING | FAILED) != 0
    }

    /// The attention word, where an old value does no harm.
    fn glance(&self) -> u32 {
        cfg_select! {
            // Loom would try every old value, which multiplies its orders past counting.
            loom => { self.attention.fetch_or(0, Relaxed) }
            _ => { self.attention.load(Relaxed) }
        }
    }

    pub fn is_locked(&self) -> bool {
        self.glance() & LOCKED != 0
    }

    pub fn raise(&self, bits: u32) {
        self.attention.fetch_or(bits, Release);
    }

    /// Clears `bits`, and returns those that were set.
    pub fn take(&self, bits: u32) -> u32 {
        self.attention.fetch_and(!bits, Acquire) & bits
    }
}

/// The owner's use of the ring, for a moment. It runs none of the user's code.
pub(super) struct Turn<'a>(&'a Access);

impl Turn<'_> {
    #[inline]
    pub fn with<R>(&mut self, access: impl FnOnce(&mut Reader) -> R) -> R {
        // SAFETY: the owner has one turn at a time, and the lock's holder waits for it to end.
        unsafe { self.0.reader.with(access) }
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.has_turn.store(false, Release);
    }
}

/// The lock. Dropping it does the work that others have left.
pub(in crate::verbs) struct Locked<'a>(&'a CqCore);

impl Locked<'_> {
    pub fn with<R>(&mut self, access: impl FnOnce(&mut Reader) -> R) -> R {
        // SAFETY: the lock has one holder, and no turn has begun since the last one ended.
        unsafe { self.0.access.reader.with(access) }
    }

    fn work(&mut self) {
        let core = self.0;
        let work = core.access.take(WORK);
        self.with(|reader| {
            core.serve(reader, work);
            if cfg!(feature = "bnxt_re") && work & GROW != 0 {
                core.grow(reader);
            }
        });
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        while !self.0.unlock_unless(WORK) {
            self.work();
        }
    }
}

/// What only the owner of the [`Cq`](super::Cq) may call, one at a time.
impl CqCore {
    /// A turn, if there is nothing to do but look at the ring.
    ///
    /// # Safety
    ///
    /// The caller has the `Cq` to itself, and no other turn.
    #[inline]
    pub(super) unsafe fn quick_turn(&self) -> Option<Turn<'_>> {
        self.access.has_turn.store(true, Relaxed);
        cfg_select! {
            // Loom has no fence that one thread runs for another.
            loom => { fence(SeqCst) }
            _ => { core::sync::atomic::compiler_fence(SeqCst) }
        }
        let turn = Turn(&self.access);
        likely(self.access.attention.load(Acquire) == 0).then_some(turn)
    }

    /// A turn, unless another thread has the lock. It is as unsafe as `quick_turn`.
    pub(super) unsafe fn try_turn(&self) -> Option<Turn<'_>> {
        self.access.has_turn.store(true, Relaxed);
        fence(SeqCst);
        let (mut turn, bits) = (Turn(&self.access), self.access.attention.load(Acquire));
        if bits & LOCKED != 0 {
            return None;
        }
        // Work is left here only by a thread whose fence failed. A ring then does not grow.
        if bits & (FAILED | WORK) != 0 {
            turn.with(|reader| self.serve(reader, self.access.take(WORK)));
        }
        Some(turn)
    }

    /// Does what other threads have asked for, short of growing the ring.
    fn serve(&self, reader: &mut Reader, work: u32) {
        self.admit_failed(reader);
        if work & DROPPED != 0 {
            self.finish_dropped(reader);
        }
        if work & END_HOLDS != 0 {
            dispatch!(CompletionRing, &reader.ring, ring => reader.poller.end_completed_holds(ring));
        }
        if work & (ARM_ANY | ARM_SOLICITED) != 0 {
            self.arm_ring(
                reader,
                if work & ARM_ANY != 0 { Notify::Any } else { Notify::Solicited },
            );
        }
    }

    /// Waits for a turn, unless the ring is growing. It is as unsafe as `quick_turn`.
    pub(super) unsafe fn turn(&self) -> Option<Turn<'_>> {
        let turn_away = |bits| (bits & NO_WAITING != 0).then_some(bits | TURNED_AWAY);
        loop {
            let bits = self.access.glance();
            if bits & LOCKED == 0 {
                // SAFETY: the caller's duty is the same.
                if let Some(turn) = unsafe { self.try_turn() } {
                    return Some(turn);
                }
            } else if bits & NO_WAITING == 0 {
                // It leaves its flag down meanwhile, which the lock's holder is waiting to see.
                self.device.clock().pause(PAUSE);
            } else if self.access.attention.fetch_update(Release, Relaxed, turn_away).is_ok() {
                return None;
            }
        }
    }

    /// Waits for the lock, and does the work that others have left. It is as unsafe as `quick_turn`.
    pub(super) unsafe fn lock(&self) -> Locked<'_> {
        while self.access.attention.fetch_or(LOCKED, Acquire) & LOCKED != 0 {
            self.device.clock().pause(PAUSE);
        }
        let mut locked = Locked(self);
        locked.work();
        locked
    }

    /// Arms the ring, or has the lock's holder do so. An interrupt handler may call it, so it never
    /// waits. It is as unsafe as `quick_turn`.
    pub(super) unsafe fn arm(&self, notify: Notify) {
        let wish = if notify == Notify::Any { ARM_ANY } else { ARM_SOLICITED };
        let leave = |bits| (bits & LOCKED != 0).then_some(bits | wish);
        loop {
            // SAFETY: the caller's duty is the same.
            if let Some(mut turn) = unsafe { self.try_turn() } {
                return turn.with(|reader| self.arm_ring(reader, notify));
            }
            if self.access.attention.fetch_update(Release, Relaxed, leave).is_ok() {
                return;
            }
        }
    }

    fn arm_ring(&self, reader: &mut Reader, notify: Notify) {
        dispatch!(CompletionRing, &mut reader.ring, ring => {
            ring.count_events(self.access.events.swap(0, Relaxed));
            ring.arm(notify);
        });
    }

    /// Says that there will be no more turns, so that others need no fence. It is as unsafe as `quick_turn`.
    pub(super) unsafe fn disown(&self) {
        self.access.raise(FENCED);
        // SAFETY: the caller's duty is the same.
        drop(unsafe { self.lock() });
    }
}

/// What any thread may call.
impl CqCore {
    /// Does `work`, or leaves it to the thread that has the lock.
    pub(super) fn submit(&self, work: u32) {
        let before = self.access.attention.fetch_or(work | LOCKED, AcqRel);
        if before & LOCKED != 0 {
            return;
        }
        fence(SeqCst);
        if before & FENCED == 0 && !self.device.cpu_fence().is_some_and(|fence| fence.run()) {
            // A turn may be under way unseen, so the work is left to the owner's next.
            self.unlock_unless(0);
            return;
        }
        while self.access.has_turn.load(Acquire) {
            self.device.clock().pause(PAUSE);
        }
        Locked(self).work();
    }

    /// Releases the lock and returns true, unless some of `work` has been asked for.
    fn unlock_unless(&self, work: u32) -> bool {
        let unlock =
            |bits| (bits & work == 0).then_some(bits & !(LOCKED | NO_WAITING | TURNED_AWAY));
        let before = self.access.attention.fetch_update(AcqRel, Relaxed, unlock);
        if cfg!(feature = "bnxt_re") && before.is_ok_and(|bits| bits & TURNED_AWAY != 0) {
            self.waker.wake();
        }
        before.is_ok()
    }

    /// Has the ring [grow](Self::grow), now or as soon as the lock's holder is done.
    pub(super) fn ask_to_grow(&self) {
        self.submit(GROW | NO_WAITING);
    }

    /// Ends the holds of the sends that have completed, but have not been polled.
    pub(in crate::verbs) fn end_completed_holds(&self) {
        self.submit(END_HOLDS);
    }
}
