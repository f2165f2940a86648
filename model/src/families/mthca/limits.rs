//! What this InfiniHost says about itself. The figures are a real card's where they cost nothing.

use core::ops::Range;

use bareverbs::mthca::layout::*;
use bareverbs::{Guid, Mtu};

use super::variant;
use crate::families::hcr::limits::{self, ERROR_BUFFER, ERROR_BUFFER_WORDS, MAX_ICM};
use crate::families::mellanox;
use crate::figure::figures;
use crate::function::config::{Bar, Header};
use crate::subnet::Identity;
use crate::{CardSpec, Figure};

pub(super) const FIGURES: &[Figure] = figures! {
    DEVICE, AUXILIARY_PAGES,
    [QueryFirmware: AREA_PAGES MAJOR MINOR SUBMINOR]
    [QueryDevice:
        LOG_RESERVED_QPS LOG_RESERVED_SRQS LOG_RESERVED_CQS LOG_RESERVED_EQS LOG_RESERVED_MPTS
        LOG_RESERVED_MTTS RESERVED_UARS LOG_MAX_QPS LOG_MAX_SRQS LOG_MAX_CQS
        LOG_MAX_MPTS LOG_MAX_GROUPS LOG_MAX_GROUP_MEMBERS LOG_MAX_PDS LOG_MAX_QP_SIZE
        LOG_MAX_SRQ_SIZE LOG_MAX_CQ_SIZE LOG_MAX_INITIATOR_DEPTH LOG_MAX_RESPONDER_DEPTH
        LOG_MIN_PAGE STATIC_RATES QPC_ENTRY EQPC_ENTRY EQC_ENTRY CQC_ENTRY SRQC_ENTRY SRQ UC ATOMICS
        MIGRATION MULTICAST]
};

const INFINIBAND_CONTROLLER: u32 = 0x0c06_0000;
const REVISION: u32 = 0xa0;

/// Tavor's own memory, which no BAR shows. Linux's default tables take most of it.
const MEMORY: Range<u64> = 0xd800_0000..0xe000_0000;
/// The part that the firmware leaves for them.
pub(super) const TABLE_MEMORY: Range<u64> = MEMORY.start..MEMORY.end - (6 << 20);
/// The firmware gives registers' addresses as its own side of the bus has them.
const REGISTERS_INSIDE: u64 = 0xfd30_0000;
pub(super) const EQ_ARM: usize = 0x4_1500;
pub(super) const EQ_CONSUMERS: Range<usize> =
    0x4_1600..0x4_1600 + (ARBEL_EQ_CONSUMER_STRIDE << LOG_MAX_EQS);

pub(super) const LOG_UAR_AREA: u8 = 23;
pub(super) const MAX_MTU: Mtu = Mtu::B2048;
pub(super) const MAX_VLS: u8 = 4;
/// libmthca takes it for granted when it builds an address vector.
pub(super) const GIDS: u8 = 32;
pub(super) const PKEYS: u16 = 32;

const RESERVED_QPS: u32 = 64;
const RESERVED_SRQS: u32 = 16;
const RESERVED_CQS: u32 = 128;
const RESERVED_EQS: u32 = 1;
/// In segments on Tavor, and in entries on Arbel.
const RESERVED_MTTS: u32 = 16;
pub(super) const RESERVED_PDS: u32 = 4;
const RESERVED_UARS: u32 = 1;

/// Log2 of the largest table of queue pairs, completion queues or keys.
pub(super) const LOG_MAX_OBJECTS: u8 = 23;
/// Linux takes them all, and unmaps their table in chunks of 256 KiB: so it fills one.
const LOG_MAX_SRQS: u8 = 12;
pub(super) const LOG_MAX_EQS: u8 = 6;
pub(super) const LOG_MAX_GROUPS: u8 = 16;
pub(super) const LOG_MAX_MEMBERS: u8 = 8;
pub(super) const LOG_MAX_QUEUE: u8 = 14;
pub(super) const LOG_MAX_CQ: u8 = 17;
pub(super) const LOG_MAX_EQ: u8 = 22;
pub(super) const LOG_MAX_PAGE: u32 = 31;
const LOG_MAX_DEPTH: u8 = 7;
/// The largest WQE of Arbel's receive queues, and of shared ones.
pub(super) const MAX_RECEIVE_WQE: usize = 512;

const QPC_ENTRY: u16 = 256;
const EQPC_ENTRY: u16 = 32;
pub(super) const SCRATCH_ENTRY: u16 = 32;
/// The context of an event, completion or shared receive queue.
const QUEUE_ENTRY: u16 = 64;

