//! The fast poll loop: CQEs of requests that succeeded, for any mix of QPs and SRQs.
//!
//! A run's CQEs go back to the card at once, and only then do the posters get their slots.
//! Otherwise the card could complete a new request into a ring that it still takes for full.

use core::mem::{self, MaybeUninit};
use core::ptr::NonNull;

use super::shared::Claimed;
use super::work_queue::Slot;
use super::{
    Completed, Completes, CqCursor, Cqe, Poller, PostedWr, SIGNALED, Side, WorkQueue, likely,
};
use crate::hal::barrier;
use crate::sync::{Relaxed, Release};
use crate::types::{Completion, Details};

/// The tag of a CQE that has just been found valid.
#[inline(always)]
fn tag_of(cqe: impl Cqe, side: Side) -> u32 {
    barrier::after_ownership();
    cqe.tag(side)
}

/// The slot, if it holds send `sequence`, a good send's CQE is for that, and it yields a completion.
#[inline(always)]
fn sent<C: Cqe>(slot: &Slot, cqe: C, sequence: u32, report_unsignaled: bool) -> Option<&Slot> {
    let slot = slot.holding(sequence)?;
    let mark = C::COALESCES.then(|| slot.link.load(Relaxed));
    let is_reported = report_unsignaled || mark.is_none_or(|mark| mark & SIGNALED != 0);
    let is_for = cqe.is_for(sequence, || mark.unwrap_or_else(|| slot.link.load(Relaxed)));
    (likely(is_for) && likely(is_reported)).then_some(slot)
}

/// # Safety
///
/// The slot's request has been posted, and is matched now.
#[inline(always)]
unsafe fn completed_send(slot: &Slot, details: Details) -> Completed {
    // SAFETY: the request is not before the tail, so the poster leaves it alone.
    let PostedWr { summary, buf } = unsafe { slot.wr.with(|wr| *wr) };
    Completed { completion: Completion::join(summary, details), buf, is_receive: false }
}

impl WorkQueue {
    /// For a good send's CQE that may cover several requests: the first of them that yields a
    /// completion, and whether it is the last.
    #[inline(always)]
    fn first_reported<C: Cqe>(&self, cqe: C, report_unsignaled: bool) -> Option<(u32, bool)> {
        let last = self.oldest().wrapping_add(cqe.ahead(self.oldest(), self));
        self.posted(last)?;
        let mut first = if report_unsignaled || C::COALESCES { self.oldest() } else { last };
        while C::COALESCES && !report_unsignaled && self.mark(first)? & SIGNALED == 0 {
            first = (first != last).then_some(first.wrapping_add(1))?;
        }
        Some((first, first == last))
    }

    /// Finishes the receive that a good receive's CQE is for. `on_match` runs if it is the queue's own.
    #[inline(always)]
    fn receive(
        &self,
        cqe: impl Cqe,
        claimed: &mut Claimed,
        on_match: impl FnOnce(),
    ) -> Option<Completed> {
        let arrival = cqe.arrival()?;
        let slot = match self.shared() {
            Some(shared) => claimed.take(shared, cqe.shared_index(self))?,
            None => {
                let sequence = self.oldest();
                let slot = self.posted(sequence)?;
                self.matched.set(sequence.wrapping_add(1));
                on_match();
                slot
            }
        };
        // SAFETY: the slot has just been matched or claimed.
        let wr = unsafe { slot.wr.with(|wr| *wr) };
        let completed = |completion| Some(Completed { completion, buf: wr.buf, is_receive: true });
        if likely(!self.is_datagram) {
            return completed(wr.received(self.qpn, arrival));
        }
        completed(wr.received(self.qpn, arrival).with_source(cqe.source()))
    }
}

/// A send queue, and what a loop keeps of it in registers.
struct Sends<'a> {
    tag: u32,
    queue: &'a WorkQueue,
    details: Details,
    /// Its oldest request, and that one's slot or the one after the last.
    sequence: u32,
    slot: NonNull<Slot>,
}

