//! What the firmware's figures mean, and where the tables go.

use core::ops::Range;

use crate::backend::{Allocator, Private};
use crate::families::hcr::firmware::plan::{
    self, Identity, Kind, MAX_PORTS, Offer, Plan, Port, check_context_memory, check_page_entry,
    check_ports, log_entry, log_of, most_reads, power, reported_or,
};
use crate::families::hcr::icm::{self, Shape};
use crate::families::hcr::multicast::Members;
use crate::families::mthca::layout::{
    ArbelDatagramSegment, DataSegment, END_OF_LIST, Eqe, ICM_PAGE_SHIFT, InitHca, InitPort,
    MAX_WQE, Mpt, MttEntry, MulticastEntry, MulticastMember, NextSegment, QueryDevice as Caps,
    RDB_ENTRY, RECORDS_PER_PAGE, Variant,
};
use crate::layout::Field;
use crate::{Features, Limits, Profile, Result};

// These sizes are the ones that Linux asks for, and so the only ones known to work.
const EQS: u32 = 32;
const MOST_EVENTS: u32 = 1 << 17;
const LOG_GROUP_ENTRY: u8 = 8;
/// The entries in a segment of a page list.
const SEGMENT: u32 = 8;
const LOG_LEAST_RECORD_BYTES: u8 = 18;
pub const LOG_MAX_MESSAGE: u8 = 31;

type Base = Field<InitHca, u64>;

/// Whose each table is, and where `INIT_HCA` names its base. The page lists are first.
const TABLES: [(Kind, Base); 13] = [
    (Kind::Page, InitHca::MTT_BASE),
    (Kind::Qp, InitHca::RDB_BASE),
    (Kind::Qp, InitHca::QPC_BASE),
    (Kind::Qp, InitHca::EQPC_BASE),
    (Kind::Srq, InitHca::SRQC_BASE),
    (Kind::Cq, InitHca::CQC_BASE),
    (Kind::Eq, InitHca::EQC_BASE),
    (Kind::Key, InitHca::MPT_BASE),
    (Kind::Group, InitHca::MULTICAST_BASE),
    (Kind::Unmapped, InitHca::EEC_BASE),
    (Kind::Unmapped, InitHca::EEEC_BASE),
    (Kind::Unmapped, InitHca::UAR_SCRATCH_BASE),
    (Kind::Unmapped, InitHca::UAR_CONTEXT_BASE),
];
const RDB_TABLE: usize = 1;
/// Only Arbel has it.
const RECORD_TABLE: usize = TABLES.len() - 1;

/// What is needed of the firmware's figures beyond the plan.
pub struct Figures {
    pub variant: Variant,
    pub sinai: bool,
    /// Log2 of the number of doorbell pages, and the one that we use.
    pub log_uars: u8,
    pub uar: u32,
    /// On Arbel, log2 of the size of each one's context.
    pub log_record_bytes: u8,
    /// The largest request.
    pub wqe_bytes: u32,
    /// One bit for each code of a static rate that the card has.
    pub static_rates: u16,
    widths: u8,
    lanes: u8,
}

/// How many pages the records of that many queues and of the driver's own take.
pub fn record_pages(qps: u32, cqs: u32, srqs: u32) -> u32 {
    const OWN: u32 = 2 * MAX_PORTS as u32 + 1;
    let low = qps.saturating_add(cqs).saturating_add(OWN);
    low.div_ceil(RECORDS_PER_PAGE) + low.saturating_add(srqs).div_ceil(RECORDS_PER_PAGE)
}

impl Figures {
    pub fn new(variant: Variant, sinai: bool, caps: &Caps, profile: &Profile) -> Self {
        let mut wqe_bytes = caps.get(Caps::MAX_SEND_WQE).min(MAX_WQE as u16);
        if variant == Variant::Arbel {
            wqe_bytes = wqe_bytes.min(caps.get(Caps::MAX_RECEIVE_WQE));
        }
        let record_pages = record_pages(profile.qps, profile.cqs, profile.srqs);
        Self {
            variant,
            sinai,
            log_uars: caps.get(Caps::LOG_UAR_AREA) + (20 - ICM_PAGE_SHIFT as u8),
            uar: u32::from(caps.get(Caps::RESERVED_UARS)) + 1,
            log_record_bytes: LOG_LEAST_RECORD_BYTES
                .max(log_of(record_pages) + ICM_PAGE_SHIFT as u8),
            wqe_bytes: wqe_bytes.into(),
            // Old firmware does not say. It has the full rate and the first code, or on Sinai all.
            static_rates: match caps.get(Caps::STATIC_RATES) {
                0 if sinai => 0b1111,
                0 => 0b11,
                rates => rates,
            },
            widths: caps.get(Caps::WIDTHS),
            lanes: caps.get(Caps::MAX_VLS),
        }
    }

    /// The address in context memory of one of our pages of doorbell records.
    pub fn record_page(&self, plan: &Plan, index: u32) -> u64 {
        let context = u64::from(self.uar) << self.log_record_bytes;
        base(plan, RECORD_TABLE) + context + (u64::from(index) << ICM_PAGE_SHIFT)
    }

