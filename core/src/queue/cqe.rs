//! What a family's CQ ring does.

use core::ptr::NonNull;

use super::{Side, WorkQueue};
use crate::hal::barrier;
use crate::types::Completion;
use crate::{Notify, Qpn, Source, Status, Ticks};

/// A place in a CQ ring, as the word that tells whether the card has written a CQE there.
///
/// Every family can say it this way, so a poll that finds nothing runs no family's code.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CqCursor {
    pub word: NonNull<u32>,
    /// What the word holds while there is no CQE, in the bits of `mask`. Both are as in memory.
    pub empty: u32,
    pub mask: u32,
}

// SAFETY: the pointer is only a description; every access through it is `unsafe` on its own.
unsafe impl Send for CqCursor {}
// SAFETY: as above.
unsafe impl Sync for CqCursor {}

impl CqCursor {
    /// The same, `bytes` further on. That may be past the ring's end.
    #[inline]
    pub fn after(self, bytes: usize) -> Self {
        // SAFETY: no ring ends within a CQE of the end of memory, so it is not null.
        let word = unsafe { NonNull::new_unchecked(self.word.as_ptr().wrapping_byte_add(bytes)) };
        Self { word, ..self }
    }

    /// The word, with its bits of `mask` clear if there is no CQE.
    ///
    /// # Safety
    ///
    /// It is a place in a live ring.
    #[inline]
    pub unsafe fn read(&self) -> u32 {
        // SAFETY: the caller's duty covers it.
        unsafe { self.word.read_volatile() ^ self.empty }
    }
}

/// A CQ's ring. It is read in runs: a copy of its cursor is moved past CQEs, and then they are all
/// given back to the card at once.
pub(crate) trait Completes: Sized {
    /// A view of one CQE, good until it is released.
    type Cqe: Cqe;

    /// The place of the oldest CQE. Every ring has it as its first field.
    fn cursor(&self) -> &CqCursor;

    /// How many places a run may have from here, which is at least one. It ends where the ring
    /// wraps or a doorbell is due.
    fn run_len(&self) -> usize;

    /// Whether a place that follows one of the run is in the run too.
    fn is_in_run(&self, at: CqCursor) -> bool;

    /// Looks at a place, which may hold no CQE yet.
    ///
    /// # Safety
    ///
    /// The place is in the run.
    unsafe fn read(&self, at: CqCursor) -> Self::Cqe;

    /// The place after one of the run.
    ///
    /// # Safety
    ///
    /// The place is in the run.
    unsafe fn next(&self, at: CqCursor) -> CqCursor;

    /// Ends a run, and lets the card reuse its places.
    ///
    /// # Safety
    ///
    /// `at` is `count` CQEs after the ring's cursor, which is at least one. Each has been released.
    unsafe fn consume(&mut self, at: CqCursor, count: u32);

    /// Whether consuming one CQE makes no call. A poll for one then has no registers to save.
    #[inline]
    fn consumes_quickly(&self) -> bool {
        true
    }

    /// Asks for one event.
    fn arm(&mut self, notify: Notify);

    /// Takes note that events have come.
    fn count_events(&mut self, _events: u32) {}

    /// Prepares `new`, which the card has been told to move to, to go on where this ring ends. It
    /// returns false while this ring has, or may yet get, a CQE that must be polled first.
    fn hand_over(&mut self, new: &mut Self) -> bool;

    /// The oldest CQE, if it passes one of the tests that only a valid one does.
    #[inline(always)]
    fn oldest(&self, test: impl FnOnce(Self::Cqe) -> bool) -> Option<Self::Cqe> {
        // SAFETY: a run has at least one place.
        let cqe = unsafe { self.read(*self.cursor()) };
        test(cqe).then(barrier::after_ownership).map(|()| cqe)
    }

    /// # Safety
    ///
    /// It is the oldest CQE, and is not read again.
    #[inline(always)]
    unsafe fn consume_oldest(&mut self, cqe: Self::Cqe) {
        // SAFETY: the caller's duty covers it.
        unsafe {
            cqe.release();
            self.consume(self.next(*self.cursor()), 1);
        }
    }

