//! Completion queues: writing entries, arming and moderation.

use super::Hca;
use crate::Rule;
use crate::families::hcr::card::{Casualty, Used};
use crate::families::hcr::events::queue_event;
use crate::families::hcr::layout::*;
use crate::families::hcr::pages::EntryRing;
use crate::families::hcr::{Chip, INDEX_MASK};
use crate::families::mellanox::completions::{Arming, failure_status, spoil};
use crate::function::{require, violation};

pub(super) struct Cq {
    /// As it was created or last modified; the indices are kept below.
    pub(super) context: CqContext,
    pub(super) ring: EntryRing,
    pub(super) producer: u32,
    /// The doorbell record as it was last read.
    pub(super) consumer: u32,
    /// The queues that complete here.
    pub(super) users: u32,
    arming: Arming,
}

impl Used for Cq {
    fn users(&mut self) -> &mut u32 {
        &mut self.users
    }
}

impl Cq {
    pub(super) fn new(context: CqContext, ring: EntryRing) -> Self {
        let (producer, consumer) =
            (context.get(CqContext::PRODUCER), context.get(CqContext::CONSUMER));
        Self { context, ring, producer, consumer, users: 0, arming: Arming::default() }
    }

    fn ahead_of(&self, index: u32) -> u32 {
        self.producer.wrapping_sub(index) & INDEX_MASK
    }

    /// How many entries the driver has yet to consume, going by its record.
    pub(super) fn unread(&mut self, chip: &mut Chip, cqn: u32) -> Result<u32, Rule> {
        let mut record = CqRecord::ZERO;
        chip.function.read(self.context.get(CqContext::RECORD), &mut record.0[..4])?;
        let (consumer, producer) = (record.get(CqRecord::CONSUMER), self.producer & INDEX_MASK);
        // One more than the ring holds is right while the driver copies a resized ring.
        let possible = self.ahead_of(consumer) <= self.ring.size() + 1;
        require!(
            chip,
            possible,
            BadIndex,
            "CQ {cqn} is at {producer}, but {consumer} were consumed"
        );
        self.consumer = consumer;
        Ok(self.ahead_of(consumer))
    }

    #[inline]
    pub(super) fn push(
        &mut self,
        chip: &mut Chip,
        cqn: u32,
        mut entry: Cqe,
    ) -> Result<(), CqErrorSyndrome> {
        let size = self.ring.size();
        let may_overrun =
            self.ahead_of(self.consumer) >= size && !self.context.get(CqContext::IGNORE_OVERRUN);
        let full =
            may_overrun && self.unread(chip, cqn).map_err(|_| CqErrorSyndrome::ACCESS)? >= size;
        if self.context.get(CqContext::TIMESTAMPS) {
            // The card's clock is the fabric's, in nanoseconds.
            let now = chip.function.now;
            entry = entry.with(Cqe::TIME_HIGH, (now >> 16) as u32).with(Cqe::TIME_LOW, now as u16);
        }
        entry.0 = spoil(&mut chip.function, full, entry.0)?;
        self.ring.write(chip, self.producer, entry.0).map_err(|_| CqErrorSyndrome::ACCESS)?;
        self.producer = self.producer.wrapping_add(1);
        Ok(())
    }
}

impl Hca {
    /// Writes a completion entry, unless its queue has failed or gone.
    #[inline]
    pub(super) fn complete(&mut self, cqn: u32, entry: Cqe, solicited: bool) {
        let Some(cq) = self.objects.cqs.get_mut(&cqn) else { return };
        if cq.context.get(CqContext::STATUS) != 0 {
            return;
        }
        if let Err(syndrome) = cq.push(&mut self.chip, cqn, entry) {
            return self.fail_cq(cqn, syndrome);
        }
        let failed = entry.get(Cqe::OPCODE) == CqeOpcode::ERROR;
        if failed {
            self.objects.own.diagnostics.count_failure(&entry);
        }
        if cq.arming.note(cq.producer, solicited || failed) {
            let (period, most) =
                (cq.context.get(CqContext::PERIOD), cq.context.get(CqContext::MAX_COUNT));
            if !self.objects.own.moderator.holds(cqn, self.chip.function.now, period, most) {
                self.notify(cqn);
            }
        }
    }

    #[cold]
    fn fail_cq(&mut self, cqn: u32, syndrome: CqErrorSyndrome) {
        if let Some(cq) = self.objects.cqs.get_mut(&cqn) {
            cq.context.set(CqContext::STATUS, failure_status(syndrome));
        }
        if syndrome == CqErrorSyndrome::OVERRUN {
            self.objects.own.diagnostics.count(CQ_OVERRUNS);
        }
        let event = queue_event(EventType::CQ_ERROR, cqn).with(Eqe::CQ_SYNDROME, syndrome);
        self.objects.events.post(&mut self.chip, event);
        self.objects.casualties.push(Casualty::Cq(cqn));
    }

