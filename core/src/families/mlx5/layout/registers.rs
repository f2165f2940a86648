//! The initialisation segment at the start of BAR 0, the doorbell pages (UARs) after it, and the
//! doorbell records.

use crate::layouts;

/// Mellanox's PCI vendor ID.
pub const PCI_VENDOR: u16 = 0x15b3;
/// Log2 of the card's smallest page. UAR n is page n of BAR 0.
pub const PAGE_SHIFT: u32 = 12;
/// That page's size.
pub const PAGE_BYTES: usize = 1 << PAGE_SHIFT;
/// The [`Versions::INTERFACE`] that these layouts describe.
pub const INTERFACE_REVISION: u16 = 5;

/// The offset of the [`Versions`].
pub const VERSIONS: usize = 0x00;
/// The offset of the [`CommandQueue`].
pub const COMMAND_QUEUE: usize = 0x10;
/// The offset of the word that starts commands, with a bit for each slot.
pub const COMMAND_DOORBELL: usize = 0x18;
/// The offset of the word whose top bit is set while the firmware starts.
pub const STARTING: usize = 0x1fc;
/// The offset of the [`Health`] record.
pub const HEALTH: usize = 0x200;
/// The offset of the card's 64-bit clock.
pub const CLOCK: usize = 0x1000;
/// The offset of a word that changes for as long as the firmware runs.
pub const HEALTH_COUNTER: usize = 0x1010;
/// The whole pages that the initialisation segment takes.
pub const SEGMENT_BYTES: usize = 3 * PAGE_BYTES;

/// The offset in a UAR of the [`CqDoorbell`].
pub const CQ_DOORBELL: usize = 0x20;
/// The offset in a UAR of the [`EqDoorbell`] that also asks for an interrupt.
pub const EQ_ARM_DOORBELL: usize = 0x40;
/// The offset in a UAR of the [`EqDoorbell`] that does not.
pub const EQ_DOORBELL: usize = 0x48;
/// The offset in a UAR of its first BlueFlame register. Eight bytes of a WQE ring it.
pub const SEND_DOORBELL: usize = 0x800;

layouts! {
    /// What firmware the card runs.
    pub struct Versions[8, Big] {
        /// The version's second number.
        MINOR: u16 = half(0x00);
        /// Its first.
        MAJOR: u16 = half(0x02);
        /// The revision of the command interface.
        INTERFACE: u16 = half(0x04);
        /// The version's third number.
        SUBMINOR: u16 = half(0x06);
    }

    /// Where the command slots are. It is written by words, the first one first.
    pub struct CommandQueue[8, Big] {
        /// The number of their page on the bus.
        PAGE: u64 = quad(0x00)[63:12];
        /// Zero while the card serves its driver. 1 and 7 mean that it no longer does.
        MODE: u8 = word(0x04)[10:8];
        /// Log2 of the number of slots.
        LOG_SLOTS: u8 = word(0x04)[7:4];
        /// Log2 of the distance between them.
        LOG_STRIDE: u8 = word(0x04)[3:0];
    }

    /// What the firmware leaves when it fails. It is zero until then.
    pub struct Health[0x40, Big] {
        /// The firmware's version. A card that has gone reads as all ones.
        FIRMWARE: u32 = word(0x30);
        /// Only a reset will help.
        NEEDS_RESET: bool = word(0x38)[31];
        /// How bad it is, as a level of syslog.
        SEVERITY: u8 = word(0x38)[26:24];
        /// What went wrong.
        SYNDROME: u8 = word(0x3c)[23:16];
        /// More of that.
        EXTENDED_SYNDROME: u16 = word(0x3c)[15:0];
    }

    /// Asks for a completion queue's next event. Its first word also goes in the [`CqRecord`].
    pub struct CqDoorbell[8, Big] {
        /// Starts at 0 and advances with each event that is taken.
        SEQUENCE: u8 = word(0x00)[29:28];
        /// Only a solicited message or a failure counts.
        SOLICITED: bool = word(0x00)[24];
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x00)[23:0];
        /// The queue.
        CQN: u32 = word(0x04)[23:0];
    }

    /// Frees an event queue's entries.
    pub struct EqDoorbell[4, Big] {
        /// The queue.
        EQN: u8 = word(0x00)[31:24];
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x00)[23:0];
    }

    /// A completion queue's doorbell record.
    pub struct CqRecord[8, Big] {
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x00)[23:0];
        /// The first word of the last [`CqDoorbell`].
        ARMING: u32 = word(0x04);
    }

    /// The doorbell record of a queue pair, or of any one work queue.
    pub struct QueueRecord[8, Big] {
        /// How many receives have been posted.
        RECEIVES: u16 = word(0x00)[15:0];
        /// How many blocks of sends have been posted.
        SEND_BLOCKS: u16 = word(0x04)[15:0];
    }
}
