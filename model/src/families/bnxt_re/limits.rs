//! What the card says of itself.

use bareverbs::{Guid, Mtu};

use super::layout::*;
use crate::Figure;
use crate::figure::figures;
use crate::function::config::{Bar, Header};
use crate::subnet::Identity;

pub(super) const FIGURES: &[Figure] = figures! {
    DEVICE,
    [VersionReply: CHIP_REVISION]
    [BackingStoreNeeds: REGION_UNIT]
    [RoceLimits: MAX_REGION_SIZE MAX_OUTGOING_READS MAX_INCOMING_READS MAX_SRQ_SGES NO_ATOMICS]
};

const DEVICE_ID: u16 = 0x1750;
const P7_DEVICE_ID: u16 = 0x1760;
const BROADCOM_OUI: u32 = 0x00_1018;
/// An Ethernet controller, of revision 0x11.
const CLASS: u32 = 0x0200_0011;
const MSIX_BAR: u8 = 4;
const DOORBELL_BAR_SIZE: u32 = 4 << 20;
/// A name, and read-only part and serial numbers. Linux warns of a card that has none.
const VPD: &[u8] = b"\x82\x0f\x00bareverbs model\x90\x0f\x00PN\x08BCM57508SN\x010\x78";

pub(super) const FIRMWARE_VERSION: [u8; 4] = [227, 0, 1, 0];
/// A guest on a busy machine needs longer than the default.
const REQUEST_TIMEOUT_MS: u16 = 10_000;
pub(super) const MAX_REQUEST: usize = 512;
const MAX_REPLY: u16 = 512;
pub(super) const MAX_MTU: u16 = 9500;
/// With an Ethernet header and two tags.
pub(super) const MAX_FRAME: u16 = MAX_MTU + 22;
pub(super) const SPEED_100G: u16 = 1000;
const DIRECT_COPPER: u8 = 2;
/// The port's only queue.
pub(super) const PORT_QUEUE: u8 = 0;

pub(super) const VECTORS: u16 = 32;
pub(super) const COMPLETION_RINGS: u16 = 32;
pub(super) const TRANSMIT_RINGS: u16 = 16;
pub(super) const RECEIVE_RINGS: u16 = 32;
pub(super) const VNICS: u16 = 8;
pub(super) const RSS_TABLES: u16 = 8;
pub(super) const STATISTICS: u16 = 31;
pub(super) const FILTERS: u16 = 32;
pub(super) const MULTICAST_FILTERS: u32 = 64;
pub(super) const MAX_RING_ENTRIES: u32 = 1 << 17;

pub(super) const MAX_PDS: u32 = 1 << 16;
pub(super) const MAX_GIDS: u8 = 32;
/// With the entries that drivers keep free, a send ring then has at most a power of two.
pub(super) const MAX_QP_DEPTH: u32 = (1 << 15) - RESERVED_SENDS as u32;
/// A CQE names a slot in 16 bits.
pub(super) const MAX_SEND_SLOTS: u32 = 1 << 16;
pub(super) const MAX_CQ_DEPTH: u32 = (1 << 18) - 1;
pub(super) const MAX_SRQ_DEPTH: u32 = 1 << 15;
pub(super) const MAX_READS: u8 = 126;
/// No query gives it. It is what Linux reports, in `bnxt_re_query_port`.
pub(super) const MAX_MESSAGE: u32 = 1 << 30;
pub(super) const MAX_REGION_SIZE: u64 = 1 << 39;

pub(super) static HEADER: Header = Header {
    vendor: VENDOR_ID,
    device: DEVICE_ID,
    class: CLASS,
    bars: &[
        Bar { index: REGISTER_BAR, size: 1 << 16, prefetchable: true },
        Bar { index: DOORBELL_BAR, size: DOORBELL_BAR_SIZE, prefetchable: true },
        Bar { index: MSIX_BAR, size: 1 << 16, prefetchable: true },
    ],
    msix_vectors: VECTORS,
    msix_table: MSIX_BAR as u32,
    hazard: 0..0,
    vpd: VPD,
    has_vendor_capability: false,
    doorbells: (DOORBELL_BAR, 0),
    reads_bytes: false,
};

