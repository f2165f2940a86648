//! Registers, doorbells and doorbell records. Every doorbell is one 64-bit store, or two 32-bit
//! stores in rising order with no other store to that page between them.

use super::SendOpcode;
use crate::{Qpn, codes, layouts};

/// The size of the register BAR. The addresses in `QUERY_FW` count modulo this.
pub const REGISTER_BAR_SIZE: usize = 1 << 20;
/// The BAR that shows a Tavor's own memory, unless that is hidden.
pub const MEMORY_BAR: u8 = 4;
/// Tavor's 64-bit register with one bit for each event queue that has interrupted.
pub const TAVOR_EVENT_CAUSE: usize = 0x8_0700;
/// Writing a bit here clears it in [`TAVOR_EVENT_CAUSE`].
pub const TAVOR_EVENT_CAUSE_CLEAR: usize = 0x8_0708;
/// Tavor's 64-bit register that lowers INTx. Arbel's firmware names its own.
pub const TAVOR_CLEAR_INTERRUPT: usize = 0xf_00d8;
/// Where bits 31 to 0 lie in a 64-bit register: those of event queues 0 to 31, say.
pub const LOW_WORD: usize = 4;
/// The distance from one of Arbel's 32-bit event queue consumer registers to the next.
pub const ARBEL_EQ_CONSUMER_STRIDE: usize = 8;

/// Where the [`TavorSendDoorbell`] or [`ArbelSendDoorbell`] lies in a doorbell page.
pub const SEND_DOORBELL: usize = 0x10;
/// Where the [`TavorReceiveDoorbell`] lies in a doorbell page.
pub const RECEIVE_DOORBELL: usize = 0x18;
/// Where the [`TavorCqDoorbell`] or [`ArbelCqDoorbell`] lies in a doorbell page.
pub const CQ_DOORBELL: usize = 0x20;
/// Where the [`TavorEqDoorbell`] lies in a doorbell page.
pub const EQ_DOORBELL: usize = 0x28;

/// The most requests that one [`TavorReceiveDoorbell`] announces. It is written as zero.
pub const TAVOR_MAX_RECEIVES: u32 = 256;
/// The most requests that one [`ArbelSendDoorbell`] announces.
pub const ARBEL_MAX_SENDS: u32 = 255;
/// The [`TavorCqDoorbell::VALUE`] of an arm. An unconsumed entry that came after the last event
/// answers the arm at once.
pub const TAVOR_ARM_VALUE: u32 = 0xffff_ffff;
/// How many records lie in one page of a doorbell page's context.
pub const RECORDS_PER_PAGE: u32 = 512;

codes! {
    /// What a [`TavorCqDoorbell`] does.
    pub struct TavorCqCommand(u8) {
        /// Frees one entry more than the value.
        CONSUME = 1;
        /// Asks for an event at the next entry.
        ARM_ANY = 2;
        /// Asks for an event at the next entry that is solicited or has failed.
        ARM_SOLICITED = 3;
        /// Sets the consumer index to the value.
        SET_CONSUMER = 4;
    }

    /// Which completion an armed Arbel queue reports.
    pub struct ArbelArmCommand(u8) {
        /// The next that is solicited or has failed.
        SOLICITED = 1;
        /// The next.
        ANY = 2;
    }

    /// What a [`TavorEqDoorbell`] does.
    pub struct TavorEqCommand(u8) {
        /// Frees one entry.
        CONSUME = 1;
        /// Asks for an interrupt at the next event.
        ARM = 2;
        /// Acknowledges the event of the completion queue that the value names. Until then, that
        /// queue gives no other.
        DISARM_CQ = 3;
        /// Sets the consumer index, modulo the ring's size, to the value.
        SET_CONSUMER = 4;
        /// Asks for an interrupt at every event.
        ALWAYS_ARM = 5;
    }

    /// What a doorbell record is for. Those of kinds `ARM` and `SEND` are taken from the start of
    /// the doorbell page's context, and the others from its end.
    pub struct RecordKind(u8) {
        /// Nothing.
        FREE = 0;
        /// A completion queue's consumer index.
        CONSUMER = 1;
        /// A completion queue's last arm.
        ARM = 2;
        /// A send queue.
        SEND = 3;
        /// A receive queue.
        RECEIVE = 4;
        /// A shared receive queue.
        SHARED = 5;
    }
}

