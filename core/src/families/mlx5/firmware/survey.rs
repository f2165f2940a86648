//! Asking the firmware what the card is and can do, and holding a profile against that.

use super::call::Call;
use super::commands::Commands;
use crate::backend::Private;
use crate::driver::roce::RocePort;
use crate::families::mlx5::layout::{
    AtomicCapabilities as Atomics, CAPABILITY_BYTES, Capabilities as Caps, CapabilityPage,
    ClockFormats, HEAD_BYTES, Opcode, PAGE_SHIFT, RoceCapabilities,
};
use crate::families::mlx5::queues::QueueLimits;
use crate::layout::{Field, Layout};
use crate::{CardClock, Error, Features, Limits, Profile, Result};

/// The firmware keeps some numbers of each kind for itself, and does not say how many. We count on
/// the first figure when we judge a profile, and allow for the second when we choose a table's size.
const RESERVED: u32 = 64;
const MOST_RESERVED: u32 = 1024;
/// Log2 of the fewest QPs that Linux ever sets a card up for, and so the fewest known to work.
const LOG_LEAST_QPS: u32 = 12;
/// The entries of the event queue beyond those that queues may fill (Linux, `MLX5_NUM_SPARE_EQE`).
const SPARE_EVENTS: u32 = 128;

/// What is known of a card once its firmware has booted.
pub struct Survey {
    pub caps: Caps,
    /// The user's, as far as it fits the card.
    pub profile: Profile,
    has_atomics: bool,
    /// It is zero on InfiniBand.
    pub roce_caps: RoceCapabilities,
    /// An Ethernet port, once the card has been opened.
    pub roce: Option<RocePort>,
}

impl Commands {
    /// Reads a page of capabilities: those that are in use, or else the most.
    pub fn capabilities<L: Layout>(&mut self, page: CapabilityPage, in_use: bool) -> Result<L> {
        let call = Opcode::QUERY_HCA_CAP.plain().modifier(2 * page.0 + u16::from(in_use));
        let (call, mut found) =
            (Call { reply_bytes: HEAD_BYTES + CAPABILITY_BYTES, ..call }, L::ZERO);
        self.fetch(call, HEAD_BYTES, found.as_mut()).map(|()| found)
    }

    fn choose(&mut self, page: CapabilityPage, chosen: &[u8]) -> Result<()> {
        let call = Opcode::SET_HCA_CAP.plain().modifier(2 * page.0).body(chosen);
        self.order(Call { least_bytes: HEAD_BYTES + CAPABILITY_BYTES, ..call })
    }
}

fn power(log: u8) -> u32 {
    1u32.checked_shl(log.into()).unwrap_or(u32::MAX)
}

impl Survey {
    /// Fits the profile, and sets the card up for it.
    #[inline(never)]
    pub fn take(commands: &mut Commands, profile: &Profile) -> Result<Private<Self>> {
        let most: Caps = commands.capabilities(CapabilityPage::GENERAL, false)?;
        let mut caps: Caps = commands.capabilities(CapabilityPage::GENERAL, true)?;
        if caps.get(Caps::PORTS) != 1 || u32::from(caps.get(Caps::LOG_MIN_PAGE)) > PAGE_SHIFT {
            return Err(Error::UndrivableCard {
                what: "a ConnectX with several ports in one function, or with no pages of 4 KiB",
            });
        }
        if caps.get(Caps::IS_ETHERNET) && !caps.get(Caps::ROCE) {
            return Err(Error::Invalid("RoCE is switched off in this card's own settings"));
        }
        caps.set(Caps::LOG_MAX_QPS, most.get(Caps::LOG_MAX_QPS));
        let profile = profile.fitted(&|profile| fit(&caps, profile))?;

        // The firmware's need for memory grows with this figure.
        let log_qps = (profile.qps + MOST_RESERVED).next_power_of_two().ilog2().max(LOG_LEAST_QPS);
        caps.set(Caps::LOG_MAX_QPS, most.get(Caps::LOG_MAX_QPS).min(log_qps as u8));
        // These are Linux's choices too (`handle_hca_cap`), on a CPU with pages of 4 KiB.
        caps.set(Caps::LOG_PKEYS, 0);
        caps.set(Caps::CHECKSUMS, 0);
        caps.set(Caps::LOG_UAR_PAGE, 0);
        caps.set(Caps::LONG_CACHE_LINES, false);
        commands.choose(CapabilityPage::GENERAL, &caps.0)?;

        let has_atomics = caps.get(Caps::ATOMICS) && choose_atomics(commands)?;
        let survey =
            Self { caps, profile, has_atomics, roce_caps: RoceCapabilities::ZERO, roce: None };
        commands.function.private().boxed(survey)
    }

