//! The codes and segments that all Mellanox families share. Each family's `layout` re-exports them.

use crate::{Lkey, Rkey, codes, layouts};

/// The key that ends a short scatter list. No region may have it.
pub const END_OF_LIST: Lkey = Lkey(0x100);
/// Descriptor sizes count in these bytes, and every segment is a multiple of them.
pub const SEGMENT_SIZE: usize = 16;

codes! {
    /// A queue pair's state.
    pub struct QpState(u8) {
        /// Reset: the card holds nothing for it.
        RESET = 0;
        /// Initialised: receives may be posted.
        INIT = 1;
        /// Ready to receive.
        RTR = 2;
        /// Ready to send.
        RTS = 3;
        /// The send queue has failed.
        SQ_ERROR = 4;
        /// The send queue is drained.
        SQ_DRAINED = 5;
        /// Failed: requests are flushed.
        ERROR = 6;
        /// The send queue is draining.
        SQ_DRAINING = 7;
    }

    /// Where a queue pair stands with its alternate path.
    pub struct MigrationState(u8) {
        /// Both ends are ready to move.
        ARMED = 0;
        /// A new alternate path is loaded.
        REARM = 1;
        /// There is no alternate path.
        MIGRATED = 3;
    }

    /// What a send request does.
    pub struct SendOpcode(u8) {
        /// Nothing.
        NOP = 0x00;
        /// Sends, and invalidates a key at the peer.
        SEND_INVALIDATE = 0x01;
        /// Writes the peer's memory.
        WRITE = 0x08;
        /// Writes, and delivers an immediate.
        WRITE_IMMEDIATE = 0x09;
        /// Sends.
        SEND = 0x0a;
        /// Sends with an immediate.
        SEND_IMMEDIATE = 0x0b;
        /// Sends a large TCP segment in pieces.
        LSO = 0x0e;
        /// Reads the peer's memory.
        READ = 0x10;
        /// Compares and swaps.
        COMPARE_SWAP = 0x11;
        /// Fetches and adds.
        FETCH_ADD = 0x12;
        /// Compares and swaps under masks.
        MASKED_COMPARE_SWAP = 0x14;
        /// Fetches and adds in separate fields.
        MASKED_FETCH_ADD = 0x15;
        /// Binds a memory window.
        BIND = 0x18;
        /// Fills a region that was made for fast registration.
        FAST_REGISTER = 0x19;
        /// Invalidates a local key.
        LOCAL_INVALIDATE = 0x1b;
        /// On mlx5, changes a key: this is how windows are bound and keys invalidated there.
        UMR = 0x25;
    }

    /// Why a request failed.
    pub struct Syndrome(u8) {
        /// The message does not fit.
        LOCAL_LENGTH = 0x01;
        /// The request is malformed.
        LOCAL_QP_OPERATION = 0x02;
        /// A local key or range is wrong.
        LOCAL_PROTECTION = 0x04;
        /// The queue pair had failed.
        FLUSHED = 0x05;
        /// The window could not be bound.
        WINDOW_BIND = 0x06;
        /// The peer's response was not the one due.
        BAD_RESPONSE = 0x10;
        /// A write with an immediate broke the access rules here.
        LOCAL_ACCESS = 0x11;
        /// The peer refused the request as invalid.
        REMOTE_INVALID_REQUEST = 0x12;
        /// The peer refused the key or range.
        REMOTE_ACCESS = 0x13;
        /// The peer could not carry the request out.
        REMOTE_OPERATION = 0x14;
        /// The peer did not answer.
        RETRY_EXCEEDED = 0x15;
        /// The peer had no receive posted.
        RNR_RETRY_EXCEEDED = 0x16;
        /// The sender gave the message up.
        REMOTE_ABORTED = 0x22;
    }
}

