//! The RoCE command queue, and the commands about the function as a whole.
//!
//! A command takes whole slots, padded with zeros, and may wrap. Each ends with a
//! [`super::CommandEvent`]. A query also writes an answer to the address in its header.

use crate::{codes, layouts};

/// The size of a slot of the command queue and of the work queues, and the unit of an answer's
/// size.
pub const SLOT_SIZE: usize = 16;
/// Marks a [`CommandWrapper`].
pub const WRAPPER_SIGNATURE: u16 = 0x8000;

codes! {
    /// What a command does.
    pub struct Opcode(u8) {
        /// [`super::CreateQp`].
        CREATE_QP = 0x01;
        /// [`IdCommand`].
        DESTROY_QP = 0x02;
        /// [`super::ModifyQp`].
        MODIFY_QP = 0x03;
        /// [`IdCommand`], answered by [`super::QpAnswer`].
        QUERY_QP = 0x04;
        /// [`super::CreateSrq`].
        CREATE_SRQ = 0x05;
        /// [`IdCommand`].
        DESTROY_SRQ = 0x06;
        /// [`IdCommand`], answered by [`super::SrqAnswer`].
        QUERY_SRQ = 0x08;
        /// [`super::CreateCq`].
        CREATE_CQ = 0x09;
        /// [`IdCommand`].
        DESTROY_CQ = 0x0a;
        /// [`super::ResizeCq`].
        RESIZE_CQ = 0x0c;
        /// [`super::AllocateKey`].
        ALLOCATE_MRW = 0x0d;
        /// [`super::DeallocateKey`].
        DEALLOCATE_KEY = 0x0e;
        /// [`super::RegisterRegion`].
        REGISTER_MR = 0x0f;
        /// Keeps the key but takes its memory away: [`IdCommand`].
        DEREGISTER_MR = 0x10;
        /// [`super::SetGid`].
        ADD_GID = 0x11;
        /// [`IdCommand`].
        DELETE_GID = 0x12;
        /// On P4, makes QP1 as a raw queue pair.
        CREATE_QP1 = 0x13;
        /// On P4, destroys it.
        DESTROY_QP1 = 0x14;
        /// [`super::CreateAh`].
        CREATE_AH = 0x15;
        /// [`IdCommand`].
        DESTROY_AH = 0x16;
        /// [`super::SetGid`].
        MODIFY_GID = 0x17;
        /// [`InitializeFirmware`]. Only the two queries of the function may come before it.
        INITIALIZE_FW = 0x80;
        /// A bare header.
        DEINITIALIZE_FW = 0x81;
        /// A bare header, answered by [`RoceLimits`].
        QUERY_FUNC = 0x83;
        /// On P4, shares objects out among virtual functions.
        SET_FUNC_RESOURCES = 0x84;
        /// A bare header. The event has the answer.
        QUERY_VERSION = 0x8b;
        /// Sets congestion control up, behind a [`CommandWrapper`] on P5 and later.
        MODIFY_ROCE_CC = 0x8c;
        /// A bare header. On P5 and later, the settings come back behind a [`CommandWrapper`].
        QUERY_ROCE_CC = 0x8d;
        /// [`IdCommand`] with zero, answered by [`RoceErrorCounters`].
        QUERY_ROCE_STATS = 0x8e;
        /// No command: it marks a [`super::QpErrorEvent`].
        QP_ERROR = 0xc0;
        /// No command: it marks a [`super::CqErrorEvent`].
        CQ_ERROR = 0xc1;
    }

    /// How a command ended.
    pub struct CommandStatus(u8) {
        /// It worked.
        OK = 0;
        /// It failed.
        FAILED = 1;
        /// Nothing is left to allocate.
        NO_RESOURCES = 2;
        /// It is not allowed now.
        INVALID_COMMAND = 3;
        /// The firmware does not know it.
        NOT_IMPLEMENTED = 4;
        /// A value is wrong.
        INVALID_PARAMETER = 5;
        /// The chip failed.
        HARDWARE_ERROR = 6;
        /// The firmware failed.
        INTERNAL_ERROR = 7;
    }

    /// What the card searches to find where to resend from.
    pub struct RetransmitTable(u8) {
        /// A [`super::PsnEntry`] or [`super::LongPsnEntry`] for each request.
        HOST_PSN = 0;
        /// A table of [`super::MsnEntry`]s.
        HOST_MSN = 1;
        /// A table of its own.
        INTERNAL = 2;
    }
}

