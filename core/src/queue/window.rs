//! The poster's place in a work queue.

use core::ptr::NonNull;

use super::track::Slot;
use super::{FIRST, Hold, Note, Ring, Side, Track, likely};
use crate::sync::{Acquire, Relaxed, Release};
use crate::{Error, QpState, Result};

/// The run of requests that may be posted without looking at anything else.
///
/// One comparison with `stop` stands for every rare case: a full queue, a wrap, the wrong state,
/// and whatever the family needs.
#[derive(Debug)]
pub(crate) struct Window {
    head: u32,
    stop: u32,
    /// The ring has been opened since its reset.
    has_begun: bool,
    /// The slot of request `head`, while that is before `stop`.
    slot: NonNull<Slot>,
    track: NonNull<Track>,
}

// SAFETY: it points into a `Track`, which is `Sync`.
unsafe impl Send for Window {}
// SAFETY: as above.
unsafe impl Sync for Window {}

impl Window {
    /// # Safety
    ///
    /// The track outlives the window, has no other, and is new or has been reset.
    pub unsafe fn new(track: &Track) -> Self {
        Self {
            head: FIRST,
            stop: FIRST,
            has_begun: false,
            slot: NonNull::dangling(),
            track: track.into(),
        }
    }

    /// The number of the next request.
    #[inline]
    pub fn head(&self) -> u32 {
        self.head
    }

    /// Whether one more request may be written, with no call to [`reserve`](Self::reserve).
    #[inline]
    pub fn is_open(&self) -> bool {
        likely(self.head != self.stop)
    }

    /// Whether the next request may be the last that there is room for.
    #[inline]
    pub fn is_closing(&self) -> bool {
        self.head.wrapping_add(1) == self.stop
    }

    /// How many requests have been posted and not polled.
    pub fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.track().tail.load(Acquire))
    }

    fn track(&self) -> &Track {
        // SAFETY: `new`'s caller keeps it alive.
        unsafe { self.track.as_ref() }
    }

    /// Tries to make sure that one more request may be written.
    #[inline]
    pub fn try_reserve(&mut self, ring: &mut impl Ring) -> bool {
        self.is_open() || self.reopen(ring)
    }

    /// Makes sure that one more request may be written.
    #[inline]
    pub fn reserve(&mut self, ring: &mut impl Ring) -> Result<()> {
        if !self.try_reserve(ring) {
            return Err(self.refusal());
        }
        Ok(())
    }

    fn is_ready(&self) -> bool {
        match self.track().state() {
            QpState::Reset => false,
            QpState::Init | QpState::ReadyToReceive => self.track().side == Side::Recv,
            _ => true,
        }
    }

    #[cold]
    #[inline(never)]
    fn reopen(&mut self, ring: &mut impl Ring) -> bool {
        let track = self.track();
        let room = track.depth - self.outstanding();
        if room == 0 || !self.is_ready() {
            return false;
        }
        let until_wrap = track.mask - (self.head & track.mask) + 1;
        if !self.has_begun {
            let (first, mtu) = track.connection();
            ring.begin(first, mtu);
            // SAFETY: the ring is this track's, which outlives the window.
            unsafe { ring.use_gate(&track.gate) };
        }
        (self.slot, self.has_begun) = (track.cursor(self.head), true);
        self.stop = self.head.wrapping_add(ring.open(self.head, room.min(until_wrap)));
        true
    }

    #[cold]
    fn refusal(&self) -> Error {
        match self.track().depth {
            0 if self.track().side == Side::Send => {
                Error::Invalid("this queue pair has no send queue")
            }
            0 => Error::Invalid("this queue pair has no receive queue of its own"),
            depth if self.is_ready() => Error::QueueFull { depth },
            _ => Error::WrongState(self.track().state()),
        }
    }

    /// Marks the next request, which is about to be [pushed](Self::push).
    ///
    /// # Safety
    ///
    /// The window is open.
    #[inline]
    pub unsafe fn mark(&mut self, mark: u32) {
        // SAFETY: the slot is inside the open run.
        unsafe { self.slot.as_ref() }.link.store(mark, Relaxed);
    }

    /// Gives a hold to the next request, which is about to be [pushed](Self::push).
    ///
    /// # Safety
    ///
    /// The window is open, and its track [allows holds](Track::allow_holds).
    pub unsafe fn hold(&mut self, hold: Hold) {
        // SAFETY: the window is the poster, and the caller vouches for the rest.
        unsafe { self.track().hold(self.head, hold) }
    }

    /// Notes the next request, whose descriptor must not be live yet. `owning` says whether this
    /// queue's requests may have buffers.
    ///
    /// # Safety
    ///
    /// The window is open, and `sequence` is its head, which the caller has read already.
    #[inline]
    pub unsafe fn push(&mut self, sequence: u32, note: Note, owning: bool) {
        let slot = self.slot;
        self.head = sequence.wrapping_add(1);
        // SAFETY: the slot is inside the open run, so the poller has given it back and will not
        // read it until it sees this number.
        unsafe {
            self.slot = slot.add(1);
            slot.as_ref().note.with(|place| {
                note.summary.store(&mut place.summary);
                if owning {
                    place.buf = note.buf;
                }
            });
            slot.as_ref().sequence.store(sequence, Release);
        }
    }
}
