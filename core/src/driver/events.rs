//! Where events wait between the card's queue and whoever wants them.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, fence};
use core::time::Duration;

use heapless::Deque;
use spin::mutex::SpinMutexGuard;

use super::guard::Guard;
use crate::backend::{Allocator, Lock, Private, await_last_receive};
use crate::hal::{Clock, Interrupt, Platform};
use crate::{Cqn, Error, Event, Qpn, Result, Srqn};

/// Shares a card's one interrupt and one event queue among threads and an interrupt handler.
#[derive(Default)]
pub struct Listener {
    /// A thread waits for the interrupt, which would wake only one.
    is_waiting: AtomicBool,
    /// Someone has found the event queue locked, and has left the reading to its holder.
    is_missed: AtomicBool,
}

impl Listener {
    /// The longest sleep. A card that fails or is removed sends no interrupt to say so.
    const WATCH_INTERVAL: Duration = Duration::from_millis(100);
    /// How often a thread looks for its event while the interrupt is another's.
    pub const FOLLOW_INTERVAL: Duration = Duration::from_micros(100);

    /// Sleeps for up to `timeout`.
    pub fn sleep(&self, platform: &dyn Platform, timeout: Duration) {
        if self.is_waiting.swap(true, Acquire) {
            return platform.clock().pause(timeout.min(Self::FOLLOW_INTERVAL));
        }
        platform.wait_for_interrupt(timeout.min(Self::WATCH_INTERVAL));
        self.is_waiting.store(false, Release);
    }

    /// Takes the event queue's lock if it is free. Otherwise its holder will read the queue once
    /// more, since the interrupt that brought the caller here does not come again.
    pub fn try_lock<'a, T>(&self, queue: &'a Lock<T>) -> Option<SpinMutexGuard<'a, T>> {
        queue.try_lock().or_else(|| {
            self.is_missed.store(true, Relaxed);
            // With the fence in `catch_up`: the holder sees the flag, or we see the lock free.
            fence(SeqCst);
            queue.try_lock()
        })
    }

    /// Runs `read` for those whom [`try_lock`](Self::try_lock) has turned away. It must follow
    /// every release of the lock.
    pub fn catch_up<T>(&self, queue: &Lock<T>, mut read: impl FnMut(&mut T)) {
        loop {
            fence(SeqCst);
            let is_missed = self.is_missed.load(Relaxed);
            let Some(mut queue) = is_missed.then(|| queue.try_lock()).flatten() else { return };
            self.is_missed.swap(false, SeqCst);
            read(&mut queue);
        }
    }
}

/// A card with one event queue, which has a lock of its own.
pub trait EventSource {
    type Queue;

    fn parts(&self) -> (&Lock<Private<Self::Queue>>, &Listener, &dyn Clock);

    /// Sorts at most one ring of entries, and tells whether there were any.
    fn sort(&self, queue: &mut Self::Queue) -> bool;

    /// Asks for the next interrupt, after a look at the ring that `has_read` entries or not.
    fn rearm(&self, queue: &mut Self::Queue, has_read: bool);

    /// Drains the event queue, and then looks at it.
    fn drained<T>(&self, look: impl FnOnce(&mut Self::Queue) -> T) -> T {
        let (queue, _, clock) = self.parts();
        drain(self, queue.lock(clock), look)
    }

    /// The same, unless another thread, or the code that was interrupted, is at it.
    fn try_drained<T>(&self, look: impl FnOnce(&mut Self::Queue) -> T) -> Option<T> {
        let (queue, listener, _) = self.parts();
        Some(drain(self, listener.try_lock(queue)?, look))
    }

    /// As [`CqObject::take_events`](crate::backend::CqObject::take_events), for the CQ at that place.
    fn take_cq_events(&self, counts: &EventCounts, place: u32, guard: &Guard) -> Result<u32> {
        let take = || counts.take(place);
        match self.try_drained(|_| take()).unwrap_or_else(take)? {
            0 => guard.running().map(|()| 0),
            events => Ok(events),
        }
    }

    /// Waits for the last-receive event of the QP at that place. A card that has lost the event, or
    /// is that slow, is stopped as for a hung command.
    fn await_last_receive(&self, counts: &EventCounts, place: u32, guard: &Guard) -> Result<()> {
        let flushed = await_last_receive(guard.clock(), || {
            self.try_drained(|_| ());
            guard.running().map(|()| counts.any(place))
        });
        flushed.map_err(|_| guard.halt())
    }
}

fn drain<S: EventSource + ?Sized, T>(
    source: &S,
    mut queue: SpinMutexGuard<'_, Private<S::Queue>>,
    look: impl FnOnce(&mut S::Queue) -> T,
) -> T {
    let has_read = source.sort(&mut queue);
    let seen = look(&mut queue);
    release(source, queue, has_read);
    seen
}

/// Rearms the queue, and then reads it for those whom its lock has kept out.
#[inline(never)]
fn release<S: EventSource + ?Sized>(
    source: &S,
    mut queue: SpinMutexGuard<'_, Private<S::Queue>>,
    has_read: bool,
) {
    source.rearm(&mut queue, has_read);
    drop(queue);
    let (queue, listener, _) = source.parts();
    listener.catch_up(queue, |queue| {
        let has_read = source.sort(queue);
        source.rearm(queue, has_read);
    });
}

