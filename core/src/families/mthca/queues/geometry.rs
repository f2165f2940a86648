//! How large each ring is. The kernel works the strides and the send ring's offset out again from
//! the same figures, so these rules are part of its ABI.

use crate::backend::Service;
use crate::families::mthca::layout::{
    ArbelDatagramSegment, AtomicSegment, DataSegment, InlineSegment, MAX_WQE, NextSegment,
    RemoteSegment, Variant, WQE_BLOCK,
};
use crate::{QpSizes, Quantity, Result};

/// Arbel's records count requests in 16 bits.
const MAX_ENTRIES: u32 = 1 << 16;

/// One ring of equal entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingGeometry {
    /// How many entries it has, which may be none.
    pub entries: u32,
    /// Log2 of an entry's size in bytes.
    pub log_stride: u8,
    /// Where the ring starts in its buffer.
    pub offset: usize,
}

impl RingGeometry {
    fn new(entries: u32, entry_bytes: usize) -> Self {
        Self {
            entries,
            log_stride: entry_bytes.max(WQE_BLOCK).next_power_of_two().ilog2() as u8,
            offset: 0,
        }
    }

    fn receiving(entries: u32, sges: u32) -> Result<Self> {
        Quantity::RecvSges.at_most(sges, sges_in(MAX_WQE - NextSegment::SIZE))?;
        Ok(Self::new(entries, NextSegment::SIZE + sges as usize * DataSegment::SIZE))
    }

    /// An entry's size in bytes.
    pub fn stride(&self) -> usize {
        1 << self.log_stride
    }

    /// Where the ring ends in its buffer.
    pub fn end(&self) -> usize {
        self.offset + self.stride() * self.entries as usize
    }

    /// How many scatter entries fit in an entry of a receive ring. The card may allow fewer.
    pub fn receive_sges(&self) -> u32 {
        sges_in(self.stride().min(MAX_WQE) - NextSegment::SIZE)
    }
}

fn sges_in(bytes: usize) -> u32 {
    (bytes / DataSegment::SIZE) as u32
}

/// The most that comes before a send's payload, unless it is an atomic's.
fn header_bytes(service: Service) -> usize {
    let datagram = service == Service::Datagram;
    NextSegment::SIZE + if datagram { ArbelDatagramSegment::SIZE } else { RemoteSegment::SIZE }
}

/// How much inline data a send of that many bytes holds.
pub fn inline_in(service: Service, bytes: usize) -> u32 {
    bytes.saturating_sub(header_bytes(service) + InlineSegment::SIZE) as u32
}

/// How a queue pair's buffer is divided. Each ring's size is a power of two, or zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpGeometry {
    /// The receive queue, which comes first.
    pub recv: RingGeometry,
    /// The send queue.
    pub send: RingGeometry,
    /// The depths that were asked for, and what fits in an entry. The card may allow less.
    pub sizes: QpSizes,
}

impl QpGeometry {
    /// The smallest rings for `asked`.
    pub fn new(service: Service, asked: QpSizes) -> Result<Self> {
        Quantity::SendDepth.at_most(asked.send_depth, MAX_ENTRIES)?;
        Quantity::RecvDepth.at_most(asked.recv_depth, MAX_ENTRIES)?;
        let entries = |depth: u32| if depth == 0 { 0 } else { depth.next_power_of_two() };
        let recv = RingGeometry::receiving(entries(asked.recv_depth), asked.recv_sges)?;

        let header = header_bytes(service);
        let inline_in = |bytes| inline_in(service, bytes);
        Quantity::SendSges.at_most(asked.send_sges, sges_in(MAX_WQE - header))?;
        Quantity::InlineBytes.at_most(asked.inline_bytes, inline_in(MAX_WQE))?;
        const {
            assert!(
                NextSegment::SIZE + RemoteSegment::SIZE + AtomicSegment::SIZE + DataSegment::SIZE
                    <= WQE_BLOCK
            )
        };
        let payload = (asked.send_sges as usize * DataSegment::SIZE)
            .max(InlineSegment::SIZE + asked.inline_bytes as usize);
        let mut send = RingGeometry::new(entries(asked.send_depth), header + payload);
        send.offset = recv.end().next_multiple_of(send.stride());

        let usable = send.stride().min(MAX_WQE);
        let recv_sges = if recv.entries == 0 { 0 } else { recv.receive_sges() };
        let sizes = QpSizes {
            send_sges: sges_in(usable - header),
            inline_bytes: inline_in(usable),
            recv_sges,
            ..asked
        };
        Ok(Self { recv, send, sizes })
    }
}

/// The ring of a shared receive queue. One entry is always spare.
pub fn srq_geometry(variant: Variant, depth: u32, sges: u32) -> Result<RingGeometry> {
    Quantity::SrqDepth.at_most(depth, MAX_ENTRIES - 1)?;
    let entries =
        if variant == Variant::Arbel { (depth + 1).next_power_of_two() } else { depth + 1 };
    RingGeometry::receiving(entries, sges)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_send_ring_follows_the_receive_ring_at_a_multiple_of_its_own_stride() {
        let asked =
            QpSizes { send_depth: 5, recv_depth: 1, send_sges: 1, recv_sges: 1, inline_bytes: 93 };
        let QpGeometry { recv, send, sizes } = QpGeometry::new(Service::Reliable, asked).unwrap();
        assert_eq!((recv.end(), send.offset, send.stride(), send.entries), (64, 256, 256, 8));
        assert_eq!((sizes.inline_bytes, sizes.send_sges, sizes.recv_sges), (220, 14, 3));
    }
}
