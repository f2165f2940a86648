//! Polling for one completion.
//!
//! The caller only takes its turn, and calls a function that is compiled for the CQ's family.

use super::access::{Reader, Turn};
use super::batch::fill_slowly;
use super::{Cq, CqCore};
use crate::families::CompletionRing;
use crate::families::rings::{Variant, by_ring};
use crate::queue::Completes;
use crate::{Level, Result};

type Polled<L> = Result<Option<<L as Level>::Completion>>;

impl<L: Level> Cq<L> {
    /// Takes the oldest completion, if there is one.
    ///
    /// A request that failed is a completion too: see its status. An error here means that the
    /// card wrote a CQE that fits no request. That CQE is skipped, and polling can go on.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<L::Completion>> {
        let core = &*self.handle.core;
        // SAFETY: the queue is borrowed exclusively, and a quick turn finds no backlog.
        unsafe {
            core.quick_turn().map_or_else(|| poll_slowly::<L>(core), |turn| poll_ring::<L>(turn))
        }
    }

    /// Whether a poll is sure to find nothing, and to have nothing else to do. It makes no call.
    #[doc(hidden)]
    #[inline]
    pub fn is_idle(&mut self) -> bool {
        // SAFETY: the queue is borrowed exclusively.
        unsafe { self.handle.core.quick_turn() }
            .is_some_and(|mut turn| turn.with(|reader| reader.is_empty()))
    }
}

/// # Safety
///
/// The CQ is of level `L`, and has no backlog.
#[inline]
unsafe fn poll_ring<L: Level>(mut turn: Turn<'_>) -> Polled<L> {
    let polls =
        &const { by_ring!(CompletionRing, R => poll_send::<L, R> as unsafe fn(Turn<'_>) -> _) };
    // SAFETY: the function is for this ring, and the caller vouches for the rest.
    unsafe { polls.get(turn.with(|reader| reader.ring.row()))(turn) }
}

/// Sends, receives and the rest each have a function, so that none saves registers for another.
/// It is as unsafe as `poll_ring`, and the ring must be an `R`.
unsafe fn poll_send<L: Level, R: Completes + Variant<CompletionRing>>(
    mut turn: Turn<'_>,
) -> Polled<L> {
    // SAFETY: the caller's duty is the same.
    unsafe {
        match turn.with(|Reader { ring, poller }| poller.one_send(R::of(ring), L::SAFE)) {
            Some(completed) => Ok(Some(L::complete(completed))),
            None if turn.with(|reader| reader.is_empty()) => Ok(None),
            None => poll_receive::<L, R>(turn),
        }
    }
}

/// It is as unsafe as `poll_send`.
#[inline(never)]
unsafe fn poll_receive<L: Level, R: Completes + Variant<CompletionRing>>(
    mut turn: Turn<'_>,
) -> Polled<L> {
    let core = turn.0;
    // SAFETY: the caller's duty is the same, and it had the turn that ends here.
    unsafe {
        if let Some(completed) =
            turn.with(|Reader { ring, poller }| poller.one_receive(R::of(ring)))
        {
            return Ok(Some(L::complete(completed)));
        }
        drop(turn);
        poll_as_batch::<L>(core)
    }
}

/// Polls a CQ that another thread may be using, that may have a backlog, or whose software card may
/// have to be stepped. The caller must have the `Cq` to itself, and no turn.
#[cold]
#[inline(never)]
unsafe fn poll_slowly<L: Level>(core: &CqCore) -> Polled<L> {
    // SAFETY: the caller's duty is the same, and the ring is polled only if there is no backlog.
    unsafe {
        if let Some(mut turn) = core.turn()
            && turn.with(|reader| !reader.poller.has_backlog() && !reader.is_empty())
        {
            let polled = poll_ring::<L>(turn);
            core.after_poll();
            return polled;
        }
        poll_as_batch::<L>(core)
    }
}

/// It is as unsafe as `poll_slowly`.
#[cold]
#[inline(never)]
unsafe fn poll_as_batch<L: Level>(core: &CqCore) -> Polled<L> {
    let mut batch = heapless::Vec::<L::Completion, 1>::new();
    // SAFETY: the caller's duty is the same.
    unsafe { fill_slowly::<L>(&mut batch, core, 0) }.map(|_| batch.pop())
}
