//! How large each ring is. The kernel pins just what these figures say (Linux, `set_user_buf_size`).

use crate::backend::Service;
use crate::families::mellanox::geometry::RingGeometry;
use crate::families::mlx5::layout::{
    ControlSegment, DataSegment, DatagramSegment, InlineSegment, KeyContext, MAX_READ_WQE,
    RemoteSegment, SEGMENT_SIZE, UmrSegment, WQE_BLOCK, XrcSegment,
};
use crate::{Limits, QpSizes, Quantity, Result};

/// A CQE names a request by 16 bits, and a context has four for the size's logarithm.
const MAX_ENTRIES: u32 = 1 << 15;
/// A request's size is counted in 6 bits, in units of 16 bytes.
const MAX_REQUEST: usize = 63 * SEGMENT_SIZE;
/// A bind has a list of one block. Any connection may be given one.
const BIND: usize = ControlSegment::SIZE + UmrSegment::SIZE + KeyContext::SIZE + WQE_BLOCK;
/// As many gather entries as a read may have.
const MAX_SEND_SGES: u32 =
    ((MAX_READ_WQE - ControlSegment::SIZE - RemoteSegment::SIZE) / DataSegment::SIZE) as u32;

/// What a card allows of its work queues.
#[derive(Clone, Copy, Debug)]
pub struct QueueLimits {
    /// The most bytes in a send's WQE.
    pub send_wqe_bytes: u32,
    /// The most bytes in a receive's.
    pub recv_wqe_bytes: u32,
    /// The most blocks in a send queue, and WQEs in a receive queue.
    pub entries: u32,
}

impl QueueLimits {
    fn entries(&self) -> u32 {
        self.entries.min(MAX_ENTRIES)
    }

    /// Fills in what follows for a device.
    pub fn describe(&self, limits: &mut Limits) {
        limits.queue_depth = self.entries() / (BIND / WQE_BLOCK) as u32;
        limits.send_sges = MAX_SEND_SGES;
        limits.recv_sges = self.recv_wqe_bytes / DataSegment::SIZE as u32;
        limits.srq_sges = limits.recv_sges.saturating_sub(1);
    }
}

/// The shape of a send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendGeometry {
    /// How many blocks its ring has: a power of two, or zero if there is no send queue.
    pub blocks: u32,
    /// The most bytes in a WQE.
    pub wqe_bytes: usize,
}

/// How a queue pair's buffer is divided: the receive ring, the send ring, and the spare blocks that
/// let the last WQE pass its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpGeometry {
    /// The receive queue, if there is one.
    pub recv: Option<RingGeometry>,
    /// The send queue.
    pub send: SendGeometry,
    /// The depths that were asked for, and what fits in a WQE.
    pub sizes: QpSizes,
}

impl QpGeometry {
    /// The smallest rings for `asked`.
    pub fn new(service: Service, asked: QpSizes, limits: &QueueLimits) -> Result<Self> {
        let (header, least) = match service {
            Service::Datagram => (DatagramSegment::SIZE, 0),
            Service::XrcSend => (XrcSegment::SIZE + RemoteSegment::SIZE, BIND),
            _ => (RemoteSegment::SIZE, BIND),
        };
        let header = ControlSegment::SIZE + header;
        let most = (limits.send_wqe_bytes as usize).clamp(BIND, MAX_REQUEST);
        let sges_in =
            |bytes: usize| MAX_SEND_SGES.min(((bytes - header) / DataSegment::SIZE) as u32);
        let inline_in = |bytes: usize| (bytes - header - InlineSegment::SIZE) as u32;
        Quantity::SendSges.at_most(asked.send_sges, sges_in(most))?;
        Quantity::InlineBytes.at_most(asked.inline_bytes, inline_in(most))?;
        let gather = asked.send_sges as usize * DataSegment::SIZE;
        let longest = header + gather.max(InlineSegment::SIZE + asked.inline_bytes as usize);
        let each = longest.max(least).div_ceil(WQE_BLOCK);
        Quantity::SendDepth.at_most(asked.send_depth, limits.entries() / each as u32)?;
        let blocks = asked.send_depth * each as u32;
        let blocks = if blocks == 0 { 0 } else { blocks.next_power_of_two() };
        let send = SendGeometry { blocks, wqe_bytes: most.min(each * WQE_BLOCK) };

        Quantity::RecvDepth.at_most(asked.recv_depth, limits.entries())?;
        Quantity::RecvSges
            .at_most(asked.recv_sges, limits.recv_wqe_bytes / DataSegment::SIZE as u32)?;
        let recv = (asked.recv_depth > 0).then(|| {
            let stride = asked.recv_sges.max(1).next_power_of_two() as usize * DataSegment::SIZE;
            // The send ring after it must start at a block.
            RingGeometry::new(asked.recv_depth.max((WQE_BLOCK / stride) as u32), stride)
        });
        let sizes = QpSizes {
            send_sges: sges_in(send.wqe_bytes),
            inline_bytes: inline_in(send.wqe_bytes),
            recv_sges: recv.map_or(0, |recv| recv.segments()),
            ..asked
        };
        Ok(Self { recv, send, sizes })
    }

    /// Where the send ring starts.
    pub fn send_offset(&self) -> usize {
        self.recv.map_or(0, |recv| recv.bytes())
    }

    /// The size of both rings in bytes, which is all that the card reads.
    pub fn ring_bytes(&self) -> usize {
        self.send_offset() + self.send.blocks as usize * WQE_BLOCK
    }

    /// The same, with the spare blocks.
    pub fn bytes(&self) -> usize {
        let spare = self.send.wqe_bytes.next_multiple_of(WQE_BLOCK) - WQE_BLOCK;
        self.ring_bytes() + if self.send.blocks == 0 { 0 } else { spare }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    /// Those of a ConnectX-4.
    const LIMITS: QueueLimits =
        QueueLimits { send_wqe_bytes: 1024, recv_wqe_bytes: 512, entries: 1 << 15 };

    fn geometry(service: Service, depth: u32, inline_bytes: u32) -> Result<QpGeometry> {
        let sizes =
            QpSizes { send_depth: depth, recv_depth: 1, send_sges: 1, recv_sges: 1, inline_bytes };
        QpGeometry::new(service, sizes, &LIMITS)
    }

    #[test]
    fn a_connection_has_room_for_a_bind_in_each_request() {
        let blocks = |service, depth| geometry(service, depth, 0).unwrap().send.blocks;
        assert_eq!([blocks(Service::Reliable, 42), blocks(Service::Reliable, 43)], [128, 256]);
        assert_eq!([blocks(Service::Datagram, 64), blocks(Service::Reliable, 0)], [128, 0]);
        assert_eq!(geometry(Service::Reliable, 1, 0).unwrap().send_offset(), WQE_BLOCK);
    }

    #[test]
    fn longer_requests_allow_fewer_of_them() {
        assert_eq!(geometry(Service::Reliable, 2048, 972).unwrap().sizes.inline_bytes, 972);
        let refusal = |what, asked, limit| Err(Error::TooLarge { what, asked, limit });
        assert_eq!(
            geometry(Service::Reliable, 2049, 972),
            refusal(Quantity::SendDepth, 2049, 2048)
        );
        assert_eq!(geometry(Service::Reliable, 1, 973), refusal(Quantity::InlineBytes, 973, 972));
    }
}
