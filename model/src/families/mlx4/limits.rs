//! What this ConnectX-3 says about itself. The figures are a real card's where they cost nothing.

use core::ops::Range;

use bareverbs::{Guid, Mtu};

use crate::families::hcr::layout::*;
use crate::families::hcr::limits::{CLEAR_INTERRUPT, ERROR_BUFFER, ERROR_BUFFER_WORDS, MAX_ICM};
use crate::families::mellanox::{self, receive::MAX_RECEIVE_WQE};
use crate::figure::figures;
use crate::function::config::{Bar, Header};
use crate::subnet::Identity;
use crate::{CardSpec, Figure, Model};

pub(super) const FIGURES: &[Figure] = figures! {
    DEVICE, AUXILIARY_PAGES,
    [QueryFirmware: AREA_PAGES MAJOR MINOR SUBMINOR]
    [QueryDevice:
        LOG_RESERVED_QPS LOG_RESERVED_SRQS LOG_RESERVED_CQS LOG_RESERVED_EQS LOG_RESERVED_MPTS
        LOG_RESERVED_MTTS RESERVED_EQS RESERVED_PDS RESERVED_UARS RESERVED_XRCDS SYSTEM_EQS
        LOG_MAX_QPS LOG_MAX_SRQS LOG_MAX_CQS LOG_MAX_MPTS LOG_MAX_EQS LOG_MAX_GROUPS LOG_MAX_PDS
        LOG_MAX_GROUP_MEMBERS LOG_MAX_XRCDS LOG_MAX_QP_SIZE LOG_MAX_SRQ_SIZE LOG_MAX_CQ_SIZE
        LOG_MAX_EQ_SIZE LOG_MAX_INITIATOR_DEPTH LOG_MAX_RESPONDER_DEPTH LOG_MIN_PAGE MAX_ICM
        LOG_BLUEFLAME_PER_PAGE STATIC_RATES MAX_SEND_SGES MAX_RECEIVE_SGES
        QPC_ENTRY AUXC_ENTRY ALTC_ENTRY RDMARC_ENTRY EQC_ENTRY CQC_ENTRY SRQC_ENTRY CMPT_ENTRY
        MPT_ENTRY CQE_64 EQE_64 BLUEFLAME TIMESTAMPS XRC SRQ UC ATOMICS MIGRATION MULTICAST WINDOWS
        TYPE_2_WINDOWS LOCAL_INVALIDATE REMOTE_INVALIDATE ROCE ROCE_V2 MIXED_PORTS SENSES_PORTS]
};

const DEVICE_ID: u16 = 0x1003;
const PRO_DEVICE_ID: u16 = 0x1007;
pub(super) const MAX_ETHERNET_MTU: u16 = 9900;
/// The [`QueryPort::SPEED`] of 40 Gb/s.
const SPEED_40G: u8 = 0x40;
const NETWORK_CONTROLLER: u32 = 0x0280_0000;
const FIRMWARE_VERSION: [u16; 3] = [2, 42, 5000];

/// Where the clock is in the register BAR. It is the fabric's, and so counts nanoseconds.
pub(super) const CLOCK: usize = 0x7_8f50;
pub(super) const CLOCK_MHZ: u16 = 1000;
pub(super) const LOG_UAR_AREA: u8 = 23;
pub(super) const LOG_BLUEFLAME: u8 = 9;
pub(super) const MAX_VLS: u8 = 4;
pub(super) const MAX_MTU: Mtu = Mtu::B4096;
const LOG_GIDS: u8 = 5;
const LOG_PKEYS: u8 = 5;

const RESERVED_QPS: u32 = 64;
const RESERVED_SRQS: u32 = 64;
const RESERVED_CQS: u32 = 128;
const RESERVED_EQS: u32 = 4;
const RESERVED_MPTS: u32 = 256;
const RESERVED_MTTS: u32 = 16;
const RESERVED_PDS: u32 = 4;
const RESERVED_UARS: u8 = 1;
const RESERVED_XRCDS: u16 = 1;

