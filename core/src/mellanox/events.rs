//! Where events wait between the card's queue and whoever wants them.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use heapless::Deque;

use super::layout::{Eqe, EventType, PortChange};
use crate::backend::{Allocator, Private};
use crate::{Cqn, Error, Event, PortEvent, QpEvent, Qpn, Result, Srqn};

const QP_EVENTS: [(EventType, QpEvent); 8] = [
    (EventType::PATH_MIGRATED, QpEvent::PathMigrated),
    (EventType::ESTABLISHED, QpEvent::Established),
    (EventType::SQ_DRAINED, QpEvent::Drained),
    (EventType::QP_FATAL, QpEvent::Fatal),
    (EventType::PATH_MIGRATION_FAILED, QpEvent::MigrationFailed),
    (EventType::QP_INVALID_REQUEST, QpEvent::InvalidRequest),
    (EventType::QP_ACCESS_ERROR, QpEvent::AccessViolation),
    (EventType::LAST_WQE, QpEvent::LastReceive),
];

/// The mask for `MAP_EQ`: every type that [`translate`] knows and that has to be asked for.
pub fn wanted() -> u64 {
    let others =
        [EventType::CQ_ERROR, EventType::PORT_CHANGE, EventType::SRQ_FATAL, EventType::SRQ_LIMIT];
    QP_EVENTS.iter().map(|&(kind, _)| kind).chain(others).fold(0, |mask, kind| mask | 1 << kind.0)
}

/// What an entry means to a user of a card with that many ports, if anything.
pub fn translate(entry: &Eqe, ports: u8) -> Option<Event> {
    let queue = entry.get(Eqe::QUEUE);
    Some(match entry.get(Eqe::TYPE) {
        EventType::CQ_ERROR => Event::CqError(Cqn(queue)),
        EventType::SRQ_FATAL => Event::SrqError(Srqn(queue)),
        EventType::SRQ_LIMIT => Event::SrqLimit(Srqn(queue)),
        EventType::EQ_OVERFLOW => Event::Overflow,
        EventType::PORT_CHANGE => {
            let port = Some(entry.get(Eqe::PORT)).filter(|port| (1..=ports).contains(port))?;
            let down = entry.get(Eqe::PORT_CHANGE) == PortChange::DOWN;
            Event::Port(port, if down { PortEvent::Down } else { PortEvent::Active })
        }
        kind => Event::Qp(Qpn(queue), QP_EVENTS.iter().find(|(known, _)| *known == kind)?.1),
    })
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

/// For each completion queue, the completion events that have not been taken yet.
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

    fn of(&self, cqn: u32) -> Option<&AtomicU32> {
        self.counts.get(cqn.wrapping_sub(self.first) as usize)
    }

    /// Takes note of an entry, if it is about a completion queue.
    pub fn note(&self, entry: &Eqe) {
        let Some(count) = self.of(entry.get(Eqe::QUEUE)) else { return };
        match entry.get(Eqe::TYPE) {
            EventType::COMPLETION if count.load(Acquire) < Self::FAILED - 1 => {
                _ = count.fetch_add(1, Release)
            }
            EventType::CQ_ERROR => _ = count.fetch_or(Self::FAILED, Release),
            _ => {}
        }
    }

    /// Forgets the events of a number's last holder.
    pub fn clear(&self, cqn: u32) {
        if let Some(count) = self.of(cqn) {
            count.store(0, Release);
        }
    }

    /// Whether [`take`](Self::take) has anything to say.
    pub fn any(&self, cqn: u32) -> bool {
        self.of(cqn).is_some_and(|count| count.load(Acquire) != 0)
    }

    pub fn take(&self, cqn: u32) -> Result<u32> {
        let count = self.of(cqn).map_or(0, |count| count.fetch_and(Self::FAILED, AcqRel));
        if count & Self::FAILED == 0 { Ok(count) } else { Err(Error::CqOverrun) }
    }
}