/// Enough to cover the entry whose key ends a scatter list.
fn reserved_keys(variant: Variant) -> u32 {
    (END_OF_LIST.0.rotate_right(variant.key_rotation()) + 1).next_power_of_two().max(16)
}

const fn header_of(chip: Chip) -> Header {
    Header {
        vendor: PCI_VENDOR,
        device: chip.0,
        class: INFINIBAND_CONTROLLER | REVISION,
        bars: &[
            Bar { index: REGISTER_BAR, size: REGISTER_BAR_SIZE as u32, prefetchable: false },
            Bar { index: UAR_BAR, size: 1 << LOG_UAR_AREA, prefetchable: true },
        ],
        msix_vectors: 32,
        msix_table: 0x8_2000,
        hazard: CONFIG_GATEWAY,
        vpd: &[],
        has_vendor_capability: false,
        doorbells: (UAR_BAR, 0),
        reads_bytes: false,
    }
}

pub(super) fn header(variant: Variant) -> &'static Header {
    match variant {
        // The first Tavor sits behind a PCI-X bridge of its own, which Linux would miss.
        Variant::Tavor => &const { header_of(Chip::ARBEL_AS_TAVOR) },
        Variant::Arbel => &const { header_of(Chip::ARBEL) },
    }
}

pub(super) fn identity(spec: &CardSpec, node_guid: Guid) -> Identity {
    Identity {
        node_guid,
        vendor_id: mellanox::OUI,
        device_id: header(variant(spec)).device,
        revision: REVISION,
        ports: spec.ports,
        max_mtu: MAX_MTU,
        gids: GIDS,
        pkeys: PKEYS,
        description: "bareverbs model of an InfiniHost III Ex",
    }
}

pub(super) fn firmware(spec: &CardSpec) -> QueryFirmware {
    use QueryFirmware as F;
    let inside = |offset: usize| REGISTERS_INSIDE + offset as u64;
    let reply = F::ZERO
        .with(F::LOG_MAX_COMMANDS, 4)
        .with(F::ERROR_BUFFER, inside(ERROR_BUFFER))
        .with(F::ERROR_BUFFER_WORDS, ERROR_BUFFER_WORDS as u32);
    spec.adjusted(match variant(spec) {
        Variant::Tavor => reply
            .with(F::MAJOR, 4)
            .with(F::MINOR, 8)
            .with(F::SUBMINOR, 200)
            .with(F::TAVOR_START, TABLE_MEMORY.end)
            .with(F::TAVOR_END, MEMORY.end - 1),
        Variant::Arbel => reply
            .with(F::MAJOR, 5)
            .with(F::MINOR, 3)
            .with(F::AREA_PAGES, spec.firmware_pages)
            .with(F::ARBEL_CLEAR_INTERRUPT, inside(limits::CLEAR_INTERRUPT))
            .with(F::ARBEL_EQ_ARM, inside(EQ_ARM))
            .with(F::ARBEL_EQ_CONSUMER, inside(EQ_CONSUMERS.start)),
    })
}

pub(super) fn memory() -> QueryMemory {
    use QueryMemory as M;
    M::ZERO.with(M::START, MEMORY.start).with(M::END, MEMORY.end - 1).with(M::HIDDEN, true)
}

pub(super) fn tavor_adapter() -> QueryAdapter {
    let (mut reply, header) = (limits::adapter(), header(Variant::Tavor));
    let start = TavorAdapter::ZERO
        .with(TavorAdapter::VENDOR, header.vendor.into())
        .with(TavorAdapter::DEVICE, header.device.into())
        .with(TavorAdapter::REVISION, REVISION);
    reply.0[..TavorAdapter::SIZE].copy_from_slice(&start.0);
    reply
}

/// What `QUERY_DEV_CAP` gives. A harsh card leaves out what Linux only prints (`mthca_dev_lim`).
pub(super) fn reported(spec: &CardSpec) -> QueryDevice {
    use QueryDevice as D;
    let unused = [
        D::LOG_MAX_QPS,
        D::LOG_MAX_CQS,
        D::LOG_MAX_MPTS,
        D::LOG_MAX_EQS,
        D::LOG_MAX_PDS,
        D::LOG_MAX_MTT_SEGMENTS,
        D::LOG_MAX_GROUPS,
        D::LOG_MAX_GROUP_MEMBERS,
        D::LOG_MAX_REGION,
        D::LOG_MAX_RESPONDER_DEPTH,
        D::LOG_MAX_RESPONDER_TOTAL,
    ];
    unused.into_iter().filter(|_| spec.harsh).fold(device(spec), |it, field| it.with(field, 0))
}

