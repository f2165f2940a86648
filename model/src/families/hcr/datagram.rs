//! The address in a datagram's WQE.

use super::layout::{AddressVector, DatagramSegment};
use crate::transport::{Address, Datagram, Global};

/// Where a datagram goes. The fields that are read lie alike in both families.
pub(crate) fn datagram(segment: &DatagramSegment) -> Datagram {
    use AddressVector as A;
    let vector = segment.get(DatagramSegment::ADDRESS);
    let global = vector.get(A::HAS_GRH).then(|| Global {
        dgid: vector.get(A::DGID),
        sgid_index: vector.get(A::GID_INDEX),
        hop_limit: vector.get(A::HOP_LIMIT),
        traffic_class: vector.get(A::TRAFFIC_CLASS),
        flow_label: vector.get(A::FLOW_LABEL),
    });
    let (dlid, path_bits, sl) = (vector.get(A::DLID), vector.get(A::PATH_BITS), vector.get(A::SL));
    Datagram {
        address: Address { dlid, path_bits, sl, global, ..Address::default() },
        qpn: segment.get(DatagramSegment::QPN),
        qkey: segment.get(DatagramSegment::QKEY),
    }
}