/// Log2 of the largest table of queue pairs, shared receive queues, completion queues or keys.
pub(super) const LOG_MAX_OBJECTS: u8 = 23;
pub(super) const LOG_MAX_EQS: u8 = 8;
pub(super) const LOG_MAX_GROUPS: u8 = 17;
pub(super) const LOG_MAX_PDS: u8 = 17;
pub(super) const LOG_MAX_WORK_QUEUE: u8 = 14;
/// A context cannot name a larger shared receive queue.
const LOG_MAX_SRQ: u8 = 15;
pub(super) const LOG_MAX_MESSAGE: u8 = 30;
pub(super) const LOG_MAX_RING: u8 = 22;
pub(super) const LOG_MAX_PAGE: u32 = 31;
const LOG_MAX_DEPTH: u8 = 7;
const MAX_SEND_WQE: u16 = 1008;

const QPC_ENTRY: u16 = 256;
const AUXC_ENTRY: u16 = 128;
const ALTC_ENTRY: u16 = 64;
const RDMARC_ENTRY: u16 = 32;
/// The context of an event, completion or shared receive queue.
const QUEUE_ENTRY: u16 = 128;
const KEY_ENTRY: u16 = Mpt::SIZE as u16;

pub(super) static HEADER: Header = Header {
    vendor: PCI_VENDOR,
    device: DEVICE_ID,
    class: NETWORK_CONTROLLER,
    bars: &[
        Bar { index: REGISTER_BAR, size: 1 << 20, prefetchable: false },
        Bar { index: UAR_BAR, size: 2 << LOG_UAR_AREA, prefetchable: true },
    ],
    msix_vectors: 32,
    msix_table: 0x7_c000,
    hazard: CONFIG_GATEWAY,
    vpd: &[],
    has_vendor_capability: false,
    doorbells: (UAR_BAR, 0),
    reads_bytes: false,
};

/// Whether its ports can be Ethernet.
pub(super) fn has_ethernet(spec: &CardSpec) -> bool {
    spec.model == Model::Mlx4Roce
}

pub(super) fn header(spec: &CardSpec) -> Header {
    Header { device: if has_ethernet(spec) { PRO_DEVICE_ID } else { DEVICE_ID }, ..HEADER.clone() }
}

fn log_gids(spec: &CardSpec) -> u8 {
    if has_ethernet(spec) { PORT_TABLE_ENTRIES.ilog2() as u8 } else { LOG_GIDS }
}

pub(super) fn identity(spec: &CardSpec, node_guid: Guid) -> Identity {
    Identity {
        node_guid,
        vendor_id: mellanox::OUI,
        device_id: header(spec).device,
        revision: 1,
        ports: spec.ports,
        max_mtu: MAX_MTU,
        gids: 1 << log_gids(spec),
        pkeys: 1 << LOG_PKEYS,
        description: "bareverbs model of a ConnectX-3",
    }
}

pub(super) fn firmware(spec: &CardSpec) -> QueryFirmware {
    use QueryFirmware as F;
    let [major, minor, subminor] = FIRMWARE_VERSION;
    let firmware = F::ZERO
        .with(F::AREA_PAGES, spec.firmware_pages)
        .with(F::MAJOR, major)
        .with(F::MINOR, minor)
        .with(F::SUBMINOR, subminor)
        .with(F::INTERFACE, INTERFACE_REVISION)
        .with(F::LOG_MAX_COMMANDS, 4)
        .with(F::CLEAR_INTERRUPT, CLEAR_INTERRUPT as u64)
        .with(F::CLOCK, CLOCK as u64)
        .with(F::ERROR_BUFFER, ERROR_BUFFER as u64)
        .with(F::ERROR_BUFFER_WORDS, ERROR_BUFFER_WORDS as u32);
    spec.adjusted(firmware)
}