    /// Consumes the oldest CQE, if there is one, and returns what `read` makes of it.
    fn pop<T>(&mut self, read: impl FnOnce(Self::Cqe) -> T) -> Option<T> {
        let cqe = self.oldest(Cqe::is_valid)?;
        let value = read(cqe);
        // SAFETY: it is the oldest.
        unsafe { self.consume_oldest(cqe) };
        Some(value)
    }
}

/// A place in a CQ ring. Nothing that it says is trusted.
///
/// The first three methods use only the word that shows ownership. The others are for a valid CQE.
pub(crate) trait Cqe: Copy {
    /// Whether a send's CQE may cover earlier requests that asked for a completion too, and may
    /// name one that did not. The send ring must then give [marks](super::Ring::mark).
    const COALESCES: bool = false;
    /// Whether a receive through XRC looks like one from any SRQ, so that only the table of XRC SRQs
    /// can tell. The number of an XRC receiver that has gone may be a plain QP's by now.
    const XRC_LOOKS_PLAIN: bool = false;

    /// Whether the card has written it.
    fn is_valid(self) -> bool;

    /// Whether it is valid, and for a send that succeeded.
    fn is_good_send(self) -> bool;

    /// Whether it is valid, and for a receive that succeeded.
    fn is_good_recv(self) -> bool;

    /// What it stands for.
    fn role(self) -> Role;

    /// What names its QP, if it is for that side. A terminal CQE is read as a send's.
    fn key(self, side: Side) -> u32;

    /// A word that is the same only in CQEs with the same key. A family may give the one that holds
    /// the key, in either byte order, to save decoding it.
    #[inline]
    fn tag(self, side: Side) -> u32 {
        self.key(side)
    }

    /// For a receive that is, or [may be](Self::XRC_LOOKS_PLAIN), through XRC: the SRQ's number, and
    /// the receiving QP.
    fn xrc(self) -> Option<(u32, Qpn)> {
        None
    }

    /// The error, if it reports one.
    fn failure(self) -> Option<Failure>;

    /// For a failure: how many later requests of its queue get no CQE, and so are flushed in
    /// software. It may be [`FLUSH_ALL`].
    fn flushes(self, _queue: &WorkQueue) -> u32 {
        0
    }

    /// For a send: how far its request lies after request `oldest`, the first without a CQE so far.
    fn ahead(self, oldest: u32, queue: &WorkQueue) -> u32;

    /// For a good send: whether it is for the request with that number and [mark](WorkQueue::mark).
    /// That is quicker to tell than [`ahead`](Self::ahead), and it may say no of one that is.
    fn is_for(self, sequence: u32, mark: impl FnOnce() -> u32) -> bool;

    /// Gives its place back, on a card that needs a mark in each.
    ///
    /// # Safety
    ///
    /// It is not read again, and is consumed with its run.
    #[inline]
    unsafe fn release(self) {}

    /// For a receive from an SRQ: its index there.
    fn shared_index(self, queue: &WorkQueue) -> u32;

    /// For a good receive: what [arrived](Completion::arrived), or `None` if that makes no sense.
    fn arrival(self) -> Option<Completion>;

    /// For a good receive of a datagram: its sender.
    fn source(self) -> Source;

    /// For a success on a CQ with timestamps: when the card wrote it.
    fn timestamp(self) -> Option<Ticks> {
        None
    }
}

/// For [`Cqe::flushes`]: every request, even one that is posted later, until the QP is reset.
/// Whatever else the card says of the queue is ignored.
pub(crate) const FLUSH_ALL: u32 = u32::MAX;

/// What a CQE stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "only some families have CQEs that end no request")]
pub(crate) enum Role {
    /// The end of a request on that side.
    Request(Side),
    /// The card has stopped a QP, and leaves its requests to be flushed in software. With
    /// `names_a_send`, the sends up to that one have succeeded.
    Terminal { names_a_send: bool },
    /// Nothing.
    Padding,
    /// No card writes such a CQE. This is the type that it claims to have.
    Nonsense(u32),
}

#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub status: Status,
    pub vendor_code: u32,
}

impl Failure {
    pub const FLUSHED: Self = Self { status: Status::Flushed, vendor_code: 0 };
    pub const MALFORMED: Self = Self { status: Status::Malformed, vendor_code: 0 };
}
