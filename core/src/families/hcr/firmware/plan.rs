//! What a profile comes to on one card: its numbers, its tables and its limits.
//!
//! Every figure that the firmware reports is checked before anything is sized by it.

use core::ops::Range;

use super::ethernet::EthernetPorts;
use crate::backend::{Id, Private, QpSpec, Service};
use crate::families::hcr::icm::Shape;
use crate::families::hcr::layout::{ICM_PAGE_SHIFT, MttEntry};
use crate::families::hcr::multicast::Members;
use crate::{Error, Features, Limits, Profile, QpSizes, Result};

pub const MAX_PORTS: usize = 2;
/// The most tables that a family has.
pub const TABLES: usize = 14;
/// A number has 24 bits. The top one marks XRC, and with the next clear none is the multicast QPN.
pub const NUMBER_BITS: u8 = 22;
/// The special queue pairs start at a multiple of this: QP0 of ports 1 and 2, then QP1 of each.
const SPECIAL_QPS: u32 = 8;
/// The rings and regions that the driver itself has: an EQ, a CQ, four QPs and their buffers.
const OWN_PAGE_LISTS: u32 = 7;
/// Their pages, if each of 4 KiB takes an entry and the system's are 64 KiB.
const OWN_PAGES: u32 = 16 * (OWN_PAGE_LISTS - 1);
/// The firmware writes the reserved page-list entries, so they get whole cache lines.
const PAGES_PER_LINE: u32 = 16;
/// A context has three bits for the log of a read depth.
const LOG_MAX_READS: u8 = 7;

/// What has numbers, or entries in a table. Objects are handed numbers of those before `Eq`.
#[derive(Clone, Copy, PartialEq, Eq)]
// As a whole word, it lets a small CPU copy a `Number` in fewer instructions.
#[repr(u32)]
pub enum Kind {
    Qp,
    Srq,
    Cq,
    Key,
    /// A key that the driver needs for an object, and that is not one of the profile's regions.
    OwnKey,
    Pd,
    XrcDomain,
    Eq,
    Group,
    Page,
    /// A table that has a place, but that is mapped by someone else or never.
    Unmapped,
}

impl Kind {
    /// Those with numbers, in order, and what to call them when they run out.
    pub const NUMBERED: [(Self, &str); 7] = [
        (Self::Qp, "queue pairs"),
        (Self::Srq, "shared receive queues"),
        (Self::Cq, "completion queues"),
        (Self::Key, "memory regions and windows"),
        (Self::OwnKey, "memory keys for rings"),
        (Self::Pd, "protection domains"),
        (Self::XrcDomain, "XRC domains"),
    ];

    /// The kind whose tables hold its entries.
    pub fn housed_with(self) -> Self {
        if self == Self::OwnKey { Self::Key } else { self }
    }
}

/// The sizes of a port's tables.
#[derive(Clone, Copy)]
pub struct Port {
    pub gids: u16,
    pub pkeys: u16,
    /// InfiniBand's code for its largest MTU.
    pub mtu: u8,
    pub is_ethernet: bool,
}

impl Port {
    pub fn new(log_gids: u8, log_pkeys: u8, mtu: u8) -> Self {
        // A path has seven bits for each index.
        Self { gids: 1 << log_gids.min(7), pkeys: 1 << log_pkeys.min(7), mtu, is_ethernet: false }
    }
}

/// What the firmware says of itself.
#[derive(Clone, Copy)]
pub struct Identity {
    pub version: [u16; 3],
    /// The BAR and offset of the register that lowers the interrupt pin.
    pub clear_interrupt: (u8, u64),
}

/// What a card offers. Each range is of the numbers that the firmware has not reserved.
pub struct Offer {
    pub identity: Identity,
    pub ports: heapless::Vec<Port, MAX_PORTS>,
    pub qps: Range<u32>,
    pub srqs: Range<u32>,
    pub cqs: Range<u32>,
    pub keys: Range<u32>,
    /// How many keys the driver needs for the profile's objects.
    pub own_keys: u32,
    pub pds: Range<u32>,
    /// `None` for a card without XRC.
    pub xrc_domains: Option<Range<u32>>,
    pub pages: Range<u32>,
    /// Page lists are made of runs of this many entries.
    pub segment: u32,
    /// It ends with the table, whose size the family chooses.
    pub eqs: Range<u32>,
    pub most_events: u32,
    pub eqe_bytes: u32,
    pub group_entries: u32,
    pub most_members: u32,
    pub members: Members,
    pub log_reads_in: u8,
    pub log_max_message: u8,
    /// Where the event queue and each completion queue start counting.
    pub first_index: u32,
    pub features: Features,
    /// The sizes of objects. Their counts are the profile's.
    pub limits: Limits,
}

