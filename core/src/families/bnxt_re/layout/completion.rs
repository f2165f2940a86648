//! Completion queue entries (CQEs). Each ends with a [`CqeTrailer`], which says what it is.

use super::Network;
use crate::{codes, layouts};

/// In a terminal entry, the index of a queue that completes elsewhere.
pub const NO_INDEX: u16 = 0xffff;

codes! {
    /// What an entry reports.
    pub struct CqeKind(u8) {
        /// [`SendCqe`].
        SEND = 0x0;
        /// [`ReceiveCqe`].
        RECEIVE = 0x1;
        /// [`DatagramCqe`].
        DATAGRAM = 0x2;
        /// [`RawCqe`].
        RAW = 0x3;
        /// Nothing.
        NO_OP = 0xd;
        /// [`TerminalCqe`].
        TERMINAL = 0xe;
        /// The end of a resized queue's old ring: a bare [`Cqe`].
        CUTOFF = 0xf;
    }

    /// How a send request ended.
    pub struct SendStatus(u8) {
        /// It worked.
        OK = 0x0;
        /// The peer's answer made no sense.
        BAD_RESPONSE = 0x1;
        /// It is too long.
        LOCAL_LENGTH = 0x2;
        /// It is malformed.
        LOCAL_OPERATION = 0x3;
        /// Its memory may not be used.
        LOCAL_PROTECTION = 0x4;
        /// A key could not be bound, registered or invalidated.
        MEMORY_MANAGEMENT = 0x5;
        /// The peer found it invalid.
        REMOTE_INVALID_REQUEST = 0x6;
        /// The peer refused access.
        REMOTE_ACCESS = 0x7;
        /// The peer failed.
        REMOTE_OPERATION = 0x8;
        /// The peer stayed without a receive.
        RNR_RETRIES = 0x9;
        /// The peer did not answer.
        RETRIES = 0xa;
        /// The queue pair had failed.
        FLUSHED = 0xb;
    }

    /// How a receive ended.
    pub struct ReceiveStatus(u8) {
        /// It worked.
        OK = 0;
        /// A write with an immediate was not allowed.
        LOCAL_ACCESS = 1;
        /// The message is too long for it.
        LOCAL_LENGTH = 2;
        /// Its memory may not be used.
        LOCAL_PROTECTION = 3;
        /// It is malformed.
        LOCAL_OPERATION = 4;
        /// A key could not be invalidated.
        MEMORY_MANAGEMENT = 5;
        /// The message is invalid.
        REMOTE_INVALID_REQUEST = 6;
        /// The queue pair had failed.
        FLUSHED = 7;
        /// The card gave it up. Drivers do not report these.
        HARDWARE_FLUSHED = 8;
    }
}

