//! Completion events, and waiting without spinning.

use core::time::Duration;

use super::{Cq, CqHandle};
use crate::backend::Deadline;
use crate::sync::{Relaxed, SeqCst};
use crate::{Error, Level, Notify, Result};

/// How often a wait looks at a queue that has no events.
const POLL_INTERVAL: Duration = Duration::from_micros(20);

impl<L: Level> CqHandle<L> {
    /// Sleeps until an event may have come, or for up to `timeout`.
    pub(crate) fn sleep(&self, timeout: Duration) -> Result<()> {
        self.core.object.wait(timeout)
    }
}

impl<L: Level> Cq<L> {
    /// Asks for one event. A completion that came before this call may raise none, so poll again
    /// before sleeping.
    pub fn arm(&mut self, notify: Notify) -> Result<()> {
        if !self.has_events {
            return Err(Error::Invalid("this completion queue was created without events"));
        }
        self.arm_for(notify, true);
        Ok(())
    }

    /// `is_watched` says that the program, and not a wait, will take the event.
    pub(super) fn arm_for(&mut self, notify: Notify, is_watched: bool) {
        let core = &self.handle.core;
        core.object.watch(is_watched);
        core.signals.arm();
        // SAFETY: the queue is borrowed exclusively.
        unsafe { core.arm(notify) };
    }

    /// Takes the events that have come, and tells whether there was one. It does not block. The
    /// queue must then be armed again.
    pub fn take_event(&mut self) -> Result<bool> {
        let events = self.handle.core.object.take_events()?;
        self.handle.core.access.events.fetch_add(events, Relaxed);
        let has_come = events != 0 || self.handle.core.signals.is_armed() && self.has_flushes();
        if has_come {
            self.handle.core.signals.disarm();
        }
        self.handle.core.takes.fetch_add(1, SeqCst);
        self.handle.core.waiters.wake_after_seq_cst();
        Ok(has_come)
    }

    /// Whether a request may wait to be flushed in software. It does not wait for another thread.
    fn has_flushes(&mut self) -> bool {
        let core = &self.handle.core;
        // SAFETY: the queue is borrowed exclusively.
        core.may_have_flushes()
            && unsafe { core.try_turn() }
                .is_none_or(|mut turn| turn.with(|it| it.poller.has_flushes()))
    }

    /// Sleeps until the event that [`arm`](Self::arm) asked for, and takes it.
    pub fn wait_for_event(&mut self, timeout: Duration) -> Result<()> {
        let mut deadline = Deadline::after(self.device().services().clock, timeout);
        loop {
            let left = deadline.remaining("a completion event");
            if self.take_event()? {
                return Ok(());
            }
            deadline.sleep(left?, |left| self.sleep(left))?;
        }
    }

    fn sleep(&self, timeout: Duration) -> Result<()> {
        self.handle.sleep(self.device().before_sleep(timeout))
    }

    /// Takes the oldest completion, and sleeps up to `timeout` for one. No wake-up is lost: it
    /// polls, arms, and polls again before it sleeps.
    pub fn wait(&mut self, timeout: Duration) -> Result<L::Completion> {
        if let Some(completion) = self.poll()? {
            return Ok(completion);
        }
        let clock = self.device().services().clock;
        let mut deadline = Deadline::after(clock, timeout);
        loop {
            let left = deadline.remaining(match self.handle.core.has_unsignaled.load(Relaxed) {
                true => {
                    "a completion (an unsignalled send yields one only behind a signalled send)"
                }
                false => "a completion",
            });
            // Completions that came before a failure are still delivered.
            let health = self.take_event();
            if self.has_events && health.is_ok() {
                self.arm_for(Notify::Any, false);
            }
            if let Some(completion) = self.poll()? {
                return Ok(completion);
            }
            health?;
            if self.has_events {
                deadline.sleep(left?, |left| self.sleep(left))?;
            } else {
                clock.pause(left?.min(POLL_INTERVAL));
            }
        }
    }

    /// A file descriptor that is readable while an event may be waiting, where there are such.
    #[doc(hidden)]
    pub fn descriptor(&self) -> Result<Option<i32>> {
        self.handle.core.object.descriptor()
    }
}
