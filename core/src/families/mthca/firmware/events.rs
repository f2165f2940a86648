//! The event queue's context and registers.

use super::Mapped;
use super::start::register_offset;
use crate::backend::Doorbell;
use crate::families::hcr::firmware::events::{Register, Wiring};
use crate::families::hcr::firmware::plan::{Kind, Plan};
use crate::families::hcr::function::Function;
use crate::families::mthca::layout::{
    ARBEL_EQ_CONSUMER_STRIDE, EQ_DOORBELL, EqContext, EqState, FIRST_VECTOR, LOW_WORD, Opcode,
    QueryFirmware, REGISTER_BAR, TAVOR_EVENT_CAUSE_CLEAR, TavorEqCommand, TavorEqDoorbell, Variant,
};
use crate::hal::Mmio;
use crate::{Error, Result};

pub enum Registers {
    Tavor { doorbell: Doorbell, clear_cause: Register, eqn: u32 },
    Arbel { consumer: Register, arm: Register },
}

/// An event queue's bit, as the lower word of a register has it.
fn bit(eqn: u32) -> [u8; 4] {
    (1u32 << eqn).to_be_bytes()
}

impl Registers {
    /// Those of queue `eqn`, for a driver with that doorbell `page`.
    pub fn new(
        function: &Function,
        variant: Variant,
        firmware: &QueryFirmware,
        (uars, page): (&'static dyn Mmio, usize),
        eqn: u32,
    ) -> Result<Self> {
        if variant == Variant::Tavor {
            let doorbell = Doorbell::new(uars, page + EQ_DOORBELL, TavorEqDoorbell::SIZE)
                .ok_or(Error::bad_card("a doorbell page outside its BAR", page as u32))?;
            let clear_cause = Register(function.registers, TAVOR_EVENT_CAUSE_CLEAR + LOW_WORD);
            return Ok(Self::Tavor { doorbell, clear_cause, eqn });
        }
        let find = |field, further: usize| {
            let offset = register_offset(firmware.get(field)) + further as u64;
            let found = function.locate(REGISTER_BAR, offset, size_of::<u32>());
            found.map(|(window, offset)| Register(window, offset))
        };
        let ours = eqn as usize * ARBEL_EQ_CONSUMER_STRIDE;
        Ok(Self::Arbel {
            consumer: find(QueryFirmware::ARBEL_EQ_CONSUMER, ours)?,
            arm: find(QueryFirmware::ARBEL_EQ_ARM, LOW_WORD)?,
        })
    }

    pub fn tell_tavor(&self, command: TavorEqCommand, value: u32) {
        if let Self::Tavor { doorbell, eqn, .. } = self {
            let message = TavorEqDoorbell::ZERO
                .with(TavorEqDoorbell::COMMAND, command)
                .with(TavorEqDoorbell::EQN, *eqn)
                .with(TavorEqDoorbell::VALUE, value);
            // SAFETY: the doorbell has that size, and starts no DMA but to the queue's own ring.
            unsafe { doorbell.write64(message.0) }
        }
    }

    pub fn clear_cause(&self) {
        if let Self::Tavor { clear_cause, eqn, .. } = self {
            clear_cause.write(bit(*eqn));
        }
    }

    pub fn consume(&self, plan: &Plan, index: u32) {
        match self {
            Self::Tavor { .. } => {
                self.tell_tavor(TavorEqCommand::SET_CONSUMER, index & (plan.eq_entries - 1));
            }
            Self::Arbel { consumer, .. } => consumer.write(index.to_be_bytes()),
        }
    }

    pub fn arm(&self, eqn: u32) {
        match self {
            Self::Tavor { .. } => self.tell_tavor(TavorEqCommand::ARM, 0),
            Self::Arbel { arm, .. } => arm.write(bit(eqn)),
        }
    }
}

pub fn start(ring: &Mapped, wiring: Wiring) -> Result<()> {
    let card = ring.card();
    let (plan, pd) = (&*card.plan, card.plan.own(Kind::Pd));
    let interrupt = match wiring {
        Wiring::Pin(pin) => pin,
        Wiring::Vector => FIRST_VECTOR,
    };
    let context = EqContext::ZERO
        .with(EqContext::CARD_OWNS, true)
        .with(EqContext::TRANSLATED, true)
        .with(EqContext::STATE, EqState::ARMED)
        .with(EqContext::LOG_SIZE, plan.eq_entries.trailing_zeros() as u8)
        .with(EqContext::INTERRUPT, interrupt)
        .with(EqContext::LKEY, ring.key())
        .with(EqContext::CONSUMER, plan.first_index)
        .with(EqContext::PRODUCER, plan.first_index);
    let context = match card.family.variant() {
        Variant::Tavor => context
            .with(EqContext::TAVOR_PD, pd)
            .with(EqContext::TAVOR_UAR, card.family.figures.uar),
        Variant::Arbel => context.with(EqContext::ARBEL_PD, pd).with(EqContext::ARBEL, true),
    };
    card.send(Opcode::SW2HW_EQ.on(plan.eqn), &context.0)?;
    // Linux does not rely on the context's own state for the first interrupt.
    card.family.events.arm(plan.eqn);
    Ok(())
}