layouts! {
    /// The end of every entry.
    pub struct CqeTrailer[8, Little] {
        /// Set on the first pass over the ring, and flipped on each further one.
        PHASE: bool = word(0x00)[0];
        /// What it reports.
        KIND: CqeKind = word(0x00)[4:1];
        /// In a cut-off entry, what its acknowledgement must carry.
        RESIZE_TOGGLE: u8 = word(0x00)[6:5];
        /// How a send request ended.
        SEND_STATUS: SendStatus = word(0x00)[15:8];
        /// The same bits, for a receive.
        RECEIVE_STATUS: ReceiveStatus = word(0x00)[15:8];
        /// Whether the receive came from a shared receive queue.
        FROM_SRQ: bool = word(0x00)[16];
        /// Whether the message had an immediate.
        HAS_IMMEDIATE: bool = word(0x00)[17];
        /// On a connection, whether it invalidated a key.
        INVALIDATED: bool = word(0x00)[18];
        /// On a connection, whether it was a write.
        IS_WRITE: bool = word(0x00)[19];
        /// How a datagram was carried.
        NETWORK: Network = word(0x00)[21:20];
        /// Whether a datagram had a VLAN tag.
        HAS_VLAN: bool = word(0x00)[22];
        /// From the receive.
        TAG: u32 = word(0x04)[19:0];
        /// For a datagram, the high byte of the sending queue pair.
        SOURCE_QPN_HIGH: u8 = word(0x04)[31:24];
        /// The same bits, for a raw frame: where its payload starts.
        PAYLOAD_OFFSET: u8 = word(0x04)[31:24];
    }

    /// An entry of any kind.
    pub struct Cqe[32, Little] {
        /// What every entry ends with.
        TRAILER: CqeTrailer = bytes(0x18);
    }

    /// Send requests have ended. It covers all since the last, signalled or not; a failure is that
    /// of the last alone.
    pub struct SendCqe[32, Little] {
        /// What the queue pair was made with.
        QP_HANDLE: u64 = quad(0x00);
        /// How many have ended, modulo the ring's size. For a failure among variable requests, its
        /// first slot.
        CONSUMER: u16 = half(0x08);
        /// What every entry ends with.
        TRAILER: CqeTrailer = bytes(0x18);
    }

    /// A receive on a connection has ended.
    pub struct ReceiveCqe[32, Little] {
        /// The message's length.
        LENGTH: u32 = word(0x00);
        /// The immediate as a number, or the key that was invalidated.
        IMMEDIATE: u32 = word(0x04);
        /// What the queue pair was made with.
        QP_HANDLE: u64 = quad(0x08);
        /// What the invalidated key was allocated with.
        KEY_HANDLE: u64 = quad(0x10);
        /// What every entry ends with.
        TRAILER: CqeTrailer = bytes(0x18);
    }

    /// A datagram has arrived, after 40 bytes for its network header.
    pub struct DatagramCqe[32, Little] {
        /// Its length, with those 40.
        LENGTH: u16 = half(0x00)[13:0];
        /// Its VLAN tag.
        VLAN_TAG: u16 = half(0x02);
        /// The immediate as a number.
        IMMEDIATE: u32 = word(0x04);
        /// What the queue pair was made with.
        QP_HANDLE: u64 = quad(0x08);
        /// The station that sent it.
        SOURCE_MAC: [u8; 6] = bytes(0x10);
        /// The low bytes of the sending queue pair.
        SOURCE_QPN_LOW: u16 = half(0x16);
        /// What every entry ends with.
        TRAILER: CqeTrailer = bytes(0x18);
    }

    /// A whole frame has arrived, on a raw queue pair or on QP1 of P4.
    pub struct RawCqe[32, Little] {
        /// Its length.
        LENGTH: u16 = half(0x00)[13:0];
        /// Whether `ERRORS` has any.
        FAILED: bool = half(0x02)[0];
        /// What it holds: 1 for IP, 2 for TCP, 3 for UDP and 5 for RoCE.
        PROTOCOL: u8 = half(0x02)[9:6];
        /// What is wrong with it.
        ERRORS: u16 = half(0x04);
        /// What the queue pair was made with.
        QP_HANDLE: u64 = quad(0x08);
        /// Whether the card checked the IPv4 checksum.
        IP_CHECKED: bool = word(0x10)[0];
        /// Whether it checked the TCP or UDP checksum.
        TRANSPORT_CHECKED: bool = word(0x10)[1];
        /// Whether a tag was stripped.
        HAS_VLAN: bool = word(0x10)[4];
        /// Whether it is IPv6.
        IS_IPV6: bool = word(0x10)[8];
        /// The tag.
        VLAN_TAG: u16 = half(0x14);
        /// Its EtherType.
        VLAN_PROTOCOL: u16 = half(0x16);
        /// What every entry ends with.
        TRAILER: CqeTrailer = bytes(0x18);
    }

    /// A queue pair has entered the error state, and the card writes no more for it. The driver
    /// flushes the rest.
    pub struct TerminalCqe[32, Little] {
        /// What the queue pair was made with.
        QP_HANDLE: u64 = quad(0x00);
        /// How many send requests have ended, modulo the ring's size, or [`NO_INDEX`].
        SEND_CONSUMER: u16 = half(0x08);
        /// The same for receives.
        RECEIVE_CONSUMER: u16 = half(0x0a);
        /// What every entry ends with.
        TRAILER: CqeTrailer = bytes(0x18);
    }
}
