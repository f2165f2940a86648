//! The addresses of an Ethernet port that no kernel drives, and the next station on a path.

use core::net::Ipv6Addr;

use crate::profile::Gateway;
use crate::types::connection::Refusal;
use crate::{
    Error, Gid, GidEntry, GidKind, LinkLayer, Mtu, Path, PortInfo, Profile, Quantity, Result, Route,
};

/// A station's Ethernet address.
pub type Mac = [u8; 6];

/// The one partition that RoCE has.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The link-local address, the IPv4 one and the IPv6 one.
pub const ADDRESSES: usize = 3;
/// The bit of a station address that an interface identifier has the other way round.
const LOCAL: u8 = 2;
/// The next is reserved (IEEE 802.1Q, table 9-2).
const MAX_VLAN: u16 = 4094;
/// The most that RoCE's headers add to a packet's payload.
const HEADER_BYTES: u32 = 96;

/// The interface identifier of a station, which is its GUID too.
pub fn identifier([a, b, c, d, e, f]: Mac) -> u64 {
    u64::from_be_bytes([a ^ LOCAL, b, c, 0xff, 0xfe, d, e, f])
}

fn link_local(mac: Mac) -> Gid {
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(identifier(mac))).into()
}

/// The station that a link-local address was made from, if it was.
fn station(gid: Gid) -> Option<Mac> {
    let Gid([.., a, b, c, _, _, d, e, f]) = gid;
    Some([a ^ LOCAL, b, c, d, e, f]).filter(|&mac| link_local(mac) == gid)
}

/// The station address of a multicast group (RFC 1112, section 6.4, and RFC 2464, section 7).
#[inline(never)]
pub fn group(gid: &Gid) -> Option<Mac> {
    let Gid([.., a, b, c, d]) = *gid;
    let mac = if gid.is_ipv4() { [1, 0, 0x5e, b & 0x7f, c, d] } else { [0x33, 0x33, a, b, c, d] };
    gid.is_multicast().then_some(mac)
}

/// A port, as its profile has set it up.
#[derive(Clone, Copy)]
pub struct RocePort {
    pub mac: Mac,
    pub addresses: [Option<Gid>; ADDRESSES],
    pub mtu: Mtu,
    /// The VLAN of all its addresses, or zero.
    pub vlan: u16,
    gateways: [Gateway; 2],
}

/// A path on Ethernet, with both of its ends.
pub struct Hop {
    pub route: Route,
    pub local: GidEntry,
    pub mac: Mac,
}

impl RocePort {
    /// As under Linux, each address has two entries: RoCE v1, and then v2.
    pub const GIDS: u16 = 2 * ADDRESSES as u16;

    pub fn new(mac: Mac, profile: &Profile) -> Result<Self> {
        Quantity::Vlan.at_most(profile.vlan, MAX_VLAN)?;
        let fits = |mtu: &Mtu| mtu.bytes() + HEADER_BYTES <= profile.ethernet_mtu.into();
        let mtu = Mtu::ALL.into_iter().rfind(fits);
        let mtu = mtu.ok_or(Error::Invalid("the profile's `ethernet_mtu` must be at least 352"))?;
        let ipv4 = profile.ipv4.map(|address| address.to_ipv6_mapped().into());
        let addresses = [Some(link_local(mac)), ipv4, profile.ipv6.map(Gid::from)];
        match profile.address_fault() {
            None if addresses[0] != addresses[2] => {
                Ok(Self { mac, addresses, mtu, vlan: profile.vlan, gateways: profile.gateways })
            }
            fault => Err(Error::Invalid(
                fault.unwrap_or("the profile's `ipv6` is the card's own link-local address"),
            )),
        }
    }

    #[inline(never)]
    pub fn has(&self, address: &Gid) -> bool {
        self.addresses.iter().flatten().any(|own| own == address)
    }

    /// What does not depend on the link, which it gives as down.
    pub fn info(&self) -> PortInfo {
        let mut info = PortInfo::blank(LinkLayer::Ethernet);
        (info.max_mtu, info.active_mtu, info.mac) = (Mtu::B4096, self.mtu, Some(self.mac));
        (info.gids, info.pkeys) = (Self::GIDS, 1);
        info
    }

    pub fn gid(&self, index: u16) -> Option<GidEntry> {
        let kind = if index.is_multiple_of(2) { GidKind::RoceV1 } else { GidKind::RoceV2 };
        Some(GidEntry::new(index, (*self.addresses.get(usize::from(index / 2))?)?, kind))
    }

    /// Finds the next station. `resolve` is given our address and the station's, and asks the network.
    pub fn hop(&self, path: &Path, resolve: &dyn Fn(&[Gid; 2]) -> Result<Mac>) -> Result<Hop> {
        let route = path
            .route
            .ok_or(Error::Invalid("a path on Ethernet needs a route with the peer's GID"))?;
        if path.vlan.is_some_and(|vlan| vlan != self.vlan) {
            return Err(Error::Invalid("with our own driver, a path's VLAN must be the profile's"));
        }
        let local = self.gid(route.gid_index).ok_or(Error::no_gid(path.port, route.gid_index))?;
        let own = self.has(&route.gid).then_some(self.mac);
        let mac = match path.mac.or(station(route.gid)).or(own).or(group(&route.gid)) {
            Some(mac) => mac,
            None => resolve(&[local.gid, *self.next_address(&local.gid, &route.gid)])?,
        };
        Ok(Hop { route, local, mac })
    }

    /// The peer's address, or the gateway's if the peer is outside our subnet.
    fn next_address<'a>(&'a self, own: &Gid, peer: &'a Gid) -> &'a Gid {
        let Gateway { address, prefix } = &self.gateways[usize::from(!peer.is_ipv4())];
        let differs = |bit: u8| {
            (own.0[usize::from(bit / 8 % 16)] ^ peer.0[usize::from(bit / 8 % 16)]) << (bit % 8)
                >= 0x80
        };
        let is_far = !Ipv6Addr::from(*peer).is_unicast_link_local() && (0..*prefix).any(differs);
        if is_far { address } else { peer }
    }

    /// The same path with its next station, unless that is one that `find` lacks.
    pub fn known_hop(
        &self,
        path: &Path,
        find: &dyn Fn(&[Gid; 2]) -> Option<Mac>,
    ) -> Result<Option<Path>> {
        const UNKNOWN: Error = Error::NotConnected(Refusal::NoRoute);
        match self.hop(path, &|addresses| find(addresses).ok_or(UNKNOWN)) {
            Err(UNKNOWN) => Ok(None),
            hop => hop.map(|hop| Some(Path { mac: Some(hop.mac), ..*path })),
        }
    }
}
