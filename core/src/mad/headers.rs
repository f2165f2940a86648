//! The headers of an InfiniBand datagram (IBTA volume 1, section 5.2).

use crate::{GRH_BYTES, Gid, Lid, Qpn, layouts};

layouts! {
    /// The local route header, which starts every InfiniBand packet.
    pub struct Lrh[8, Big] {
        /// The virtual lane.
        LANE: u8 = byte(0)[7:4];
        /// The link version, zero.
        VERSION: u8 = byte(0)[3:0];
        /// The service level.
        SERVICE_LEVEL: u8 = byte(1)[7:4];
        /// What follows: 2 for a BTH, 3 for a [`Grh`].
        NEXT_HEADER: u8 = byte(1)[1:0];
        /// Where the packet goes.
        DESTINATION: Lid = half(2);
        /// The packet's length in 4-byte words, up to and with the invariant CRC.
        WORDS: u16 = half(4)[10:0];
        /// Where it comes from.
        SOURCE: Lid = half(6);
    }

    /// The global route header. An IPv6 header has the same layout.
    pub struct Grh[GRH_BYTES, Big] {
        /// The IP version, 6.
        VERSION: u8 = word(0)[31:28];
        /// The traffic class.
        TRAFFIC_CLASS: u8 = word(0)[27:20];
        /// The flow label.
        FLOW_LABEL: u32 = word(0)[19:0];
        /// The bytes that follow, up to and with the invariant CRC.
        LENGTH: u16 = half(4);
        /// What follows: 0x1b for a BTH, 17 for UDP.
        NEXT_HEADER: u8 = byte(6);
        /// How many more routers the packet may pass.
        HOP_LIMIT: u8 = byte(7);
        /// Where the packet comes from.
        SOURCE: Gid = bytes(8);
        /// Where it goes.
        DESTINATION: Gid = bytes(24);
    }

    /// The base transport header.
    pub struct Bth[12, Big] {
        /// The transport service and the operation.
        OPCODE: u8 = byte(0);
        /// The partition key.
        PKEY: u16 = half(2);
        /// The queue pair that the packet is for.
        DESTINATION: Qpn = word(4)[23:0];
        /// The packet sequence number.
        PSN: u32 = word(8)[23:0];
    }

    /// The datagram extended transport header.
    pub struct Deth[8, Big] {
        /// The key that the receiving queue pair must have.
        QKEY: u32 = word(0);
        /// The sending queue pair.
        SOURCE: Qpn = word(4)[23:0];
    }
}