/// A queue that events may name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    Qp(Qpn),
    Cq(Cqn),
    Srq(Srqn),
}

impl Queue {
    fn named_by(event: Event) -> Option<Self> {
        match event {
            Event::Qp(qpn, _) => Some(Self::Qp(qpn)),
            Event::CqError(cqn) => Some(Self::Cq(cqn)),
            Event::SrqLimit(srqn) | Event::SrqError(srqn) => Some(Self::Srq(srqn)),
            Event::Port(..) | Event::DeviceFatal | Event::Overflow => None,
        }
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
        crate::logging::note!("the card reports {:?}", event);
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

    /// Discards a destroyed queue's events. The caller has read all that the card has raised, and
    /// the number has not been given out again.
    pub fn forget(&mut self, queue: Queue) {
        for _ in 0..self.events.len() {
            let event = self.events.pop_front();
            if let Some(kept) = event.filter(|&event| Queue::named_by(event) != Some(queue)) {
                _ = self.events.push_back(kept);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }
}

/// For each queue of one kind, the events that have not been taken yet.
pub struct EventCounts {
    first: u32,
    counts: Private<[AtomicU32]>,
    /// How many of them are [due](Self::DUE).
    due: AtomicU32,
}

impl EventCounts {
    /// The bit of a count that says that the queue has failed.
    const FAILED: u32 = 1 << 31;
    /// The program has armed the queue itself, so an interrupt handler may own it.
    const WATCHED: u32 = 1 << 30;
    /// A watched queue has news that its owner has not taken.
    const DUE: u32 = 1 << 29;
    const COUNT: u32 = Self::DUE - 1;

    /// The private memory that `count` queues take.
    pub const fn bytes(count: u32) -> usize {
        count as usize * size_of::<AtomicU32>()
    }

    /// For `count` queues, numbered from `first`.
    pub fn new(private: Allocator, first: u32, count: u32) -> Result<Self> {
        let counts = private.slice(count as usize, |_| AtomicU32::new(0))?;
        Ok(Self { first, counts, due: AtomicU32::new(0) })
    }

    fn of(&self, queue: u32) -> Option<&AtomicU32> {
        self.counts.get(queue.wrapping_sub(self.first) as usize)
    }

    /// Changes a queue's word, and returns what it was.
    #[inline(never)]
    fn update(&self, queue: u32, change: fn(u32) -> u32) -> u32 {
        let Some(word) = self.of(queue) else { return 0 };
        let (Ok(old) | Err(old)) = word.fetch_update(AcqRel, Acquire, |old| Some(change(old)));
        let due = |word: u32| u32::from(word & Self::DUE != 0);
        self.due.fetch_add(due(change(old)).wrapping_sub(due(old)), SeqCst);
        old
    }

    fn with_news(word: u32) -> u32 {
        if word & Self::WATCHED != 0 { word | Self::DUE } else { word }
    }

    /// Takes note of an event.
    pub fn count(&self, queue: u32) {
        self.update(queue, |word| {
            Self::with_news(word + u32::from(word & Self::COUNT != Self::COUNT))
        });
    }

    /// Takes note that a queue has failed.
    pub fn fail(&self, queue: u32) {
        self.update(queue, |word| Self::with_news(word | Self::FAILED));
    }

    /// As [`CqObject::watch`](crate::backend::CqObject::watch).
    pub fn watch(&self, queue: u32, is_watched: bool) {
        match is_watched {
            true => self.update(queue, |word| word | Self::WATCHED),
            false => self.update(queue, |word| word & !(Self::WATCHED | Self::DUE)),
        };
    }

    /// Forgets the events of a number's last holder.
    pub fn clear(&self, queue: u32) {
        self.update(queue, |_| 0);
    }

    /// Whether [`take`](Self::take) has anything to say.
    pub fn any(&self, queue: u32) -> bool {
        self.of(queue).is_some_and(|word| word.load(Acquire) & (Self::FAILED | Self::COUNT) != 0)
    }

    pub fn take(&self, queue: u32) -> Result<u32> {
        let word = self.update(queue, |word| word & (Self::FAILED | Self::WATCHED));
        if word & Self::FAILED == 0 { Ok(word & Self::COUNT) } else { Err(Error::CqOverrun) }
    }

    /// Whether the card must interrupt once more, after a look at its event queue that `has_read`
    /// entries or not.
    ///
    /// Whoever reads the event queue may have read a handler's event, after the handler has looked
    /// for it. A new MSI-X message makes up for that. INTx is a level that each look lowers, so it
    /// is raised again until the event has been taken. To raise either, the reader arms the queue
    /// with its last entry still unconsumed. A card must interrupt for that, or Linux would miss
    /// an entry that comes just before it arms (`mlx4_eq_int`, `bnxt_qplib_service_nq`).
    pub fn need_interrupt(&self, interrupt: Interrupt, has_read: bool) -> bool {
        let may_be_missed = interrupt == Interrupt::Pin || interrupt == Interrupt::MsiX && has_read;
        may_be_missed && self.due.load(SeqCst) != 0
    }
}
