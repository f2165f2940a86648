//! Setting an Ethernet port up, in the order of Linux's `mlx4_en_start_port`.
//!
//! Frames that are not RoCE are steered in the oldest way ("A0"), all to one queue pair, as iPXE
//! does on ConnectX-3 and its Pro. RoCE packets name their own.

use crate::driver::roce::RocePort;
use crate::families::hcr::commands::Commands;
use crate::families::hcr::firmware::ethernet::EthernetPorts;
use crate::families::hcr::firmware::plan::Plan;
use crate::families::mlx4::layout::{
    ConfigureDevice, FIRST_VLAN_INDEX, GroupFilter, MacEntry, Opcode, PORT_TABLE_ENTRIES,
    PortGeneral, PortReceiver, PortSetting, QueryPort, ROCE_UDP_PORT, RoceAddress, RoceMode,
    SET_ETHERNET_PORT, VLAN_FILTER_BYTES, VlanEntry,
};
use crate::{Gid, GidKind, PortInfo, PortState, Qpn, Result};

/// The [`PortReceiver::GROUP_MODE`] that gives every group's frames to one queue pair.
const ALL_GROUPS: u8 = 2;
/// The bits of [`QueryPort::SPEED`], and each code with its lanes and their speed in 100 Mb/s (`en_port.h`).
const SPEED_BITS: u8 = 0x6f;
const SPEEDS: [(u8, u8, u8); 7] = [
    (0x04, 1, 1),
    (0x02, 1, 10),
    (0x00, 4, 25),
    (0x01, 1, 100),
    (0x08, 2, 100),
    (0x40, 4, 100),
    (0x20, 4, 140),
];

/// Sets what has been staged.
fn set(commands: &mut Commands, port: u8, setting: PortSetting) -> Result<()> {
    let modifier = u16::from_be_bytes([setting.0, port]);
    commands.order(Opcode::SET_PORT.on(modifier.into()).variant(SET_ETHERNET_PORT).staged())
}

/// `receiver` is ready for the frames.
#[inline(never)]
pub fn enable(
    commands: &mut Commands,
    (ports, roce): (&EthernetPorts, &RocePort),
    port: u8,
    receiver: Qpn,
) -> Result<()> {
    commands.stage(&MacEntry::ZERO.with(MacEntry::VALID, true).with(MacEntry::MAC, roce.mac).0);
    set(commands, port, PortSetting::MAC_TABLE)?;
    if roce.vlan != 0 {
        set_vlan(commands, port, roce.vlan)?;
    }
    commands.stage(&general(ports).0);
    set(commands, port, PortSetting::GENERAL)?;
    commands.stage(&steering(receiver).0);
    set(commands, port, PortSetting::RECEIVER)?;
    commands.order(Opcode::INIT_PORT.on(port.into()))?;
    // Neighbour discovery asks by multicast.
    commands.order(Opcode::SET_MCAST_FLTR.on(port.into()).variant(GroupFilter::DISABLE.0))?;
    set_gids(commands, (ports, roce), port)
}

fn set_vlan(commands: &mut Commands, port: u8, vlan: u16) -> Result<()> {
    let entry = VlanEntry::ZERO.with(VlanEntry::VALID, true).with(VlanEntry::VLAN, vlan);
    commands.stage(&[]);
    commands.put(usize::from(FIRST_VLAN_INDEX) * VlanEntry::SIZE, &entry.0);
    set(commands, port, PortSetting::VLAN_TABLE)?;
    commands.stage(&[]);
    commands.put(VLAN_FILTER_BYTES - 1 - usize::from(vlan / 8), &[1 << (vlan % 8)]);
    commands.order(Opcode::SET_VLAN_FLTR.on(port.into()).staged())
}

