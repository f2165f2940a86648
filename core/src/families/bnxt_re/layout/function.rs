//! Requests about the PCI function: versions, capabilities and reservations.

use super::{Chip, ReplyHeader, RequestHeader};
use crate::layouts;

/// The version of the request interface that these layouts follow.
pub const INTERFACE_VERSION: [u8; 3] = [1, 10, 3];

layouts! {
    /// Asks for versions. It is the first request.
    pub struct VersionRequest[24, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// The driver's interface version.
        INTERFACE: [u8; 3] = bytes(0x10);
    }

    /// A version in four parts.
    pub struct LongVersion[8, Little] {
        /// The first part.
        MAJOR: u16 = half(0x00);
        /// The second.
        MINOR: u16 = half(0x02);
        /// The third.
        BUILD: u16 = half(0x04);
        /// The fourth.
        PATCH: u16 = half(0x06);
    }

    /// The versions of the chip and its firmware, and the channel's limits.
    pub struct VersionReply[176, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// The firmware's interface version.
        INTERFACE: [u8; 3] = bytes(0x08);
        /// The firmware's version.
        FIRMWARE: [u8; 4] = bytes(0x0c);
        /// Whether requests may be short.
        SHORT_SUPPORTED: bool = word(0x18)[2];
        /// Whether every request must be short.
        SHORT_REQUIRED: bool = word(0x18)[3];
        /// The RoCE firmware's version.
        ROCE_FIRMWARE: [u8; 4] = bytes(0x1c);
        /// The firmware's name, padded with zeros.
        FIRMWARE_NAME: [u8; 16] = bytes(0x20);
        /// The name of the package that it came in.
        PACKAGE_NAME: [u8; 16] = bytes(0x50);
        /// The chip.
        CHIP: Chip = half(0x70);
        /// Its revision.
        CHIP_REVISION: u8 = byte(0x72);
        /// Its metal revision.
        CHIP_METAL: u8 = byte(0x73);
        /// The longest request that fits the window.
        WINDOW_SIZE: u16 = half(0x76);
        /// The longest reply.
        MAX_REPLY_SIZE: u16 = half(0x78);
        /// How long to wait for a reply. Zero means 500.
        DEFAULT_TIMEOUT_MS: u16 = half(0x7a);
        /// The firmware is still starting.
        NOT_READY: bool = byte(0x7c)[0];
        /// Whether the versions below are filled in.
        HAS_LONG_VERSIONS: bool = byte(0x7c)[1];
        /// The interface version.
        LONG_INTERFACE: LongVersion = bytes(0x80);
        /// The firmware's version.
        LONG_FIRMWARE: LongVersion = bytes(0x88);
        /// The RoCE firmware's version.
        LONG_ROCE_FIRMWARE: LongVersion = bytes(0xa0);
        /// The longest request that a short one may point to.
        MAX_REQUEST_SIZE: u16 = half(0xa8);
        /// The longest that anything takes. Zero means 40.
        MAX_TIMEOUT_S: u16 = half(0xaa);
    }

    /// Resets the function.
    pub struct ResetRequest[24, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// Zero resets the function and its virtual functions.
        LEVEL: u8 = byte(0x16);
    }

    /// A question about a function.
    pub struct FunctionRequest[24, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// The function: [`super::NONE`] for the sender.
        FUNCTION: u16 = half(0x10);
    }

    /// What a function can do.
    pub struct FunctionCapabilities[144, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// Its number.
        FUNCTION: u16 = half(0x08);
        /// Its port, from 0.
        PORT: u16 = half(0x0a);
        /// Whether it speaks RoCE straight over Ethernet.
        ROCE_V1: bool = word(0x0c)[3];
        /// Whether it speaks RoCE over UDP.
        ROCE_V2: bool = word(0x0c)[4];
        /// Whether requests can be pushed through a write-combining page.
        ROCE_PUSH: bool = word(0x0c)[20];
        /// Its permanent address.
        MAC: [u8; 6] = bytes(0x10);
        /// The most tables for spreading frames.
        MAX_RSS_TABLES: u16 = half(0x16);
        /// The most Ethernet completion rings.
        MAX_COMPLETION_RINGS: u16 = half(0x18);
        /// The most transmit rings.
        MAX_TRANSMIT_RINGS: u16 = half(0x1a);
        /// The most receive and aggregation rings.
        MAX_RECEIVE_RINGS: u16 = half(0x1c);
        /// The most address filters.
        MAX_FILTERS: u16 = half(0x1e);
        /// The most VNICs.
        MAX_VNICS: u16 = half(0x20);
        /// The most statistics contexts.
        MAX_STATISTICS: u16 = half(0x26);
        /// The most multicast addresses in a receive mask.
        MAX_MULTICAST_FILTERS: u32 = word(0x40);
        /// Whether the backing store must be set up by a later pair of requests.
        BACKING_STORE_V2_REQUIRED: bool = word(0x50)[27];
    }

    /// How much a function may reserve.
    pub struct ResourceLimits[88, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// The most MSI-X vectors, and so notification rings.
        MAX_VECTORS: u16 = half(0x0a);
        /// The most tables for spreading frames.
        MAX_RSS_TABLES: u16 = half(0x10);
        /// The most Ethernet completion rings.
        MAX_COMPLETION_RINGS: u16 = half(0x14);
        /// The most transmit rings.
        MAX_TRANSMIT_RINGS: u16 = half(0x18);
        /// The most receive and aggregation rings.
        MAX_RECEIVE_RINGS: u16 = half(0x1c);
        /// The most address filters.
        MAX_FILTERS: u16 = half(0x20);
        /// The most VNICs.
        MAX_VNICS: u16 = half(0x24);
        /// The most statistics contexts.
        MAX_STATISTICS: u16 = half(0x28);
    }

    /// Reserves resources, and names the ring for events. Later firmware takes 32 more bytes.
    pub struct ConfigureFunction[128, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// The function: [`super::NONE`] for the sender.
        FUNCTION: u16 = half(0x10);
        /// How many MSI-X vectors, and so notification rings, to reserve.
        VECTORS: u16 = half(0x12);
        /// If any is set, the firmware only says whether it could reserve that much.
        ONLY_TEST: u8 = word(0x14)[20:13];
        /// The same.
        ONLY_TEST_VECTORS: bool = word(0x14)[23];
        /// Whether `RSS_TABLES` counts.
        HAS_RSS_TABLES: bool = word(0x18)[2];
        /// Whether `COMPLETION_RINGS` counts.
        HAS_COMPLETION_RINGS: bool = word(0x18)[3];
        /// Whether `TRANSMIT_RINGS` counts.
        HAS_TRANSMIT_RINGS: bool = word(0x18)[4];
        /// Whether `RECEIVE_RINGS` counts.
        HAS_RECEIVE_RINGS: bool = word(0x18)[5];
        /// Whether `VNICS` counts.
        HAS_VNICS: bool = word(0x18)[7];
        /// Whether `STATISTICS` counts.
        HAS_STATISTICS: bool = word(0x18)[8];
        /// Whether `EVENT_RING` counts.
        HAS_EVENT_RING: bool = word(0x18)[14];
        /// Whether `CACHE_LINE` counts.
        HAS_CACHE_LINE: bool = word(0x18)[20];
        /// Whether `VECTORS` counts.
        HAS_VECTORS: bool = word(0x18)[21];
        /// How many tables for spreading frames to reserve.
        RSS_TABLES: u16 = half(0x20);
        /// How many Ethernet completion rings.
        COMPLETION_RINGS: u16 = half(0x22);
        /// How many transmit rings.
        TRANSMIT_RINGS: u16 = half(0x24);
        /// How many receive and aggregation rings.
        RECEIVE_RINGS: u16 = half(0x26);
        /// How many VNICs.
        VNICS: u16 = half(0x2a);
        /// How many statistics contexts.
        STATISTICS: u16 = half(0x2c);
        /// The notification ring that gets [`super::AsyncEvent`]s.
        EVENT_RING: u16 = half(0x50);
        /// The host's cache line: 0 for 64 bytes and 1 for 128.
        CACHE_LINE: u8 = byte(0x55)[1:0];
    }

    /// What a function has now.
    pub struct FunctionSettings[160, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// Its number.
        FUNCTION: u16 = half(0x08);
        /// Its port, from 0.
        PORT: u16 = half(0x0a);
        /// Its address.
        MAC: [u8; 6] = bytes(0x10);
        /// How many tables for spreading frames are reserved.
        RSS_TABLES: u16 = half(0x18);
        /// How many Ethernet completion rings.
        COMPLETION_RINGS: u16 = half(0x1a);
        /// How many transmit rings.
        TRANSMIT_RINGS: u16 = half(0x1c);
        /// How many receive and aggregation rings.
        RECEIVE_RINGS: u16 = half(0x1e);
        /// How many VNICs.
        VNICS: u16 = half(0x22);
        /// The largest Ethernet MTU. Zero means 9500.
        MAX_MTU: u16 = half(0x2e);
        /// How many statistics contexts are reserved.
        STATISTICS: u16 = half(0x46);
        /// How many MSI-X vectors.
        VECTORS: u16 = half(0x48);
        /// How much of the doorbell BAR must be mapped uncached.
        ETHERNET_DOORBELL_KIB: u16 = half(0x4c);
        /// On P7, where the doorbell pages start.
        DOORBELL_BASE_KIB: u16 = half(0x54);
    }

    /// Announces the driver, and says which events it wants.
    pub struct RegisterDriver[112, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// Whether `VERSION` is filled in.
        LONG_VERSION: bool = word(0x10)[2];
        /// Whether `SYSTEM` counts.
        HAS_SYSTEM: bool = word(0x14)[0];
        /// Whether a version is given.
        HAS_VERSION: bool = word(0x14)[1];
        /// Whether `EVENTS` counts.
        HAS_EVENTS: bool = word(0x14)[4];
        /// The operating system: 1 for one that has no number, and 0x24 for Linux.
        SYSTEM: u16 = half(0x18);
        /// The driver's version.
        SHORT_VERSION: [u8; 3] = bytes(0x1a);
        /// A bit for each [`super::AsyncEventKind`], from the lowest of the first byte.
        EVENTS: [u8; 32] = bytes(0x48);
        /// The first of those bits.
        WANTS_LINK_STATUS: bool = byte(0x48)[0];
        /// The driver's version.
        VERSION: LongVersion = bytes(0x68);
    }
}
