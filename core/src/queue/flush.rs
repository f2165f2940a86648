//! Flushing in software.
//!
//! After an error, some cards write no CQEs for the remaining requests. The poller creates those
//! flush completions itself. A failed queue costs a poll nothing once it has been flushed, because
//! its poster [reports](super::signals) each later request.

use core::ptr;

use super::{Cqes, Failure, Poller, Signals, WorkQueue};

impl Poller {
    /// Flushes up to `count` of a queue's requests, oldest first. An SRQ's receives never are.
    pub(super) fn flush(&mut self, queue: &WorkQueue, count: u32) {
        for _ in 0..count.min(queue.depth) {
            if !self.end_oldest(queue, Err(Failure::FLUSHED), true) {
                break;
            }
            self.has_flushed = true;
        }
    }

    /// Ignores the card's CQEs for a queue from now on, unless it receives from an SRQ.
    pub(super) fn give_up(&mut self, queue: &WorkQueue) {
        queue.is_flushed.set(queue.shared().is_none());
        self.forget(queue);
    }

    /// Flushes the queues that have reported a failure. `leaving` is one that must not stay listed.
    pub fn flush_failed(
        &mut self,
        ring: &mut dyn Cqes,
        signals: &Signals,
        leaving: Option<&WorkQueue>,
    ) {
        let mut unsure = None;
        while let Some(failed) = signals.take_failed() {
            // The ring may still hold their successes. It may add queues to the list, too.
            if failed.clone().any(|queue| !queue.is_flushed.get()) {
                self.empty_ring(ring);
            }
            let is_sure = signals.watch_posts(failed.clone());
            for queue in failed {
                // A request that this misses may not be reported, so each poll has to look again.
                if !is_sure && leaving.is_none_or(|leaving| !ptr::eq(leaving, queue)) {
                    unsure = Some(queue.failure.keep_listed(queue, unsure));
                } else {
                    queue.failure.unlist();
                }
                self.give_up(queue);
                self.flush(queue, u32::MAX);
            }
        }
        unsure.into_iter().flatten().for_each(|queue| signals.list(queue));
    }
}