    pub fn is_ethernet(&self) -> bool {
        self.caps.get(Caps::IS_ETHERNET)
    }

    pub fn event_entries(&self) -> u32 {
        event_entries(&self.profile).next_power_of_two()
    }

    pub fn max_message_bytes(&self) -> u32 {
        1 << self.caps.get(Caps::LOG_MAX_MESSAGE)
    }

    pub fn queue_limits(&self) -> QueueLimits {
        QueueLimits {
            send_wqe_bytes: self.caps.get(Caps::MAX_SEND_WQE).into(),
            recv_wqe_bytes: self.caps.get(Caps::MAX_RECEIVE_WQE).into(),
            entries: power(self.caps.get(Caps::LOG_MAX_QP_SIZE)),
        }
    }

    /// Whether QPs can have their CQEs stamped by the card's own clock (Linux, `get_qp_ts_format`).
    pub fn has_own_clock(&self) -> bool {
        let roce = self.roce_caps.get(RoceCapabilities::CLOCKS);
        ClockFormats::REAL_TIME
            != if self.is_ethernet() { roce } else { self.caps.get(Caps::SEND_CLOCKS) }
    }

    /// Linux gives its users 63 of the clock's bits.
    pub fn clock(&self) -> Option<CardClock> {
        CardClock::new(self.caps.get(Caps::CLOCK_KHZ), 63).filter(|_| self.has_own_clock())
    }

    pub fn features(&self) -> Features {
        let (has, profile) = (|field| self.caps.get::<bool>(field), &self.profile);
        let windows = Features::WINDOWS_TYPE_1 | Features::WINDOWS_TYPE_2 | Features::INVALIDATE;
        let migrates = !self.is_ethernet() || self.roce_caps.get(RoceCapabilities::MIGRATION);
        let offered = [
            (has(Caps::UC), Features::UNRELIABLE),
            (has(Caps::UD), Features::DATAGRAM),
            (has(Caps::XRC) && profile.xrc_domains != 0 && profile.srqs != 0, Features::XRC),
            (profile.srqs != 0, Features::SHARED_RECEIVE),
            (self.has_atomics, Features::ATOMICS),
            (profile.multicast_groups != 0 && profile.group_members != 0, Features::MULTICAST),
            (has(Caps::WINDOWS), windows),
            (has(Caps::CQ_RESIZE), Features::CQ_RESIZE),
            (has(Caps::MIGRATION) && migrates, Features::PATH_MIGRATION),
        ];
        offered.iter().filter(|row| row.0).fold(Features::REREGISTER, |all, row| all | row.1)
    }

    pub fn limits(&self) -> Limits {
        let (power, profile) = (|field| power(self.caps.get(field)), &self.profile);
        let mut limits = Limits {
            pds: profile.pds,
            regions: profile.regions,
            // Linux ignores the firmware's figure for this. The profile's pages are the limit.
            region_bytes: u64::MAX,
            cqs: profile.cqs,
            cq_capacity: power(Caps::LOG_MAX_CQ_SIZE) - 1,
            completion_vectors: 1,
            qps: profile.qps,
            reads_out: most_reads(&self.caps),
            reads_in: profile.reads_in,
            srqs: profile.srqs,
            // A context has four bits for the logarithm of an XRC SRQ's size.
            srq_depth: power(Caps::LOG_MAX_SRQ_SIZE).min(1 << 15) - 1,
            multicast_groups: profile.multicast_groups,
            group_members: profile.group_members,
            ..Limits::default()
        };
        self.queue_limits().describe(&mut limits);
        limits
    }

