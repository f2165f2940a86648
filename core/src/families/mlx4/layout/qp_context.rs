//! A queue pair's context.

use super::{MigrationState, OptionalMask, QpState, RoceMode, ServiceType};
use crate::{Gid, Lid, Psn, Qpn, Srqn, layouts};

/// The operation modifier of `TO_RST_QP`, which takes no mailbox.
pub const RESET_WITHOUT_MAILBOX: u8 = 2;
/// The special queue pairs start at a multiple of this: QP0 of ports 1 and 2, then QP1 of each.
pub const SPECIAL_QP_ALIGN: u32 = 8;
/// The [`Path::SCHEDULE`] of QP0.
pub const SCHEDULE_QP0: u8 = 0x3f;
/// The [`Path::SCHEDULE`] of the others, before their port and service level are set in it.
pub const SCHEDULE_DEFAULT: u8 = 0x83;
/// The [`Path::COUNTER`] that counts nothing, on a card without counter sets.
pub const NO_COUNTER: u8 = 0xff;

layouts! {
    /// A route to the peer.
    pub struct Path[0x2c, Big] {
        /// Keeps packets inside the card.
        FORCE_LOOPBACK: bool = byte(0x00)[7];
        /// On Ethernet, adds a VLAN tag.
        HAS_VLAN: bool = byte(0x00)[6];
        /// The partition key's index.
        PKEY_INDEX: u8 = byte(0x03)[6:0];
        /// The counter set.
        COUNTER: u8 = byte(0x04);
        /// Adds a global route header.
        HAS_GRH: bool = byte(0x05)[7];
        /// The low bits of the source LID. On Ethernet, the source's index in the MAC table.
        PATH_BITS: u8 = byte(0x05)[6:0];
        /// The destination port.
        DLID: Lid = half(0x06);
        /// The wait for an acknowledgement: 4.096 µs times two to this power, or for ever if zero.
        ACK_TIMEOUT: u8 = byte(0x08)[7:3];
        /// The link is Ethernet.
        ETHERNET: bool = byte(0x08)[0];
        /// The source GID's index.
        GID_INDEX: u8 = byte(0x09)[6:0];
        /// The static rate, as in an address vector.
        STATIC_RATE: u8 = byte(0x0a);
        /// The hop limit.
        HOP_LIMIT: u8 = byte(0x0b);
        /// The traffic class.
        TRAFFIC_CLASS: u8 = word(0x0c)[27:20];
        /// The flow label.
        FLOW_LABEL: u32 = word(0x0c)[19:0];
        /// The destination GID.
        DGID: Gid = bytes(0x10);
        /// The scheduling queue, which holds the next two fields.
        SCHEDULE: u8 = byte(0x20);
        /// The port, from 0.
        PORT_INDEX: u8 = byte(0x20)[6];
        /// The service level. On Ethernet its top three bits are the priority.
        SL: u8 = byte(0x20)[5:2];
        /// On Ethernet, the index in the VLAN table.
        VLAN_INDEX: u8 = byte(0x21)[6:0];
        /// On Ethernet, the priority is that of each request, as QP1 needs.
        PRIORITY_OF_WQE: bool = byte(0x22)[7];
        /// On Ethernet, the priority is the path's.
        FORCE_PRIORITY: bool = byte(0x22)[6];
        /// On Ethernet, the VLAN is the path's.
        FORCE_VLAN: bool = byte(0x22)[3];
        /// On Ethernet, the destination.
        MAC: [u8; 6] = bytes(0x26);
    }

    /// A queue pair. Each transition reads only its own fields and those that its mask names.
    pub struct QpContext[0xf8, Big] {
        /// The state.
        STATE: QpState = word(0x00)[31:28];
        /// The transport.
        SERVICE: ServiceType = word(0x00)[23:16];
        /// It has no queues, and spreads the frames that it is given over other queue pairs.
        SPREADS: bool = word(0x00)[13];
        /// Where it stands with its alternate path.
        MIGRATION: MigrationState = word(0x00)[12:11];
        /// The protection domain.
        PD: u32 = word(0x04)[23:0];
        /// InfiniBand's code for the path MTU.
        MTU: u8 = byte(0x08)[7:5];
        /// Log2 of the longest message.
        LOG_MAX_MESSAGE: u8 = byte(0x08)[4:0];
        /// Log2 of the number of receive WQEs.
        LOG_RQ_SIZE: u8 = byte(0x09)[6:3];
        /// Log2 of their size, less 4.
        LOG_RQ_STRIDE: u8 = byte(0x09)[2:0];
        /// The card does not read ahead, so the send queue needs no headroom.
        NO_PREFETCH: bool = byte(0x0a)[7];
        /// Log2 of the number of send WQEs.
        LOG_SQ_SIZE: u8 = byte(0x0a)[6:3];
        /// Log2 of their size, less 4. The queue with the larger comes first; on a tie, this one.
        LOG_SQ_STRIDE: u8 = byte(0x0a)[2:0];
        /// On Ethernet, its version of RoCE.
        ROCE_MODE: RoceMode = byte(0x0b)[7:6];
        /// Requests may use the reserved key.
        RESERVED_LKEY: bool = byte(0x0b)[4];
        /// The doorbell page that may ring it.
        UAR: u32 = word(0x0c)[23:0];
        /// Its own number.
        QPN: Qpn = word(0x10)[23:0];
        /// The peer's.
        REMOTE_QPN: Qpn = word(0x14)[23:0];
        /// The route in use.
        PRIMARY_PATH: Path = bytes(0x18);
        /// With `SPREADS`, the queue pair for frames that have no hash.
        DEFAULT_QPN: Qpn = word(0x40)[23:0];
        /// The route to migrate to.
        ALTERNATE_PATH: Path = bytes(0x44);
        /// Log2 of the packets between requests for an acknowledgement.
        ACK_FREQUENCY: u8 = word(0x70)[31:28];
        /// Log2 of the reads and atomics that may be outstanding.
        LOG_INITIATOR_DEPTH: u8 = word(0x70)[23:21];
        /// The retries after a timeout.
        RETRY_COUNT: u8 = word(0x70)[18:16];
        /// The retries when the peer has no receive posted. Seven is for ever.
        RNR_RETRY: u8 = word(0x70)[15:13];
        /// Requests may register memory.
        FAST_REGISTER: bool = word(0x70)[11];
        /// The next packet to send.
        SEND_PSN: Psn = word(0x78)[23:0];
        /// The send queue's completion queue.
        SEND_CQN: u32 = word(0x7c)[23:0];
        /// With RoCE v2, the UDP source port.
        UDP_PORT: u16 = half(0x80);
        /// The last packet that the peer acknowledged.
        LAST_ACKED_PSN: Psn = word(0x88)[23:0];
        /// Log2 of the reads and atomics that the peer may have outstanding.
        LOG_RESPONDER_DEPTH: u8 = word(0x90)[23:21];
        /// The peer may read.
        REMOTE_READ: bool = word(0x90)[15];
        /// The peer may write.
        REMOTE_WRITE: bool = word(0x90)[14];
        /// The peer may use atomics.
        REMOTE_ATOMIC: bool = word(0x90)[13];
        /// Acknowledgements carry no credit count, as with a shared receive queue.
        NO_CREDITS: bool = word(0x90)[4];
        /// InfiniBand's code for the peer's wait when no receive is posted.
        RNR_TIMER: u8 = word(0x94)[28:24];
        /// The next packet expected.
        RECEIVE_PSN: Psn = word(0x94)[23:0];
        /// For an XRC receiver, its domain.
        XRCD: u16 = word(0x98)[15:0];
        /// The receive queue's completion queue.
        RECEIVE_CQN: u32 = word(0x9c)[23:0];
        /// The bus address of the receive queue's doorbell record.
        RECORD: u64 = quad(0xa0);
        /// The Q_Key.
        QKEY: u32 = word(0xa8);
        /// Receives come from a shared queue.
        HAS_SRQ: bool = word(0xac)[24];
        /// That queue.
        SRQN: Srqn = word(0xac)[23:0];
        /// How many messages have been received.
        MSN: u32 = word(0xb0)[23:0];
        /// How many receive WQEs the card has taken.
        RQ_COUNTER: u16 = half(0xb4);
        /// How many send WQEs the card has taken.
        SQ_COUNTER: u16 = half(0xb6);
        /// Received frames keep their VLAN tags.
        KEEP_VLAN: bool = word(0xc0)[30];
        /// Short messages are delivered inside their receive WQE.
        INLINE_RECEIVE: bool = word(0xc0)[25];
        /// Log2 of the buffer's page size, less 12.
        LOG_PAGE_SIZE: u8 = byte(0xc8);
        /// The buffer's page list, in bytes from the start of the translation table.
        MTT_OFFSET: u64 = quad(0xc8)[39:0];
    }

    /// The mailbox of a transition, and of `QUERY_QP`.
    pub struct QpMailbox[0x100, Big] {
        /// Which optional attributes are given.
        OPTIONAL: OptionalMask = bytes(0x00);
        /// The attributes.
        CONTEXT: QpContext = bytes(0x08);
    }
}
