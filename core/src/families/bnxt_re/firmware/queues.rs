//! Completion queues and shared receive queues.

use core::mem;
use core::time::Duration;

use super::card::Card;
use super::commands::{Commands, naming};
use super::events::{Events, bell};
use super::pages::{PageList, Use};
use super::registry::Registry;
use crate::backend::{
    CqObject, DmaBuffer, Id, Lock, NewCq, NewRing, NewSrq, Object, SrqObject, SrqSpec,
};
use crate::driver::events::Queue;
use crate::families::bnxt_re::layout::{
    Cqe, CreateCq, CreateSrq, Doorbell, DoorbellKind, Opcode, ResizeCq, SrqAnswer,
};
use crate::families::bnxt_re::queues::{CqBuffer, CqStart, RingGeometry};
use crate::{Cqn, Error, Result, Srqn};

/// What the two kinds differ in.
struct Kind {
    registry: fn(&mut Events) -> &mut Registry,
    enable: DoorbellKind,
    destroy: Opcode,
    /// What is left to do for the queue with that index and number, once it is destroyed.
    forget: fn(&mut Commands, u32, u32),
}

const CQ: Kind = Kind {
    registry: |events| &mut events.cqs,
    enable: DoorbellKind::CQ_ARM_ENABLE,
    destroy: Opcode::DESTROY_CQ,
    forget: |commands, index, number| {
        commands.events.cq_events.clear(index);
        commands.forget_events(Queue::Cq(Cqn(number)));
    },
};
const SRQ: Kind = Kind {
    registry: |events| &mut events.srqs,
    enable: DoorbellKind::SRQ_ARM_ENABLE,
    destroy: Opcode::DESTROY_SRQ,
    forget: |commands, _, number| commands.forget_events(Queue::Srq(Srqn(number))),
};

impl Kind {
    /// Returns a new queue's handle and number. `create` is given the first, and returns the second.
    fn create(
        &self,
        card: &Card,
        create: impl FnOnce(&mut Commands, u64) -> Result<u32>,
    ) -> Result<(u64, u32)> {
        let commands = &mut card.state().commands;
        let handle = (self.registry)(&mut commands.events).reserve()?;
        let outcome = create(commands, handle);
        let registry = (self.registry)(&mut commands.events);
        let number = outcome.inspect_err(|_| _ = registry.free(handle as u32))?;
        registry.assign(handle, number);
        card.function.ring(bell(self.enable, number));
        Ok((handle, number))
    }
}

/// A CQ or an SRQ: a queue whose events come on the notification queue.
struct Notifier<M> {
    card: &'static Card,
    kind: &'static Kind,
    handle: u64,
    number: u32,
    memory: M,
}

impl<M: Send + Sync + 'static> Object for Notifier<M> {
    fn id(&self) -> Id {
        Id { number: self.number, handle: 0 }
    }

    fn destroy(&self) -> Result<()> {
        let commands = &mut self.card.state().commands;
        commands.take_back(self.kind.destroy, naming(self.number))?;
        (self.kind.registry)(&mut commands.events).free(self.handle as u32);
        (self.kind.forget)(commands, self.handle as u32, self.number);
        Ok(())
    }
}

struct Ring {
    list: PageList,
    buffer: CqBuffer,
}

impl Ring {
    fn new(card: &Card, capacity: u32) -> Result<Self> {
        let buffer = card.context.cq_buffer(capacity)?;
        let bytes = buffer.entries as usize * Cqe::SIZE;
        Ok(Self {
            list: PageList::of(card.function.dma(), &buffer.buffer, bytes, Use::Ring)?,
            buffer,
        })
    }
}

/// Its memory is the card's ring, and the one that a resize is leaving.
type Cq = Notifier<Lock<(Ring, Option<Ring>)>>;

pub fn create_cq(card: &'static Card, capacity: u32) -> Result<NewCq> {
    let ring = Ring::new(card, capacity)?;
    let (handle, number) = CQ.create(card, |commands, handle| {
        let command = CreateCq::ZERO
            .with(CreateCq::HANDLE, handle)
            .with(CreateCq::NOTIFICATION_RING, commands.events.ring.id)
            .with(CreateCq::ENTRIES, ring.buffer.entries)
            .with(CreateCq::PAGING, ring.list.compact_paging())
            .with(CreateCq::ADDRESS, ring.list.address);
        commands.run(Opcode::CREATE_CQ, command)
    })?;
    // SAFETY: the object owns the ring, and the card the context.
    let new = unsafe { card.context.cq_ring(number, &ring.buffer, CqStart::FIRST) };
    let object =
        card.own(Cq { card, kind: &CQ, handle, number, memory: Lock::new((ring, None)) })?;
    Ok(NewCq { object: object.into(), ring: new? })
}

