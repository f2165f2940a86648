//! Shared receive queues.

use super::Family;
use super::card::{Card, Mapped, Number};
use super::plan::Kind;
use crate::backend::{Id, NewSrq, Object, SrqObject, SrqSpec};
use crate::driver::events::Queue;
use crate::families::hcr::layout::Opcode;
use crate::{Result, Srqn};

struct Srq<F: Family> {
    _mapped: Mapped<F>,
    _memory: F::SrqMemory,
    number: Number<F>,
}

pub fn create<F: Family>(card: &'static Card<F>, spec: &SrqSpec) -> Result<NewSrq> {
    let number = card.number(Kind::Srq)?;
    // SAFETY: the object owns the memory.
    let (_mapped, _memory, ring, sges) = unsafe { F::start_srq(card, number.index, spec) }?;
    Ok(NewSrq { object: card.own(Srq { _mapped, _memory, number })?.into(), ring, sges })
}

impl<F: Family> Drop for Srq<F> {
    fn drop(&mut self) {
        self.number.card.forget_events(Queue::Srq(Srqn(self.number.index)));
    }
}

impl<F: Family> Object for Srq<F> {
    fn id(&self) -> Id {
        self.number.id()
    }

    fn destroy(&self) -> Result<()> {
        self.number.card.take_back(Opcode::HW2SW_SRQ.on(self.number.index))
    }
}

impl<F: Family> SrqObject for Srq<F> {
    fn set_limit(&self, limit: u32) -> Result<()> {
        let command = Opcode::ARM_SRQ.on(self.number.index);
        self.number.card.state().commands.order_with(command, limit.into())
    }

    fn limit(&self) -> Result<u32> {
        let commands = &mut self.number.card.state().commands;
        commands.fetch(Opcode::QUERY_SRQ.on(self.number.index))?;
        Ok(self.number.card.family.srq_limit(commands).into())
    }
}
