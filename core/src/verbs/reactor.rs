//! What wakes the futures that wait for a card.

use core::future::poll_fn;
use core::task::{Poll, Waker};
use core::time::Duration;

use crate::sync::{AcqRel, Acquire, AtomicBool, AtomicU32, Condition, Release, Waiters};
use crate::{Device, Error, Event, Result};

/// How much of a software card's time passes each time that a future with no reactor is polled.
const STEP: Duration = Duration::from_micros(20);
/// A connection manager's timer may be started by another thread, while the reactor sleeps.
const MANAGER_INTERVAL: Duration = Duration::from_millis(20);

/// A device's waiting futures.
pub(super) struct Tasks {
    has_reactor: AtomicBool,
    /// It has one, and its card has not failed.
    is_attended: AtomicBool,
    /// Those that wait for an event. Each turn looks at them.
    watching: Waiters,
    /// Those that the connection manager wakes. They need only hear that the reactor has gone.
    connecting: Waiters,
    may_have_event: AtomicBool,
    /// How often the program has asked for an asynchronous event.
    pub takes: AtomicU32,
}

impl Tasks {
    pub fn new() -> Self {
        Self {
            has_reactor: AtomicBool::new(false),
            is_attended: AtomicBool::new(false),
            watching: Waiters::new(),
            connecting: Waiters::new(),
            may_have_event: AtomicBool::new(false),
            takes: AtomicU32::new(0),
        }
    }

    pub fn is_attended(&self) -> bool {
        self.is_attended.load(Acquire)
    }

    pub fn note_take(&self) {
        self.takes.fetch_add(1, AcqRel);
        self.watching.wake();
    }

    fn abandon(&self) {
        self.is_attended.store(false, Release);
        self.watching.wake();
        self.connecting.wake();
    }
}

/// Wakes a device's futures when its card has news, and does the work of [`Device::service`].
///
/// Without one, a future that waits for the card asks its executor to poll it again at once. That
/// is correct, and keeps a CPU busy. On Linux, `bareverbs_linux::Background` runs one on a thread.
/// On a board it is a task:
///
/// ```no_run
/// # async fn interrupt_or_timeout(_: core::time::Duration) {}
/// async fn react(device: bareverbs::Device) -> bareverbs::Result<()> {
///     let mut reactor = device.reactor()?;
///     loop {
///         let time = reactor.turn()?;
///         // An interrupt that has come since the last call must end this at once.
///         interrupt_or_timeout(time).await;
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Reactor(Device);

impl Reactor {
    /// Wakes the futures that can go on, without blocking. Call it again after the card's next
    /// interrupt, or after the time that it returns. Where there is no interrupt, call it as often
    /// as your latency needs.
    pub fn turn(&mut self) -> Result<Duration> {
        let (device, tasks) = (&self.0, self.0.tasks());
        let (control, manager) = (device.control(), device.started_manager());
        let outcome = control.service().and_then(|()| {
            let idle = manager.map(|it| it.service().map(|idle| idle.min(MANAGER_INTERVAL)));
            Ok(idle.transpose()?.unwrap_or(Duration::MAX).min(control.watch_interval()))
        });
        if device.has_event() {
            tasks.may_have_event.store(true, Release);
        }
        match outcome {
            Err(Error::DeviceGone | Error::Unstoppable) => tasks.abandon(),
            _ => tasks.watching.wake(),
        }
        outcome
    }

    /// Takes a [`turn`](Self::turn), and then blocks until the next is due or `timeout` has passed.
    pub fn turn_and_sleep(&mut self, timeout: Duration) -> Result<()> {
        let time = self.turn()?.min(timeout);
        if !time.is_zero() {
            self.0.control().sleep(time);
        }
        Ok(())
    }
}

impl Drop for Reactor {
    fn drop(&mut self) {
        self.0.tasks().abandon();
        self.0.tasks().has_reactor.store(false, Release);
    }
}

impl Device {
    /// Makes the device's [`Reactor`]. It has one at a time.
    pub fn reactor(&self) -> Result<Reactor> {
        if self.tasks().has_reactor.swap(true, Acquire) {
            return Err(Error::InUse("device's reactor"));
        }
        self.tasks().is_attended.store(true, Release);
        Ok(Reactor(self.clone()))
    }

    /// Takes the oldest asynchronous event, once there is one. Dropping the future loses none.
    pub async fn event(&self) -> Result<Event> {
        let tasks = self.tasks();
        loop {
            tasks.may_have_event.swap(false, AcqRel);
            if let Some(outcome) = self.next_event().transpose() {
                // Another task may want the next.
                tasks.may_have_event.store(true, Release);
                tasks.watching.wake();
                return outcome;
            }
            let device = self.clone();
            self.until(move || device.tasks().may_have_event.load(Acquire)).await;
        }
    }

    /// Calls `show` with whether an event may be waiting, each time that may have changed or one
    /// has been asked for. It ends when the card fails or the reactor goes.
    #[doc(hidden)]
    pub async fn mirror_events(self, show: impl Fn(bool)) {
        let tasks = self.tasks();
        while tasks.is_attended() {
            tasks.may_have_event.swap(false, AcqRel);
            let (takes, has_event, device) =
                (tasks.takes.load(Acquire), self.has_event(), self.clone());
            show(has_event);
            self.until(move || match has_event {
                true => device.tasks().takes.load(Acquire) != takes,
                false => device.tasks().may_have_event.load(Acquire),
            })
            .await;
        }
        show(true);
    }

    fn has_event(&self) -> bool {
        self.control().has_event() || self.started_manager().is_some_and(|it| it.has_ended())
    }

    /// Waits until a turn finds that `is_ready` holds. It may end sooner.
    pub(super) async fn until(&self, is_ready: impl Condition) {
        if !self.tasks().is_attended() {
            return self.poll_again().await;
        }
        let device = self.clone();
        self.tasks().watching.until(move || is_ready() || !device.tasks().is_attended()).await;
    }

    /// Calls `attempt` until it gives a value. It leaves the waker with the connection manager.
    pub(crate) async fn until_connecting<T>(
        &self,
        mut attempt: impl FnMut(&Waker) -> Option<T>,
    ) -> T {
        loop {
            let device = self.clone();
            let is_abandoned = move || !device.tasks().is_attended();
            let found = self.tasks().connecting.wait_for(is_abandoned, |is_abandoned, waker| {
                attempt(waker).map(Some).or_else(|| is_abandoned().then_some(None))
            });
            match found.await {
                Some(found) => return found,
                None => self.poll_again().await,
            }
        }
    }

    /// Does a reactor's work once, and lets the other tasks run.
    pub(super) async fn poll_again(&self) {
        // A card that has failed says so to the caller's next attempt.
        _ = self.service();
        if self.idler().is_some() {
            self.clock().pause(STEP);
        }
        let mut has_yielded = false;
        poll_fn(|context| {
            if core::mem::replace(&mut has_yielded, true) {
                return Poll::Ready(());
            }
            context.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}
