//! Completion queues: their commands, their entries, and their events.

use super::buffer::{ENTRY_BYTES, EntryRing};
use super::command::Call;
use super::layout::*;
use super::pages::QUEUE_BYTES;
use super::qp::Casualty;
use super::{Chip, Outcome, Refusal};
use crate::Rule;
use crate::families::mellanox::INDEX_MASK;
use crate::families::mellanox::completions::{Arming, failure_status, spoil};
use crate::families::mellanox::receive::check_record;
use crate::families::mellanox::segments::syndrome;
use crate::function::{Function, require};
use crate::transport;

pub(super) struct Cq {
    /// As it was created or last modified; the indices are kept below.
    context: CqContext,
    ring: EntryRing,
    producer: u32,
    /// The doorbell record as it was last read.
    consumer: u32,
    /// The queues that complete here.
    users: u32,
    arming: Arming,
}

/// The entry for a request that has ended with `status`: `done` if it worked.
#[inline]
pub(super) fn outcome(status: transport::Status, is_send: bool, done: impl FnOnce() -> Cqe) -> Cqe {
    let Some(syndrome) = syndrome(status) else { return done() };
    /// What real cards have been seen to report beside each syndrome.
    const VENDOR_CODES: [(Syndrome, u8); 10] = [
        (Syndrome::LOCAL_LENGTH, 0xd7),
        (Syndrome::LOCAL_QP_OPERATION, 0x68),
        (Syndrome::LOCAL_PROTECTION, 0x52),
        (Syndrome::FLUSHED, 0xf9),
        (Syndrome::WINDOW_BIND, 0x78),
        (Syndrome::REMOTE_INVALID_REQUEST, 0x8a),
        (Syndrome::REMOTE_ACCESS, 0x88),
        (Syndrome::REMOTE_OPERATION, 0x89),
        (Syndrome::RETRY_EXCEEDED, 0x81),
        (Syndrome::RNR_RETRY_EXCEEDED, 0x87),
    ];
    Cqe::ZERO
        .with(Cqe::OPCODE, if is_send { CqeOpcode::SEND_ERROR } else { CqeOpcode::RECEIVE_ERROR })
        .with(Cqe::SYNDROME, syndrome)
        .with(
            Cqe::VENDOR_SYNDROME,
            VENDOR_CODES.iter().find(|it| it.0 == syndrome).map_or(0, |it| it.1),
        )
}

/// The ring that a command describes, for the entries from index `first` on.
fn ring(
    function: &mut Function,
    call: &Call,
    context: &CqContext,
    first: u32,
) -> Result<EntryRing, Rule> {
    use CqContext as C;
    let is_plain = context.get(C::ENTRY_SIZE) <= 2 && !context.get(C::COLLAPSED);
    require!(
        function,
        is_plain,
        BadParameter,
        "this card has no CQ with one slot, or such entries"
    );
    let (pages, stride) = (
        (context.get(C::LOG_PAGE_SIZE), context.get(C::PAGE_OFFSET)),
        ENTRY_BYTES << context.get(C::ENTRY_SIZE).min(1),
    );
    let ring = EntryRing::new(function, call, pages, context.get(C::LOG_SIZE), stride as u64)?;
    let is_entry = |last: u8| CqeOpcode(last >> Cqe::OPCODE.shift()) != CqeOpcode::INVALID;
    let looks_written = ring.written(function, first)?.is_some_and(is_entry);
    require!(function, !looks_written, EntryOwnership, "the first entry of a new CQ looks written");
    Ok(ring)
}

impl Cq {
    fn ahead_of(&self, index: u32) -> u32 {
        self.producer.wrapping_sub(index) & INDEX_MASK
    }

    /// How many entries the driver has yet to consume, going by its record.
    fn unread(&mut self, function: &mut Function, cqn: u32) -> Result<u32, Rule> {
        let consumer =
            function.load::<CqRecord>(self.context.get(CqContext::RECORD))?.get(CqRecord::CONSUMER);
        // One more than the ring holds is right while the driver copies a resized ring.
        let (unread, producer) = (self.ahead_of(consumer), self.producer & INDEX_MASK);
        require!(
            function,
            unread <= self.ring.size + 1,
            BadIndex,
            "CQ {cqn} is at {producer}, but {consumer} were consumed"
        );
        self.consumer = consumer;
        Ok(unread)
    }

