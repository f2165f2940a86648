//! Completion queues: their commands, writing entries, and each variant's doorbell.

use bareverbs::mthca::layout::*;

use super::memory::{Buffer, RecordPlace};
use super::{Hca, limits};
use crate::Rule;
use crate::families::hcr::card::{Casualty, Used};
use crate::families::hcr::command::Call;
use crate::families::hcr::events::queue_event;
use crate::families::hcr::pages::EntryRing;
use crate::families::hcr::profile::{check_new, named, reply};
use crate::families::hcr::{Chip, Outcome, Refusal};
use crate::families::mellanox::completions::{Arming, failure_status, spoil};
use crate::function::{require, violation};
use crate::transport::Access;

pub(super) struct Cq {
    /// As it was created or last resized; the indices are kept below.
    pub(super) context: CqContext,
    ring: EntryRing,
    /// Both indices run freely, on Tavor too.
    producer: u32,
    consumer: u32,
    users: u32,
    arming: Arming,
    /// On Arbel, the consumer record and the arm record.
    records: Option<[RecordPlace; 2]>,
    /// On Tavor, the producer index at the last event.
    notified: u32,
    /// On Tavor the card counts the arms itself, and goes on when the event is acknowledged.
    sequence: u8,
}

impl Used for Cq {
    fn users(&mut self) -> &mut u32 {
        &mut self.users
    }
}

fn buffer(context: &CqContext) -> Buffer {
    use CqContext as C;
    Buffer { lkey: context.get(C::LKEY), pd: context.get(C::PD), start: context.get(C::START) }
}

impl Cq {
    fn number(&self) -> u32 {
        self.context.get(CqContext::CQN)
    }

    fn ahead_of(&self, index: u32) -> u32 {
        self.producer.wrapping_sub(index)
    }

    fn consume_to(&mut self, chip: &mut Chip, consumer: u32) -> Result<(), Rule> {
        let (cqn, producer) = (self.number(), self.producer);
        let possible = self.ahead_of(consumer) <= self.ahead_of(self.consumer);
        require!(
            chip,
            possible,
            BadIndex,
            "CQ {cqn} is at {producer}, but {consumer} were consumed"
        );
        self.consumer = consumer;
        Ok(())
    }

    /// How many entries the driver has yet to consume.
    fn unread(&mut self, chip: &mut Chip) -> Result<u32, Rule> {
        if let Some([record, _]) = self.records {
            let consumer = record.load(chip)?.get(Record::CONSUMER);
            self.consume_to(chip, consumer)?;
        }
        Ok(self.ahead_of(self.consumer))
    }

    #[inline]
    fn is_full(&mut self, chip: &mut Chip) -> Result<bool, Rule> {
        let room = self.ring.capacity();
        Ok(self.ahead_of(self.consumer) >= room && self.unread(chip)? >= room)
    }

    #[inline]
    fn push(&mut self, chip: &mut Chip, entry: Cqe) -> Result<(), CqErrorSyndrome> {
        let full = self.is_full(chip).map_err(|_| CqErrorSyndrome::ACCESS)?;
        let entry = spoil(&mut chip.function, full, entry.0)?;
        self.ring.write(chip, self.producer, entry).map_err(|_| CqErrorSyndrome::ACCESS)?;
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }
}

impl Hca {
    /// Writes an entry to the queue at an index of the table, unless it has failed or gone.
    #[inline]
    pub(super) fn complete(&mut self, index: u32, entry: Cqe, solicited: bool) {
        let working = |cq: &&Cq| cq.context.get(CqContext::STATUS) == 0;
        let Some(cq) = self.objects.cqs.get(&index).filter(working) else { return };
        let reachable = buffer(&cq.context).check(self, (0, 0), Access::LocalWrite).is_ok();
        let (chip, objects) = (&mut self.chip, &mut self.objects);
        let Some(cq) = objects.cqs.get_mut(&index) else { return };
        match if reachable { cq.push(chip, entry) } else { Err(CqErrorSyndrome::ACCESS) } {
            Ok(()) if cq.arming.note(cq.producer, solicited) => self.notify(index),
            Ok(()) => {}
            Err(syndrome) => {
                cq.context.set(CqContext::STATUS, failure_status(syndrome));
                let event =
                    queue_event(EventType::CQ_ERROR, cq.number()).with(Eqe::CQ_SYNDROME, syndrome);
                match cq.records {
                    None => objects.events.post_to(
                        chip,
                        cq.context.get(CqContext::ERROR_EQN).into(),
                        event,
                    ),
                    Some(_) => objects.events.post(chip, event),
                }
                objects.casualties.push(Casualty::Cq(index));
            }
        }
    }

