//! The tables that `INIT_HCA` places in context memory, and the checks on their entries.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::{Range, RangeInclusive};

use super::card::Family;
use super::command::Call;
use super::icm::Table;
use super::layout::NO_OUTPUT;
use super::limits::MAX_LIVE_QUEUES;
use super::multicast::Multicast;
use super::{Chip, Outcome, has_room};
use crate::Rule;
use crate::function::{require, violation};

/// The bits of a table's base that hold its count.
pub(crate) const COUNT_BITS: u64 = 0x1f;

/// Each object has an entry in every table of its list, the context itself first.
#[derive(Default)]
pub(crate) struct Profile<F: Family> {
    pub(crate) qps: Vec<Table>,
    pub(crate) srqs: Vec<Table>,
    pub(crate) cqs: Vec<Table>,
    pub(crate) eqs: Vec<Table>,
    pub(crate) keys: Table,
    /// Only its reserved entries: the card is not told where the table ends.
    pub(crate) mtts: Table,
    pub(crate) multicast: Multicast,
    /// A key is the one in its entry, rotated left by this many bits.
    pub(crate) key_rotation: u32,
    pub(crate) uar_shift: u32,
    /// The doorbell pages that queues may have.
    pub(crate) uars: Range<u32>,
    pub(crate) check_av_port: bool,
    pub(crate) own: F::Settings,
}

impl<F: Family> Profile<F> {
    pub(crate) fn tables(&self) -> Vec<Table> {
        let single = [self.keys, self.mtts, self.multicast.table];
        [&self.qps[..], &self.srqs, &self.cqs, &self.eqs, &single].concat()
    }

    /// Checks where its tables and `more` lie, and empties the multicast table.
    pub(crate) fn install(&self, chip: &mut Chip, more: &[Table]) -> Result<(), Rule> {
        let tables = [&self.tables(), more].concat();
        for (index, table) in tables.iter().enumerate() {
            table.check(chip, &tables[..index])?;
        }
        self.multicast.clear(chip)
    }

    #[inline]
    pub(crate) fn key_index(&self, unrotated: u32) -> u32 {
        self.keys.index(unrotated)
    }

    pub(crate) fn check_uar(&self, chip: &mut Chip, uar: u32) -> Result<(), Rule> {
        let valid = &self.uars;
        require!(chip, valid.contains(&uar), BadNumber, "doorbell page {uar} is outside {valid:?}");
        Ok(())
    }
}

/// Checks some of `INIT_HCA`'s numbers, each with its name and its range, and the CPU's byte order.
pub(crate) fn check_init_hca(
    chip: &mut Chip,
    limits: impl IntoIterator<Item = (&'static str, u8, RangeInclusive<u8>)>,
    big_endian: bool,
) -> Result<(), Rule> {
    for (name, value, valid) in limits {
        require!(
            chip,
            valid.contains(&value),
            BadParameter,
            "INIT_HCA's {name} is {value}, outside {valid:?}"
        );
    }
    let plausible = big_endian == cfg!(target_endian = "big") || !chip.function.synchronous;
    require!(chip, plausible, BadParameter, "INIT_HCA names the wrong byte order");
    Ok(())
}

pub(crate) fn claim(chip: &mut Chip, tables: &[Table], index: u32) -> Result<(), Rule> {
    tables.iter().try_for_each(|table| table.claim(chip, index))
}

/// The queue that a command names, which has this index in its table.
pub(crate) fn named<'a, T>(
    chip: &mut Chip,
    objects: &'a mut BTreeMap<u32, T>,
    call: &Call,
    index: u32,
) -> Outcome<&'a mut T> {
    let (opcode, number) = (call.opcode, call.modifier);
    objects
        .get_mut(&index)
        .ok_or_else(|| violation!(chip, ObjectState, "{opcode:?} names no queue: {number}").into())
}

/// Checks that a queue can be created at an index of its tables.
pub(crate) fn check_new<T>(
    chip: &mut Chip,
    tables: &[Table],
    objects: &BTreeMap<u32, T>,
    index: u32,
) -> Outcome {
    claim(chip, tables, index)?;
    require!(
        chip,
        !objects.contains_key(&index),
        ObjectState,
        "{} entry {index} is live",
        tables[0].name
    );
    has_room(objects.len(), MAX_LIVE_QUEUES)
}

/// Answers a query, or a `HW2SW_*` that wants the context, unless the queue cannot go yet.
pub(crate) fn reply(
    chip: &mut Chip,
    call: &mut Call,
    destroys: bool,
    users: u32,
    context: &[u8],
) -> Outcome {
    let (opcode, number) = (call.opcode, call.modifier);
    require!(
        chip,
        !destroys || users == 0,
        ObjectInUse,
        "{opcode:?} of {number}, which {users} queues use"
    );
    if destroys && call.variant & NO_OUTPUT != 0 {
        Ok(())
    } else {
        call.reply(&mut chip.function, context)
    }
}
