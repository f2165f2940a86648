//! The contexts of completion queues and shared receive queues, and the memory of all queues.

use super::plan::record_pages;
use super::{Card, Mapped, Mthca, Ring};
use crate::backend::{QpSpec, Service};
use crate::families::hcr::commands::Commands;
use crate::families::hcr::firmware::plan::{Kind, Plan};
use crate::families::hcr::firmware::{Family, management};
use crate::families::hcr::icm;
use crate::families::mthca::layout::{
    ArbelSrqContext, CqContext, Cqe, Opcode, SEGMENT_SIZE, TavorSrqContext, Variant,
};
use crate::families::mthca::queues::{
    CqRecords, DoorbellRecord, QpGeometry, QpMemory, RECORD_PAGE, RECORD_PAGE_PRIVATE, SrqMemory,
    inline_in,
};
use crate::hal::BusAddr;
use crate::{Quantity, Result, Srqn};

/// The index by which Arbel's contexts name a record. Tavor's have zero there.
pub fn index(record: &Option<DoorbellRecord>) -> u32 {
    record.as_ref().map_or(0, DoorbellRecord::index)
}

/// A stride, as Arbel's contexts give it.
pub fn log_segments(log_stride: u8) -> u8 {
    log_stride - SEGMENT_SIZE.ilog2() as u8
}

/// Lends a page of doorbell records. It stays with the card until that is closed.
pub fn lender(card: &Card) -> impl Fn(u32, BusAddr) -> Result<()> {
    |index, bus| {
        let address = card.family.figures.record_page(&card.plan, index);
        icm::lend_context(&mut card.state().commands, address, bus, RECORD_PAGE)
    }
}

/// See [`Family::own_bytes`]. The records are those of a full card.
pub fn own_bytes(mthca: &Mthca, plan: &Plan, page: usize) -> (usize, usize) {
    let (pages, limits) = (|bytes: usize| bytes.next_multiple_of(page), &plan.limits);
    let rings = QpGeometry::new(Service::Reliable, Mthca::SPECIAL_SIZES);
    let rings = management::count(plan) * pages(rings.map_or(0, |geometry| geometry.send.end()));
    let cq = pages(management::completions(plan).next_power_of_two() as usize * Cqe::SIZE);
    let records = match mthca.variant() {
        Variant::Tavor => 0,
        Variant::Arbel => record_pages(limits.qps, limits.cqs, limits.srqs) as usize,
    };
    // An open card has two such pages; the links of later ones count with their queues.
    (rings + cq + records * RECORD_PAGE, records.min(2) * RECORD_PAGE_PRIVATE)
}

/// A queue pair's memory, with its sizes lowered to what the card takes.
pub fn qp_memory(card: &Card, spec: &QpSpec) -> Result<QpMemory> {
    let most_inline = inline_in(spec.service, card.family.figures.wqe_bytes as usize);
    Quantity::InlineBytes.at_most(spec.sizes.inline_bytes, most_inline)?;
    let mut memory = card.family.context.qp_memory(spec, &lender(card))?;
    let (sizes, limits) = (&mut memory.geometry.sizes, &card.plan.limits);
    sizes.inline_bytes = sizes.inline_bytes.min(most_inline);
    sizes.send_sges = sizes.send_sges.min(limits.send_sges);
    sizes.recv_sges = sizes.recv_sges.min(limits.recv_sges);
    Ok(memory)
}

/// The part of a context that describes its ring, which is all that a resize takes.
pub fn ring_context(Ring { buffer, mapped }: &Ring) -> CqContext {
    CqContext::ZERO
        .with(CqContext::LOG_SIZE, buffer.entries.trailing_zeros() as u8)
        .with(CqContext::LKEY, mapped.key())
}

pub fn start_cq(cqn: u32, ring: &Ring, records: &CqRecords) -> Result<()> {
    let (card, plan) = (ring.mapped.card(), &*ring.mapped.card().plan);
    let context = ring_context(ring)
        .with(CqContext::TRANSLATED, true)
        .with(CqContext::UAR, card.family.figures.uar)
        .with(CqContext::ERROR_EQN, plan.eqn as u8)
        .with(CqContext::EQN, plan.eqn as u8)
        .with(CqContext::PD, plan.own(Kind::Pd))
        .with(CqContext::CQN, cqn)
        .with(CqContext::CONSUMER, plan.first_index)
        .with(CqContext::PRODUCER, plan.first_index)
        .with(CqContext::CONSUMER_RECORD, index(&records.consumer))
        .with(CqContext::ARM_RECORD, index(&records.arm));
    card.send(Opcode::SW2HW_CQ.on(cqn), &context.0)
}

pub fn start_srq(srqn: u32, pd: u32, memory: &SrqMemory, mapped: &Mapped) -> Result<()> {
    /// What Linux gives as [`ArbelSrqContext::EQN`]. Its events go where `MAP_EQ` says all the same.
    const EQN: u8 = 1;
    let card = mapped.card();
    let (command, uar) = (Opcode::SW2HW_SRQ.on(srqn), card.family.figures.uar);
    let log_segments = log_segments(memory.geometry.log_stride);
    if card.family.variant() == Variant::Tavor {
        let context = TavorSrqContext::ZERO
            .with(TavorSrqContext::SIZE_UNITS, 1 << log_segments)
            .with(TavorSrqContext::PD, pd)
            .with(TavorSrqContext::LKEY, mapped.key())
            .with(TavorSrqContext::UAR, uar);
        return card.send(command, &context.0);
    }
    let context = ArbelSrqContext::ZERO
        .with(ArbelSrqContext::LOG_SIZE, memory.geometry.entries.trailing_zeros() as u8)
        .with(ArbelSrqContext::SRQN, Srqn(srqn))
        .with(ArbelSrqContext::LKEY, mapped.key())
        .with(ArbelSrqContext::RECORD, index(&memory.record))
        .with(ArbelSrqContext::LOG_STRIDE, log_segments)
        .with(ArbelSrqContext::UAR, uar)
        .with(ArbelSrqContext::EQN, EQN)
        .with(ArbelSrqContext::PD, pd);
    card.send(command, &context.0)
}

pub fn srq_limit(variant: Variant, commands: &Commands) -> u16 {
    match variant {
        Variant::Tavor => commands.answer::<TavorSrqContext>(0).get(TavorSrqContext::LIMIT),
        Variant::Arbel => commands.answer::<ArbelSrqContext>(0).get(ArbelSrqContext::LIMIT),
    }
}
