//! The segments of a work queue entry (WQE).

use super::SendOpcode;
use crate::{Gid, Lid, Lkey, Qpn, Rkey, Srqn, layouts};

/// The card fetches descriptors in blocks of this size, and no inline piece crosses one's end.
pub const WQE_BLOCK: usize = 64;
/// The first word of a block that holds nothing yet, so that the card fetches it again.
pub const STAMP: u32 = 0xffff_ffff;
/// How far the card reads ahead. A send queue keeps this many bytes, and one WQE, free and stamped.
pub const PREFETCH_BYTES: usize = 2048;
/// The byte count of an empty gather entry, since zero stands for 2 GiB.
pub const EMPTY_BYTE_COUNT: u32 = 0x8000_0000;
/// The largest read request, in bytes.
pub const MAX_READ_WQE: usize = 512;
/// The value of [`ControlSegment::COMPLETION`] that asks for a completion.
pub const SIGNALED: u8 = 3;

layouts! {
    /// The start of every send request.
    pub struct ControlSegment[16, Big] {
        /// The parity of the pass over the ring, clear on the first. Written last.
        OWNER: bool = word(0x00)[31];
        /// For BlueFlame, the request's index.
        BLUEFLAME_INDEX: u16 = word(0x00)[23:8];
        /// What the request does.
        OPCODE: SendOpcode = word(0x00)[4:0];
        /// For BlueFlame, the queue pair.
        BLUEFLAME_QPN: Qpn = word(0x04)[31:8];
        /// For a frame, the VLAN tag.
        VLAN: u16 = half(0x04);
        /// For a frame, inserts that tag.
        INSERT_VLAN: bool = byte(0x06)[6];
        /// Waits for earlier reads and atomics.
        FENCE: bool = word(0x04)[6];
        /// The request's size, in units of 16 bytes.
        SIZE_UNITS: u8 = word(0x04)[5:0];
        /// On XRC, the peer's shared receive queue.
        XRC_SRQN: Srqn = word(0x08)[31:8];
        /// Waits for all earlier requests.
        STRONG_ORDER: bool = word(0x08)[7];
        /// Fills in the TCP or UDP checksum.
        L4_CHECKSUM: bool = word(0x08)[5];
        /// Fills in the IP checksum.
        IP_CHECKSUM: bool = word(0x08)[4];
        /// [`SIGNALED`] or zero.
        COMPLETION: u8 = word(0x08)[3:2];
        /// Asks for an event at the peer. On a frame it must be set, and leaves out the ICRC.
        SOLICITED: bool = word(0x08)[1];
        /// Keeps the packet inside the card.
        FORCE_LOOPBACK: bool = word(0x08)[0];
        /// The immediate, or the key to invalidate.
        IMMEDIATE: u32 = word(0x0c);
    }

    /// The control segment of QP0 and QP1. The headers follow inline, then the payload, then four
    /// inline bytes that the card replaces by the ICRC.
    pub struct MlxSegment[16, Big] {
        /// As in [`ControlSegment`].
        OWNER: bool = word(0x00)[31];
        /// As in [`ControlSegment`].
        OPCODE: SendOpcode = word(0x00)[4:0];
        /// As in [`ControlSegment`].
        SIZE_UNITS: u8 = word(0x04)[5:0];
        /// Sends on the management lane, as QP0 must.
        VL15: bool = word(0x08)[17];
        /// Keeps the header's source LID. Otherwise the card adds the port's LID to its path bits.
        KEEP_SOURCE_LID: bool = word(0x08)[16];
        /// The static rate.
        STATIC_RATE: u8 = word(0x08)[15:12];
        /// The service level.
        SL: u8 = word(0x08)[11:8];
        /// [`SIGNALED`] or zero.
        COMPLETION: u8 = word(0x08)[3:2];
        /// Keeps the packet inside the card.
        FORCE_LOOPBACK: bool = word(0x08)[0];
        /// The destination, as in the header.
        DLID: Lid = half(0x0c);
    }

    /// Where a datagram goes.
    pub struct AddressVector[32, Big] {
        /// Keeps the packet inside the card.
        FORCE_LOOPBACK: bool = word(0x00)[31];
        /// On Ethernet, adds a VLAN tag.
        HAS_VLAN: bool = word(0x00)[29];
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
        /// The source GID's index.
        GID_INDEX: u8 = byte(0x09);
        /// Zero for the link's rate, or InfiniBand's code plus [`STATIC_RATE_OFFSET`].
        STATIC_RATE: u8 = byte(0x0a);
        /// The hop limit.
        HOP_LIMIT: u8 = byte(0x0b);
        /// The service level. On Ethernet its top three bits are the priority.
        SL: u8 = word(0x0c)[31:28];
        /// The traffic class.
        TRAFFIC_CLASS: u8 = word(0x0c)[27:20];
        /// The flow label.
        FLOW_LABEL: u32 = word(0x0c)[19:0];
        /// The destination GID.
        DGID: Gid = bytes(0x10);
    }

    /// Follows the control segment on a datagram queue pair.
    pub struct DatagramSegment[48, Big] {
        /// The route.
        ADDRESS: AddressVector = bytes(0x00);
        /// The destination queue pair.
        QPN: Qpn = word(0x20)[23:0];
        /// Its Q_Key. With bit 31 set, the sender's own is used.
        QKEY: u32 = word(0x24);
        /// On Ethernet, the VLAN tag.
        VLAN: u16 = half(0x28);
        /// On Ethernet, the destination.
        MAC: [u8; 6] = bytes(0x2a);
    }

    /// Follows the atomic segment of a masked compare-and-swap.
    pub struct AtomicMaskSegment[16, Big] {
        /// The bits that are stored.
        SWAP_MASK: u64 = quad(0x00);
        /// The bits that are compared.
        COMPARE_MASK: u64 = quad(0x08);
    }

    /// Binds a memory window.
    pub struct BindSegment[32, Big] {
        /// The peer may use atomics.
        REMOTE_ATOMIC: bool = word(0x00)[31];
        /// The peer may write.
        REMOTE_WRITE: bool = word(0x00)[30];
        /// The peer may read.
        REMOTE_READ: bool = word(0x00)[29];
        /// The window is of type 2.
        TYPE_2: bool = word(0x04)[31];
        /// The peer's addresses count from the window's start.
        ZERO_BASED: bool = word(0x04)[30];
        /// The window's next key.
        NEW_RKEY: Rkey = word(0x08);
        /// The region under the window.
        LKEY: Lkey = word(0x0c);
        /// Where the window starts.
        ADDRESS: u64 = quad(0x10);
        /// Its length. Zero unbinds a window of type 1.
        LENGTH: u64 = quad(0x18);
    }

    /// Fills a region that was made for fast registration.
    pub struct FastRegisterSegment[48, Big] {
        /// The peer may use atomics.
        REMOTE_ATOMIC: bool = word(0x00)[31];
        /// The peer may write.
        REMOTE_WRITE: bool = word(0x00)[30];
        /// The peer may read.
        REMOTE_READ: bool = word(0x00)[29];
        /// The card may write.
        LOCAL_WRITE: bool = word(0x00)[28];
        /// The card may read.
        LOCAL_READ: bool = word(0x00)[27];
        /// The region's next key.
        KEY: Rkey = word(0x04);
        /// The bus address of its page list.
        PAGE_LIST: u64 = quad(0x08);
        /// Where the region starts.
        ADDRESS: u64 = quad(0x10);
        /// Its length.
        LENGTH: u64 = quad(0x18);
        /// Log2 of its page size.
        PAGE_SHIFT: u32 = word(0x24);
    }

    /// Invalidates a local key.
    pub struct InvalidateSegment[32, Big] {
        /// The key.
        KEY: Rkey = word(0x08);
    }
}

/// What the card adds to InfiniBand's code for a static rate.
pub const STATIC_RATE_OFFSET: u8 = 5;
