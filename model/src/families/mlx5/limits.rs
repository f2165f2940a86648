//! What this ConnectX-4 says about itself. The figures are a real card's where they cost nothing.

use core::ops::Range;

use bareverbs::{Guid, Mtu};

use super::Chip;
use super::layout::*;
use crate::Figure;
use crate::families::mellanox::{self, receive::MAX_RECEIVE_WQE};
use crate::figure::figures;
use crate::function::config::{Bar, Header};
use crate::subnet::Identity;

pub(super) const FIGURES: &[Figure] = figures! {
    DEVICE,
    [Versions: MAJOR MINOR SUBMINOR]
    [Capabilities:
        LOG_MAX_QPS LOG_MAX_CQS LOG_MAX_SRQS LOG_MAX_RMPS LOG_MAX_KEYS LOG_MAX_PDS LOG_MAX_XRCDS
        LOG_MAX_GROUPS MAX_GROUP_MEMBERS LOG_MAX_QP_SIZE LOG_MAX_SRQ_SIZE LOG_MAX_CQ_SIZE
        LOG_MAX_EQ_SIZE LOG_MAX_INITIATOR_DEPTH LOG_MAX_RESPONDER_DEPTH LOG_MIN_PAGE MAX_SEND_WQE
        MAX_RECEIVE_WQE STATIC_RATES BLUEFLAME UC XRC ATOMICS WINDOWS CQ_RESIZE]
};

const DEVICE_ID: u16 = 0x1013;
const NETWORK_CONTROLLER: u32 = 0x0280_0000;
pub(super) const FIRMWARE: Versions =
    Versions([0, 28, 0, 12, 0, INTERFACE_REVISION as u8, 0x07, 0xd6]);

pub(super) const BAR_BYTES: u32 = 1 << 23;
/// The pages before it hold the initialisation segment and the MSI-X table.
pub(super) const FIRST_UAR: u32 = 0x10;
pub(super) const LOG_BLUEFLAME: u8 = 9;

/// Log2 of the number of QPs, of CQs and of SRQs.
pub(super) const LOG_MAX_QUEUES: u8 = 18;
pub(super) const LOG_MAX_KEYS: u8 = 20;
pub(super) const LOG_MAX_DOMAINS: u8 = 17;
pub(super) const LOG_MAX_EQS: u8 = 8;
pub(super) const LOG_MAX_ETHERNET_OBJECTS: u8 = 10;
pub(super) const LOG_MAX_WORK_QUEUE: u8 = 15;
pub(super) const LOG_MAX_RING: u8 = 22;
pub(super) const LOG_MAX_MESSAGE: u8 = 30;
pub(super) const LOG_MAX_DEPTH: u8 = 4;
pub(super) const LOG_MAX_GROUPS: u8 = 16;
pub(super) const MAX_GROUP_MEMBERS: u32 = 240;
pub(super) const MAX_SEND_WQE: usize = 1024;
/// The most bytes in a frame, with its tag and its checksum.
pub(super) const MAX_FRAME: u16 = 10_000;
pub(super) const ROCE_GIDS: u8 = 64;

pub(super) static HEADER: Header = Header {
    vendor: PCI_VENDOR,
    device: DEVICE_ID,
    class: NETWORK_CONTROLLER,
    bars: &[Bar { index: 0, size: BAR_BYTES, prefetchable: true }],
    msix_vectors: 32,
    msix_table: 0x2000,
    hazard: 0..0,
    vpd: &[],
    // Linux warns without it (`mlx5_pci_vsc_init`).
    has_vendor_capability: true,
    doorbells: (0, SEGMENT_BYTES),
    reads_bytes: true,
};

/// The numbers of a kind of object. The firmware keeps the first for itself.
pub(super) fn numbers(log: u8) -> Range<u32> {
    0x40..1 << log
}

pub(super) fn identity(node_guid: Guid, is_ethernet: bool) -> Identity {
    Identity {
        node_guid,
        vendor_id: mellanox::OUI,
        device_id: DEVICE_ID,
        revision: 0,
        ports: 1,
        max_mtu: Mtu::B4096,
        gids: if is_ethernet { ROCE_GIDS } else { 8 },
        pkeys: 128,
        description: "bareverbs model of a ConnectX-4",
    }
}

pub(super) fn adapter() -> AdapterReply {
    AdapterReply::ZERO
        .with(AdapterReply::VENDOR, mellanox::OUI)
        .with(AdapterReply::BOARD, *b"BAREVERBS_MODEL\0")
}

impl Chip {
    pub(super) fn mac(&self) -> [u8; 6] {
        let [a, b, c, _, _, d, e, f] = self.guid.0.to_be_bytes();
        [a, b, c, d, e, f]
    }

    /// The capabilities in use.
    pub(super) fn caps(&self) -> Capabilities {
        self.choices.caps.unwrap_or_else(|| self.most_caps())
    }

