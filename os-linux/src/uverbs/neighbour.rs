//! The Ethernet address and the VLAN that lead to a GID, for cards that want them in each datagram.
//!
//! The steps are those that Linux takes for a connection, in `ib_resolve_eth_dmac` and `addr_resolve`.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::time::Duration;

use bareverbs::backend::Deadline;
use bareverbs::{Error, Gid, GidKind, Path, Result};

use super::Session;
use super::gids::LocalGid;
use super::interfaces::{Interface, Mac, ask, ip, link_local_mac};
use crate::abi::netlink::{self, Hop};
use crate::error::refused;
use crate::sys::{self, SystemClock};

/// The kernel asks three times, a second apart.
const PATIENCE: Duration = Duration::from_secs(3);

impl Session {
    /// Fills in the next hop and the VLAN of an Ethernet path.
    pub fn resolve(&self, path: &Path) -> Result<Path> {
        let Some(route) = path.route else { return Ok(*path) };
        let (port, index) = (path.port, route.gid_index);
        let table = self.gid_table(port)?;
        let local = table.iter().find(|it| it.entry.index == index);
        let (mac, vlan) = next_hop(local.ok_or(Error::no_gid(port, index))?, route.gid, path.mac)?;
        let mut path = *path;
        (path.mac, path.vlan) = (Some(mac), path.vlan.or(vlan));
        Ok(path)
    }
}

/// `told` is the peer's own address, if it gave one. That spares asking for it, but says nothing of
/// a gateway or a VLAN.
fn next_hop(local: &LocalGid, peer: Gid, told: Option<Mac>) -> Result<(Mac, Option<u16>)> {
    let (interface, from, to) = match (local.interface, told) {
        (Ok(Some(interface)), _) => (interface, ip(local.entry.gid), ip(peer)),
        (_, Some(mac)) => return Ok((mac, None)),
        (Err(error), None) => return Err(error),
        (Ok(None), None) => {
            return Err(Error::Invalid(
                "the local GID belongs to another network namespace; choose one of this one's",
            ));
        }
    };
    let Interface { index, mac: own, vlan } = interface;
    let inside_gid = link_local_mac(peer).filter(|_| local.entry.kind == GidKind::RoceV1);
    if let Some(mac) = group_mac(to).or(inside_gid.map(|mac| told.unwrap_or(mac))) {
        return Ok((mac, vlan));
    }
    let hop = match from == to {
        true => Some(Hop::Local),
        false => netlink::hop(&ask(&netlink::ask_route(from, to, index))?),
    };
    let neighbour = match (hop, told) {
        (Some(Hop::Gateway(gateway)), _) => gateway,
        (_, Some(mac)) => return Ok((mac, vlan)),
        (Some(Hop::Local), None) => return Ok((own, vlan)),
        (Some(Hop::Direct), None) => to,
        (None, None) => {
            return Err(Error::Invalid("there is no IP route from the local GID to the peer's"));
        }
    };
    let known = || Ok(netlink::neighbour(&ask(&netlink::ask_neighbour(neighbour, index))?));
    if let Some(mac) = known()? {
        return Ok((mac, vlan));
    }
    probe(from, to, index)
        .map_err(|error| refused("looking for the peer's Ethernet address", &error))?;
    let deadline = Deadline::after(&SystemClock, PATIENCE);
    Ok((deadline.wait_for("the peer's Ethernet address", Duration::from_millis(1), known)?, vlan))
}

/// Sends an empty datagram through `interface`. Without privilege, that is the only way to have the
/// kernel look for a neighbour.
fn probe(from: IpAddr, to: IpAddr, interface: u32) -> io::Result<()> {
    const DISCARD_PORT: u16 = 9;
    let scoped = |address, port| match address {
        IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, interface).into(),
        IpAddr::V4(_) => SocketAddr::new(address, port),
    };
    let socket = UdpSocket::bind(scoped(from, 0))?;
    match sys::bind_to_interface(&socket, interface) {
        // Before Linux 5.7 that needs privilege. The routes alone usually choose the same interface.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOPROTOOPT)) => {}
        bound => bound?,
    }
    socket.send_to(&[], scoped(to, DISCARD_PORT)).map(drop)
}

