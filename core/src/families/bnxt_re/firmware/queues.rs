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

/// A CQ or an SRQ: a queue whose events come on the notification queue.
struct Notifier {
    card: &'static Card,
    kind: &'static Kind,
    handle: u64,
    number: u32,
}

impl Notifier {
    /// `create` is given the queue's handle, and returns its number.
    fn new(
        card: &'static Card,
        kind: &'static Kind,
        create: impl FnOnce(&mut Commands, u64) -> Result<u32>,
    ) -> Result<Self> {
        let commands = &mut card.state().commands;
        let handle = (kind.registry)(&mut commands.events).reserve()?;
        let outcome = create(commands, handle);
        let registry = (kind.registry)(&mut commands.events);
        let number = outcome.inspect_err(|_| _ = registry.free(handle as u32))?;
        registry.assign(handle, number);
        card.function.ring(bell(kind.enable, number));
        Ok(Self { card, kind, handle, number })
    }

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

    /// # Safety
    ///
    /// This value outlives what is returned, and is asked once.
    unsafe fn poller(&self, queue: &Notifier) -> Result<NewRing> {
        // SAFETY: the card owns the context, and the caller vouches for the rest.
        unsafe { queue.card.context.cq_ring(queue.number, &self.buffer, CqStart::FIRST) }
    }
}

pub struct Cq {
    queue: Notifier,
    /// The card's ring, and the one that a resize is leaving.
    rings: Lock<(Ring, Option<Ring>)>,
}

pub fn create_cq(card: &'static Card, capacity: u32) -> Result<NewCq> {
    let ring = Ring::new(card, capacity)?;
    let queue = Notifier::new(card, &CQ, |commands, handle| {
        let command = CreateCq::ZERO
            .with(CreateCq::HANDLE, handle)
            .with(CreateCq::NOTIFICATION_RING, commands.events.ring.id)
            .with(CreateCq::ENTRIES, ring.buffer.entries)
            .with(CreateCq::PAGING, ring.list.compact_paging())
            .with(CreateCq::ADDRESS, ring.list.address);
        commands.run(Opcode::CREATE_CQ, command)
    })?;
    // SAFETY: the object owns the ring.
    let new = unsafe { ring.poller(&queue) };
    let object = card.own(Cq { queue, rings: Lock::new((ring, None)) })?;
    Ok(NewCq { object: object.into(), ring: new? })
}

impl Object for Cq {
    fn id(&self) -> Id {
        self.queue.id()
    }

    fn destroy(&self) -> Result<()> {
        self.queue.destroy()
    }
}

impl CqObject for Cq {
    fn take_events(&self) -> Result<u32> {
        let card = self.queue.card;
        let take = || card.cq_events.take(self.queue.handle as u32);
        match card.try_drained(|_| take()).unwrap_or_else(take)? {
            0 => card.function.running().map(|()| 0),
            events => Ok(events),
        }
    }

    fn watch(&self, is_watched: bool) {
        self.queue.card.cq_events.watch(self.queue.handle as u32, is_watched);
    }

    fn raise(&self) {
        let Card { cq_events, function, .. } = self.queue.card;
        cq_events.count(self.queue.handle as u32);
        function.soft_interrupt.raise(function);
    }

    fn wait(&self, timeout: Duration) -> Result<()> {
        let card = self.queue.card;
        card.wait(timeout, &|_| card.cq_events.any(self.queue.handle as u32));
        Ok(())
    }

    fn resize(&self, capacity: u32) -> Result<NewRing> {
        let card = self.queue.card;
        let (current, leaving) = &mut *self.rings.lock(card.function.clock());
        if leaving.is_some() {
            return Err(Error::Invalid(
                "the card never finished this completion queue's last resize",
            ));
        }
        let ring = Ring::new(card, capacity)?;
        // SAFETY: the object owns the ring if the card takes it, and the poller is dropped if not.
        let new = unsafe { ring.poller(&self.queue) }?;
        let command = ResizeCq::ZERO
            .with(ResizeCq::CQ, self.queue.number)
            .with(ResizeCq::ENTRIES, ring.buffer.entries)
            .with(ResizeCq::LEVELS, ring.list.levels)
            .with(ResizeCq::ADDRESS, ring.list.address);
        // A failure was a refusal, or has stopped the card.
        card.state().commands.run(Opcode::RESIZE_CQ, command)?;
        *leaving = Some(mem::replace(current, ring));
        Ok(new)
    }

    fn resized(&self) {
        self.rings.lock(self.queue.card.function.clock()).1 = None;
    }
}

struct Srq {
    queue: Notifier,
    _list: PageList,
    _memory: (DmaBuffer, RingGeometry),
}

pub fn create_srq(card: &'static Card, spec: &SrqSpec) -> Result<NewSrq> {
    let memory = card.context.srq_memory(spec.depth)?;
    let (buffer, geometry) = &memory;
    let list = PageList::of(card.function.dma(), buffer, geometry.bytes(), Use::Ring)?;
    let queue = Notifier::new(card, &SRQ, |commands, handle| {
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
    let (ring, sges) = (unsafe { card.context.srq_ring(queue.number, &memory) }, geometry.sges());
    Ok(NewSrq { object: card.own(Srq { queue, _list: list, _memory: memory })?.into(), ring, sges })
}

impl Object for Srq {
    fn id(&self) -> Id {
        self.queue.id()
    }

    fn destroy(&self) -> Result<()> {
        self.queue.destroy()
    }
}

impl SrqObject for Srq {
    fn set_limit(&self, limit: u32) -> Result<()> {
        let card = self.queue.card;
        // Taking the last event is what lets the queue raise another.
        card.state().commands.drain();
        card.function.running()?;
        card.function
            .ring(bell(DoorbellKind::SRQ_ARM, self.queue.number).with(Doorbell::INDEX, limit));
        Ok(())
    }

    fn limit(&self) -> Result<u32> {
        let answer: SrqAnswer =
            self.queue.card.state().commands.query(Opcode::QUERY_SRQ, naming(self.queue.number))?;
        Ok(answer.get(SrqAnswer::LIMIT).into())
    }
}