pub(super) fn port(spec: &CardSpec, guid: Guid, link_up: bool) -> QueryPort {
    use QueryPort as P;
    let [a, b, c, _, _, d, e, f] = guid.0.to_be_bytes();
    let ethernet = P::ZERO
        .with(P::ETHERNET, true)
        .with(P::PREFERS_ETHERNET, true)
        .with(P::WANTS_SENSING, true)
        .with(P::ETHERNET_MTU, MAX_ETHERNET_MTU)
        .with(P::SPEED, SPEED_40G)
        .with(P::MAC, [a, b, c, d, e, f]);
    if has_ethernet(spec) { ethernet } else { P::ZERO }
        .with(P::LINK_UP, link_up)
        .with(P::INFINIBAND, true)
        .with(P::MTU, MAX_MTU.code())
        .with(P::WIDTHS, 0b11)
        .with(P::LOG_GIDS, log_gids(spec))
        .with(P::LOG_PKEYS, LOG_PKEYS)
        .with(P::LOG_MACS, 7)
        .with(P::LOG_VLANS, 7)
        .with(P::MAX_VLS, MAX_VLS)
}

/// What `QUERY_DEV_CAP` gives. A harsh card leaves out what Linux only prints (`mlx4_dev_cap`).
pub(super) fn reported(spec: &CardSpec) -> QueryDevice {
    use QueryDevice as D;
    let unused = [
        D::LOG_MAX_QPS,
        D::LOG_MAX_SRQS,
        D::LOG_MAX_CQS,
        D::LOG_MAX_MPTS,
        D::LOG_MAX_PDS,
        D::LOG_MAX_GROUPS,
        D::LOG_MAX_GROUP_MEMBERS,
        D::LOG_MAX_EQ_SIZE,
        D::LOG_MAX_REGION,
        D::LOG_MAX_RESPONDER_DEPTH,
        D::LOG_MAX_RESPONDER_TOTAL,
    ];
    unused.into_iter().filter(|_| spec.harsh).fold(device(spec), |it, field| it.with(field, 0))
}

/// The event queues that a driver may use (Linux, `mlx4_QUERY_DEV_CAP` and iPXE, `hermon_get_cap`).
pub(super) fn event_queues(caps: &QueryDevice) -> Range<u32> {
    let first = Some(caps.get(QueryDevice::RESERVED_EQS).into()).filter(|&first| first != 0);
    first.unwrap_or(1 << caps.get(QueryDevice::LOG_RESERVED_EQS))
        ..1 << caps.get(QueryDevice::LOG_MAX_EQS)
}

