//! The segments of a work queue entry (WQE).

use super::SendOpcode;
use crate::{Gid, Lid, Qpn, Srqn, codes, layouts};

/// A send takes whole blocks of this size. It may go on past the ring's end, at its start.
pub const WQE_BLOCK: usize = 64;
/// The largest read request, in bytes.
pub const MAX_READ_WQE: usize = 512;

codes! {
    /// What a send waits for.
    pub struct Fence(u8) {
        /// Nothing.
        NONE = 0;
        /// An earlier UMR.
        SMALL = 1;
        /// All earlier requests.
        STRONG = 3;
        /// Earlier reads and atomics.
        READS = 4;
    }
}

layouts! {
    /// The start of every send request. Its first eight bytes are the doorbell.
    pub struct ControlSegment[16, Big] {
        /// A variant of the opcode.
        MODIFIER: u8 = byte(0x00);
        /// How many blocks have been posted before it.
        INDEX: u16 = word(0x00)[23:8];
        /// What the request does.
        OPCODE: SendOpcode = byte(0x03);
        /// The queue pair.
        QPN: Qpn = word(0x04)[31:8];
        /// The request's size, in units of 16 bytes.
        SIZE_UNITS: u8 = word(0x04)[5:0];
        /// What it waits for.
        FENCE: Fence = byte(0x0b)[7:5];
        /// Asks for a completion.
        SIGNALED: bool = byte(0x0b)[3];
        /// Asks for an event at the peer.
        SOLICITED: bool = byte(0x0b)[1];
        /// The immediate, or the key to invalidate or change.
        IMMEDIATE: u32 = word(0x0c);
    }

    /// Follows the control segment on XRC, unless the request sends nothing.
    pub struct XrcSegment[16, Big] {
        /// The peer's shared receive queue.
        SRQN: Srqn = word(0x00)[23:0];
    }

    /// Follows the control segment on a datagram queue pair.
    pub struct DatagramSegment[48, Big] {
        /// The destination's Q_Key. With bit 31 set, the sender's own is used.
        QKEY: u32 = word(0x00);
        /// The segment has all its 48 bytes.
        EXTENDED: bool = word(0x08)[31];
        /// The destination queue pair.
        QPN: Qpn = word(0x08)[23:0];
        /// Zero for the link's rate, or the card's code for a lower one.
        STATIC_RATE: u8 = byte(0x0c)[7:4];
        /// The service level. On Ethernet its top three bits are the priority.
        SL: u8 = byte(0x0c)[3:0];
        /// Keeps the packet inside the card.
        FORCE_LOOPBACK: bool = byte(0x0d)[7];
        /// The low bits of the source LID.
        PATH_BITS: u8 = byte(0x0d)[6:0];
        /// The destination port. On RoCE v2, the UDP port that the packet comes from.
        DLID: Lid = half(0x0e);
        /// On Ethernet, the next station.
        MAC: [u8; 6] = bytes(0x14);
        /// The traffic class.
        TRAFFIC_CLASS: u8 = byte(0x1a);
        /// The hop limit.
        HOP_LIMIT: u8 = byte(0x1b);
        /// On InfiniBand, adds a global route header.
        HAS_GRH: bool = word(0x1c)[30];
        /// The source GID's index.
        GID_INDEX: u8 = word(0x1c)[27:20];
        /// The flow label.
        FLOW_LABEL: u32 = word(0x1c)[19:0];
        /// The destination GID.
        DGID: Gid = bytes(0x20);
    }

    /// Follows the control segment of a UMR. A [`KeyContext`](super::KeyContext) comes next, and
    /// then a list or a pointer to one.
    pub struct UmrSegment[48, Big] {
        /// The list is in the WQE.
        INLINE: bool = byte(0x00)[7];
        /// It fails if the key is free.
        CHECK_NOT_FREE: bool = byte(0x00)[6];
        /// It fails unless the key is free.
        CHECK_FREE: bool = byte(0x00)[5];
        /// The list goes at an offset in the key's.
        HAS_OFFSET: bool = byte(0x00)[4];
        /// It fails if the key is bound to another queue pair.
        CHECK_QPN: bool = byte(0x00)[3];
        /// The list's size, in units of 16 bytes.
        LIST_UNITS: u16 = half(0x04);
        /// The low bits of its offset, in the same units.
        OFFSET: u16 = half(0x06);
        /// It changes whether the key is free.
        SET_FREE: bool = word(0x0c)[29];
        /// It changes whether peers may use atomics.
        SET_REMOTE_ATOMIC: bool = word(0x0c)[21];
        /// It changes whether peers may write.
        SET_REMOTE_WRITE: bool = word(0x0c)[20];
        /// It changes whether peers may read.
        SET_REMOTE_READ: bool = word(0x0c)[19];
        /// It changes whether the card may write.
        SET_LOCAL_WRITE: bool = word(0x0c)[18];
        /// It changes whether the card may read.
        SET_LOCAL_READ: bool = word(0x0c)[17];
        /// It changes which queue pair may use the key.
        SET_QPN: bool = word(0x0c)[14];
        /// It changes the key's low byte.
        SET_VARIANT: bool = word(0x0c)[13];
        /// It changes whether a peer may invalidate the key.
        SET_REMOTE_INVALIDATE: bool = word(0x0c)[8];
        /// It changes the protection domain.
        SET_PD: bool = word(0x0c)[7];
        /// It changes the first address.
        SET_START: bool = word(0x0c)[6];
        /// It changes the page size.
        SET_PAGE_SIZE: bool = word(0x0c)[1];
        /// It changes the size.
        SET_LENGTH: bool = word(0x0c)[0];
        /// The bits of the list's offset from 16 up.
        HIGH_OFFSET: u32 = word(0x10)[26:0];
    }

    /// Follows the control segment of an Ethernet frame.
    pub struct EthernetSegment[16, Big] {
        /// Fills in the TCP or UDP checksum.
        L4_CHECKSUM: bool = byte(0x04)[7];
        /// Fills in the IP checksum.
        IP_CHECKSUM: bool = byte(0x04)[6];
        /// For `LSO`, the most payload in each frame.
        MSS: u16 = half(0x06);
        /// Adds a tag, and nothing is inline.
        INSERT_VLAN: bool = half(0x0c)[15];
        /// How much of the frame is in the WQE. It starts at [`START`](Self::START).
        INLINE_BYTES: u16 = half(0x0c)[9:0];
        /// The frame's first two bytes, or the tag.
        START: u16 = half(0x0e);
    }
}
