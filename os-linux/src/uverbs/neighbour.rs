//! The Ethernet address and the VLAN that lead to a GID, for cards that want them in each datagram.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::time::Duration;

use bareverbs::backend::Deadline;
use bareverbs::{Error, Gid, Path, Result};

use super::Session;
use crate::abi::netlink::{self, Hop};
use crate::error::refused;
use crate::sys::{self, SystemClock};

/// The kernel asks three times, a second apart.
const PATIENCE: Duration = Duration::from_secs(3);

impl Session {
    /// Fills in what an Ethernet path does not say itself.
    pub fn resolve(&self, path: &Path) -> Result<Path> {
        let (Some(route), None) = (path.route, path.mac) else { return Ok(*path) };
        let (port, index) = (path.port, route.gid_index);
        let local = self.gid(port, index)?.zip(self.gid_interface(port, index)?);
        let (local, interface) = local.ok_or(Error::NoGid { port, index })?;
        let (mac, vlan) = next_hop(address(local.gid), address(route.gid), interface)?;
        let mut path = *path;
        (path.mac, path.vlan) = (Some(mac), path.vlan.or(vlan));
        Ok(path)
    }
}

fn address(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

fn ask(request: &[u8]) -> Result<Vec<u8>> {
    sys::netlink(libc::NETLINK_ROUTE, request)
        .map_err(|error| refused("a question about routes", &error))
}

fn next_hop(from: IpAddr, to: IpAddr, interface: u32) -> Result<([u8; 6], Option<u16>)> {
    let link = netlink::link(&ask(&netlink::ask_link(interface))?);
    let (own, vlan) =
        link.ok_or(Error::Invalid("the local GID's interface has no Ethernet address"))?;
    if let Some(group) = group_mac(to) {
        return Ok((group, vlan));
    }
    if from.is_ipv4() != to.is_ipv4() {
        return Err(Error::Invalid(
            "one of a route's two GIDs is an IPv4 address, and the other is not",
        ));
    }
    let hop = if from == to {
        Some(Hop::Local)
    } else {
        netlink::hop(&ask(&netlink::ask_route(from, to, interface))?)
    };
    let neighbour =
        match hop.ok_or(Error::Invalid("there is no IP route from the local GID to the peer's"))? {
            Hop::Local => return Ok((own, vlan)),
            Hop::Direct => to,
            Hop::Gateway(gateway) => gateway,
        };
    let known = || Ok(netlink::neighbour(&ask(&netlink::ask_neighbour(neighbour, interface))?));
    if let Some(mac) = known()? {
        return Ok((mac, vlan));
    }
    // Without privilege, the only way to have the kernel look for a neighbour is to send to it.
    const DISCARD_PORT: u16 = 9;
    let socket = |address, port| match address {
        IpAddr::V6(address) => SocketAddrV6::new(address, port, 0, interface).into(),
        IpAddr::V4(_) => SocketAddr::new(address, port),
    };
    UdpSocket::bind(socket(from, 0))
        .and_then(|probe| probe.send_to(&[], socket(to, DISCARD_PORT)))
        .map_err(|error| refused("looking for the peer's Ethernet address", &error))?;
    let deadline = Deadline::after(&SystemClock, PATIENCE);
    Ok((deadline.wait_for("the peer's Ethernet address", Duration::from_millis(1), known)?, vlan))
}

/// The Ethernet address of a multicast group (RFC 1112 and RFC 2464).
fn group_mac(address: IpAddr) -> Option<[u8; 6]> {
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
    use super::*;

    #[test]
    fn a_group_has_the_ethernet_address_that_its_ip_version_gives_it() {
        let mac = |text: &str| group_mac(address(text.parse::<Ipv6Addr>().unwrap().into()));
        assert_eq!(mac("::ffff:239.129.2.3"), Some([1, 0, 0x5e, 1, 2, 3]));
        assert_eq!(mac("ff0e::1:aabb:ccdd"), Some([0x33, 0x33, 0xaa, 0xbb, 0xcc, 0xdd]));
        assert_eq!(mac("::ffff:192.0.2.1"), None);
    }

    /// The rig's `neighbours` check makes the network that this needs.
    #[test]
    #[ignore = "needs the guest's network"]
    fn the_next_hop_is_ourselves_the_peer_or_its_gateway() {
        let interface = sys::interface_index("near.7").unwrap();
        let hop =
            |from: &str, to: &str| next_hop(from.parse().unwrap(), to.parse().unwrap(), interface);
        let (own, peer) = (Ok(([2, 0, 0, 0, 0, 1], Some(7))), Ok(([2, 0, 0, 0, 0, 2], Some(7))));
        assert_eq!(hop("198.51.100.1", "198.51.100.1"), own);
        assert_eq!(hop("198.51.100.1", "203.0.113.9"), peer);
        assert_eq!(hop("198.51.100.1", "198.51.100.2"), peer);
        assert_eq!(hop("2001:db8::1", "2001:db8::2"), peer);
        assert_eq!(hop("fe80::1", "fe80::2"), peer);
        assert!(matches!(hop("198.51.100.1", "198.51.100.3"), Err(Error::Timeout { .. })));
        assert!(matches!(hop("2001:db8::1", "2001:db8:1::1"), Err(Error::Invalid(_))));
    }
}