    /// The most that a driver may choose.
    pub(super) fn most_caps(&self) -> Capabilities {
        use Capabilities as C;
        let (is_early, is_ethernet) = (self.spec.early_firmware, self.is_ethernet);
        let mut caps = C::ZERO
            .with(C::VIRTUAL_PORTS, !is_early && !is_ethernet)
            .with(C::CQE_VERSION, (!is_early).into())
            .with(C::UMR_KEEPS_PAGE_SIZE, is_early)
            .with(C::PAGE_FAULTS, !is_early)
            .with(C::BLUEFLAME, self.spec.blueflame)
            .with(C::MIGRATION, !is_ethernet)
            .with(C::STATIC_RATES, 0x7f80)
            .with(C::MAX_SEND_WQE, MAX_SEND_WQE as u16)
            .with(C::MAX_RECEIVE_WQE, MAX_RECEIVE_WQE as u16)
            .with(C::MAX_GROUP_MEMBERS, MAX_GROUP_MEMBERS)
            // The clock is the fabric's, and so counts nanoseconds.
            .with(C::CLOCK_MHZ, 1000)
            .with(C::CLOCK_KHZ, 1_000_000);
        let transports = [C::RC, C::UC, C::UD, C::XRC, C::ATOMICS, C::WINDOWS, C::LONG_UMR_OFFSETS];
        let queues = [C::CQ_RESIZE, C::CQ_MODERATION, C::CQ_OVERRUN_IGNORE, C::BLOCK_LOOPBACK];
        for feature in
            transports.into_iter().chain(queues).chain([C::PKEY_COUNTER, C::QKEY_COUNTER])
        {
            caps.set(feature, true);
        }
        for feature in [C::IS_ETHERNET, C::ROCE, C::ETHERNET_OFFLOADS, C::FLOW_TABLES] {
            caps.set(feature, is_ethernet);
        }
        for (fields, value) in [
            (
                &[C::LOG_MAX_QPS, C::LOG_MAX_CQS, C::LOG_MAX_SRQS, C::LOG_MAX_RMPS][..],
                LOG_MAX_QUEUES,
            ),
            (&[C::LOG_MAX_QP_SIZE, C::LOG_MAX_SRQ_SIZE, C::LOG_MAX_WQ_SIZE], LOG_MAX_WORK_QUEUE),
            (&[C::LOG_MAX_CQ_SIZE, C::LOG_MAX_EQ_SIZE], LOG_MAX_RING),
            (&[C::LOG_MAX_PDS, C::LOG_MAX_XRCDS], LOG_MAX_DOMAINS),
            (&[C::LOG_MAX_INITIATOR_DEPTH, C::LOG_MAX_RESPONDER_DEPTH], LOG_MAX_DEPTH),
            (&[C::LOG_MAX_SQS, C::LOG_MAX_RQS, C::LOG_MAX_RQTS], LOG_MAX_ETHERNET_OBJECTS),
            (
                &[C::LOG_MAX_TIRS, C::LOG_MAX_TISES, C::LOG_MAX_TRANSPORT_DOMAINS],
                LOG_MAX_ETHERNET_OBJECTS,
            ),
            (
                &[
                    C::LOG_MAX_VLANS,
                    C::LOG_MAX_MULTICAST_MACS,
                    C::LOG_MAX_UNICAST_MACS,
                    C::LOG_MAX_RQT_SIZE,
                ],
                8,
            ),
            (&[C::PORTS, C::TRAFFIC_CLASSES, C::MAX_INDIRECTION], 1),
            (&[C::LOG_MAX_KEYS], LOG_MAX_KEYS),
            (&[C::LOG_MAX_EQS], LOG_MAX_EQS),
            (&[C::LOG_MAX_REGION], 64),
            (&[C::LOG_MAX_KLMS, C::ACK_DELAY], 16),
            (&[C::LOG_MAX_MESSAGE], LOG_MAX_MESSAGE),
            (&[C::LOG_MAX_GROUPS], LOG_MAX_GROUPS),
            (&[C::LOG_UAR_AREA], (BAR_BYTES >> 20).ilog2() as u8),
            (&[C::LOG_MIN_PAGE], PAGE_SHIFT as u8),
            (&[C::LOG_BLUEFLAME_SIZE], LOG_BLUEFLAME),
        ] {
            fields.iter().for_each(|&field| caps.set(field, value));
        }
        self.spec.adjusted(caps)
    }

    pub(super) fn atomic_caps(&self) -> AtomicCapabilities {
        use AtomicCapabilities as A;
        let features = [A::CAN_USE_HOST_ORDER, A::FETCH_ADD, A::COMPARE_SWAP, A::EIGHT_BYTES];
        let caps = A::ZERO.with(A::HOST_ORDER, self.choices.host_order.into());
        features.into_iter().fold(caps, |caps, feature| caps.with(feature, true))
    }
}

/// The least with which Linux makes an interface (`mlx5_eth_supported`).
pub(super) fn ethernet_caps() -> EthernetCapabilities {
    use EthernetCapabilities as E;
    E::ZERO
        .with(E::CHECKSUMS, true)
        .with(E::VLANS, true)
        .with(E::LOOPBACK_CONTROL, true)
        .with(E::LOG_MAX_LSO, 16)
        .with(E::INLINE_MODE, 2)
        .with(E::LOG_MAX_RSS_TABLE, 8)
}

pub(super) fn roce_caps() -> RoceCapabilities {
    use RoceCapabilities as R;
    R::ZERO
        .with(R::NETWORKS, 0b111)
        .with(R::V1, true)
        .with(R::V2, true)
        .with(R::UDP_PORT, 4791)
        .with(R::MIN_SOURCE_PORT, 0xc000)
        .with(R::MAX_SOURCE_PORT, u16::MAX)
        .with(R::GIDS, ROCE_GIDS.into())
}

pub(super) fn flow_caps() -> FlowCapabilities {
    use FlowCapabilities as F;
    F::ZERO.with(F::SUPPORTED, true).with(F::LOG_MAX_SIZE, 24).with(F::MAX_LEVEL, u8::MAX)
}
