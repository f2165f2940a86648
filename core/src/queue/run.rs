//! The fast poll loop: CQEs of requests that succeeded, for any mix of QPs and SRQs.
//!
//! A run's CQEs go back to the card at once, and only then do the posters get their slots.
//! Otherwise the card could complete a new request into a ring that it still takes for full.

use core::ptr::NonNull;

use super::shared::Claimed;
use super::work_queue::Slot;
use super::{Completed, Completes, Cqe, Poller, PostedWr, SIGNALED, Side, WorkQueue, likely};
use crate::hal::barrier;
use crate::sync::{Relaxed, Release};
use crate::types::Completion;

/// The work queues whose requests a run has matched, linked through their `next_matched`.
struct Matched {
    newest: NonNull<WorkQueue>,
    count: usize,
}

impl Matched {
    /// Takes the request in `slot`, whose number is `sequence`, and passes those before it.
    #[inline(always)]
    fn take<const ONE: bool>(&mut self, queue: &WorkQueue, slot: &Slot, sequence: u32) -> PostedWr {
        if ONE || queue.matched.get() == queue.tail.load(Relaxed) {
            if !ONE {
                queue.next_matched.set(self.newest);
            }
            (self.newest, self.count) = (queue.into(), self.count + 1);
        }
        queue.matched.set(sequence.wrapping_add(1));
        // SAFETY: the request has been posted, and is not before the tail.
        unsafe { slot.wr.with(|wr| *wr) }
    }

    #[inline(always)]
    fn release<const ONE: bool>(mut self) {
        for _ in 0..self.count {
            // SAFETY: that many are linked, and each lives until the poller has forgotten it.
            let queue = unsafe { self.newest.as_ref() };
            if !ONE && !likely(!queue.has_holds.load(Relaxed)) {
                // SAFETY: we are the poller, and the card has reported each of these.
                unsafe { queue.end_holds(queue.tail.load(Relaxed), queue.matched.get(), true) };
            }
            queue.tail.store(queue.matched.get(), Release);
            self.newest = queue.next_matched.get();
        }
    }
}

/// For a good send's CQE that may cover several requests: the first of them that yields a
/// completion, and whether it is the last.
#[inline(always)]
fn first_reported<C: Cqe>(
    cqe: C,
    queue: &WorkQueue,
    report_unsignaled: bool,
) -> Option<(u32, bool)> {
    let oldest = queue.matched.get();
    let last = oldest.wrapping_add(cqe.ahead(oldest, queue));
    queue.posted(last)?;
    let mut first = if report_unsignaled || C::COALESCES { oldest } else { last };
    while C::COALESCES && !report_unsignaled && queue.mark(first)? & SIGNALED == 0 {
        first = (first != last).then_some(first.wrapping_add(1))?;
    }
    Some((first, first == last))
}

impl Poller {
    /// Hands up to `most` completions to `put`, and returns how many. It stops at an empty place,
    /// at the end of the ring's run, and before anything that is rare or wrong.
    ///
    /// With `ONE` it makes no call, and leaves whatever would need one.
    ///
    /// # Safety
    ///
    /// There is no backlog, `report_unsignaled` is the poller's own, and with `ONE`, `most` is 1.
    #[inline(always)]
    pub unsafe fn run<R: Completes, const ONE: bool>(
        &mut self,
        ring: &mut R,
        report_unsignaled: bool,
        most: usize,
        mut put: impl FnMut(Completed),
    ) -> usize {
        let most = if ONE { ring.consumes_quickly().into() } else { most.min(ring.run_len()) };
        let mut matched = Matched { newest: NonNull::dangling(), count: 0 };
        let (mut at, mut claimed) = (*ring.cursor(), Claimed::NONE);
        // A CQE that covers several requests stays for the next turn of the loop.
        let (mut count, mut stays) = (0, 0);
        while count != most {
            // SAFETY: no more places have been passed than completions made, and those fit the run.
            let cqe = unsafe { ring.read(at) };
            if cqe.is_good_send() {
                barrier::after_ownership();
                let Some(queue) = self.find(cqe, Side::Send) else { break };
                let (mut sequence, mut is_last) = (queue.matched.get(), true);
                let Some(mut slot) = queue.posted(sequence) else { break };
                let mark = || slot.link.load(Relaxed);
                let is_reported = report_unsignaled || !R::Cqe::COALESCES || mark() & SIGNALED != 0;
                if !likely(cqe.is_for(sequence, mark)) || !likely(is_reported) {
                    let Some(first) = first_reported(cqe, queue, report_unsignaled) else { break };
                    (sequence, is_last) = first;
                    // SAFETY: the slots live as long as the queue.
                    slot = unsafe { queue.slot(sequence).as_ref() };
                }
                if ONE && !likely(!queue.has_holds.load(Relaxed)) {
                    break;
                }
                let PostedWr { summary, buf } = matched.take::<ONE>(queue, slot, sequence);
                let completion = Completion::new(summary, queue.qpn);
                put(Completed { completion, buf, is_receive: false });
                if !is_last {
                    (count, stays) = (count + 1, stays + 1);
                    continue;
                }
            } else if likely(cqe.is_good_recv()) {
                barrier::after_ownership();
                let Some(queue) = self.find(cqe, Side::Recv) else { break };
                let Some(arrival) = cqe.arrival() else { break };
                let wr = if let Some(shared) = queue.shared() {
                    let Some(wr) = claimed.take(shared, cqe.shared_index(queue)) else { break };
                    wr
                } else {
                    let sequence = queue.matched.get();
                    let Some(slot) = queue.posted(sequence) else { break };
                    matched.take::<ONE>(queue, slot, sequence)
                };
                let source = if queue.is_datagram { Some(cqe.source()) } else { None };
                let completion = wr.received(queue.qpn, arrival, source);
                put(Completed { completion, buf: wr.buf, is_receive: true });
            } else {
                break;
            }
            // SAFETY: there was a CQE there.
            unsafe { ring.pass(&mut at) };
            count += 1;
        }
        if likely(count != stays) {
            // SAFETY: that many have been passed.
            unsafe { ring.consume(at, (count - stays) as u32) };
        }
        matched.release::<ONE>();
        claimed.release();
        count
    }
}
