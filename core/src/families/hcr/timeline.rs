//! The registers, doorbells and mailboxes of mlx4 and mthca.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::fmt::Debug;
use core::panic::{RefUnwindSafe, UnwindSafe};

use super::layout::{
    COMMAND_REGISTER, CommandRegister, ICM_PAGE_SIZE, MAILBOX_SIZE, MapRecord, MttEntry,
    MulticastEntry, Opcode as O, QueryAdapter, REGISTER_BAR, RESET_REGISTER, Status, WriteMtt,
};
use crate::decode::walk::{Walk, Walked, names};
use crate::layout::{Layout, Schema};
use crate::trace::timeline::{Explainer, Register, Step};
use crate::trace::{Channel, Event, Space};

/// The smallest doorbell page. Larger ones have nothing past this.
pub const PAGE: u64 = ICM_PAGE_SIZE as u64;

const REGISTERS: &[Register] = &[
    (COMMAND_REGISTER, CommandRegister::SIZE, "COMMAND_REGISTER"),
    (RESET_REGISTER, 4, "RESET_REGISTER"),
];

/// Each family has its own layouts of the same names.
macro_rules! contexts {
    ($opcode:expr, $srq:expr) => {
        match $opcode {
            Opcode::QUERY_FW => Some(QueryFirmware::SCHEMA),
            Opcode::QUERY_DEV_CAP => Some(QueryDevice::SCHEMA),
            Opcode::INIT_HCA | Opcode::QUERY_HCA => Some(InitHca::SCHEMA),
            Opcode::SET_PORT => Some(SetPort::SCHEMA),
            Opcode::SW2HW_MPT | Opcode::QUERY_MPT | Opcode::HW2SW_MPT => Some(Mpt::SCHEMA),
            Opcode::SW2HW_EQ | Opcode::QUERY_EQ | Opcode::HW2SW_EQ => Some(EqContext::SCHEMA),
            Opcode::SW2HW_CQ | Opcode::QUERY_CQ | Opcode::HW2SW_CQ => Some(CqContext::SCHEMA),
            Opcode::SW2HW_SRQ | Opcode::QUERY_SRQ | Opcode::HW2SW_SRQ => Some($srq),
            Opcode::INIT2INIT_QP | Opcode::SQD2SQD_QP => Some(QpMailbox::SCHEMA),
            opcode if (Opcode::RST2INIT_QP..=Opcode::QUERY_QP).contains(&opcode) => {
                Some(QpMailbox::SCHEMA)
            }
            _ => None,
        }
    };
}

pub(crate) use contexts;

/// What only one of the two families has.
pub trait Chip: Debug + Send + Sync + UnwindSafe + RefUnwindSafe + 'static {
    /// Its own registers at fixed offsets.
    fn registers(&self) -> &'static [Register];

    /// The registers whose offsets are in the answer to `QUERY_FW`.
    fn named(&self, answer: &[u8]) -> Vec<Register>;

    /// The layout of a command's mailbox.
    fn mailbox(&self, opcode: O) -> Option<&'static Schema>;

    fn doorbell<'a>(&'a mut self, step: &mut Step<'a>, offset: u64, data: &'a [u8]);

    /// Sees each command's input modifier and input mailbox.
    fn commanded(&mut self, _opcode: O, _modifier: u32, _mailbox: &[u8]) {}

    /// Sees each output mailbox.
    fn answered(&mut self, _opcode: O, _answer: &[u8]) {}
}

pub fn explainer(chip: impl Chip) -> Box<dyn Explainer> {
    Box::new(Card { chip, named: Vec::new() })
}

#[derive(Debug)]
struct Card<C> {
    chip: C,
    /// Registers that the firmware has named.
    named: Vec<Register>,
}

impl<C: Chip> Explainer for Card<C> {
    fn explain<'a>(&'a mut self, step: &mut Step<'a>, mailbox: &'a [u8]) {
        match step.record.event {
            Event::Read { space: Space::Bar(REGISTER_BAR), offset, .. }
            | Event::Write { space: Space::Bar(REGISTER_BAR), offset, .. } => {
                step.locate(offset, &[REGISTERS, self.chip.registers(), &self.named].concat());
            }
            Event::Doorbell { offset, data, .. } => self.chip.doorbell(step, offset, data),
            Event::Command { channel: Channel::Register, opcode, message, .. } => {
                step.add(message, |walk| {
                    walk.take_without::<CommandRegister>(names!(CommandRegister: STATUS))
                });
                let count =
                    CommandRegister::read_padded(message).get(CommandRegister::INPUT_MODIFIER);
                step.add(mailbox, |walk| self.mailbox(walk, O(opcode), count));
                self.chip.commanded(O(opcode), count, mailbox);
            }
            Event::Reply { channel: Channel::Register, opcode, status, .. } => {
                step.status = u8::try_from(status).ok().and_then(|it| Status(it).name());
                step.add(mailbox, |walk| self.mailbox(walk, O(opcode), 0));
                if !mailbox.is_empty() {
                    self.chip.answered(O(opcode), mailbox);
                    if O(opcode) == O::QUERY_FW {
                        self.named = self.chip.named(mailbox);
                    }
                }
            }
            _ => {}
        }
    }
}

impl<C: Chip> Card<C> {
    /// `count` is the command's input modifier.
    fn mailbox(&self, walk: &mut Walk<'_, '_>, opcode: O, count: u32) -> Walked {
        let mut count = 0..count.min(MAILBOX_SIZE as u32);
        let layout = match opcode {
            O::MAP_FA | O::MAP_ICM | O::MAP_ICM_AUX => {
                return count.try_for_each(|_| walk.take::<MapRecord>());
            }
            O::WRITE_MTT => {
                walk.take::<WriteMtt>()?;
                return count.try_for_each(|_| walk.take::<MttEntry>());
            }
            O::QUERY_ADAPTER => Some(QueryAdapter::SCHEMA),
            O::READ_MCG | O::WRITE_MCG => Some(MulticastEntry::SCHEMA),
            _ => self.chip.mailbox(opcode),
        };
        layout.map_or(Ok(()), |layout| walk.part(layout, &[]))
    }
}
