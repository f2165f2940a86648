//! A queue pair's context.

use super::{MigrationState, OptionalMask, QpState, ServiceType};
use crate::{Gid, Lid, Lkey, Psn, Qpn, Srqn, layouts};

/// The operation modifier of `TO_RST_QP` that writes the old context to the output mailbox.
pub const RESET_WITH_OUTPUT: u8 = 2;
/// The operation modifier of `TO_RST_QP` that takes no mailbox.
pub const RESET_WITHOUT_MAILBOX: u8 = 3;
/// The operation modifier of `CONF_SPECIAL_QP` for QP0. The input modifier is the even number of
/// port 1's queue pair, which port 2's follows, or zero for none.
pub const SPECIAL_QP0: u8 = 0;
/// The same for QP1.
pub const SPECIAL_QP1: u8 = 1;
/// The size of an entry that remembers a peer's read or atomic.
pub const RDB_ENTRY: usize = 32;

layouts! {
    /// A route to the peer.
    pub struct Path[0x20, Big] {
        /// The port, from 1.
        PORT: u8 = word(0x00)[25:24];
        /// The partition key's index.
        PKEY_INDEX: u8 = word(0x00)[6:0];
        /// The retries when the peer has no receive posted. Seven is for ever.
        RNR_RETRY: u8 = byte(0x04)[7:5];
        /// Adds a global route header.
        HAS_GRH: bool = byte(0x05)[7];
        /// The low bits of the source LID.
        PATH_BITS: u8 = byte(0x05)[6:0];
        /// The destination port.
        DLID: Lid = half(0x06);
        /// The wait for an acknowledgement: 4.096 µs times two to this power, or for ever if zero.
        ACK_TIMEOUT: u8 = byte(0x08)[7:3];
        /// The source GID's index in its port's table.
        GID_INDEX: u8 = byte(0x09);
        /// The static rate, as in an address vector.
        STATIC_RATE: u8 = byte(0x0a)[3:0];
        /// The hop limit.
        HOP_LIMIT: u8 = byte(0x0b);
        /// The service level.
        SL: u8 = word(0x0c)[31:28];
        /// The traffic class.
        TRAFFIC_CLASS: u8 = word(0x0c)[27:20];
        /// The flow label.
        FLOW_LABEL: u32 = word(0x0c)[19:0];
        /// The destination GID.
        DGID: Gid = bytes(0x10);
    }

    /// A queue pair. Each transition reads only its own fields and those that its mask names.
    /// Tavor is told no ring's size or place: it goes by doorbells and links.
    pub struct QpContext[0x100, Big] {
        /// The state.
        STATE: QpState = word(0x00)[31:28];
        /// The transport.
        SERVICE: ServiceType = word(0x00)[18:16];
        /// Where it stands with its alternate path.
        MIGRATION: MigrationState = word(0x00)[12:11];
        /// Linux always sets it.
        DESCRIPTOR_EVENTS: bool = word(0x00)[8];
        /// On Tavor, the scheduling queue.
        TAVOR_SCHEDULE: u8 = word(0x04)[3:0];
        /// InfiniBand's code for the path MTU, at most that for 2048 bytes.
        MTU: u8 = byte(0x08)[7:5];
        /// Log2 of the longest message.
        LOG_MAX_MESSAGE: u8 = byte(0x08)[4:0];
        /// On Arbel, log2 of the number of receive WQEs.
        LOG_RQ_SIZE: u8 = byte(0x09)[7:3];
        /// On Arbel, log2 of their size, less 4.
        LOG_RQ_STRIDE: u8 = byte(0x09)[2:0];
        /// On Arbel, log2 of the number of send WQEs.
        LOG_SQ_SIZE: u8 = byte(0x0a)[7:3];
        /// On Arbel, log2 of their size, less 4.
        LOG_SQ_STRIDE: u8 = byte(0x0a)[2:0];
        /// On Arbel, the scheduling queue.
        ARBEL_SCHEDULE: u8 = byte(0x0b)[3:0];
        /// The doorbell page that may ring it.
        UAR: u32 = word(0x0c)[23:0];
        /// Its own number.
        QPN: Qpn = word(0x10)[23:0];
        /// The peer's.
        REMOTE_QPN: Qpn = word(0x14)[23:0];
        /// The route in use.
        PRIMARY_PATH: Path = bytes(0x20);
        /// The route to migrate to.
        ALTERNATE_PATH: Path = bytes(0x40);
        /// The protection domain, which is also that of the buffer's region.
        PD: u32 = word(0x64)[23:0];
        /// The upper half of every WQE's address in that region.
        WQE_BASE_HIGH: u32 = word(0x68);
        /// That region's key.
        WQE_LKEY: Lkey = word(0x6c);
        /// Log2 of the packets between requests for an acknowledgement. Linux gives 10.
        ACK_FREQUENCY: u8 = word(0x70)[31:28];
        /// Log2 of the packets in flight. Linux gives 9.
        FLIGHT_LIMIT: u8 = word(0x70)[27:24];
        /// Log2 of the reads and atomics that may be outstanding.
        LOG_INITIATOR_DEPTH: u8 = word(0x70)[23:21];
        /// The retries after a timeout.
        RETRY_COUNT: u8 = word(0x70)[18:16];
        /// It may send reads.
        SEND_READS: bool = word(0x70)[15];
        /// It may send writes.
        SEND_WRITES: bool = word(0x70)[14];
        /// It may send atomics.
        SEND_ATOMICS: bool = word(0x70)[13];
        /// The peer's credit counts are ignored.
        IGNORE_CREDITS: bool = word(0x70)[4];
        /// Every send request gives a completion.
        SIGNAL_SENDS: bool = word(0x70)[3];
        /// The next packet to send.
        SEND_PSN: Psn = word(0x78)[23:0];
        /// The send queue's completion queue.
        SEND_CQN: u32 = word(0x7c)[23:0];
        /// On Arbel, the send queue's offset in the buffer.
        SEND_OFFSET: u32 = word(0x80);
        /// On Arbel, the index of the send queue's doorbell record.
        SEND_RECORD: u32 = word(0x84);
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
        /// Every receive gives a completion.
        SIGNAL_RECEIVES: bool = word(0x90)[3];
        /// InfiniBand's code for the peer's wait when no receive is posted.
        RNR_TIMER: u8 = word(0x94)[28:24];
        /// The next packet expected.
        RECEIVE_PSN: Psn = word(0x94)[23:0];
        /// The lower half of the address, in context memory, of its own [`RDB_ENTRY`]s.
        RDB_ADDRESS: u32 = word(0x98);
        /// The receive queue's completion queue.
        RECEIVE_CQN: u32 = word(0x9c)[23:0];
        /// On Arbel, the receive queue's offset in the buffer.
        RECEIVE_OFFSET: u32 = word(0xa0);
        /// On Arbel, the index of the receive queue's doorbell record.
        RECEIVE_RECORD: u32 = word(0xa4);
        /// The Q_Key.
        QKEY: u32 = word(0xa8);
        /// Receives come from a shared queue.
        HAS_SRQ: bool = word(0xac)[24];
        /// That queue.
        SRQN: Srqn = word(0xac)[23:0];
        /// How many messages have been received.
        MSN: u32 = word(0xb0)[23:0];
        /// On Arbel, how many receive WQEs the card has taken.
        RQ_COUNTER: u16 = half(0xb4);
        /// On Arbel, how many send WQEs the card has taken.
        SQ_COUNTER: u16 = half(0xb6);
    }

    /// The mailbox of a transition, and of `QUERY_QP`.
    pub struct QpMailbox[0x200, Big] {
        /// Which optional attributes are given.
        OPTIONAL: OptionalMask = bytes(0x00);
        /// The attributes.
        CONTEXT: QpContext = bytes(0x08);
    }
}
