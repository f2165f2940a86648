//! What a family's work queue rings do.

use core::mem::MaybeUninit;

use super::{Action, Payload, SHORT_COPY, Work, WorkQueue};
use crate::types::Sge;

/// What a family must know of a work queue to read its CQEs. Only that family knows its type.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape(MaybeUninit<[u64; 2]>);

impl Shape {
    pub const NONE: Self = Self(MaybeUninit::zeroed());

    pub fn new<T: Copy>(value: T) -> Self {
        const { assert!(size_of::<T>() <= size_of::<Self>() && align_of::<T>() <= align_of::<Self>()) };
        let mut shape = Self::NONE;
        // SAFETY: it fits.
        unsafe { shape.0.as_mut_ptr().cast::<T>().write(value) };
        shape
    }

    /// # Safety
    ///
    /// It was made from a `T`.
    #[inline]
    pub unsafe fn get<T>(&self) -> &T {
        // SAFETY: the caller's duty covers it.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// The ring of a send queue, or of a QP's own receive queue. Requests are written in order, and are
/// numbered from [`FIRST`](super::FIRST), with wrapping.
pub(crate) trait Ring {
    /// Whether the card ignores what is posted to a QP that has failed.
    const FLUSHES_IN_SOFTWARE: bool = false;

    fn shape(&self) -> Shape {
        Shape::NONE
    }

    /// Comes before the first [`open`](Self::open) since a reset. `queue` is this ring's.
    fn begin(&mut self, _queue: &WorkQueue) {}

    /// Gets ready for request `head`, when at most `room` more may be outstanding. It returns how
    /// many, from 1 to `room`, can then be written with no further thought; it is called again
    /// only when they all have been. Whatever is rare (wrapping, stamping) belongs here.
    fn open(&mut self, head: u32, room: u32) -> u32;

    /// Starts again from the first request. The QP is in the reset state.
    fn reset(&mut self);

    /// A word that the next request's CQE needs to be understood: [`WorkQueue::mark`]. Where
    /// CQEs [coalesce](super::Cqe::COALESCES), its bit [`SIGNALED`](super::SIGNALED) is `is_signaled`.
    #[inline]
    fn mark(&self, _is_signaled: bool) -> Option<u32> {
        None
    }

    /// Whether [`write`](Self::write) copies these inline bytes with no loop and no call. Such
    /// requests get a function of their own, which has no registers to save.
    #[inline]
    fn is_short(_action: &Action<'_>, bytes: &[u8]) -> bool {
        bytes.len() <= SHORT_COPY
    }

    /// Writes the WQE of request `sequence`, and rings for it if it is `alone`. Otherwise the card
    /// may run it at once, or only when the doorbell rings.
    ///
    /// # Safety
    ///
    /// `open` has allowed it, it is of the ring's side and within the queue's sizes and features,
    /// and the memory that it names is the card's until it completes.
    unsafe fn write(&mut self, sequence: u32, work: &Work<'_>, payload: Payload<'_>, alone: bool);

    /// Posts a receive that no [`WorkQueue`] knows of, for a queue of the driver's own.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    unsafe fn post_receive(&mut self, sequence: u32, sge: Sge) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.write(sequence, &Work::new(0, Action::Recv), Payload::One(sge), true) }
    }

    /// Rings for the requests before `head` that have been written since the last ring.
    ///
    /// # Safety
    ///
    /// There is at least one.
    unsafe fn ring(&mut self, head: u32);
}

/// The ring of an SRQ. Its receives complete in any order, so each has an index from 0 to the
/// queue's depth, which its CQE brings back.
pub(crate) trait SharedReceives {
    fn shape(&self) -> Shape {
        Shape::NONE
    }

    /// Writes the receive with that index, and says that the one at `next` will follow it.
    ///
    /// # Safety
    ///
    /// `index` is the last call's `next`, or zero at first. Both are within the depth and not
    /// posted. The list is within the queue's size, and its memory is the card's until it completes.
    unsafe fn write(&mut self, index: u32, next: u32, sges: &[Sge]);

    /// Offers the card every receive that has been written. `count` is how many ever have, with
    /// wrapping.
    ///
    /// # Safety
    ///
    /// At least one has been written since the last ring.
    unsafe fn ring(&mut self, count: u32);
}
