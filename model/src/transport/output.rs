//! Addressing a packet, and handing it to the switch.

use core::net::Ipv6Addr;

use bareverbs::Qpn;

use super::Address;
use crate::subnet::{Port, PortState};
use crate::switch::{Direction, Fare, Switch};
use crate::wire::{
    Envelope, Frame, Grh, Link, LinkLayer, Lrh, Network, VlanTag, is_group_mac, is_multicast_lid,
};

/// RoCE v2 takes its source ports from the dynamic range.
const DYNAMIC_UDP_PORTS: u16 = 0xc000;
/// What an InfiniBand link allows in a packet beyond its MTU, with both CRCs.
const MAX_HEADER_BYTES: usize = 126;

/// The envelope for packets from queue pair `qpn` to `address`, or `None` if the port lacks its source GID.
pub(super) fn envelope(port: &Port, address: &Address, qpn: Qpn) -> Option<Envelope> {
    let global = match address.global {
        None => Grh::ZERO,
        Some(global) => Grh::ZERO
            .with(Grh::TRAFFIC_CLASS, global.traffic_class)
            .with(Grh::FLOW_LABEL, global.flow_label)
            .with(Grh::HOP_LIMIT, global.hop_limit)
            .with(Grh::SOURCE, port.gid(global.sgid_index)?)
            .with(Grh::DESTINATION, global.dgid),
    };
    let (link, network) = match port.jack().layer() {
        LinkLayer::InfiniBand => {
            let lrh = Lrh::ZERO
                .with(Lrh::SERVICE_LEVEL, address.sl)
                .with(Lrh::DESTINATION, address.dlid)
                .with(Lrh::SOURCE, port.lid_with(address.path_bits));
            (Link::InfiniBand(lrh), address.global.map_or(Network::Local, |_| Network::Grh))
        }
        _ => {
            let source = port.roce_gid(address.global?.sgid_index)?;
            let network = match (source.v2, Ipv6Addr::from(source.gid).to_ipv4_mapped()) {
                (false, _) => Network::Grh,
                (true, Some(_)) => Network::Ipv4,
                (true, None) => Network::Ipv6,
            };
            let tag = |id| {
                VlanTag::ZERO
                    .with(VlanTag::ID, id)
                    .with(VlanTag::PRIORITY, address.sl)
                    .get(VlanTag::CONTROL)
            };
            (
                Link::Ethernet {
                    destination: address.mac,
                    source: port.mac(),
                    vlan: address.vlan.map(tag),
                },
                network,
            )
        }
    };
    Some(Envelope { link, network, global, udp_source: DYNAMIC_UDP_PORTS | qpn.0 as u16 })
}

/// Sends a frame out, back to its own port, or both, as its envelope says. An inactive port drops it,
/// and so does an InfiniBand link whose MTU it exceeds.
pub(super) fn transmit(
    switch: &mut Switch,
    port: &mut Port,
    envelope: &Envelope,
    frame: Frame,
    force_loopback: bool,
    fare: Fare,
) {
    let (group, own) = match envelope.link {
        Link::InfiniBand(lrh) => {
            let lid = lrh.get(Lrh::DESTINATION);
            (is_multicast_lid(lid), port.path_bits(lid).is_some())
        }
        Link::Ethernet { destination, .. } => {
            (is_group_mac(destination), destination == port.mac())
        }
    };
    let direction = match (own || force_loopback, group) {
        (true, _) => Direction::Back,
        (false, true) => Direction::Both,
        (false, false) => Direction::Out,
    };
    let needed = if envelope.is_management() { PortState::Init } else { PortState::Active };
    let fits = matches!(direction, Direction::Back)
        || port.jack().layer() != LinkLayer::InfiniBand
        || frame.bytes().len() <= port.active_mtu().bytes() as usize + MAX_HEADER_BYTES;
    if port.state() >= needed && fits {
        port.counters().transmitted.count(&frame, group);
        switch.send(port.jack(), frame, direction, fare);
    } else {
        port.counters().transmit_discards += frame.packets() as u64;
        switch.recycle(frame);
    }
}
