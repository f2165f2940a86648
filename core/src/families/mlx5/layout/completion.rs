//! Completion queue entries (CQEs).

use super::{SendOpcode, Syndrome};
use crate::{Lid, Qpn, codes, layouts};

codes! {
    /// What an entry reports.
    pub struct CqeOpcode(u8) {
        /// A request of the send queue succeeded.
        SENT = 0;
        /// A write with an immediate arrived.
        WRITE_IMMEDIATE = 1;
        /// A message or a frame arrived.
        SEND = 2;
        /// A message with an immediate arrived.
        SEND_IMMEDIATE = 3;
        /// A message arrived and invalidated a key.
        SEND_INVALIDATE = 4;
        /// The last entry in the old ring of a resized queue.
        RESIZE = 5;
        /// A request of the send queue failed.
        SEND_ERROR = 13;
        /// A receive failed.
        RECEIVE_ERROR = 14;
        /// Nothing: the driver fills a new ring with this.
        INVALID = 15;
    }
}

layouts! {
    /// A completion queue entry. A 128-byte entry holds this in its second half.
    pub struct Cqe[64, Big] {
        /// The path bits of the LID that the packet was sent to.
        PATH_BITS: u8 = byte(0x11)[6:0];
        /// For a frame, the sum of all that follows its Ethernet header.
        CHECKSUM: u16 = half(0x14);
        /// The sending port.
        SLID: Lid = half(0x16);
        /// Not zero if the receive starts with a route header.
        GRH: u8 = word(0x18)[29:28];
        /// The service level. On Ethernet, the header: 0 for a GRH, 1 for IPv6 and 2 for IPv4.
        SL: u8 = word(0x18)[27:24];
        /// The sending queue pair.
        SOURCE_QPN: Qpn = word(0x18)[23:0];
        /// For a frame, bits 0 to 2 say that its Ethernet, IP and transport headers are right.
        FRAME_CHECKS: u8 = byte(0x1c)[2:0];
        /// The card took a tag off the frame.
        HAS_VLAN: bool = byte(0x1d)[0];
        /// That tag.
        VLAN: u16 = half(0x1e);
        /// The shared receive queue, or zero. In version 1, the queue's user index.
        SRQN: u32 = word(0x20)[23:0];
        /// The immediate, or the key that was invalidated.
        IMMEDIATE: u32 = word(0x24);
        /// Where there is neither, the packet's partition key.
        PKEY: u16 = half(0x26);
        /// The length of a receive, read or atomic.
        BYTE_COUNT: u32 = word(0x2c);
        /// For a success, the card's clock.
        TIME: u64 = quad(0x30);
        /// For an error, more of the card's own code.
        HARDWARE_SYNDROME: u8 = byte(0x34);
        /// For an error, the card's own code.
        VENDOR_SYNDROME: u8 = byte(0x36);
        /// For an error, the reason.
        SYNDROME: Syndrome = byte(0x37);
        /// What a request of the send queue was.
        SEND_OPCODE: SendOpcode = byte(0x38);
        /// The local queue pair.
        QPN: Qpn = word(0x38)[23:0];
        /// How many blocks, or receives, came before the request. In a shared receive queue, its
        /// place.
        WQE_INDEX: u16 = half(0x3c);
        /// A checksum, which no driver reads.
        SIGNATURE: u8 = byte(0x3e);
        /// What it reports.
        OPCODE: CqeOpcode = byte(0x3f)[7:4];
        /// Zero, unless the queue has asked for data or for several CQEs in one entry.
        FORMAT: u8 = byte(0x3f)[3:2];
        /// The message asked for an event.
        SOLICITED: bool = byte(0x3f)[1];
        /// The parity of the pass that wrote the entry, clear on the first.
        OWNER: bool = byte(0x3f)[0];
    }
}
