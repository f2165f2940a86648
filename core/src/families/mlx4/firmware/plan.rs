//! What the firmware's figures mean, and where the tables go.

use super::Mlx4;
use crate::backend::{Allocator, Private};
use crate::families::hcr::firmware::plan::{
    Identity, Kind, MAX_PORTS, Offer, Plan, Port, check_context_memory, check_page_entry,
    log_entry, most_reads, power, reported_or,
};
use crate::families::hcr::icm::{self, Shape};
use crate::families::hcr::multicast::{Groups, Members};
use crate::families::mlx4::layout::{
    CMPT_SHIFT, CmptKind, EQS_PER_UAR, INIT_HCA_VERSION, InitHca, MAILBOX_SIZE, MulticastEntry,
    MulticastMember, PREFETCH_BYTES, QueryDevice as Caps, STATIC_RATE_OFFSET, WQE_BLOCK,
};
use crate::layout::Field;
use crate::{Features, Limits, Profile, Result};

/// The event queue table that Linux asks for, and so the only size known to work.
const LOG_EQS: u8 = 7;

type Base = Field<InitHca, u64>;

/// The tables that `INIT_HCA` places: whose they are, and where it names their base. The page
/// lists are first, because they are kept apart.
const PLACED: [(Kind, Base); 10] = [
    (Kind::Page, InitHca::MTT_BASE),
    (Kind::Qp, InitHca::QPC_BASE),
    (Kind::Qp, InitHca::AUXC_BASE),
    (Kind::Qp, InitHca::ALTC_BASE),
    (Kind::Qp, InitHca::RDMARC_BASE),
    (Kind::Srq, InitHca::SRQC_BASE),
    (Kind::Cq, InitHca::CQC_BASE),
    (Kind::Eq, InitHca::EQC_BASE),
    (Kind::Key, InitHca::MPT_BASE),
    (Kind::Group, InitHca::MULTICAST_BASE),
];
/// The quarters of the cMPT table, which starts context memory.
const QUARTERS: [(Kind, CmptKind); 4] = [
    (Kind::Qp, CmptKind::QP),
    (Kind::Srq, CmptKind::SRQ),
    (Kind::Cq, CmptKind::CQ),
    (Kind::Eq, CmptKind::EQ),
];

#[inline(never)]
pub fn make(
    caps: &Caps,
    identity: Identity,
    ports: &heapless::Vec<Port, MAX_PORTS>,
    profile: &Profile,
    private: Allocator,
) -> Result<Private<Plan>> {
    // The fallbacks are Linux's `default_profile`, `MLX4_NUM_PDS` and its default size of a group.
    let most = |field, linux| power(reported_or(caps.get(field), linux));
    let power = |field| power(caps.get(field));
    // Linux reads only the logarithm, and iPXE the count first.
    let eqn = power(Caps::LOG_RESERVED_EQS)
        .max(caps.get(Caps::RESERVED_EQS).into())
        .max(EQS_PER_UAR * u32::from(caps.get(Caps::RESERVED_UARS)));
    let eqs = (eqn + 1).next_power_of_two().max(1 << LOG_EQS).min(power(Caps::LOG_MAX_EQS));
    let domains = caps.get(Caps::RESERVED_XRCDS).into()..power(Caps::LOG_MAX_XRCDS).min(1 << 16);
    let room = (MAILBOX_SIZE - MulticastEntry::SIZE) / MulticastMember::SIZE;
    let frames_qps = if ports.iter().any(|port| port.is_ethernet) { MAX_PORTS as u32 } else { 0 };
    let mut features = features(caps);
    if ports.iter().all(|port| port.is_ethernet) {
        features.remove(Features::PATH_MIGRATION);
    }
    let offer = Offer {
        identity,
        ports: ports.clone(),
        qps: power(Caps::LOG_RESERVED_QPS) + frames_qps..most(Caps::LOG_MAX_QPS, 18),
        srqs: power(Caps::LOG_RESERVED_SRQS)..most(Caps::LOG_MAX_SRQS, 16),
        cqs: power(Caps::LOG_RESERVED_CQS)..most(Caps::LOG_MAX_CQS, 16),
        // Entry 1 would have the key that ends a scatter list.
        keys: power(Caps::LOG_RESERVED_MPTS).max(2)..most(Caps::LOG_MAX_MPTS, 19),
        own_keys: 0,
        pds: caps.get(Caps::RESERVED_PDS).into()..most(Caps::LOG_MAX_PDS, 15),
        xrc_domains: caps.get(Caps::XRC).then_some(domains),
        pages: power(Caps::LOG_RESERVED_MTTS)..1 << 31,
        segment: 1,
        eqs: eqn..eqs,
        most_events: most(Caps::LOG_MAX_EQ_SIZE, 17),
        eqe_bytes: if caps.get(Caps::EQE_64) { 64 } else { 32 },
        group_entries: most(Caps::LOG_MAX_GROUPS, 13),
        most_members: most(Caps::LOG_MAX_GROUP_MEMBERS, 7).min(room as u32),
        members: Members::Counted,
        log_reads_in: reported_or(caps.get(Caps::LOG_MAX_RESPONDER_DEPTH), 4),
        log_max_message: caps.get(Caps::LOG_MAX_MESSAGE),
        first_index: profile.first_index,
        features,
        limits: limits(caps),
    };
    // It leaves the stack at once, since each move would make another copy there.
    let mut plan = private.boxed(Plan::new(offer, profile)?)?;
    place_tables(&mut plan, caps)?;
    Ok(plan)
}