/// What the card holds its driver to.
pub(super) fn device(spec: &CardSpec) -> QueryDevice {
    use QueryDevice as D;
    let log = |count: u32| count.ilog2() as u8;
    let sges = |wqe: usize| ((wqe - NextSegment::SIZE) / DataSegment::SIZE) as u8;
    let mut device = D::ZERO;
    let transports = [D::RC, D::UC, D::UD, D::SRQ, D::ATOMICS, D::MULTICAST, D::MIGRATION];
    for feature in
        transports.into_iter().chain([D::PKEY_COUNTER, D::QKEY_COUNTER, D::CHECK_AV_PORT])
    {
        device.set(feature, true);
    }
    for (field, value) in [
        (D::LOG_RESERVED_QPS, log(RESERVED_QPS)),
        (D::LOG_RESERVED_SRQS, log(RESERVED_SRQS)),
        (D::LOG_RESERVED_CQS, log(RESERVED_CQS)),
        (D::LOG_RESERVED_EQS, log(RESERVED_EQS)),
        (D::LOG_RESERVED_MPTS, log(reserved_keys(variant(spec)))),
        (D::LOG_RESERVED_MTTS, log(RESERVED_MTTS)),
        (D::RESERVED_PDS, RESERVED_PDS as u8),
        (D::RESERVED_UARS, RESERVED_UARS as u8),
        (D::LOG_MAX_QPS, LOG_MAX_OBJECTS),
        (D::LOG_MAX_CQS, LOG_MAX_OBJECTS),
        (D::LOG_MAX_MPTS, LOG_MAX_OBJECTS),
        (D::LOG_MAX_MTT_SEGMENTS, LOG_MAX_OBJECTS),
        (D::LOG_MAX_SRQS, LOG_MAX_SRQS),
        (D::LOG_MAX_EQS, LOG_MAX_EQS),
        (D::LOG_MAX_GROUPS, LOG_MAX_GROUPS),
        (D::LOG_MAX_GROUP_MEMBERS, LOG_MAX_MEMBERS),
        (D::LOG_MAX_PDS, 24),
        (D::LOG_MAX_QP_SIZE, LOG_MAX_QUEUE),
        (D::LOG_MAX_SRQ_SIZE, LOG_MAX_QUEUE),
        (D::LOG_MAX_CQ_SIZE, LOG_MAX_CQ),
        // Linux shifts an `int` by it, and then ignores it.
        (D::LOG_MAX_REGION, 30),
        (D::LOG_MAX_INITIATOR_DEPTH, LOG_MAX_DEPTH),
        (D::LOG_MAX_RESPONDER_DEPTH, LOG_MAX_DEPTH),
        (D::LOG_MAX_RESPONDER_TOTAL, LOG_MAX_OBJECTS + LOG_MAX_DEPTH),
        (D::ACK_DELAY, 15),
        (D::MTU, MAX_MTU.code()),
        (D::WIDTHS, 0b11),
        (D::MAX_VLS, MAX_VLS),
        (D::PORTS, spec.ports),
        (D::LOG_GIDS, log(GIDS.into())),
        (D::LOG_PKEYS, log(PKEYS.into())),
        (D::LOG_UAR_AREA, LOG_UAR_AREA - 20),
        (D::LOG_MIN_PAGE, ICM_PAGE_SHIFT as u8),
        (D::MAX_SEND_SGES, sges(MAX_WQE)),
    ] {
        device.set(field, value);
    }
    for (field, value) in [
        (D::STATIC_RATES, 0b1111),
        (D::MAX_SEND_WQE, MAX_WQE as u16),
        (D::QPC_ENTRY, QPC_ENTRY),
        (D::EEC_ENTRY, QPC_ENTRY),
        (D::EQPC_ENTRY, EQPC_ENTRY),
        (D::EEEC_ENTRY, EQPC_ENTRY),
        (D::EQC_ENTRY, QUEUE_ENTRY),
        (D::CQC_ENTRY, QUEUE_ENTRY),
        (D::SRQC_ENTRY, QUEUE_ENTRY),
        (D::UAR_SCRATCH_ENTRY, SCRATCH_ENTRY),
    ] {
        device.set(field, value);
    }
    spec.adjusted(match variant(spec) {
        Variant::Tavor => device,
        Variant::Arbel => device
            .with(D::MAX_RECEIVE_SGES, sges(MAX_RECEIVE_WQE))
            .with(D::MAX_RECEIVE_WQE, MAX_RECEIVE_WQE as u16)
            .with(D::MTT_ENTRY, MttEntry::SIZE as u16)
            .with(D::MPT_ENTRY, Mpt::SIZE as u16)
            .with(D::MAX_ICM, MAX_ICM),
    })
}
