//! Completion queue entries (CQEs).

use super::{SendOpcode, Syndrome};
use crate::{Lid, Qpn, codes, layouts};

codes! {
    /// What an entry reports, where that is not a [`SendOpcode`].
    pub struct CqeOpcode(u8) {
        /// A receive failed.
        RECEIVE_ERROR = 0xfe;
        /// A send request failed.
        SEND_ERROR = 0xff;
    }

    /// The operation of a message's last packet, as on the wire.
    pub struct LastPacket(u8) {
        /// The end of a message.
        SEND_LAST = 0x02;
        /// The end of a message with an immediate.
        SEND_LAST_IMMEDIATE = 0x03;
        /// A whole message.
        SEND_ONLY = 0x04;
        /// A whole message with an immediate.
        SEND_ONLY_IMMEDIATE = 0x05;
        /// The end of a write with an immediate.
        WRITE_LAST_IMMEDIATE = 0x09;
        /// A whole write with an immediate.
        WRITE_ONLY_IMMEDIATE = 0x0b;
    }
}

layouts! {
    /// A completion queue entry.
    pub struct Cqe[32, Big] {
        /// The local queue pair. The top byte of its word is zero.
        QPN: Qpn = word(0x00)[23:0];
        /// The sending queue pair.
        SOURCE_QPN: Qpn = word(0x08)[23:0];
        /// The service level.
        SL: u8 = byte(0x0c)[7:4];
        /// Whether the packet had a global route header.
        HAS_GRH: bool = byte(0x0d)[7];
        /// The path bits of the LID that the packet was sent to.
        PATH_BITS: u8 = byte(0x0d)[6:0];
        /// The sending port.
        SLID: Lid = half(0x0e);
        /// The immediate.
        IMMEDIATE: u32 = word(0x10);
        /// Where there is none, the index of the packet's partition key.
        PKEY_INDEX: u16 = half(0x10);
        /// For an error, the reason.
        SYNDROME: Syndrome = byte(0x10);
        /// For an error, the card's own code.
        VENDOR_SYNDROME: u8 = byte(0x11);
        /// For an error on Tavor, the entry also stands for the flushed requests that are linked
        /// after this one: up to the chain's end, or across this many links that wait for a doorbell.
        DOORBELLS: u16 = half(0x12);
        /// The length of a receive, read or atomic.
        BYTE_COUNT: u32 = word(0x14);
        /// The request's offset in its buffer. The low six bits may hold its size, and some firmware
        /// reports a failure of the receive queue's last WQE at a negative offset.
        WQE_OFFSET: u32 = word(0x18);
        /// Whether the request failed, and on which queue.
        OPCODE: CqeOpcode = byte(0x1c);
        /// The same bits, for a send request that succeeded.
        SEND_OPCODE: SendOpcode = byte(0x1c);
        /// The same bits, for a receive that succeeded.
        LAST_PACKET: LastPacket = byte(0x1c)[4:0];
        /// For a request that succeeded, whether it was on the send queue.
        IS_SEND: bool = byte(0x1d)[7];
        /// Set while the card owns the entry. The driver sets it at first, and after each reading.
        OWNER: bool = byte(0x1f)[7];
    }
}
