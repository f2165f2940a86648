//! What a profile comes to on one card: its numbers, its tables and its limits.
//!
//! Every figure that the firmware reports is checked here, before anything is sized by it.

use core::ops::Range;

use crate::layout::Field;
use crate::mellanox::icm::{self, Shape};
use crate::mellanox::multicast::Groups;
use crate::mlx4::layout::{
    CMPT_SHIFT, CmptKind, CqRecord, EQS_PER_UAR, ICM_PAGE_SHIFT, INIT_HCA_VERSION, InitHca,
    MAILBOX_SIZE, MttEntry, MulticastEntry, MulticastMember, PREFETCH_BYTES, QueryDevice as Caps,
    QueryPort, SPECIAL_QP_ALIGN, STATIC_RATE_OFFSET, WQE_BLOCK,
};
use crate::{Error, Features, Limits, Profile, Result};

pub const MAX_PORTS: usize = 2;
/// A number has 24 bits. The top one marks XRC, and with the next clear none is the multicast QPN.
pub const NUMBER_BITS: u8 = 22;
/// The rings and regions that the driver itself has: an EQ, a CQ, four QPs and their buffers.
const OWN_PAGE_LISTS: u32 = 7;
/// Their pages, if each of 4 KiB takes an entry and the system's are 64 KiB.
const OWN_PAGES: u32 = 16 * (OWN_PAGE_LISTS - 1);
/// The firmware writes the reserved page-list entries, so they get whole cache lines.
const PAGES_PER_LINE: u32 = 16;
/// The event queue table that Linux asks for, and so the only size known to work.
const LOG_EQS: u8 = 7;
/// A context has three bits for the log of a read depth.
const LOG_MAX_READS: u8 = 7;

/// What has numbers, or entries in a table. Users are handed numbers of those before `Eq`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Qp,
    Srq,
    Cq,
    Key,
    Pd,
    XrcDomain,
    Eq,
    Group,
    Page,
}

impl Kind {
    /// Those with numbers for users, in order, and what to call them when they run out.
    pub const NUMBERED: [(Self, &str); 6] = [
        (Self::Qp, "queue pairs"),
        (Self::Srq, "shared receive queues"),
        (Self::Cq, "completion queues"),
        (Self::Key, "memory regions and windows"),
        (Self::Pd, "protection domains"),
        (Self::XrcDomain, "XRC domains"),
    ];
}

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
pub const TABLES: usize = PLACED.len() + QUARTERS.len();

/// The sizes of a port's tables.
#[derive(Clone, Copy)]
pub struct Port {
    pub gids: u16,
    pub pkeys: u16,
    /// InfiniBand's code for its largest MTU.
    pub mtu: u8,
}

impl Port {
    pub fn new(port: &QueryPort) -> Self {
        // A path has seven bits for each index.
        let size = |log| 1 << port.get::<u8>(log).min(7);
        Self {
            gids: size(QueryPort::LOG_GIDS),
            pkeys: size(QueryPort::LOG_PKEYS),
            mtu: port.get(QueryPort::MTU),
        }
    }
}

pub struct Plan {
    /// For each [`Kind`], the numbers that are handed out. Those below are the firmware's and the
    /// driver's own, and stay mapped.
    numbers: [Range<u32>; 9],
    shapes: [Shape; TABLES],
    pub icm_bytes: u64,
    /// The pages that the profile asked for.
    pub pages: u32,
    pub ports: heapless::Vec<Port, MAX_PORTS>,
    pub eqn: u32,
    pub eq_entries: u32,
    /// Where the event queue and each completion queue start counting.
    pub first_index: u32,
    /// The sizes of an event and of a completion.
    pub eqe_bytes: usize,
    pub cqe_bytes: u32,
    /// Log2 of the number of doorbell pages.
    pub log_uars: u8,
    pub log_max_message: u8,
    pub features: Features,
    pub limits: Limits,
    log_reads_in: u8,
    static_rates: u16,
}

fn log_of(count: u32) -> u8 {
    count.next_power_of_two().trailing_zeros() as u8
}

fn impossible(what: &'static str, value: impl Into<u32>) -> Error {
    Error::BadCard { what, value: value.into() }
}

