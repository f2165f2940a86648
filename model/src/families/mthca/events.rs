//! Event queues: their commands, Tavor's doorbell, and the registers for them.

use bareverbs::mthca::layout::*;

use super::limits::{EQ_ARM, EQ_CONSUMERS, LOG_MAX_EQ};
use super::memory::Buffer;
use super::{Card, Hca, variant};
use crate::Rule;
use crate::families::hcr::command::Call;
use crate::families::hcr::events::EventQueue;
use crate::families::hcr::limits::{CLEAR_INTERRUPT, INTERRUPT_PIN};
use crate::families::hcr::profile::{check_new, named, reply};
use crate::families::hcr::registers::bits_written;
use crate::families::hcr::{INDEX_MASK, Outcome};
use crate::function::{require, violation};

/// The vector of a queue that interrupts through the pin, and so not at all under MSI-X.
const NO_VECTOR: u16 = u16::MAX;

impl Hca {
    pub(super) fn create_eq(&mut self, call: &mut Call) -> Outcome {
        use EqContext as E;
        let (chip, eqn, variant) = (&mut self.chip, call.modifier, self.profile.variant());
        check_new(chip, &self.profile.eqs, &self.objects.events.queues, eqn)?;
        let context: E = call.load(&mut chip.function)?;
        let (state, interrupt) = (context.get(E::STATE), context.get(E::INTERRUPT));
        let usual = state.name().is_some()
            && context.get(E::CARD_OWNS)
            && context.get(E::TRANSLATED)
            && context.get(E::ARBEL) == (variant == Variant::Arbel);
        require!(
            chip,
            usual,
            BadParameter,
            "EQ {eqn} has the wrong flags or state for {variant:?}"
        );
        let vector = interrupt.checked_sub(FIRST_VECTOR).map_or(NO_VECTOR, u16::from);
        let wired = interrupt == INTERRUPT_PIN || vector < chip.function.config.header.msix_vectors;
        require!(chip, wired, BadParameter, "EQ {eqn} has interrupt {interrupt}");
        if variant == Variant::Tavor {
            self.profile.check_uar(chip, context.get(E::TAVOR_UAR))?;
        }
        let pd = context.get(if variant == Variant::Tavor { E::TAVOR_PD } else { E::ARBEL_PD });
        let buffer = Buffer { lkey: context.get(E::LKEY), pd, start: context.get(E::START) };
        let queue = EventQueue {
            ring: buffer.entries(self, context.get(E::LOG_SIZE), LOG_MAX_EQ)?,
            vector,
            producer: context.get(E::PRODUCER),
            consumer: context.get(E::CONSUMER),
            armed: state != EqState::FIRED,
            always_armed: state == EqState::ALWAYS_ARMED,
        };
        self.chip.store_icm(self.profile.eqs[0].address(eqn), context)?;
        self.objects.events.queues.insert(eqn, queue);
        self.objects.own.insert(eqn, context);
        Ok(())
    }

    pub(super) fn query_or_destroy_eq(&mut self, call: &mut Call) -> Outcome {
        let (chip, objects, eqn) = (&mut self.chip, &mut self.objects, call.modifier);
        let queue = named(chip, &mut objects.events.queues, call, eqn)?;
        let state = match (queue.always_armed, queue.armed) {
            (true, _) => EqState::ALWAYS_ARMED,
            (_, true) => EqState::ARMED,
            _ => EqState::FIRED,
        };
        let context = named(chip, &mut objects.own, call, eqn)?
            .with(EqContext::STATE, state)
            .with(EqContext::PRODUCER, queue.producer)
            .with(EqContext::CONSUMER, queue.consumer);
        let destroys = call.opcode == Opcode::HW2SW_EQ;
        reply(chip, call, destroys, 0, &context.0)?;
        if destroys {
            objects.events.queues.remove(&eqn);
            objects.own.remove(&eqn);
        }
        Ok(())
    }

    /// A doorbell may trail its queue's destruction, and is then ignored.
    pub(super) fn ring_eq(&mut self, page: u32, doorbell: TavorEqDoorbell) -> Result<(), Rule> {
        let (chip, events) = (&mut self.chip, &mut self.objects.events);
        let (eqn, value) =
            (doorbell.get(TavorEqDoorbell::EQN), doorbell.get(TavorEqDoorbell::VALUE));
        let Some((queue, context)) = events.queues.get_mut(&eqn).zip(self.objects.own.get(&eqn))
        else {
            return Ok(());
        };
        let uar = context.get(EqContext::TAVOR_UAR);
        require!(chip, uar == page, WrongDoorbellPage, "EQ {eqn} has page {uar}, not {page}");
        let freed = match doorbell.get(TavorEqDoorbell::COMMAND) {
            TavorEqCommand::CONSUME => 1,
            TavorEqCommand::SET_CONSUMER if value < queue.ring.size() => {
                value.wrapping_sub(queue.consumer) & (queue.ring.size() - 1)
            }
            command @ (TavorEqCommand::ARM | TavorEqCommand::ALWAYS_ARM) => {
                queue.always_armed = command == TavorEqCommand::ALWAYS_ARM;
                events.arm(chip, eqn);
                return Ok(());
            }
            TavorEqCommand::DISARM_CQ => {
                self.acknowledge_cq(value & INDEX_MASK);
                return Ok(());
            }
            _ => return Err(violation!(chip, BadParameter, "{doorbell:?}")),
        };
        let consumer = queue.consumer.wrapping_add(freed);
        events.doorbell(chip, eqn, consumer, false);
        Ok(())
    }
}

impl Card {
    pub(super) fn read(&mut self, bar: u8, offset: usize) -> [u8; 4] {
        let causes = self.hca.objects.events.causes;
        match (variant(&self.spec), bar, offset.wrapping_sub(TAVOR_EVENT_CAUSE)) {
            (Variant::Tavor, REGISTER_BAR, 0) => ((causes >> 32) as u32).to_be_bytes(),
            (Variant::Tavor, REGISTER_BAR, LOW_WORD) => (causes as u32).to_be_bytes(),
            _ => self.read_common(bar, offset),
        }
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) -> bool {
        let (chip, events) = (&mut self.hca.chip, &mut self.hca.objects.events);
        if variant(&self.spec) == Variant::Tavor {
            let Some(cleared) = bits_written(TAVOR_EVENT_CAUSE_CLEAR, offset, bytes) else {
                return self.write_common(TAVOR_CLEAR_INTERRUPT, offset, bytes);
            };
            events.causes &= !cleared;
        } else if let Some(armed) = bits_written(EQ_ARM, offset, bytes) {
            (0..u64::BITS)
                .filter(|eqn| armed >> eqn & 1 != 0)
                .for_each(|eqn| events.arm(chip, eqn));
        } else if EQ_CONSUMERS.contains(&offset)
            && offset.is_multiple_of(ARBEL_EQ_CONSUMER_STRIDE)
            && let Ok(consumer) = bytes.try_into()
        {
            let eqn = (offset - EQ_CONSUMERS.start) / ARBEL_EQ_CONSUMER_STRIDE;
            events.doorbell(chip, eqn as u32, u32::from_be_bytes(consumer), false);
        } else {
            return self.write_common(CLEAR_INTERRUPT, offset, bytes);
        }
        false
    }
}
