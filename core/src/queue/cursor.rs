//! The poster's place in a work queue.

use core::ptr::NonNull;

use super::work_queue::Slot;
use super::{Action, FIRST, Hold, Payload, Ring, Side, Work, WorkQueue, likely};
use crate::sync::{Acquire, Relaxed, Release};
use crate::types::Summary;
use crate::{Error, Opcode, QpState, Result};

/// What a slot keeps of a request besides its [`Work`].
#[derive(Clone, Copy)]
pub(crate) struct Recording {
    pub len: u32,
    pub opcode: Opcode,
    /// Its buffer, if the queue's requests may have one.
    pub buf: Option<Option<NonNull<()>>>,
}

impl Recording {
    /// # Safety
    ///
    /// The slot is the poster's. The poller may read it once it sees `sequence` there.
    #[inline(always)]
    pub(super) unsafe fn fill(self, slot: &Slot, work: &Work<'_>, sequence: u32) {
        // SAFETY: the caller's duty covers it.
        unsafe {
            slot.wr.with(|wr| {
                Summary::new(work.id, self.len, self.opcode).store(&mut wr.summary);
                if let Some(buf) = self.buf {
                    wr.buf = buf;
                }
            });
        }
        slot.sequence.store(sequence, Release);
    }
}

/// The poster's place in a queue whose ring is an `R`: a [`PostCursor`], or an SRQ's
/// [`FreeList`](super::FreeList). Its methods are given only that queue's ring.
pub(crate) trait Cursor<R> {
    /// The number of the next request.
    fn head(&self) -> u32;

    /// Whether one more request may be written. It makes no call, and may say no when there is room.
    fn is_open(&mut self) -> bool;

    /// Tries to make sure that one more request may be written.
    fn try_reserve(&mut self, ring: &mut R) -> bool;

    /// Why [`try_reserve`](Self::try_reserve) has failed.
    fn refusal(&self) -> Error;

    /// Makes sure that one more request may be written.
    fn reserve(&mut self, ring: &mut R) -> Result<()> {
        if self.try_reserve(ring) { Ok(()) } else { Err(self.refusal()) }
    }

    /// See [`Ring::is_short`].
    fn is_short(_action: &Action<'_>, _bytes: &[u8]) -> bool {
        true
    }

    /// Itself, unless it is an SRQ's.
    fn ordered(&mut self) -> Option<&mut PostCursor>;

    /// Writes a request, and rings for it if it is `alone`.
    ///
    /// # Safety
    ///
    /// It is open, and the rest is as for [`Ring::write`].
    unsafe fn write(
        &mut self,
        ring: &mut R,
        work: &Work<'_>,
        payload: Payload<'_>,
        recording: Recording,
        alone: bool,
    );

    /// # Safety
    ///
    /// A request has been written since the last ring.
    unsafe fn ring(&mut self, ring: &mut R);
}

/// The run of requests that may be posted without looking at anything else.
///
/// One comparison with `stop` stands for every rare case: a full queue, a wrap, the wrong state,
/// and whatever the family needs.
#[derive(Debug)]
pub(crate) struct PostCursor {
    head: u32,
    stop: u32,
    /// The ring has been opened since its reset.
    has_begun: bool,
    /// The slot of request `head`, while that is before `stop`.
    slot: NonNull<Slot>,
    queue: NonNull<WorkQueue>,
}

// SAFETY: it points into a `WorkQueue`, which is `Sync`.
unsafe impl Send for PostCursor {}
// SAFETY: as above.
unsafe impl Sync for PostCursor {}

impl PostCursor {
    /// # Safety
    ///
    /// The queue outlives the cursor, has no other, and is new or has been reset.
    pub unsafe fn new(queue: &WorkQueue) -> Self {
        let slot = NonNull::dangling();
        Self { head: FIRST, stop: FIRST, has_begun: false, slot, queue: queue.into() }
    }

    /// The number of the next request.
    #[inline]
    pub fn head(&self) -> u32 {
        self.head
    }