    /// Answers the queue's arm with an event.
    fn notify(&mut self, cqn: u32) {
        self.objects.own.moderator.cancel(cqn);
        if let Some(cq) = self.objects.cqs.get_mut(&cqn)
            && cq.arming.answer()
        {
            let event = queue_event(EventType::COMPLETION, cqn);
            self.objects.events.post_to(
                &mut self.chip,
                cq.context.get(CqContext::EQN).into(),
                event,
            );
        }
    }

    pub(super) fn expire_moderation(&mut self) -> bool {
        let overdue = self.objects.own.moderator.overdue(self.chip.function.now);
        overdue.map(|cqn| self.notify(cqn)).is_some()
    }

    pub(super) fn arm_cq(&mut self, page: u32, doorbell: CqDoorbell) -> Result<(), Rule> {
        let (chip, cqn) = (&mut self.chip, doorbell.get(CqDoorbell::CQN));
        let Some(cq) = self.objects.cqs.get_mut(&cqn) else {
            return Err(violation!(chip, ObjectState, "an arm doorbell names no CQ: {cqn}"));
        };
        let (uar, command) = (cq.context.get(CqContext::UAR), doorbell.get(CqDoorbell::COMMAND));
        let (sequence, consumer) =
            (doorbell.get(CqDoorbell::SEQUENCE), doorbell.get(CqDoorbell::CONSUMER));
        require!(chip, uar == page, WrongDoorbellPage, "CQ {cqn} has page {uar}, not {page}");
        require!(
            chip,
            command.name().is_some(),
            BadParameter,
            "CQ {cqn} was armed with {command:?}"
        );
        if chip.function.synchronous {
            // A busy card drops doorbells, and recovers them from the records.
            let record: CqRecord = chip.function.load(cq.context.get(CqContext::RECORD))?;
            let same = record.get(CqRecord::ARM_SEQUENCE) == sequence
                && record.get(CqRecord::ARM_COMMAND) == command
                && record.get(CqRecord::ARM_CONSUMER) == consumer;
            require!(chip, same, ArmRecord, "CQ {cqn} has {record:?} for {doorbell:?}");
        }
        if cq.arming.arm(sequence, command == ArmCommand::SOLICITED, cq.producer, consumer) {
            self.notify(cqn);
        }
        Ok(())
    }
}

/// Where `DIAG_RPRT` has its count of overruns.
const CQ_OVERRUNS: usize = 0x1a0;

/// The counters of `DIAG_RPRT`, as it returns them.
pub(super) struct Diagnostics([[u8; 4]; 0x80]);

impl Default for Diagnostics {
    fn default() -> Self {
        Self([[0; 4]; _])
    }
}

impl Diagnostics {
    fn count(&mut self, offset: usize) {
        let counter = &mut self.0[offset / 4];
        *counter = u32::from_be_bytes(*counter).saturating_add(1).to_be_bytes();
    }

    fn count_failure(&mut self, entry: &Cqe) {
        self.count(match (entry.get(Cqe::SYNDROME), entry.get(Cqe::IS_SEND)) {
            (Syndrome::LOCAL_LENGTH, false) => 0x00,
            (Syndrome::LOCAL_LENGTH, true) => 0x04,
            (Syndrome::LOCAL_QP_OPERATION, false) => 0x08,
            (Syndrome::LOCAL_QP_OPERATION, true) => 0x0c,
            (Syndrome::LOCAL_PROTECTION, false) => 0x18,
            (Syndrome::LOCAL_PROTECTION, true) => 0x1c,
            (Syndrome::FLUSHED, false) => 0x20,
            (Syndrome::FLUSHED, true) => 0x24,
            (Syndrome::WINDOW_BIND, true) => 0x2c,
            (Syndrome::BAD_RESPONSE, true) => 0x34,
            (Syndrome::REMOTE_INVALID_REQUEST, true) => 0x44,
            (Syndrome::REMOTE_ACCESS, true) => 0x4c,
            (Syndrome::REMOTE_OPERATION, true) => 0x54,
            (Syndrome::RETRY_EXCEEDED, true) => 0x5c,
            (Syndrome::RNR_RETRY_EXCEEDED, true) => 0x64,
            _ => return,
        });
    }

    pub(super) fn report(&self) -> &[u8] {
        self.0.as_flattened()
    }
}