layouts! {
    /// The start of every command.
    pub struct CommandHeader[16, Little] {
        /// What it does.
        OPCODE: Opcode = byte(0x00);
        /// How many slots it takes.
        SIZE_SLOTS: u8 = byte(0x01);
        /// Their meaning depends on the opcode.
        FLAGS: u16 = half(0x02);
        /// Comes back in the event.
        COOKIE: u16 = half(0x04);
        /// The room for a query's answer, in slots.
        ANSWER_SLOTS: u8 = byte(0x06);
        /// Where the answer goes.
        ANSWER_ADDRESS: u64 = quad(0x08);
    }

    /// A slot before a command that has extensions after it.
    pub struct CommandWrapper[16, Little] {
        /// [`WRAPPER_SIGNATURE`], which no opcode and size can make.
        SIGNATURE: u16 = half(0x00);
        /// Whether an extension follows the command.
        MORE: bool = byte(0x03)[0];
        /// Whether the firmware must understand the command.
        REQUIRED: bool = byte(0x03)[1];
        /// 3 for a command.
        KIND: u16 = half(0x04);
        /// The command's size in bytes.
        LENGTH: u16 = half(0x06);
        /// How many slots everything takes, with this one.
        SIZE_SLOTS: u8 = byte(0x08);
    }

    /// A command that names one object.
    pub struct IdCommand[24, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// The object's number or key.
        ID: u32 = word(0x10);
    }

    /// The start of every answer.
    pub struct AnswerHeader[8, Little] {
        /// From the command.
        OPCODE: Opcode = byte(0x00);
        /// How it ended.
        STATUS: CommandStatus = byte(0x01);
        /// From the command.
        COOKIE: u16 = half(0x02);
        /// The answer's size.
        SIZE_SLOTS: u8 = byte(0x06);
    }

    /// Starts RoCE. On P4 the bytes between the fields name its tables.
    pub struct InitializeFirmware[112, Little] {
        /// What every command starts with.
        HEADER: CommandHeader = bytes(0x00);
        /// The driver knows that the card resends without the firmware.
        HARDWARE_RETRANSMIT: bool = half(0x02)[1];
        /// The logarithm of a doorbell page's size, less 12.
        DOORBELL_PAGE_SHIFT: u8 = half(0x16)[3:0];
        /// A statistics context that was made for RoCE.
        STATISTICS: u32 = word(0x6c);
    }

    /// What the function's RoCE side can do.
    pub struct RoceLimits[160, Little] {
        /// What every answer starts with.
        HEADER: AnswerHeader = bytes(0x00);
        /// The longest region.
        MAX_REGION_SIZE: u64 = quad(0x08);
        /// The most queue pairs, besides QP1.
        MAX_QPS: u32 = word(0x10);
        /// The most entries in a work queue, besides those that a send queue keeps free.
        MAX_QP_DEPTH: u16 = half(0x14);
        /// Whether it counts packets by kind.
        EXTENDED_STATISTICS: bool = half(0x16)[4];
        /// Whether `REGISTER_MR` can allocate its key.
        REGISTER_ALLOCATES: bool = half(0x16)[5];
        /// Whether the card resends without the firmware, as requester and as responder.
        HARDWARE_RETRANSMIT: u8 = half(0x16)[10:9];
        /// The most completion queues.
        MAX_CQS: u32 = word(0x18);
        /// The most completions in one. Its ring has one entry more.
        MAX_CQ_DEPTH: u32 = word(0x1c);
        /// The most protection domains. The driver numbers them itself.
        MAX_PDS: u32 = word(0x20);
        /// The most pieces in a request of fixed size.
        MAX_SGES: u8 = byte(0x24);
        /// The same for a shared receive queue, whose entries have room for just that many.
        MAX_SRQ_SGES: u8 = byte(0x25);
        /// The most reads and atomics that a queue pair can have outstanding.
        MAX_OUTGOING_READS: u8 = byte(0x26);
        /// The most that it can serve at once.
        MAX_INCOMING_READS: u8 = byte(0x27);
        /// The most regions.
        MAX_REGIONS: u32 = word(0x28);
        /// The most windows.
        MAX_WINDOWS: u32 = word(0x2c);
        /// The most raw Ethernet queue pairs.
        MAX_RAW_QPS: u32 = word(0x30);
        /// The most address handles.
        MAX_AHS: u32 = word(0x34);
        /// The most entries in a shared receive queue.
        MAX_SRQ_DEPTH: u32 = word(0x3c);
        /// The most partition keys.
        MAX_PKEYS: u32 = word(0x40);
        /// The most inline bytes in a request of fixed size.
        MAX_INLINE: u32 = word(0x44);
        /// The most shared receive queues.
        MAX_SRQS: u16 = half(0x4a);
        /// The most source addresses.
        MAX_GIDS: u32 = word(0x4c);
        /// The most doorbell pages. Zero means as many as fit the BAR.
        MAX_DOORBELL_PAGES: u32 = word(0x80);
        /// The most pieces in a request of variable size.
        MAX_VARIABLE_SGES: u8 = byte(0x84);
        /// Whether it lacks atomics.
        NO_ATOMICS: bool = byte(0x85)[0];
        /// The most inline bytes in a request of variable size.
        MAX_VARIABLE_INLINE: u16 = half(0x86);
        /// What follows a reliable send queue's ring.
        RETRANSMIT_TABLE: RetransmitTable = half(0x8e)[5:4];
    }

    /// Counts of what went wrong in RoCE traffic.
    pub struct RoceErrorCounters[368, Little] {
        /// What every answer starts with.
        HEADER: AnswerHeader = bytes(0x00);
        /// Resends for want of an answer.
        TIMEOUTS: u64 = quad(0x10);
        /// Sequence errors that peers reported.
        SEQUENCE_NAKS: u64 = quad(0x18);
        /// Requests that were given up.
        RETRIES_EXCEEDED: u64 = quad(0x20);
        /// Times that a peer had no receive.
        RNR_NAKS: u64 = quad(0x28);
        /// Requests that were malformed.
        LOCAL_OPERATION_ERRORS: u64 = quad(0x48);
        /// Requests whose memory could not be used.
        LOCAL_PROTECTION_ERRORS: u64 = quad(0x50);
        /// Requests that a peer found invalid.
        REMOTE_INVALID_REQUESTS: u64 = quad(0x60);
        /// Requests that a peer refused.
        REMOTE_ACCESS_ERRORS: u64 = quad(0x68);
        /// Requests on which a peer failed.
        REMOTE_OPERATION_ERRORS: u64 = quad(0x70);
        /// Packets that arrived again.
        DUPLICATE_REQUESTS: u64 = quad(0x78);
        /// Packets that arrived too early.
        OUT_OF_SEQUENCE: u64 = quad(0x148);
    }
}
