//! Polling for one completion.
//!
//! Only the look at an empty ring is inlined into the caller. Each family then has a function of
//! its own for what is common, which makes no call and so keeps all in registers.

use super::Cq;
use crate::family::dispatch;
use crate::queue::{Completes, Entry, Poller, likely};
use crate::{Level, Result};

impl<L: Level> Cq<L> {
    /// Takes the oldest completion, if there is one.
    ///
    /// A request that failed is a completion too: see its status. An error here means that the
    /// card wrote an entry that fits no request. That entry is skipped, and polling can go on.
    #[cfg_attr(optimised, inline(always))]
    pub fn poll(&mut self) -> Result<Option<L::Completion>> {
        if cfg!(smallest) || !likely(self.handle.core.retired.is_quiet()) {
            return self.poll_slowly();
        }
        dispatch!(CompletionRing, &mut self.ring, ring => match ring.peek() {
            Some(entry) => take::<L, _>(&mut self.poller, ring, entry),
            None => Ok(None),
        })
    }

    /// Polls a queue that may have dropped queue pairs to finish with, requests to flush, or a
    /// software card to step.
    #[cold]
    #[inline(never)]
    pub(super) fn poll_slowly(&mut self) -> Result<Option<L::Completion>> {
        if let Some(platform) = self.device().idler()
            && dispatch!(CompletionRing, &self.ring, ring => ring.peek().is_none())
        {
            platform.idle();
        }
        self.acknowledge();
        dispatch!(CompletionRing, &mut self.ring, ring => match ring.peek() {
            _ if cfg!(smallest) || self.poller.is_flushing() => take_rare::<L>(&mut self.poller, ring),
            Some(entry) => take::<L, _>(&mut self.poller, ring, entry),
            None => Ok(None),
        })
    }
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
