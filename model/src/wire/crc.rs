//! The two CRCs that end a packet.

use bareverbs::layout::Layout;
use crc32fast::Hasher;

use super::envelope::Extent;
use super::frame::take;
use super::{Bth, Envelope, Grh, Ipv4, Lrh, Network, Udp};

pub(super) const INVARIANT_CRC_SIZE: usize = 4;

/// The CRC that holds from end to end: fields that switches and routers may change count as ones.
///
/// Returns `None` if the transport part is too short for a BTH and a CRC.
pub(super) fn invariant_crc(
    frame: &[u8],
    envelope: &Envelope,
    extent: &Extent,
) -> Option<[u8; INVARIANT_CRC_SIZE]> {
    let mut rest =
        frame.get(extent.network..extent.transport.end.checked_sub(INVARIANT_CRC_SIZE)?)?;
    let mut crc = Hasher::new();
    // A router replaces the whole LRH, and RoCE counts one that it does not have.
    crc.update(&match envelope.network {
        Network::Local => Lrh::read_from(frame)?.with(Lrh::LANE, !0).0,
        _ => [0xff; Lrh::SIZE],
    });
    match envelope.network {
        Network::Local => {}
        Network::Grh | Network::Ipv6 => {
            let grh: Grh = take(&mut rest)?;
            crc.update(
                &grh.with(Grh::TRAFFIC_CLASS, !0)
                    .with(Grh::FLOW_LABEL, !0)
                    .with(Grh::HOP_LIMIT, !0)
                    .0,
            );
        }
        Network::Ipv4 => {
            let ip: Ipv4 = take(&mut rest)?;
            crc.update(
                &ip.with(Ipv4::TRAFFIC_CLASS, !0)
                    .with(Ipv4::HOP_LIMIT, !0)
                    .with(Ipv4::CHECKSUM, !0)
                    .0,
            );
        }
    }
    if matches!(envelope.network, Network::Ipv4 | Network::Ipv6) {
        crc.update(&take::<Udp>(&mut rest)?.with(Udp::CHECKSUM, !0).0);
    }
    crc.update(&take::<Bth>(&mut rest)?.with(Bth::CONGESTION, !0).0);
    crc.update(rest);
    Some(crc.finalize().to_le_bytes())
}

/// The CRC that covers a whole InfiniBand packet over one link.
///
/// Only captures show it, so it goes bit by bit and needs no table.
pub(crate) fn variant_crc(packet: &[u8]) -> [u8; 2] {
    const POLYNOMIAL: u16 = 0x100b_u16.reverse_bits();
    let shift = |crc: u16, _| if crc & 1 == 0 { crc >> 1 } else { crc >> 1 ^ POLYNOMIAL };
    (!packet.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u16::from(byte), shift))).to_le_bytes()
}
