//! The address that each datagram's descriptor carries.

use crate::families::mlx4::layout::{AddressVector, DatagramSegment, STATIC_RATE_OFFSET};
use crate::{Error, Lid, LinkLayer, Path, Result, backend};

/// Where an 802.1Q tag keeps its priority.
const PRIORITY_SHIFT: u32 = 13;
/// Even on Ethernet the card needs some multicast LID for a group (Linux, `create_iboe_ah`).
const MULTICAST_LID: Lid = Lid(0xc000);

/// Encodes `path` for protection domain `pd`. On Ethernet the path's MAC must have been resolved.
pub fn address_vector(
    pd: u32,
    path: &Path,
    link_layer: LinkLayer,
) -> Result<backend::AddressVector> {
    let rate = if path.rate == 0 { 0 } else { path.rate.saturating_add(STATIC_RATE_OFFSET) };
    let mut vector = AddressVector::ZERO
        .with(AddressVector::PD, pd)
        .with(AddressVector::PORT, path.port)
        .with(AddressVector::STATIC_RATE, rate);
    if let Some(route) = path.route {
        vector.set(AddressVector::HAS_GRH, true);
        vector.set(AddressVector::GID_INDEX, route.gid_index as u8);
        vector.set(AddressVector::HOP_LIMIT, route.hop_limit);
        vector.set(AddressVector::TRAFFIC_CLASS, route.traffic_class);
        vector.set(AddressVector::FLOW_LABEL, route.flow_label);
        vector.set(AddressVector::DGID, route.gid);
    }
    let mut segment = DatagramSegment::ZERO;
    match link_layer {
        LinkLayer::InfiniBand => {
            vector.set(AddressVector::DLID, path.lid);
            vector.set(AddressVector::PATH_BITS, path.path_bits);
            vector.set(AddressVector::SL, path.service_level);
        }
        LinkLayer::Ethernet => {
            let mac = path
                .mac
                .ok_or(Error::Invalid("a path on Ethernet needs the next hop's MAC address"))?;
            segment.set(DatagramSegment::MAC, mac);
            vector.set(AddressVector::SL, path.service_level << 1);
            if path.route.is_some_and(|route| route.gid.is_multicast()) {
                vector.set(AddressVector::DLID, MULTICAST_LID);
            }
            if let Some(vlan) = path.vlan {
                vector.set(AddressVector::HAS_VLAN, true);
                segment.set(
                    DatagramSegment::VLAN,
                    vlan | u16::from(path.service_level) << PRIORITY_SHIFT,
                );
            }
        }
    }
    Ok(backend::AddressVector(segment.with(DatagramSegment::ADDRESS, vector).0))
}

#[cfg(test)]
mod tests {
    use core::net::Ipv6Addr;

    use super::*;
    use crate::Route;

    #[test]
    fn on_ethernet_only_a_multicast_address_has_a_lid() {
        for (gid, lid) in [("ff0e::1", 0xc000), ("::ffff:239.0.0.1", 0xc000), ("fe80::1", 0)] {
            let route = Route::new(gid.parse::<Ipv6Addr>().unwrap().into(), 0);
            let path = Path { mac: Some([2; 6]), ..Path::new(1, Lid(7)).route(route) };
            let segment = DatagramSegment(address_vector(0, &path, LinkLayer::Ethernet).unwrap().0);
            assert_eq!(segment.get(DatagramSegment::ADDRESS).get(AddressVector::DLID), Lid(lid));
        }
    }
}