/// What the card holds its driver to.
pub(super) fn device(spec: &CardSpec) -> QueryDevice {
    use QueryDevice as D;
    let log = |count: u32| count.ilog2() as u8;
    let mut device = D::ZERO
        .with(D::CQE_64, spec.large_entries)
        .with(D::EQE_64, spec.large_entries)
        .with(D::BLUEFLAME, spec.blueflame)
        .with(D::STATIC_RATES, 0x7f80)
        .with(D::MAX_SEND_WQE, MAX_SEND_WQE)
        .with(D::MAX_RECEIVE_WQE, MAX_RECEIVE_WQE as u16)
        .with(D::MAX_ICM, MAX_ICM);
    for feature in [
        D::TIMESTAMPS,
        D::SHOWS_CLOCK,
        D::RC,
        D::UC,
        D::UD,
        D::XRC,
        D::SRQ,
        D::PKEY_COUNTER,
        D::QKEY_COUNTER,
        D::WINDOWS,
        D::MIGRATION,
        D::ATOMICS,
        D::CHECK_AV_PORT,
        D::MULTICAST,
        D::FAST_REGISTER,
        D::TYPE_2_WINDOWS,
        D::TYPE_2B_WINDOWS,
        D::LOCAL_INVALIDATE,
        D::REMOTE_INVALIDATE,
    ] {
        device.set(feature, true);
    }
    for (field, value) in [
        (D::LOG_RESERVED_QPS, log(RESERVED_QPS)),
        (D::LOG_RESERVED_SRQS, log(RESERVED_SRQS)),
        (D::LOG_RESERVED_CQS, log(RESERVED_CQS)),
        (D::LOG_RESERVED_EQS, log(RESERVED_EQS)),
        (D::LOG_RESERVED_MPTS, log(RESERVED_MPTS)),
        (D::LOG_RESERVED_MTTS, log(RESERVED_MTTS)),
        (D::RESERVED_PDS, RESERVED_PDS as u8),
        (D::RESERVED_UARS, RESERVED_UARS),
        (D::RESERVED_XRCDS, RESERVED_XRCDS as u8),
        (D::LOG_MAX_QPS, LOG_MAX_OBJECTS),
        (D::LOG_MAX_SRQS, LOG_MAX_OBJECTS),
        (D::LOG_MAX_CQS, LOG_MAX_OBJECTS),
        (D::LOG_MAX_MPTS, LOG_MAX_OBJECTS),
        (D::LOG_MAX_EQS, LOG_MAX_EQS),
        (D::LOG_MAX_GROUPS, LOG_MAX_GROUPS),
        (D::LOG_MAX_GROUP_MEMBERS, 10),
        (D::LOG_MAX_PDS, LOG_MAX_PDS),
        (D::LOG_MAX_XRCDS, 16),
        (D::LOG_MAX_QP_SIZE, LOG_MAX_WORK_QUEUE),
        (D::LOG_MAX_SRQ_SIZE, LOG_MAX_SRQ),
        (D::LOG_MAX_CQ_SIZE, LOG_MAX_RING),
        (D::LOG_MAX_EQ_SIZE, LOG_MAX_RING),
        (D::LOG_MAX_REGION, 64),
        (D::LOG_MAX_MESSAGE, LOG_MAX_MESSAGE),
        (D::LOG_MAX_INITIATOR_DEPTH, LOG_MAX_DEPTH),
        (D::LOG_MAX_RESPONDER_DEPTH, LOG_MAX_DEPTH),
        (D::LOG_MAX_RESPONDER_TOTAL, LOG_MAX_OBJECTS + LOG_MAX_DEPTH),
        (D::ACK_DELAY, 15),
        (D::PORTS, spec.ports),
        (D::LOG_UAR_AREA, LOG_UAR_AREA - 20),
        (D::LOG_MIN_PAGE, ICM_PAGE_SHIFT as u8),
        (D::LOG_BLUEFLAME_SIZE, LOG_BLUEFLAME),
        (D::LOG_BLUEFLAME_PER_PAGE, ICM_PAGE_SHIFT as u8 - LOG_BLUEFLAME),
        (D::MAX_SEND_SGES, (MAX_SEND_WQE as usize / SEGMENT_SIZE - 1) as u8),
        (D::MAX_RECEIVE_SGES, (MAX_RECEIVE_WQE / SEGMENT_SIZE) as u8),
    ] {
        device.set(field, value);
    }
    for (field, size) in [
        (D::QPC_ENTRY, QPC_ENTRY),
        (D::AUXC_ENTRY, AUXC_ENTRY),
        (D::ALTC_ENTRY, ALTC_ENTRY),
        (D::RDMARC_ENTRY, RDMARC_ENTRY),
        (D::EQC_ENTRY, QUEUE_ENTRY),
        (D::CQC_ENTRY, QUEUE_ENTRY),
        (D::SRQC_ENTRY, QUEUE_ENTRY),
        (D::CMPT_ENTRY, KEY_ENTRY),
        (D::MPT_ENTRY, KEY_ENTRY),
        (D::MTT_ENTRY, MttEntry::SIZE as u16),
    ] {
        device.set(field, size);
    }
    let ethernet = [D::ROCE, D::ROCE_V2, D::MIXED_PORTS, D::SENSES_PORTS, D::LSO, D::SPREADS_UDP];
    for feature in ethernet.into_iter().chain([D::STEERS_STATIONS, D::STEERS_GROUPS, D::TOEPLITZ]) {
        device.set(feature, has_ethernet(spec));
    }
    spec.adjusted(device)
}
