//! Which RQ gets a frame: flow tables lead to a TIR, and that names the RQ or a table of them.

use alloc::collections::BTreeMap;
use core::ops::RangeInclusive;

use bareverbs::layout::Layout;

use super::Ethernet;
use crate::families::mlx5::Outcome;
use crate::families::mlx5::command::Call;
use crate::families::mlx5::layout::*;
use crate::families::mlx5::limits::{LOG_MAX_ETHERNET_OBJECTS, numbers};
use crate::function::table::{Full, Table};
use crate::function::{Function, require};
use crate::wire::{self, offload};

/// The [`FlowEntry::DESTINATION_KIND`] of another table.
const TO_TABLE: u8 = 1;
/// The most entries in all tables together, which bounds what a driver can make us store.
const MAX_ENTRIES: usize = 1 << 16;

bareverbs::layouts! {
    /// The start of what an entry compares: Linux's `mlx5_ifc_fte_match_set_lyr_2_4_bits`.
    struct Headers[0x14, Big] {
        SOURCE: [u8; 6] = bytes(0x00);
        ETHERTYPE: u16 = half(0x06);
        DESTINATION: [u8; 6] = bytes(0x08);
        TAG: u16 = half(0x0e);
        PROTOCOL: u8 = byte(0x10);
        HAS_TAG: bool = byte(0x12)[7];
    }
}

impl Headers {
    fn of(frame: &[u8]) -> Self {
        let stripped = offload::strip_tag(frame);
        let (untagged, tag) =
            stripped.as_ref().map_or((frame, None), |(bytes, _, tag)| (bytes, Some(*tag)));
        let header = wire::Ethernet::read_padded(untagged);
        Self::ZERO
            .with(Self::SOURCE, header.get(wire::Ethernet::SOURCE))
            .with(Self::DESTINATION, header.get(wire::Ethernet::DESTINATION))
            .with(Self::ETHERTYPE, header.get(wire::Ethernet::ETHER_TYPE))
            .with(Self::HAS_TAG, tag.is_some())
            .with(Self::TAG, tag.unwrap_or(0))
            .with(Self::PROTOCOL, offload::ip_packet(untagged).map_or(0, |(protocol, _)| protocol))
    }

    /// The headers in a command whose EtherType is at `offset`.
    fn within(command: &[u8], offset: usize) -> Self {
        Self::read_padded(&command[offset - Self::ETHERTYPE.offset()..])
    }
}

struct Entry {
    mask: Headers,
    value: Headers,
    /// The kind and the number of its first destination. With none, it drops the frame.
    destination: Option<(u8, u32)>,
}

struct FlowTable {
    level: u8,
    /// Where a frame goes that fits no entry.
    miss: Option<(u8, u32)>,
    /// Each one's entries, and the bits that they compare.
    groups: Table<(RangeInclusive<u32>, Headers)>,
    entries: BTreeMap<u32, Entry>,
}

pub(super) struct Flows(Table<FlowTable>);

impl Flows {
    pub(super) fn new() -> Self {
        Self(Table::new("flow table", numbers(LOG_MAX_ETHERNET_OBJECTS)))
    }

    /// Runs a command, if it is one that is about flows.
    pub(super) fn command(&mut self, function: &mut Function, call: &mut Call) -> Option<Outcome> {
        let is_ours =
            (Opcode::CREATE_FLOW_TABLE..=Opcode::DELETE_FLOW_TABLE_ENTRY).contains(&call.opcode);
        (is_ours && call.opcode.name().is_some()).then(|| self.run(function, call))
    }