    /// An estimate of the pages that the firmware asks for, beyond those of its start, when the
    /// profile is used in full. The firmware does not say.
    pub fn later_pages(&self) -> usize {
        let Profile {
            qps,
            cqs,
            srqs,
            regions,
            pages,
            reads_in,
            multicast_groups,
            group_members,
            ..
        } = self.profile;
        let objects = [
            (qps, 1024 + 64 * u32::from(reads_in)),
            (cqs, 256),
            (srqs, 256),
            (regions, 128),
            (pages, 8),
            (multicast_groups, group_members.saturating_mul(4).saturating_add(64)),
            (super::parking::PARKED as u32, 128),
            (1, 64 << 10),
        ];
        let bytes: u64 =
            objects.iter().map(|&(count, each)| u64::from(count) * u64::from(each)).sum();
        (bytes >> PAGE_SHIFT).try_into().unwrap_or(usize::MAX)
    }
}

/// Each CQ has at most one event waiting, and so has each SRQ. A QP that fails raises two.
fn event_entries(profile: &Profile) -> u32 {
    let queues = [profile.cqs, profile.srqs, profile.qps, profile.qps];
    queues.iter().fold(SPARE_EVENTS, |sum, &count| sum.saturating_add(count))
}

/// Linux reads the two figures the other way round when it reports them than when it checks them,
/// so the lower holds for both.
fn most_reads(caps: &Caps) -> u8 {
    1 << caps.get(Caps::LOG_MAX_INITIATOR_DEPTH).min(caps.get(Caps::LOG_MAX_RESPONDER_DEPTH)).min(7)
}

fn fit(caps: &Caps, profile: &Profile) -> Result<()> {
    // No number has more than 24 bits.
    let room = |field: Field<Caps, u8>| power(caps.get(field).min(24)).saturating_sub(RESERVED);
    let figures = [
        ("pds", profile.pds, room(Caps::LOG_MAX_PDS)),
        ("regions", profile.regions, room(Caps::LOG_MAX_KEYS)),
        ("cqs", profile.cqs, room(Caps::LOG_MAX_CQS)),
        ("qps", profile.qps, room(Caps::LOG_MAX_QPS)),
        ("srqs", profile.srqs, room(Caps::LOG_MAX_SRQS)),
        ("xrc_domains", profile.xrc_domains, room(Caps::LOG_MAX_XRCDS)),
        ("reads_in", profile.reads_in.into(), most_reads(caps).into()),
        ("multicast_groups", profile.multicast_groups, power(caps.get(Caps::LOG_MAX_GROUPS))),
        ("group_members", profile.group_members, caps.get(Caps::MAX_GROUP_MEMBERS)),
        // A command's length has 32 bits, and each page takes eight bytes of one.
        ("pages", profile.pages, 1 << 27),
        ("events", event_entries(profile), power(caps.get(Caps::LOG_MAX_EQ_SIZE).min(22))),
    ];
    figures.iter().try_for_each(|&(what, asked, limit)| Profile::within(what, asked, limit))
}

/// Has the card give an atomic's result in the CPU's byte order, and tells whether it has atomics
/// then. Linux asks the same (`handle_hca_cap_atomic`, `get_atomic_caps`).
fn choose_atomics(commands: &mut Commands) -> Result<bool> {
    let atomics: Atomics = commands.capabilities(CapabilityPage::ATOMIC, true)?;
    let needed = [
        Atomics::CAN_USE_HOST_ORDER,
        Atomics::COMPARE_SWAP,
        Atomics::FETCH_ADD,
        Atomics::EIGHT_BYTES,
    ];
    if !needed.iter().all(|&field| atomics.get(field)) {
        return Ok(false);
    }
    commands
        .choose(CapabilityPage::ATOMIC, &Atomics::ZERO.with(Atomics::HOST_ORDER, 1).0)
        .map(|()| true)
}
