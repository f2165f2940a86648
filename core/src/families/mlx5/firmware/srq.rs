//! Shared receive queues. The firmware has two kinds: RMPs, and those for XRC.

use super::card::{Card, Counted, Handle, Kind};
use crate::Result;
use crate::backend::{Id, Object, SharedRing, SrqObject, SrqSpec};
use crate::driver::pages::Pages;
use crate::families::mlx5::layout::{
    ARM_XRC_SRQ, CommandHead, CreateQueue, CreateXrcSrq, NO_USER_INDEX, Opcode, PAGE_SHIFT,
    QueueState, SEGMENT_SIZE, WorkQueueContext as Ring, XrcSrqContext as Xrc,
};
use crate::families::mlx5::queues::SrqMemory;

const RMP: Kind = (Opcode::CREATE_RMP, Opcode::DESTROY_RMP, Some(Counted::Srqs));
const XRC_SRQ: Kind = (Opcode::CREATE_XRC_SRQ, Opcode::DESTROY_XRC_SRQ, Some(Counted::Srqs));

pub struct Srq {
    handle: Handle,
    is_xrc: bool,
    memory: SrqMemory,
}

impl Srq {
    pub fn new(card: &'static Card, spec: &SrqSpec) -> Result<(Self, SharedRing)> {
        card.state().require_room(Counted::Srqs, 0)?;
        let memory = card.context.srq_memory(spec.depth, spec.sges)?;
        // SAFETY: the object owns the memory, and outlives the ring.
        let ring = unsafe { card.context.srq_ring(&memory) };
        let (geometry, record) = (memory.geometry, memory.record.bus().0);
        let handle = Pages::of_start(&memory.buffer, geometry.bytes(), |pages| {
            let log_page_size = (pages.shift - PAGE_SHIFT) as u8;
            let (kind, command) = if let Some((domain, cq)) = spec.xrc {
                let context = Xrc::ZERO
                    .with(Xrc::LOG_SIZE, geometry.log_entries)
                    .with(Xrc::LOG_STRIDE, geometry.log_stride - SEGMENT_SIZE.ilog2() as u8)
                    .with(Xrc::XRCD, domain.number)
                    .with(Xrc::CQN, cq.number)
                    .with(Xrc::LOG_PAGE_SIZE, log_page_size)
                    .with(Xrc::USER_INDEX, NO_USER_INDEX)
                    .with(Xrc::PD, spec.pd.number)
                    .with(Xrc::RECORD, record);
                (XRC_SRQ, CreateXrcSrq::ZERO.with(CreateXrcSrq::CONTEXT, context).0)
            } else {
                let ring = Ring::ZERO
                    .with(Ring::PD, spec.pd.number)
                    .with(Ring::RECORD, record)
                    .with(Ring::LOG_STRIDE, geometry.log_stride)
                    .with(Ring::LOG_PAGE_SIZE, log_page_size)
                    .with(Ring::LOG_SIZE, geometry.log_entries);
                (RMP, ready(ring).0)
            };
            kind.0.with_bytes(&command).with_pages(pages, |call| card.create(kind, call))
        })?;
        Ok((Self { handle, is_xrc: spec.xrc.is_some(), memory }, ring))
    }

    pub fn sges(&self) -> u32 {
        self.memory.sges()
    }
}

fn ready(ring: Ring) -> CreateQueue {
    CreateQueue::ZERO.with(CreateQueue::STATE, QueueState::READY).with(CreateQueue::RING, ring)
}

impl Object for Srq {
    fn id(&self) -> Id {
        self.handle.id()
    }

    fn destroy(&self) -> Result<()> {
        self.handle.destroy()
    }
}

impl SrqObject for Srq {
    fn set_limit(&self, limit: u32) -> Result<()> {
        let (commands, number) = (&mut self.handle.card.state().commands, self.handle.number);
        if self.is_xrc {
            return commands
                .order(Opcode::ARM_XRC_SRQ.on(number).modifier(ARM_XRC_SRQ).argument(limit));
        }
        let change = ready(Ring::ZERO.with(Ring::LIMIT, limit as u16))
            .with(
                CreateQueue::HEAD,
                CommandHead::ZERO.with(CommandHead::STATE, QueueState::READY.0),
            )
            .with(CreateQueue::SET_LIMIT, true);
        commands.order(Opcode::MODIFY_RMP.with(&change).number(number))
    }

    fn limit(&self) -> Result<u32> {
        let (commands, number) = (&mut self.handle.card.state().commands, self.handle.number);
        Ok(u32::from(if self.is_xrc {
            let reply: CreateXrcSrq = commands.query(Opcode::QUERY_XRC_SRQ.on(number))?;
            reply.get(CreateXrcSrq::CONTEXT).get(Xrc::LIMIT)
        } else {
            let reply: CreateQueue = commands.query(Opcode::QUERY_RMP.on(number))?;
            reply.get(CreateQueue::RING).get(Ring::LIMIT)
        }))
    }
}
