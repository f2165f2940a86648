//! Event queues.

use super::buffer::{ENTRY_BYTES, EntryRing};
use super::command::Call;
use super::layout::{CreateEq, EqContext, EqDoorbell, Eqe, EventType};
use super::{Chip, Outcome, limits};
use crate::Rule;
use crate::families::mellanox::INDEX_MASK;
use crate::function::{Function, require, violation};

pub(super) struct Eq {
    /// Its indices are kept up to date.
    context: EqContext,
    ring: EntryRing,
    /// A bit for each type of event that it takes.
    events: u64,
    /// The next entry interrupts.
    is_armed: bool,
    /// The CQs whose events come here.
    pub(super) users: u32,
}

impl Eq {
    fn unread(&self) -> u32 {
        self.context.get(EqContext::PRODUCER).wrapping_sub(self.context.get(EqContext::CONSUMER))
            & INDEX_MASK
    }

    fn interrupt_if_due(&mut self, function: &mut Function) {
        // The card has no pin.
        if self.is_armed && self.unread() != 0 && function.config.msix_enabled() {
            self.is_armed = false;
            function.interrupt(self.context.get(EqContext::VECTOR));
        }
    }
}

impl Chip {
    pub(super) fn create_eq(&mut self, call: &mut Call) -> Outcome {
        use EqContext as E;
        let function = &mut self.function;
        let command: CreateEq = call.load(function)?;
        let (context, events) = (command.get(CreateEq::CONTEXT), command.get(CreateEq::EVENTS));
        self.objects.uars.named(function, context.get(E::UAR))?;
        let vector = context.get(E::VECTOR);
        require!(
            function,
            vector < limits::HEADER.msix_vectors,
            BadParameter,
            "an EQ has vector {vector}"
        );
        let pages = (context.get(E::LOG_PAGE_SIZE), context.get(E::PAGE_OFFSET));
        let ring =
            EntryRing::new(function, call, pages, context.get(E::LOG_SIZE), ENTRY_BYTES as u64)?;
        let looks_written = ring.written(function, context.get(E::PRODUCER))?.is_some();
        require!(
            function,
            !looks_written,
            EntryOwnership,
            "the first entry of a new EQ looks written"
        );
        call.created(self.objects.eqs.insert(Eq {
            context,
            ring,
            events,
            is_armed: false,
            users: 0,
        })?)
    }

    pub(super) fn query_eq(&mut self, call: &mut Call) -> Outcome {
        let eq = self.objects.eqs.named(&mut self.function, call.number)?;
        call.reply(
            CreateEq::ZERO.with(CreateEq::CONTEXT, eq.context).with(CreateEq::EVENTS, eq.events),
        )
    }

    pub(super) fn destroy_eq(&mut self, call: &Call) -> Outcome {
        let (function, eqn) = (&mut self.function, call.number);
        let users = self.objects.eqs.named(function, eqn)?.users;
        require!(function, users == 0, ObjectInUse, "EQ {eqn} has {users} CQs");
        Ok(self.objects.eqs.remove(function, eqn).map(drop)?)
    }

    /// Takes a new consumer index. A doorbell may trail its queue's destruction, and is ignored.
    pub(super) fn ring_eq(
        &mut self,
        page: u32,
        doorbell: EqDoorbell,
        arms: bool,
    ) -> Result<(), Rule> {
        let (function, eqn) = (&mut self.function, doorbell.get(EqDoorbell::EQN));
        let Some(eq) = self.objects.eqs.get(eqn.into()) else { return Ok(()) };
        let [uar, producer] = [EqContext::UAR, EqContext::PRODUCER].map(|it| eq.context.get(it));
        let consumer = doorbell.get(EqDoorbell::CONSUMER);
        require!(function, uar == page, WrongDoorbellPage, "EQ {eqn} has page {uar}, not {page}");
        let is_possible = producer.wrapping_sub(consumer) & INDEX_MASK <= eq.ring.size;
        require!(
            function,
            is_possible,
            BadIndex,
            "EQ {eqn} is at {producer}, but {consumer} were consumed"
        );
        eq.context.set(EqContext::CONSUMER, consumer);
        eq.is_armed |= arms;
        eq.interrupt_if_due(function);
        Ok(())
    }

    /// The queue that takes a type of event.
    pub(super) fn listener(&mut self, kind: EventType) -> Option<u32> {
        self.objects.eqs.iter_mut().find(|(_, eq)| eq.events >> kind.0 & 1 != 0).map(|(eqn, _)| eqn)
    }

    pub(super) fn post_to(&mut self, eqn: u32, event: Eqe) {
        let (function, Some(eq)) = (&mut self.function, self.objects.eqs.get(eqn)) else { return };
        let producer = eq.context.get(EqContext::PRODUCER);
        if eq.unread() >= eq.ring.size && !eq.context.get(EqContext::IGNORE_OVERRUN) {
            violation!(
                function,
                EventOverrun,
                "EQ {eqn} has no room for {:?}",
                event.get(Eqe::TYPE)
            );
        } else if eq.ring.write(function, producer, event.0).is_ok() {
            eq.context.set(EqContext::PRODUCER, (producer + 1) & INDEX_MASK);
            eq.interrupt_if_due(function);
        }
    }

    /// Posts an event to the queue for its type, if there is one.
    pub(super) fn post(&mut self, event: Eqe) {
        if let Some(eqn) = self.listener(event.get(Eqe::TYPE)) {
            self.post_to(eqn, event);
        }
    }

    /// Posts an event about a QP or an SRQ.
    pub(super) fn raise(&mut self, kind: EventType, number: u32) {
        self.post(Eqe::ZERO.with(Eqe::TYPE, kind).with(Eqe::QUEUE, number));
    }
}