/// Pause frames are on in both directions, as by default under Linux: these cards recover poorly from loss.
fn general(ports: &EthernetPorts) -> PortGeneral {
    use PortGeneral as G;
    let flags =
        [G::SET_LONGEST_FRAME, G::SET_SEND_PAUSE, G::SET_HEED_PAUSE, G::SEND_PAUSE, G::HEED_PAUSE];
    let general = G::ZERO
        .with(G::LONGEST_FRAME, ports.longest_frame)
        .with(G::SET_ROCE_MODE, ports.has_roce_v2)
        .with(G::ROCE_MODE, if ports.has_roce_v2 { RoceMode::V2 } else { RoceMode::V1 });
    flags.into_iter().fold(general, |general, flag| general.with(flag, true))
}

/// iPXE's figures (`hermon_eth_open`), but that frames for other stations stay out.
fn steering(qpn: Qpn) -> PortReceiver {
    use PortReceiver as R;
    const ENTRIES: u8 = PORT_TABLE_ENTRIES as u8;
    R::ZERO
        .with(R::FIRST_QPN, qpn)
        .with(R::OTHER_MAC_INDEX, ENTRIES)
        .with(R::NO_VLAN_INDEX, ENTRIES - 2)
        .with(R::OTHER_VLAN_INDEX, ENTRIES - 1)
        .with(R::PROMISCUOUS_QPN, qpn)
        .with(R::GROUP_MODE, ALL_GROUPS)
        .with(R::GROUP_QPN, qpn)
}

/// Each GID has the same index in the card as it has for the user.
fn set_gids(
    commands: &mut Commands,
    (ports, roce): (&EthernetPorts, &RocePort),
    port: u8,
) -> Result<()> {
    let (setting, size) = match ports.has_roce_v2 {
        true => (PortSetting::ROCE_ADDRESSES, RoceAddress::SIZE),
        false => (PortSetting::GID_TABLE, size_of::<Gid>()),
    };
    commands.stage(&[]);
    for entry in (0..RocePort::GIDS).filter_map(|index| ports.gid(roce, index)) {
        let is_v2 = entry.kind == GidKind::RoceV2;
        let address = RoceAddress::ZERO
            .with(RoceAddress::GID, entry.gid)
            .with(RoceAddress::VERSION, if is_v2 { RoceMode::V2 } else { RoceMode::V1 })
            .with(RoceAddress::IS_IPV6, is_v2 && !entry.gid.is_ipv4());
        commands.put(usize::from(entry.index) * size, address.0.get(..size).unwrap_or_default());
    }
    set(commands, port, setting)?;
    if !ports.has_roce_v2 {
        return Ok(());
    }
    let udp = ConfigureDevice::ZERO
        .with(ConfigureDevice::SET_ROCE_UDP_PORT, true)
        .with(ConfigureDevice::ROCE_UDP_PORT, ROCE_UDP_PORT);
    commands.send(Opcode::CONFIG_DEV.plain(), &udp.0)
}

/// Empties the MAC table of each Ethernet port, once those have been closed.
pub fn stop(commands: &mut Commands, plan: &Plan) -> Result<()> {
    commands.stage(&[]);
    let mut ports = (1..).zip(&plan.ports).filter(|(_, port)| port.is_ethernet);
    ports.try_for_each(|(number, _)| set(commands, number, PortSetting::MAC_TABLE))
}

#[inline(never)]
pub fn read_link(commands: &mut Commands, port: u8, mut info: PortInfo) -> Result<PortInfo> {
    let link: QueryPort = commands.query(Opcode::QUERY_PORT.on(port.into()))?;
    if link.get(QueryPort::LINK_UP) {
        let speed = SPEEDS.iter().find(|it| it.0 == link.get(QueryPort::SPEED) & SPEED_BITS);
        let &(_, lanes, speed) = speed.unwrap_or(&(0, 0, 0));
        (info.state, info.lanes, info.lane_mbps) =
            (PortState::Active, lanes, 100 * u32::from(speed));
    }
    Ok(info)
}