fn place_tables(plan: &mut Plan, caps: &Caps) -> Result<()> {
    check_page_entry(caps.get(Caps::MTT_ENTRY))?;
    let cmpt = log_entry(caps.get(Caps::CMPT_ENTRY))?;
    // Each entry's size, and log2 of how many of them one number has.
    let placed: [(u16, u8); PLACED.len()] = [
        (caps.get(Caps::MTT_ENTRY), 0),
        (caps.get(Caps::QPC_ENTRY), 0),
        (caps.get(Caps::AUXC_ENTRY), 0),
        (caps.get(Caps::ALTC_ENTRY), 0),
        (caps.get(Caps::RDMARC_ENTRY), plan.log_reads_in),
        (caps.get(Caps::SRQC_ENTRY), 0),
        (caps.get(Caps::CQC_ENTRY), 0),
        (caps.get(Caps::EQC_ENTRY), 0),
        (caps.get(Caps::MPT_ENTRY), 0),
        (1, Groups::log_entry(plan.limits.group_members)),
    ];
    for (&(kind, _), &(bytes, log_count)) in PLACED.iter().zip(&placed) {
        _ = plan.tables.push(plan.table(kind, log_entry(bytes)? + log_count));
    }
    let quarter = 1u64 << (u32::from(cmpt) + CMPT_SHIFT);
    let bytes = icm::pack(QUARTERS.len() as u64 * quarter, &mut plan.tables);
    for (kind, place) in QUARTERS {
        let base = u64::from(place.0) * quarter;
        _ = plan.tables.push((kind, Shape { base, ..plan.table(kind, cmpt).1 }));
    }
    plan.icm_bytes = Some(bytes);
    check_context_memory(bytes, caps.get(Caps::MAX_ICM))
}

impl Mlx4 {
    /// InfiniBand's code for the rate that the card uses in place of `asked`: the next lower code
    /// that it has, down to the 2.5 Gb/s that all have.
    pub fn rate(&self, asked: u8) -> u8 {
        const SLOWEST: u8 = 2;
        let highest = asked.min(u16::BITS as u8 - 1 - STATIC_RATE_OFFSET);
        let has = |rate: &u8| self.static_rates & 1 << (rate + STATIC_RATE_OFFSET) != 0;
        (SLOWEST..=highest).rev().find(has).unwrap_or(asked.min(SLOWEST))
    }