impl Plan {
    pub fn new(
        caps: &Caps,
        ports: heapless::Vec<Port, MAX_PORTS>,
        profile: &Profile,
    ) -> Result<Self> {
        let power = |field| 1u32 << caps.get::<u8>(field).min(NUMBER_BITS);
        let after = |what, first: u32, asked, end: u32| {
            Profile::within(what, asked, end.saturating_sub(first)).map(|()| first..first + asked)
        };

        let eqn = power(Caps::LOG_RESERVED_EQS)
            .max(EQS_PER_UAR * u32::from(caps.get(Caps::RESERVED_UARS)));
        let eqs = (eqn + 1).next_power_of_two().max(1 << LOG_EQS).min(power(Caps::LOG_MAX_EQS));
        if eqn >= eqs.min(u8::MAX.into()) {
            return Err(impossible("no event queue to spare", eqn));
        }
        // Each armed queue has at most one event waiting; the rest of the room is for other kinds.
        let spare =
            profile.qps.saturating_add(profile.srqs).saturating_mul(4).saturating_add(64).min(512);
        let most_cqs = power(Caps::LOG_MAX_EQ_SIZE).saturating_sub(spare);
        Profile::within("cqs", profile.cqs, most_cqs)?;
        let eq_entries = (profile.cqs + spare).next_power_of_two();
        let eqe_bytes = if caps.get(Caps::EQE_64) { 64 } else { 32 };

        let room = (MAILBOX_SIZE - MulticastEntry::SIZE) / MulticastMember::SIZE;
        let most_members = power(Caps::LOG_MAX_GROUP_MEMBERS).min(room as u32);
        Profile::within("group_members", profile.group_members, most_members)?;
        // A hash has 16 bits, and chains take as many entries again.
        let most_groups = (power(Caps::LOG_MAX_GROUPS) / 2).min(1 << 16);
        Profile::within("multicast_groups", profile.multicast_groups, most_groups)?;
        let groups = 2 * profile.multicast_groups.next_power_of_two().max(16);

        let most_reads = |field| 1u8 << caps.get::<u8>(field).min(LOG_MAX_READS);
        Profile::within(
            "reads_in",
            profile.reads_in.into(),
            most_reads(Caps::LOG_MAX_RESPONDER_DEPTH).into(),
        )?;
        let log_reads_in = log_of(profile.reads_in.into());

        // The driver's own CQ, key, PD and domain each come just before the users'; its QPs are a block.
        let special = power(Caps::LOG_RESERVED_QPS).next_multiple_of(SPECIAL_QP_ALIGN);
        // Entry 1 would have the key that ends a scatter list.
        let own_key = power(Caps::LOG_RESERVED_MPTS).max(2);
        let own_pd = u32::from(caps.get(Caps::RESERVED_PDS));
        let own_domain = u32::from(caps.get(Caps::RESERVED_XRCDS));
        let first_page = power(Caps::LOG_RESERVED_MTTS).next_multiple_of(PAGES_PER_LINE);
        let own_pages = OWN_PAGES + (eq_entries * eqe_bytes).max(1 << 16) / (1 << ICM_PAGE_SHIFT);
        let pages = after("pages", first_page + own_pages, profile.pages, 1 << 31)?;
        let domains = power(Caps::LOG_MAX_XRCDS).min(1 << 16);
        let xrc_domains = if caps.get(Caps::XRC) { profile.xrc_domains } else { 0 };
        let numbers = [
            after("qps", special + SPECIAL_QP_ALIGN, profile.qps, power(Caps::LOG_MAX_QPS))?,
            after("srqs", power(Caps::LOG_RESERVED_SRQS), profile.srqs, power(Caps::LOG_MAX_SRQS))?,
            after("cqs", power(Caps::LOG_RESERVED_CQS) + 1, profile.cqs, power(Caps::LOG_MAX_CQS))?,
            after("regions", own_key + 1, profile.regions, power(Caps::LOG_MAX_MPTS))?,
            after("pds", own_pd + 1, profile.pds, power(Caps::LOG_MAX_PDS))?,
            after("xrc_domains", own_domain + 1, xrc_domains, domains)?,
            eqs..eqs,
            groups..groups,
            first_page..pages.end,
        ];

        let mut plan = Self {
            numbers,
            shapes: [Shape::default(); TABLES],
            icm_bytes: 0,
            pages: profile.pages,
            ports,
            eqn,
            eq_entries,
            first_index: profile.first_index & CqRecord::CONSUMER.mask() as u32,
            eqe_bytes: eqe_bytes as usize,
            cqe_bytes: if caps.get(Caps::CQE_64) { 64 } else { 32 },
            log_uars: caps.get(Caps::LOG_UAR_AREA) + (20 - ICM_PAGE_SHIFT as u8),
            log_max_message: caps.get(Caps::LOG_MAX_MESSAGE),
            features: features(caps),
            limits: limits(caps, profile, most_reads(Caps::LOG_MAX_INITIATOR_DEPTH)),
            log_reads_in,
            static_rates: caps.get(Caps::STATIC_RATES),
        };
        plan.place_tables(caps)?;
        Ok(plan)
    }