    /// Answers the queue's arm with an event.
    fn notify(&mut self, index: u32) {
        if let Some(cq) = self.objects.cqs.get_mut(&index)
            && cq.arming.answer()
        {
            cq.notified = cq.producer;
            let event = queue_event(EventType::COMPLETION, cq.number());
            self.objects.events.post_to(
                &mut self.chip,
                cq.context.get(CqContext::EQN).into(),
                event,
            );
        }
    }

    /// Lets a Tavor queue that has given its event be armed again. It may have gone since.
    pub(super) fn acknowledge_cq(&mut self, cqn: u32) {
        let cq = self.objects.cqs.get_mut(&self.profile.cqs[0].index(cqn));
        if let Some(cq) = cq.filter(|cq| cq.number() == cqn) {
            cq.sequence = cq.arming.answered.wrapping_add(1);
        }
    }

    pub(super) fn ring_cq(&mut self, page: u32, doorbell: [u8; 8]) -> Result<(), Rule> {
        let (chip, cqn) = (&mut self.chip, TavorCqDoorbell(doorbell).get(TavorCqDoorbell::CQN));
        let index = self.profile.cqs[0].index(cqn);
        let Some(cq) = self.objects.cqs.get_mut(&index).filter(|cq| cq.number() == cqn) else {
            return Err(violation!(chip, ObjectState, "a doorbell names no CQ: {cqn}"));
        };
        let uar = cq.context.get(CqContext::UAR);
        require!(chip, uar == page, WrongDoorbellPage, "CQ {cqn} has page {uar}, not {page}");
        let due = match cq.records {
            None => ring_tavor(chip, cq, TavorCqDoorbell(doorbell))?,
            Some([_, record]) => ring_arbel(chip, cq, record, ArbelCqDoorbell(doorbell))?,
        };
        if due {
            self.notify(index);
        }
        Ok(())
    }

    pub(super) fn create_cq(&mut self, call: &mut Call) -> Outcome {
        use CqContext as C;
        let (chip, cqn, variant) = (&mut self.chip, call.modifier, self.profile.variant());
        let index = self.profile.cqs[0].index(cqn);
        check_new(chip, &self.profile.cqs, &self.objects.cqs, index)?;
        let context = call.load::<C>(&mut chip.function)?.with(C::STATUS, 0);
        let (own, uar) = (context.get(C::CQN), context.get(C::UAR));
        require!(chip, own == cqn, BadParameter, "CQ {cqn} holds number {own}");
        let usual = context.get(C::TRANSLATED)
            && !context.get(C::IGNORE_OVERRUN)
            && context.get(C::STATE) == 0;
        require!(chip, usual, BadParameter, "CQ {cqn} has the wrong flags or state");
        let errors = (variant == Variant::Tavor).then(|| context.get(C::ERROR_EQN));
        for eqn in errors.into_iter().chain([context.get(C::EQN)]) {
            let exists = self.objects.events.queues.contains_key(&eqn.into());
            require!(chip, exists, ObjectState, "CQ {cqn} names no EQ: {eqn}");
        }
        self.profile.check_uar(chip, uar)?;
        let mut record = |field, kind| RecordPlace::new(self, (uar, context.get(field)), kind, cqn);
        let records = match variant {
            Variant::Tavor => None,
            Variant::Arbel => Some([
                record(C::CONSUMER_RECORD, RecordKind::CONSUMER)?,
                record(C::ARM_RECORD, RecordKind::ARM)?,
            ]),
        };
        let producer = context.get(C::PRODUCER);
        let cq = Cq {
            context,
            ring: buffer(&context).entries(self, context.get(C::LOG_SIZE), limits::LOG_MAX_CQ)?,
            producer,
            consumer: context.get(C::CONSUMER),
            users: 0,
            arming: Arming::default(),
            records,
            notified: producer,
            sequence: 1,
        };
        self.chip.store_icm(self.profile.cqs[0].address(index), context)?;
        self.objects.cqs.insert(index, cq);
        Ok(())
    }

    fn named_cq(&mut self, call: &Call) -> Outcome<(&mut Chip, &mut Cq)> {
        let (chip, cqn) = (&mut self.chip, call.modifier);
        let cq = named(chip, &mut self.objects.cqs, call, self.profile.cqs[0].index(cqn))?;
        require!(chip, cq.number() == cqn, ObjectState, "{:?} names no queue: {cqn}", call.opcode);
        Ok((chip, cq))
    }

