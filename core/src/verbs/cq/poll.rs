//! Polling for one completion.
//!
//! Only the look at an empty ring is inlined into the caller. Each family then has a function of
//! its own for what is common, which makes no call and so keeps all in registers.

use super::{Cq, Reader};
use crate::families::dispatch;
use crate::queue::{Completes, Entry, Poller};
use crate::{Level, Result};

impl<L: Level> Cq<L> {
    /// Takes the oldest completion, if there is one.
    ///
    /// A request that failed is a completion too: see its status. An error here means that the
    /// card wrote an entry that fits no request. That entry is skipped, and polling can go on.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<L::Completion>> {
        if let Some(mut turn) = unsafe { self.handle.core.quick_turn() } {
            return turn.with(
                #[inline]
                |Reader { ring, poller }| {
                    dispatch!(CompletionRing, ring, ring => match ring.peek() {
                        Some(entry) => take::<L, _>(poller, ring, entry),
                        None => Ok(None),
                    })
                },
            );
        }
        self.poll_slowly()
    }

    /// Polls a queue that another thread may be using, that may have requests to flush, or whose
    /// software card has to be stepped.
    #[cold]
    #[inline(never)]
    pub(super) fn poll_slowly(&mut self) -> Result<Option<L::Completion>> {
        self.idle();
        // SAFETY: the queue is borrowed exclusively.
        unsafe { self.handle.core.turn() }.map_or(Ok(None), |mut turn| turn.with(take_any::<L>))
    }

    /// Steps a software card, if the ring is empty.
    pub(super) fn idle(&mut self) {
        let is_empty = |reader: &mut Reader| dispatch!(CompletionRing, &reader.ring, ring => ring.peek().is_none());
        let Some(platform) = self.device().idler() else { return };
        // SAFETY: the queue is borrowed exclusively.
        if unsafe { self.handle.core.turn() }.is_some_and(|mut turn| turn.with(is_empty)) {
            platform.idle();
        }
    }
}

/// Takes the oldest completion, of whatever kind.
pub(super) fn take_any<L: Level>(
    Reader { ring, poller }: &mut Reader,
) -> Result<Option<L::Completion>> {
    dispatch!(CompletionRing, ring, ring => match ring.peek() {
        _ if poller.is_flushing() => take_rare::<L>(poller, ring),
        Some(entry) => take::<L, _>(poller, ring, entry),
        None => Ok(None),
    })
}

#[inline(never)]
fn take<L: Level, R: Completes>(
    poller: &mut Poller,
    ring: &mut R,
    entry: R::Entry,
) -> Result<Option<L::Completion>> {
    match poller.run(entry).and_then(|run| run.one(L::SAFE, ring, entry)) {
        Some(done) => Ok(Some(L::complete(done))),
        None => take_other::<L, R>(poller, ring, entry),
    }
}

#[inline(never)]
fn take_other<L: Level, R: Completes>(
    poller: &mut Poller,
    ring: &mut R,
    entry: R::Entry,
) -> Result<Option<L::Completion>> {
    let done = if entry.is_good_send() {
        poller.quick_send(L::SAFE, ring, entry)
    } else {
        poller.quick_receive(ring, entry)
    };
    match done {
        Some(done) => Ok(Some(L::complete(done))),
        None => take_rare::<L>(poller, ring),
    }
}

#[cold]
#[inline(never)]
fn take_rare<L: Level>(
    poller: &mut Poller,
    ring: &mut impl Completes,
) -> Result<Option<L::Completion>> {
    Ok(poller.poll(L::SAFE, ring)?.map(L::complete))
}
