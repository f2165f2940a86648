//! The card's one event queue, and waiting for it.

use core::time::Duration;

use super::bring_up::UAR_BYTES;
use super::card::{Card, State};
use super::plan::Plan;
use crate::backend::DmaBuffer;
use crate::driver::events::{Backlog, Tallies};
use crate::hal::{Interrupt, Mmio, barrier};
use crate::mellanox::commands::Commands;
use crate::mellanox::events;
use crate::mellanox::function::Function;
use crate::memory::load;
use crate::mlx4::layout::{
    EQ_DOORBELL, EQ_DOORBELL_STRIDE, EQS_PER_UAR, EqContext, EqDoorbell, EqState, Eqe, EventType,
    MAP_EQ_UNMAP, NO_OUTPUT, Opcode, QueryAdapter,
};
use crate::{Event, Result};

/// A register: its window and its offset there.
#[derive(Clone, Copy)]
struct Register(&'static dyn Mmio, usize);

impl Register {
    fn write(self, bytes: [u8; 4]) {
        // SAFETY: the event queue's registers start no DMA but to its own ring.
        unsafe { self.0.write32(self.1, u32::from_le_bytes(bytes)) }
    }
}

pub struct EventQueue {
    pub backlog: Backlog,
    /// Whether the platform hears the card's interrupt.
    pub interrupts: bool,
    ring: DmaBuffer,
    consumer: u32,
    doorbell: Register,
    /// Where the interrupt pin is lowered, and by which bit.
    pin: Option<(Register, u32)>,
}

impl EventQueue {
    pub fn dma_bytes(plan: &Plan, page: usize) -> usize {
        (plan.eq_entries as usize * plan.eqe_bytes).next_multiple_of(page)
    }

    pub fn new(function: &'static Function, plan: &Plan, uars: &'static dyn Mmio) -> Result<Self> {
        let ring = function.dma().pages(Self::dma_bytes(plan, 1))?;
        // An owner bit that is set means "not written yet" on the first pass.
        // SAFETY: the ring is new, and no card knows of it.
        unsafe { ring.cpu().write_bytes(Eqe::OWNER.mask() as u8, ring.size()) };
        let (page, place) = ((plan.eqn / EQS_PER_UAR) as usize, (plan.eqn % EQS_PER_UAR) as usize);
        let doorbell = Register(uars, page * UAR_BYTES + EQ_DOORBELL + place * EQ_DOORBELL_STRIDE);
        Ok(Self {
            backlog: Backlog::default(),
            interrupts: false,
            ring,
            consumer: plan.first_index,
            doorbell,
            pin: None,
        })
    }

    /// Hands the queue to the card. `clear` is the BAR and offset of the register that lowers INTx.
    pub fn start(&mut self, state: &mut State, plan: &Plan, clear: (u8, u64)) -> Result<()> {
        let function = state.commands.function;
        let interrupt = function.platform.interrupt();
        self.interrupts = interrupt != Interrupt::None;
        if interrupt == Interrupt::Pin {
            let adapter: QueryAdapter = state.commands.query(Opcode::QUERY_ADAPTER.plain())?;
            let (window, offset) = function.locate(clear.0, clear.1, size_of::<u64>())?;
            // The register is one big-endian number of 64 bits, written by halves.
            let bit = u32::from(adapter.get(QueryAdapter::INTERRUPT_PIN));
            let half = if bit < u32::BITS { size_of::<u32>() } else { 0 };
            self.pin = Some((Register(window, offset + half), 1 << (bit % u32::BITS)));
            function.enable_pin();
        }
        let list = state.list_ring(&self.ring)?;
        let context = EqContext::ZERO
            .with(EqContext::STATE, EqState::ARMED)
            .with(EqContext::LOG_SIZE, plan.eq_entries.trailing_zeros() as u8)
            .with(EqContext::CONSUMER, self.consumer)
            .with(EqContext::PRODUCER, self.consumer)
            .with(EqContext::LOG_PAGE_SIZE, list.log_page_size())
            .with(EqContext::MTT_OFFSET, list.offset());
        state.commands.send(Opcode::SW2HW_EQ.on(plan.eqn), &context.0)?;
        state.commands.order(Opcode::MAP_EQ.on(plan.eqn).input(events::wanted()))
    }

    pub fn stop(commands: &mut Commands, plan: &Plan) -> Result<()> {
        commands.order(Opcode::MAP_EQ.on(plan.eqn | MAP_EQ_UNMAP).input(events::wanted()))?;
        commands.order(Opcode::HW2SW_EQ.on(plan.eqn).variant(NO_OUTPUT))
    }

    fn next(&mut self, plan: &Plan) -> Option<Eqe> {
        let index = (self.consumer & (plan.eq_entries - 1)) as usize;
        // SAFETY: the entry is inside the ring, and its fields are the last bytes of its place.
        let entry = unsafe {
            let at = self.ring.cpu().add((index + 1) * plan.eqe_bytes - Eqe::SIZE);
            if load(at, Eqe::OWNER) != (self.consumer & plan.eq_entries != 0) {
                return None;
            }
            barrier::after_ownership();
            Eqe(at.cast().read_volatile())
        };
        self.consumer = self.consumer.wrapping_add(1);
        Some(entry)
    }

    /// Sorts what the card has written, at most one ring of it, and asks for the next interrupt.
    fn drain(&mut self, function: &Function, plan: &Plan, tallies: &Tallies) {
        if function.running().is_err() {
            return;
        }
        if let Some((register, bit)) = self.pin {
            register.write(bit.to_be_bytes());
        }
        let before = self.consumer;
        for _ in 0..plan.eq_entries {
            let Some(entry) = self.next(plan) else { break };
            events::tally(tallies, &entry);
            if entry.get(Eqe::TYPE) == EventType::DEVICE_FATAL {
                function.halt();
            } else if let Some(event) = events::translate(&entry, plan.ports.len() as u8) {
                self.backlog.push(event);
            }
        }
        if self.consumer != before {
            barrier::before_release();
            let doorbell = EqDoorbell::ZERO.with(EqDoorbell::CONSUMER, self.consumer);
            self.doorbell.write(doorbell.with(EqDoorbell::ARM, self.interrupts).0);
        }
    }
}

impl Card {
    /// Drains the event queue, and then looks at it.
    pub fn drained<T>(&self, look: impl FnOnce(&mut EventQueue) -> T) -> T {
        let mut queue = self.events.lock(self.function.clock());
        queue.drain(self.function, &self.plan, &self.tallies);
        look(&mut queue)
    }

    /// Drains the event queue unless another thread, or the code that was interrupted, is at it.
    pub fn try_drained<T>(&self, look: impl FnOnce(&mut EventQueue) -> T) -> Option<T> {
        let mut queue = self.events.try_lock()?;
        queue.drain(self.function, &self.plan, &self.tallies);
        Some(look(&mut queue))
    }

    pub fn next_event(&self) -> Result<Option<Event>> {
        self.try_drained(|queue| queue.backlog.pop(self.function.check())).unwrap_or(Ok(None))
    }

    /// Sleeps until something may have happened, unless `ready` already holds or the card has
    /// failed. A waiter stands in for the service loop that it would otherwise hold up.
    pub fn wait(&self, timeout: Duration, ready: &dyn Fn(&Backlog) -> bool) {
        // What went wrong is for the call that takes the event, or for `service`, to report.
        _ = self.service();
        if self.drained(|queue| ready(&queue.backlog)) || self.function.running().is_err() {
            return;
        }
        self.listener.sleep(self.function.platform, timeout, || self.drained(|_| ()));
    }
}