    pub fn init_hca(&self, plan: &Plan) -> InitHca {
        let mut init = InitHca::ZERO;
        for (&(_, base), (_, shape)) in TABLES.iter().zip(&plan.tables) {
            init.set(base, shape.base);
        }
        let log_groups = plan.index_bits(Kind::Group);
        init.set(InitHca::SINAI_KEYS, self.sinai);
        init.set(InitHca::BIG_ENDIAN_HOST, cfg!(target_endian = "big"));
        init.set(InitHca::CHECK_AV_PORT, true);
        init.set(InitHca::LOG_QPS, plan.index_bits(Kind::Qp));
        init.set(InitHca::LOG_SRQS, plan.index_bits(Kind::Srq));
        init.set(InitHca::LOG_CQS, plan.index_bits(Kind::Cq));
        init.set(InitHca::LOG_EQS, plan.index_bits(Kind::Eq));
        init.set(InitHca::LOG_MPTS, plan.index_bits(Kind::Key));
        init.set(InitHca::LOG_MULTICAST_ENTRY, LOG_GROUP_ENTRY);
        init.set(InitHca::LOG_MULTICAST_TABLE, log_groups);
        init.set(InitHca::MULTICAST_HASH_SIZE, 1 << (log_groups - 1));
        if self.variant == Variant::Arbel {
            init.set(InitHca::LOG_UAR_CONTEXT, self.log_record_bytes - ICM_PAGE_SHIFT as u8);
            init.set(InitHca::LOG_UARS, self.log_uars);
        }
        init
    }

    pub fn init_port(&self, port: Port) -> InitPort {
        InitPort::ZERO
            .with(InitPort::MTU, port.mtu)
            .with(InitPort::WIDTHS, self.widths)
            .with(InitPort::VLS, self.lanes)
            .with(InitPort::GIDS, port.gids)
            .with(InitPort::PKEYS, port.pkeys)
    }
}

fn base(plan: &Plan, table: usize) -> u64 {
    plan.tables.get(table).map_or(0, |(_, shape)| shape.base)
}

/// Where a queue pair remembers its peer's reads and atomics. A context holds the lower half.
pub fn rdb_address(plan: &Plan, qpn: u32) -> u32 {
    let index = u64::from(qpn & ((1 << plan.index_bits(Kind::Qp)) - 1));
    (base(plan, RDB_TABLE) + ((index * RDB_ENTRY as u64) << plan.log_reads_in)) as u32
}

/// `own_memory` is the part of a Tavor's memory that is free for tables.
pub fn make(
    caps: &Caps,
    identity: Identity,
    own_memory: Option<Range<u64>>,
    figures: &Figures,
    profile: &Profile,
    private: Allocator,
) -> Result<Private<Plan>> {
    // The fallbacks are Linux's `hca_profile` and `MTHCA_NUM_PDS`.
    let most = |field, linux| power(reported_or(caps.get(field), linux));
    let (variant, power) = (figures.variant, |field| power(caps.get(field)));
    let tavor = variant == Variant::Tavor;
    check_ports(caps.get(Caps::PORTS))?;
    let port = Port::new(caps.get(Caps::LOG_GIDS), caps.get(Caps::LOG_PKEYS), caps.get(Caps::MTU));
    // No entry may have the key that ends a scatter list.
    let first_key = END_OF_LIST.0.rotate_right(variant.key_rotation()) + 1;
    let room = ((1 << LOG_GROUP_ENTRY) - MulticastEntry::SIZE) / MulticastMember::SIZE;
    let offer = Offer {
        identity,
        ports: (0..caps.get(Caps::PORTS)).map(|_| port).collect(),
        qps: power(Caps::LOG_RESERVED_QPS)..most(Caps::LOG_MAX_QPS, 16),
        srqs: power(Caps::LOG_RESERVED_SRQS)..power(Caps::LOG_MAX_SRQS),
        cqs: power(Caps::LOG_RESERVED_CQS)..most(Caps::LOG_MAX_CQS, 16),
        keys: power(Caps::LOG_RESERVED_MPTS).max(first_key)..most(Caps::LOG_MAX_MPTS, 17),
        // On Tavor each domain also has a key for its address vectors.
        own_keys: plan::rings(profile).saturating_add(if tavor { profile.pds } else { 0 }),
        pds: caps.get(Caps::RESERVED_PDS).into()..most(Caps::LOG_MAX_PDS, 15),
        xrc_domains: None,
        pages: power(Caps::LOG_RESERVED_MTTS) * if tavor { SEGMENT } else { 1 }..1 << 31,
        segment: SEGMENT,
        eqs: power(Caps::LOG_RESERVED_EQS)..EQS,
        most_events: MOST_EVENTS,
        eqe_bytes: Eqe::SIZE as u32,
        // The count of hashes has 16 bits.
        group_entries: most(Caps::LOG_MAX_GROUPS, 13).min(1 << 16),
        most_members: most(Caps::LOG_MAX_GROUP_MEMBERS, 6).min(room as u32),
        members: Members::Marked,
        log_reads_in: reported_or(caps.get(Caps::LOG_MAX_RESPONDER_DEPTH), 2),
        log_max_message: LOG_MAX_MESSAGE,
        // Tavor counts modulo each ring's size, so no counter of its has a wrap to start near.
        first_index: if tavor { 0 } else { profile.first_index },
        features: features(caps),
        limits: limits(caps, figures),
    };
    // Firmware without shared receive queues has no room for any.
    let profile = if caps.get(Caps::SRQ) { *profile } else { profile.srqs(0) };
    // It leaves the stack at once, since each move would make another copy there.
    let mut plan = private.boxed(Plan::new(offer, &profile)?)?;
    size_tables(&mut plan, caps, figures)?;
    let memory = own_memory.unwrap_or(0..caps.get(Caps::MAX_ICM));
    let end = icm::pack(memory.start, &mut plan.tables);
    check_context_memory(end - memory.start, memory.end - memory.start)?;
    plan.icm_bytes = Some(end).filter(|_| !tavor);
    Ok(plan)
}

