//! A card's port: its addresses, its keys and the state of its link.

use alloc::vec;
use alloc::vec::Vec;

use bareverbs::{Gid, Guid, Lid, Mtu};

use super::counters::Counters;
use super::mad::{Data, PortInfo, description};
use super::settings::{LINK_LOCAL_PREFIX, Settings};
use super::{Jack, Links, PortState};
use crate::wire::LinkLayer;

/// SL mapping, a system image GUID and client reregistration.
const CAPABILITIES: u32 = 1 << 6 | 1 << 11 | 1 << 25;
/// The bit of a P_Key that makes its holder a full member.
const FULL_MEMBER: u16 = 0x8000;

/// What a card says of itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Identity {
    /// Port `n` has this GUID plus `n`.
    pub node_guid: Guid,
    pub vendor_id: u32,
    pub device_id: u16,
    pub revision: u32,
    pub ports: u8,
    pub max_mtu: Mtu,
    /// The size of each port's GID table.
    pub gids: u8,
    /// The size of each port's P_Key table.
    pub pkeys: u16,
    pub description: &'static str,
}

/// A change that the card may report to its driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PortEvent {
    Down,
    Active,
    LidChanged,
    PkeysChanged,
    GuidsChanged,
    Reregister,
}

/// An entry of an Ethernet port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RoceGid {
    pub gid: Gid,
    /// Packets from this address go as RoCE v2 rather than v1.
    pub v2: bool,
}

#[derive(Debug)]
pub(crate) struct Port {
    pub(super) identity: Identity,
    pub(super) number: u8,
    pub(super) settings: Settings,
    pub(super) guids: Vec<u64>,
    pub(super) description: Data,
    jack: Jack,
    enabled: bool,
    /// Which training of the link the state belongs to.
    training: Option<u32>,
    /// Whether the driver last heard that the port is active.
    reported_active: bool,
    /// The events to report, a bit each.
    events: u8,
    mac: [u8; 6],
    roce_gids: Vec<Option<RoceGid>>,
}

impl Port {
    pub(crate) fn new(identity: Identity, number: u8, jack: Jack) -> Self {
        let mut settings = Settings::new(identity.max_mtu, identity.pkeys);
        settings.info.set(PortInfo::CAPABILITIES, CAPABILITIES);
        settings.info.set(PortInfo::GUID_CAP, identity.gids);
        let mut guids = vec![0; identity.gids.max(1).into()];
        guids[0] = identity.node_guid.0.wrapping_add(number.into());
        let roce_gids = if jack.layer() == LinkLayer::Ethernet { identity.gids } else { 0 };
        Self {
            identity,
            number,
            settings,
            guids,
            description: description(identity.description),
            jack,
            enabled: false,
            training: None,
            reported_active: false,
            events: 0,
            mac: [0; 6],
            roce_gids: vec![None; roce_gids.into()],
        }
    }

    /// Forgets everything, as a card's reset does. The link goes down at the next step.
    pub(crate) fn reset(&mut self) {
        *self = Self::new(self.identity, self.number, self.jack);
        self.settings.retrain = true;
    }

    /// Switches the port on or off. The link follows at the next step.
    pub(crate) fn set_enabled(&mut self, enabled: bool) {
        if self.enabled && !enabled {
            self.settings.retrain = true;
            self.settings.set_link(false);
        }
        self.enabled = enabled;
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.enabled
    }

    /// Whether [`follow_link`](Self::follow_link) would change nothing, and no event waits.
    #[inline]
    pub(crate) fn is_settled(&self, switch: &impl Links) -> bool {
        !self.settings.retrain
            && self.events == 0
            && self.reported_active == (self.state() == PortState::Active)
            && switch.signal(self.jack) == (self.enabled && !self.settings.disabled)
            && switch.training(self.jack) == self.training
    }

    /// Brings the port and the switch to agree about the link. Returns whether it changed.
    pub(crate) fn follow_link(&mut self, switch: &mut impl Links) -> bool {
        if core::mem::take(&mut self.settings.retrain) {
            switch.set_signal(self.jack, false);
        }
        switch.set_signal(self.jack, self.enabled && !self.settings.disabled);
        let training = switch.training(self.jack);
        let changed = training != self.training;
        if changed {
            self.training = training;
            self.settings.set_link(false);
            self.note_state();
            if training.is_some() {
                self.settings.set_link(true);
                match self.jack.layer() {
                    LinkLayer::Ethernet => self.settings.state = PortState::Active,
                    _ => {
                        let assignment =
                            switch.assignment(self.jack, self.guid(), self.active_mtu());
                        assignment.into_iter().for_each(|it| self.adopt(it));
                    }
                }
            }
        }
        self.note_state();
        changed
    }

    /// Raises an event if the port has become active, or has stopped being so.
    pub(super) fn note_state(&mut self) {
        let active = self.state() == PortState::Active;
        if core::mem::replace(&mut self.reported_active, active) != active {
            if !active {
                // `Down` is reported first, so an `Active` that still waits would be the last word.
                self.events &= !(1 << PortEvent::Active as u8);
            }
            self.raise(if active { PortEvent::Active } else { PortEvent::Down });
        }
    }

    pub(super) fn raise(&mut self, event: PortEvent) {
        self.events |= 1 << event as u8;
    }

    #[inline]
    pub(crate) fn take_event(&mut self) -> Option<PortEvent> {
        use PortEvent::{Active, Down, GuidsChanged, LidChanged, PkeysChanged, Reregister};
        let events = [Down, Active, LidChanged, PkeysChanged, GuidsChanged, Reregister];
        let event = *events.get(self.events.trailing_zeros() as usize)?;
        self.events &= !(1 << event as u8);
        Some(event)
    }

