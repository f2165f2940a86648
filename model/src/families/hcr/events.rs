//! Event queues, and which of them takes each type of event.

use alloc::collections::BTreeMap;

use super::command::Call;
use super::layout::{Eqe, EventType, MAP_EQ_UNMAP, PortChange};
use super::pages::EntryRing;
use super::{Chip, INDEX_MASK, Outcome};
use crate::function::{require, violation};
use crate::subnet::PortEvent;

pub(crate) struct EventQueue {
    pub(crate) ring: EntryRing,
    pub(crate) vector: u16,
    pub(crate) producer: u32,
    pub(crate) consumer: u32,
    /// The next entry interrupts.
    pub(crate) armed: bool,
    pub(crate) always_armed: bool,
}

impl EventQueue {
    fn unread(&self) -> u32 {
        self.producer.wrapping_sub(self.consumer) & INDEX_MASK
    }

    /// Tells whether it did.
    fn interrupt_if_due(&mut self, chip: &mut Chip) -> bool {
        let due = self.armed && self.unread() != 0;
        if due {
            self.armed = self.always_armed;
            chip.function.interrupt(self.vector);
        }
        due
    }
}

pub(crate) struct Events {
    pub(crate) queues: BTreeMap<u32, EventQueue>,
    /// The queue for each event type.
    routes: [Option<u32>; 64],
    /// A bit for each queue that has interrupted, by its number modulo 64.
    pub(crate) causes: u64,
}

impl Default for Events {
    fn default() -> Self {
        Self { queues: BTreeMap::new(), routes: [None; _], causes: 0 }
    }
}

impl Events {
    /// `MAP_EQ`.
    pub(crate) fn route(&mut self, chip: &mut Chip, call: &Call) -> Outcome {
        let eqn = call.modifier & !MAP_EQ_UNMAP;
        require!(chip, self.queues.contains_key(&eqn), ObjectState, "MAP_EQ names no queue: {eqn}");
        for (_, route) in
            self.routes.iter_mut().enumerate().filter(|(bit, _)| call.input >> bit & 1 != 0)
        {
            *route = (call.modifier & MAP_EQ_UNMAP == 0).then_some(eqn);
        }
        Ok(())
    }

    /// Takes a new consumer index. A doorbell may trail its queue's destruction, and is ignored.
    pub(crate) fn doorbell(&mut self, chip: &mut Chip, eqn: u32, consumer: u32, arm: bool) {
        let Some(queue) = self.queues.get_mut(&eqn) else { return };
        let producer = queue.producer & INDEX_MASK;
        if producer.wrapping_sub(consumer) & INDEX_MASK > queue.ring.size() {
            violation!(chip, BadIndex, "EQ {eqn} is at {producer}, but {consumer} were consumed");
            return;
        }
        queue.consumer = consumer;
        if arm {
            queue.armed = true;
            self.causes |= u64::from(queue.interrupt_if_due(chip)).rotate_left(eqn);
        }
    }

    /// Arms a queue, and leaves its consumer index as it is.
    pub(crate) fn arm(&mut self, chip: &mut Chip, eqn: u32) {
        if let Some(queue) = self.queues.get(&eqn) {
            self.doorbell(chip, eqn, queue.consumer, true);
        }
    }

    pub(crate) fn post_to(&mut self, chip: &mut Chip, eqn: u32, event: Eqe) {
        let Some(queue) = self.queues.get_mut(&eqn) else { return };
        if queue.unread() >= queue.ring.capacity() {
            violation!(chip, EventOverrun, "EQ {eqn} has no room for {:?}", event.get(Eqe::TYPE));
            // Only a queue of completion events can be reported on: any other may be the reporter.
            if event.get(Eqe::TYPE) == EventType::COMPLETION {
                self.post(chip, Eqe::ZERO.with(Eqe::TYPE, EventType::EQ_OVERFLOW));
            }
        } else if queue.ring.write(chip, queue.producer, event.0).is_ok() {
            queue.producer = queue.producer.wrapping_add(1);
            self.causes |= u64::from(queue.interrupt_if_due(chip)).rotate_left(eqn);
        }
    }

    /// Posts an event to the queue for its type, if there is one.
    pub(crate) fn post(&mut self, chip: &mut Chip, event: Eqe) {
        if let Some(&Some(eqn)) = self.routes.get(usize::from(event.get(Eqe::TYPE).0)) {
            self.post_to(chip, eqn, event);
        }
    }
}

/// An event about a queue pair, completion queue or shared receive queue.
pub(crate) fn queue_event(kind: EventType, number: u32) -> Eqe {
    Eqe::ZERO.with(Eqe::TYPE, kind).with(Eqe::QUEUE, number)
}

/// These cards report only a port's state. A driver learns the rest from the SMPs that it relays.
pub(crate) fn port_event(port: u8, event: PortEvent) -> Option<Eqe> {
    let change = match event {
        PortEvent::Active => PortChange::ACTIVE,
        PortEvent::Down => PortChange::DOWN,
        _ => return None,
    };
    let event = Eqe::ZERO.with(Eqe::TYPE, EventType::PORT_CHANGE);
    Some(event.with(Eqe::PORT_CHANGE, change).with(Eqe::PORT, port))
}