    #[inline]
    fn push(
        &mut self,
        function: &mut Function,
        cqn: u32,
        entry: Cqe,
    ) -> Result<(), CqErrorSyndrome> {
        let may_overrun = self.ahead_of(self.consumer) >= self.ring.size
            && !self.context.get(CqContext::IGNORE_OVERRUN);
        let is_full = may_overrun
            && self.unread(function, cqn).or(Err(CqErrorSyndrome::ACCESS))? >= self.ring.size;
        let mut entry = Cqe(spoil(function, is_full, entry.0)?);
        // To a driver, that opcode means no entry, which is another fault than a malformed one.
        if entry.get(Cqe::OPCODE) == CqeOpcode::INVALID {
            entry.set(Cqe::OPCODE, CqeOpcode(6));
        }
        self.ring.write(function, self.producer, entry.0).or(Err(CqErrorSyndrome::ACCESS))?;
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }

    fn resize(&mut self, function: &mut Function, call: &Call, given: &CqContext) -> Outcome {
        let ring = ring(function, call, given, self.producer.wrapping_add(1))?;
        if self.context.get(CqContext::STATUS) != 0 {
            return Err(Refusal::Status(Status::BAD_RESOURCE_STATE));
        }
        // The marker needs a slot in the old ring, and takes up an index in the new.
        if self.unread(function, call.number)? >= ring.size.min(self.ring.size) {
            return Err(Refusal::Status(Status::BAD_SIZE));
        }
        self.ring.write(
            function,
            self.producer,
            Cqe::ZERO.with(Cqe::OPCODE, CqeOpcode::RESIZE).0,
        )?;
        (self.ring, self.producer) = (ring, self.producer.wrapping_add(1));
        self.context.set(CqContext::LOG_SIZE, given.get(CqContext::LOG_SIZE));
        Ok(())
    }
}

impl Chip {
    pub(super) fn create_cq(&mut self, call: &mut Call) -> Outcome {
        use CqContext as C;
        let (function, objects) = (&mut self.function, &mut self.objects);
        let context = call.load::<CreateCq>(function)?.get(CreateCq::CONTEXT).with(C::STATUS, 0);
        let (producer, consumer) = (context.get(C::PRODUCER), context.get(C::CONSUMER));
        objects.uars.named(function, context.get(C::UAR))?;
        objects.eqs.named(function, context.get(C::EQN))?;
        check_record(function, context.get(C::RECORD), CqRecord::SIZE)?;
        let ring = ring(function, call, &context, producer)?;
        objects.cqs.vacancy()?;
        self.reserve(QUEUE_BYTES)?;
        self.objects.eqs.get(context.get(C::EQN)).into_iter().for_each(|eq| eq.users += 1);
        let arming = Arming::after(CqDoorbell::SEQUENCE.max() as u8);
        call.created(self.objects.cqs.insert(Cq {
            context,
            ring,
            producer,
            consumer,
            users: 0,
            arming,
        })?)
    }

    pub(super) fn query_cq(&mut self, call: &mut Call) -> Outcome {
        let cq = self.objects.cqs.named(&mut self.function, call.number)?;
        let context = cq
            .context
            .with(CqContext::PRODUCER, cq.producer)
            .with(CqContext::CONSUMER, cq.consumer);
        call.reply(CreateCq::ZERO.with(CreateCq::CONTEXT, context))
    }

    pub(super) fn modify_cq(&mut self, call: &mut Call) -> Outcome {
        let function = &mut self.function;
        let given = call.load::<CreateCq>(function)?.get(CreateCq::CONTEXT);
        let (cq, chosen) =
            (self.objects.cqs.named(function, call.number)?, call.head.get(CommandHead::ARGUMENT));
        if call.modifier == RESIZE_CQ {
            require!(
                function,
                chosen == RESIZE_FIELDS,
                BadParameter,
                "a resize names the fields {chosen:#x}"
            );
            return cq.resize(function, call, &given);
        }
        for (_, field) in (0..)
            .zip([CqContext::PERIOD, CqContext::COUNT])
            .filter(|(bit, _)| chosen >> bit & 1 != 0)
        {
            cq.context.set(field, given.get(field));
        }
        Ok(())
    }

