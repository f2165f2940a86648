//! The ring of an event queue.

use super::function::Function;
use crate::Result;
use crate::backend::DmaBuffer;
use crate::families::mlx5::layout::{
    CreateEq, EQ_ARM_DOORBELL, EQ_DOORBELL, EqContext, EqDoorbell, Eqe, PAGE_BYTES,
};
use crate::hal::barrier;
use crate::memory::{copy_out, load, store};

pub struct EventRing {
    pub buffer: DmaBuffer,
    pub entries: u32,
    pub consumer: u32,
    /// Its UAR, and its number once it has been created.
    pub uar: u32,
    pub eqn: Option<u8>,
}

impl EventRing {
    /// A ring whose first entry has the index `first`. `entries` is a power of two.
    pub fn new(function: &'static Function, entries: u32, first: u32) -> Result<Self> {
        let buffer = function.dma().pages(entries as usize * Eqe::SIZE)?;
        // An entry that is not written yet has the owner bit of the pass before.
        for index in (0..entries).map(|ahead| first.wrapping_add(ahead)) {
            let (offset, owner) =
                ((index & (entries - 1)) as usize * Eqe::SIZE, index & entries == 0);
            // SAFETY: the entry is inside the ring, which is new.
            unsafe {
                store(buffer.cpu().add(offset), Eqe::ZERO.with(Eqe::OWNER, owner), Eqe::OWNER)
            };
        }
        Ok(Self { buffer, entries, consumer: first, uar: 0, eqn: None })
    }

    /// The command that creates it for those `events`, on vector 0.
    pub fn command(&self, events: u64, log_page_size: u8) -> CreateEq {
        let context = EqContext::ZERO
            .with(EqContext::LOG_SIZE, self.entries.ilog2() as u8)
            .with(EqContext::UAR, self.uar)
            .with(EqContext::LOG_PAGE_SIZE, log_page_size)
            .with(EqContext::CONSUMER, self.consumer)
            .with(EqContext::PRODUCER, self.consumer);
        CreateEq::ZERO.with(CreateEq::CONTEXT, context).with(CreateEq::EVENTS, events)
    }

    pub fn next(&mut self) -> Option<Eqe> {
        let index = (self.consumer & (self.entries - 1)) as usize;
        // SAFETY: the entry is inside the ring. The card does not write it again until it hears of
        // the new consumer index.
        let entry = unsafe {
            let at = self.buffer.cpu().add(index * Eqe::SIZE);
            let is_valid = load(at, Eqe::OWNER) == (self.consumer & self.entries != 0);
            is_valid.then(barrier::after_ownership).map(|()| copy_out(at))
        }?;
        self.consumer = self.consumer.wrapping_add(1);
        Some(entry)
    }

    /// Lets the card reuse the entries before `consumer`, and asks for an interrupt if `arm`.
    pub fn publish(&self, function: &Function, consumer: u32, arm: bool) {
        let Some(eqn) = self.eqn else { return };
        let doorbell =
            EqDoorbell::ZERO.with(EqDoorbell::EQN, eqn).with(EqDoorbell::CONSUMER, consumer);
        let offset =
            self.uar as usize * PAGE_BYTES + if arm { EQ_ARM_DOORBELL } else { EQ_DOORBELL };
        barrier::before_release();
        barrier::before_handover();
        // SAFETY: it starts no DMA but to this ring, which outlives the card's use of it.
        unsafe { function.write(offset, doorbell.0) }
    }
}
