//! Requests about the port: its link, and which frames it takes.

use super::{ReplyHeader, RequestHeader};
use crate::{codes, layouts};

/// The bit for 100 Gb/s in a set of speeds.
pub const SPEED_100G_BIT: u16 = 0x800;

codes! {
    /// The state of a link.
    pub struct LinkState(u8) {
        /// There is no signal.
        DOWN = 0;
        /// There is a signal, but no link yet.
        SIGNAL = 1;
        /// Frames pass.
        UP = 2;
    }

    /// How a link's speed is chosen.
    pub struct AutoMode(u8) {
        /// It is set.
        FORCED = 0;
        /// It is negotiated.
        ALL_SPEEDS = 1;
        /// It is negotiated, from a set.
        SPEED_MASK = 4;
    }
}

layouts! {
    /// The port's queues. Seven more pairs like the first follow it.
    pub struct PortQueues[168, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// How many there are.
        COUNT: u8 = byte(0x08);
        /// How many can be lossless.
        LOSSLESS_COUNT: u8 = byte(0x09);
        /// The first queue's number, for transmit rings.
        FIRST_ID: u8 = byte(0x0f);
        /// Its use: 0 for ordinary traffic, 1 for lossless and 2 for congestion notices.
        FIRST_PROFILE: u8 = byte(0x10);
    }

    /// What the link can do.
    pub struct PhyCapabilities[40, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// How many ports the card has.
        PORTS: u8 = byte(0x09);
        /// The speeds that can be set.
        FORCED_SPEEDS: u16 = half(0x0a);
        /// The speeds that can be negotiated.
        AUTO_SPEEDS: u16 = half(0x0c);
    }

    /// The link's state and settings.
    pub struct PhyState[104, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// The state.
        LINK: LinkState = byte(0x08);
        /// The speed, in units of 100 Mb/s.
        SPEED: u16 = half(0x0a);
        /// Whether it is set to full duplex.
        FULL_DUPLEX_SET: bool = byte(0x0c)[0];
        /// The speeds that it has.
        SUPPORTED_SPEEDS: u16 = half(0x0e);
        /// The speed that is set, in units of 100 Mb/s.
        FORCED_SPEED: u16 = half(0x10);
        /// How the speed is chosen.
        AUTO_MODE: AutoMode = byte(0x12);
        /// The speeds that it offers.
        AUTO_SPEEDS: u16 = half(0x16);
        /// The cable: 1 for twisted pair, 2 for direct copper and 3 for fibre.
        MEDIUM: u8 = byte(0x24);
        /// Whether it lacks forward error correction.
        NO_FEC: bool = half(0x34)[0];
        /// Whether it runs at full duplex.
        FULL_DUPLEX: bool = byte(0x36)[0];
        /// The forced speed of a link that signals by PAM4, or zero.
        FORCED_PAM4_SPEED: u16 = half(0x5a);
    }

    /// Changes the link. Without `FORCE_DOWN` it brings the link up, with the settings that it had.
    pub struct ConfigurePhy[64, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// Applies the settings now.
        RESET: bool = word(0x10)[0];
        /// Sets `FORCED_SPEED` instead of negotiating.
        FORCE_SPEED: bool = word(0x10)[2];
        /// Takes the link down.
        FORCE_DOWN: bool = word(0x10)[14];
        /// Whether `AUTO_MODE` counts.
        HAS_AUTO_MODE: bool = word(0x14)[0];
        /// Whether `FORCED_PAM4_SPEED` is given.
        HAS_PAM4_SPEED: bool = word(0x14)[11];
        /// The port.
        PORT: u16 = half(0x18);
        /// The speed, in units of 100 Mb/s.
        FORCED_SPEED: u16 = half(0x1a);
        /// How the speed is chosen.
        AUTO_MODE: AutoMode = byte(0x1c);
        /// In place of `FORCED_SPEED`, that of a link that signals by PAM4.
        FORCED_PAM4_SPEED: u16 = half(0x2e);
    }

    /// What a VNIC, the target of received frames, can do.
    pub struct VnicCapabilities[24, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// The longest frame that it takes.
        MAX_FRAME: u16 = half(0x08);
        /// Whether it can move a VLAN tag to the completion.
        STRIPS_VLAN: bool = word(0x0c)[1];
        /// Whether it can take both RoCE and other frames.
        ROCE_DUAL: bool = word(0x0c)[3];
        /// How many TCP streams it can merge at once.
        MAX_AGGREGATIONS: u16 = half(0x10);
    }

    /// Makes a VNIC.
    pub struct AllocateVnic[24, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// Whether it is the function's default one.
        DEFAULT: bool = word(0x10)[0];
    }

    /// Sets a VNIC up.
    pub struct ConfigureVnic[48, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// Moves VLAN tags to the completion.
        STRIP_VLAN: bool = word(0x10)[1];
        /// It takes both RoCE and other frames.
        ROCE_DUAL: bool = word(0x10)[3];
        /// It takes only RoCE, and needs no rings.
        ROCE_ONLY: bool = word(0x10)[4];
        /// It takes both, and can copy RoCE frames to the host.
        ROCE_MIRRORING: bool = word(0x10)[6];
        /// Whether `MAX_FRAME` counts. On P5 it always does.
        HAS_MAX_FRAME: bool = word(0x14)[4];
        /// Whether `RECEIVE_RING` counts.
        HAS_RECEIVE_RING: bool = word(0x14)[5];
        /// Whether `COMPLETION_RING` counts.
        HAS_COMPLETION_RING: bool = word(0x14)[6];
        /// The VNIC.
        VNIC: u16 = half(0x18);
        /// The longest frame that it takes, with the Ethernet header and a tag.
        MAX_FRAME: u16 = half(0x22);
        /// The ring whose buffers get frames.
        RECEIVE_RING: u16 = half(0x24);
        /// The ring that reports them.
        COMPLETION_RING: u16 = half(0x26);
    }

    /// Sends the frames for an address to a VNIC.
    pub struct AllocateFilter[96, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// It applies to received frames.
        RECEIVE: bool = word(0x10)[0];
        /// It looks at the outer header of a tunnel.
        OUTERMOST: bool = word(0x10)[3];
        /// Whether `MAC` counts.
        HAS_MAC: bool = word(0x14)[0];
        /// Whether `MASK` counts.
        HAS_MASK: bool = word(0x14)[1];
        /// Whether `VNIC` counts.
        HAS_VNIC: bool = word(0x14)[15];
        /// The address.
        MAC: [u8; 6] = bytes(0x18);
        /// The bits of it that must match.
        MASK: [u8; 6] = bytes(0x20);
        /// The VNIC.
        VNIC: u16 = half(0x4e);
    }

    /// Names a new filter.
    pub struct FilterReply[24, Little] {
        /// What every reply starts with.
        HEADER: ReplyHeader = bytes(0x00);
        /// The filter.
        FILTER: u64 = quad(0x08);
    }

    /// Removes a filter.
    pub struct FreeFilter[24, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// The filter.
        FILTER: u64 = quad(0x10);
    }

    /// Says which frames a VNIC takes besides those of its filters.
    pub struct SetReceiveMask[56, Little] {
        /// What every request starts with.
        HEADER: RequestHeader = bytes(0x00);
        /// The VNIC.
        VNIC: u32 = word(0x10);
        /// Those for the listed groups.
        LISTED_MULTICAST: bool = word(0x14)[1];
        /// Those for any group.
        ALL_MULTICAST: bool = word(0x14)[2];
        /// Those for everyone.
        BROADCAST: bool = word(0x14)[3];
        /// All.
        PROMISCUOUS: bool = word(0x14)[4];
        /// The groups' addresses, of six bytes each.
        LIST_ADDRESS: u64 = quad(0x18);
        /// How many there are.
        LIST_LENGTH: u32 = word(0x20);
    }
}
