//! How large each ring is. The kernel works the receive side out again from the same figures and
//! pins that much, so these rules are part of its ABI.

use crate::backend::Service;
use crate::families::mellanox::geometry::RingGeometry;
use crate::families::mlx4::layout::{
    AtomicSegment, ControlSegment, DataSegment, DatagramSegment, InlineSegment, PREFETCH_BYTES,
    RemoteSegment, SEGMENT_SIZE, WQE_BLOCK,
};
use crate::{QpSizes, Quantity, Result};

/// Completions name a request by 16 bits, and the owner bit takes one more than the index.
const MAX_ENTRIES: u32 = 1 << 15;
/// A request's size is counted in 6 bits, in units of 16 bytes.
const MAX_REQUEST: usize = 63 * SEGMENT_SIZE;

/// How many entries of a send ring stay free, so that the card never prefetches a live one twice.
pub(in crate::families::mlx4) fn headroom(ring: &RingGeometry) -> u32 {
    (PREFETCH_BYTES >> ring.log_stride) as u32 + 1
}

/// How a queue pair's buffer is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpGeometry {
    /// The send queue.
    pub send: RingGeometry,
    /// The receive queue, if there is one.
    pub recv: Option<RingGeometry>,
    /// The depths that were asked for, and what fits in an entry.
    pub sizes: QpSizes,
}

impl QpGeometry {
    /// The smallest rings for `asked`.
    pub fn new(service: Service, asked: QpSizes) -> Result<Self> {
        let header = ControlSegment::SIZE
            + if service == Service::Datagram {
                DatagramSegment::SIZE
            } else {
                RemoteSegment::SIZE
            };
        let sges_in = |bytes: usize| ((bytes - header) / DataSegment::SIZE) as u32;
        // Each block that holds inline data starts a new piece, with its own count.
        let inline_in = |bytes: usize| {
            (bytes - header - InlineSegment::SIZE * (bytes - header).div_ceil(WQE_BLOCK)) as u32
        };
        Quantity::SendSges.at_most(asked.send_sges, sges_in(MAX_REQUEST))?;
        Quantity::InlineBytes.at_most(asked.inline_bytes, inline_in(MAX_REQUEST))?;
        // The smallest entry holds an atomic or a bind; a datagram needs its one gather entry.
        let mut stride = WQE_BLOCK.max(header + DataSegment::SIZE).next_power_of_two();
        const {
            assert!(
                ControlSegment::SIZE
                    + RemoteSegment::SIZE
                    + AtomicSegment::SIZE
                    + DataSegment::SIZE
                    <= WQE_BLOCK
            )
        };
        while sges_in(stride) < asked.send_sges || inline_in(stride) < asked.inline_bytes {
            stride *= 2;
        }
        let headroom = headroom(&RingGeometry::new(1, stride));
        Quantity::SendDepth.at_most(asked.send_depth, MAX_ENTRIES - headroom)?;
        let mut send = RingGeometry::new(asked.send_depth + headroom, stride);

        Quantity::RecvDepth.at_most(asked.recv_depth, MAX_ENTRIES)?;
        Quantity::RecvSges.at_most(asked.recv_sges, 64u32)?;
        let mut recv = (asked.recv_depth > 0).then(|| {
            RingGeometry::new(asked.recv_depth, asked.recv_sges.max(1) as usize * DataSegment::SIZE)
        });
        // The larger stride comes first, which keeps both rings aligned to their own.
        match &mut recv {
            Some(recv) if recv.log_stride > send.log_stride => send.offset = recv.bytes(),
            Some(recv) => recv.offset = send.bytes(),
            None => {}
        }

        let usable = stride.min(MAX_REQUEST);
        let sizes = QpSizes {
            send_sges: sges_in(usable),
            inline_bytes: inline_in(usable),
            recv_sges: recv.map_or(0, |recv| recv.segments()),
            ..asked
        };
        Ok(Self { send, recv, sizes })
    }

    /// The size of both rings in bytes.
    pub fn bytes(&self) -> usize {
        self.send.bytes() + self.recv.map_or(0, |recv| recv.bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    fn sizes(depth: u32, sges: u32, inline_bytes: u32) -> QpSizes {
        QpSizes {
            send_depth: depth,
            recv_depth: depth,
            send_sges: 1,
            recv_sges: sges,
            inline_bytes,
        }
    }

    #[test]
    fn a_send_ring_keeps_two_kib_and_one_entry_free() {
        let fits = QpGeometry::new(Service::Reliable, sizes(31, 1, 0)).unwrap().send;
        let spills = QpGeometry::new(Service::Reliable, sizes(32, 1, 0)).unwrap().send;
        assert_eq!((fits.stride(), fits.entries(), spills.entries()), (64, 64, 128));
    }

    #[test]
    fn the_larger_stride_comes_first_and_the_send_ring_on_a_tie() {
        let tie = QpGeometry::new(Service::Reliable, sizes(8, 4, 0)).unwrap();
        assert_eq!((tie.send.offset, tie.recv.unwrap().offset), (0, 4096));
        let wide = QpGeometry::new(Service::Reliable, sizes(8, 5, 0)).unwrap();
        assert_eq!((wide.send.offset, wide.recv.unwrap().offset), (1024, 0));
    }

    #[test]
    fn inline_room_loses_four_bytes_in_each_block() {
        let room = |service, asked| {
            QpGeometry::new(service, sizes(1, 1, asked)).map(|it| it.sizes.inline_bytes)
        };
        assert_eq!(room(Service::Reliable, 28), Ok(28));
        assert_eq!(room(Service::Reliable, 29), Ok(88));
        assert_eq!(room(Service::Datagram, 0), Ok(60));
        assert_eq!(room(Service::Reliable, 912), Ok(912));
        let refusal = Error::TooLarge { what: Quantity::InlineBytes, asked: 913, limit: 912 };
        assert_eq!(room(Service::Reliable, 913), Err(refusal));
    }
}
