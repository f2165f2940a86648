//! The function's one port: its state, its tables, and the way to a peer.

use core::sync::atomic::Ordering::Relaxed;

use super::card::Card;
use super::commands::Commands;
use super::survey::Survey;
use crate::driver::neighbours;
use crate::driver::roce::{DEFAULT_PKEY, Mac, RocePort};
use crate::families::mlx5::layout::{
    Capabilities, CapabilityPage, EthernetPort, EthernetPortReply, GidReply, HEAD_BYTES,
    IGNORE_KEYS, InfinibandPort as Vport, Opcode, PkeyReply, PortMtu, PortSpeed, Register,
    ReplyHead, RoceCapabilities,
};
use crate::mad::{Agent, Class, Mad, NodeInfo, Peer};
use crate::{
    Error, Gid, GidEntry, GidKind, Guid, LinkLayer, Mtu, Path, PortInfo, PortState, Profile, Result,
};

/// What a frame has beyond the MTU: its header, a VLAN tag and its checksum.
pub const FRAME_OVERHEAD: u16 = 22;

/// The modes of an Ethernet link: their bits, their lanes, and each lane's speed in 100 Mb/s. These
/// are Linux's `mlx5e_link_mode` and `mlx5e_ext_link_mode`.
type Modes = &'static [(u32, u8, u16)];
const MODES: Modes = &[
    (1 << 24, 1, 1),
    (0x0200_0003, 1, 10),
    (0x0000_000c, 4, 25),
    (0x0400_7010, 1, 100),
    (1 << 5, 2, 100),
    (0x0001_80c0, 4, 100),
    (1 << 8, 4, 140),
    (0x3800_0000, 1, 250),
    (0xc004_0000, 2, 250),
    (0x00f0_0000, 4, 250),
];
const NEWER_MODES: Modes = &[
    (1 << 0, 1, 1),
    (1 << 1, 1, 10),
    (1 << 3, 1, 50),
    (1 << 4, 1, 100),
    (1 << 5, 4, 100),
    (1 << 6, 1, 250),
    (1 << 7, 2, 250),
    (1 << 8, 1, 500),
    (1 << 9, 4, 250),
    (1 << 10, 2, 500),
    (1 << 11, 1, 1000),
    (1 << 12, 4, 500),
    (1 << 13, 2, 1000),
    (1 << 15, 8, 500),
    (1 << 16, 4, 1000),
    (1 << 19, 8, 1000),
];

/// `MAD_IFC`, the command that reaches the firmware's management agents.
impl Agent for Commands {
    fn port(&self) -> u8 {
        1
    }

    fn serves(&self, class: Class) -> bool {
        matches!(class, Class::PERFORMANCE | Class::VENDOR_1 | Class::VENDOR_2 | Class::CONGESTION)
    }

    fn process(&mut self, mad: &mut Mad, from: Option<&Peer>) -> Result<()> {
        let (request, modifier) = (*mad, if from.is_some() { 0 } else { IGNORE_KEYS });
        self.fetch(
            Opcode::MAD_IFC.on(1).modifier(modifier).body(&request.0),
            HEAD_BYTES,
            &mut mad.0,
        )
    }
}

impl Commands {
    fn port_mtu(&mut self) -> Result<PortMtu> {
        self.read_register(Register::PMTU, PortMtu::ZERO.with(PortMtu::PORT, 1))
    }

    fn port_speed(&mut self, is_ethernet: bool) -> Result<PortSpeed> {
        let link = if is_ethernet { PortSpeed::ETHERNET } else { PortSpeed::INFINIBAND };
        self.read_register(
            Register::PTYS,
            PortSpeed::ZERO.with(PortSpeed::PORT, 1).with(link, true),
        )
    }

    fn ethernet_port(&mut self) -> Result<EthernetPortReply> {
        self.query(Opcode::QUERY_NIC_VPORT_CONTEXT.plain())
    }

    /// Reads the port's state, unless the firmware gives it only by `MAD_IFC` (Linux, `mlx5_use_mad_ifc`).
    pub fn virtual_port(&mut self, survey: &Survey, into: &mut Vport) -> Result<bool> {
        let is_given = survey.caps.get(Capabilities::VIRTUAL_PORTS);
        if is_given {
            self.fetch(Opcode::QUERY_HCA_VPORT_CONTEXT.plain(), 0, &mut into.0)?;
        }
        Ok(is_given)
    }

    #[inline(never)]
    fn infiniband_state(&mut self, survey: &Survey) -> Result<PortInfo> {
        let mut port = Vport::ZERO;
        if !self.virtual_port(survey, &mut port)? {
            return self.port_info();
        }
        let mut info = PortInfo::blank(LinkLayer::InfiniBand);
        info.state = PortState::from_code(port.get(Vport::STATE));
        (info.lid, info.lmc) = (port.get(Vport::LID), port.get(Vport::LMC));
        (info.sm_lid, info.sm_service_level) = (port.get(Vport::SM_LID), port.get(Vport::SM_SL));
        (info.capabilities, info.needs_route) =
            (port.get(Vport::CAPABILITIES), port.get(Vport::NEEDS_GRH));
        let sizes = self.port_mtu()?;
        let mtu = |bytes: u16| {
            let bytes = u32::from(bytes);
            Mtu::from_bytes(bytes).ok_or(Error::bad_card("an unknown MTU", bytes))
        };
        info.max_mtu = mtu(sizes.get(PortMtu::MAX))?;
        // Without a link, the firmware's figures for it mean nothing.
        if info.state != PortState::Down {
            /// InfiniBand's code for each of the register's widths.
            const WIDTHS: [u8; 5] = [1, 16, 2, 4, 8];
            let link = self.port_speed(false)?;
            let width = WIDTHS.get(link.get(PortSpeed::WIDTH).trailing_zeros() as usize);
            info.set_link(width.map_or(0, |&code| code), link.get(PortSpeed::SPEED));
            info.active_mtu = mtu(sizes.get(PortMtu::ACTIVE))?;
        }
        Ok(info)
    }

