//! The contexts of keys and of all queues but queue pairs, and the commands that carry them.
//!
//! A page size is given as its logarithm less 12, but for a key's. The pages follow at
//! [`PAGE_LIST`](super::PAGE_LIST).

use super::CommandHead;
use crate::{Qpn, codes, layouts};

/// The [`KeyContext::QPN`] of a key that any queue pair may use.
pub const ANY_QP: Qpn = Qpn(0xff_ffff);
/// The user index of a queue whose CQEs are of version 0.
pub const NO_USER_INDEX: u32 = 0xff_ffff;
/// The modifier of `MODIFY_CQ` that moves the queue to another ring.
pub const RESIZE_CQ: u16 = 1;
/// That command's argument, which names the ring's size, its offset and its page size.
pub const RESIZE_FIELDS: u32 = 7;
/// The modifier of `ARM_XRC_SRQ`, whose argument is the limit.
pub const ARM_XRC_SRQ: u16 = 1;

codes! {
    /// How a key finds its memory.
    pub struct KeyMode(u8) {
        /// Its addresses are those of the bus.
        PHYSICAL = 0;
        /// By a list of pages (MTT).
        PAGES = 1;
        /// By a list of [`DataSegment`](super::DataSegment)s, which name other keys (KLM).
        KEYS = 2;
    }

    /// The state of a shared receive queue, or of an Ethernet work queue.
    pub struct QueueState(u8) {
        /// It does nothing yet.
        RESET = 0;
        /// It works.
        READY = 1;
        /// It has failed.
        ERROR = 3;
    }
}

