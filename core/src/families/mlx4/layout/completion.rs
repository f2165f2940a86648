//! Completion queue entries (CQEs).

use super::{SendOpcode, Syndrome};
use crate::{Lid, Qpn, Srqn, codes, layouts};

/// The bit that marks the number of an XRC receive queue pair, whose entries name their SRQ.
pub const XRC_QPN_BIT: u32 = 1 << 23;

codes! {
    /// What an entry reports, where that is not a [`SendOpcode`].
    pub struct CqeOpcode(u8) {
        /// A write with an immediate arrived.
        WRITE_IMMEDIATE = 0x00;
        /// A message arrived.
        SEND = 0x01;
        /// A message with an immediate arrived.
        SEND_IMMEDIATE = 0x02;
        /// A message arrived and invalidated a key.
        SEND_INVALIDATE = 0x03;
        /// The last entry in the old ring of a resized queue.
        RESIZE = 0x16;
        /// A send or receive failed.
        ERROR = 0x1e;
    }
}

layouts! {
    /// A completion queue entry. A 64-byte entry holds this in its second half.
    pub struct Cqe[32, Big] {
        /// On Ethernet, whether the packet had a VLAN tag.
        HAS_VLAN: bool = word(0x00)[29];
        /// The local queue pair.
        QPN: Qpn = word(0x00)[23:0];
        /// The immediate, or the key that was invalidated.
        IMMEDIATE: u32 = word(0x04);
        /// Where there is neither, the index of the packet's partition key.
        PKEY_INDEX: u8 = word(0x04)[6:0];
        /// Whether the packet had a global route header.
        HAS_GRH: bool = word(0x08)[31];
        /// The path bits of the LID that the packet was sent to.
        PATH_BITS: u8 = word(0x08)[30:24];
        /// The sending queue pair.
        SOURCE_QPN: Qpn = word(0x08)[23:0];
        /// On XRC, in its place, the shared receive queue.
        XRC_SRQN: Srqn = word(0x08)[23:0];
        /// The service level. On Ethernet its top three bits are the priority.
        SL: u8 = half(0x0c)[15:12];
        /// On Ethernet, the VLAN.
        VLAN: u16 = half(0x0c)[11:0];
        /// The sending port.
        SLID: Lid = half(0x0e);
        /// On Ethernet, from there on, the sending station.
        SOURCE_MAC: [u8; 6] = bytes(0x0e);
        /// On a queue with timestamps, in place of those three, bits 47 to 16 of the card's clock.
        TIME_HIGH: u32 = word(0x0c);
        /// What the card found out about an IP packet's checksums.
        IP_STATUS: u32 = word(0x10);
        /// The length of a receive, read or atomic.
        BYTE_COUNT: u32 = word(0x14);
        /// The request's index: free-running, except in a shared receive queue.
        WQE_INDEX: u16 = half(0x18);
        /// For an error, the card's own code.
        VENDOR_SYNDROME: u8 = byte(0x1a);
        /// For an error, the reason.
        SYNDROME: Syndrome = byte(0x1b);
        /// On a queue with timestamps, bits 15 to 0 of the card's clock.
        TIME_LOW: u16 = word(0x1c)[23:8];
        /// The parity of the pass that wrote the entry, clear on the first.
        OWNER: bool = byte(0x1f)[7];
        /// Whether the request was on the send queue.
        IS_SEND: bool = byte(0x1f)[6];
        /// The receive's kind, or an error or a resize.
        OPCODE: CqeOpcode = byte(0x1f)[4:0];
        /// The same bits, for a send request that succeeded.
        SEND_OPCODE: SendOpcode = byte(0x1f)[4:0];
    }
}
