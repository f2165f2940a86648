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

use core::time::Duration;

use super::CqCore;
use crate::Notify;
use crate::families::{CompletionRing, Quirks, dispatch};
use crate::queue::{Completes, Cqes, FAILED, Poller, Signals, WorkQueue, likely};
use crate::sync::{
    AcqRel, Acquire, AtomicBool, AtomicU32, Handoff, Relaxed, Release, SeqCst, fence, light_fence,
};

// The bits of the attention word, after `FAILED`. A poll takes the slow way unless all are clear.
/// Each turn runs its own fence.
pub(super) const FENCED: u32 = FAILED << 1;
const LOCKED: u32 = FAILED << 2;
/// The poller has completions that come before the ring's.
const BACKLOG: u32 = FAILED << 3;
/// A work queue has been dropped.
pub(super) const DROPPED: u32 = FAILED << 4;
/// A window that is being freed wants to know whether its binds have completed.
const END_HOLDS: u32 = FAILED << 5;
const ARM_ANY: u32 = FAILED << 6;
const ARM_SOLICITED: u32 = FAILED << 7;
/// The ring must grow, because a QP is being created.
const GROW: u32 = FAILED << 8;
/// Until the lock is released, a poll finds nothing instead of waiting. An interrupt handler may
/// poll while the thread that it has interrupted creates a QP.
const NO_WAITING: u32 = FAILED << 9;
/// A poll has found nothing for that reason, so the CQ's event is raised afterwards.
const TURNED_AWAY: u32 = FAILED << 10;
/// A future has waited for room in one of its work queues, so each poll looks for such.
pub(super) const AWAITED: u32 = FAILED << 11;
/// What the holder of the lock has to do.
const WORK: u32 = DROPPED | END_HOLDS | ARM_ANY | ARM_SOLICITED | GROW;

const PAUSE: Duration = Duration::from_micros(1);

/// A ring and its reader.
#[derive(Debug)]
pub(in crate::verbs) struct Reader {
    pub ring: CompletionRing,
    pub poller: Poller,
}

impl Reader {
    /// Its parts, as the poller's general path takes them.
    pub(super) fn split(&mut self) -> (&mut Poller, &mut dyn Cqes) {
        (&mut self.poller, dispatch!(CompletionRing, &mut self.ring, ring => ring))
    }

    /// Whether the ring has no CQE. Each family has its cursor in the same place, so this tests no tag.
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        let cursor = dispatch!(CompletionRing, &self.ring, ring => ring.cursor());
        // SAFETY: it is the cursor of a live ring.
        unsafe { cursor.read() & cursor.mask == 0 }
    }

    /// It is as unsafe as [`Poller::collect`].
    pub unsafe fn collect(&mut self, signals: &Signals, queue: &WorkQueue) {
        let (poller, ring) = self.split();
        // SAFETY: the caller's duty is the same.
        unsafe { poller.collect(ring, signals, queue) }
    }
}

#[derive(Debug)]
pub(super) struct Access {
    pub has_turn: AtomicBool,
    /// Completion events that have been taken since the ring was last armed.
    pub events: AtomicU32,
    reader: Handoff<Reader>,
}

impl Access {
    #[inline(always)]
    pub fn new(reader: Reader) -> Self {
        Self {
            has_turn: AtomicBool::new(false),
            events: AtomicU32::new(0),
            reader: Handoff::new(reader),
        }
    }

    /// Starts the poller, once it is in its place.
    ///
    /// # Safety
    ///
    /// Nothing else has the CQ yet.
    pub unsafe fn start(&self) {
        // SAFETY: the caller's duty covers it.
        unsafe { self.reader.with(|reader| reader.poller.start()) }
    }
}

impl CqCore {
    /// The attention word, where an old value does no harm.
    fn glance(&self) -> u32 {
        cfg_select! {
            // Loom would try every old value, which multiplies its orders past counting.
            loom => { self.signals.attention.fetch_or(0, Relaxed) }
            _ => { self.signals.attention.load(Relaxed) }
        }
    }

    /// Whether flushes that were made in software may wait to be polled, or are about to be made.
    pub(super) fn may_have_flushes(&self) -> bool {
        self.glance() & (BACKLOG | FAILED) != 0
    }

    /// Wakes the futures that a slow poll has made room for. The turn has ended.
    #[inline]
    pub(super) fn after_poll(&self) {
        if self.glance() & AWAITED != 0 {
            self.waiters.wake();
        }
    }

    pub(super) fn is_locked(&self) -> bool {
        self.glance() & LOCKED != 0
    }

