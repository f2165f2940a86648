//! The registers, doorbells and mailboxes of mlx4 and mthca.

use alloc::vec::Vec;

#[cfg(feature = "mlx4")]
use super::mlx4;
#[cfg(feature = "mthca")]
use super::mthca;
use super::{Register, Step};
use crate::decode::walk::{Walk, Walked, names};
use crate::families::hcr::layout::{
    COMMAND_REGISTER, CommandRegister, ICM_PAGE_SIZE, MAILBOX_SIZE, MapRecord, MttEntry,
    MulticastEntry, Opcode as O, QueryAdapter, REGISTER_BAR, RESET_REGISTER, Status, WriteMtt,
};
use crate::layout::Layout;
use crate::trace::{Channel, Event, Space};

/// The smallest doorbell page. Larger ones have nothing past this.
pub(super) const PAGE: u64 = ICM_PAGE_SIZE as u64;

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

pub(super) use contexts;

#[derive(Debug, Default)]
pub(super) struct Card {
    chip: Chip,
    /// Registers that the firmware has named.
    named: Vec<Register>,
}

#[derive(Debug, Default)]
enum Chip {
    #[default]
    Unknown,
    #[cfg(feature = "mlx4")]
    Mlx4(mlx4::Chip),
    #[cfg(feature = "mthca")]
    Mthca(crate::families::mthca::layout::Variant),
}

impl Card {
    pub fn explain<'a>(&'a mut self, step: &mut Step<'a>, mailbox: &'a [u8]) {
        match step.record.event {
            Event::Identity { family, vendor, device } => {
                self.chip = match (family, vendor, device) {
                    #[cfg(feature = "mlx4")]
                    (Some(crate::Family::Mlx4), ..) => Chip::Mlx4(mlx4::Chip::default()),
                    #[cfg(feature = "mthca")]
                    _ => crate::families::mthca::layout::Variant::of(vendor, device)
                        .map_or(Chip::Unknown, Chip::Mthca),
                    #[cfg(not(feature = "mthca"))]
                    _ => Chip::Unknown,
                }
            }
            Event::Read { space: Space::Bar(REGISTER_BAR), offset, .. }
            | Event::Write { space: Space::Bar(REGISTER_BAR), offset, .. } => {
                step.locate(offset, &[REGISTERS, self.chip.registers(), &self.named].concat());
            }
            Event::Doorbell { offset, data, .. } => match &mut self.chip {
                #[cfg(feature = "mlx4")]
                Chip::Mlx4(chip) => chip.doorbell(step, offset, data),
                #[cfg(feature = "mthca")]
                Chip::Mthca(variant) => mthca::doorbell(*variant, step, offset, data),
                Chip::Unknown => {}
            },
            Event::Command { channel: Channel::Register, opcode, message, .. } => {
                step.add(message, |walk| {
                    walk.take_without::<CommandRegister>(names!(CommandRegister: STATUS))
                });
                let count =
                    CommandRegister::read_padded(message).get(CommandRegister::INPUT_MODIFIER);
                step.add(mailbox, |walk| self.chip.mailbox(walk, O(opcode), count));
                #[cfg(feature = "mlx4")]
                if let (Chip::Mlx4(chip), O::RST2INIT_QP) = (&mut self.chip, O(opcode)) {
                    chip.learn_qp(count, mailbox);
                }
            }
            Event::Reply { channel: Channel::Register, opcode, status, .. } => {
                step.status = u8::try_from(status).ok().and_then(|it| Status(it).name());
                step.add(mailbox, |walk| self.chip.mailbox(walk, O(opcode), 0));
                if !mailbox.is_empty() {
                    self.learn(O(opcode), mailbox);
                }
            }
            _ => {}
        }
    }

    fn learn(&mut self, opcode: O, answer: &[u8]) {
        match (&mut self.chip, opcode) {
            #[cfg(feature = "mlx4")]
            (Chip::Mlx4(chip), O::QUERY_DEV_CAP) => chip.learn_limits(answer),
            #[cfg(feature = "mlx4")]
            (Chip::Mlx4(_), O::QUERY_FW) => self.named = mlx4::named(answer),
            #[cfg(feature = "mthca")]
            (Chip::Mthca(variant), O::QUERY_FW) => self.named = mthca::named(*variant, answer),
            _ => {}
        }
    }
}

impl Chip {
    fn registers(&self) -> &'static [Register] {
        match self {
            #[cfg(feature = "mlx4")]
            Self::Mlx4(_) => mlx4::REGISTERS,
            #[cfg(feature = "mthca")]
            Self::Mthca(crate::families::mthca::layout::Variant::Tavor) => mthca::TAVOR_REGISTERS,
            _ => &[],
        }
    }

    /// `count` is the command's input modifier.
    fn mailbox(&self, walk: &mut Walk<'_, '_>, opcode: O, count: u32) -> Walked {
        let mut count = 0..count.min(MAILBOX_SIZE as u32);
        let layout = match (opcode, self) {
            (O::MAP_FA | O::MAP_ICM | O::MAP_ICM_AUX, _) => {
                return count.try_for_each(|_| walk.take::<MapRecord>());
            }
            (O::WRITE_MTT, _) => {
                walk.take::<WriteMtt>()?;
                return count.try_for_each(|_| walk.take::<MttEntry>());
            }
            (O::QUERY_ADAPTER, _) => Some(QueryAdapter::SCHEMA),
            (O::READ_MCG | O::WRITE_MCG, _) => Some(MulticastEntry::SCHEMA),
            #[cfg(feature = "mlx4")]
            (_, Self::Mlx4(_)) => mlx4::mailbox(opcode),
            #[cfg(feature = "mthca")]
            (_, Self::Mthca(variant)) => mthca::mailbox(*variant, opcode),
            _ => None,
        };
        layout.map_or(Ok(()), |layout| walk.part(layout, &[]))
    }
}
