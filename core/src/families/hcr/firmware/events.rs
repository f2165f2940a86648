//! The card's one event queue, and waiting for it.

use core::time::Duration;

use super::Family;
use super::card::{Card, Mapped};
use super::plan::{Kind, Plan};
use crate::backend::{DmaBuffer, Lock, Private};
use crate::driver::events::{Backlog, EventSource, Listener, Queue};
use crate::families::hcr::function::Function;
use crate::families::hcr::layout::{
    Eqe, EventType, MAP_EQ_UNMAP, Opcode, PortChange, QueryAdapter,
};
use crate::families::mellanox::events;
use crate::hal::{Clock, Interrupt, Mmio, barrier};
use crate::memory::{copy_out, load, store};
use crate::{Access, Event, PortEvent, Result};

/// A register of the event queue: its window and its offset there.
#[derive(Clone, Copy)]
pub struct Register(pub &'static dyn Mmio, pub usize);

impl Register {
    pub fn write(self, bytes: [u8; 4]) {
        // SAFETY: the event queue's registers start no DMA but to its own ring.
        unsafe { self.0.write32(self.1, u32::from_le_bytes(bytes)) }
    }
}

/// How the event queue interrupts.
#[derive(Clone, Copy)]
pub enum Wiring {
    /// By the pin with that number.
    Pin(u8),
    /// By MSI-X vector zero.
    Vector,
}

pub struct EventQueue {
    pub backlog: Backlog,
    /// How the platform hears the card's interrupt.
    pub interrupt: Interrupt,
    ring: DmaBuffer,
    consumer: u32,
    /// The card has not been told that the last entry is consumed, so that it interrupts again.
    is_behind: bool,
    /// Where the interrupt pin is lowered, and by which bit.
    pin: Option<(Register, u32)>,
}

impl EventQueue {
    pub fn dma_bytes(plan: &Plan) -> usize {
        plan.eq_entries as usize * plan.eqe_bytes
    }

    pub fn new(function: &'static Function, plan: &Plan) -> Result<Self> {
        let ring = function.dma().pages(Self::dma_bytes(plan))?;
        // An owner bit that is set means "not written yet" on the first pass.
        // SAFETY: the ring is new, and no card knows of it.
        unsafe { ring.cpu().write_bytes(Eqe::OWNER.mask() as u8, ring.size()) };
        Ok(Self {
            backlog: Backlog::default(),
            interrupt: Interrupt::None,
            is_behind: false,
            ring,
            consumer: plan.first_index,
            pin: None,
        })
    }

    fn next<F: Family>(&mut self, plan: &Plan) -> Option<Eqe> {
        let index = (self.consumer & (plan.eq_entries - 1)) as usize;
        let valid = F::EVENT_PARITY && self.consumer & plan.eq_entries != 0;
        // SAFETY: the entry is inside the ring, and its fields are the last bytes of its place.
        // The card does not write it again until it hears of the new consumer index.
        let entry = unsafe {
            let at = self.ring.cpu().add((index + 1) * plan.eqe_bytes - Eqe::SIZE);
            if load(at, Eqe::OWNER) != valid {
                return None;
            }
            barrier::after_ownership();
            let entry = copy_out(at);
            if !F::EVENT_PARITY {
                store(at, Eqe::ZERO.with(Eqe::OWNER, true), Eqe::OWNER);
            }
            entry
        };
        self.consumer = self.consumer.wrapping_add(1);
        Some(entry)
    }

    /// Asks for the next interrupt, after a look at the ring that `has_read` entries or not.
    fn rearm<F: Family>(&mut self, card: &Card<F>, has_read: bool) {
        if (has_read || self.is_behind) && card.function.running().is_ok() {
            self.is_behind = card.cq_events.need_interrupt(self.interrupt, has_read);
            let consumer = self.consumer.wrapping_sub(self.is_behind.into());
            barrier::before_release();
            barrier::before_handover();
            card.family.consume_events(&card.plan, consumer, self.interrupt != Interrupt::None);
        }
    }

    /// Sorts at most one ring of entries, and tells whether there were any.
    fn sort<F: Family>(&mut self, card: &Card<F>) -> bool {
        let before = self.consumer;
        let Card { function, family, plan, .. } = card;
        if function.running().is_err() {
            return false;
        }
        if let Some((register, bit)) = self.pin {
            register.write(bit.to_be_bytes());
            family.pin_lowered();
        }
        for _ in 0..plan.eq_entries {
            let Some(entry) = self.next::<F>(plan) else { break };
            let queue = entry.get(Eqe::QUEUE);
            match entry.get(Eqe::TYPE) {
                EventType::COMPLETION => {
                    // First, so that whoever hears of the event can arm the queue again.
                    family.acknowledge(queue);
                    card.cq_events.count(queue);
                }
                EventType::CQ_ERROR => card.cq_events.fail(queue),
                EventType::LAST_WQE => {
                    card.last_receives.count(queue & ((1 << plan.index_bits(Kind::Qp)) - 1))
                }
                EventType::DEVICE_FATAL => _ = function.halt(),
                _ => {}
            }
            if let Some(event) = translate(&entry, plan.ports.len() as u8) {
                self.backlog.push(event);
            }
        }
        self.consumer != before
    }
}

/// What an entry means to a user of a card with that many ports, if anything.
fn translate(entry: &Eqe, ports: u8) -> Option<Event> {
    if entry.get(Eqe::TYPE) != EventType::PORT_CHANGE {
        return events::of_queue(entry.get(Eqe::TYPE), entry.get(Eqe::QUEUE));
    }
    let port = Some(entry.get(Eqe::PORT)).filter(|port| (1..=ports).contains(port))?;
    let down = entry.get(Eqe::PORT_CHANGE) == PortChange::DOWN;
    Some(Event::Port(port, if down { PortEvent::Down } else { PortEvent::Active }))
}

impl<F: Family> EventSource for Card<F> {
    type Queue = EventQueue;

    fn parts(&self) -> (&Lock<Private<EventQueue>>, &Listener, &dyn Clock) {
        (&self.events, &self.listener, self.function.clock())
    }

    fn sort(&self, queue: &mut EventQueue) -> bool {
        queue.sort(self)
    }

    fn rearm(&self, queue: &mut EventQueue, has_read: bool) {
        queue.rearm(self, has_read);
    }
}

impl<F: Family> Card<F> {
    /// Hands the event queue to the card, whose way to the ring is kept in `mapped`.
    pub fn start_events(&'static self, mapped: &mut Option<Mapped<F>>) -> Result<()> {
        // No other thread knows the card yet, so the order of the locks does not matter.
        let (function, queue) = (self.function, &mut **self.events.lock(self.function.clock()));
        let interrupt = function.platform.interrupt();
        queue.interrupt = interrupt;
        let mut wiring = Wiring::Vector;
        if interrupt != Interrupt::MsiX {
            let adapter: QueryAdapter =
                self.state().commands.query(Opcode::QUERY_ADAPTER.plain())?;
            wiring = Wiring::Pin(adapter.get(QueryAdapter::INTERRUPT_PIN));
        }
        if let (Interrupt::Pin, Wiring::Pin(pin)) = (interrupt, wiring) {
            let (bar, offset) = self.plan.identity.clear_interrupt;
            let (window, offset) = function.locate(bar, offset, size_of::<u64>())?;
            // The register is one big-endian number of 64 bits, written by halves.
            let bit = u32::from(pin);
            let half = if bit < u32::BITS { size_of::<u32>() } else { 0 };
            queue.pin = Some((Register(window, offset + half), 1 << (bit % u32::BITS)));
            function.enable_pin();
        }
        let ring = self.map_ring(&queue.ring, self.plan.own(Kind::Pd), Access::LOCAL_WRITE)?;
        F::start_events(mapped.insert(ring), wiring)?;
        self.map_events(0)
    }

    pub fn stop_events(&self) -> Result<()> {
        self.map_events(MAP_EQ_UNMAP)?;
        self.take_back(Opcode::HW2SW_EQ.on(self.plan.eqn))
    }

    fn map_events(&self, unmap: u32) -> Result<()> {
        let fatal = if F::ASKS_FOR_FATAL { events::bit(EventType::DEVICE_FATAL) } else { 0 };
        let wanted = events::wanted(self.plan.features) | fatal;
        self.state().commands.order_with(Opcode::MAP_EQ.on(self.plan.eqn | unmap), wanted)
    }

    /// Discards the events of a queue that the card no longer has, before its number is freed.
    pub fn forget_events(&self, queue: Queue) {
        self.drained(|events| events.backlog.forget(queue));
    }

    pub fn next_event(&self) -> Result<Option<Event>> {
        self.try_drained(|queue| queue.backlog.pop(self.function.check())).unwrap_or(Ok(None))
    }

    /// Sleeps until something may have happened, unless `ready` already holds or the card has
    /// failed. A waiter stands in for the service loop that it would otherwise hold up.
    pub fn wait(&self, timeout: Duration, ready: &dyn Fn(&Backlog) -> bool) {
        // What went wrong is for the call that takes the event, or for `service`, to report.
        _ = self.service();
        let (is_ready, is_raised) =
            self.drained(|queue| (ready(&queue.backlog), queue.is_behind && queue.pin.is_some()));
        if !is_ready && self.function.running().is_ok() {
            self.listener.sleep(self.function.platform, timeout);
            if is_raised {
                // The pin stays up for another queue's event, so that sleep has ended at once.
                self.function.clock().pause(timeout.min(Listener::FOLLOW_INTERVAL));
            }
        }
    }
}
