//! What mlx4 and mthca share: the host command register (HCR), context memory (ICM), and the
//! objects that live in it.

pub(crate) mod attached;
pub(crate) mod card;
pub(crate) mod command;
pub(crate) mod datagram;
pub(crate) mod events;
mod firmware;
pub(crate) mod icm;
pub(crate) mod keys;
pub(crate) mod limits;
pub(crate) mod multicast;
pub(crate) mod pages;
pub(crate) mod profile;
pub(crate) mod qp;
mod qp_commands;
pub(crate) mod registers;
mod transition;

use core::fmt;

pub(crate) use bareverbs::mlx4::layout;

use crate::Rule;
pub(crate) use crate::families::mellanox::INDEX_MASK;
use crate::function::Function;
use icm::Icm;
use layout::Status;

/// A PCI function with the context memory that its driver has lent it.
pub(crate) struct Chip {
    pub(crate) function: Function,
    pub(crate) icm: Icm,
}

impl Chip {
    pub(crate) fn violation(&mut self, rule: Rule, detail: fmt::Arguments<'_>) -> Rule {
        self.function.violation(rule, detail)
    }
}

impl AsMut<Function> for Chip {
    fn as_mut(&mut self) -> &mut Function {
        &mut self.function
    }
}

/// How a firmware command fails.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Refusal(pub(crate) Status);

/// What a firmware command comes to.
pub(crate) type Outcome<T = ()> = Result<T, Refusal>;

impl From<Rule> for Refusal {
    fn from(rule: Rule) -> Self {
        Self(match rule {
            Rule::UnknownCommand => Status::BAD_OPCODE,
            Rule::CommandOrder | Rule::FirmwareMemory => Status::BAD_SYSTEM_STATE,
            Rule::IcmLayout | Rule::IcmUnmapped | Rule::IcmInUse => Status::ICM_ERROR,
            Rule::BadNumber => Status::BAD_INDEX,
            Rule::ObjectState => Status::BAD_RESOURCE_STATE,
            Rule::ObjectInUse => Status::RESOURCE_BUSY,
            Rule::DmaUnmapped | Rule::DmaReadOnly | Rule::BusMasterOff => Status::INTERNAL_ERROR,
            _ => Status::BAD_PARAMETER,
        })
    }
}

/// Refuses one more object once there are `limit`, which bounds what a driver can make us store.
pub(crate) fn has_room(count: usize, limit: usize) -> Outcome {
    if count < limit { Ok(()) } else { Err(Refusal(Status::EXCEEDS_LIMIT)) }
}
