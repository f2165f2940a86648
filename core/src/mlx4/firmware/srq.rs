//! Shared receive queues.

use super::card::{Card, Listed, Number};
use super::plan::Kind;
use crate::Result;
use crate::backend::{Id, NewSrq, Object, SrqObject, SrqSpec};
use crate::mlx4::layout::{NO_OUTPUT, Opcode, SEGMENT_SIZE, SrqContext};
use crate::mlx4::queues::SrqMemory;

struct Srq {
    _pages: Listed,
    _memory: SrqMemory,
    number: Number,
}

pub fn create(card: &'static Card, spec: &SrqSpec) -> Result<NewSrq> {
    let number = card.number(Kind::Srq)?;
    let memory = card.context.srq_memory(spec.depth, spec.sges)?;
    let pages = card.list_ring(&memory.buffer)?;
    // SAFETY: the object owns the memory.
    let (ring, sges) = (unsafe { memory.ring() }, memory.sges());
    let (domain, cq) = spec
        .xrc
        .map_or((card.plan.own(Kind::XrcDomain), 0), |(domain, cq)| (domain.number, cq.number));
    let context = SrqContext::ZERO
        .with(SrqContext::LOG_SIZE, memory.geometry.log_entries)
        .with(SrqContext::SRQN, crate::Srqn(number.index))
        .with(SrqContext::LOG_STRIDE, memory.geometry.log_stride - SEGMENT_SIZE.ilog2() as u8)
        .with(SrqContext::XRCD, domain as u16)
        .with(SrqContext::CQN, cq)
        .with(SrqContext::LOG_PAGE_SIZE, pages.list.log_page_size())
        .with(SrqContext::MTT_OFFSET, pages.list.offset())
        .with(SrqContext::PD, spec.pd.number)
        .with(SrqContext::RECORD, memory.record.bus().0);
    card.state().commands.send(Opcode::SW2HW_SRQ.on(number.index), &context.0)?;
    Ok(NewSrq {
        object: card.own(Srq { _pages: pages, _memory: memory, number })?.into(),
        ring,
        sges,
    })
}

impl Object for Srq {
    fn id(&self) -> Id {
        self.number.id()
    }

    fn destroy(&self) -> Result<()> {
        self.number
            .card
            .state()
            .commands
            .take_back(Opcode::HW2SW_SRQ.on(self.number.index).variant(NO_OUTPUT))
    }
}

impl SrqObject for Srq {
    fn set_limit(&self, limit: u32) -> Result<()> {
        self.number
            .card
            .state()
            .commands
            .order(Opcode::ARM_SRQ.on(self.number.index).input(limit.into()))
    }

    fn limit(&self) -> Result<u32> {
        let context: SrqContext =
            self.number.card.state().commands.query(Opcode::QUERY_SRQ.on(self.number.index))?;
        Ok(context.get(SrqContext::LIMIT).into())
    }
}
