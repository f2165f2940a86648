//! The way to a peer.

use core::net::Ipv6Addr;

use crate::{Gid, Lid};

/// The size of the global route header, which every datagram's receive buffer starts with.
pub const GRH_BYTES: usize = 40;

/// The way to a peer's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The local port, from 1.
    pub port: u8,
    /// The peer's LID, or a multicast group's. Unused on Ethernet.
    pub lid: Lid,
    /// The service level, up to 15; on Ethernet, the priority, up to 7.
    pub service_level: u8,
    /// The low bits of the local LID to send from.
    pub path_bits: u8,
    /// InfiniBand's code for the most that the path carries. Zero is the port's own rate.
    pub rate: u8,
    /// The global route, which Ethernet, multicast and other subnets need.
    pub route: Option<Route>,
    /// The next hop's Ethernet address, where neither a kernel nor the GID gives it.
    pub mac: Option<[u8; 6]>,
    /// The VLAN, where neither a kernel nor the GID gives it.
    pub vlan: Option<u16>,
}

/// The contents of a global route header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The peer's GID, or a multicast group's.
    pub gid: Gid,
    /// Which local GID to send from.
    pub gid_index: u16,
    /// How many routers a packet may pass.
    pub hop_limit: u8,
    /// The traffic class; with IPv4, the type of service.
    pub traffic_class: u8,
    /// The flow label, of 20 bits.
    pub flow_label: u32,
}

impl Route {
    /// A route to `gid` from the local GID at `gid_index`.
    pub fn new(gid: Gid, gid_index: u16) -> Self {
        Self { gid, gid_index, hop_limit: 64, traffic_class: 0, flow_label: 0 }
    }
}

impl Path {
    /// The way from `port` to the port with that LID in the same subnet.
    pub fn new(port: u8, lid: Lid) -> Self {
        Self {
            port,
            lid,
            service_level: 0,
            path_bits: 0,
            rate: 0,
            route: None,
            mac: None,
            vlan: None,
        }
    }

    /// Adds a global route.
    #[must_use]
    pub fn route(self, route: Route) -> Self {
        Self { route: Some(route), ..self }
    }
}

impl Gid {
    pub(crate) fn is_ipv4(self) -> bool {
        Ipv6Addr::from(self).to_ipv4_mapped().is_some()
    }

    /// Whether this is a multicast group's address.
    pub fn is_multicast(self) -> bool {
        let address = Ipv6Addr::from(self);
        address.is_multicast() || address.to_ipv4_mapped().is_some_and(|v4| v4.is_multicast())
    }
}

/// A path as a family's datagram descriptors want it. Only that family reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(align(8))]
pub struct AddressVector(pub [u8; 48]);
