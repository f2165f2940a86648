//! What a family's work queues do.

use super::{Gate, Payload, Shape, Work};
use crate::raw::Sge;
use crate::{Mtu, Psn};

/// A ring that requests are written to in order. They are numbered from [`FIRST`](super::FIRST),
/// with wrapping.
pub(crate) trait Ring {
    /// Where its entries lie, if its completions cannot be understood without that.
    fn shape(&self) -> Shape {
        Shape::default()
    }

    /// Whether posting is worth inlining into the caller, where the kind of request is known.
    #[inline]
    fn is_inlined(&self) -> bool {
        true
    }

    /// Comes before the first [`open`](Self::open) since a reset, with what a ring needs if it
    /// counts packets itself.
    #[inline]
    fn begin(&mut self, _first: Psn, _mtu: Mtu) {}

    /// Comes with [`begin`](Self::begin), for a ring whose flushes are made in software.
    ///
    /// # Safety
    ///
    /// The gate is this queue's, and stays in place for as long as anything is posted.
    #[inline]
    unsafe fn use_gate(&mut self, _gate: &Gate) {}

    /// Gets ready for request `head`, when at most `room` more may be outstanding. It returns how
    /// many, from 1 to `room`, can then be written with no further thought; it is called again
    /// only when they all have been. Whatever is rare (wrapping, stamping) belongs here.
    fn open(&mut self, head: u32, room: u32) -> u32;

    /// Starts again from the first request. The queue pair is in the reset state.
    fn reset(&mut self);
}

/// A send queue.
pub(crate) trait Sends: Ring {
    /// A word that this queue's completions need to be understood: [`Track::hint`](super::Track).
    #[inline]
    fn hint(&self) -> u32 {
        0
    }

    /// The same for the request that is written next: [`Track::mark`](super::Track::mark). It must
    /// leave the bit [`SIGNALED`](super::SIGNALED) clear.
    #[inline]
    fn mark(&self) -> Option<u32> {
        None
    }

    /// Writes request `sequence`. The card may run it at once, or only when the doorbell rings.
    /// `note` must be called before it can; the later that is, the fewer registers are needed.
    ///
    /// # Safety
    ///
    /// `open` has allowed it, it is within the queue's sizes and features, and the memory that it
    /// names is the card's until it completes.
    unsafe fn write(
        &mut self,
        sequence: u32,
        work: &Work<'_>,
        payload: Payload<'_>,
        note: impl FnOnce(),
    );

    /// Rings for the requests before `head` that have been written since the last ring.
    ///
    /// # Safety
    ///
    /// There is at least one.
    unsafe fn ring(&mut self, head: u32);

    /// Writes a request that is posted alone, and rings for it.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    #[inline]
    unsafe fn post(
        &mut self,
        sequence: u32,
        work: &Work<'_>,
        payload: Payload<'_>,
        note: impl FnOnce(),
    ) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            self.write(sequence, work, payload, note);
            self.ring(sequence.wrapping_add(1));
        }
    }
}

/// A queue pair's own receive queue.
pub(crate) trait Receives: Ring {
    /// Writes receive `sequence`, which the card does not see until the next ring.
    ///
    /// # Safety
    ///
    /// As for [`Sends::write`].
    unsafe fn write(&mut self, sequence: u32, sges: &[Sge]);

    /// Writes a receive that is posted alone, and offers it.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    #[inline]
    unsafe fn post(&mut self, sequence: u32, sges: &[Sge]) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            self.write(sequence, sges);
            self.ring(sequence.wrapping_add(1));
        }
    }

    /// Offers the card the receives before `head`.
    ///
    /// # Safety
    ///
    /// At least one has been written since the last ring.
    unsafe fn ring(&mut self, head: u32);
}

/// A shared receive queue. Its receives complete in any order, so each has an index from 0 to the
/// queue's depth, which its completion brings back.
pub(crate) trait SharedReceives {
    /// Where its entries lie, if its completions cannot be understood without that.
    fn shape(&self) -> Shape {
        Shape::default()
    }

    /// Says that `next` will be posted after `index`, for a card that follows links.
    ///
    /// # Safety
    ///
    /// Both are within the depth, and neither is posted.
    #[inline]
    unsafe fn link(&mut self, _index: u32, _next: u32) {}

    /// Writes the receive with that index.
    ///
    /// # Safety
    ///
    /// It is the next in the linked order, the list is within the queue's size, and the memory
    /// that it names is the card's until it completes.
    unsafe fn write(&mut self, index: u32, sges: &[Sge]);

    /// Offers the card every receive that has been written.
    ///
    /// # Safety
    ///
    /// At least one has been written since the last ring.
    unsafe fn ring(&mut self);
}
