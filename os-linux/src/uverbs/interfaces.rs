//! The network interfaces of the calling thread's namespace, and which of them a GID belongs to.

use std::net::{IpAddr, Ipv6Addr};

use bareverbs::{Error, Gid, Result};

use crate::abi::netlink::{self, Link};
use crate::error::refused;
use crate::sys;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// How deeply Linux stacks interfaces (`MAX_NEST_DEV`).
const MAX_NESTING: u32 = 8;
/// How often a list is asked for while it keeps changing under the kernel's hands.
const LIST_TRIES: usize = 8;

/// What a datagram needs from the interface that it leaves by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface {
    pub index: u32,
    pub mac: Mac,
    pub vlan: Option<u16>,
}

#[derive(Debug)]
pub struct Interfaces {
    links: Vec<Link>,
    /// Each with the index of its link.
    addresses: Vec<(u32, IpAddr)>,
}

impl Interfaces {
    pub fn read() -> Result<Self> {
        Ok(Self {
            links: netlink::links(&list(&netlink::ask_links())?),
            addresses: netlink::addresses(&list(&netlink::ask_addresses())?),
        })
    }

    /// The interface of a GID, for which sysfs gives `name`, unless it is in another namespace.
    ///
    /// A GID table has the addresses of every namespace (Linux, `enum_all_gids_of_dev_cb`), and
    /// many have an `eth0`. So the interface must also have the address, or be what it was made from.
    pub fn owner(&self, name: &str, gid: Gid) -> Option<Interface> {
        let link = self.links.iter().find(|link| link.name == name)?;
        let (index, mac) = (link.index, link.mac?);
        let is_ours =
            self.addresses.contains(&(index, ip(gid))) || link_local_mac(gid) == Some(mac);
        is_ours.then(|| Interface { index, mac, vlan: self.vlan(link, MAX_NESTING) })
    }

    /// A link's own VLAN, or that of one below it (Linux, `rdma_read_gid_l2_fields`).
    fn vlan(&self, link: &Link, depth: u32) -> Option<u16> {
        link.vlan.or_else(|| {
            let depth = depth.checked_sub(1)?;
            let is_below =
                |it: &&Link| link.parent == Some(it.index) || it.master == Some(link.index);
            self.links.iter().filter(is_below).find_map(|lower| self.vlan(lower, depth))
        })
    }
}

/// Sends a request about the network.
pub fn ask(request: &[u8]) -> Result<Vec<u8>> {
    sys::netlink(libc::NETLINK_ROUTE, request)
        .map_err(|error| refused("a question about the network", &error))
}

fn list(request: &[u8]) -> Result<Vec<u8>> {
    for _ in 0..LIST_TRIES {
        let answer = ask(request)?;
        if netlink::is_whole_list(&answer) {
            return Ok(answer);
        }
    }
    Err(Error::kernel("a list of the network's interfaces", libc::EAGAIN, &"they kept changing"))
}

pub fn ip(gid: Gid) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// The Ethernet address inside a link-local GID (Linux, `rdma_get_ll_mac`).
pub fn link_local_mac(gid: Gid) -> Option<Mac> {
    /// The bit of an Ethernet address that an interface identifier has the other way round.
    const LOCAL: u8 = 2;
    let Gid([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a, b, c, _, _, d, e, f]) = gid else { return None };
    Some([a ^ LOCAL, b, c, d, e, f])
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAC: Mac = [2, 0, 0, 0, 0, 1];

    fn link(index: u32, name: &str) -> Link {
        Link { index, name: name.into(), mac: Some(MAC), vlan: None, parent: None, master: None }
    }

    fn gid(text: &str) -> Gid {
        text.parse::<Ipv6Addr>().unwrap().into()
    }

    #[test]
    fn a_gid_is_ours_only_if_the_interface_of_that_name_has_its_address() {
        let here = Interfaces {
            links: vec![link(2, "eth0"), link(3, "eth1")],
            addresses: vec![(2, [192, 0, 2, 1].into()), (3, [192, 0, 2, 9].into())],
        };
        let owner = |name, text| here.owner(name, gid(text)).map(|it| it.index);
        assert_eq!(owner("eth0", "::ffff:192.0.2.1"), Some(2));
        assert_eq!(owner("eth0", "fe80::ff:fe00:1"), Some(2));
        assert_eq!(owner("eth0", "::ffff:192.0.2.9"), None);
        assert_eq!(owner("eth0", "fe80::ff:fe00:2"), None);
        assert_eq!(owner("eth2", "::ffff:192.0.2.1"), None);
    }

    #[test]
    fn an_interface_has_the_vlan_of_one_below_it() {
        let links = vec![
            Link { parent: Some(2), ..link(1, "veth0") },
            Link { parent: Some(1), ..link(2, "veth1") },
            Link { vlan: Some(7), parent: Some(1), master: Some(4), ..link(3, "tagged") },
            link(4, "bridge"),
            Link { parent: Some(4), ..link(5, "macvlan") },
        ];
        let here = Interfaces { links, addresses: Vec::new() };
        let vlan = |name| here.owner(name, gid("fe80::ff:fe00:1")).unwrap().vlan;
        assert_eq!(
            ["veth0", "tagged", "bridge", "macvlan"].map(vlan),
            [None, Some(7), Some(7), Some(7)]
        );
    }
}