    /// `MODIFY_CQ`. There is no marker: the driver copies what is left in the old ring.
    pub(super) fn resize_cq(&mut self, call: &mut Call) -> Outcome {
        use CqContext as C;
        let (chip, cq) = self.named_cq(call)?;
        let given: C = call.load(&mut chip.function)?;
        let context = cq
            .context
            .with(C::START, given.get(C::START))
            .with(C::LOG_SIZE, given.get(C::LOG_SIZE))
            .with(C::LKEY, given.get(C::LKEY));
        let ring = buffer(&context).entries(self, context.get(C::LOG_SIZE), limits::LOG_MAX_CQ)?;
        let (chip, cq) = self.named_cq(call)?;
        if context.get(C::STATUS) != 0 {
            return Err(Refusal(Status::BAD_RESOURCE_STATE));
        }
        if cq.unread(chip)? > ring.capacity() {
            return Err(Refusal(Status::BAD_SIZE));
        }
        if cq.records.is_none() {
            // Tavor knows its producer index only modulo the old size, and goes on from there.
            let laps = cq.producer & !(cq.ring.size() - 1);
            for index in [&mut cq.producer, &mut cq.consumer, &mut cq.notified]
                .into_iter()
                .chain(&mut cq.arming.solicited)
            {
                *index = index.wrapping_sub(laps);
            }
        }
        (cq.context, cq.ring) = (context, ring);
        Ok(())
    }

    pub(super) fn query_or_destroy_cq(&mut self, call: &mut Call) -> Outcome {
        let (chip, cq) = self.named_cq(call)?;
        let mask = if cq.records.is_some() { u32::MAX } else { cq.ring.size() - 1 };
        let context = cq
            .context
            .with(CqContext::PRODUCER, cq.producer & mask)
            .with(CqContext::CONSUMER, cq.consumer & mask);
        let destroys = call.opcode == Opcode::HW2SW_CQ;
        reply(chip, call, destroys, cq.users, &context.0)?;
        if destroys {
            self.objects.cqs.remove(&self.profile.cqs[0].index(call.modifier));
        }
        Ok(())
    }
}

/// Tells whether an event is due.
fn ring_tavor(chip: &mut Chip, cq: &mut Cq, doorbell: TavorCqDoorbell) -> Result<bool, Rule> {
    use TavorCqCommand as Command;
    let (command, value) =
        (doorbell.get(TavorCqDoorbell::COMMAND), doorbell.get(TavorCqDoorbell::VALUE));
    let freed = match command {
        Command::CONSUME => value.saturating_add(1),
        Command::SET_CONSUMER => value.wrapping_sub(cq.consumer) & (cq.ring.size() - 1),
        Command::ARM_ANY | Command::ARM_SOLICITED if value == TAVOR_ARM_VALUE => {
            // Linux never looks for entries that came just before its arm, so the card must.
            let fresh = cq.ahead_of(cq.consumer).min(cq.ahead_of(cq.notified));
            let first = cq.producer.wrapping_sub(fresh);
            return Ok(cq.arming.arm(
                cq.sequence,
                command == Command::ARM_SOLICITED,
                cq.producer,
                first,
            ));
        }
        _ => return Err(violation!(chip, BadParameter, "{doorbell:?}")),
    };
    cq.consume_to(chip, cq.consumer.wrapping_add(freed)).map(|()| false)
}

/// Tells whether an event is due.
fn ring_arbel(
    chip: &mut Chip,
    cq: &mut Cq,
    record: RecordPlace,
    doorbell: ArbelCqDoorbell,
) -> Result<bool, Rule> {
    use ArbelCqDoorbell as D;
    let (command, sequence, consumer) =
        (doorbell.get(D::COMMAND), doorbell.get(D::SEQUENCE), doorbell.get(D::CONSUMER));
    require!(chip, command.name().is_some(), BadParameter, "{doorbell:?}");
    // A busy card drops doorbells, and recovers them from the records.
    let record = ArmRecord(record.load(chip)?.0);
    let same = record.get(ArmRecord::SEQUENCE) == sequence
        && record.get(ArmRecord::COMMAND) == command
        && record.get(ArmRecord::CONSUMER) == consumer;
    require!(chip, same || !chip.function.synchronous, ArmRecord, "{record:?} for {doorbell:?}");
    Ok(cq.arming.arm(sequence, command == ArbelArmCommand::SOLICITED, cq.producer, consumer))
}
