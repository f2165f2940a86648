//! Polling for one completion.
//!
//! The caller only takes its turn, and calls a function that is compiled for the CQ's family.

use super::access::{Reader, Turn};
use super::{Cq, CqCore};
use crate::families::CompletionRing;
use crate::families::rings::{Variant, by_ring};
use crate::queue::{Completed, Completes};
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
}

/// # Safety
///
/// The caller has the `Cq` to itself.
#[cold]
#[inline(never)]
unsafe fn poll_slowly<L: Level>(core: &CqCore) -> Polled<L> {
    // SAFETY: the caller's duty is the same, and the ring is polled only if there is no backlog.
    unsafe {
        core.in_slow_turn(|mut turn| match turn.with(|reader| reader.poller.has_backlog()) {
            true => poll_any::<L>(turn),
            false => poll_ring::<L>(turn),
        })
    }
}

/// # Safety
///
/// There is no backlog.
#[inline]
unsafe fn poll_ring<L: Level>(mut turn: Turn<'_>) -> Polled<L> {
    let polls =
        &const { by_ring!(CompletionRing, R => poll_one::<L, R> as unsafe fn(Turn<'_>) -> _) };
    // SAFETY: the function is for this ring, and the caller vouches for the rest.
    unsafe { polls.get(turn.with(|reader| reader.ring.row()))(turn) }
}

/// # Safety
///
/// The ring is an `R`, and there is no backlog.
unsafe fn poll_one<L: Level, R: Completes + Variant<CompletionRing>>(
    mut turn: Turn<'_>,
) -> Polled<L> {
    let mut found = None;
    // SAFETY: the caller's duty is the same, and the CQ is of this level.
    turn.with(|Reader { ring, poller }| unsafe {
        poller.run::<R, true>(R::of(ring), L::SAFE, 1, |completed| found = Some(completed))
    });
    match found {
        Some(completed) => Ok(Some(L::complete(completed))),
        None if turn.with(|reader| reader.is_empty()) => Ok(None),
        None => poll_any::<L>(turn),
    }
}

#[cold]
#[inline(never)]
fn poll_any<L: Level>(mut turn: Turn<'_>) -> Polled<L> {
    let core = turn.0;
    Ok(turn.with(|reader| core.poll_any(reader))?.map(L::complete))
}

impl CqCore {
    /// Polls a queue that another thread may be using, or that may have a backlog. If `poll` finds
    /// nothing on a software card, the card is stepped and it runs again.
    ///
    /// # Safety
    ///
    /// The caller has the `Cq` to itself.
    pub(super) unsafe fn in_slow_turn<R>(
        &self,
        mut poll: impl FnMut(Turn<'_>) -> Result<Option<R>>,
    ) -> Result<Option<R>> {
        let mut idler = self.device.idler();
        loop {
            // SAFETY: the caller's duty is the same.
            let found = unsafe { self.turn() }.map_or(Ok(None), &mut poll)?;
            match idler.take() {
                Some(platform) if found.is_none() => platform.idle(),
                _ => return Ok(found),
            }
        }
    }

    /// Takes the oldest completion, of whatever kind.
    #[inline(never)]
    pub(super) fn poll_any(&self, reader: &mut Reader) -> Result<Option<Completed>> {
        let (poller, ring) = reader.split();
        let polled = poller.poll(ring, &self.signals);
        self.note_backlog(poller);
        polled
    }
}