pub(super) static P7_HEADER: Header = Header { device: P7_DEVICE_ID, hazard: 0..0, ..HEADER };

/// A P7 says where its doorbell pages start, and where those for programs do.
pub(super) fn with_doorbells(settings: FunctionSettings) -> FunctionSettings {
    let base = (P5_DOORBELL_BASE >> 10) as u16;
    settings
        .with(FunctionSettings::DOORBELL_BASE_KIB, base)
        .with(FunctionSettings::ETHERNET_DOORBELL_KIB, 2 * base)
}

pub(super) fn identity(node_guid: Guid) -> Identity {
    Identity {
        node_guid,
        vendor_id: BROADCOM_OUI,
        device_id: DEVICE_ID,
        revision: 1,
        ports: 1,
        max_mtu: Mtu::B4096,
        // The engine has an entry for each version of RoCE.
        gids: 2 * MAX_GIDS,
        pkeys: 1,
        description: "bareverbs model of a BCM57508",
    }
}

/// How many doorbell pages of `1 << shift` bytes there are.
pub(super) fn doorbell_pages(shift: u8) -> u32 {
    (DOORBELL_BAR_SIZE - P5_DOORBELL_BASE as u32) >> shift
}

fn long_version(parts: &[u8]) -> LongVersion {
    use LongVersion as V;
    let fields = [V::MAJOR, V::MINOR, V::BUILD, V::PATCH].into_iter().zip(parts);
    fields.fold(V::ZERO, |version, (field, &part)| version.with(field, part.into()))
}

pub(super) fn version(is_p7: bool) -> VersionReply {
    use VersionReply as V;
    V::ZERO
        .with(V::INTERFACE, INTERFACE_VERSION)
        .with(V::FIRMWARE, FIRMWARE_VERSION)
        .with(V::ROCE_FIRMWARE, FIRMWARE_VERSION)
        .with(V::FIRMWARE_NAME, *b"bareverbs model\0")
        .with(V::SHORT_SUPPORTED, true)
        .with(V::CHIP, if is_p7 { Chip::BCM57608 } else { Chip::BCM57508 })
        .with(V::CHIP_REVISION, 1)
        .with(V::WINDOW_SIZE, REQUEST_WINDOW_SIZE as u16)
        .with(V::MAX_REPLY_SIZE, MAX_REPLY)
        .with(V::DEFAULT_TIMEOUT_MS, REQUEST_TIMEOUT_MS)
        .with(V::HAS_LONG_VERSIONS, true)
        .with(V::LONG_INTERFACE, long_version(&INTERFACE_VERSION))
        .with(V::LONG_FIRMWARE, long_version(&FIRMWARE_VERSION))
        .with(V::LONG_ROCE_FIRMWARE, long_version(&FIRMWARE_VERSION))
        .with(V::MAX_REQUEST_SIZE, MAX_REQUEST as u16)
}

/// The function's own number.
pub(super) const FUNCTION: u16 = 1;

pub(super) fn capabilities(mac: [u8; 6]) -> FunctionCapabilities {
    use FunctionCapabilities as C;
    C::ZERO
        .with(C::FUNCTION, FUNCTION)
        .with(C::ROCE_V1, true)
        .with(C::ROCE_V2, true)
        .with(C::MAC, mac)
        .with(C::MAX_RSS_TABLES, RSS_TABLES)
        .with(C::MAX_COMPLETION_RINGS, COMPLETION_RINGS)
        .with(C::MAX_TRANSMIT_RINGS, TRANSMIT_RINGS)
        .with(C::MAX_RECEIVE_RINGS, RECEIVE_RINGS)
        .with(C::MAX_FILTERS, FILTERS)
        .with(C::MAX_VNICS, VNICS)
        .with(C::MAX_STATISTICS, STATISTICS)
        .with(C::MAX_MULTICAST_FILTERS, MULTICAST_FILTERS)
}