    /// Clears `bits`, and returns those that were set.
    fn take(&self, bits: u32) -> u32 {
        self.signals.attention.fetch_and(!bits, Acquire) & bits
    }

    /// Keeps polls on the slow way while there is a backlog. It follows each use of the general path.
    pub(super) fn note_backlog(&self, poller: &Poller) {
        if poller.has_backlog() != (self.glance() & BACKLOG != 0) {
            self.signals.attention.fetch_xor(BACKLOG, Relaxed);
        }
    }
}

/// The owner's use of the ring, for a moment. It runs none of the user's code.
pub(super) struct Turn<'a>(pub &'a CqCore);

impl Turn<'_> {
    #[inline(always)]
    pub fn with<R>(&mut self, access: impl FnOnce(&mut Reader) -> R) -> R {
        // SAFETY: the owner has one turn at a time, and the lock's holder waits for it to end.
        unsafe { self.0.access.reader.with(access) }
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.access.has_turn.store(false, Release);
    }
}

/// The lock. Dropping it does the work that others have left.
pub(in crate::verbs) struct Locked<'a>(&'a CqCore);

impl Locked<'_> {
    pub fn with<R>(&mut self, access: impl FnOnce(&mut Reader) -> R) -> R {
        let access = |reader: &mut Reader| (access(reader), self.0.note_backlog(&reader.poller)).0;
        // SAFETY: the lock has one holder, and no turn has begun since the last one ended.
        unsafe { self.0.access.reader.with(access) }
    }

    fn work(&mut self) {
        let core = self.0;
        let work = core.take(WORK);
        self.with(|reader| {
            core.serve(reader, work);
            if Quirks::ANY.has_terminal_cqes && work & GROW != 0 {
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
        light_fence();
        let turn = Turn(self);
        likely(self.signals.attention.load(Acquire) == 0).then_some(turn)
    }

    /// A turn, unless another thread has the lock. It is as unsafe as `quick_turn`.
    pub(super) unsafe fn try_turn(&self) -> Option<Turn<'_>> {
        self.access.has_turn.store(true, Relaxed);
        fence(SeqCst);
        let (mut turn, bits) = (Turn(self), self.signals.attention.load(Acquire));
        if bits & LOCKED != 0 {
            return None;
        }
        // Work is left here only by a thread whose fence failed. A ring then does not grow.
        if bits & (FAILED | WORK) != 0 {
            turn.with(|reader| {
                self.serve(reader, self.take(WORK));
                self.note_backlog(&reader.poller);
            });
        }
        Some(turn)
    }

    /// Does what other threads have asked for, short of growing the ring.
    fn serve(&self, reader: &mut Reader, work: u32) {
        let (poller, ring) = reader.split();
        if work & END_HOLDS != 0 {
            poller.empty_ring(ring);
        }
        poller.flush_failed(ring, &self.signals, None);
        if work & DROPPED != 0 {
            self.finish_dropped(reader);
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
            let bits = self.glance();
            if bits & LOCKED == 0 {
                // SAFETY: the caller's duty is the same.
                if let Some(turn) = unsafe { self.try_turn() } {
                    return Some(turn);
                }
            } else if bits & NO_WAITING == 0 {
                // It leaves its flag down meanwhile, which the lock's holder is waiting to see.
                self.device.clock().pause(PAUSE);
            } else if self.signals.attention.fetch_update(Release, Relaxed, turn_away).is_ok() {
                return None;
            }
        }
    }

    /// Waits for the lock, and does the work that others have left. It is as unsafe as `quick_turn`.
    pub(super) unsafe fn lock(&self) -> Locked<'_> {
        while self.signals.attention.fetch_or(LOCKED, Acquire) & LOCKED != 0 {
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
            if self.signals.attention.fetch_update(Release, Relaxed, leave).is_ok() {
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
        self.signals.attention.fetch_or(FENCED, Release);
        // SAFETY: the caller's duty is the same.
        drop(unsafe { self.lock() });
    }
}

/// What any thread may call.
impl CqCore {
    /// Does `work`, or leaves it to the thread that has the lock.
    pub(super) fn submit(&self, work: u32) {
        let before = self.signals.attention.fetch_or(work | LOCKED, AcqRel);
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
        let before = self.signals.attention.fetch_update(AcqRel, Relaxed, unlock);
        if Quirks::ANY.has_terminal_cqes && before.is_ok_and(|bits| bits & TURNED_AWAY != 0) {
            self.signals.wake();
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
