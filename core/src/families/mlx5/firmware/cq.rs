//! Completion queues.

use core::mem;
use core::time::Duration;

use super::call::Call;
use super::card::{Card, Counted, Handle, Kind};
use crate::Result;
use crate::backend::{CqObject, Id, Lock, NewCq, NewRing, Object, Record};
use crate::driver::events::EventSource;
use crate::driver::pages::Pages;
use crate::families::mellanox::cq_buffer::{TOO_FULL_TO_RESIZE, UNFINISHED_RESIZE};
use crate::families::mlx5::layout::{
    CqContext, CqRecord, Cqe, CreateCq, Opcode, PAGE_SHIFT, RESIZE_CQ, RESIZE_FIELDS, Status,
};
use crate::families::mlx5::queues::CqBuffer;
use crate::memory::store;

const CQ: Kind = (Opcode::CREATE_CQ, Opcode::DESTROY_CQ, Some(Counted::Cqs));

pub struct Cq {
    pub handle: Handle,
    /// The card's ring, and the one that a resize is leaving.
    pub rings: Lock<(CqBuffer, Option<CqBuffer>)>,
    pub record: Record,
}

/// Runs `then` on a command that has `context`, with that ring in it.
fn with_ring<T>(
    opcode: Opcode,
    context: CqContext,
    ring: &CqBuffer,
    then: impl FnOnce(Call<'_>) -> T,
) -> T {
    Pages::of_start(&ring.buffer, ring.entries as usize * Cqe::SIZE, |pages| {
        let context = context
            .with(CqContext::LOG_SIZE, ring.entries.ilog2() as u8)
            .with(CqContext::LOG_PAGE_SIZE, (pages.shift - PAGE_SHIFT) as u8);
        opcode.with(&CreateCq::ZERO.with(CreateCq::CONTEXT, context)).with_pages(pages, then)
    })
}

pub fn create(card: &'static Card, capacity: u32) -> Result<NewCq> {
    let cq = card.own(Cq::new(card, capacity)?)?;
    let (rings, first) = (cq.rings.lock(card.function.clock()), card.survey.profile.first_index);
    // SAFETY: the card owns the context, and the object the buffer and the record.
    let ring = unsafe { card.context.cq_ring(cq.handle.number, &rings.0, &cq.record, first) };
    drop(rings);
    Ok(NewCq { object: cq.into(), ring })
}

impl Cq {
    pub fn new(card: &'static Card, capacity: u32) -> Result<Self> {
        card.state().require_room(Counted::Cqs, 0)?;
        let (ring, record) = (card.context.cq_buffer(capacity)?, card.context.record()?);
        let first = card.survey.profile.first_index;
        // SAFETY: the record is this queue's, and the card does not know of it yet.
        unsafe {
            store(record.cpu(), CqRecord::ZERO.with(CqRecord::CONSUMER, first), CqRecord::CONSUMER)
        };
        let context = CqContext::ZERO
            .with(CqContext::UAR, card.uar)
            .with(CqContext::EQN, card.eqn.into())
            .with(CqContext::CONSUMER, first)
            .with(CqContext::PRODUCER, first)
            .with(CqContext::RECORD, record.bus().0);
        let handle = with_ring(CQ.0, context, &ring, |call| card.create(CQ, call))?;
        Ok(Self { handle, rings: Lock::new((ring, None)), record })
    }

    /// Where its events are counted.
    pub fn place(&self) -> u32 {
        self.handle.card.place(Counted::Cqs, self.handle.number)
    }
}

impl Object for Cq {
    fn id(&self) -> Id {
        self.handle.id()
    }

    fn destroy(&self) -> Result<()> {
        self.handle.destroy()
    }
}

impl CqObject for Cq {
    fn take_events(&self) -> Result<u32> {
        let card = self.handle.card;
        card.take_cq_events(&card.cq_events, self.place(), card.function)
    }

    fn watch(&self, is_watched: bool) {
        self.handle.card.cq_events.watch(self.place(), is_watched);
    }

    fn has_events(&self) -> bool {
        self.handle.card.cq_events.any(self.place())
    }

    fn wait(&self, timeout: Duration) -> Result<()> {
        self.handle.card.wait(timeout, &|_| self.has_events());
        Ok(())
    }

    fn resize(&self, capacity: u32) -> Result<NewRing> {
        let Handle { card, number, .. } = self.handle;
        let (current, leaving) = &mut *self.rings.lock(card.function.clock());
        if leaving.is_some() {
            return Err(UNFINISHED_RESIZE);
        }
        let ring = card.context.cq_buffer(capacity)?;
        // Any failure was a refusal, or has stopped the card.
        with_ring(Opcode::MODIFY_CQ, CqContext::ZERO, &ring, |call| {
            card.state()
                .commands
                .order(call.number(number).modifier(RESIZE_CQ).argument(RESIZE_FIELDS))
        })
        .map_err(|error| if Status::BAD_SIZE.caused(error) { TOO_FULL_TO_RESIZE } else { error })?;
        // SAFETY: as in `create`; the old ring gives way to this one.
        let new = unsafe { card.context.cq_ring(number, &ring, &self.record, 0) };
        mem::swap(current, leaving.insert(ring));
        Ok(new)
    }

    fn resized(&self) {
        self.rings.lock(self.handle.card.function.clock()).1 = None;
    }
}
