//! Awaiting a completion, or the room that polling one makes in its work queue.

use core::time::Duration;

use super::access::{AWAITED, FENCED};
use super::{Cq, CqCore, CqHandle};
use crate::backend::Counted;
use crate::queue::Side;
use crate::sync::{AcqRel, Acquire, Release, SeqCst, fence};
use crate::verbs::qp::Lease;
use crate::{Error, Level, Notify, Result};

/// Says, as it is dropped, that no future will take the CQ's event.
struct Watch<'a, L: Level>(&'a mut Cq<L>);

impl<L: Level> Drop for Watch<'_, L> {
    fn drop(&mut self) {
        self.0.handle.core.object.watch(false);
    }
}

impl<L: Level> Cq<L> {
    /// Takes the oldest completion, once there is one. It is taken only as the future ends, so
    /// dropping the future loses nothing. The device's [`Reactor`](crate::Reactor) wakes it.
    pub async fn next(&mut self) -> Result<L::Completion> {
        if let Some(completion) = self.poll()? {
            return Ok(completion);
        }
        let Watch(cq) = &mut Watch(self);
        loop {
            // Completions that came before a failure are still delivered.
            let health = cq.take_event();
            let sleeps = cq.has_events && health.is_ok() && cq.device().tasks().is_attended();
            if sleeps {
                cq.arm_for(Notify::Any, true);
            }
            if let Some(completion) = cq.poll()? {
                return Ok(completion);
            }
            health?;
            let core = cq.handle.core.clone();
            match sleeps {
                true => cq.device().until(move || core.has_event()).await,
                false => cq.device().poll_again().await,
            }
        }
    }

    /// As [`Device::mirror_events`](crate::Device::mirror_events), unless the queue has no events.
    #[doc(hidden)]
    pub fn mirror_events<S: Fn(bool) + Send>(
        &self,
        show: S,
    ) -> Option<impl Future<Output = ()> + Send + use<L, S>> {
        let CqHandle { core, .. } = self.handle();
        self.has_events.then_some(async move {
            while core.device.tasks().is_attended() {
                let (takes, has_event, cq) =
                    (core.takes.load(Acquire), core.has_event(), core.clone());
                show(has_event);
                match has_event {
                    true => core.waiters.until(move || cq.takes.load(Acquire) != takes).await,
                    false => core.device.until(move || cq.has_event()).await,
                }
            }
            show(true);
        })
    }
}

impl CqCore {
    /// Whether [`Cq::take_event`] may have anything to say.
    fn has_event(&self) -> bool {
        self.object.has_events() || self.signals.is_armed() && self.may_have_flushes()
    }

    /// Has every poll from now on wake those that wait for room. It returns false if one that is
    /// under way may neither do that nor have ended.
    fn await_polls(&self) -> bool {
        if self.wakes_posters.load(Acquire) {
            return true;
        }
        let before = self.signals.attention.fetch_or(AWAITED, AcqRel);
        fence(SeqCst);
        if before & FENCED == 0 && !self.device.cpu_fence().is_some_and(|fence| fence.run()) {
            return false;
        }
        while self.access.has_turn.load(Acquire) {
            self.device.clock().pause(Duration::from_micros(1));
        }
        self.wakes_posters.store(true, Release);
        true
    }
}

impl Lease {
    /// Waits until a work queue has `room`, which only polling its CQ makes.
    pub(in crate::verbs) async fn until_room(
        &self,
        side: Side,
        room: impl Fn() -> u32,
    ) -> Result<()> {
        let (queue, cq): (_, &CqCore) = (self.queue(side), self.cq(side));
        if queue.depth == 0 {
            return Err(Error::QueueFull { depth: 0 });
        }
        loop {
            let tail = queue.tail();
            if room() != 0 {
                return Ok(());
            }
            let qp: Counted<_> = self.core();
            match cq.await_polls() {
                true => cq.waiters.until(move || qp.queue(side).tail() != tail).await,
                false => cq.device.poll_again().await,
            }
        }
    }
}
