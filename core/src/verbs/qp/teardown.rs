//! Emptying, resetting and closing a queue pair, with its completion queues at hand.

use super::lease::SIDES;
use super::{Lease, QueuePair};
use crate::backend::Counted;
use crate::queue::{Completed, Side, WorkQueue};
use crate::sync::Relaxed;
use crate::{CloseError, Cq, Error, Level, Result, Safe, Status, Transport, raw};

/// A queue pair's completion queues: `&mut cq`, or `(&mut send_cq, &mut recv_cq)`.
#[derive(Debug)]
pub struct Cqs<'a, L: Level = Safe>(&'a mut Cq<L>, Option<&'a mut Cq<L>>);

impl<'a, L: Level> From<&'a mut Cq<L>> for Cqs<'a, L> {
    fn from(cq: &'a mut Cq<L>) -> Self {
        Self(cq, None)
    }
}

impl<'a, L: Level> From<(&'a mut Cq<L>, &'a mut Cq<L>)> for Cqs<'a, L> {
    fn from((send, recv): (&'a mut Cq<L>, &'a mut Cq<L>)) -> Self {
        Self(send, Some(recv))
    }
}

impl<L: Level> Cqs<'_, L> {
    fn check(&mut self, lease: &Lease) -> Result<()> {
        SIDES.into_iter().try_for_each(|side| self.of(lease, side).map(drop))
    }

    fn of(&mut self, lease: &Lease, side: Side) -> Result<&mut Cq<L>> {
        [Some(&mut *self.0), self.1.as_deref_mut()]
            .into_iter()
            .flatten()
            .find(|cq| Counted::identity(&cq.core) == lease.cqs[side as usize].owner())
            .ok_or(Error::Invalid("that needs the queue pair's own completion queues"))
    }
}

/// A queue pair that the card has let go of, with its own completion queues. Its queues start again
/// when this is dropped, even by unwinding: a card that is connected again would otherwise take the
/// old receives once more, whose buffers the program has by then.
struct Stopped<'a, 'b, T: Transport, L: Level> {
    qp: &'a mut QueuePair<T, L>,
    cqs: Cqs<'b, L>,
}

impl<T: Transport, L: Level> Stopped<'_, '_, T, L> {
    /// Hands over every completion of one side, and then runs `finish` before any poll can.
    fn empty(&mut self, side: Side, deliver: &mut dyn FnMut(Completed), finish: fn(&WorkQueue)) {
        let lease = &self.qp.send.lease;
        let (queue, Ok(cq)) = (lease.queue(side), self.cqs.of(lease, side)) else { return };
        let mut locked = cq.lock();
        // SAFETY: it is that CQ's queue, the card has stopped it, and we have its poster.
        unsafe {
            locked.with(|reader| reader.collect(&lease.cq(side).signals, queue));
            while let Some(completed) = locked.with(|reader| reader.poller.take(queue)) {
                deliver(completed);
            }
        }
        finish(queue);
    }
}

impl<T: Transport, L: Level> Drop for Stopped<'_, '_, T, L> {
    fn drop(&mut self) {
        // SAFETY: each work queue is emptied and then reset under its CQ's lock. Nothing posts.
        unsafe {
            for side in SIDES {
                self.empty(side, &mut |it| drop(L::complete(it)), |queue| queue.reset());
            }
            self.qp.send.restart();
            self.qp.recv.restart();
        }
    }
}

/// What [`QueuePair::drain`] found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Drained {
    /// The first request that failed for a reason of its own, if it had not been polled yet.
    pub cause: Option<raw::Completion>,
    /// How many requests had succeeded.
    pub succeeded: u32,
    /// How many were flushed. A send among them may have reached the peer all the same.
    pub flushed: u32,
}

impl<T: Transport, L: Level> QueuePair<T, L> {
    /// Stops the queue pair, and hands `each` the completion of every request that has not been
    /// polled: the sends in order, and then the receives. So each buffer comes back exactly once.
    ///
    /// It leaves the queue pair reset, ready to connect again. Other queue pairs' completions stay
    /// in their order. If `each` panics, the buffers that it has not seen return to their pools.
    pub fn drain<'a>(
        &mut self,
        cqs: impl Into<Cqs<'a, L>>,
        mut each: impl FnMut(L::Completion),
    ) -> Result<Drained> {
        let (mut cqs, mut drained) = (cqs.into(), Drained::default());
        let lease = &self.send.lease;
        cqs.check(lease)?;
        let stranded = lease.stop()?;
        let mut deliver = |done| {
            let completion = L::complete(done);
            match completion.as_ref().status() {
                Status::Success => drained.succeeded += 1,
                Status::Flushed => drained.flushed += 1,
                _ => drained.cause = drained.cause.or(Some(*completion.as_ref())),
            }
            each(completion);
        };
        let mut stopped = Stopped { qp: self, cqs };
        SIDES.into_iter().for_each(|side| stopped.empty(side, &mut deliver, |_| {}));
        if stranded.complete(&stopped.qp.send.lease) {
            let mut flush = |mut completed: Completed| {
                completed.completion.summary = completed.completion.summary.failed(Status::Flushed);
                deliver(completed);
            };
            stopped.empty(Side::Recv, &mut flush, |_| {});
        }
        Ok(drained)
    }

    /// Stops the queue pair and forgets its requests, whose buffers return to their pools. It can
    /// then connect again; [`init`](crate::QpControl::init) lets it take receives before that.
    pub fn reset<'a>(&mut self, cqs: impl Into<Cqs<'a, L>>) -> Result<()> {
        self.drain(cqs, drop).map(drop)
    }

    /// Destroys the queue pair at once, and reports what dropping it would not. One that comes
    /// back may have been reset.
    #[allow(clippy::result_large_err, reason = "the handle comes back")]
    pub fn close<'a>(self, cqs: impl Into<Cqs<'a, L>>) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            let (mut cqs, lease) = (cqs.into(), &this.send.lease);
            cqs.check(lease)?;
            lease.machine.detach_all()?;
            lease.stop_for_good()?;
            this.reset(Cqs(&mut *cqs.0, cqs.1.as_deref_mut()))?;
            let lease = &this.send.lease;
            lease.release_windows();
            // Another thread may be given the number as soon as the card frees it.
            if lease.is_in_table.swap(false, Relaxed) {
                for side in SIDES {
                    // SAFETY: the work queue was in the table, and has been stopped.
                    cqs.of(lease, side)?
                        .lock()
                        .with(|reader| unsafe { lease.leave_cq(reader, side) });
                }
            }
            lease.machine.object.close().or_else(|error| lease.enter_table().and(Err(error)))
        })
    }
}