pub(super) fn resources() -> ResourceLimits {
    use ResourceLimits as R;
    R::ZERO
        .with(R::MAX_VECTORS, VECTORS)
        .with(R::MAX_RSS_TABLES, RSS_TABLES)
        .with(R::MAX_COMPLETION_RINGS, COMPLETION_RINGS)
        .with(R::MAX_TRANSMIT_RINGS, TRANSMIT_RINGS)
        .with(R::MAX_RECEIVE_RINGS, RECEIVE_RINGS)
        .with(R::MAX_FILTERS, FILTERS)
        .with(R::MAX_VNICS, VNICS)
        .with(R::MAX_STATISTICS, STATISTICS)
}

pub(super) fn port_queues() -> PortQueues {
    PortQueues::ZERO.with(PortQueues::COUNT, 1).with(PortQueues::FIRST_ID, PORT_QUEUE)
}

pub(super) fn phy_capabilities() -> PhyCapabilities {
    use PhyCapabilities as P;
    P::ZERO
        .with(P::PORTS, 1)
        .with(P::FORCED_SPEEDS, SPEED_100G_BIT)
        .with(P::AUTO_SPEEDS, SPEED_100G_BIT)
}

/// A port whose peer does not negotiate has a forced speed among the card's own settings.
pub(super) fn phy_state(up: bool, is_forced: bool) -> PhyState {
    use PhyState as P;
    let forced = P::ZERO.with(P::AUTO_MODE, AutoMode::FORCED).with(P::FORCED_SPEED, SPEED_100G);
    let negotiated =
        P::ZERO.with(P::AUTO_MODE, AutoMode::SPEED_MASK).with(P::AUTO_SPEEDS, SPEED_100G_BIT);
    if is_forced { forced } else { negotiated }
        .with(P::LINK, if up { LinkState::UP } else { LinkState::DOWN })
        .with(P::SPEED, if up { SPEED_100G } else { 0 })
        .with(P::FULL_DUPLEX_SET, true)
        .with(P::FULL_DUPLEX, true)
        .with(P::SUPPORTED_SPEEDS, SPEED_100G_BIT)
        .with(P::MEDIUM, DIRECT_COPPER)
        .with(P::NO_FEC, true)
}

pub(super) fn vnic_capabilities() -> VnicCapabilities {
    use VnicCapabilities as V;
    V::ZERO.with(V::MAX_FRAME, MAX_FRAME).with(V::STRIPS_VLAN, true).with(V::ROCE_DUAL, true)
}

/// The limits that do not depend on the backing store.
pub(super) fn roce(is_p7: bool) -> RoceLimits {
    use RoceLimits as R;
    let p7 = R::ZERO
        .with(R::MAX_VARIABLE_SGES, VARIABLE_MAX_SGES as u8)
        .with(R::MAX_VARIABLE_INLINE, (VARIABLE_MAX_SGES * SLOT_SIZE) as u16)
        .with(R::RETRANSMIT_TABLE, RetransmitTable::HOST_MSN);
    if is_p7 { p7 } else { R::ZERO.with(R::RETRANSMIT_TABLE, RetransmitTable::HOST_PSN) }
        .with(R::MAX_REGION_SIZE, MAX_REGION_SIZE)
        .with(R::MAX_QP_DEPTH, MAX_QP_DEPTH as u16)
        .with(R::MAX_CQ_DEPTH, MAX_CQ_DEPTH)
        .with(R::MAX_SRQ_DEPTH, MAX_SRQ_DEPTH)
        .with(R::MAX_PDS, MAX_PDS)
        .with(R::MAX_SGES, FIXED_MAX_SGES as u8)
        .with(R::MAX_SRQ_SGES, FIXED_MAX_SGES as u8)
        .with(R::MAX_INLINE, FIXED_MAX_INLINE as u32)
        .with(R::MAX_OUTGOING_READS, MAX_READS)
        .with(R::MAX_INCOMING_READS, MAX_READS)
        .with(R::MAX_PKEYS, 1)
        .with(R::MAX_GIDS, MAX_GIDS.into())
}