    pub(crate) fn jack(&self) -> Jack {
        self.jack
    }

    pub(crate) fn number(&self) -> u8 {
        self.number
    }

    pub(crate) fn state(&self) -> PortState {
        self.settings.state
    }

    /// What a subnet manager would read.
    pub(crate) fn info(&self) -> PortInfo {
        self.settings.current_info()
    }

    pub(crate) fn counters(&mut self) -> &mut Counters {
        &mut self.settings.counters
    }

    pub(crate) fn lid(&self) -> Lid {
        self.settings.lid()
    }

    fn path_mask(&self) -> u16 {
        (1 << self.settings.info.get(PortInfo::LMC)) - 1
    }

    /// The one of the port's LIDs whose low bits are `path_bits`.
    pub(crate) fn lid_with(&self, path_bits: u8) -> Lid {
        Lid(self.lid().0 & !self.path_mask() | u16::from(path_bits) & self.path_mask())
    }

    /// The low bits of `lid`, if it is one of the port's.
    pub(crate) fn path_bits(&self, lid: Lid) -> Option<u8> {
        let bits = (lid.0 & self.path_mask()) as u8;
        (lid.0 != 0 && self.lid_with(bits) == lid).then_some(bits)
    }

    pub(crate) fn guid(&self) -> Guid {
        Guid(self.guids[0])
    }

    pub(crate) fn gid(&self, index: u8) -> Option<Gid> {
        if self.jack.layer() == LinkLayer::Ethernet {
            return self.roce_gid(index).map(|entry| entry.gid);
        }
        let prefix = u128::from(self.settings.info.get(PortInfo::GID_PREFIX)) << 64;
        self.guids
            .get(usize::from(index))
            .map(|&guid| Gid((prefix | u128::from(guid)).to_be_bytes()))
    }

    /// Whether packets for `gid` are for this port. The link-local prefix always is.
    pub(crate) fn has_gid(&self, gid: Gid) -> bool {
        if self.jack.layer() == LinkLayer::Ethernet {
            return self.roce_gids.iter().flatten().any(|entry| entry.gid == gid);
        }
        let number = u128::from_be_bytes(gid.0);
        let (prefix, guid) = ((number >> 64) as u64, number as u64);
        [self.settings.info.get(PortInfo::GID_PREFIX), LINK_LOCAL_PREFIX].contains(&prefix)
            && guid != 0
            && self.guids.contains(&guid)
    }

    pub(crate) fn roce_gid(&self, index: u8) -> Option<RoceGid> {
        *self.roce_gids.get(usize::from(index))?
    }

    /// Returns false if the table has no such entry.
    pub(crate) fn set_roce_gid(&mut self, index: u8, entry: Option<RoceGid>) -> bool {
        self.roce_gids.get_mut(usize::from(index)).map(|place| *place = entry).is_some()
    }

    pub(crate) fn mac(&self) -> [u8; 6] {
        self.mac
    }

    pub(crate) fn set_mac(&mut self, mac: [u8; 6]) {
        self.mac = mac;
    }

    pub(crate) fn pkey(&self, index: u16) -> Option<u16> {
        self.settings.pkeys.get(usize::from(index)).copied()
    }

    /// Whether entry `index` admits `pkey`: the same partition, of which one side is a full member.
    pub(crate) fn pkey_admits(&self, index: u16, pkey: u16) -> bool {
        self.pkey(index).is_some_and(|own| {
            own & !FULL_MEMBER != 0
                && (own ^ pkey) & !FULL_MEMBER == 0
                && (own | pkey) & FULL_MEMBER != 0
        })
    }

    /// The first entry that admits `pkey`.
    pub(crate) fn find_pkey(&self, pkey: u16) -> Option<u16> {
        (0..self.identity.pkeys.max(1)).find(|&index| self.pkey_admits(index, pkey))
    }

    pub(crate) fn count_pkey_violation(&mut self) {
        self.settings.count_violation(PortInfo::PKEY_VIOLATIONS);
    }

    pub(crate) fn count_qkey_violation(&mut self) {
        self.settings.count_violation(PortInfo::QKEY_VIOLATIONS);
    }

    pub(crate) fn reset_qkey_violations(&mut self) {
        self.settings.info.set(PortInfo::QKEY_VIOLATIONS, 0);
    }

    pub(crate) fn set_capabilities(&mut self, mask: u32) {
        self.settings.info.set(PortInfo::CAPABILITIES, mask);
    }

    /// The MTU of an InfiniBand port's link.
    pub(crate) fn active_mtu(&self) -> Mtu {
        let code = self.settings.info.get(PortInfo::NEIGHBOUR_MTU);
        Mtu::from_code(code).unwrap_or(self.identity.max_mtu)
    }

    pub(crate) fn set_mtu_cap(&mut self, mtu: Mtu) {
        let code = mtu.min(self.identity.max_mtu).code();
        self.settings.info =
            self.settings.info.with(PortInfo::MTU_CAP, code).with(PortInfo::NEIGHBOUR_MTU, code);
    }

    /// `code` is PortInfo's: 1 to 4 for one, two, four and eight lanes.
    pub(crate) fn set_vl_cap(&mut self, code: u8) {
        self.settings.info.set(PortInfo::VL_CAP, code);
    }

    pub(crate) fn description(&self) -> [u8; 64] {
        self.description
    }

    pub(crate) fn set_description(&mut self, text: [u8; 64]) {
        self.description = text;
    }
}
