//! The mailboxes of an Ethernet port (Linux, `mlx4/port.c` and `mlx4_ib_update_gids_v1_v2`).

use crate::{Gid, Qpn, codes, layouts};

/// The operation modifier of `SET_PORT` for an Ethernet port.
pub const SET_ETHERNET_PORT: u8 = 1;
/// The entries of a port's MAC table, of its VLAN table and of its GID table.
pub const PORT_TABLE_ENTRIES: usize = 128;
/// The first entry of the VLAN table that is a VLAN. Those before stand for none, and for any other.
pub const FIRST_VLAN_INDEX: u8 = 2;
/// The size of `SET_VLAN_FLTR`'s mailbox: one big-endian number, whose bit `n` lets VLAN `n` in.
pub const VLAN_FILTER_BYTES: usize = 512;
/// What `SET_PORT` adds to the MTU for the longest frame: a header, two tags and a checksum.
pub const FRAME_OVERHEAD: u16 = 26;
/// The UDP port of RoCE v2.
pub const ROCE_UDP_PORT: u16 = 4791;

codes! {
    /// What `SENSE_PORT` has found at the other end of the cable.
    pub struct Sensed(u8) {
        /// Nothing.
        NOTHING = 0;
        /// InfiniBand.
        INFINIBAND = 1;
        /// Ethernet.
        ETHERNET = 2;
    }

    /// What `SET_PORT` sets on Ethernet. It lies above the port in the input modifier.
    pub struct PortSetting(u8) {
        /// A [`PortGeneral`].
        GENERAL = 0;
        /// A [`PortReceiver`].
        RECEIVER = 1;
        /// Every [`MacEntry`].
        MAC_TABLE = 2;
        /// Every [`VlanEntry`].
        VLAN_TABLE = 3;
        /// Every GID, on a card that has only RoCE v1.
        GID_TABLE = 5;
        /// The traffic class of each priority.
        PRIORITIES = 8;
        /// The share of each traffic class.
        SCHEDULER = 9;
        /// Every [`RoceAddress`], on a card that has RoCE v2 too.
        ROCE_ADDRESSES = 0x0d;
    }

    /// The operation modifier of `SET_MCAST_FLTR`.
    pub struct GroupFilter(u8) {
        /// Lets in the address in the input parameter. Its top bit empties the filter first.
        ADD = 0;
        /// Lets every group in.
        DISABLE = 1;
        /// Lets in only those that have been added.
        ENABLE = 2;
    }

    /// The versions of RoCE that a port or a queue pair uses.
    pub struct RoceMode(u8) {
        /// RoCE v1.
        V1 = 0;
        /// For a queue pair or an address, RoCE v2. For a port, both.
        V2 = 2;
    }
}

layouts! {
    /// A port's frame size, flow control and versions of RoCE.
    pub struct PortGeneral[0x40, Big] {
        /// Whether `USER_MTU` is given.
        SET_USER_MTU: bool = byte(0x02)[5];
        /// Whether `ROCE_MODE` is given.
        SET_ROCE_MODE: bool = byte(0x03)[4];
        /// Whether `SEND_PAUSE` is given.
        SET_SEND_PAUSE: bool = byte(0x03)[2];
        /// Whether `HEED_PAUSE` is given.
        SET_HEED_PAUSE: bool = byte(0x03)[1];
        /// Whether `LONGEST_FRAME` is given.
        SET_LONGEST_FRAME: bool = byte(0x03)[0];
        /// The versions of RoCE.
        ROCE_MODE: RoceMode = byte(0x04)[6:4];
        /// The most bytes in a frame.
        LONGEST_FRAME: u16 = half(0x06);
        /// The port sends pause frames.
        SEND_PAUSE: bool = byte(0x08)[7];
        /// The port obeys pause frames.
        HEED_PAUSE: bool = byte(0x0c)[7];
        /// The MTU as the user knows it.
        USER_MTU: u16 = half(0x1a);
    }

    /// Which queue pair takes the frames that are not RoCE, unless the multicast table steers them.
    pub struct PortReceiver[0x20, Big] {
        /// The queue pair for the first entry of the MAC table.
        FIRST_QPN: Qpn = word(0x00)[23:0];
        /// How many bits of an entry's index are added to that.
        MAC_BITS: u8 = byte(0x05);
        /// The index of an address that the table lacks.
        OTHER_MAC_INDEX: u8 = byte(0x0b);
        /// The VLAN index of a frame with no tag.
        NO_VLAN_INDEX: u8 = byte(0x0d)[6:0];
        /// The index of a VLAN that the table lacks.
        OTHER_VLAN_INDEX: u8 = byte(0x0f)[6:0];
        /// Frames for other stations go to `PROMISCUOUS_QPN`.
        PROMISCUOUS: bool = word(0x14)[31];
        /// That queue pair.
        PROMISCUOUS_QPN: Qpn = word(0x14)[23:0];
        /// Unless this is zero, frames for groups go to `GROUP_QPN`.
        GROUP_MODE: u8 = word(0x18)[31:30];
        /// That queue pair.
        GROUP_QPN: Qpn = word(0x18)[23:0];
    }

    /// An entry of a port's MAC table.
    pub struct MacEntry[8, Big] {
        /// The entry is in use.
        VALID: bool = byte(0x00)[7];
        /// The address.
        MAC: [u8; 6] = bytes(0x02);
    }

    /// An entry of a port's VLAN table.
    pub struct VlanEntry[4, Big] {
        /// The entry is in use.
        VALID: bool = word(0x00)[31];
        /// The VLAN.
        VLAN: u16 = word(0x00)[11:0];
    }

    /// An entry of a port's GID table.
    pub struct RoceAddress[32, Big] {
        /// The address.
        GID: Gid = bytes(0x00);
        /// It is for RoCE v2 over IPv6.
        IS_IPV6: bool = byte(0x1a)[0];
        /// Its version.
        VERSION: RoceMode = byte(0x1b);
    }

    /// The mailbox of `CONFIG_DEV`.
    pub struct ConfigureDevice[0x40, Big] {
        /// Whether `ROCE_UDP_PORT` is given.
        SET_ROCE_UDP_PORT: bool = word(0x00)[3];
        /// The UDP port that marks a packet as RoCE v2.
        ROCE_UDP_PORT: u16 = half(0x16);
    }

    /// What a multicast table's entry has in place of a GID, where it steers frames.
    pub struct SteeringKey[16, Big] {
        /// The port, from 1.
        PORT: u8 = byte(0x05);
        /// The address is one station's.
        IS_UNICAST: bool = byte(0x07)[1];
        /// The address.
        MAC: [u8; 6] = bytes(0x0a);
    }
}
