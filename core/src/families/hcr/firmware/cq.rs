//! Completion queues.

use core::mem;
use core::time::Duration;

use super::Family;
use super::card::{Card, Mapped, Number};
use super::plan::Kind;
use crate::backend::{CqObject, CqSpec, Id, Lock, NewRing, Object};
use crate::driver::events::{EventSource, Queue};
use crate::families::hcr::layout::{Opcode, Status};
use crate::families::mellanox::cq_buffer::{CqBuffer, TOO_FULL_TO_RESIZE, UNFINISHED_RESIZE};
use crate::{Access, Cqn, Result};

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
    pub fn new(number: Number<F>, spec: &CqSpec) -> Result<(Self, NewRing)> {
        let ring = Ring::new(number.card, spec.capacity)?;
        // SAFETY: the object owns the buffer and the records.
        let (records, new) = unsafe { F::start_cq(number.index, &ring, spec) }?;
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
        card.take_cq_events(&card.cq_events, self.number.index, card.function)
    }

    fn watch(&self, is_watched: bool) {
        self.number.card.cq_events.watch(self.number.index, is_watched);
    }

    fn has_events(&self) -> bool {
        self.number.card.cq_events.any(self.number.index)
    }

    fn wait(&self, timeout: Duration) -> Result<()> {
        self.number.card.wait(timeout, &|_| self.has_events());
        Ok(())
    }

    fn resize(&self, capacity: u32) -> Result<NewRing> {
        let (card, cqn) = (self.number.card, self.number.index);
        let (current, leaving) = &mut *self.rings.lock(card.function.clock());
        if leaving.is_some() {
            return Err(UNFINISHED_RESIZE);
        }
        let ring = Ring::new(card, capacity)?;
        // SAFETY: as in `new`; the old ring gives way to this one.
        let new = match unsafe { F::move_cq(cqn, &ring, &self.records) } {
            Err(error) if Status::BAD_SIZE.caused(error) => return Err(TOO_FULL_TO_RESIZE),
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