#[inline(never)]
fn size_tables(plan: &mut Plan, caps: &Caps, figures: &Figures) -> Result<()> {
    let arbel = figures.variant == Variant::Arbel;
    if arbel {
        check_page_entry(caps.get(Caps::MTT_ENTRY))?;
    }
    // Each entry's size, and log2 of how many of them one number has.
    let numbered = [
        (MttEntry::SIZE as u16, 0),
        (RDB_ENTRY as u16, plan.log_reads_in),
        (caps.get(Caps::QPC_ENTRY), 0),
        (caps.get(Caps::EQPC_ENTRY), 0),
        (if caps.get(Caps::SRQ) { caps.get(Caps::SRQC_ENTRY) } else { 1 }, 0),
        (caps.get(Caps::CQC_ENTRY), 0),
        (caps.get(Caps::EQC_ENTRY), 0),
        (if arbel { caps.get(Caps::MPT_ENTRY) } else { Mpt::SIZE as u16 }, 0),
        (1, LOG_GROUP_ENTRY),
    ];
    for (&(kind, _), &(bytes, log_count)) in TABLES.iter().zip(&numbered) {
        _ = plan.tables.push(plan.table(kind, log_entry(bytes)? + log_count));
    }
    // Nobody has reliable datagrams, so their two tables are empty.
    let per_page = |log_entry| Shape { base: 0, log_entry, log_entries: figures.log_uars };
    let others = [
        Shape::default(),
        Shape::default(),
        per_page(log_entry(caps.get(Caps::UAR_SCRATCH_ENTRY))?),
    ];
    for shape in others.into_iter().chain(arbel.then(|| per_page(figures.log_record_bytes))) {
        _ = plan.tables.push((Kind::Unmapped, shape));
    }
    Ok(())
}

fn features(caps: &Caps) -> Features {
    let offered = [
        (caps.get(Caps::UC), Features::UNRELIABLE),
        (caps.get(Caps::UD), Features::DATAGRAM),
        (caps.get(Caps::SRQ), Features::SHARED_RECEIVE),
        (caps.get(Caps::ATOMICS), Features::ATOMICS),
        (caps.get(Caps::MULTICAST), Features::MULTICAST),
        (caps.get(Caps::MIGRATION), Features::PATH_MIGRATION),
    ];
    let always = Features::CQ_RESIZE | Features::SEND_DRAIN;
    offered.iter().filter(|row| row.0).fold(always, |all, row| all | row.1)
}

fn limits(caps: &Caps, figures: &Figures) -> Limits {
    let (power, tavor) = (|field| power(caps.get(field)), figures.variant == Variant::Tavor);
    let fit = |bytes: u32, header: usize| {
        bytes.saturating_sub((NextSegment::SIZE + header) as u32) / DataSegment::SIZE as u32
    };
    let mut sges = fit(figures.wqe_bytes, ArbelDatagramSegment::SIZE);
    sges = sges.min(caps.get(Caps::MAX_SEND_SGES).into());
    let mut srq_bytes = figures.wqe_bytes;
    if tavor {
        // The size of a shared queue's request is its stride, a power of two.
        srq_bytes = srq_bytes.checked_ilog2().map_or(0, |log| 1 << log);
    } else {
        sges = sges.min(caps.get(Caps::MAX_RECEIVE_SGES).into());
    }
    Limits {
        // Linux ignores the firmware's figure for this. The profile's pages are the limit.
        region_bytes: u64::MAX,
        cq_capacity: power(Caps::LOG_MAX_CQ_SIZE) - 1,
        // Tavor takes one request fewer, and our rings are powers of two.
        queue_depth: power(Caps::LOG_MAX_QP_SIZE) >> u32::from(tavor),
        send_sges: sges,
        recv_sges: sges,
        reads_out: most_reads(caps.get(Caps::LOG_MAX_INITIATOR_DEPTH)),
        srq_depth: power(Caps::LOG_MAX_SRQ_SIZE) - 1,
        srq_sges: sges.min(fit(srq_bytes, 0)),
        ..Limits::default()
    }
}
