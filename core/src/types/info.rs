//! What a device and its ports are, and what they can do.

use core::fmt;

use crate::{CardClock, Error, Family, Gid, Guid, Lid, Mtu, Result};

/// What a device can do beyond reliable connections, which all have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Features(u32);

bitflags::bitflags! {
    impl Features: u32 {
        /// Unreliable connections (UC).
        const UNRELIABLE = 1;
        /// Unreliable datagrams (UD).
        const DATAGRAM = 1 << 1;
        /// Extended reliable connections.
        const XRC = 1 << 2;
        /// Shared receive queues.
        const SHARED_RECEIVE = 1 << 3;
        /// Compare-and-swap and fetch-and-add.
        const ATOMICS = 1 << 4;
        /// Multicast groups.
        const MULTICAST = 1 << 5;
        /// Memory windows of type 1.
        const WINDOWS_TYPE_1 = 1 << 6;
        /// Memory windows of type 2.
        const WINDOWS_TYPE_2 = 1 << 7;
        /// Local invalidate and send with invalidate.
        const INVALIDATE = 1 << 8;
        /// Changing a region in place.
        const REREGISTER = 1 << 9;
        /// Resizing a completion queue.
        const CQ_RESIZE = 1 << 10;
        /// Alternate paths and migration to them.
        const PATH_MIGRATION = 1 << 11;
        /// The send-queue-drained state.
        const SEND_DRAIN = 1 << 12;
        /// Completions that say when the card wrote them.
        const TIMESTAMPS = 1 << 13;
        /// Regions whose pages are found when they are used, and are not pinned.
        const ON_DEMAND = 1 << 14;
        /// Regions in another device's memory, such as a GPU's, that Linux exports as a dma-buf.
        const DMA_BUF = 1 << 15;
    }
}

impl Features {
    #[inline]
    pub(crate) fn require(self, wanted: Self) -> Result<()> {
        if self.contains(wanted) { Ok(()) } else { Err(Error::Unsupported(wanted)) }
    }
}

impl fmt::Display for Features {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}

/// The most that a device offers of each thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Protection domains.
    pub pds: u32,
    /// Memory regions.
    pub regions: u32,
    /// Bytes in one region.
    pub region_bytes: u64,
    /// Completion queues.
    pub cqs: u32,
    /// Completions in one queue.
    pub cq_capacity: u32,
    /// Vectors that completion events can be spread over.
    pub completion_vectors: u32,
    /// Queue pairs.
    pub qps: u32,
    /// Requests in one work queue.
    pub queue_depth: u32,
    /// Gather entries in one send.
    pub send_sges: u32,
    /// Scatter entries in one receive.
    pub recv_sges: u32,
    /// Reads and atomics that one queue pair has outstanding.
    pub reads_out: u8,
    /// Reads and atomics that one queue pair answers at a time.
    pub reads_in: u8,
    /// Shared receive queues.
    pub srqs: u32,
    /// Receives in one shared queue.
    pub srq_depth: u32,
    /// Scatter entries in one of its receives.
    pub srq_sges: u32,
    /// Multicast groups.
    pub multicast_groups: u32,
    /// Queue pairs in one group.
    pub group_members: u32,
}

/// What a device is and can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The driver that handles it.
    pub family: Family,
    /// The vendor's identifier.
    pub vendor_id: u32,
    /// The vendor's number for the part; for a PCI card, its device ID.
    pub part_id: u32,
    /// The hardware's revision.
    pub hardware_version: u32,
    /// The firmware's major, minor and patch version.
    pub firmware_version: [u16; 3],
    /// The card's GUID.
    pub node_guid: Guid,
    /// The GUID of the system that it is part of.
    pub system_guid: Guid,
    /// How many ports it has. They count from 1.
    pub ports: u8,
    /// What it can do.
    pub features: Features,
    /// How much it offers.
    pub limits: Limits,
    /// Its clock, if it has [`Features::TIMESTAMPS`].
    pub clock: Option<CardClock>,
}

impl DeviceInfo {
    /// A device with nothing, for a backend to fill in.
    #[doc(hidden)]
    pub fn blank(family: Family) -> Self {
        Self {
            family,
            vendor_id: 0,
            part_id: 0,
            hardware_version: 0,
            firmware_version: [0; 3],
            node_guid: Guid(0),
            system_guid: Guid(0),
            ports: 0,
            features: Features::empty(),
            limits: Limits::default(),
            clock: None,
        }
    }

    /// Gives it a clock, and with that timestamps.
    #[doc(hidden)]
    pub fn set_clock(&mut self, clock: Option<CardClock>) {
        self.clock = clock;
        self.features.set(Features::TIMESTAMPS, clock.is_some());
    }
}

/// How far a port has come up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum PortState {
    /// It has no link.
    Down,
    /// It has a link, and waits for a subnet manager.
    Init,
    /// A subnet manager is bringing it up.
    Armed,
    /// It carries traffic.
    Active,
}

