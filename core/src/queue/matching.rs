//! The general path: matching any CQE with its requests, whose completions go to the backlog.

use super::{Completes, Cqe, FLUSH_ALL, Failure, Poller, Role, SIGNALED, Side, WorkQueue};
use crate::sync::Relaxed;
use crate::types::Completion;
use crate::{Qpn, Source, Ticks};

/// How a request has ended: if well, perhaps with a timestamp.
type Outcome = Result<Option<Ticks>, Failure>;

/// A CQ ring of any family, so that the general path is compiled once.
pub(crate) trait Cqes {
    /// Consumes the oldest CQE and matches it, or returns false if there is none.
    fn match_oldest(&mut self, poller: &mut Poller) -> bool;
}

impl<R: Completes> Cqes for R {
    fn match_oldest(&mut self, poller: &mut Poller) -> bool {
        let Some(outcome) = self.pop(|cqe| poller.match_cqe(cqe)) else { return false };
        match outcome {
            Ok(queue) => queue.into_iter().for_each(WorkQueue::release_matched),
            Err(fault) => _ = poller.fault.get_or_insert(fault),
        }
        true
    }
}

impl Poller {
    /// Returns the queue whose requests the CQE may have ended, or what is wrong with it.
    fn match_cqe<'a, C: Cqe>(
        &mut self,
        cqe: C,
    ) -> Result<Option<&'a WorkQueue>, (&'static str, u32)> {
        let side = match cqe.role() {
            Role::Request(side) => side,
            Role::Terminal { names_a_send } => {
                let queues =
                    [Side::Send, Side::Recv].map(|it| self.look_up(cqe.key(Side::Send), it));
                if let Some(queue) = queues[0].filter(|it| names_a_send && !it.is_flushed.get()) {
                    self.sent(queue, cqe.ahead(queue.oldest(), queue), Ok(None), C::COALESCES);
                }
                queues.into_iter().flatten().for_each(WorkQueue::report_failure);
                return Ok(queues[0]);
            }
            Role::Padding => return Ok(None),
            Role::Nonsense(kind) => return Err(("a malformed completion of type", kind)),
        };
        let (key, xrc) = (cqe.key(side), self.xrc_srq(cqe));
        let queue = xrc.map(|(srq, _)| srq).or_else(|| self.look_up(key, side));
        let queue = queue.ok_or(("a completion for an unknown queue pair", key))?;
        if queue.is_flushed.get() {
            return Ok(None);
        }
        let failure = cqe.failure();
        let flushes = failure.map_or(0, |_| cqe.flushes(queue));
        let ticks = if self.timestamps { cqe.timestamp() } else { None };
        let fits = if side == Side::Send {
            let outcome = failure.map_or(Ok(ticks), Err);
            self.sent(queue, cqe.ahead(queue.oldest(), queue), outcome, C::COALESCES)
        } else {
            let arrival = || cqe.arrival().map(|it| it.at(ticks)).ok_or(Failure::MALFORMED);
            let outcome = failure.map_or_else(arrival, Err);
            let source = if queue.is_datagram { cqe.source() } else { Source::NONE };
            let qpn = xrc.map_or(queue.qpn, |(_, qpn)| qpn);
            self.received(queue, cqe.shared_index(queue), qpn, outcome, source)
        };
        if !fits {
            return Err(("a completion for a request that is not outstanding, on queue pair", key));
        }
        if flushes == FLUSH_ALL {
            self.give_up(queue);
            queue.report_failure();
        } else {
            self.flush(queue, flushes);
        }
        Ok(Some(queue))
    }

    /// Ends the sends up to the one `ahead` after the oldest, unless that has not been posted. All
    /// but that one have succeeded.
    fn sent(&mut self, queue: &WorkQueue, ahead: u32, outcome: Outcome, coalesces: bool) -> bool {
        if queue.posted(queue.oldest().wrapping_add(ahead)).is_none() {
            return false;
        }
        for left in (0..=ahead).rev() {
            let is_signaled = match coalesces {
                true => queue.mark(queue.oldest()).is_some_and(|mark| mark & SIGNALED != 0),
                false => left == 0,
            };
            self.end_oldest(queue, if left == 0 { outcome } else { Ok(None) }, is_signaled);
        }
        true
    }

    /// Ends a queue's oldest request that has had no CQE, or returns false if none has been posted.
    pub(super) fn end_oldest(
        &mut self,
        queue: &WorkQueue,
        outcome: Outcome,
        is_signaled: bool,
    ) -> bool {
        let sequence = queue.oldest();
        let Some(slot) = queue.posted(sequence) else { return false };
        queue.matched.set(sequence.wrapping_add(1));
        // SAFETY: we are the poller, and have just matched the request.
        unsafe {
            if queue.has_holds.load(Relaxed) {
                queue.end_holds(sequence, sequence.wrapping_add(1), outcome.is_ok());
            }
            let wr = slot.wr.with(|wr| *wr);
            let completion = match outcome {
                Err(failure) => wr.failed(queue.qpn, failure),
                Ok(ticks) if is_signaled || self.report_unsignaled => {
                    Completion::new(wr.summary, queue.qpn).at(ticks)
                }
                Ok(_) => return true,
            };
            self.backlog.push(queue, sequence & queue.mask, completion);
        }
        true
    }

    /// Ends the oldest receive, or the one with that index in an SRQ, unless it has not been posted.
    fn received(
        &mut self,
        queue: &WorkQueue,
        mut index: u32,
        qpn: Qpn,
        outcome: Result<Completion, Failure>,
        source: Source,
    ) -> bool {
        let slot = match queue.shared() {
            Some(shared) => shared.claim(index),
            None => {
                let sequence = queue.oldest();
                index = sequence & queue.mask;
                queue.posted(sequence).inspect(|_| queue.matched.set(sequence.wrapping_add(1)))
            }
        };
        let Some(slot) = slot else { return false };
        // SAFETY: we are the poller, and have just matched or claimed the slot.
        unsafe {
            let wr = slot.wr.with(|wr| *wr);
            let completion = match outcome {
                Ok(arrival) => wr.received(qpn, arrival).with_source(source),
                Err(failure) => wr.failed(qpn, failure),
            };
            self.backlog.push(queue, index, completion);
        }
        true
    }
}
