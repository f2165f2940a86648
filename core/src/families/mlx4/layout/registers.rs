//! Registers, doorbells and doorbell records.

use crate::{Qpn, codes, layouts};

/// Reading zero here, in the register BAR, takes the card; writing zero gives it back.
pub const OWNERSHIP_REGISTER: usize = 0x8_069c;
/// Reading zero here locks out flash updates. It must be held for a reset, which releases it.
pub const SEMAPHORE_REGISTER: usize = 0xf_03fc;
/// Where the [`SendDoorbell`] lies in a doorbell page.
pub const SEND_DOORBELL: usize = 0x14;
/// Where the [`CqDoorbell`] lies in a doorbell page.
pub const CQ_DOORBELL: usize = 0x20;
/// Where the first [`EqDoorbell`] lies in a doorbell page.
pub const EQ_DOORBELL: usize = 0x800;
/// The distance from one [`EqDoorbell`] to the next.
pub const EQ_DOORBELL_STRIDE: usize = 8;
/// Event queue `n` has its doorbell in page `n / EQS_PER_UAR`.
pub const EQS_PER_UAR: u32 = 4;
/// The doorbell pages below this one are kept for event queues.
pub const FIRST_QUEUE_UAR: u32 = 128;

codes! {
    /// Which completion an armed queue reports.
    pub struct ArmCommand(u8) {
        /// The next that is solicited or has failed.
        SOLICITED = 1;
        /// The next.
        ANY = 2;
    }
}

layouts! {
    /// Tells the card to look at a send queue. It has no index: the card goes by owner bits.
    pub struct SendDoorbell[4, Big] {
        /// The queue pair.
        QPN: Qpn = word(0x00)[31:8];
    }

    /// Arms a completion queue, in one 64-bit store, after [`CqRecord`] says the same.
    pub struct CqDoorbell[8, Big] {
        /// Starts at 1 and advances with each event that is taken.
        SEQUENCE: u8 = word(0x00)[29:28];
        /// What to report.
        COMMAND: ArmCommand = word(0x00)[26:24];
        /// The queue.
        CQN: u32 = word(0x00)[23:0];
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x04)[23:0];
    }

    /// Frees an event queue's entries.
    pub struct EqDoorbell[4, Big] {
        /// Asks for an interrupt at the next event.
        ARM: bool = word(0x00)[31];
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x00)[23:0];
    }

    /// A completion queue's doorbell record, in memory and aligned to its size.
    pub struct CqRecord[8, Big] {
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x00)[23:0];
        /// The last arm's sequence number.
        ARM_SEQUENCE: u8 = word(0x04)[29:28];
        /// The last arm's command.
        ARM_COMMAND: ArmCommand = word(0x04)[26:24];
        /// The last arm's consumer index.
        ARM_CONSUMER: u32 = word(0x04)[23:0];
    }

    /// A receive queue's doorbell record, in memory and aligned to its size. No register follows.
    pub struct ReceiveRecord[4, Big] {
        /// How many requests have been posted.
        COUNT: u16 = word(0x00)[15:0];
    }
}