    pub fn init_hca(&self, plan: &Plan) -> InitHca {
        /// The card's hint for its writes: 64 bytes.
        const LOG_CACHE_LINE: u8 = 6 - 4;
        let mut init = InitHca::ZERO;
        for (&(_, base), (_, shape)) in PLACED.iter().zip(&plan.tables) {
            init.set(base, shape.base);
        }
        let log_groups = plan.index_bits(Kind::Group);
        init.set(InitHca::VERSION, INIT_HCA_VERSION);
        init.set(InitHca::LOG_CACHE_LINE, LOG_CACHE_LINE);
        init.set(InitHca::HAS_CACHE_LINE, true);
        init.set(InitHca::BIG_ENDIAN_HOST, cfg!(target_endian = "big"));
        init.set(InitHca::CHECK_AV_PORT, true);
        init.set(InitHca::CQE_64, self.cqe_bytes == 64);
        init.set(InitHca::EQE_64, plan.eqe_bytes == 64);
        init.set(
            InitHca::WINDOWS,
            plan.features.intersects(Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2),
        );
        init.set(InitHca::LOG_QPS, plan.index_bits(Kind::Qp));
        init.set(InitHca::LOG_SRQS, plan.index_bits(Kind::Srq));
        init.set(InitHca::LOG_CQS, plan.index_bits(Kind::Cq));
        init.set(InitHca::LOG_EQS, plan.index_bits(Kind::Eq));
        init.set(InitHca::LOG_MPTS, plan.index_bits(Kind::Key));
        init.set(InitHca::LOG_RDMARC_PER_QP, plan.log_reads_in);
        init.set(InitHca::LOG_MULTICAST_ENTRY, Groups::log_entry(plan.limits.group_members));
        init.set(InitHca::LOG_MULTICAST_TABLE, log_groups);
        init.set(InitHca::LOG_MULTICAST_HASH, log_groups - 1);
        init.set(InitHca::LOG_UARS, self.log_uars);
        init
    }
}

fn features(caps: &Caps) -> Features {
    let offered = [
        (caps.get(Caps::UC), Features::UNRELIABLE),
        (caps.get(Caps::UD), Features::DATAGRAM),
        (caps.get(Caps::XRC), Features::XRC),
        (caps.get(Caps::SRQ), Features::SHARED_RECEIVE),
        (caps.get(Caps::ATOMICS), Features::ATOMICS),
        (caps.get(Caps::MULTICAST), Features::MULTICAST),
        (caps.get(Caps::WINDOWS), Features::WINDOWS_TYPE_1),
        (caps.get(Caps::TYPE_2_WINDOWS), Features::WINDOWS_TYPE_2),
        (
            caps.get(Caps::LOCAL_INVALIDATE) && caps.get(Caps::REMOTE_INVALIDATE),
            Features::INVALIDATE,
        ),
        (caps.get(Caps::MIGRATION), Features::PATH_MIGRATION),
    ];
    let always = Features::REREGISTER | Features::CQ_RESIZE | Features::SEND_DRAIN;
    offered.iter().filter(|row| row.0).fold(always, |all, row| all | row.1)
}

fn limits(caps: &Caps) -> Limits {
    /// The most entries that a send queue keeps free.
    const HEADROOM: u32 = (PREFETCH_BYTES / WQE_BLOCK) as u32 + 1;
    let power = |field| power(caps.get(field));
    let recv_sges = u32::from(caps.get(Caps::MAX_RECEIVE_SGES));
    Limits {
        // Linux ignores the firmware's figure for this. The profile's pages are the limit.
        region_bytes: u64::MAX,
        cq_capacity: power(Caps::LOG_MAX_CQ_SIZE) - 1,
        queue_depth: power(Caps::LOG_MAX_QP_SIZE).saturating_sub(HEADROOM),
        // A read's response is scattered over its gather list, so the shorter limit holds for both.
        send_sges: recv_sges.min(caps.get(Caps::MAX_SEND_SGES).into()),
        recv_sges,
        reads_out: most_reads(caps.get(Caps::LOG_MAX_INITIATOR_DEPTH)),
        srq_depth: power(Caps::LOG_MAX_SRQ_SIZE) - 1,
        srq_sges: recv_sges.saturating_sub(1),
        ..Limits::default()
    }
}