    /// Whether the next request may be the last that there is room for.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.head.wrapping_add(1) == self.stop
    }

    /// How many more requests may be posted before one has to be polled.
    pub fn room(&self) -> u32 {
        self.queue().depth - self.head.wrapping_sub(self.queue().tail.load(Acquire))
    }

    #[inline]
    fn queue<'a>(&self) -> &'a WorkQueue {
        // SAFETY: `new`'s caller keeps it alive for as long as any method of ours runs.
        unsafe { self.queue.as_ref() }
    }

    fn is_ready(&self) -> bool {
        match self.queue().state() {
            QpState::Reset => false,
            QpState::Init | QpState::ReadyToReceive => self.queue().side == Side::Recv,
            _ => true,
        }
    }

    #[cold]
    #[inline(never)]
    fn reopen(&mut self, ring: &mut impl Ring) -> bool {
        let (queue, room) = (self.queue(), self.room());
        if room == 0 || !self.is_ready() {
            return false;
        }
        if !self.has_begun {
            ring.begin(queue);
        }
        let until_wrap = queue.mask - (self.head & queue.mask) + 1;
        queue.fence_slots(self.head);
        (self.slot, self.has_begun) = (queue.slot(self.head), true);
        self.stop = self.head.wrapping_add(ring.open(self.head, room.min(until_wrap)));
        true
    }

    /// Gives a hold to the next request.
    ///
    /// # Safety
    ///
    /// The cursor is open, its queue [allows holds](WorkQueue::allow_holds), and the request is
    /// written next.
    pub unsafe fn hold(&mut self, hold: Hold) {
        // SAFETY: the cursor is the poster, and the caller vouches for the rest.
        unsafe { self.queue().hold(self.head, hold) }
    }

    /// Records the next request, whose WQE must not be live yet, and returns its number.
    ///
    /// # Safety
    ///
    /// The cursor is open, and the ring is its queue's.
    #[inline(always)]
    pub unsafe fn record(
        &mut self,
        ring: &impl Ring,
        work: &Work<'_>,
        recording: Recording,
    ) -> u32 {
        let sequence = self.head;
        // SAFETY: the slot is inside the open run, so the poller has given it back.
        unsafe {
            let place = self.slot;
            let slot = place.as_ref();
            if let Some(mark) = ring.mark(work.is_signaled()) {
                slot.link.store(mark, Relaxed);
            }
            recording.fill(slot, work, sequence);
            self.slot = place.add(1);
            self.head = sequence.wrapping_add(1);
        }
        sequence
    }

    #[inline]
    fn after_doorbell<R: Ring>(&self) {
        // Loom's backend has one family's rings, and claims to be any family.
        if R::FLUSHES_IN_SOFTWARE || cfg!(loom) {
            self.queue().after_doorbell();
        }
    }
}

impl<R: Ring> Cursor<R> for PostCursor {
    #[inline]
    fn head(&self) -> u32 {
        self.head
    }

    #[inline]
    fn is_open(&mut self) -> bool {
        likely(self.head != self.stop)
    }

    #[inline]
    fn try_reserve(&mut self, ring: &mut R) -> bool {
        likely(self.head != self.stop) || self.reopen(ring)
    }

    #[cold]
    fn refusal(&self) -> Error {
        match (self.queue().depth, self.queue().side) {
            (0, Side::Send) => Error::Invalid("this queue pair has no send queue"),
            (0, Side::Recv) => Error::Invalid("this queue pair has no receive queue of its own"),
            (depth, _) if self.is_ready() => Error::QueueFull { depth },
            _ => Error::WrongState(self.queue().state()),
        }
    }

    #[inline(always)]
    fn is_short(action: &Action<'_>, bytes: &[u8]) -> bool {
        R::is_short(action, bytes)
    }

    #[inline]
    fn ordered(&mut self) -> Option<&mut Self> {
        Some(self)
    }

    #[inline(always)]
    unsafe fn write(
        &mut self,
        ring: &mut R,
        work: &Work<'_>,
        payload: Payload<'_>,
        recording: Recording,
        alone: bool,
    ) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            let sequence = self.record(ring, work, recording);
            ring.write(sequence, work, payload, alone);
        }
        if alone {
            self.after_doorbell::<R>();
        }
    }

    #[inline]
    unsafe fn ring(&mut self, ring: &mut R) {
        // SAFETY: the caller's duty is the same.
        unsafe { ring.ring(self.head) };
        self.after_doorbell::<R>();
    }
}