/// What a run owes the posters. It is part of the poller, to leave the registers to the loops.
#[derive(Debug)]
pub(super) struct Owed {
    /// The work queues whose requests have been matched, linked through their `next_matched`.
    matched: NonNull<WorkQueue>,
    claimed: Claimed,
}

impl Owed {
    pub const NOTHING: Self = Self { matched: NonNull::dangling(), claimed: Claimed::NONE };

    #[inline(always)]
    fn add(matched: &mut NonNull<WorkQueue>, queue: &WorkQueue) {
        if queue.next_matched.get().is_none() {
            queue.next_matched.set(Some(*matched));
            *matched = queue.into();
        }
    }

    /// Gives each poster its slots.
    #[inline(always)]
    fn pay(&mut self) {
        let mut next = mem::replace(&mut self.matched, Self::NOTHING.matched);
        while next != Self::NOTHING.matched {
            // SAFETY: a queue lives until the poller has forgotten it.
            let queue = unsafe { next.as_ref() };
            // SAFETY: each on the list has a link.
            next = unsafe { queue.next_matched.take().unwrap_unchecked() };
            if !likely(!queue.has_holds.load(Relaxed)) {
                // SAFETY: we are the poller, and the card has reported each of these.
                unsafe { queue.end_holds(queue.tail.load(Relaxed), queue.oldest(), true) };
            }
            queue.tail.store(queue.oldest(), Release);
        }
        self.claimed.release();
    }
}