impl PortState {
    /// The state that InfiniBand encodes as `code`. 5 is active with errors deferred.
    #[doc(hidden)]
    pub fn from_code(code: u8) -> Self {
        match code {
            2 => Self::Init,
            3 => Self::Armed,
            4 | 5 => Self::Active,
            _ => Self::Down,
        }
    }
}

/// What a port's cable carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum LinkLayer {
    /// InfiniBand: peers are addressed by LID.
    InfiniBand,
    /// Ethernet (RoCE): peers are addressed by GID.
    Ethernet,
}

/// A port's present state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// How far it has come up.
    pub state: PortState,
    /// What its cable carries.
    pub link_layer: LinkLayer,
    /// The largest MTU that it can have.
    pub max_mtu: Mtu,
    /// The MTU that it has.
    pub active_mtu: Mtu,
    /// Its first LID.
    pub lid: Lid,
    /// How many low bits of a LID choose a path to this port.
    pub lmc: u8,
    /// The subnet manager's LID.
    pub sm_lid: Lid,
    /// The service level that reaches the subnet manager.
    pub sm_service_level: u8,
    /// How many lanes the link uses.
    pub lanes: u8,
    /// The speed of one lane, in Mb/s.
    pub lane_mbps: u32,
    /// InfiniBand's capability mask.
    pub capabilities: u32,
    /// The largest message, in bytes.
    pub max_message_bytes: u32,
    /// The size of the GID table.
    pub gids: u16,
    /// The size of the P_Key table.
    pub pkeys: u16,
    /// Its Ethernet address, where peers cannot find that out by themselves.
    pub mac: Option<[u8; 6]>,
    /// How many management datagrams [`service`](crate::Device::service) has dropped because the
    /// firmware refused them, as it does one with a wrong M_Key. Zero where a kernel drives the card.
    pub refused_mads: u32,
    /// Whether every path from it needs a global route although it is on InfiniBand, as from a
    /// virtual function that shares its LID.
    pub needs_route: bool,
}

impl PortInfo {
    /// A port that is down, for a backend to fill in.
    #[doc(hidden)]
    pub fn blank(link_layer: LinkLayer) -> Self {
        Self {
            state: PortState::Down,
            link_layer,
            max_mtu: Mtu::B256,
            active_mtu: Mtu::B256,
            lid: Lid(0),
            lmc: 0,
            sm_lid: Lid(0),
            sm_service_level: 0,
            lanes: 0,
            lane_mbps: 0,
            capabilities: 0,
            max_message_bytes: 0,
            gids: 0,
            pkeys: 0,
            mac: None,
            refused_mads: 0,
            needs_route: false,
        }
    }

    /// Sets the lanes and their speed from InfiniBand's one-bit codes, as Linux extends them.
    #[doc(hidden)]
    pub fn set_link(&mut self, width: u8, speed: u16) {
        const LANES: [u8; 5] = [1, 4, 8, 12, 2];
        const MBPS: [u32; 9] =
            [2_500, 5_000, 10_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
        self.lanes = LANES.get(width.trailing_zeros() as usize).map_or(0, |&lanes| lanes);
        self.lane_mbps = MBPS.get(speed.trailing_zeros() as usize).map_or(0, |&mbps| mbps);
    }

    /// Succeeds if the port, whose number is `port`, carries traffic, and says why not otherwise.
    pub(crate) fn require_active(&self, port: u8) -> Result<()> {
        match (self.state, self.link_layer) {
            (PortState::Active, _) => Ok(()),
            (PortState::Down, _) | (_, LinkLayer::Ethernet) => Err(Error::PortDown { port }),
            _ => Err(Error::NoSubnetManager { port }),
        }
    }
}

/// The protocol that a GID is used with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which routers do not forward.
    RoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
}

/// A set of RoCE versions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct RoceVersions(u8);

bitflags::bitflags! {
    impl RoceVersions: u8 {
        /// RoCE v1.
        const V1 = 1;
        /// RoCE v2.
        const V2 = 1 << 1;
    }
}

impl RoceVersions {
    pub(crate) fn of(kind: GidKind) -> Self {
        match kind {
            GidKind::InfiniBand => Self::empty(),
            GidKind::RoceV1 => Self::V1,
            GidKind::RoceV2 => Self::V2,
        }
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u16,
    /// The address.
    pub gid: Gid,
    /// The protocol that it is used with.
    pub kind: GidKind,
}

impl GidEntry {
    #[doc(hidden)]
    pub fn new(index: u16, gid: Gid, kind: GidKind) -> Self {
        Self { index, gid, kind }
    }

    /// Higher for an address that more peers can reach.
    pub(crate) fn reach(&self) -> impl Ord + use<> {
        let address = core::net::Ipv6Addr::from(self.gid);
        let v2 = self.kind == GidKind::RoceV2;
        (v2, v2 && !address.is_unicast_link_local(), address.to_ipv4_mapped().is_some())
    }
}