pub struct Plan {
    /// For each [`Kind`], the numbers that are handed out. Those below are the firmware's and the
    /// driver's own, and stay mapped.
    numbers: [Range<u32>; Kind::Unmapped as usize + 1],
    /// Every table and whose it is, the page lists first. The family fills this in.
    pub tables: heapless::Vec<(Kind, Shape), TABLES>,
    /// The size of context memory, or `None` if it is the card's own and nothing is lent.
    pub icm_bytes: Option<u64>,
    /// The pages that the profile asked for.
    pub pages: u32,
    /// The family fills this in, if a port is on Ethernet.
    pub ethernet: Option<Private<EthernetPorts>>,
    pub eqn: u32,
    pub eq_entries: u32,
    pub eqe_bytes: usize,
    pub log_reads_in: u8,
    // The rest are as in the offer.
    pub identity: Identity,
    pub ports: heapless::Vec<Port, MAX_PORTS>,
    pub segment: u32,
    pub members: Members,
    pub first_index: u32,
    pub log_max_message: u8,
    pub features: Features,
    pub limits: Limits,
}

/// The count with that logarithm, as far as numbers reach.
pub fn power(log: u8) -> u32 {
    1 << log.min(NUMBER_BITS)
}

/// A logarithm that Linux never reads, so that a card may leave it at zero. Then it is the one that
/// Linux takes for granted.
pub fn reported_or(log: u8, linux: u8) -> u8 {
    if log == 0 { linux } else { log }
}

/// The read depth with that logarithm, as far as contexts reach.
pub fn most_reads(log: u8) -> u8 {
    1 << log.min(LOG_MAX_READS)
}

pub fn log_of(count: u32) -> u8 {
    count.next_power_of_two().trailing_zeros() as u8
}

/// Refuses a figure of the firmware's, as `what`, unless it is `sound`.
fn require(sound: bool, what: &'static str, value: u16) -> Result<()> {
    if sound { Ok(()) } else { Err(Error::bad_card(what, value.into())) }
}

/// Log2 of the size that the firmware gives for a table's entry.
pub fn log_entry(bytes: u16) -> Result<u8> {
    let sound = bytes.is_power_of_two() && bytes <= 4096;
    require(sound, "an impossible size of a table's entry", bytes).map(|()| log_of(bytes.into()))
}

/// Checks the size that the firmware gives for a page-list entry.
pub fn check_page_entry(bytes: u16) -> Result<()> {
    require(usize::from(bytes) == MttEntry::SIZE, "an unknown size of a page-list entry", bytes)
}

/// Checks the firmware's count of ports.
pub fn check_ports(count: u8) -> Result<()> {
    require((1..=MAX_PORTS).contains(&count.into()), "an impossible number of ports", count.into())
}

/// Refuses tables that take more context memory than there is.
pub fn check_context_memory(needed: u64, offered: u64) -> Result<()> {
    let mebibytes = |bytes: u64| u32::try_from(bytes >> 20).unwrap_or(u32::MAX);
    let (asked, limit) = (mebibytes(needed.saturating_add((1 << 20) - 1)), mebibytes(offered));
    Profile::within(Profile::CONTEXT_MEMORY, asked, limit)
}

/// The most page lists at one time. A completion queue has two while it is resized, and a region
/// while it is changed.
fn page_lists(limits: &Limits) -> u32 {
    OWN_PAGE_LISTS + limits.qps + limits.srqs + 2 * (limits.cqs + limits.regions)
}

/// The most rings at one time, the driver's own included.
pub fn rings(profile: &Profile) -> u32 {
    let counts = [profile.qps, profile.srqs, profile.cqs, profile.cqs];
    counts.into_iter().fold(OWN_PAGE_LISTS, u32::saturating_add)
}