layouts! {
    /// A region or a window. Its key is its number, and below that its [`VARIANT`](Self::VARIANT).
    pub struct KeyContext[0x40, Big] {
        /// It covers nothing, and waits for a UMR.
        FREE: bool = word(0x00)[30];
        /// A UMR may change it.
        UMR: bool = word(0x00)[15];
        /// Peers may use atomics.
        REMOTE_ATOMIC: bool = word(0x00)[14];
        /// Peers may write.
        REMOTE_WRITE: bool = word(0x00)[13];
        /// Peers may read.
        REMOTE_READ: bool = word(0x00)[12];
        /// The card may write.
        LOCAL_WRITE: bool = word(0x00)[11];
        /// The card may read.
        LOCAL_READ: bool = word(0x00)[10];
        /// How it finds its memory.
        MODE: KeyMode = word(0x00)[9:8];
        /// The one queue pair that may use it, or [`ANY_QP`].
        QPN: Qpn = word(0x04)[31:8];
        /// The key's low byte.
        VARIANT: u8 = byte(0x07);
        /// It covers every address.
        WHOLE_SPACE: bool = word(0x0c)[31];
        /// A peer may invalidate it.
        REMOTE_INVALIDATE: bool = word(0x0c)[24];
        /// Its protection domain.
        PD: u32 = word(0x0c)[23:0];
        /// Its first address.
        START: u64 = quad(0x10);
        /// Its size.
        LENGTH: u64 = quad(0x18);
        /// The room for its list, in units of 16 bytes.
        LIST_UNITS: u32 = word(0x34);
        /// Log2 of its page size.
        PAGE_SHIFT: u8 = word(0x38)[5:0];
    }

    /// `CREATE_MKEY`, and what `QUERY_MKEY` returns.
    pub struct CreateKey[0x110, Big] {
        /// The command, or its reply's status.
        HEAD: CommandHead = bytes(0x00);
        /// The low two bits of each page say whether it may be read and written.
        PAGE_RIGHTS: bool = word(0x0c)[31];
        /// The key.
        CONTEXT: KeyContext = bytes(0x10);
        /// How much of its list follows, in units of 16 bytes.
        LIST_UNITS: u32 = word(0x60);
    }

    /// An event queue.
    pub struct EqContext[0x40, Big] {
        /// The card writes on when it is full.
        IGNORE_OVERRUN: bool = word(0x00)[17];
        /// Where its ring starts, in 64ths of a page.
        PAGE_OFFSET: u8 = word(0x08)[11:6];
        /// Log2 of its entries.
        LOG_SIZE: u8 = word(0x0c)[28:24];
        /// The page of its doorbell.
        UAR: u32 = word(0x0c)[23:0];
        /// Its MSI-X vector.
        VECTOR: u16 = word(0x14)[11:0];
        /// The size of its pages.
        LOG_PAGE_SIZE: u8 = word(0x18)[28:24];
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x28)[23:0];
        /// How many have been written.
        PRODUCER: u32 = word(0x2c)[23:0];
    }

    /// `CREATE_EQ`, and what `QUERY_EQ` returns.
    pub struct CreateEq[0x110, Big] {
        /// The command, or its reply's status.
        HEAD: CommandHead = bytes(0x00);
        /// The queue.
        CONTEXT: EqContext = bytes(0x10);
        /// One bit for each [`EventType`](super::EventType) that it gets. Completion queues name
        /// theirs instead.
        EVENTS: u64 = quad(0x58);
    }

    /// A completion queue.
    pub struct CqContext[0x40, Big] {
        /// Zero, or 9 after an overrun and 10 after a failed write.
        STATUS: u8 = word(0x00)[31:28];
        /// 0 for entries of 64 bytes, and 1 or 2 for 128.
        ENTRY_SIZE: u8 = word(0x00)[23:21];
        /// Every CQE goes to the first entry.
        COLLAPSED: bool = word(0x00)[20];
        /// The card writes on when it is full.
        IGNORE_OVERRUN: bool = word(0x00)[17];
        /// Where its ring starts, in 64ths of a page.
        PAGE_OFFSET: u8 = word(0x08)[11:6];
        /// Log2 of its entries.
        LOG_SIZE: u8 = word(0x0c)[28:24];
        /// The page of its doorbell.
        UAR: u32 = word(0x0c)[23:0];
        /// How many microseconds an event may be delayed.
        PERIOD: u16 = word(0x10)[27:16];
        /// For how many CQEs it may be.
        COUNT: u16 = half(0x12);
        /// Where its events go.
        EQN: u32 = word(0x14);
        /// The size of its pages.
        LOG_PAGE_SIZE: u8 = word(0x18)[28:24];
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x28)[23:0];
        /// How many have been written.
        PRODUCER: u32 = word(0x2c)[23:0];
        /// The bus address of its doorbell record.
        RECORD: u64 = quad(0x38);
    }

    /// `CREATE_CQ` and `MODIFY_CQ`, and what `QUERY_CQ` returns.
    pub struct CreateCq[0x110, Big] {
        /// The command, or its reply's status.
        HEAD: CommandHead = bytes(0x00);
        /// The queue.
        CONTEXT: CqContext = bytes(0x10);
    }

    /// The ring of a shared receive queue, or of an Ethernet work queue.
    pub struct WorkQueueContext[0x40, Big] {
        /// Its WQEs are taken in order. Otherwise each links to the next.
        CYCLIC: bool = word(0x00)[28];
        /// Where it starts, in 64ths of a page.
        PAGE_OFFSET: u8 = word(0x04)[20:16];
        /// An event comes when fewer WQEs than this are left.
        LIMIT: u16 = half(0x06);
        /// Its protection domain.
        PD: u32 = word(0x08)[23:0];
        /// For sends, the page of its doorbell.
        UAR: u32 = word(0x0c)[23:0];
        /// The bus address of its doorbell record.
        RECORD: u64 = quad(0x10);
        /// Log2 of the bytes in an entry.
        LOG_STRIDE: u8 = word(0x20)[19:16];
        /// The size of its pages.
        LOG_PAGE_SIZE: u8 = word(0x20)[12:8];
        /// Log2 of its entries.
        LOG_SIZE: u8 = word(0x20)[4:0];
    }

    /// The commands that create and modify an RMP, an SQ or an RQ, and what their queries return.
    pub struct CreateQueue[0x110, Big] {
        /// The command, or its reply's status.
        HEAD: CommandHead = bytes(0x00);
        /// `MODIFY_RMP` sets the limit.
        SET_LIMIT: bool = word(0x14)[0];
        /// An RQ leaves VLAN tags in their frames. On an SQ, this bit has a failure flush the rest.
        KEEP_VLAN: bool = word(0x20)[28];
        /// For an SQ, which headers are in each WQE: 1 for Ethernet's.
        INLINE_MODE: u8 = word(0x20)[26:24];
        /// The state that it gets.
        STATE: QueueState = word(0x20)[23:20];
        /// What an SQ's or an RQ's CQEs carry.
        USER_INDEX: u32 = word(0x24)[23:0];
        /// Where an SQ or an RQ completes.
        CQN: u32 = word(0x28)[23:0];
        /// For an SQ, 1 if it has a TIS.
        SOURCES: u16 = half(0x40);
        /// That TIS.
        TIS: u32 = word(0x4c)[23:0];
        /// Its ring.
        RING: WorkQueueContext = bytes(0x50);
    }

    /// A shared receive queue for XRC.
    pub struct XrcSrqContext[0x40, Big] {
        /// Zero, or 1 once it has failed.
        STATE: u8 = word(0x00)[31:28];
        /// Log2 of its entries.
        LOG_SIZE: u8 = word(0x00)[27:24];
        /// Log2 of the bytes in one, less 4.
        LOG_STRIDE: u8 = word(0x04)[26:24];
        /// Its XRC domain.
        XRCD: u32 = word(0x04)[23:0];
        /// Where its ring starts, in 64ths of a page.
        PAGE_OFFSET: u8 = word(0x08)[31:26];
        /// Where it completes.
        CQN: u32 = word(0x08)[23:0];
        /// The size of its pages.
        LOG_PAGE_SIZE: u8 = word(0x10)[29:24];
        /// What its CQEs of version 1 carry.
        USER_INDEX: u32 = word(0x10)[23:0];
        /// Its protection domain.
        PD: u32 = word(0x18)[23:0];
        /// An event comes when fewer WQEs than this are left.
        LIMIT: u16 = half(0x1c);
        /// The bus address of its doorbell record.
        RECORD: u64 = quad(0x28);
    }

    /// `CREATE_XRC_SRQ`, and what `QUERY_XRC_SRQ` returns.
    pub struct CreateXrcSrq[0x110, Big] {
        /// The command, or its reply's status.
        HEAD: CommandHead = bytes(0x00);
        /// The queue.
        CONTEXT: XrcSrqContext = bytes(0x10);
    }
}