layouts! {
    /// Announces a chain of send requests, which the card follows until a link has no size.
    pub struct TavorSendDoorbell[8, Big] {
        /// The first request's offset, in units of 64 bytes.
        BLOCK: u32 = word(0x00)[31:6];
        /// It waits for earlier reads and atomics.
        FENCE: bool = word(0x00)[5];
        /// What it does.
        OPCODE: SendOpcode = word(0x00)[4:0];
        /// The queue pair.
        QPN: Qpn = word(0x04)[31:8];
        /// Its size, in units of 16 bytes.
        SIZE_UNITS: u8 = word(0x04)[5:0];
    }

    /// Announces receive requests.
    pub struct TavorReceiveDoorbell[8, Big] {
        /// The first request's offset, in units of 64 bytes.
        BLOCK: u32 = word(0x00)[31:6];
        /// Its size, in units of 16 bytes. Zero marks the doorbell of a shared receive queue.
        SIZE_UNITS: u8 = word(0x00)[5:0];
        /// The queue pair or the shared receive queue.
        QUEUE: u32 = word(0x04)[31:8];
        /// How many requests there are. Zero stands for [`TAVOR_MAX_RECEIVES`].
        COUNT: u8 = word(0x04)[7:0];
    }

    /// Announces send requests, after the queue's [`Record`] has counted them.
    pub struct ArbelSendDoorbell[8, Big] {
        /// How many requests there are, at most [`ARBEL_MAX_SENDS`].
        COUNT: u8 = word(0x00)[31:24];
        /// How many were posted before them.
        INDEX: u16 = word(0x00)[23:8];
        /// The first waits for earlier reads and atomics.
        FENCE: bool = word(0x00)[5];
        /// What the first does.
        OPCODE: SendOpcode = word(0x00)[4:0];
        /// The queue pair.
        QPN: Qpn = word(0x04)[31:8];
        /// The first's size, in units of 16 bytes.
        SIZE_UNITS: u8 = word(0x04)[5:0];
    }

    /// Frees a completion queue's entries, or arms it.
    pub struct TavorCqDoorbell[8, Big] {
        /// What to do.
        COMMAND: TavorCqCommand = word(0x00)[27:24];
        /// The queue.
        CQN: u32 = word(0x00)[23:0];
        /// The command's value.
        VALUE: u32 = word(0x04);
    }

    /// Arms a completion queue, after its [`ArmRecord`] says the same.
    pub struct ArbelCqDoorbell[8, Big] {
        /// Starts at 1 and advances with each event that is taken.
        SEQUENCE: u8 = word(0x00)[29:28];
        /// What to report.
        COMMAND: ArbelArmCommand = word(0x00)[26:24];
        /// The queue.
        CQN: u32 = word(0x00)[23:0];
        /// How many entries have been consumed.
        CONSUMER: u32 = word(0x04);
    }

    /// Frees an event queue's entries, or arms it.
    pub struct TavorEqDoorbell[8, Big] {
        /// What to do.
        COMMAND: TavorEqCommand = word(0x00)[27:24];
        /// The queue.
        EQN: u32 = word(0x00)[5:0];
        /// The command's value.
        VALUE: u32 = word(0x04);
    }

    /// One of Arbel's doorbell records. Contexts name it by its index in their doorbell page's
    /// context, whose pages are lent with `MAP_ICM`.
    pub struct Record[8, Big] {
        /// For a completion queue, how many entries have been consumed.
        CONSUMER: u32 = word(0x00);
        /// For a work queue, how many requests have been posted.
        COUNT: u16 = word(0x00)[15:0];
        /// The number of the queue that it belongs to.
        QUEUE: u32 = word(0x04)[31:8];
        /// What it is for.
        KIND: RecordKind = word(0x04)[7:5];
    }

    /// The record of a completion queue's last arm, written in one 64-bit store.
    pub struct ArmRecord[8, Big] {
        /// How many entries had been consumed.
        CONSUMER: u32 = word(0x00);
        /// The queue.
        CQN: u32 = word(0x04)[31:8];
        /// [`RecordKind::ARM`].
        KIND: RecordKind = word(0x04)[7:5];
        /// As in [`ArbelCqDoorbell`].
        SEQUENCE: u8 = word(0x04)[4:3];
        /// As in [`ArbelCqDoorbell`].
        COMMAND: ArbelArmCommand = word(0x04)[2:0];
    }
}
