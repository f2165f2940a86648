//! Management datagrams (MADs), and asking the firmware's agent about its own ports.

use super::commands::Commands;
use super::layout::{MAD_IFC_IGNORE_BKEY, MAD_IFC_IGNORE_MKEY, MAD_SIZE, Opcode};
use crate::{
    Error, Gid, GidEntry, GidKind, Guid, Lid, LinkLayer, Mtu, PortInfo, PortState, Result, codes,
    layouts,
};

/// The size of the attribute in a subnet management packet.
const DATA_BYTES: usize = 64;
/// The capability that says that [`PortAttribute::EXTENDED_SPEED`] is valid.
const EXTENDED_SPEEDS: u32 = 1 << 14;

codes! {
    /// Which agent a datagram is for.
    pub struct Class(u8) {
        /// Subnet management, routed by LID.
        SUBNET = 0x01;
        /// Performance counters.
        PERFORMANCE = 0x04;
        /// The first of Mellanox's own.
        VENDOR_1 = 0x09;
        /// The second.
        VENDOR_2 = 0x0a;
        /// Congestion control.
        CONGESTION = 0x21;
        /// Subnet management, routed port by port.
        DIRECTED = 0x81;
    }

    /// What a datagram asks for.
    pub struct Method(u8) {
        /// Reads an attribute.
        GET = 0x01;
        /// Writes one.
        SET = 0x02;
        /// Tells the manager something.
        TRAP = 0x05;
        /// Acknowledges that.
        TRAP_REPRESS = 0x07;
        /// Answers `GET` and `SET`.
        RESPONSE = 0x81;
    }

    /// What a subnet management packet is about.
    pub struct Subject(u16) {
        /// [`NodeAttribute`].
        NODE = 0x11;
        /// Eight GUIDs of a port.
        GUIDS = 0x14;
        /// [`PortAttribute`].
        PORT = 0x15;
        /// 32 partition keys of a port.
        PKEYS = 0x16;
        /// The virtual lane of each service level.
        LANES = 0x17;
        /// A subnet manager, which the firmware knows nothing of.
        MANAGER = 0x20;
    }
}

layouts! {
    /// A management datagram, with the fields of subnet management.
    pub struct Mad[MAD_SIZE, Big] {
        /// Always 1.
        BASE_VERSION: u8 = byte(0);
        /// The agent.
        CLASS: Class = byte(1);
        /// The version of its protocol.
        CLASS_VERSION: u8 = byte(2);
        /// The request.
        METHOD: Method = byte(3);
        /// On a directed route, set on the way back.
        RETURNING: bool = half(4)[15];
        /// Zero for success.
        STATUS: u16 = half(4)[14:0];
        /// On a directed route, the hop that the packet is at.
        HOP: u8 = byte(6);
        /// How many hops it has.
        HOPS: u8 = byte(7);
        /// The attribute.
        SUBJECT: Subject = half(16);
        /// Which port or block of it.
        MODIFIER: u32 = word(20);
        /// Where a directed route goes on by LID. Permissive if it ends here.
        FINAL_LID: Lid = half(34);
        /// The attribute's value.
        DATA: [u8; DATA_BYTES] = bytes(64);
        /// The port that each hop came in by.
        RETURN_PATH: [u8; 64] = bytes(192);
    }

    /// InfiniBand's NodeInfo.
    pub struct NodeAttribute[DATA_BYTES, Big] {
        /// The system that the card is part of.
        SYSTEM_GUID: Guid = quad(4);
        /// The card.
        GUID: Guid = quad(12);
        /// The hardware's revision.
        REVISION: u32 = word(32);
        /// The vendor's IEEE number.
        VENDOR: u32 = word(36)[23:0];
    }

    /// InfiniBand's PortInfo.
    pub struct PortAttribute[DATA_BYTES, Big] {
        /// The upper half of each GID.
        GID_PREFIX: [u8; 8] = bytes(8);
        /// The first LID.
        LID: Lid = half(16);
        /// The subnet manager's.
        SM_LID: Lid = half(18);
        /// The capability mask.
        CAPABILITIES: u32 = word(20);
        /// The link's width.
        WIDTH: u8 = byte(31);
        /// How far the port has come up.
        STATE: u8 = byte(32)[3:0];
        /// How many low bits of a LID choose a path.
        LMC: u8 = byte(34)[2:0];
        /// The link's speed.
        SPEED: u8 = byte(35)[7:4];
        /// The link's MTU.
        MTU: u8 = byte(36)[7:4];
        /// The service level that reaches the subnet manager.
        SM_SL: u8 = byte(36)[3:0];
        /// The largest MTU.
        MAX_MTU: u8 = byte(41)[3:0];
        /// The subnet manager asks that groups be joined again.
        REREGISTER: bool = byte(51)[7];
        /// If not zero, the speed: 1 for FDR, 2 for EDR.
        EXTENDED_SPEED: u8 = byte(62)[7:4];
    }
}

