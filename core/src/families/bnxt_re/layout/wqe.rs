//! Work requests (WQEs), and the search area that follows a reliable send queue's ring.
//!
//! A request is a header of two slots, then a slot for each [`Sge`] or for each 16 inline bytes.

use super::RegionAccess;
use crate::{Lkey, Psn, Qpn, Rkey, codes, layouts};

/// How many slots a request's header takes.
pub const HEADER_SLOTS: usize = 2;
/// How many slots every request takes in the ring, unless requests are of variable size.
pub const FIXED_WQE_SLOTS: usize = 8;
/// The most pieces in a request of fixed size.
pub const FIXED_MAX_SGES: usize = FIXED_WQE_SLOTS - HEADER_SLOTS;
/// The most inline bytes in a request of fixed size.
pub const FIXED_MAX_INLINE: usize = FIXED_MAX_SGES * super::SLOT_SIZE;
/// The most pieces in a request of variable size.
pub const VARIABLE_MAX_SGES: usize = 13;
/// A ring of requests of variable size is a multiple of this many slots.
pub const VARIABLE_RING_MULTIPLE: usize = 256;
/// How many requests a send queue keeps free, besides the one that every ring does.
pub const RESERVED_SENDS: usize = 128;

codes! {
    /// What a request does.
    pub struct WqeOpcode(u8) {
        /// Sends a message: [`SendWqe`], or [`RawSendWqe`] on a raw queue pair.
        SEND = 0x00;
        /// The same with an immediate.
        SEND_IMMEDIATE = 0x01;
        /// The same, and invalidates a key at the peer.
        SEND_INVALIDATE = 0x02;
        /// Writes the peer's memory: [`RdmaWqe`].
        WRITE = 0x04;
        /// The same with an immediate.
        WRITE_IMMEDIATE = 0x05;
        /// Reads the peer's memory: [`RdmaWqe`].
        READ = 0x06;
        /// Swaps if equal: [`AtomicWqe`].
        COMPARE_SWAP = 0x08;
        /// Adds: [`AtomicWqe`].
        FETCH_ADD = 0x0b;
        /// [`InvalidateWqe`].
        LOCAL_INVALIDATE = 0x0c;
        /// [`FastRegisterWqe`].
        FAST_REGISTER = 0x0d;
        /// [`BindWqe`].
        BIND = 0x0e;
        /// [`ReceiveWqe`].
        RECEIVE = 0x80;
    }
}

