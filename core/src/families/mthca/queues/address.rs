//! The address of a datagram.

use crate::families::mthca::layout::{
    AddressVector, ArbelDatagramSegment, MESSAGE_2048, NO_GRH_LAST_WORD, TavorDatagramSegment,
    Variant,
};
use crate::{Lkey, Path, PortInfo, backend};

/// The card's code for the rate that InfiniBand encodes as `rate`, on that port.
pub fn static_rate(variant: Variant, rate: u8, port: &PortInfo) -> u8 {
    /// Each code's rate, in units of 2.5 Gbit/s. Later codes are faster than these cards.
    const MULTIPLES: [u32; 11] = [0, 0, 1, 4, 12, 2, 8, 16, 24, 32, 48];
    let link = u32::from(port.lanes) * port.lane_mbps / 2500;
    let Some(&wanted) =
        MULTIPLES.get(usize::from(rate)).filter(|&&wanted| wanted != 0 && wanted < link)
    else {
        return 0;
    };
    match (variant, wanted, (link - 1) / wanted) {
        (Variant::Tavor, 1, _) | (Variant::Arbel, _, 2 | 3) => 1,
        (Variant::Tavor, 2, _) | (Variant::Arbel, _, 1) => 3,
        (Variant::Tavor, 4, _) | (Variant::Arbel, ..) => 2,
        (Variant::Tavor, ..) => 0,
    }
}

/// Encodes `path`, which starts at `port`, for protection domain `pd`.
pub fn address_vector(variant: Variant, pd: u32, path: &Path, port: &PortInfo) -> AddressVector {
    let vector = AddressVector::ZERO
        .with(AddressVector::PD, pd)
        .with(AddressVector::PORT, path.port)
        .with(AddressVector::DLID, path.lid)
        .with(AddressVector::PATH_BITS, path.path_bits)
        .with(AddressVector::SL, path.service_level)
        .with(AddressVector::MAX_MESSAGE, MESSAGE_2048)
        .with(AddressVector::STATIC_RATE, static_rate(variant, path.rate, port));
    let Some(route) = path.route else {
        return vector.with(AddressVector::DGID_LAST_WORD, NO_GRH_LAST_WORD);
    };
    let gid_index =
        u32::from(path.port.saturating_sub(1)) * u32::from(port.gids) + u32::from(route.gid_index);
    vector
        .with(AddressVector::HAS_GRH, true)
        .with(AddressVector::GID_INDEX, gid_index as u8)
        .with(AddressVector::HOP_LIMIT, route.hop_limit)
        .with(AddressVector::TRAFFIC_CLASS, route.traffic_class)
        .with(AddressVector::FLOW_LABEL, route.flow_label)
        .with(AddressVector::DGID, route.gid)
}

/// What Arbel's descriptors carry: the vector itself.
pub fn inline_address(vector: AddressVector) -> backend::AddressVector {
    backend::AddressVector(ArbelDatagramSegment::ZERO.with(ArbelDatagramSegment::ADDRESS, vector).0)
}

/// What Tavor's descriptors carry: where the vector lies, in a region of the queue pair's domain.
pub fn registered_address(lkey: Lkey, address: u64) -> backend::AddressVector {
    let segment = TavorDatagramSegment::ZERO.with(TavorDatagramSegment::LKEY, lkey);
    backend::AddressVector(segment.with(TavorDatagramSegment::ADDRESS, address).0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LinkLayer;

    #[test]
    fn a_static_rate_never_passes_what_was_asked_for_and_is_full_where_the_link_is_slower() {
        let port = PortInfo { lanes: 4, lane_mbps: 5000, ..PortInfo::blank(LinkLayer::InfiniBand) };
        // Full, 2.5, 5, 10, 20 and 40 Gbit/s.
        let codes = |variant| [0, 2, 5, 3, 6, 7].map(|rate| static_rate(variant, rate, &port));
        assert_eq!(codes(Variant::Tavor), [0, 1, 3, 2, 0, 0]);
        assert_eq!(codes(Variant::Arbel), [0, 2, 1, 3, 0, 0]);
    }
}
