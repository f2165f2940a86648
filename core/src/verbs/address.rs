//! Checking a path, and finding the path back to the sender of a datagram.

use core::net::{Ipv4Addr, Ipv6Addr};

use crate::families::Quirks;
use crate::mad::headers::Grh;
use crate::{
    Device, Error, GRH_BYTES, Gid, GidEntry, GidKind, LinkLayer, Path, PortInfo, Quantity, Result,
    Route, Source,
};

impl PortInfo {
    /// Whether the port is on Ethernet. A build with no family that has RoCE leaves that code out.
    #[inline]
    pub(super) fn is_roce(&self) -> bool {
        Quirks::ANY.has_roce && self.link_layer == LinkLayer::Ethernet
    }
}

impl Path {
    /// Refuses a path that the port cannot take.
    pub(crate) fn check(&self, device: &Device) -> Result<()> {
        let port = device.port(self.port)?;
        let ethernet = port.is_roce();
        Quantity::ServiceLevel.at_most(self.service_level, if ethernet { 7u8 } else { 15 })?;
        Quantity::PathBits.at_most(self.path_bits, 0x7fu8)?;
        Quantity::Vlan.at_most(self.vlan.unwrap_or(0), 0xfffu16)?;
        match self.route {
            Some(route) => {
                Quantity::FlowLabel.at_most(route.flow_label, 0xf_ffffu32)?;
                require_one_ip_version(device.require_gid(self.port, route.gid_index)?, route.gid)
            }
            None if ethernet => {
                Err(Error::Invalid("a path on Ethernet needs a route with the peer's GID"))
            }
            None if port.needs_route => Err(Error::Invalid(
                "this port shares its LID, so a path needs a route with the peer's GID",
            )),
            None => Ok(()),
        }
    }
}

/// Refuses a route from an IPv4 address to an IPv6 one, or the reverse (Linux, `rdma_resolve_ip`).
/// RoCE v1 reaches link-local and multicast addresses without IP (`ib_resolve_eth_dmac`).
fn require_one_ip_version(local: GidEntry, peer: Gid) -> Result<()> {
    let uses_ip = match local.kind {
        GidKind::InfiniBand => false,
        GidKind::RoceV1 => !peer.is_multicast() && !Ipv6Addr::from(peer).is_unicast_link_local(),
        GidKind::RoceV2 => true,
    };
    if Quirks::ANY.has_roce && uses_ip && local.gid.is_ipv4() != peer.is_ipv4() {
        return Err(Error::Invalid(
            "one of the path's GIDs is an IPv4 address, and the other is not",
        ));
    }
    Ok(())
}

impl Device {
    /// The way back to the sender of a datagram that arrived on `port`.
    ///
    /// `header` is what the card put before the payload: [`Buf::route_header`](crate::Buf::route_header),
    /// or the start of a raw receive's memory.
    pub fn reply_path(&self, port: u8, source: Source, header: &[u8; GRH_BYTES]) -> Result<Path> {
        let mut path = Path::new(port, source.lid);
        path.service_level = source.service_level;
        path.path_bits = source.path_bits;
        if !source.has_route_header {
            return Ok(path);
        }
        let info = self.port(port)?;
        let ethernet = info.is_roce();
        if ethernet {
            // The card reports an 802.1Q tag here, whose priority is its top three bits.
            path.service_level >>= 1;
            if self.info().family.hides_priority() {
                path.service_level = 0;
            }
        }
        let grh = received_grh(header, ethernet);
        let (gid, over_udp) = (grh.get(Grh::SOURCE), grh.get(Grh::NEXT_HEADER) == UDP);
        let has_version = |it: &GidEntry| (it.kind == GidKind::RoceV2) == over_udp;
        let is_receiver = |it: &GidEntry| has_version(it) && it.gid == grh.get(Grh::DESTINATION);
        let mut local = if ethernet {
            self.best_gid(port, &info, &is_receiver)?
        } else {
            // Each entry costs a command or a file here, and the first is nearly always the one.
            self.gids(port)?.find(|it| it.as_ref().map_or(true, is_receiver)).transpose()?
        };
        if ethernet && local.is_none() {
            // A multicast datagram was sent to none of our addresses.
            let reaches = |it: &GidEntry| require_one_ip_version(*it, gid).is_ok();
            local = self.best_gid(port, &info, &|it| has_version(it) && reaches(it))?;
        }
        let gid_index = local.map_or_else(|| self.routable_gid(port), Ok)?.index;
        let (traffic_class, flow_label) = (grh.get(Grh::TRAFFIC_CLASS), grh.get(Grh::FLOW_LABEL));
        Ok(path.route(Route { gid, gid_index, hop_limit: u8::MAX, traffic_class, flow_label }))
    }
}

crate::layouts! {
    /// RoCE v2 over IPv4 leaves the first half of the GRH undefined, and puts this in the second.
    struct Ipv4InGrh[GRH_BYTES, Big] {
        V4: [u8; 20] = bytes(20);
        V4_VERSION_AND_WORDS: u8 = byte(20);
        V4_SERVICE: u8 = byte(21);
        V4_FROM: u32 = word(32);
        V4_TO: u32 = word(36);
    }
}

/// The [`Grh::NEXT_HEADER`] of RoCE v2.
const UDP: u8 = 17;

/// A received header. One of IPv4 is turned into the GRH that says the same.
fn received_grh(bytes: &[u8; GRH_BYTES], ethernet: bool) -> Grh {
    let (grh, header) = (Grh(*bytes), Ipv4InGrh(*bytes));
    // The undefined half may look like IPv6 by chance, so the IPv4 checksum decides.
    let halves = header.get(Ipv4InGrh::V4);
    let sum: u32 = halves.as_chunks().0.iter().map(|&it| u32::from(u16::from_be_bytes(it))).sum();
    let v4 = ethernet
        && header.get(Ipv4InGrh::V4_VERSION_AND_WORDS) == 0x45
        && (grh.get(Grh::VERSION) != 6 || sum.is_multiple_of(0xffff));
    if !v4 {
        return grh;
    }
    let mapped = |field| Gid::from(Ipv4Addr::from(header.get::<u32>(field)).to_ipv6_mapped());
    Grh::ZERO
        .with(Grh::SOURCE, mapped(Ipv4InGrh::V4_FROM))
        .with(Grh::DESTINATION, mapped(Ipv4InGrh::V4_TO))
        .with(Grh::TRAFFIC_CLASS, header.get(Ipv4InGrh::V4_SERVICE))
        .with(Grh::NEXT_HEADER, UDP)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv4_header_is_found_behind_bytes_that_look_like_ipv6() {
        let mut bytes = [0x60; GRH_BYTES];
        bytes[20..].copy_from_slice(&[
            0x45, 0, 0, 0x73, 0, 0, 0x40, 0, 0x40, 0x11, 0xb8, 0x61, 192, 168, 0, 1, 192, 168, 0,
            199,
        ]);
        let header = received_grh(&bytes, true);
        assert_eq!(header.get(Grh::SOURCE), Ipv4Addr::new(192, 168, 0, 1).to_ipv6_mapped().into());
        assert_eq!(
            header.get(Grh::DESTINATION),
            Ipv4Addr::new(192, 168, 0, 199).to_ipv6_mapped().into()
        );

        bytes[31] ^= 1;
        assert_eq!(received_grh(&bytes, true).get(Grh::SOURCE).0, bytes[8..24]);
    }
}
