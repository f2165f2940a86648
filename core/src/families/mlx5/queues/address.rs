//! The address that each datagram's WQE carries.

use crate::backend::AddressVector;
use crate::families::mlx5::layout::DatagramSegment;
use crate::{Error, GidKind, Path, Result};

/// The card's code for a static rate that InfiniBand encodes as `rate`. Every card has the rates up
/// to 120 Gb/s, and any other becomes the next higher of those, or the link's (rdma-core,
/// `ah_attr_to_mlx5_rate`).
pub(in crate::families::mlx5) fn static_rate(rate: u8) -> u8 {
    /// Each later rate that is below 120 Gb/s, with the first one that stands in for it.
    const LATER: [(u8, u8); 7] = [(11, 6), (12, 8), (13, 10), (15, 4), (16, 10), (19, 4), (20, 8)];
    let first = LATER.iter().find(|later| later.0 == rate).map_or(rate, |later| later.1);
    if (2..=10).contains(&first) { first + RATE_OFFSET } else { 0 }
}

/// What the card adds to InfiniBand's first codes.
pub(in crate::families::mlx5) const RATE_OFFSET: u8 = 5;

/// The UDP port that a RoCE v2 flow comes from, which switches spread flows by (Linux,
/// `rdma_flow_label_to_udp_sport`).
pub(in crate::families::mlx5) fn udp_port(flow_label: u32) -> u16 {
    0xc000 | (flow_label ^ flow_label >> 14) as u16
}

/// Encodes a path from a GID of that kind. On Ethernet its MAC must have been resolved.
pub fn address_vector(path: &Path, kind: GidKind) -> Result<AddressVector> {
    use DatagramSegment as D;
    let mut segment = D::ZERO.with(D::STATIC_RATE, static_rate(path.rate));
    if let Some(route) = path.route {
        // A WQE has eight bits for it, and so has every card's table.
        crate::Quantity::GidIndex.at_most(route.gid_index, u8::MAX)?;
        segment.set(D::HAS_GRH, kind == GidKind::InfiniBand);
        segment.set(D::GID_INDEX, route.gid_index as u8);
        segment.set(D::HOP_LIMIT, route.hop_limit);
        segment.set(D::TRAFFIC_CLASS, route.traffic_class);
        segment.set(D::FLOW_LABEL, route.flow_label);
        segment.set(D::DGID, route.gid);
        if kind == GidKind::RoceV2 {
            // With no label, each peer gets a flow of its own.
            let [.., a, b, c, d] = route.gid.0;
            let flow = Some(route.flow_label).filter(|&label| label != 0);
            segment.set(
                D::DLID,
                crate::Lid(udp_port(flow.unwrap_or(u32::from_be_bytes([a, b, c, d])))),
            );
        }
    }
    if kind == GidKind::InfiniBand {
        segment.set(D::DLID, path.lid);
        segment.set(D::PATH_BITS, path.path_bits);
        segment.set(D::SL, path.service_level);
    } else {
        let missing = Error::Invalid("a path on Ethernet needs the next hop's MAC address");
        segment.set(D::MAC, path.mac.ok_or(missing)?);
        segment.set(D::SL, path.service_level << 1);
    }
    Ok(AddressVector(segment.0))
}