layouts! {
    /// The first word of every request.
    pub struct WqeControl[4, Little] {
        /// What it does.
        OPCODE: WqeOpcode = word(0x00)[7:0];
        /// Asks for a completion.
        SIGNALED: bool = word(0x00)[8];
        /// Waits for earlier reads and atomics.
        READ_FENCE: bool = word(0x00)[9];
        /// Waits for all earlier requests. The verbs fence is this one.
        FENCE: bool = word(0x00)[10];
        /// Asks for an event at the peer.
        SOLICITED: bool = word(0x00)[11];
        /// The data follows the header.
        INLINE: bool = word(0x00)[12];
        /// How many slots it fills. Linux leaves it zero where the opcode fixes the size.
        SIZE_SLOTS: u8 = word(0x00)[23:16];
    }

    /// A piece of registered memory.
    pub struct Sge[16, Little] {
        /// Its first address.
        ADDRESS: u64 = quad(0x00);
        /// Its region.
        LKEY: Lkey = word(0x08);
        /// Its length.
        LENGTH: u32 = word(0x0c);
    }

    /// The header of a send.
    pub struct SendWqe[32, Little] {
        /// The opcode, flags and size.
        CONTROL: WqeControl = bytes(0x00);
        /// The immediate as a number, which the card sends high byte first; or the key to
        /// invalidate.
        IMMEDIATE: u32 = word(0x04);
        /// The message's length.
        LENGTH: u32 = word(0x08);
        /// For a datagram, its key.
        QKEY: u32 = word(0x0c);
        /// For a datagram, the queue pair that it goes to.
        DESTINATION_QPN: Qpn = word(0x10)[23:0];
        /// For a datagram, its address handle.
        AH: u32 = word(0x14)[19:0];
    }

    /// The header of a whole Ethernet frame.
    pub struct RawSendWqe[32, Little] {
        /// The opcode, flags and size.
        CONTROL: WqeControl = bytes(0x00);
        /// Fills in the TCP or UDP checksum.
        TRANSPORT_CHECKSUM: bool = half(0x04)[0];
        /// Fills in the IPv4 checksum.
        IP_CHECKSUM: bool = half(0x04)[1];
        /// The frame already ends with its Ethernet check.
        NO_CRC: bool = half(0x04)[2];
        /// Fills in the invariant CRC.
        ROCE_CRC: bool = half(0x04)[8];
        /// A record of the card's flow engine to apply.
        ACTION: u16 = half(0x06);
        /// The frame's length.
        LENGTH: u32 = word(0x08);
        /// The tag to insert.
        VLAN_TAG: u16 = word(0x10)[15:0];
        /// Its type: 0 for 0x88a8 and 1 for 0x8100.
        VLAN_PROTOCOL: u8 = word(0x10)[18:16];
        /// Inserts the tag.
        INSERT_VLAN: bool = word(0x10)[28];
    }

    /// The header of a write or a read.
    pub struct RdmaWqe[32, Little] {
        /// The opcode, flags and size.
        CONTROL: WqeControl = bytes(0x00);
        /// The immediate as a number, which the card sends high byte first.
        IMMEDIATE: u32 = word(0x04);
        /// How many bytes move.
        LENGTH: u32 = word(0x08);
        /// The peer's address.
        REMOTE_ADDRESS: u64 = quad(0x10);
        /// The peer's key.
        RKEY: Rkey = word(0x18);
    }

    /// The header of an atomic. One piece of eight bytes follows.
    pub struct AtomicWqe[32, Little] {
        /// The opcode, flags and size.
        CONTROL: WqeControl = bytes(0x00);
        /// The peer's key.
        RKEY: Rkey = word(0x04);
        /// The peer's address.
        REMOTE_ADDRESS: u64 = quad(0x08);
        /// What to store or to add.
        SWAP_OR_ADD: u64 = quad(0x10);
        /// What to compare with.
        COMPARE: u64 = quad(0x18);
    }

    /// Invalidates a local key.
    pub struct InvalidateWqe[32, Little] {
        /// The opcode, flags and size.
        CONTROL: WqeControl = bytes(0x00);
        /// The key.
        KEY: u32 = word(0x04);
    }

    /// Gives a key its memory.
    pub struct FastRegisterWqe[32, Little] {
        /// The opcode, flags and size.
        CONTROL: WqeControl = bytes(0x00);
        /// In place of the size, what the region allows.
        ACCESS: RegionAccess = bytes(0x02);
        /// The logarithm of the size of the region's pages, less 12.
        PAGE_SHIFT: u8 = byte(0x03)[4:0];
        /// Its addresses start at zero.
        ZERO_BASED: bool = byte(0x03)[5];
        /// The key, with its new low byte.
        KEY: u32 = word(0x04);
        /// Its length.
        LENGTH: u64 = quad(0x08)[39:0];
        /// The logarithm of the size of a list's pages, less 12.
        LIST_PAGE_SHIFT: u8 = byte(0x0f)[4:0];
        /// How many levels of page list there are.
        LEVELS: u8 = byte(0x0f)[7:6];
        /// The only page, or the page list.
        ADDRESS: u64 = quad(0x10);
        /// The region's first address.
        START: u64 = quad(0x18);
    }

    /// Binds a window.
    pub struct BindWqe[32, Little] {
        /// The opcode, flags and size.
        CONTROL: WqeControl = bytes(0x00);
        /// In place of the size, what the window allows.
        ACCESS: RegionAccess = bytes(0x02);
        /// Its addresses start at zero.
        ZERO_BASED: bool = byte(0x04)[0];
        /// Whether it is of type 2.
        TYPE_2: bool = byte(0x04)[1];
        /// The region that it shows.
        REGION: Lkey = word(0x08);
        /// The window's key, with its new low byte.
        KEY: Rkey = word(0x0c);
        /// Its first address.
        START: u64 = quad(0x10);
        /// Its length.
        LENGTH: u64 = quad(0x18)[39:0];
    }

    /// The header of a receive. In a queue pair's own ring at least one piece follows, if only an
    /// empty one.
    pub struct ReceiveWqe[32, Little] {
        /// The opcode, flags and size.
        CONTROL: WqeControl = bytes(0x00);
        /// Comes back in the completion. In a queue pair's own ring it is the request's index.
        TAG: u32 = word(0x08)[19:0];
    }

    /// On P4, the sequence numbers of the request with the same index. The driver works them out.
    pub struct PsnEntry[8, Little] {
        /// The number of its first packet.
        FIRST_PSN: Psn = word(0x00)[23:0];
        /// For the driver's use: Linux stores the request's opcode, and libibverbs its own.
        OPCODE: u8 = word(0x00)[31:24];
        /// The number after its last packet.
        NEXT_PSN: Psn = word(0x04)[23:0];
        /// On P4, the card asks for a fence after this request.
        MARKED: bool = word(0x04)[31];
    }

    /// The same on P5 and P7.
    pub struct LongPsnEntry[16, Little] {
        /// The sequence numbers.
        PSNS: PsnEntry = bytes(0x00);
        /// Where the request starts: a slot from Linux, and the doorbell's index from libibverbs.
        START: u16 = half(0x08);
    }

    /// An entry of the table that a card may ask for instead. Only requests that send packets get
    /// one.
    pub struct MsnEntry[8, Little] {
        /// The number of the request's first packet.
        FIRST_PSN: Psn = quad(0x00)[23:0];
        /// The number after its last packet.
        NEXT_PSN: Psn = quad(0x00)[47:24];
        /// Where the request starts: a slot from Linux, and the doorbell's index from libibverbs.
        START: u16 = quad(0x00)[63:48];
    }
}
