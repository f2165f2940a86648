//! The addresses of an Ethernet port. Each setter checks its own, so a program links no other check.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::Profile;
use crate::Gid;

/// The router for the peers whose first `prefix` bits, as a GID, differ from ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Gateway {
    pub address: Gid,
    pub prefix: u8,
}

impl Gateway {
    pub const NONE: Self = Self { address: Gid([0; _]), prefix: 0 };
}

const fn is_one_host(address: IpAddr) -> bool {
    let is_odd = match address {
        IpAddr::V4(it) => it.is_broadcast(),
        IpAddr::V6(it) => it.to_ipv4_mapped().is_some(),
    };
    !is_odd && !address.is_unspecified() && !address.is_multicast()
}

impl Profile {
    /// On Ethernet, the port's IPv4 address, for which it answers ARP. It always has a link-local
    /// IPv6 address, and by default no other.
    pub const fn ipv4(self, ipv4: Option<Ipv4Addr>) -> Self {
        Self { ipv4, ..self }.judged(0, matches!(ipv4, Some(it) if !is_one_host(IpAddr::V4(it))))
    }

    /// On Ethernet, a further IPv6 address for the port.
    pub const fn ipv6(self, ipv6: Option<Ipv6Addr>) -> Self {
        Self { ipv6, ..self }.judged(1, matches!(ipv6, Some(it) if !is_one_host(IpAddr::V6(it))))
    }

    /// On Ethernet, the router for peers outside our subnet, whose addresses share their first
    /// `prefix_len` bits with ours. IPv4 and IPv6 each have one. By default every peer is on the link.
    ///
    /// ```
    /// # use core::net::Ipv4Addr;
    /// let profile = bareverbs::Profile::new()
    ///     .ipv4(Some(Ipv4Addr::new(192, 0, 2, 7)))
    ///     .gateway(Ipv4Addr::new(192, 0, 2, 1).into(), 24);
    /// ```
    pub const fn gateway(mut self, router: IpAddr, prefix_len: u8) -> Self {
        let (version, address, bits) = match router {
            IpAddr::V4(it) => (0, it.to_ipv6_mapped(), Ipv4Addr::BITS as u8),
            IpAddr::V6(it) => (1, it, Ipv6Addr::BITS as u8),
        };
        let prefix = prefix_len.saturating_add(Ipv6Addr::BITS as u8 - bits);
        self.gateways[version] = Gateway { address: Gid(address.octets()), prefix };
        self.judged(2 + version, prefix_len > bits || !is_one_host(router))
    }

    /// On Ethernet, the VLAN that all the port's addresses are in, from 1 to 4094. The default is none.
    pub const fn vlan(self, vlan: Option<u16>) -> Self {
        Self { vlan: if let Some(vlan) = vlan { vlan } else { 0 }, ..self }
    }

    /// On a card with two Ethernet ports, the one that has the IP addresses. The default is the first.
    pub const fn addressed_port(self, addressed_port: u8) -> Self {
        Self { addressed_port, ..self }
    }

    const fn judged(self, setter: usize, is_bad: bool) -> Self {
        Self {
            bad_addresses: self.bad_addresses & !(1 << setter) | (is_bad as u8) << setter,
            ..self
        }
    }

    /// What is wrong with its addresses, if anything.
    pub(crate) fn address_fault(&self) -> Option<&'static str> {
        (self.bad_addresses != 0).then_some(
            "the profile's addresses must each be of one station and of their own kind, with a prefix of at most 32 or 128 bits",
        )
    }
}
