//! The segments of a work queue entry (WQE). A queue pair's buffer holds its receive queue first.

use super::SendOpcode;
use crate::{Gid, Lid, Lkey, Qpn, layouts};

/// Every WQE starts at a multiple of this, and it is the smallest stride.
pub const WQE_BLOCK: usize = 64;
/// The largest WQE that a link can describe.
pub const MAX_WQE: usize = 63 * super::SEGMENT_SIZE;
/// The [`NextSegment::NEXT_OPCODE`] in the links of Tavor's receive queues and of shared ones.
pub const RECEIVE_LINK: SendOpcode = SendOpcode(1);
/// The [`AddressVector::MAX_MESSAGE`] for 2048 bytes, the most that a datagram can hold.
pub const MESSAGE_2048: u8 = 3;
/// The [`AddressVector::DGID_LAST_WORD`] that Arbel needs when there is no global route header.
pub const NO_GRH_LAST_WORD: u32 = 2;

layouts! {
    /// The start of every request. Its first two words describe the *next* request, and the second
    /// is written last. A request's own opcode, size and fence are in the one before it, and also
    /// in the doorbell if it is the first of a batch.
    pub struct NextSegment[16, Big] {
        /// The next request's offset, in units of [`WQE_BLOCK`].
        NEXT_BLOCK: u32 = word(0x00)[31:6];
        /// What it does.
        NEXT_OPCODE: SendOpcode = word(0x00)[4:0];
        /// It waits for a doorbell. Tavor sets this for a batch's first send and for every receive,
        /// and Arbel for every send.
        NEXT_HAS_DOORBELL: bool = word(0x04)[7];
        /// It waits for earlier reads and atomics.
        NEXT_FENCE: bool = word(0x04)[6];
        /// Its size, in units of 16 bytes. Zero ends the chain, except in a shared receive queue.
        NEXT_SIZE_UNITS: u8 = word(0x04)[5:0];
        /// Fills in the TCP or UDP checksum.
        L4_CHECKSUM: bool = word(0x08)[5];
        /// Fills in the IP checksum.
        IP_CHECKSUM: bool = word(0x08)[4];
        /// Asks for a completion.
        SIGNALED: bool = word(0x08)[3];
        /// Asks for a local event.
        EVENT: bool = word(0x08)[2];
        /// Asks for an event at the peer.
        SOLICITED: bool = word(0x08)[1];
        /// Set in every send request but those of QP0 and QP1.
        ALWAYS_SET: bool = word(0x08)[0];
        /// The immediate. The card ignores it in a receive.
        IMMEDIATE: u32 = word(0x0c);
    }

    /// The [`NextSegment`] of QP0 and QP1, with the same first two words. The gather list starts
    /// with the packet's headers, and ends with four inline bytes that the card replaces by the ICRC.
    pub struct MlxSegment[16, Big] {
        /// Sends on the management lane, as QP0 must.
        VL15: bool = word(0x08)[17];
        /// Keeps the header's source LID. Otherwise the card adds the port's LID to its path bits.
        KEEP_SOURCE_LID: bool = word(0x08)[16];
        /// The static rate.
        STATIC_RATE: u8 = word(0x08)[14:12];
        /// The service level.
        SL: u8 = word(0x08)[11:8];
        /// Asks for a completion.
        SIGNALED: bool = word(0x08)[3];
        /// The destination, as in the header.
        DLID: Lid = half(0x0c);
        /// Zero, so that the card works the link's checksum out.
        VCRC: u16 = half(0x0e);
    }

    /// Where a datagram goes. It is aligned to its size.
    pub struct AddressVector[32, Big] {
        /// The port, from 1.
        PORT: u8 = word(0x00)[25:24];
        /// The protection domain, which must be the queue pair's.
        PD: u32 = word(0x00)[23:0];
        /// Adds a global route header.
        HAS_GRH: bool = byte(0x05)[7];
        /// The low bits of the source LID.
        PATH_BITS: u8 = byte(0x05)[6:0];
        /// The destination port.
        DLID: Lid = half(0x06);
        /// The source GID's index, counted through the tables of all ports.
        GID_INDEX: u8 = byte(0x09);
        /// Log2 of the longest message, less 8.
        MAX_MESSAGE: u8 = byte(0x0a)[5:4];
        /// Zero for the link's rate. From 1 to 3, on Tavor 2.5, 10 and 5 Gbit/s, and on Arbel a
        /// quarter, an eighth and half of the link's.
        STATIC_RATE: u8 = byte(0x0a)[2:0];
        /// The hop limit.
        HOP_LIMIT: u8 = byte(0x0b);
        /// The service level.
        SL: u8 = word(0x0c)[31:28];
        /// The traffic class.
        TRAFFIC_CLASS: u8 = word(0x0c)[27:20];
        /// The flow label.
        FLOW_LABEL: u32 = word(0x0c)[19:0];
        /// The destination GID.
        DGID: Gid = bytes(0x10);
        /// Its last word, which is [`NO_GRH_LAST_WORD`] when there is no header.
        DGID_LAST_WORD: u32 = word(0x1c);
    }

    /// Follows the next segment on Tavor's datagram queue pairs.
    pub struct TavorDatagramSegment[48, Big] {
        /// The key of the region that holds the [`AddressVector`].
        LKEY: Lkey = word(0x04);
        /// Its address there.
        ADDRESS: u64 = quad(0x08);
        /// The destination queue pair.
        QPN: Qpn = word(0x20)[23:0];
        /// Its Q_Key. With bit 31 set, the sender's own is used.
        QKEY: u32 = word(0x24);
    }

    /// Follows the next segment on Arbel's datagram queue pairs.
    pub struct ArbelDatagramSegment[48, Big] {
        /// The route.
        ADDRESS: AddressVector = bytes(0x00);
        /// The destination queue pair.
        QPN: Qpn = word(0x20)[23:0];
        /// Its Q_Key. With bit 31 set, the sender's own is used.
        QKEY: u32 = word(0x24);
    }
}
