//! Which frames an Ethernet port takes.
//!
//! The card takes RoCE frames for the addresses in its GID table by itself. A flow table with two
//! entries sends ARP and IPv6 to a receive queue, and all other frames are dropped.

use crate::driver::neighbours::ETHER_TYPES;
use crate::driver::roce::RocePort;
use crate::families::mlx5::firmware::card::Card;
use crate::families::mlx5::firmware::commands::Commands;
use crate::families::mlx5::firmware::port::FRAME_OVERHEAD;
use crate::families::mlx5::layout::*;
use crate::{GidKind, Result};

/// Steers those frames to `tir`, gives the port its addresses, and switches it on. It returns the numbers of
/// the flow table and of its group.
pub fn start(card: &Card, tir: u32) -> Result<[u32; 2]> {
    let Some(roce) = &card.survey.roce else { return Ok([0; 2]) };
    let frame_bytes = card.survey.profile.ethernet_mtu + FRAME_OVERHEAD;
    let flows = steer(&mut card.state().commands, tir)?;
    let mtu = PortMtu::ZERO.with(PortMtu::PORT, 1).with(PortMtu::WANTED, frame_bytes);
    card.state().commands.write_register(Register::PMTU, &mtu.0)?;
    set_roce(&mut card.state().commands, Some(frame_bytes))?;
    for index in 0..RocePort::GIDS {
        let Some(entry) = card.gid(index)? else { continue };
        let is_v2 = entry.kind == GidKind::RoceV2;
        let address = SetRoceAddress::ZERO
            .with(SetRoceAddress::INDEX, index)
            .with(SetRoceAddress::PORT, card.survey.caps.get(Capabilities::JOINABLE_PORTS).min(1))
            .with(SetRoceAddress::GID, entry.gid)
            .with(SetRoceAddress::MAC, roce.mac)
            .with(SetRoceAddress::HAS_VLAN, roce.vlan != 0)
            .with(SetRoceAddress::VLAN, roce.vlan)
            .with(SetRoceAddress::IS_IPV6, is_v2 && !entry.gid.is_ipv4())
            .with(SetRoceAddress::VERSION, if is_v2 { 2 } else { 0 });
        card.state().commands.order(Opcode::SET_ROCE_ADDRESS.with(&address))?;
    }
    set_station(card, Opcode::SET_L2_TABLE_ENTRY, roce.mac)?;
    switch(&mut card.state().commands, LinkStatus::UP).map(|()| flows)
}

/// Undoes [`start`]. The GID table goes with RoCE.
pub fn stop(card: &Card, [table, group]: [u32; 2]) -> Result<()> {
    set_station(card, Opcode::DELETE_L2_TABLE_ENTRY, [0; _])?;
    let commands = &mut card.state().commands;
    switch(commands, LinkStatus::DOWN)?;
    set_roce(commands, None)?;
    let table = FlowCommand::ZERO.with(FlowCommand::TABLE, table);
    for index in 0..ETHER_TYPES.len() as u32 {
        commands
            .order(Opcode::DELETE_FLOW_TABLE_ENTRY.with(&table.with(FlowCommand::INDEX, index)))?;
    }
    commands.order(Opcode::DESTROY_FLOW_GROUP.with(&table.with(FlowCommand::GROUP, group)))?;
    commands.order(Opcode::DESTROY_FLOW_TABLE.with(&table))
}

/// Makes a flow table that sends those frames to `tir`, and returns its number and its group's.
#[inline(never)]
fn steer(commands: &mut Commands, tir: u32) -> Result<[u32; 2]> {
    let can: FlowCapabilities = commands.capabilities(CapabilityPage::FLOW_TABLE, true)?;
    let size = FlowCommand::ZERO.with(FlowCommand::LOG_SIZE, ETHER_TYPES.len().ilog2() as u8);
    let table = commands.create(Opcode::CREATE_FLOW_TABLE.with(&size))?;
    if can.get(FlowCapabilities::CHOOSES_ROOT) {
        commands.order(
            Opcode::SET_FLOW_TABLE_ROOT.with(&FlowCommand::ZERO.with(FlowCommand::TABLE, table)),
        )?;
    }
    let group = create_group(commands, table)?;
    add_entries(commands, [table, group], tir).map(|()| [table, group])
}

#[inline(never)]
fn create_group(commands: &mut Commands, table: u32) -> Result<u32> {
    let mut group = FlowGroup::ZERO;
    group.set(FlowGroup::TABLE, table);
    group.set(FlowGroup::LAST, ETHER_TYPES.len() as u32 - 1);
    group.set(FlowGroup::MATCHES_HEADERS, true);
    group.set(FlowGroup::ETHERTYPE, u16::MAX);
    commands.create(Opcode::CREATE_FLOW_GROUP.with(&group))
}

#[inline(never)]
fn add_entries(commands: &mut Commands, [table, group]: [u32; 2], tir: u32) -> Result<()> {
    let mut entry = FlowEntry::ZERO;
    entry.set(FlowEntry::TABLE, table);
    entry.set(FlowEntry::GROUP, group);
    entry.set(FlowEntry::ACTION, FORWARD);
    entry.set(FlowEntry::DESTINATIONS, 1);
    entry.set(FlowEntry::DESTINATION_KIND, TO_TIR);
    entry.set(FlowEntry::DESTINATION, tir);
    for (index, ether_type) in (0..).zip(ETHER_TYPES) {
        entry.set(FlowEntry::INDEX, index);
        entry.set(FlowEntry::ETHERTYPE, ether_type);
        commands.order(Opcode::SET_FLOW_TABLE_ENTRY.with(&entry))?;
    }
    Ok(())
}

/// Switches RoCE on, for frames of that size, or off.
#[inline(never)]
fn set_roce(commands: &mut Commands, frame_bytes: Option<u16>) -> Result<()> {
    let (mut change, is_on) = (ModifyEthernetPort::ZERO, frame_bytes.is_some());
    let port = EthernetPort::ZERO
        .with(EthernetPort::ROCE, is_on)
        .with(EthernetPort::MTU, frame_bytes.unwrap_or(0));
    change.set(ModifyEthernetPort::SET_ROCE, true);
    change.set(ModifyEthernetPort::SET_MTU, is_on);
    change.set(ModifyEthernetPort::PORT, port);
    commands.order(Opcode::MODIFY_NIC_VPORT_CONTEXT.with(&change))
}

/// The switch's manager has to claim its own station address (Linux, `mlx5_mpfs_add_mac`).
fn set_station(card: &Card, opcode: Opcode, mac: [u8; 6]) -> Result<()> {
    match card.survey.caps.get(Capabilities::SWITCH_MANAGER) {
        true => card
            .state()
            .commands
            .order(opcode.with(&StationEntry::ZERO.with(StationEntry::MAC, mac))),
        false => Ok(()),
    }
}

fn switch(commands: &mut Commands, wanted: LinkStatus) -> Result<()> {
    let status = PortStatus::ZERO
        .with(PortStatus::PORT, 1)
        .with(PortStatus::WANTED, wanted)
        .with(PortStatus::SET_WANTED, true);
    commands.write_register(Register::PAOS, &status.0)
}
