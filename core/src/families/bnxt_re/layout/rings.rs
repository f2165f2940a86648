//! Requests that make rings and statistics contexts.

use super::RequestHeader;
use crate::{codes, layouts};

/// The size of an entry in every kind of ring that a request makes.
pub const RING_ENTRY_SIZE: usize = 16;

codes! {
    /// What a ring holds. Each kind has its own numbers.
    pub struct RingKind(u8) {
        /// Ethernet completions.
        COMPLETION = 0;
        /// Frames to send.
        TRANSMIT = 1;
        /// Buffers for received frames.
        RECEIVE = 2;
        /// On P4, RoCE notifications.
        ROCE_COMPLETION = 3;
        /// Buffers for what does not fit a receive buffer.
        AGGREGATION = 4;
        /// Notifications, and the events of the command queue.
        NOTIFICATION = 5;
    }

    /// How a notification ring is watched.
    pub struct InterruptMode(u8) {
        /// It interrupts when armed.
        MSIX = 2;
        /// It never interrupts.
        POLLED = 3;
    }
}

layouts! {
    /// Makes a ring.
    pub struct AllocateRing[88, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// Whether `STATISTICS` counts. Linux leaves it clear and fills the field all the same.
        HAS_STATISTICS: bool = word(0x10)[3];
        /// Whether `RECEIVE_RING` counts.
        HAS_RECEIVE_RING: bool = word(0x10)[6];
        /// Whether `NOTIFICATION_RING` counts.
        HAS_NOTIFICATION_RING: bool = word(0x10)[7];
        /// Whether `BUFFER_SIZE` counts.
        HAS_BUFFER_SIZE: bool = word(0x10)[8];
        /// What it holds.
        KIND: RingKind = byte(0x14);
        /// Puts two bytes before each received frame, to align its IP header.
        PAD_FRAMES: bool = half(0x16)[0];
        /// The ring, or its page list.
        ADDRESS: u64 = quad(0x18);
        /// Where it starts in its first page.
        FIRST_OFFSET: u32 = word(0x20);
        /// With a page list, the logarithm of the page size.
        PAGE_SHIFT: u8 = byte(0x24);
        /// How many levels of page list there are: 0 or 1.
        LEVELS: u8 = byte(0x25);
        /// How many entries it has: a power of two.
        ENTRIES: u32 = word(0x28);
        /// For a notification ring, its MSI-X vector.
        VECTOR: u16 = half(0x2c);
        /// For a transmit ring, the ring that reports on it.
        COMPLETION_RING: u16 = half(0x2e);
        /// For a transmit ring, the port's queue.
        QUEUE: u16 = half(0x30);
        /// For a receive or aggregation ring, the size of its buffers.
        BUFFER_SIZE: u16 = half(0x32);
        /// For an aggregation ring, the ring that it serves.
        RECEIVE_RING: u16 = half(0x34);
        /// For a completion ring, the ring that it notifies.
        NOTIFICATION_RING: u16 = half(0x36);
        /// For a transmit or receive ring, its statistics context.
        STATISTICS: u32 = word(0x40);
        /// For a notification ring, how it is watched.
        INTERRUPT_MODE: InterruptMode = byte(0x4c);
        /// For a completion ring, what its notifications carry.
        HANDLE: u64 = quad(0x50);
    }

    /// Frees a ring. Later firmware takes 8 more bytes.
    pub struct FreeRing[24, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// What it holds.
        KIND: RingKind = byte(0x10);
        /// Its number.
        RING: u16 = half(0x12);
    }

    /// Makes a statistics context. Later firmware takes 16 more bytes.
    pub struct AllocateStatistics[32, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// Where the card writes its [`Statistics`].
        ADDRESS: u64 = quad(0x10);
        /// How often. Zero means never.
        PERIOD_MS: u32 = word(0x18);
        /// Whether it counts RoCE traffic.
        ROCE: bool = byte(0x1c)[0];
        /// How many bytes the card may write.
        LENGTH: u16 = half(0x1e);
    }

    /// The counters of a statistics context.
    pub struct Statistics[160, Little] {
        /// Frames received for one station.
        RECEIVED_UNICAST: u64 = quad(0x00);
        /// Frames received for a group.
        RECEIVED_MULTICAST: u64 = quad(0x08);
        /// Frames received for everyone.
        RECEIVED_BROADCAST: u64 = quad(0x10);
        /// Frames dropped for want of a buffer.
        RECEIVE_DISCARDS: u64 = quad(0x18);
        /// The bytes of frames received for one station.
        RECEIVED_UNICAST_BYTES: u64 = quad(0x28);
        /// The same for a group.
        RECEIVED_MULTICAST_BYTES: u64 = quad(0x30);
        /// The same for everyone.
        RECEIVED_BROADCAST_BYTES: u64 = quad(0x38);
        /// Frames sent to one station.
        SENT_UNICAST: u64 = quad(0x40);
        /// Frames sent to a group.
        SENT_MULTICAST: u64 = quad(0x48);
        /// Frames sent to everyone.
        SENT_BROADCAST: u64 = quad(0x50);
        /// The bytes of frames sent to one station.
        SENT_UNICAST_BYTES: u64 = quad(0x68);
        /// The same to a group.
        SENT_MULTICAST_BYTES: u64 = quad(0x70);
        /// The same to everyone.
        SENT_BROADCAST_BYTES: u64 = quad(0x78);
    }
}
