//! Opcodes, and what each says about its packet.

use bareverbs::codes;

codes! {
    /// A transport service: the top three bits of a packet's opcode.
    pub struct Transport(u8) {
        /// Reliable connection.
        RC = 0;
        /// Unreliable connection.
        UC = 1;
        /// Unreliable datagram.
        UD = 3;
        /// Extended reliable connection.
        XRC = 5;
    }

    /// An operation and a place in its message: the low five bits of a packet's opcode.
    pub struct Opcode(u8) {
        /// The first packet of a send.
        SEND_FIRST = 0x00;
        /// A packet inside a send.
        SEND_MIDDLE = 0x01;
        /// The last packet of a send.
        SEND_LAST = 0x02;
        /// The last packet of a send, with an immediate.
        SEND_LAST_IMMEDIATE = 0x03;
        /// A send of one packet.
        SEND_ONLY = 0x04;
        /// A send of one packet, with an immediate.
        SEND_ONLY_IMMEDIATE = 0x05;
        /// The first packet of an RDMA write.
        WRITE_FIRST = 0x06;
        /// A packet inside an RDMA write.
        WRITE_MIDDLE = 0x07;
        /// The last packet of an RDMA write.
        WRITE_LAST = 0x08;
        /// The last packet of an RDMA write, with an immediate.
        WRITE_LAST_IMMEDIATE = 0x09;
        /// An RDMA write of one packet.
        WRITE_ONLY = 0x0a;
        /// An RDMA write of one packet, with an immediate.
        WRITE_ONLY_IMMEDIATE = 0x0b;
        /// An RDMA read.
        READ_REQUEST = 0x0c;
        /// The first packet of what was read.
        READ_RESPONSE_FIRST = 0x0d;
        /// A packet inside what was read.
        READ_RESPONSE_MIDDLE = 0x0e;
        /// The last packet of what was read.
        READ_RESPONSE_LAST = 0x0f;
        /// All that was read, in one packet.
        READ_RESPONSE_ONLY = 0x10;
        /// An acknowledgement or a refusal.
        ACKNOWLEDGE = 0x11;
        /// The value that an atomic found.
        ATOMIC_ACKNOWLEDGE = 0x12;
        /// A compare-and-swap.
        COMPARE_SWAP = 0x13;
        /// A fetch-and-add.
        FETCH_ADD = 0x14;
        /// The last packet of a send, with a key to invalidate.
        SEND_LAST_INVALIDATE = 0x16;
        /// A send of one packet, with a key to invalidate.
        SEND_ONLY_INVALIDATE = 0x17;
    }

    /// What an acknowledgement says.
    pub struct AckKind(u8) {
        /// Every packet up to this one has arrived.
        ACK = 0;
        /// This packet found no receive: try again later.
        RECEIVER_NOT_READY = 1;
        /// This packet is refused.
        NAK = 3;
    }

    /// Why a packet is refused.
    pub struct Nak(u8) {
        /// A later packet arrived in its place.
        SEQUENCE = 0;
        /// It is malformed, too long or not enabled.
        INVALID_REQUEST = 1;
        /// Its key does not allow it.
        ACCESS = 2;
        /// The responder failed through a fault of its own.
        OPERATION = 3;
    }
}

/// What kind of message a packet belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Send,
    Write,
    Read,
    Atomic,
    ReadResponse,
    Acknowledge,
    AtomicAcknowledge,
    Unknown,
}

/// A packet's place in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl Position {
    /// The place of packet `index` among `count`.
    pub(crate) fn of(index: u32, count: u32) -> Self {
        match (index == 0, index + 1 == count) {
            (true, true) => Self::Only,
            (true, false) => Self::First,
            (false, true) => Self::Last,
            (false, false) => Self::Middle,
        }
    }

    pub(crate) fn starts(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub(crate) fn ends(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }

    /// Chooses among the opcodes for a first, a middle, a last and an only packet.
    pub(crate) fn pick(self, opcodes: [Opcode; 4]) -> Opcode {
        opcodes[self as usize]
    }
}

impl Opcode {
    pub(crate) fn family(self) -> Family {
        match self {
            _ if self <= Self::SEND_ONLY_IMMEDIATE || self.invalidates() => Family::Send,
            _ if self <= Self::WRITE_ONLY_IMMEDIATE => Family::Write,
            Self::READ_REQUEST => Family::Read,
            _ if self <= Self::READ_RESPONSE_ONLY => Family::ReadResponse,
            Self::ACKNOWLEDGE => Family::Acknowledge,
            Self::ATOMIC_ACKNOWLEDGE => Family::AtomicAcknowledge,
            Self::COMPARE_SWAP | Self::FETCH_ADD => Family::Atomic,
            _ => Family::Unknown,
        }
    }

    pub(crate) fn position(self) -> Position {
        match self {
            Self::SEND_FIRST | Self::WRITE_FIRST | Self::READ_RESPONSE_FIRST => Position::First,
            Self::SEND_MIDDLE | Self::WRITE_MIDDLE | Self::READ_RESPONSE_MIDDLE => Position::Middle,
            Self::SEND_LAST
            | Self::SEND_LAST_IMMEDIATE
            | Self::SEND_LAST_INVALIDATE
            | Self::WRITE_LAST
            | Self::WRITE_LAST_IMMEDIATE
            | Self::READ_RESPONSE_LAST => Position::Last,
            _ => Position::Only,
        }
    }

    pub(crate) fn is_response(self) -> bool {
        (Self::READ_RESPONSE_FIRST..=Self::ATOMIC_ACKNOWLEDGE).contains(&self)
    }

    pub(crate) fn has_immediate(self) -> bool {
        matches!(
            self,
            Self::SEND_LAST_IMMEDIATE
                | Self::SEND_ONLY_IMMEDIATE
                | Self::WRITE_LAST_IMMEDIATE
                | Self::WRITE_ONLY_IMMEDIATE
        )
    }

    pub(crate) fn invalidates(self) -> bool {
        matches!(self, Self::SEND_LAST_INVALIDATE | Self::SEND_ONLY_INVALIDATE)
    }

    pub(super) fn has_reth(self) -> bool {
        matches!(
            self,
            Self::WRITE_FIRST | Self::WRITE_ONLY | Self::WRITE_ONLY_IMMEDIATE | Self::READ_REQUEST
        )
    }

    pub(super) fn has_aeth(self) -> bool {
        self.is_response() && self != Self::READ_RESPONSE_MIDDLE
    }
}