codes! {
    /// What an event reports. An event queue's mask has one bit for each, by number.
    pub struct EventType(u8) {
        /// An armed completion queue has an entry.
        COMPLETION = 0x00;
        /// A queue pair moved to its alternate path.
        PATH_MIGRATED = 0x01;
        /// A queue pair got its first packet before it was ready to send.
        ESTABLISHED = 0x02;
        /// A send queue has drained.
        SQ_DRAINED = 0x03;
        /// A completion queue overran, or could not be written.
        CQ_ERROR = 0x04;
        /// A queue pair failed in a way that no completion can report.
        QP_FATAL = 0x05;
        /// A queue pair could not move to its alternate path.
        PATH_MIGRATION_FAILED = 0x07;
        /// The card failed.
        DEVICE_FATAL = 0x08;
        /// A port went down or became active.
        PORT_CHANGE = 0x09;
        /// A firmware command ended.
        COMMAND = 0x0a;
        /// On mlx5, the firmware wants more pages, or has some to give back.
        PAGE_REQUEST = 0x0b;
        /// The card's memory had an error.
        ECC_DETECTED = 0x0e;
        /// An event queue overran.
        EQ_OVERFLOW = 0x0f;
        /// A peer sent a queue pair an invalid request.
        QP_INVALID_REQUEST = 0x10;
        /// A peer broke a queue pair's access rules.
        QP_ACCESS_ERROR = 0x11;
        /// A shared receive queue failed.
        SRQ_FATAL = 0x12;
        /// A failed queue pair will take nothing more from its shared receive queue.
        LAST_WQE = 0x13;
        /// A shared receive queue fell below its limit.
        SRQ_LIMIT = 0x14;
    }

    /// What happened to a port.
    pub struct PortChange(u8) {
        /// It is no longer active.
        DOWN = 1;
        /// It is active.
        ACTIVE = 4;
        /// On mlx5, it has a link and waits for a subnet manager.
        INITIALIZED = 5;
        /// On mlx5, its LID changed.
        LID = 6;
        /// On mlx5, its P_Key table changed.
        PKEYS = 7;
        /// On mlx5, its GID table changed.
        GUIDS = 8;
        /// On mlx5, the subnet manager asks that groups be joined again.
        REREGISTER = 9;
    }

    /// What happened to a completion queue.
    pub struct CqErrorSyndrome(u8) {
        /// It was full.
        OVERRUN = 1;
        /// Its memory could not be reached.
        ACCESS = 2;
    }
}

layouts! {
    /// Which of a transition's optional attributes are given. It starts the transition's mailbox.
    pub struct OptionalMask[4, Big] {
        /// The alternate path.
        ALTERNATE_PATH: bool = word(0x00)[0];
        /// Whether the peer may read.
        REMOTE_READ: bool = word(0x00)[1];
        /// Whether the peer may use atomics.
        REMOTE_ATOMIC: bool = word(0x00)[2];
        /// Whether the peer may write.
        REMOTE_WRITE: bool = word(0x00)[3];
        /// The partition key's index.
        PKEY_INDEX: bool = word(0x00)[4];
        /// The Q_Key.
        QKEY: bool = word(0x00)[5];
        /// How long a peer waits when no receive is posted.
        RNR_TIMER: bool = word(0x00)[6];
        /// The primary path.
        PRIMARY_PATH: bool = word(0x00)[7];
        /// How many reads and atomics may be outstanding.
        INITIATOR_DEPTH: bool = word(0x00)[8];
        /// How many reads and atomics the peer may have outstanding.
        RESPONDER_DEPTH: bool = word(0x00)[9];
        /// The migration state.
        MIGRATION: bool = word(0x00)[10];
        /// On mthca, the port.
        PORT: bool = word(0x00)[11];
        /// The retry count.
        RETRY_COUNT: bool = word(0x00)[12];
        /// The retry count for a peer with no receive posted. On mthca, only the alternate path's.
        RNR_RETRY: bool = word(0x00)[13];
        /// The acknowledgement timeout.
        ACK_TIMEOUT: bool = word(0x00)[14];
        /// On mthca, the primary path's retry count for a peer with no receive posted.
        PRIMARY_RNR_RETRY: bool = word(0x00)[15];
        /// The scheduling queue, which on mlx4 holds the port and service level. On mlx5, the port.
        SCHEDULE_QUEUE: bool = word(0x00)[16];
        /// On mlx4, the counter set.
        COUNTER_INDEX: bool = word(0x00)[20];
    }

    /// One piece of a gather or scatter list.
    pub struct DataSegment[16, Big] {
        /// The length. Zero stands for 2 GiB, and bit 31 marks an [`InlineSegment`] instead.
        BYTE_COUNT: u32 = word(0x00);
        /// The region's key.
        LKEY: Lkey = word(0x04);
        /// The address within the region.
        ADDRESS: u64 = quad(0x08);
    }

    /// The head of data inside a descriptor. The next segment starts at a multiple of 16 bytes.
    pub struct InlineSegment[4, Big] {
        /// Always set.
        INLINE: bool = word(0x00)[31];
        /// How many bytes follow.
        LENGTH: u32 = word(0x00)[30:0];
    }

    /// The peer's memory, for a write, read or atomic.
    pub struct RemoteSegment[16, Big] {
        /// The address within the peer's region.
        ADDRESS: u64 = quad(0x00);
        /// The region's key.
        RKEY: Rkey = word(0x08);
    }

    /// The operands of an atomic.
    pub struct AtomicSegment[16, Big] {
        /// What is stored or added.
        SWAP_ADD: u64 = quad(0x00);
        /// What is compared.
        COMPARE: u64 = quad(0x08);
    }
}
