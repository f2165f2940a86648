//! The layout of each header, but for those that the driver declares too.

use bareverbs::{Psn, Qpn, layouts};

use super::{AckKind, Opcode, Transport};

layouts! {
    /// The base transport header.
    pub struct Bth[12, Big] {
        /// The transport service.
        TRANSPORT: Transport = byte(0)[7:5];
        /// The operation, and the packet's place in its message.
        OPCODE: Opcode = byte(0)[4:0];
        /// The receiver should raise a solicited event.
        SOLICITED: bool = byte(1)[7];
        /// The sender has no alternate path, or has moved to it.
        MIGRATED: bool = byte(1)[6];
        /// The bytes that pad the payload to a multiple of four.
        PAD: u8 = byte(1)[5:4];
        /// The transport version, zero.
        VERSION: u8 = byte(1)[3:0];
        /// The partition key.
        PKEY: u16 = half(2);
        /// Congestion marks, which switches may change.
        CONGESTION: u8 = byte(4);
        /// The queue pair that the packet is for.
        DESTINATION: Qpn = word(4)[23:0];
        /// The responder must acknowledge this packet.
        ACK_REQUEST: bool = byte(8)[7];
        /// The packet sequence number.
        PSN: Psn = word(8)[23:0];
    }

    /// The RDMA extended transport header.
    pub struct Reth[16, Big] {
        /// The address in the responder's memory.
        ADDRESS: u64 = quad(0);
        /// The key to that memory.
        KEY: u32 = word(8);
        /// The length of the whole message.
        LENGTH: u32 = word(12);
    }

    /// The atomic extended transport header.
    pub struct AtomicEth[28, Big] {
        /// The address in the responder's memory.
        ADDRESS: u64 = quad(0);
        /// The key to that memory.
        KEY: u32 = word(8);
        /// The value to swap in or to add.
        OPERAND: u64 = quad(12);
        /// The value to compare with.
        COMPARE: u64 = quad(20);
    }

    /// The acknowledgement extended transport header.
    pub struct Aeth[4, Big] {
        /// Whether this accepts or refuses.
        KIND: AckKind = byte(0)[6:5];
        /// A credit count, a receiver-not-ready timer or a [`Nak`](super::Nak), by kind.
        DETAIL: u8 = byte(0)[4:0];
        /// How many messages the responder has finished.
        MSN: u32 = word(0)[23:0];
    }

    /// An Ethernet header.
    pub struct Ethernet[14, Big] {
        /// Where the frame goes.
        DESTINATION: [u8; 6] = bytes(0);
        /// Where it comes from.
        SOURCE: [u8; 6] = bytes(6);
        /// What follows.
        ETHER_TYPE: u16 = half(12);
    }

    /// What follows an Ethernet header of type 0x8100.
    pub struct VlanTag[4, Big] {
        /// The priority and the VLAN together.
        CONTROL: u16 = half(0);
        /// The priority.
        PRIORITY: u8 = half(0)[15:13];
        /// The VLAN.
        ID: u16 = half(0)[11:0];
        /// What follows.
        ETHER_TYPE: u16 = half(2);
    }

    /// An IPv4 header without options.
    pub struct Ipv4[20, Big] {
        /// The IP version, 4.
        VERSION: u8 = byte(0)[7:4];
        /// The header's length in 4-byte words.
        WORDS: u8 = byte(0)[3:0];
        /// The type of service.
        TRAFFIC_CLASS: u8 = byte(1);
        /// The length with this header.
        LENGTH: u16 = half(2);
        /// Tells the fragments of one packet from those of another.
        IDENTIFICATION: u16 = half(4);
        /// Routers must not split the packet.
        DONT_FRAGMENT: bool = half(6)[14];
        /// The more-fragments flag and the fragment's offset.
        FRAGMENT: u16 = half(6)[13:0];
        /// The time to live.
        HOP_LIMIT: u8 = byte(8);
        /// What follows.
        PROTOCOL: u8 = byte(9);
        /// The header's checksum.
        CHECKSUM: u16 = half(10);
        /// Where the packet comes from.
        SOURCE: [u8; 4] = bytes(12);
        /// Where it goes.
        DESTINATION: [u8; 4] = bytes(16);
    }

    /// A UDP header.
    pub struct Udp[8, Big] {
        /// A number that is fixed for a connection, for switches to spread load by.
        SOURCE: u16 = half(0);
        /// 4791 for RoCE v2.
        DESTINATION: u16 = half(2);
        /// The length with this header.
        LENGTH: u16 = half(4);
        /// Zero for RoCE v2, which has the invariant CRC instead.
        CHECKSUM: u16 = half(6);
    }
}
