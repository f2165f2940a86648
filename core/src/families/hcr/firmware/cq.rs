//! Completion queues.

use core::mem;
use core::time::Duration;

use super::Family;
use super::card::{Card, Mapped, Number};
use super::plan::Kind;
use crate::backend::{CqObject, Id, Lock, NewRing, Object};
use crate::driver::events::Queue;
use crate::families::hcr::cq_buffer::CqBuffer;
use crate::families::hcr::layout::{Opcode, Status};
use crate::{Access, Cqn, Error, Result};

pub struct Ring<F: Family> {
    pub mapped: Mapped<F>,
    pub buffer: CqBuffer,
}

impl<F: Family> Ring<F> {
    fn new(card: &'static Card<F>, capacity: u32) -> Result<Self> {
        let (buffer, pd) = (card.family.cq_buffer(capacity)?, card.plan.own(Kind::Pd));
        Ok(Self { mapped: card.map_ring(&buffer.buffer, pd, Access::LOCAL_WRITE)?, buffer })
    }
}

pub struct Cq<F: Family> {
    /// The card's ring, and the one that a resize is leaving.
    rings: Lock<(Ring<F>, Option<Ring<F>>)>,
    records: F::CqRecords,
    number: Number<F>,
}

impl<F: Family> Cq<F> {
    pub fn new(number: Number<F>, capacity: u32) -> Result<(Self, NewRing)> {
        let ring = Ring::new(number.card, capacity)?;
        // SAFETY: the object owns the buffer and the records.
        let (records, new) = unsafe { F::start_cq(number.index, &ring) }?;
        Ok((Self { rings: Lock::new((ring, None)), records, number }, new))
    }
}

impl<F: Family> Drop for Cq<F> {
    fn drop(&mut self) {
        let Number { card, index, .. } = self.number;
        card.forget_events(Queue::Cq(Cqn(index)));
        card.cq_events.clear(index);
    }
}

impl<F: Family> Object for Cq<F> {
    fn id(&self) -> Id {
        self.number.id()
    }

    fn destroy(&self) -> Result<()> {
        self.number.card.take_back(Opcode::HW2SW_CQ.on(self.number.index))
    }
}

impl<F: Family> CqObject for Cq<F> {
    fn take_events(&self) -> Result<u32> {
        let card = self.number.card;
        let take = || card.cq_events.take(self.number.index);
        match card.try_drained(|_| take()).unwrap_or_else(take)? {
            0 => card.function.running().map(|()| 0),
            events => Ok(events),
        }
    }

    fn watch(&self, is_watched: bool) {
        self.number.card.cq_events.watch(self.number.index, is_watched);
    }

    fn wait(&self, timeout: Duration) -> Result<()> {
        let card = self.number.card;
        card.wait(timeout, &|_| card.cq_events.any(self.number.index));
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
        // SAFETY: as in `new`; the old ring gives way to this one.
        let new = match unsafe { F::move_cq(cqn, &ring, &self.records) } {
            Err(error) if Status::BAD_SIZE.caused(error) => {
                return Err(Error::Invalid(
                    "the completion queue holds more completions than its new capacity",
                ));
            }
            // Any other failure was a refusal too, or has stopped the card.
            outcome => outcome?,
        };
        mem::swap(current, leaving.insert(ring));
        Ok(new)
    }

    fn resized(&self) {
        self.rings.lock(self.number.card.function.clock()).1 = None;
    }
}