    pub(super) fn destroy_cq(&mut self, call: &Call) -> Outcome {
        let (function, objects, cqn) = (&mut self.function, &mut self.objects, call.number);
        let users = objects.cqs.named(function, cqn)?.users;
        require!(function, users == 0, ObjectInUse, "{users} queues complete on CQ {cqn}");
        let eqn = objects.cqs.remove(function, cqn)?.context.get(CqContext::EQN);
        objects.eqs.get(eqn).into_iter().for_each(|eq| eq.users -= 1);
        objects.moderator.cancel(cqn);
        self.pages.release(QUEUE_BYTES);
        Ok(())
    }

    /// Counts a queue that starts, or stops, completing on a CQ.
    pub(super) fn count_cq_user(&mut self, cqn: u32, change: i32) {
        self.objects
            .cqs
            .get(cqn)
            .into_iter()
            .for_each(|cq| cq.users = cq.users.wrapping_add_signed(change));
    }

    /// Writes a completion entry, unless its queue has failed.
    #[inline]
    pub(super) fn complete(&mut self, cqn: u32, mut entry: Cqe) {
        let (function, Some(cq)) = (&mut self.function, self.objects.cqs.get(cqn)) else { return };
        if cq.context.get(CqContext::STATUS) != 0 {
            return;
        }
        let has_failed =
            matches!(entry.get(Cqe::OPCODE), CqeOpcode::SEND_ERROR | CqeOpcode::RECEIVE_ERROR);
        if !has_failed {
            entry.set(Cqe::TIME, function.now);
        }
        if let Err(syndrome) = cq.push(function, cqn, entry) {
            cq.context.set(CqContext::STATUS, failure_status(syndrome));
            let event = Eqe::ZERO.with(Eqe::TYPE, EventType::CQ_ERROR).with(Eqe::FAILED_CQ, cqn);
            self.objects.casualties.push(Casualty::Cq(cqn));
            return self.post(event.with(Eqe::CQ_SYNDROME, syndrome));
        }
        let (period, most) = (cq.context.get(CqContext::PERIOD), cq.context.get(CqContext::COUNT));
        if cq.arming.note(cq.producer, has_failed || entry.get(Cqe::SOLICITED))
            && !self.objects.moderator.holds(cqn, function.now, period, most)
        {
            self.notify(cqn);
        }
    }

    /// Answers the queue's arm with an event.
    pub(super) fn notify(&mut self, cqn: u32) {
        self.objects.moderator.cancel(cqn);
        let eqn = self
            .objects
            .cqs
            .get(cqn)
            .and_then(|cq| cq.arming.answer().then(|| cq.context.get(CqContext::EQN)));
        if let Some(eqn) = eqn {
            self.post_to(
                eqn,
                Eqe::ZERO.with(Eqe::TYPE, EventType::COMPLETION).with(Eqe::QUEUE, cqn),
            );
        }
    }

    pub(super) fn arm_cq(&mut self, page: u32, doorbell: CqDoorbell) -> Result<(), Rule> {
        use CqDoorbell as D;
        let (function, cqn) = (&mut self.function, doorbell.get(D::CQN));
        let cq = self.objects.cqs.named(function, cqn)?;
        let uar = cq.context.get(CqContext::UAR);
        require!(function, uar == page, WrongDoorbellPage, "CQ {cqn} has page {uar}, not {page}");
        if function.synchronous {
            // A busy card drops doorbells, and recovers them from the records.
            let record =
                function.load::<CqRecord>(cq.context.get(CqContext::RECORD))?.get(CqRecord::ARMING);
            let is_same = doorbell.0.starts_with(&record.to_be_bytes());
            require!(function, is_same, ArmRecord, "CQ {cqn} has {record:#x} for {doorbell:?}");
        }
        if cq.arming.arm(
            doorbell.get(D::SEQUENCE),
            doorbell.get(D::SOLICITED),
            cq.producer,
            doorbell.get(D::CONSUMER),
        ) {
            self.notify(cqn);
        }
        Ok(())
    }
}
