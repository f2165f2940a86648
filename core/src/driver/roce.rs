//! The addresses of an Ethernet port that no kernel drives, and the next station on a path.

use core::net::{Ipv4Addr, Ipv6Addr};

use crate::types::connection::Refusal;
use crate::{
    Error, Gid, GidEntry, GidKind, LinkLayer, Mtu, Path, PortInfo, Profile, Result, Route,
};

/// A station's Ethernet address.
pub type Mac = [u8; 6];

/// The one partition that RoCE has.
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The link-local address, the IPv4 one and the IPv6 one.
pub const ADDRESSES: usize = 3;
/// The bit of a station address that an interface identifier has the other way round.
const LOCAL: u8 = 2;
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
fn group(gid: Gid) -> Option<Mac> {
    let Gid([.., a, b, c, d]) = gid;
    let mac = if gid.is_ipv4() { [1, 0, 0x5e, b & 0x7f, c, d] } else { [0x33, 0x33, a, b, c, d] };
    gid.is_multicast().then_some(mac)
}

/// A port, as its profile has set it up.
#[derive(Clone, Copy)]
pub struct RocePort {
    pub mac: Mac,
    pub addresses: [Option<Gid>; ADDRESSES],
    pub mtu: Mtu,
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
        check_addresses(profile, mac)?;
        let fits = |mtu: &Mtu| mtu.bytes() + HEADER_BYTES <= profile.ethernet_mtu.into();
        let mtu = Mtu::ALL.into_iter().rfind(fits);
        let mtu = mtu.ok_or(Error::Invalid("the profile's `ethernet_mtu` must be at least 352"))?;
        let ipv4 = profile.ipv4.map(|address| address.to_ipv6_mapped().into());
        Ok(Self { mac, addresses: [Some(link_local(mac)), ipv4, profile.ipv6.map(Gid::from)], mtu })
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

    /// Finds the next station. `resolve` asks the network for that of an IPv4 address.
    pub fn hop(&self, path: &Path, resolve: &dyn Fn(Ipv4Addr) -> Result<Mac>) -> Result<Hop> {
        let route = path
            .route
            .ok_or(Error::Invalid("a path on Ethernet needs a route with the peer's GID"))?;
        if path.vlan.is_some() {
            return Err(Error::Invalid("a VLAN on this card needs a kernel's driver"));
        }
        let local = self.gid(route.gid_index).ok_or(Error::no_gid(path.port, route.gid_index))?;
        let own = self.addresses.contains(&Some(route.gid)).then_some(self.mac);
        if let Some(mac) = path.mac.or(station(route.gid)).or(own).or(group(route.gid)) {
            return Ok(Hop { route, local, mac });
        }
        let [_, ipv4, _] = self.addresses;
        let address = ipv4.and(Ipv6Addr::from(route.gid).to_ipv4_mapped()).ok_or(Error::Invalid(
            "the path needs the peer's `mac`: only link-local addresses, and IPv4 ones once the profile has one, are resolved",
        ))?;
        resolve(address).map(|mac| Hop { route, local, mac })
    }

    /// The same path with its next station, unless that is an IPv4 one that `find` lacks.
    pub fn known_hop(
        &self,
        path: &Path,
        find: &dyn Fn(Ipv4Addr) -> Option<Mac>,
    ) -> Result<Option<Path>> {
        const UNKNOWN: Error = Error::NotConnected(Refusal::NoRoute);
        match self.hop(path, &|address| find(address).ok_or(UNKNOWN)) {
            Err(UNKNOWN) => Ok(None),
            hop => hop.map(|hop| Some(Path { mac: Some(hop.mac), ..*path })),
        }
    }
}

fn check_addresses(profile: &Profile, mac: Mac) -> Result<()> {
    let is_bad_v4 = profile
        .ipv4
        .is_some_and(|it| it.is_unspecified() || it.is_multicast() || it.is_broadcast());
    let is_bad_v6 = |it: Ipv6Addr| {
        it.is_unspecified()
            || it.is_multicast()
            || it.to_ipv4_mapped().is_some()
            || it == Ipv6Addr::from(link_local(mac))
    };
    if is_bad_v4 || profile.ipv6.is_some_and(is_bad_v6) {
        return Err(Error::Invalid(
            "the profile's addresses must each be of one station, of their own kind, and not the card's link-local one",
        ));
    }
    Ok(())
}
