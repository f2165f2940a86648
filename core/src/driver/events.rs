//! Where events wait between the card's queue and whoever wants them.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;

use heapless::Deque;

use crate::backend::{Allocator, Private};
use crate::hal::Platform;
use crate::{Error, Event, Result};

/// Lets one thread at a time wait for a card's interrupt, which would wake only one.
#[derive(Default)]
pub struct Listener(AtomicBool);

impl Listener {
    /// The longest sleep. A card that fails or is removed sends no interrupt to say so.
    const WATCH_INTERVAL: Duration = Duration::from_millis(100);
    /// How often a thread looks for its event while another has the interrupt.
    const FOLLOW_INTERVAL: Duration = Duration::from_micros(100);

    /// Sleeps for up to `timeout`. The thread that had the interrupt then runs `drain`.
    pub fn sleep(&self, platform: &dyn Platform, timeout: Duration, drain: impl FnOnce()) {
        if self.0.swap(true, Acquire) {
            return platform.clock().pause(timeout.min(Self::FOLLOW_INTERVAL));
        }
        platform.wait_for_interrupt(timeout.min(Self::WATCH_INTERVAL));
        self.0.store(false, Release);
        drain();
    }
}

/// Asynchronous events that have not been taken yet.
#[derive(Default)]
pub struct Backlog {
    events: Deque<Event, { Self::CAPACITY + 1 }>,
    told_fatal: bool,
}

impl Backlog {
    /// How many events wait before [`Event::Overflow`] stands for the rest.
    const CAPACITY: usize = 64;

    pub fn push(&mut self, event: Event) {
        let event = if self.events.len() < Self::CAPACITY { event } else { Event::Overflow };
        if event != Event::Overflow || self.events.back() != Some(&event) {
            _ = self.events.push_back(event);
        }
    }

    /// The oldest event. After the last of a card whose `health` is bad comes one
    /// [`Event::DeviceFatal`], and then the error.
    pub fn pop(&mut self, health: Result<()>) -> Result<Option<Event>> {
        match (self.events.pop_front(), health) {
            (None, Err(error)) if self.told_fatal => Err(error),
            (None, Err(_)) => {
                self.told_fatal = true;
                Ok(Some(Event::DeviceFatal))
            }
            (event, _) => Ok(event),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }
}

/// For each queue of one kind, the events that have not been taken yet.
pub struct Tallies {
    first: u32,
    counts: Private<[AtomicU32]>,
}

impl Tallies {
    /// The bit of a count that says that the queue has failed.
    const FAILED: u32 = 1 << 31;

    /// The private memory that `count` queues take.
    pub const fn bytes(count: u32) -> usize {
        count as usize * size_of::<AtomicU32>()
    }

    /// For `count` queues, numbered from `first`.
    pub fn new(private: Allocator, first: u32, count: u32) -> Result<Self> {
        Ok(Self { first, counts: private.slice(count as usize, |_| AtomicU32::new(0))? })
    }

    fn of(&self, queue: u32) -> Option<&AtomicU32> {
        self.counts.get(queue.wrapping_sub(self.first) as usize)
    }

    /// Takes note of an event.
    pub fn count(&self, queue: u32) {
        if let Some(count) = self.of(queue).filter(|count| count.load(Acquire) < Self::FAILED - 1) {
            count.fetch_add(1, Release);
        }
    }

    /// Takes note that a queue has failed.
    pub fn fail(&self, queue: u32) {
        if let Some(count) = self.of(queue) {
            count.fetch_or(Self::FAILED, Release);
        }
    }

    /// Forgets the events of a number's last holder.
    pub fn clear(&self, queue: u32) {
        if let Some(count) = self.of(queue) {
            count.store(0, Release);
        }
    }

    /// Whether [`take`](Self::take) has anything to say.
    pub fn any(&self, queue: u32) -> bool {
        self.of(queue).is_some_and(|count| count.load(Acquire) != 0)
    }

    pub fn take(&self, queue: u32) -> Result<u32> {
        let count = self.of(queue).map_or(0, |count| count.fetch_and(Self::FAILED, AcqRel));
        if count & Self::FAILED == 0 { Ok(count) } else { Err(Error::CqOverrun) }
    }
}