impl Plan {
    /// A plan with no tables yet.
    pub fn new(offer: Offer, profile: &Profile) -> Result<Self> {
        let after = |what, first: u32, asked, end: u32| {
            Profile::within(what, asked, end.saturating_sub(first)).map(|()| first..first + asked)
        };
        // The driver's own CQ, key, PD and domain each come just before the users'.
        let after_own = |what, all: &Range<u32>, asked| after(what, all.start + 1, asked, all.end);

        let Range { start: eqn, end: eqs } = offer.eqs;
        if eqn >= eqs.min(u8::MAX.into()) {
            return Err(Error::bad_card("no event queue to spare", eqn));
        }
        // Each armed queue has at most one event waiting; the rest of the room is for other kinds.
        let spare =
            profile.qps.saturating_add(profile.srqs).saturating_mul(4).saturating_add(64).min(512);
        Profile::within("cqs", profile.cqs, offer.most_events.saturating_sub(spare))?;
        let eq_entries = (profile.cqs + spare).next_power_of_two();

        Profile::within("group_members", profile.group_members, offer.most_members)?;
        // A hash has 16 bits, and chains take as many entries again.
        let most_groups = (offer.group_entries / 2).min(1 << 16);
        Profile::within("multicast_groups", profile.multicast_groups, most_groups)?;
        let groups = 2 * profile.multicast_groups.next_power_of_two().max(16);
        let reads_in = profile.reads_in.into();
        Profile::within("reads_in", reads_in, most_reads(offer.log_reads_in).into())?;

        let first_qp = offer.qps.start.next_multiple_of(SPECIAL_QPS) + SPECIAL_QPS;
        let qps = after("qps", first_qp, profile.qps, offer.qps.end)?;
        let srqs = after("srqs", offer.srqs.start, profile.srqs, offer.srqs.end)?;
        let cqs = after_own("cqs", &offer.cqs, profile.cqs)?;
        let pds = after_own("pds", &offer.pds, profile.pds)?;
        let own_keys = after_own("keys for rings", &offer.keys, offer.own_keys)?;
        let keys = after("regions", own_keys.end, profile.regions, offer.keys.end)?;
        let domains = match &offer.xrc_domains {
            Some(all) => after_own("xrc_domains", all, profile.xrc_domains)?,
            None => 1..1,
        };
        let limits = Limits {
            pds: profile.pds,
            regions: profile.regions,
            cqs: profile.cqs,
            completion_vectors: 1,
            qps: profile.qps,
            reads_in: profile.reads_in,
            srqs: profile.srqs,
            multicast_groups: profile.multicast_groups,
            group_members: profile.group_members,
            ..offer.limits
        };

        let first_page = offer.pages.start.next_multiple_of(PAGES_PER_LINE);
        let event_pages = (eq_entries * offer.eqe_bytes).max(1 << 16) >> ICM_PAGE_SHIFT;
        let own_pages = OWN_PAGES + event_pages + page_lists(&limits) * (offer.segment - 1);
        let pages = after("pages", first_page + own_pages, profile.pages, offer.pages.end)?;
        let pages = first_page..pages.end;

        Ok(Self {
            numbers: [
                qps,
                srqs,
                cqs,
                keys,
                own_keys,
                pds,
                domains,
                eqs..eqs,
                groups..groups,
                pages,
                0..0,
            ],
            tables: heapless::Vec::new(),
            icm_bytes: None,
            ethernet: None,
            pages: profile.pages,
            eqn,
            eq_entries,
            eqe_bytes: offer.eqe_bytes as usize,
            log_reads_in: log_of(reads_in),
            identity: offer.identity,
            ports: offer.ports,
            segment: offer.segment,
            members: offer.members,
            first_index: offer.first_index,
            log_max_message: offer.log_max_message,
            features: offer.features,
            limits,
        })
    }

    /// The numbers of a kind that are handed out.
    pub fn numbers(&self, kind: Kind) -> Range<u32> {
        self.numbers[kind as usize].clone()
    }

    /// The entries of a kind's tables that are handed out.
    pub fn entries(&self, kind: Kind) -> Range<u32> {
        match kind.housed_with() {
            Kind::Key => self.numbers(Kind::OwnKey).start..self.numbers(Kind::Key).end,
            kind => self.numbers(kind),
        }
    }

    /// How many low bits of a number pick its entry.
    pub fn index_bits(&self, kind: Kind) -> u8 {
        log_of(self.entries(kind).end)
    }

    /// The driver's own CQ, key or PD, or the XRC domain of the shared queues that are in none.
    pub fn own(&self, kind: Kind) -> u32 {
        self.entries(kind).start - 1
    }

    /// One of the driver's own queue pairs, which completes on the CQ with that number.
    pub fn own_qp(&self, service: Service, cq: u32, sizes: QpSizes) -> QpSpec {
        let [pd, cq] = [self.own(Kind::Pd), cq].map(|number| Id { number, handle: 0 });
        QpSpec {
            service,
            pd,
            send_cq: cq,
            recv_cq: cq,
            srq: None,
            sizes,
            low_latency: false,
            is_qp1: false,
        }
    }

    /// Where the special queue pairs start.
    pub fn special_qps(&self) -> u32 {
        self.numbers(Kind::Qp).start - SPECIAL_QPS
    }

    /// An Ethernet port's queue pair for frames. The family has kept those numbers free.
    pub fn frames_qp(&self, port: u8) -> u32 {
        self.special_qps() - u32::from(port)
    }

    /// A table with an entry for each number of a kind, and no place yet.
    pub fn table(&self, kind: Kind, log_entry: u8) -> (Kind, Shape) {
        (kind, Shape { base: 0, log_entry, log_entries: self.index_bits(kind) })
    }

    /// The tables that are in our memory, the page lists first.
    pub fn lent_tables(&self) -> impl Iterator<Item = (Kind, Shape)> {
        self.tables.iter().copied().filter(|_| self.icm_bytes.is_some())
    }

    /// Where the page lists are in context memory.
    pub fn pages_base(&self) -> u64 {
        self.tables.first().map_or(0, |(_, shape)| shape.base)
    }

    pub fn page_lists(&self) -> u32 {
        page_lists(&self.limits)
    }

    pub fn port(&self, port: u8) -> Result<Port> {
        let found = self.ports.get(usize::from(port).wrapping_sub(1));
        found.copied().ok_or(Error::Invalid("the card has no such port"))
    }
}
