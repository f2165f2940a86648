//! The management agents in a card's firmware, and what we ask them about their port.

use super::Peer;
use super::layout::*;
use crate::{Error, Gid, GidEntry, GidKind, LinkLayer, Mtu, PortInfo, PortState, Result};

/// The firmware's agents at one port.
pub trait Agent {
    /// The port's number.
    fn port(&self) -> u8;

    /// Whether the firmware has an agent for that class, besides subnet management.
    fn serves(&self, class: Class) -> bool;

    /// Passes a request to the firmware, and replaces it with the answer. One that is not `from` a
    /// peer is our own, and needs no M_Key.
    fn process(&mut self, mad: &mut Mad, from: Option<&Peer>) -> Result<()>;

    fn get(&mut self, attribute: AttributeId, modifier: u32) -> Result<[u8; DATA_BYTES]> {
        let mut mad = Mad::ZERO;
        mad.set(Mad::BASE_VERSION, 1);
        mad.set(Mad::CLASS, Class::SUBNET);
        mad.set(Mad::CLASS_VERSION, 1);
        mad.set(Mad::METHOD, Method::GET);
        mad.set(Mad::ATTRIBUTE, attribute);
        mad.set(Mad::MODIFIER, modifier);
        self.process(&mut mad, None)?;
        match mad.get(Mad::STATUS) {
            0 => Ok(mad.get(Mad::DATA)),
            status => Err(Error::bad_card("a management query's status", status.into())),
        }
    }

    /// Entry `index` of a table that comes in blocks, and whose entries are numbers of `bytes`.
    fn entry(&mut self, attribute: AttributeId, index: u16, bytes: usize) -> Result<u64> {
        let offset = usize::from(index) * bytes;
        let block = self.get(attribute, (offset / DATA_BYTES) as u32)?;
        let entry = block.iter().skip(offset % DATA_BYTES).take(bytes);
        Ok(entry.fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn node_info(&mut self) -> Result<NodeInfo> {
        self.get(AttributeId::NODE, 0).map(NodeInfo)
    }

    fn smp_port_info(&mut self) -> Result<SmpPortInfo> {
        self.get(AttributeId::PORT, self.port().into()).map(SmpPortInfo)
    }

    /// The port's state. The caller knows its table sizes and its longest message.
    fn port_info(&mut self) -> Result<PortInfo> {
        let port = self.smp_port_info()?;
        let mtu =
            |code: u8| Mtu::from_code(code).ok_or(Error::bad_card("an unknown MTU", code.into()));
        let mut info = PortInfo::blank(LinkLayer::InfiniBand);
        info.state = PortState::from_code(port.get(SmpPortInfo::STATE));
        info.max_mtu = mtu(port.get(SmpPortInfo::MAX_MTU))?;
        info.lid = port.get(SmpPortInfo::LID);
        info.lmc = port.get(SmpPortInfo::LMC);
        info.sm_lid = port.get(SmpPortInfo::SM_LID);
        info.sm_service_level = port.get(SmpPortInfo::SM_SL);
        info.capabilities = port.get(SmpPortInfo::CAPABILITIES);
        // Without a link, the firmware's figures for it mean nothing.
        if info.state != PortState::Down {
            let extended = port.get(SmpPortInfo::EXTENDED_SPEED) << 4;
            let faster = info.capabilities & EXTENDED_SPEEDS != 0 && extended != 0;
            let speed = if faster { extended } else { port.get(SmpPortInfo::SPEED) };
            info.set_link(port.get(SmpPortInfo::WIDTH), speed.into());
            info.active_mtu = mtu(port.get(SmpPortInfo::MTU))?;
        }
        Ok(info)
    }

    fn gid(&mut self, index: u16) -> Result<Option<GidEntry>> {
        let guid = self.entry(AttributeId::GUIDS, index, 8)?;
        if guid == 0 {
            return Ok(None);
        }
        let mut gid = Gid::default();
        gid.0[..8].copy_from_slice(&self.smp_port_info()?.get(SmpPortInfo::GID_PREFIX));
        gid.0[8..].copy_from_slice(&guid.to_be_bytes());
        Ok(Some(GidEntry::new(index, gid, GidKind::InfiniBand)))
    }

    fn pkey(&mut self, index: u16) -> Result<u16> {
        self.entry(AttributeId::PKEYS, index, 2).map(|pkey| pkey as u16)
    }

    /// The virtual lane that carries a service level.
    fn lane(&mut self, service_level: u8) -> Result<u8> {
        let pair = self.entry(AttributeId::LANES, (service_level / 2).into(), 1)? as u8;
        Ok(if service_level.is_multiple_of(2) { pair >> 4 } else { pair & 0xf })
    }
}
