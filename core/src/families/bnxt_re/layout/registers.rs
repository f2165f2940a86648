//! Registers and doorbells.

use crate::{codes, layouts};

/// Broadcom's PCI vendor number.
pub const VENDOR_ID: u16 = 0x14e4;
/// The BAR that holds the registers.
pub const REGISTER_BAR: u8 = 0;
/// The BAR that holds the doorbells.
pub const DOORBELL_BAR: u8 = 2;
/// Where a firmware request is written, padded with zeros to [`REQUEST_WINDOW_SIZE`].
pub const REQUEST_WINDOW: usize = 0;
/// The longest request that fits the window. A longer one needs a [`super::ShortRequest`].
pub const REQUEST_WINDOW_SIZE: usize = 128;
/// Writing 1 here starts the request in the window.
pub const REQUEST_TRIGGER: usize = 0x100;
/// The first of the words that say which internal page each 4 KiB of the BAR, from the second on,
/// shows.
pub const WINDOW_BASES: usize = 0x400;
/// The firmware's state on P5 and later. Its low half is [`HEALTHY`] once it has booted.
pub const HEALTH_REGISTER: usize = 0x520;
/// The state of firmware that takes requests. Less means booting, and more means failed.
pub const HEALTHY: u16 = 0x8000;
/// Where the [`CommandQueueSetup`] is written.
pub const COMMAND_QUEUE_SETUP: usize = 0x600;
/// Where the [`CommandProducer`] is written: the last word of the set-up.
pub const COMMAND_PRODUCER: usize = 0x60c;
/// Writing 1 here makes the firmware read the commands up to the producer.
pub const COMMAND_TRIGGER: usize = 0x700;
/// Where a P5 physical function's doorbell pages start. Page 0 is the privileged one.
pub const P5_DOORBELL_BASE: usize = 0x1_0000;
/// Where a P5 virtual function's doorbell pages start.
pub const P5_VIRTUAL_DOORBELL_BASE: usize = 0x4000;

codes! {
    /// A chip's number, from which its generation follows. Those without a name are P4.
    pub struct Chip(u16) {
        /// P5, with two ports of 100 Gb/s.
        BCM57508 = 0x1750;
        /// P5, with four ports of 25 Gb/s.
        BCM57504 = 0x1751;
        /// P5, with two ports of 25 Gb/s.
        BCM57502 = 0x1752;
        /// P7.
        BCM57608 = 0x1760;
        /// P7, as part of a system on a chip.
        BCM58818 = 0xd818;
    }

    /// What a doorbell tells the card.
    pub struct DoorbellKind(u8) {
        /// A send queue's producer, or a transmit ring's.
        SQ = 0x0;
        /// A receive queue's producer.
        RQ = 0x1;
        /// A shared receive queue's producer, or an Ethernet receive ring's.
        SRQ = 0x2;
        /// Notify when a shared receive queue holds fewer requests than the index.
        SRQ_ARM = 0x3;
        /// A completion queue's consumer.
        CQ = 0x4;
        /// The same, and notify of the next entry that is solicited or has failed.
        CQ_ARM_SOLICITED = 0x5;
        /// The same, and notify of the next entry.
        CQ_ARM_ALL = 0x6;
        /// Lets a completion queue notify once: needed at first and after each notification.
        /// Privileged.
        CQ_ARM_ENABLE = 0x7;
        /// The same for a shared receive queue.
        SRQ_ARM_ENABLE = 0x8;
        /// The consumer has moved to a resized queue's new ring.
        CQ_CUTOFF_ACK = 0x9;
        /// A notification queue's consumer, leaving its interrupt off. Privileged.
        NQ = 0xa;
        /// The same, and interrupt at the next entry.
        NQ_ARM = 0xb;
        /// A request follows through the write-combining page.
        PUSH_START = 0xc;
        /// That request is complete.
        PUSH_END = 0xd;
        /// On P7, a notification queue's consumer, masking its interrupt.
        NQ_MASK = 0xe;
        /// Nothing.
        NULL = 0xf;
    }

    /// Whose numbers a doorbell uses.
    pub struct DoorbellPath(u8) {
        /// RoCE objects.
        ROCE = 0;
        /// Ethernet rings.
        ETHERNET = 1;
    }
}

layouts! {
    /// A doorbell, written in one 64-bit store to the start of a doorbell page.
    pub struct Doorbell[8, Little] {
        /// The place in the ring: in requests or entries, but in slots for a variable-size send
        /// queue.
        INDEX: u32 = quad(0x00)[23:0];
        /// Flips each time the index wraps. Only P7 needs it.
        EPOCH: bool = quad(0x00)[24];
        /// When arming on P7, the toggle of the last notification or cut-off entry.
        TOGGLE: u8 = quad(0x00)[26:25];
        /// For a push, in their place, the low bits of the write-combining page's number.
        PUSH_PAGE_LOW: u8 = quad(0x00)[31:24];
        /// The queue.
        ID: u32 = quad(0x00)[51:32];
        /// For a push, the high bits of the write-combining page's number.
        PUSH_PAGE_HIGH: u8 = quad(0x00)[55:52];
        /// Whose queue it is.
        PATH: DoorbellPath = quad(0x00)[57:56];
        /// Set on every RoCE doorbell. Only P7 needs it.
        VALID: bool = quad(0x00)[58];
        /// What it tells the card.
        KIND: DoorbellKind = quad(0x00)[63:60];
    }

    /// Tells the firmware where the RoCE command queue is, one word at a time.
    pub struct CommandQueueSetup[16, Little] {
        /// The queue, or its page list.
        ADDRESS: u64 = quad(0x00);
        /// How many levels of page list there are.
        LEVELS: u8 = half(0x08)[1:0];
        /// The size in slots of 16 bytes: a power of two.
        SLOTS: u16 = half(0x08)[15:2];
        /// The notification ring that gets the [`super::CommandEvent`]s.
        EVENT_RING: u16 = half(0x0a);
        /// Zero at first.
        PRODUCER: CommandProducer = bytes(0x0c);
    }

    /// How far the command queue is filled.
    pub struct CommandProducer[4, Little] {
        /// How many slots have been written, free-running.
        SLOTS: u16 = word(0x00)[15:0];
        /// Set with the first command, to make the firmware start from slot 0.
        FIRST: bool = word(0x00)[31];
    }
}
