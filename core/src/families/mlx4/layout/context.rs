//! The contexts of memory keys, event queues, completion queues and shared receive queues.
//!
//! A `MTT_OFFSET` counts bytes from the start of the translation table. A `LOG_PAGE_SIZE` is
//! log2 of the page size, less 12.

use crate::{Qpn, Srqn, codes, layouts};

/// A key is its entry's [`Mpt::KEY`] rotated left by this many bits.
pub const KEY_ROTATION: u32 = 8;
/// The operation modifier of `SW2HW_CQ` that says that the driver has marked the entries itself.
pub const CQ_ALREADY_MARKED: u8 = 1;
/// The operation modifier of `MODIFY_CQ` that moves the queue to a new ring.
pub const MODIFY_CQ_RESIZE: u8 = 0;
/// The operation modifier of `MODIFY_CQ` that sets its moderation.
pub const MODIFY_CQ_MODERATION: u8 = 1;

codes! {
    /// Who owns a memory key's entry.
    pub struct MptStatus(u8) {
        /// The card, and the key is valid.
        VALID = 0x0;
        /// The card, and the key awaits a bind or a fast registration.
        FREE = 0x3;
        /// The driver. `SW2HW_MPT` makes such an entry valid.
        SOFTWARE = 0xf;
    }

    /// Whether an event queue's next entry interrupts.
    pub struct EqState(u8) {
        /// It does.
        ARMED = 0x9;
        /// It does not, until the doorbell arms the queue.
        FIRED = 0xa;
        /// Every entry does.
        ALWAYS_ARMED = 0xb;
    }
}

