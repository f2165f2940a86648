//! The contexts of completion queues and shared receive queues.

use super::{Card, Mapped};
use crate::backend::{Record, SrqSpec};
use crate::families::hcr::firmware::plan::Kind;
use crate::families::mlx4::layout::{
    CqContext, CqRecord, FIRST_QUEUE_UAR, MODIFY_CQ_RESIZE, Opcode, SEGMENT_SIZE, SrqContext,
};
use crate::families::mlx4::queues::{CqBuffer, SrqMemory};
use crate::memory::store;
use crate::{Result, Srqn};

/// The part of a context that describes its ring, which is all that a resize takes.
fn ring_context((buffer, mapped): (&CqBuffer, &Mapped)) -> CqContext {
    CqContext::ZERO
        .with(CqContext::LOG_SIZE, buffer.entries.trailing_zeros() as u8)
        .with(CqContext::LOG_PAGE_SIZE, mapped.pages.list.log_page_size())
        .with(CqContext::MTT_OFFSET, mapped.pages.list.offset())
}

pub fn start_cq(card: &Card, cqn: u32, ring: (&CqBuffer, &Mapped)) -> Result<Record> {
    let (record, first) = (card.family.context.record()?, card.plan.first_index);
    let value = CqRecord::ZERO.with(CqRecord::CONSUMER, first);
    // SAFETY: the record is this queue's, and the card does not know of it yet.
    unsafe { store(record.cpu(), value, CqRecord::CONSUMER) };
    let context = ring_context(ring)
        .with(CqContext::CONSUMER, first)
        .with(CqContext::PRODUCER, first)
        .with(CqContext::UAR, FIRST_QUEUE_UAR)
        .with(CqContext::EQN, card.plan.eqn as u8)
        .with(CqContext::RECORD, record.bus().0);
    card.send(Opcode::SW2HW_CQ.on(cqn), &context.0).map(|()| record)
}

pub fn move_cq(card: &Card, cqn: u32, ring: (&CqBuffer, &Mapped)) -> Result<()> {
    card.send(Opcode::MODIFY_CQ.on(cqn).variant(MODIFY_CQ_RESIZE), &ring_context(ring).0)
}

pub fn start_srq(
    card: &Card,
    srqn: u32,
    spec: &SrqSpec,
    (memory, mapped): (&SrqMemory, &Mapped),
) -> Result<()> {
    let (domain, cq) = spec
        .xrc
        .map_or((card.plan.own(Kind::XrcDomain), 0), |(domain, cq)| (domain.number, cq.number));
    let context = SrqContext::ZERO
        .with(SrqContext::LOG_SIZE, memory.geometry.log_entries)
        .with(SrqContext::SRQN, Srqn(srqn))
        .with(SrqContext::LOG_STRIDE, memory.geometry.log_stride - SEGMENT_SIZE.ilog2() as u8)
        .with(SrqContext::XRCD, domain as u16)
        .with(SrqContext::CQN, cq)
        .with(SrqContext::LOG_PAGE_SIZE, mapped.pages.list.log_page_size())
        .with(SrqContext::MTT_OFFSET, mapped.pages.list.offset())
        .with(SrqContext::PD, spec.pd.number)
        .with(SrqContext::RECORD, memory.record.bus().0);
    card.send(Opcode::SW2HW_SRQ.on(srqn), &context.0)
}