impl CqObject for Cq {
    fn take_events(&self) -> Result<u32> {
        let card = self.card;
        let take = || card.cq_events.take(self.handle as u32);
        match card.try_drained(|_| take()).unwrap_or_else(take)? {
            0 => card.function.running().map(|()| 0),
            events => Ok(events),
        }
    }

    fn watch(&self, is_watched: bool) {
        self.card.cq_events.watch(self.handle as u32, is_watched);
    }

    fn raise(&self) {
        let Card { cq_events, function, .. } = self.card;
        cq_events.count(self.handle as u32);
        function.soft_interrupt.raise(function);
    }

    fn has_events(&self) -> bool {
        self.card.cq_events.any(self.handle as u32)
    }

    fn wait(&self, timeout: Duration) -> Result<()> {
        self.card.wait(timeout, &|_| self.has_events());
        Ok(())
    }

    fn resize(&self, capacity: u32) -> Result<NewRing> {
        let card = self.card;
        let (current, leaving) = &mut *self.memory.lock(card.function.clock());
        if leaving.is_some() {
            return Err(Error::Invalid(
                "the card never finished this completion queue's last resize",
            ));
        }
        let ring = Ring::new(card, capacity)?;
        // SAFETY: the object owns the ring if the card takes it, and the poller is dropped if not.
        let new = unsafe { card.context.cq_ring(self.number, &ring.buffer, CqStart::FIRST) }?;
        let command = ResizeCq::ZERO
            .with(ResizeCq::CQ, self.number)
            .with(ResizeCq::ENTRIES, ring.buffer.entries)
            .with(ResizeCq::LEVELS, ring.list.levels)
            .with(ResizeCq::ADDRESS, ring.list.address);
        // A failure was a refusal, or has stopped the card.
        card.state().commands.run(Opcode::RESIZE_CQ, command)?;
        *leaving = Some(mem::replace(current, ring));
        Ok(new)
    }

    fn resized(&self) {
        self.memory.lock(self.card.function.clock()).1 = None;
    }
}

type Srq = Notifier<(PageList, (DmaBuffer, RingGeometry))>;

pub fn create_srq(card: &'static Card, spec: &SrqSpec) -> Result<NewSrq> {
    let memory = card.context.srq_memory(spec.depth)?;
    let (buffer, geometry) = &memory;
    let list = PageList::of(card.function.dma(), buffer, geometry.bytes(), Use::Ring)?;
    let (handle, number) = SRQ.create(card, |commands, handle| {
        let command = CreateSrq::ZERO
            .with(CreateSrq::HANDLE, handle)
            .with(CreateSrq::NOTIFICATION_RING, commands.events.ring.id)
            .with(CreateSrq::PD, spec.pd.number)
            .with(CreateSrq::ENTRIES, geometry.entries as u16)
            .with(CreateSrq::PAGING, list.compact_paging())
            .with(CreateSrq::ADDRESS, list.address);
        commands.run(Opcode::CREATE_SRQ, command)
    })?;
    // SAFETY: the object owns the memory, and the card the context.
    let (ring, sges) = (unsafe { card.context.srq_ring(number, &memory) }, geometry.sges());
    let object = card.own(Srq { card, kind: &SRQ, handle, number, memory: (list, memory) })?;
    Ok(NewSrq { object: object.into(), ring, sges })
}

impl SrqObject for Srq {
    fn set_limit(&self, limit: u32) -> Result<()> {
        let card = self.card;
        // Taking the last event is what lets the queue raise another.
        card.state().commands.drain();
        card.function.running()?;
        card.function.ring(bell(DoorbellKind::SRQ_ARM, self.number).with(Doorbell::INDEX, limit));
        Ok(())
    }

    fn limit(&self) -> Result<u32> {
        let answer: SrqAnswer =
            self.card.state().commands.query(Opcode::QUERY_SRQ, naming(self.number))?;
        Ok(answer.get(SrqAnswer::LIMIT).into())
    }
}
