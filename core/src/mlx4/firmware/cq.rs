//! Completion queues.

use core::mem;
use core::time::Duration;

use super::card::{Card, Listed, Number};
use super::plan::{Kind, Plan};
use crate::backend::{CqObject, Id, Lock, NewRing, Object, Record};
use crate::mellanox::commands::Commands;
use crate::mellanox::pages::PageList;
use crate::memory::store;
use crate::mlx4::layout::{
    CqContext, CqRecord, FIRST_QUEUE_UAR, MODIFY_CQ_RESIZE, NO_OUTPUT, Opcode, Status,
};
use crate::mlx4::queues::CqBuffer;
use crate::{Error, Result};

/// The part of a context that describes its ring, which is all that a resize takes.
fn ring_context(buffer: &CqBuffer, list: &PageList) -> CqContext {
    CqContext::ZERO
        .with(CqContext::LOG_SIZE, buffer.entries.trailing_zeros() as u8)
        .with(CqContext::LOG_PAGE_SIZE, list.log_page_size())
        .with(CqContext::MTT_OFFSET, list.offset())
}

/// Hands a new queue to the card.
pub fn hand_over(
    commands: &mut Commands,
    plan: &Plan,
    cqn: u32,
    (buffer, list): (&CqBuffer, &PageList),
    record: &Record,
) -> Result<()> {
    // SAFETY: the record is this queue's, and the card does not know of it yet.
    unsafe {
        store(
            record.cpu(),
            CqRecord::ZERO.with(CqRecord::CONSUMER, plan.first_index),
            CqRecord::CONSUMER,
        )
    };
    let context = ring_context(buffer, list)
        .with(CqContext::CONSUMER, plan.first_index)
        .with(CqContext::PRODUCER, plan.first_index)
        .with(CqContext::UAR, FIRST_QUEUE_UAR)
        .with(CqContext::EQN, plan.eqn as u8)
        .with(CqContext::RECORD, record.bus().0);
    commands.send(Opcode::SW2HW_CQ.on(cqn), &context.0)
}

pub fn revoke(commands: &mut Commands, cqn: u32) -> Result<()> {
    commands.take_back(Opcode::HW2SW_CQ.on(cqn).variant(NO_OUTPUT))
}

struct Ring {
    pages: Listed,
    buffer: CqBuffer,
}

impl Ring {
    fn new(card: &'static Card, capacity: u32) -> Result<Self> {
        let buffer = card.context.cq_buffer(capacity)?;
        Ok(Self { pages: card.list_ring(&buffer.buffer)?, buffer })
    }
}

pub struct Cq {
    /// The card's ring, and the one that a resize is leaving.
    rings: Lock<(Ring, Option<Ring>)>,
    record: Record,
    number: Number,
}

impl Cq {
    pub fn new(card: &'static Card, capacity: u32) -> Result<(Self, NewRing)> {
        let number = card.number(Kind::Cq)?;
        let (ring, record) = (Ring::new(card, capacity)?, card.context.record()?);
        // The event queue may still hold events for the number's last holder.
        card.drained(|_| card.tallies.clear(number.index));
        hand_over(
            &mut card.state().commands,
            &card.plan,
            number.index,
            (&ring.buffer, &ring.pages.list),
            &record,
        )?;
        // SAFETY: the object owns the buffer and the record, and the card owns the context.
        let new = unsafe {
            card.context.cq_ring(number.index, &ring.buffer, &record, card.plan.first_index)
        };
        Ok((Self { rings: Lock::new((ring, None)), record, number }, new))
    }
}

impl Object for Cq {
    fn id(&self) -> Id {
        self.number.id()
    }

    fn destroy(&self) -> Result<()> {
        revoke(&mut self.number.card.state().commands, self.number.index)
    }
}

impl CqObject for Cq {
    fn take_events(&self) -> Result<u32> {
        let card = self.number.card;
        card.try_drained(|_| ());
        match card.tallies.take(self.number.index)? {
            0 => card.function.running().map(|()| 0),
            events => Ok(events),
        }
    }

    fn wait(&self, timeout: Duration) -> Result<()> {
        let card = self.number.card;
        card.wait(timeout, &|_| card.tallies.any(self.number.index));
        Ok(())
    }

    fn resize(&self, capacity: u32) -> Result<NewRing> {
        let (card, cqn) = (self.number.card, self.number.index);
        let (current, leaving) = &mut *self.rings.lock(card.function.clock());
        if leaving.is_some() {
            return Err(Error::Invalid(
                "the card never finished this completion queue's last resize",
            ));
        }
        let ring = Ring::new(card, capacity)?;
        let context = ring_context(&ring.buffer, &ring.pages.list);
        let outcome = card
            .state()
            .commands
            .send(Opcode::MODIFY_CQ.on(cqn).variant(MODIFY_CQ_RESIZE), &context.0);
        match outcome {
            Err(error) if Status::BAD_SIZE.caused(error) => {
                return Err(Error::Invalid(
                    "the completion queue holds more completions than its new capacity",
                ));
            }
            // Any other failure was a refusal too, or has stopped the card.
            outcome => outcome?,
        }
        // SAFETY: as in `new`; the old ring gives way to this one.
        let new = unsafe { card.context.cq_ring(cqn, &ring.buffer, &self.record, 0) };
        *leaving = Some(mem::replace(current, ring));
        Ok(new)
    }

    fn resized(&self) {
        self.rings.lock(self.number.card.function.clock()).1 = None;
    }
}