/// The Ethernet address of a multicast group (RFC 1112 and RFC 2464).
fn group_mac(address: IpAddr) -> Option<Mac> {
    address.is_multicast().then(|| match address {
        IpAddr::V4(group) => {
            let [_, a, b, c] = group.octets();
            [0x01, 0x00, 0x5e, a & 0x7f, b, c]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    })
}

#[cfg(test)]
mod tests {
    use bareverbs::GidEntry;

    use super::super::interfaces::Interfaces;
    use super::*;

    const OWN: Mac = [2, 0, 0, 0, 0, 1];
    const PEER: Mac = [2, 0, 0, 0, 0, 2];
    const TOLD: Mac = [2, 0, 0, 0, 0, 9];

    fn gid(text: &str) -> Gid {
        match text.parse().unwrap() {
            IpAddr::V4(address) => address.to_ipv6_mapped().into(),
            IpAddr::V6(address) => address.into(),
        }
    }

    /// An address of the network that the rig's `neighbours` check makes.
    fn in_guest(address: &str) -> LocalGid {
        let interface = Interfaces::read().map(|it| it.owner("near.7", gid(address)));
        LocalGid { entry: GidEntry::new(0, gid(address), GidKind::RoceV2), interface }
    }

    #[test]
    fn a_group_has_the_ethernet_address_that_its_ip_version_gives_it() {
        let mac = |text| group_mac(ip(gid(text)));
        assert_eq!(mac("239.129.2.3"), Some([1, 0, 0x5e, 1, 2, 3]));
        assert_eq!(mac("ff0e::1:aabb:ccdd"), Some([0x33, 0x33, 0xaa, 0xbb, 0xcc, 0xdd]));
        assert_eq!(mac("192.0.2.1"), None);
    }

    #[test]
    fn roce_v1_finds_a_link_local_peer_without_ip() {
        // No interface has this index, so the kernel has no route to offer.
        let interface = Ok(Some(Interface { index: 0x7fff_ffff, mac: OWN, vlan: Some(7) }));
        for from in ["fe80::ff:fe00:1", "192.0.2.1"] {
            let local = LocalGid { entry: GidEntry::new(0, gid(from), GidKind::RoceV1), interface };
            assert_eq!(next_hop(&local, gid("fe80::ff:fe00:2"), None), Ok((PEER, Some(7))));
        }
    }

    #[test]
    fn a_gid_of_another_namespace_needs_the_peers_address() {
        let entry = GidEntry::new(0, gid("192.0.2.1"), GidKind::RoceV2);
        let hop = |told| next_hop(&LocalGid { entry, interface: Ok(None) }, gid("192.0.2.2"), told);
        assert!(hop(None).unwrap_err().to_string().contains("another network namespace"));
        assert_eq!(hop(Some(TOLD)), Ok((TOLD, None)));
    }

    #[test]
    #[ignore = "needs the guest's network"]
    fn the_next_hop_is_ourselves_the_peer_or_its_gateway() {
        let hop = |from, to| next_hop(&in_guest(from), gid(to), None);
        let (own, peer) = (Ok((OWN, Some(7))), Ok((PEER, Some(7))));
        assert_eq!(hop("198.51.100.1", "198.51.100.1"), own);
        assert_eq!(hop("198.51.100.1", "203.0.113.9"), peer);
        assert_eq!(hop("198.51.100.1", "198.51.100.2"), peer);
        assert_eq!(hop("2001:db8::1", "2001:db8::2"), peer);
        assert_eq!(hop("fe80::1", "fe80::2"), peer);
        assert!(matches!(hop("198.51.100.1", "198.51.100.3"), Err(Error::Timeout { .. })));
        assert!(matches!(hop("2001:db8::1", "2001:db8:1::1"), Err(Error::Invalid(_))));
    }

    #[test]
    #[ignore = "needs the guest's network"]
    fn a_peer_that_gave_its_address_is_still_behind_its_vlan_and_gateway() {
        let hop = |to| next_hop(&in_guest("198.51.100.1"), gid(to), Some(TOLD));
        assert_eq!(hop("198.51.100.3"), Ok((TOLD, Some(7))));
        assert_eq!(hop("203.0.113.9"), Ok((PEER, Some(7))));
        // This route's gateway has an IPv6 address.
        assert_eq!(hop("198.19.0.9"), Ok((PEER, Some(7))));
    }

    #[test]
    #[ignore = "needs the guest's network"]
    fn a_neighbour_is_sought_on_the_gids_interface_though_a_better_route_leaves_by_another() {
        let hop = next_hop(&in_guest("198.51.100.1"), gid("198.51.100.4"), None);
        assert_eq!(hop, Ok((PEER, Some(7))));
    }
}
