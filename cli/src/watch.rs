//! Waiting for a card, with an eye on the clock and on the peer.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bareverbs::{Completion, Cq, Device, Error, Event, Notify};

use crate::failure;
use crate::link::{Link, gave_up};
use crate::site::Site;

/// Polls between two looks at the clock. Traffic that flows makes no system call.
const POLLS: u32 = 4096;
/// How long it must be quiet before anyone asks why.
const QUIET: Duration = Duration::from_millis(100);

/// Ends a wait when the peer hangs up, the card fails or the time is up.
#[derive(Debug)]
pub struct Watch {
    device: Device,
    timeout: Duration,
    /// The first event that ends a run.
    alarm: Option<Event>,
    /// The connection to the peer, if it is kept open.
    pub link: Option<Link>,
}

impl Watch {
    pub fn new(site: &Site<'_>) -> Self {
        Self { device: site.device().clone(), timeout: site.timeout(), alarm: None, link: None }
    }

    /// The failure that the card has reported by an event, if any.
    fn alarm(&mut self) -> Result<Option<anyhow::Error>> {
        while self.alarm.is_none()
            && let Some(event) = self.device.next_event()?
        {
            self.alarm = failure::of_event(event).map(|_| event);
        }
        Ok(self.alarm.and_then(failure::of_event))
    }

    /// The same, after a request has failed. The event may come a moment after the completion.
    pub fn await_alarm(&mut self) -> Option<anyhow::Error> {
        let start = Instant::now();
        loop {
            match self.alarm() {
                Ok(None) if start.elapsed() < QUIET => thread::sleep(QUIET / 10),
                alarm => return alarm.unwrap_or_else(Some),
            }
        }
    }

    /// Spins on `poll` until it has `what`.
    pub fn spin<T>(
        &mut self,
        what: &str,
        mut poll: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        self.until(what, || (0..POLLS).find_map(|_| poll().transpose()).transpose())
    }

    /// Sleeps until an armed queue raises its event, arms it again, and takes one completion.
    ///
    /// Unlike [`Cq::wait`] it never polls first, so that it fails if events do not work.
    pub fn sleep(&mut self, what: &str, cq: &mut Cq) -> Result<Completion> {
        self.until(what, || match cq.wait_for_event(QUIET) {
            Err(Error::Timeout { .. }) => Ok(None),
            event => Ok(event.and_then(|()| cq.arm(Notify::Any)).and_then(|()| cq.poll())?),
        })
    }

    fn until<T>(
        &mut self,
        what: &str,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let (mut start, mut next_look) = (None, QUIET);
        loop {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited >= next_look {
                next_look = waited + QUIET;
                // A queue pair with a shared receive queue fails with no completion at all.
                if let Some(alarm) = self.alarm()? {
                    return attempt()?.ok_or(alarm);
                }
                self.link.as_mut().map_or(Ok(()), |link| link.check(what))?;
                ensure!(waited < self.timeout, gave_up(what, self.timeout));
            }
        }
    }
}