    fn run(&mut self, function: &mut Function, call: &mut Call) -> Outcome {
        let command: FlowCommand = call.load(function)?;
        if call.opcode == Opcode::CREATE_FLOW_TABLE {
            let (level, groups) = (command.get(FlowCommand::LEVEL), Table::of("flow group", 256));
            let goes_on = command.get(FlowCommand::MISS_ACTION) == 1;
            return call.created(self.0.insert(FlowTable {
                level,
                miss: goes_on.then(|| (TO_TABLE, command.get(FlowCommand::MISS_TABLE))),
                groups,
                entries: BTreeMap::new(),
            })?);
        }
        let is_full =
            self.0.values().map(|table| table.entries.len()).sum::<usize>() >= MAX_ENTRIES;
        let (number, index) = (command.get(FlowCommand::TABLE), command.get(FlowCommand::INDEX));
        let FlowTable { groups, entries, .. } = self.0.named(function, number)?;
        match call.opcode {
            Opcode::CREATE_FLOW_GROUP => {
                let group: FlowGroup = call.load(function)?;
                let mask = Headers::within(&group.0, FlowGroup::ETHERTYPE.offset());
                let mask = if group.get(FlowGroup::MATCHES_HEADERS) { mask } else { Headers::ZERO };
                return call.created(
                    groups
                        .insert((group.get(FlowGroup::FIRST)..=group.get(FlowGroup::LAST), mask))?,
                );
            }
            Opcode::SET_FLOW_TABLE_ENTRY if is_full => return Err(Full.into()),
            Opcode::SET_FLOW_TABLE_ENTRY => {
                let entry = FlowEntry::read_padded(&call.input);
                let (range, mask) = groups.named(function, entry.get(FlowEntry::GROUP))?;
                require!(
                    function,
                    range.contains(&index),
                    BadParameter,
                    "flow {index} is not in its group"
                );
                let forwards = entry.get(FlowEntry::ACTION) & FORWARD != 0
                    && entry.get(FlowEntry::DESTINATIONS) != 0;
                let destination = forwards.then(|| {
                    (entry.get(FlowEntry::DESTINATION_KIND), entry.get(FlowEntry::DESTINATION))
                });
                let value = Headers::within(&entry.0, FlowEntry::ETHERTYPE.offset());
                entries.insert(index, Entry { mask: *mask, value, destination });
            }
            Opcode::DELETE_FLOW_TABLE_ENTRY => {
                require!(
                    function,
                    entries.remove(&index).is_some(),
                    ObjectState,
                    "table {number} has no flow {index}"
                );
            }
            Opcode::DESTROY_FLOW_GROUP => {
                _ = groups.remove(function, command.get(FlowCommand::GROUP))?
            }
            _ => {
                require!(
                    function,
                    groups.len() == 0,
                    ObjectInUse,
                    "flow table {number} has groups"
                );
                self.0.remove(function, number)?;
            }
        }
        Ok(())
    }

    /// The TIR for a frame. It starts at the lowest level, and goes only to higher ones.
    fn steer(&self, frame: &[u8]) -> Option<u32> {
        let (headers, mut table) =
            (Headers::of(frame), self.0.values().min_by_key(|table| table.level)?);
        let fits = |entry: &&Entry| {
            (0..Headers::SIZE).all(|at| (headers.0[at] ^ entry.value.0[at]) & entry.mask.0[at] == 0)
        };
        loop {
            match table.entries.values().find(fits).map_or(table.miss, |it| it.destination)? {
                (TO_TABLE, next) => {
                    table = self.0.peek(next).filter(|next| next.level > table.level)?
                }
                (kind, tir) => return (kind == TO_TIR).then_some(tir),
            }
        }
    }
}

impl Ethernet {
    /// The RQ for a frame.
    pub(super) fn destination(&self, frame: &[u8]) -> Option<u32> {
        let tir = self.tirs.peek(self.flows.steer(frame)?)?;
        if tir.get(CreateTir::IS_INDIRECT) {
            self.rqts.peek(tir.get(CreateTir::TABLE)).copied()
        } else {
            Some(tir.get(CreateTir::RQN))
        }
    }

    pub(super) fn tis_command(&mut self, function: &mut Function, call: &mut Call) -> Outcome {
        match call.opcode {
            Opcode::CREATE_TIS => {
                let domain = call.load::<CreateTis>(function)?.get(CreateTis::DOMAIN);
                self.domains.named(function, domain)?;
                call.created(self.tises.insert(())?)
            }
            Opcode::MODIFY_TIS => Ok(self.tises.named(function, call.number).map(drop)?),
            _ => Ok(self.tises.remove(function, call.number)?),
        }
    }

    /// What `MODIFY_TIR` changes is how flows are spread, and whether they loop back. Neither happens.
    pub(super) fn tir_command(&mut self, function: &mut Function, call: &mut Call) -> Outcome {
        match call.opcode {
            Opcode::CREATE_TIR => {
                let tir: CreateTir = call.load(function)?;
                self.domains.named(function, tir.get(CreateTir::DOMAIN))?;
                match tir.get(CreateTir::IS_INDIRECT) {
                    true => _ = self.rqts.named(function, tir.get(CreateTir::TABLE))?,
                    false => _ = self.rqs.named(function, tir.get(CreateTir::RQN))?,
                }
                call.created(self.tirs.insert(tir)?)
            }
            Opcode::MODIFY_TIR => Ok(self.tirs.named(function, call.number).map(drop)?),
            _ => Ok(self.tirs.remove(function, call.number).map(drop)?),
        }
    }

    pub(super) fn rqt_command(&mut self, function: &mut Function, call: &mut Call) -> Outcome {
        let first = QueueTable::read_padded(&call.input).get(QueueTable::FIRST);
        match call.opcode {
            Opcode::CREATE_RQT => call.created(self.rqts.insert(first)?),
            Opcode::MODIFY_RQT => {
                Ok(self.rqts.named(function, call.number).map(|rqn| *rqn = first)?)
            }
            _ => Ok(self.rqts.remove(function, call.number).map(drop)?),
        }
    }
}