    fn place_tables(&mut self, caps: &Caps) -> Result<()> {
        let log_entry = |field| match caps.get::<u16>(field) {
            bytes if bytes.is_power_of_two() && bytes <= 4096 => Ok(bytes.trailing_zeros() as u8),
            bytes => Err(impossible("an impossible size of a table's entry", bytes)),
        };
        if usize::from(caps.get(Caps::MTT_ENTRY)) != MttEntry::SIZE {
            return Err(impossible(
                "an unknown size of a page-list entry",
                caps.get(Caps::MTT_ENTRY),
            ));
        }
        let cmpt = log_entry(Caps::CMPT_ENTRY)?;
        let placed: [u8; PLACED.len()] = [
            log_entry(Caps::MTT_ENTRY)?,
            log_entry(Caps::QPC_ENTRY)?,
            log_entry(Caps::AUXC_ENTRY)?,
            log_entry(Caps::ALTC_ENTRY)?,
            log_entry(Caps::RDMARC_ENTRY)? + self.log_reads_in,
            log_entry(Caps::SRQC_ENTRY)?,
            log_entry(Caps::CQC_ENTRY)?,
            log_entry(Caps::EQC_ENTRY)?,
            log_entry(Caps::MPT_ENTRY)?,
            Groups::log_entry(self.limits.group_members),
        ];
        let quarter = 1u64 << (u32::from(cmpt) + CMPT_SHIFT);
        let rows = PLACED.iter().zip(placed).map(|(&(kind, _), log_entry)| (kind, 0, log_entry));
        let quarters =
            QUARTERS.iter().map(|&(kind, place)| (kind, u64::from(place.0) * quarter, cmpt));
        for (shape, (kind, base, log_entry)) in self.shapes.iter_mut().zip(rows.chain(quarters)) {
            *shape =
                Shape { base, log_entry, log_entries: log_of(self.numbers[kind as usize].end) };
        }
        self.icm_bytes =
            icm::pack(QUARTERS.len() as u64 * quarter, &mut self.shapes[..PLACED.len()]);
        let mebibytes = |bytes: u64| u32::try_from(bytes >> 20).unwrap_or(u32::MAX);
        let (asked, limit) = (mebibytes(self.icm_bytes), mebibytes(caps.get(Caps::MAX_ICM)));
        Profile::within("context memory in MiB", asked, limit)
    }

    /// The numbers of a kind that are handed out.
    pub fn numbers(&self, kind: Kind) -> Range<u32> {
        self.numbers[kind as usize].clone()
    }

    /// How many low bits of a number pick its entry.
    pub fn index_bits(&self, kind: Kind) -> u8 {
        log_of(self.numbers(kind).end)
    }

    /// The driver's own CQ, key or PD, or the XRC domain of the shared queues that are in none.
    pub fn own(&self, kind: Kind) -> u32 {
        self.numbers(kind).start - 1
    }

    /// Where the special queue pairs start.
    pub fn special_qps(&self) -> u32 {
        self.numbers(Kind::Qp).start - SPECIAL_QP_ALIGN
    }

    /// Every table and whose it is, the page lists first.
    pub fn tables(&self) -> impl Iterator<Item = (Kind, Shape)> {
        let kinds = PLACED.iter().map(|row| row.0).chain(QUARTERS.iter().map(|row| row.0));
        kinds.zip(self.shapes.iter().copied())
    }