layouts! {
    /// A region or window in the memory protection table.
    pub struct Mpt[0x40, Big] {
        /// Who owns the entry.
        STATUS: MptStatus = word(0x00)[31:28];
        /// Set in every region.
        MEMORY_IO: bool = word(0x00)[17];
        /// Windows may be bound to it.
        BIND: bool = word(0x00)[15];
        /// A peer may use atomics.
        REMOTE_ATOMIC: bool = word(0x00)[14];
        /// A peer may write.
        REMOTE_WRITE: bool = word(0x00)[13];
        /// A peer may read.
        REMOTE_READ: bool = word(0x00)[12];
        /// The card may write.
        LOCAL_WRITE: bool = word(0x00)[11];
        /// The card may read.
        LOCAL_READ: bool = word(0x00)[10];
        /// Addresses are bus addresses, and there is no page list.
        PHYSICAL: bool = word(0x00)[9];
        /// A region, not a window.
        REGION: bool = word(0x00)[8];
        /// The queue pair that a window of type 2 is bound to.
        QPN: Qpn = word(0x04)[31:8];
        /// The window is of type 2.
        BOUND_TO_QP: bool = word(0x04)[7];
        /// The key before rotation: the entry's index, with spare bits above it.
        KEY: u32 = word(0x08);
        /// A fast registration may grant remote access.
        REMOTE_ACCESS: bool = word(0x0c)[28];
        /// The region is for fast registration.
        FAST_REGISTER: bool = word(0x0c)[27];
        /// The key may be invalidated: 3 for both locally and by a peer.
        INVALIDATE: u8 = word(0x0c)[25:24];
        /// The protection domain.
        PD: u32 = word(0x0c)[23:0];
        /// The first address. Its offset in a page is the region's offset in its first page.
        START: u64 = quad(0x10);
        /// The length.
        LENGTH: u64 = quad(0x18);
        /// For a bound window, its region's key before rotation.
        REGION_KEY: u32 = word(0x20);
        /// For a region, how many windows are bound to it.
        WINDOWS: u32 = word(0x24);
        /// The page list.
        MTT_OFFSET: u64 = quad(0x2c);
        /// For fast registration, the room in the page list.
        MTT_COUNT: u32 = word(0x34);
        /// Log2 of the page size.
        PAGE_SHIFT: u32 = word(0x38);
        /// The card's own note of where a window starts.
        FIRST_BYTE_OFFSET: u32 = word(0x3c);
    }

    /// An event queue.
    pub struct EqContext[0x40, Big] {
        /// Zero unless the queue has failed.
        STATUS: u8 = word(0x00)[31:28];
        /// A full queue is overwritten.
        IGNORE_OVERRUN: bool = word(0x00)[17];
        /// Whether the next entry interrupts.
        STATE: EqState = word(0x00)[11:8];
        /// Where the ring starts in its first page.
        PAGE_OFFSET: u16 = half(0x0a);
        /// Log2 of the number of entries.
        LOG_SIZE: u8 = byte(0x0c);
        /// The MSI-X vector.
        VECTOR: u8 = byte(0x17);
        /// The ring's page size.
        LOG_PAGE_SIZE: u8 = byte(0x18);
        /// The ring's page list.
        MTT_OFFSET: u64 = quad(0x18)[39:0];
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x28)[23:0];
        /// How many have been written.
        PRODUCER: u32 = word(0x2c)[23:0];
    }

    /// A completion queue.
    pub struct CqContext[0x40, Big] {
        /// Zero unless the queue has failed: 9 for an overrun, 10 for a failed write.
        STATUS: u8 = word(0x00)[31:28];
        /// Entries carry a timestamp.
        TIMESTAMPS: bool = word(0x00)[19];
        /// Every entry goes to the first slot.
        COLLAPSED: bool = word(0x00)[18];
        /// A full queue is overwritten.
        IGNORE_OVERRUN: bool = word(0x00)[17];
        /// Where the ring starts in its first page.
        PAGE_OFFSET: u16 = half(0x0a);
        /// Log2 of the number of entries.
        LOG_SIZE: u8 = word(0x0c)[28:24];
        /// The doorbell page that may arm it.
        UAR: u32 = word(0x0c)[23:0];
        /// Moderation: the longest wait for an event, in microseconds.
        PERIOD: u16 = half(0x10);
        /// Moderation: the entries that end the wait.
        MAX_COUNT: u16 = half(0x12);
        /// The event queue for its completion events.
        EQN: u8 = byte(0x17);
        /// The ring's page size.
        LOG_PAGE_SIZE: u8 = byte(0x18);
        /// The ring's page list.
        MTT_OFFSET: u64 = quad(0x18)[39:0];
        /// The producer index at the last event.
        LAST_NOTIFIED: u32 = word(0x20)[23:0];
        /// The producer index after the last solicited entry.
        LAST_SOLICITED: u32 = word(0x24)[23:0];
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x28)[23:0];
        /// How many have been written.
        PRODUCER: u32 = word(0x2c)[23:0];
        /// The bus address of its doorbell record.
        RECORD: u64 = quad(0x38);
    }

    /// A shared receive queue.
    pub struct SrqContext[0x30, Big] {
        /// Zero unless the queue has failed.
        STATE: u8 = word(0x00)[31:28];
        /// Log2 of the number of WQEs.
        LOG_SIZE: u8 = word(0x00)[27:24];
        /// Its own number.
        SRQN: Srqn = word(0x00)[23:0];
        /// Log2 of a WQE's size, less 4.
        LOG_STRIDE: u8 = byte(0x04);
        /// For XRC, its domain.
        XRCD: u16 = half(0x06);
        /// For XRC, its completion queue.
        CQN: u32 = word(0x08)[23:0];
        /// The ring's page size.
        LOG_PAGE_SIZE: u8 = byte(0x10);
        /// The ring's page list.
        MTT_OFFSET: u64 = quad(0x10)[39:0];
        /// The protection domain.
        PD: u32 = word(0x18)[23:0];
        /// An event comes when fewer WQEs than this are left. Zero once it has come.
        LIMIT: u16 = half(0x1c);
        /// How many WQEs are left.
        WQE_COUNT: u16 = half(0x1e);
        /// How many the card has taken.
        WQE_COUNTER: u16 = half(0x22);
        /// The bus address of its doorbell record.
        RECORD: u64 = quad(0x28);
    }
}
