//! The card's queue of events, and waiting for it.

use core::time::Duration;

use super::card::{Card, Counted};
use super::event_ring::EventRing;
use crate::backend::{Lock, Private};
use crate::driver::events::{Backlog, EventSource, Listener, Queue};
use crate::families::mellanox::events;
use crate::families::mlx5::layout::{Eqe, EventType, PortChange};
use crate::hal::{Clock, Interrupt};
use crate::{Cqn, Event, PortEvent, Result};

pub struct EventQueue {
    pub backlog: Backlog,
    pub ring: EventRing,
    pub interrupt: Interrupt,
    /// The card has not been told that the last entry is consumed, so that it interrupts again.
    pub is_behind: bool,
}

/// What an entry means to a user, if anything. The function has one port.
fn translate(entry: &Eqe) -> Option<Event> {
    let change = match entry.get(Eqe::TYPE) {
        EventType::PORT_CHANGE if entry.get(Eqe::PORT) == 1 => entry.get(Eqe::PORT_CHANGE),
        EventType::CQ_ERROR => return Some(Event::CqError(Cqn(entry.get(Eqe::FAILED_CQ)))),
        // Our Ethernet queues have numbers of their own, which a user's QP may have too.
        EventType::QP_FATAL if entry.get(Eqe::QUEUE_KIND) != 0 => return None,
        kind => return events::of_queue(kind, entry.get(Eqe::QUEUE)),
    };
    let event = match change {
        PortChange::DOWN => PortEvent::Down,
        PortChange::ACTIVE => PortEvent::Active,
        PortChange::LID => PortEvent::LidChanged,
        PortChange::PKEYS => PortEvent::PkeysChanged,
        PortChange::GUIDS => PortEvent::GidsChanged,
        PortChange::REREGISTER => PortEvent::Reregister,
        _ => return None,
    };
    Some(Event::Port(1, event))
}

impl EventSource for Card {
    type Queue = EventQueue;

    fn parts(&self) -> (&Lock<Private<EventQueue>>, &Listener, &dyn Clock) {
        (&self.events, &self.listener, self.function.clock())
    }

    fn sort(&self, EventQueue { backlog, ring, .. }: &mut EventQueue) -> bool {
        let before = ring.consumer;
        for _ in 0..if self.function.running().is_ok() { ring.entries } else { 0 } {
            let Some(entry) = ring.next() else { break };
            let (queue, failed) = (entry.get(Eqe::QUEUE), entry.get(Eqe::FAILED_CQ));
            match entry.get(Eqe::TYPE) {
                EventType::COMPLETION => self.cq_events.count(self.place(Counted::Cqs, queue)),
                EventType::CQ_ERROR => self.cq_events.fail(self.place(Counted::Cqs, failed)),
                EventType::LAST_WQE => self.last_receives.count(self.place(Counted::Qps, queue)),
                _ => {}
            }
            translate(&entry).into_iter().for_each(|event| backlog.push(event));
        }
        ring.consumer != before
    }

    fn rearm(&self, queue: &mut EventQueue, has_read: bool) {
        if (has_read || queue.is_behind) && self.function.running().is_ok() {
            queue.is_behind = self.cq_events.need_interrupt(queue.interrupt, has_read);
            let consumer = queue.ring.consumer.wrapping_sub(queue.is_behind.into());
            queue.ring.publish(self.function, consumer, queue.interrupt == Interrupt::MsiX);
        }
    }
}

impl Card {
    /// Discards the events of a queue that the card no longer has, before its place is freed.
    pub fn forget_events(&self, queue: Queue) {
        self.drained(|events| events.backlog.forget(queue));
        if let Queue::Cq(Cqn(number)) = queue {
            self.cq_events.clear(self.place(Counted::Cqs, number));
        }
    }

    /// Checks the card's health, and answers its firmware and its network. It never waits for a
    /// lock: what it cannot do now is left for the next call.
    pub fn service(&self) -> Result<()> {
        self.function.check()?;
        if let Some(mut state) = self.state.try_lock() {
            state.commands.serve_pages();
        }
        let mut link = self.link.try_lock();
        link.as_mut().and_then(|link| link.as_mut()).map_or(Ok(()), |link| link.serve(self))
    }

    /// Sleeps until something may have happened, unless `ready` already holds or the card has
    /// failed. A waiter stands in for the service loop that it would otherwise hold up.
    pub fn wait(&self, timeout: Duration, ready: &dyn Fn(&Backlog) -> bool) {
        // What went wrong is for the call that takes the event, or for `service`, to report.
        _ = self.service();
        if !self.drained(|queue| ready(&queue.backlog)) && self.function.running().is_ok() {
            self.listener.sleep(self.function.platform, timeout);
        }
    }
}