    /// The most page lists at one time. A completion queue has two while it is resized, and a
    /// region while it is changed.
    pub fn page_lists(&self) -> u32 {
        let limits = &self.limits;
        OWN_PAGE_LISTS + limits.qps + limits.srqs + 2 * (limits.cqs + limits.regions)
    }

    pub fn port(&self, port: u8) -> Result<Port> {
        let found = self.ports.get(usize::from(port).wrapping_sub(1));
        found.copied().ok_or(Error::Invalid("the card has no such port"))
    }

    /// InfiniBand's code for the rate that the card uses in place of `asked`: the next lower code
    /// that it has, down to the 2.5 Gb/s that all have.
    pub fn rate(&self, asked: u8) -> u8 {
        const SLOWEST: u8 = 2;
        let highest = asked.min(u16::BITS as u8 - 1 - STATIC_RATE_OFFSET);
        let has = |rate: &u8| self.static_rates & 1 << (rate + STATIC_RATE_OFFSET) != 0;
        (SLOWEST..=highest).rev().find(has).unwrap_or(asked.min(SLOWEST))
    }

    pub fn init_hca(&self) -> InitHca {
        /// The card's hint for its writes: 64 bytes.
        const LOG_CACHE_LINE: u8 = 6 - 4;
        let mut init = InitHca::ZERO;
        for (&(_, base), shape) in PLACED.iter().zip(&self.shapes) {
            init.set(base, shape.base);
        }
        let log_groups = self.index_bits(Kind::Group);
        init.set(InitHca::VERSION, INIT_HCA_VERSION);
        init.set(InitHca::LOG_CACHE_LINE, LOG_CACHE_LINE);
        init.set(InitHca::HAS_CACHE_LINE, true);
        init.set(InitHca::BIG_ENDIAN_HOST, cfg!(target_endian = "big"));
        init.set(InitHca::CHECK_AV_PORT, true);
        init.set(InitHca::CQE_64, self.cqe_bytes == 64);
        init.set(InitHca::EQE_64, self.eqe_bytes == 64);
        init.set(
            InitHca::WINDOWS,
            self.features.intersects(Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2),
        );
        init.set(InitHca::LOG_QPS, self.index_bits(Kind::Qp));
        init.set(InitHca::LOG_SRQS, self.index_bits(Kind::Srq));
        init.set(InitHca::LOG_CQS, self.index_bits(Kind::Cq));
        init.set(InitHca::LOG_EQS, self.index_bits(Kind::Eq));
        init.set(InitHca::LOG_MPTS, self.index_bits(Kind::Key));
        init.set(InitHca::LOG_RDMARC_PER_QP, self.log_reads_in);
        init.set(InitHca::LOG_MULTICAST_ENTRY, Groups::log_entry(self.limits.group_members));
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

fn limits(caps: &Caps, profile: &Profile, reads_out: u8) -> Limits {
    /// The most entries that a send queue keeps free.
    const HEADROOM: u32 = (PREFETCH_BYTES / WQE_BLOCK) as u32 + 1;
    let power = |field| 1u32 << caps.get::<u8>(field).min(NUMBER_BITS);
    let recv_sges = u32::from(caps.get(Caps::MAX_RECEIVE_SGES));
    Limits {
        pds: profile.pds,
        regions: profile.regions,
        region_bytes: 1u64.checked_shl(caps.get(Caps::LOG_MAX_REGION).into()).unwrap_or(u64::MAX),
        cqs: profile.cqs,
        cq_capacity: power(Caps::LOG_MAX_CQ_SIZE) - 1,
        completion_vectors: 1,
        qps: profile.qps,
        queue_depth: power(Caps::LOG_MAX_QP_SIZE).saturating_sub(HEADROOM),
        // A read's response is scattered over its gather list, so the shorter limit holds for both.
        send_sges: recv_sges.min(caps.get(Caps::MAX_SEND_SGES).into()),
        recv_sges,
        reads_out,
        reads_in: profile.reads_in,
        srqs: profile.srqs,
        srq_depth: power(Caps::LOG_MAX_SRQ_SIZE) - 1,
        srq_sges: recv_sges.saturating_sub(1),
        multicast_groups: profile.multicast_groups,
        group_members: profile.group_members,
    }
}
