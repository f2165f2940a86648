//! Which queue pair takes a frame that is not RoCE.

use bareverbs::layout::Layout;
use bareverbs::{Gid, Qpn};

use super::{Mac, Port};
use crate::families::hcr::layout::{MacEntry, MulticastMember, PortReceiver, SteeringKey};
use crate::families::mlx4::Hca;
use crate::families::mlx4::qp_commands::members;
use crate::wire::{ETHER_TYPE_VLAN, Ethernet, VlanTag, is_group_mac};

/// A frame's checksum, which the port's limit counts and the switch does not carry.
const CHECKSUM_BYTES: usize = 4;

impl Port {
    /// Whether a frame gets past the limit and the filters.
    fn admits(&self, frame: &[u8], header: &Ethernet) -> bool {
        let to = header.get(Ethernet::DESTINATION);
        let tag = VlanTag::read_from(&frame[Ethernet::SIZE..])
            .filter(|_| header.get(Ethernet::ETHER_TYPE) == ETHER_TYPE_VLAN);
        let has_vlan = |vlan: u16| {
            let byte = self.vlan_filter.iter().rev().nth(usize::from(vlan / 8));
            vlan == 0 || byte.is_some_and(|byte| byte >> (vlan % 8) & 1 != 0)
        };
        frame.len() + CHECKSUM_BYTES <= self.longest_frame.into()
            && tag.is_none_or(|tag| has_vlan(tag.get(VlanTag::ID)))
            && (!is_group_mac(to)
                || to == [0xff; _]
                || self.takes_all_groups
                || self.groups.contains(&to))
    }

    /// "A0" steering, by the index in the MAC table.
    fn receiver(&self, to: Mac) -> Option<Qpn> {
        use PortReceiver as R;
        let receiver = self.receiver?;
        if is_group_mac(to) {
            return (receiver.get(R::GROUP_MODE) != 0).then(|| receiver.get(R::GROUP_QPN));
        }
        let mask = (1 << receiver.get(R::MAC_BITS).min(7)) - 1;
        match self.macs.iter().position(|it| it.get(MacEntry::VALID) && it.get(MacEntry::MAC) == to)
        {
            Some(index) => Some(Qpn(receiver.get(R::FIRST_QPN).0 + (index as u32 & mask))),
            None => receiver.get(R::PROMISCUOUS).then(|| receiver.get(R::PROMISCUOUS_QPN)),
        }
    }
}

impl Hca {
    pub(in crate::families::mlx4) fn steer_frame(
        &mut self,
        number: u8,
        frame: &[u8],
    ) -> Option<Qpn> {
        let (ethernet, header) = (&self.objects.own.ethernet, Ethernet::read_from(frame)?);
        let port = ethernet.port(number).filter(|port| port.admits(frame, &header))?;
        let to = header.get(Ethernet::DESTINATION);
        let qpn = if self.profile.own.steers_frames {
            let is_unicast = !is_group_mac(to);
            let key = SteeringKey::ZERO
                .with(SteeringKey::PORT, number)
                .with(SteeringKey::IS_UNICAST, is_unicast)
                .with(SteeringKey::MAC, to);
            let entry = self.profile.multicast.find(&mut self.chip, Gid(key.0));
            let member = entry.and_then(|entry| members(&entry).next());
            member
                .map(|it| it.get(MulticastMember::QPN))
                .or(port.promiscuous[usize::from(is_unicast)])
        } else {
            port.receiver(to)
        }?;
        Some(*ethernet.spreading.get(&qpn).unwrap_or(&qpn))
    }
}