    #[inline(never)]
    fn ethernet_state(&mut self, roce: &RocePort) -> Result<PortInfo> {
        let mut info = roce.info();
        if self.run(Opcode::QUERY_VPORT_STATE.plain())?.get(ReplyHead::RESULT) & 0xf == 1 {
            let link = self.port_speed(true)?;
            let (modes, mode) = match link.get(PortSpeed::NEWER_MODES) {
                0 => (MODES, link.get(PortSpeed::MODE)),
                _ => (NEWER_MODES, link.get(PortSpeed::NEWER_MODE)),
            };
            let &(_, lanes, speed) = modes.iter().find(|it| it.0 & mode != 0).unwrap_or(&(0, 0, 0));
            (info.state, info.lanes, info.lane_mbps) =
                (PortState::Active, lanes, 100 * u32::from(speed));
        }
        Ok(info)
    }
}

/// Adds what an open card says of its Ethernet port.
#[inline(never)]
pub fn survey_ethernet(commands: &mut Commands, survey: &mut Survey) -> Result<()> {
    survey.roce_caps = commands.capabilities(CapabilityPage::ROCE, true)?;
    let most = commands.port_mtu()?.get(PortMtu::MAX).saturating_sub(FRAME_OVERHEAD);
    survey.profile = survey.profile.fitted(&|profile| {
        Profile::within("ethernet_mtu", profile.ethernet_mtu.into(), most.into())
    })?;
    let mac = commands.ethernet_port()?.get(EthernetPortReply::PORT).get(EthernetPort::MAC);
    survey.roce = Some(RocePort::new(mac, &survey.profile)?);
    Ok(())
}

/// The card's GUID, and its system's.
#[inline(never)]
pub fn guids(commands: &mut Commands, survey: &Survey) -> Result<[Guid; 2]> {
    if survey.is_ethernet() {
        let port = commands.ethernet_port()?.get(EthernetPortReply::PORT);
        return Ok([port.get(EthernetPort::NODE_GUID), port.get(EthernetPort::SYSTEM_GUID)]);
    }
    let mut port = Vport::ZERO;
    if commands.virtual_port(survey, &mut port)? {
        return Ok([port.get(Vport::NODE_GUID), port.get(Vport::SYSTEM_GUID)]);
    }
    let node = commands.node_info()?;
    Ok([node.get(NodeInfo::GUID), node.get(NodeInfo::SYSTEM_GUID)])
}

impl Card {
    pub fn port(&self) -> Result<PortInfo> {
        let (commands, caps) = (&mut self.state().commands, &self.survey.caps);
        let mut info = match &self.survey.roce {
            Some(roce) => commands.ethernet_state(roce)?,
            None => {
                let gids = 8 << caps.get(Capabilities::LOG_GIDS).min(5);
                let pkeys = 128 << caps.get(Capabilities::LOG_PKEYS).min(5);
                PortInfo { gids, pkeys, ..commands.infiniband_state(&self.survey)? }
            }
        };
        info.max_message_bytes = self.survey.max_message_bytes();
        info.refused_mads = self.refused_mads.load(Relaxed);
        Ok(info)
    }

    pub fn gid(&self, index: u16) -> Result<Option<GidEntry>> {
        if let Some(roce) = &self.survey.roce {
            let version = |it: &GidEntry| match it.kind {
                GidKind::RoceV2 => RoceCapabilities::V2,
                _ => RoceCapabilities::V1,
            };
            return Ok(roce.gid(index).filter(|it| self.survey.roce_caps.get(version(it))));
        }
        let commands = &mut self.state().commands;
        if !self.survey.caps.get(Capabilities::VIRTUAL_PORTS) {
            return commands.gid(index);
        }
        let reply: GidReply =
            commands.query(Opcode::QUERY_HCA_VPORT_GID.plain().argument(index.into()))?;
        let gid @ Gid([_, _, _, _, _, _, _, _, guid @ ..]) = reply.get(GidReply::GID);
        Ok((guid != [0; _]).then(|| GidEntry::new(index, gid, GidKind::InfiniBand)))
    }

    pub fn pkey(&self, index: u16) -> Result<u16> {
        if self.survey.is_ethernet() {
            return Ok(DEFAULT_PKEY);
        }
        let commands = &mut self.state().commands;
        if !self.survey.caps.get(Capabilities::VIRTUAL_PORTS) {
            return commands.pkey(index);
        }
        let call = Opcode::QUERY_HCA_VPORT_PKEY.plain().argument(index.into());
        commands.query(call).map(|reply: PkeyReply| reply.get(PkeyReply::PKEY))
    }

    /// As [`Link::station`](super::link::Link::station).
    pub fn station(&self, addresses: &[Gid; 2], ask: bool) -> Option<Mac> {
        self.link.lock(self.function.clock()).as_mut()?.station(addresses, ask)
    }

    /// The same path with its next station, and the kind of its GID. That may take some seconds.
    pub fn resolve(&self, path: &Path) -> Result<(Path, GidKind)> {
        let Some(roce) = &self.survey.roce else { return Ok((*path, GidKind::InfiniBand)) };
        let hop = roce.hop(path, &|addresses| {
            let look = |ask| self.service().map(|()| self.station(addresses, ask));
            neighbours::resolve(self.function.clock(), &look)
        })?;
        Ok((Path { mac: Some(hop.mac), ..*path }, hop.local.kind))
    }
}