/// The firmware's subnet management agent, at one port.
pub struct Agent<'a> {
    pub commands: &'a mut Commands,
    pub port: u8,
}

impl Agent<'_> {
    fn get(&mut self, subject: Subject, modifier: u32) -> Result<[u8; DATA_BYTES]> {
        let mut mad = Mad::ZERO;
        mad.set(Mad::BASE_VERSION, 1);
        mad.set(Mad::CLASS, Class::SUBNET);
        mad.set(Mad::CLASS_VERSION, 1);
        mad.set(Mad::METHOD, Method::GET);
        mad.set(Mad::SUBJECT, subject);
        mad.set(Mad::MODIFIER, modifier);
        self.commands.stage(mad.as_ref());
        let command =
            Opcode::MAD_IFC.on(self.port.into()).variant(MAD_IFC_IGNORE_MKEY | MAD_IFC_IGNORE_BKEY);
        self.commands.fetch(self.commands.staged(command))?;
        self.commands.copy_answer(0, &mut mad.0);
        match mad.get(Mad::STATUS) {
            0 => Ok(mad.get(Mad::DATA)),
            status => {
                Err(Error::BadCard { what: "a management query's status", value: status.into() })
            }
        }
    }

    /// Entry `index` of a table that comes in blocks of `N`-byte entries.
    fn entry<const N: usize>(&mut self, subject: Subject, index: u16) -> Result<[u8; N]> {
        let (block, place) =
            (usize::from(index) / (DATA_BYTES / N), usize::from(index) % (DATA_BYTES / N));
        Ok(self.get(subject, block as u32)?.as_chunks().0.get(place).map_or([0; N], |&entry| entry))
    }

    pub fn node(&mut self) -> Result<NodeAttribute> {
        self.get(Subject::NODE, 0).map(NodeAttribute)
    }

    pub fn port(&mut self) -> Result<PortAttribute> {
        self.get(Subject::PORT, self.port.into()).map(PortAttribute)
    }

    /// The port's state. The caller knows its table sizes and its longest message.
    pub fn port_info(&mut self) -> Result<PortInfo> {
        let port = self.port()?;
        let mtu = |field| {
            let code = port.get(field);
            Mtu::from_code(code)
                .ok_or(Error::BadCard { what: "an unknown MTU", value: code.into() })
        };
        let mut info = PortInfo::blank(LinkLayer::InfiniBand);
        info.state = PortState::from_code(port.get(PortAttribute::STATE));
        info.max_mtu = mtu(PortAttribute::MAX_MTU)?;
        info.lid = port.get(PortAttribute::LID);
        info.lmc = port.get(PortAttribute::LMC);
        info.sm_lid = port.get(PortAttribute::SM_LID);
        info.sm_service_level = port.get(PortAttribute::SM_SL);
        info.capabilities = port.get(PortAttribute::CAPABILITIES);
        // Without a link, the firmware's figures for it mean nothing.
        if info.state != PortState::Down {
            let extended = port.get(PortAttribute::EXTENDED_SPEED) << 4;
            let faster = info.capabilities & EXTENDED_SPEEDS != 0 && extended != 0;
            let speed = if faster { extended } else { port.get(PortAttribute::SPEED) };
            info.set_link(port.get(PortAttribute::WIDTH), speed);
            info.active_mtu = mtu(PortAttribute::MTU)?;
        }
        Ok(info)
    }

    pub fn gid(&mut self, index: u16) -> Result<Option<GidEntry>> {
        let guid: [u8; 8] = self.entry(Subject::GUIDS, index)?;
        if guid == [0; 8] {
            return Ok(None);
        }
        let mut gid = Gid::default();
        gid.0[..8].copy_from_slice(&self.port()?.get(PortAttribute::GID_PREFIX));
        gid.0[8..].copy_from_slice(&guid);
        Ok(Some(GidEntry::new(index, gid, GidKind::InfiniBand)))
    }

    pub fn pkey(&mut self, index: u16) -> Result<u16> {
        self.entry(Subject::PKEYS, index).map(u16::from_be_bytes)
    }

    /// The virtual lane that carries a service level.
    pub fn lane(&mut self, service_level: u8) -> Result<u8> {
        let [pair] = self.entry(Subject::LANES, (service_level / 2).into())?;
        Ok(if service_level.is_multiple_of(2) { pair >> 4 } else { pair & 0xf })
    }
}