/// These change nothing and stop before whatever is rare or wrong. For each of them to be sound,
/// there must be no backlog, and `report_unsignaled` must be the poller's own.
impl Poller {
    /// The send queue with that tag, which the good send's CQE at `at` has.
    #[inline(always)]
    unsafe fn sends<'a>(
        &mut self,
        ring: &impl Completes,
        at: CqCursor,
        tag: u32,
    ) -> Option<Sends<'a>> {
        // SAFETY: the caller's duty is the same.
        let queue = self
            .row(tag, Side::Send)
            .or_else(|| unsafe { self.fill_rows(ring, at, Side::Send) })?;
        Owed::add(&mut self.owed.matched, queue);
        let sequence = queue.oldest();
        Some(Sends {
            tag,
            queue,
            details: Details::of(queue.qpn),
            sequence,
            slot: queue.slot(sequence),
        })
    }

    /// Fills the start of `into` with what `convert` makes of completions, and returns how many. It
    /// stops at the end of the ring's run.
    #[inline(always)]
    pub unsafe fn run<R: Completes, T>(
        &mut self,
        ring: &mut R,
        report_unsignaled: bool,
        into: &mut [MaybeUninit<T>],
        convert: impl Fn(Completed) -> T,
    ) -> usize {
        let (first, most) = (into.as_mut_ptr().cast::<T>(), into.len().min(ring.run_len()));
        // A CQE that covers several requests stays for the next turn. `stays` counts such turns.
        let (mut at, mut next, mut stays) = (*ring.cursor(), first, 0);
        // SAFETY: each turn fills one place of `into` and passes at most one of the run, up to `most`.
        let count = unsafe {
            let end = first.add(most);
            // Sends and receives have a loop each, so that each has all the registers.
            'run: while next != end {
                let mut cqe = ring.read(at);
                if cqe.is_good_send() {
                    let tag = tag_of(cqe, Side::Send);
                    let Some(mut sends) = self.sends(ring, at, tag) else { break };
                    while let Some(slot) =
                        sent(sends.slot.as_ref(), cqe, sends.sequence, report_unsignaled)
                    {
                        next.write(convert(completed_send(slot, sends.details)));
                        (sends.sequence, sends.slot) =
                            (sends.sequence.wrapping_add(1), sends.slot.add(1));
                        sends.queue.matched.set(sends.sequence);
                        cqe.release();
                        (next, at) = (next.add(1), ring.next(at));
                        if !likely(next != end) {
                            break 'run;
                        }
                        cqe = ring.read(at);
                        if !likely(cqe.is_good_send()) {
                            continue 'run;
                        }
                        // While the CQEs are for one queue, nothing has to be looked up.
                        let tag = tag_of(cqe, Side::Send);
                        if tag != sends.tag {
                            let Some(others) = self.sends(ring, at, tag) else { break 'run };
                            sends = others;
                        }
                    }
                    let queue = sends.queue;
                    let Some((sequence, is_last)) = queue.first_reported(cqe, report_unsignaled)
                    else {
                        break;
                    };
                    next.write(convert(completed_send(
                        queue.slot(sequence).as_ref(),
                        sends.details,
                    )));
                    queue.matched.set(sequence.wrapping_add(1));
                    next = next.add(1);
                    if is_last {
                        cqe.release();
                        at = ring.next(at);
                    } else {
                        stays += 1;
                    }
                    continue;
                }
                if !cqe.is_good_recv() {
                    break;
                }
                while likely(cqe.is_good_recv()) {
                    let queue = self.row(tag_of(cqe, Side::Recv), Side::Recv);
                    let Some(queue) = queue.or_else(|| self.fill_rows(ring, at, Side::Recv)) else {
                        break 'run;
                    };
                    let Owed { matched, claimed } = &mut self.owed;
                    let Some(completed) = queue.receive(cqe, claimed, || Owed::add(matched, queue))
                    else {
                        break 'run;
                    };
                    next.write(convert(completed));
                    cqe.release();
                    (next, at) = (next.add(1), ring.next(at));
                    if next == end {
                        break 'run;
                    }
                    cqe = ring.read(at);
                }
            }
            next.offset_from_unsigned(first)
        };
        if likely(count != stays) {
            // SAFETY: that many have been passed.
            unsafe { ring.consume(at, (count - stays) as u32) };
        }
        self.owed.pay();
        count
    }

    /// A run of one send. It makes no call, and leaves whatever would need one.
    #[inline(always)]
    pub unsafe fn one_send(
        &mut self,
        ring: &mut impl Completes,
        report_unsignaled: bool,
    ) -> Option<Completed> {
        let cqe = ring.oldest(Cqe::is_good_send)?;
        let queue =
            self.row(cqe.tag(Side::Send), Side::Send).or_else(|| self.fill_row(cqe, Side::Send))?;
        let sequence = queue.oldest();
        // SAFETY: the slots live as long as the queue.
        let slot =
            sent(unsafe { queue.slot(sequence).as_ref() }, cqe, sequence, report_unsignaled)?;
        (likely(!queue.has_holds.load(Relaxed)) && likely(ring.consumes_quickly())).then_some(())?;
        queue.matched.set(sequence.wrapping_add(1));
        // SAFETY: the request is matched now, and it is the oldest CQE.
        let completed =
            unsafe { (completed_send(slot, Details::of(queue.qpn)), ring.consume_oldest(cqe)).0 };
        queue.tail.store(sequence.wrapping_add(1), Release);
        Some(completed)
    }

    /// The same for a receive.
    #[inline(always)]
    pub unsafe fn one_receive(&mut self, ring: &mut impl Completes) -> Option<Completed> {
        let cqe = ring.oldest(Cqe::is_good_recv).filter(|_| likely(ring.consumes_quickly()))?;
        let queue =
            self.row(cqe.tag(Side::Recv), Side::Recv).or_else(|| self.fill_row(cqe, Side::Recv))?;
        let mut claimed = Claimed::NONE;
        let completed = queue.receive(cqe, &mut claimed, || {})?;
        // SAFETY: it is the oldest CQE.
        unsafe { ring.consume_oldest(cqe) };
        queue.tail.store(queue.oldest(), Release);
        claimed.release();
        Some(completed)
    }
}
