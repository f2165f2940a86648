//! The contexts of memory keys, event queues, completion queues and shared receive queues.

use crate::{Lkey, Srqn, codes, layouts};

/// The operation modifier of `MODIFY_CQ`, whose mailbox gives a [`CqContext`]'s new size and key.
pub const MODIFY_CQ_RESIZE: u8 = 1;
/// The [`Mpt::STATUS`] of an entry that is handed to `SW2HW_MPT`.
pub const MPT_SOFTWARE: u8 = 0xf;
/// The [`EqContext::INTERRUPT`] of MSI-X vector zero.
pub const FIRST_VECTOR: u8 = 0x80;

codes! {
    /// Whether an event queue's next entry interrupts.
    pub struct EqState(u8) {
        /// It does.
        ARMED = 1;
        /// It does not, until the queue is armed.
        FIRED = 2;
        /// Every entry does.
        ALWAYS_ARMED = 3;
    }
}

layouts! {
    /// A region in the memory protection table.
    pub struct Mpt[0x40, Big] {
        /// [`MPT_SOFTWARE`], or zero once the card owns the entry.
        STATUS: u8 = word(0x00)[31:28];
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
        /// Log2 of the page size, less 12.
        LOG_PAGE_SIZE: u8 = word(0x04)[4:0];
        /// The key before rotation: the entry's index, with spare bits above it.
        KEY: u32 = word(0x08);
        /// The protection domain.
        PD: u32 = word(0x0c)[23:0];
        /// The first address. Its offset in a page is the region's offset in its first page.
        START: u64 = quad(0x10);
        /// The length.
        LENGTH: u64 = quad(0x18);
        /// The page list's address in context memory, which includes the table's base.
        MTT_ADDRESS: u64 = quad(0x2c);
    }

    /// An event queue.
    pub struct EqContext[0x40, Big] {
        /// Zero unless the queue has failed: 9 for an overrun, 10 for a failed write.
        STATUS: u8 = word(0x00)[31:28];
        /// Set when the queue is handed to the card.
        CARD_OWNS: bool = word(0x00)[24];
        /// The ring is reached through `LKEY`.
        TRANSLATED: bool = word(0x00)[18];
        /// A full queue is overwritten.
        IGNORE_OVERRUN: bool = word(0x00)[17];
        /// Set on Arbel.
        ARBEL: bool = word(0x00)[11];
        /// Whether the next entry interrupts.
        STATE: EqState = word(0x00)[9:8];
        /// The ring's address in its region.
        START: u64 = quad(0x04);
        /// Log2 of the number of entries.
        LOG_SIZE: u8 = word(0x0c)[28:24];
        /// On Tavor, the doorbell page that may ring it.
        TAVOR_UAR: u32 = word(0x0c)[23:0];
        /// On Tavor, the region's protection domain.
        TAVOR_PD: u32 = word(0x10)[23:0];
        /// The pin that `QUERY_ADAPTER` names, or [`FIRST_VECTOR`] plus an MSI-X vector.
        INTERRUPT: u8 = byte(0x17);
        /// On Arbel, the region's protection domain.
        ARBEL_PD: u32 = word(0x18)[23:0];
        /// The region's key.
        LKEY: Lkey = word(0x1c);
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x28);
        /// How many have been written.
        PRODUCER: u32 = word(0x2c);
    }

    /// A completion queue. One entry stays empty, and Tavor counts modulo the ring's size.
    pub struct CqContext[0x40, Big] {
        /// Zero unless the queue has failed: 9 for an overrun, 10 for a failed write.
        STATUS: u8 = word(0x00)[31:28];
        /// The ring is reached through `LKEY`.
        TRANSLATED: bool = word(0x00)[18];
        /// A full queue is overwritten.
        IGNORE_OVERRUN: bool = word(0x00)[17];
        /// Zero while the queue is not armed.
        STATE: u8 = word(0x00)[11:8];
        /// The ring's address in its region.
        START: u64 = quad(0x04);
        /// Log2 of the number of entries.
        LOG_SIZE: u8 = word(0x0c)[28:24];
        /// The doorbell page that may ring it.
        UAR: u32 = word(0x0c)[23:0];
        /// On Tavor, the event queue for its errors.
        ERROR_EQN: u8 = byte(0x13);
        /// The event queue for its completion events.
        EQN: u8 = byte(0x17);
        /// The region's protection domain.
        PD: u32 = word(0x18)[23:0];
        /// The region's key.
        LKEY: Lkey = word(0x1c);
        /// The producer index at the last event.
        LAST_NOTIFIED: u32 = word(0x20);
        /// The producer index after the last solicited entry.
        LAST_SOLICITED: u32 = word(0x24);
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x28);
        /// How many have been written.
        PRODUCER: u32 = word(0x2c);
        /// Its own number.
        CQN: u32 = word(0x30)[23:0];
        /// On Arbel, the index of its consumer record.
        CONSUMER_RECORD: u32 = word(0x34);
        /// On Arbel, the index of its arm record.
        ARM_RECORD: u32 = word(0x38);
    }

    /// Tavor's shared receive queue.
    pub struct TavorSrqContext[0x20, Big] {
        /// The first WQE's address in its region, in units of 64 bytes.
        BLOCK: u64 = quad(0x00)[63:6];
        /// A WQE's size, in units of 16 bytes.
        SIZE_UNITS: u8 = quad(0x00)[5:0];
        /// Zero unless the queue has failed.
        STATE: u8 = word(0x08)[31:28];
        /// The protection domain.
        PD: u32 = word(0x08)[23:0];
        /// The region's key.
        LKEY: Lkey = word(0x0c);
        /// The doorbell page that may ring it.
        UAR: u32 = word(0x10)[23:0];
        /// An event comes when fewer WQEs than this are left. Zero once it has come.
        LIMIT: u16 = half(0x14);
        /// How many WQEs are left.
        WQE_COUNT: u16 = half(0x16);
    }

    /// Arbel's shared receive queue.
    pub struct ArbelSrqContext[0x30, Big] {
        /// Zero unless the queue has failed.
        STATE: u8 = word(0x00)[31:28];
        /// Log2 of the number of WQEs.
        LOG_SIZE: u8 = word(0x00)[27:24];
        /// Its own number.
        SRQN: Srqn = word(0x00)[23:0];
        /// The region's key.
        LKEY: Lkey = word(0x04);
        /// The index of its doorbell record.
        RECORD: u32 = word(0x08);
        /// Log2 of a WQE's size, less 4.
        LOG_STRIDE: u8 = word(0x0c)[31:29];
        /// The doorbell page whose context holds the record.
        UAR: u32 = word(0x0c)[23:0];
        /// The first WQE's address in its region.
        START: u64 = quad(0x10);
        /// Linux always gives 1, whatever number its event queue has.
        EQN: u8 = word(0x18)[31:24];
        /// The protection domain.
        PD: u32 = word(0x18)[23:0];
        /// An event comes when fewer WQEs than this are left. Zero once it has come.
        LIMIT: u16 = half(0x1c);
        /// How many WQEs are left.
        WQE_COUNT: u16 = half(0x1e);
        /// How many the card has taken.
        WQE_COUNTER: u16 = half(0x22);
    }
}
