//! From a reset to a card that takes verbs, and back.
//!
//! All memory is allocated before the card hears of any. So whichever step fails, dropping the
//! [`State`] resets the card first, and that undoes every step before it.
//!
//! A board's stack is small. So the steps are not inlined, and large parts are boxed as they are made.

use core::time::Duration;

use super::Firmware;
use super::card::{Card, State};
use super::commands::{Commands, naming};
use super::ethernet::Ethernet;
use super::events::Events;
use super::function::Function;
use super::quarantine::Quarantine;
use super::registry::Registry;
use super::requests::Requests;
use super::ring::Ring;
use super::store::Store;
use super::survey::Survey;
use crate::backend::{Lock, Private, Setup};
use crate::driver::events::{Backlog, EventCounts, Listener};
use crate::driver::guard::pinned;
use crate::driver::neighbours::Neighbours;
use crate::driver::numbers::Numbers;
use crate::driver::roce::{ADDRESSES, RocePort};
use crate::families::bnxt_re::layout::{
    AllocateRing, AllocateStatistics, AutoMode, CommandHeader, ConfigureFunction, ConfigurePhy,
    DoorbellPath, IdReply, IdRequest, InitializeFirmware, InterruptMode, LinkState, NONE, Opcode,
    P5_DOORBELL_BASE, PhyState, RegisterDriver, RequestKind, ResetRequest, RingKind, RoceLimits,
    SetGid, Statistics,
};
use crate::families::bnxt_re::queues::Context;
use crate::families::{Measured, Opened};
use crate::hal::{Interrupt, Platform, Region};
use crate::logging::{step, warning};
use crate::{Error, MemoryNeeds, Profile, Result};

/// The platform routes the first vector. The second is for the replies to commands, which are polled.
const NOTIFICATION_VECTOR: u16 = 0;
const REPLY_VECTOR: u16 = 1;
/// One statistics context is for Ethernet, and one for RoCE.
const STATISTICS_CONTEXTS: u16 = 2;
const STATISTICS_BYTES: usize = Statistics::SIZE.next_power_of_two();
const STATISTICS_PERIOD: Duration = Duration::from_secs(1);
/// What a driver says that it runs on, if that has no number.
const OTHER_SYSTEM: u16 = 1;

/// The entries of the rings of notifications and of replies: each queue has at most one waiting in
/// each. The rest is for the firmware's news.
fn ring_entries(profile: &Profile) -> [u32; 2] {
    [profile.srqs, profile.qps].map(|others| {
        let entries = profile.cqs.saturating_add(others).saturating_add(128);
        entries.min(Ring::MOST_ENTRIES).next_power_of_two()
    })
}

pub fn open(platform: &'static dyn Platform, profile: &Profile) -> Result<Opened<Firmware>> {
    // SAFETY: each box outlives every later local, and then goes to `Firmware`, which drops it
    // after the card.
    let (_function, function) = unsafe { pinned(platform, Function::new(platform)?) }?;
    let mut requests = Requests::open(function)?;
    let survey = Survey::take(&mut requests, profile)?;
    let profile = &survey.profile;
    // SAFETY: as above.
    let (_cq_events, cq_events) =
        unsafe { pinned(platform, EventCounts::new(function.private(), 0, profile.cqs)?) }?;
    step!("allocating the card's tables and rings");
    let parts =
        (allocate_commands(function, cq_events, profile)?, allocate_ethernet(function, profile)?);
    let mut state = allocate(requests, parts, &survey, profile)?;

    step!("starting the Ethernet side");
    let statistics = start_function(&mut state, &survey)?;
    step!("starting RoCE");
    let limits = start_roce(&mut state.commands, statistics)?;
    let (info, dialect) = survey.describe(function, &limits)?;
    let sources = add_addresses(&mut state.commands, &survey.roce)?;
    step!("bringing the link up");
    // As in Linux's `__bnxt_open_nic`, a refusal costs at most the link. A port may be another function's to set.
    match start_link(&mut state.requests, survey.port) {
        Err(error @ Error::Command { .. }) => warning!("the link stays as it is: {}", error),
        outcome => outcome?,
    }

    let services = function.services();
    let context = Context::new(services, function.doorbells, P5_DOORBELL_BASE, dialect)?;
    let (state, listener) = (Lock::new(state), Listener::default());
    let Survey { roce, port, .. } = survey;
    let card = Card { state, cq_events, listener, context, function, roce, sources, port };
    let firmware = Firmware { card: services.private.boxed(card)?, _cq_events, _function };
    let qp_key_bits = Context::key_bits(profile.qps);
    let setup = Setup { info, services, qp_key_bits, srq_key_bits: 0, host: None };
    Ok((services.private.boxed(firmware)?, setup))
}

#[inline(never)]
fn allocate_commands(
    function: &'static Function,
    cq_events: &'static EventCounts,
    profile: &Profile,
) -> Result<Private<Commands>> {
    let (private, dma) = (function.private(), function.dma());
    let [notifications, replies] = ring_entries(profile);
    let events = Events {
        function,
        backlog: private.boxed(Backlog::default())?,
        cq_events,
        cqs: Registry::new(private, "completion queues", profile.cqs)?,
        srqs: Registry::new(private, "shared receive queues", profile.srqs)?,
        srq_users: Registry::new(private, "queue pairs", profile.qps)?,
        // The card has no pin.
        interrupt: match function.platform.interrupt() {
            Interrupt::Pin => Interrupt::None,
            interrupt => interrupt,
        },
        is_behind: false,
        ring: Ring::new(dma, notifications, DoorbellPath::ROCE)?,
    };
    private.boxed(Commands::new(dma, events, Ring::new(dma, replies, DoorbellPath::ROCE)?)?)
}

#[inline(never)]
fn allocate_ethernet(function: &'static Function, profile: &Profile) -> Result<Private<Ethernet>> {
    function.private().boxed(Ethernet::new(function.dma(), profile.ethernet_mtu)?)
}

#[inline(never)]
fn allocate(
    requests: Requests,
    (commands, ethernet): (Private<Commands>, Private<Ethernet>),
    survey: &Survey,
    profile: &Profile,
) -> Result<Private<State>> {
    let (private, dma) = (requests.function.private(), requests.function.dma());
    private.boxed(State {
        commands,
        ethernet,
        neighbours: Neighbours::default(),
        pds: Numbers::new(private, "protection domains", 0, profile.pds)?,
        keys: Numbers::new(private, "memory regions and windows", 0, profile.regions)?,
        handles: Numbers::new(private, "address handles", 0, profile.regions)?,
        quarantine: Quarantine::new(private, survey.store.keys)?,
        store: Store::new(private, dma, &survey.store)?,
        statistics: dma.pages(usize::from(STATISTICS_CONTEXTS) * STATISTICS_BYTES)?,
        contexts: [0; _],
        requests,
    })
}

/// Sets the function and its Ethernet side up, and returns the statistics context for RoCE.
#[inline(never)]
fn start_function(state: &mut State, survey: &Survey) -> Result<u32> {
    let State { requests, commands, ethernet, store, statistics, contexts, .. } = state;
    let commands = &mut **commands;
    requests.order(RequestKind::FUNC_BACKING_STORE_CFG, store.request)?;
    let driver = RegisterDriver::ZERO
        .with(RegisterDriver::HAS_SYSTEM, true)
        .with(RegisterDriver::SYSTEM, OTHER_SYSTEM)
        .with(RegisterDriver::HAS_EVENTS, true)
        .with(RegisterDriver::WANTS_LINK_STATUS, true);
    requests.order(RequestKind::FUNC_DRV_RGTR, driver)?;

    let own = ConfigureFunction::ZERO.with(ConfigureFunction::FUNCTION, NONE);
    let reserved = [
        (ConfigureFunction::HAS_VECTORS, ConfigureFunction::VECTORS, REPLY_VECTOR + 1),
        (ConfigureFunction::HAS_STATISTICS, ConfigureFunction::STATISTICS, STATISTICS_CONTEXTS),
        (ConfigureFunction::HAS_COMPLETION_RINGS, ConfigureFunction::COMPLETION_RINGS, 2),
        (ConfigureFunction::HAS_TRANSMIT_RINGS, ConfigureFunction::TRANSMIT_RINGS, 1),
        (ConfigureFunction::HAS_RECEIVE_RINGS, ConfigureFunction::RECEIVE_RINGS, 1),
        (ConfigureFunction::HAS_VNICS, ConfigureFunction::VNICS, 1),
    ];
    let reserve = |request: ConfigureFunction, (has, field, count)| {
        request.with(has, true).with(field, count)
    };
    requests.order(RequestKind::FUNC_CFG, reserved.into_iter().fold(own, reserve))?;

    for (ring, vector) in
        [(&mut commands.events.ring, NOTIFICATION_VECTOR), (&mut commands.replies, REPLY_VECTOR)]
    {
        let request = AllocateRing::ZERO
            .with(AllocateRing::KIND, RingKind::NOTIFICATION)
            .with(AllocateRing::VECTOR, vector)
            .with(AllocateRing::INTERRUPT_MODE, InterruptMode::MSIX);
        ring.start(requests, request)?;
    }
    commands.events.publish();
    let notifications = commands.events.ring.id;
    let news = own
        .with(ConfigureFunction::HAS_EVENT_RING, true)
        .with(ConfigureFunction::EVENT_RING, notifications);
    requests.order(RequestKind::FUNC_CFG, news)?;

    let mut count = |roce: bool| {
        let request = AllocateStatistics::ZERO
            .with(
                AllocateStatistics::ADDRESS,
                statistics.bus().offset(usize::from(roce) * STATISTICS_BYTES).0,
            )
            .with(AllocateStatistics::PERIOD_MS, STATISTICS_PERIOD.as_millis() as u32)
            .with(AllocateStatistics::LENGTH, Statistics::SIZE as u16)
            .with(AllocateStatistics::ROCE, roce);
        requests
            .ask(RequestKind::STAT_CTX_ALLOC, request)
            .map(|reply: IdReply| reply.get(IdReply::ID))
    };
    *contexts = [count(false)?, count(true)?];
    let [statistics, for_roce] = *contexts;
    ethernet.start(requests, survey, notifications, statistics).map(|()| for_roce)
}

#[inline(never)]
fn start_roce(commands: &mut Commands, statistics: u32) -> Result<RoceLimits> {
    commands.start();
    let limits: RoceLimits = commands.query(Opcode::QUERY_FUNC, CommandHeader::ZERO)?;
    let start = InitializeFirmware::ZERO.with(InitializeFirmware::STATISTICS, statistics).with(
        InitializeFirmware::HARDWARE_RETRANSMIT,
        limits.get(RoceLimits::HARDWARE_RETRANSMIT) != 0,
    );
    commands.run(Opcode::INITIALIZE_FW, start)?;
    // What it offers may have changed with its start.
    commands.query(Opcode::QUERY_FUNC, CommandHeader::ZERO)
}

/// Restarts a link that is down, at the speed that the card's own settings force, if they do
/// (Linux, `bnxt_update_phy_setting`).
#[inline(never)]
fn start_link(requests: &mut Requests, port: u16) -> Result<()> {
    use ConfigurePhy as C;
    let state: PhyState = requests
        .ask(RequestKind::PORT_PHY_QCFG, IdRequest::ZERO.with(IdRequest::ID, port.into()))?;
    if state.get(PhyState::LINK) == LinkState::UP {
        return Ok(());
    }
    let (speed, pam4_speed) =
        (state.get(PhyState::FORCED_SPEED), state.get(PhyState::FORCED_PAM4_SPEED));
    let link = C::ZERO.with(C::PORT, port).with(C::RESET, true);
    let link = match state.get(PhyState::AUTO_MODE) {
        AutoMode::FORCED if pam4_speed != 0 => link
            .with(C::FORCE_SPEED, true)
            .with(C::HAS_PAM4_SPEED, true)
            .with(C::FORCED_PAM4_SPEED, pam4_speed),
        AutoMode::FORCED if speed != 0 => {
            link.with(C::FORCE_SPEED, true).with(C::FORCED_SPEED, speed)
        }
        _ => link.with(C::HAS_AUTO_MODE, true).with(C::AUTO_MODE, AutoMode::ALL_SPEEDS),
    };
    requests.order(RequestKind::PORT_PHY_CFG, link)
}

#[inline(never)]
fn add_addresses(commands: &mut Commands, roce: &RocePort) -> Result<[Option<u16>; ADDRESSES]> {
    let (mac, mut sources) = (roce.mac, [None; ADDRESSES]);
    for (place, gid) in sources.iter_mut().zip(roce.addresses) {
        let Some(gid) = gid else { continue };
        let command = SetGid::ZERO
            .with(SetGid::REVERSED_GID, u128::from_be_bytes(gid.0).to_le_bytes())
            .with(SetGid::SWAPPED_MAC, core::array::from_fn(|index| mac[index ^ 1]))
            .with(SetGid::TAGGED, roce.vlan != 0)
            .with(SetGid::VLAN_PROTOCOL, (roce.vlan != 0).into())
            .with(SetGid::VLAN, roce.vlan);
        *place = Some(commands.run(Opcode::ADD_GID, command)? as u16);
    }
    Ok(sources)
}

/// Stops the firmware step by step, and then the card.
pub fn close(card: &Card) -> Result<()> {
    let State { requests, commands, ethernet, contexts, quarantine, .. } = &mut **card.state();
    let mut steps = || {
        quarantine.release_all(commands)?;
        for &index in card.sources.iter().flatten() {
            commands.run(Opcode::DELETE_GID, naming(index.into()))?;
        }
        commands.run(Opcode::DEINITIALIZE_FW, CommandHeader::ZERO)?;
        ethernet.stop(requests)?;
        for context in *contexts {
            requests
                .order(RequestKind::STAT_CTX_FREE, IdRequest::ZERO.with(IdRequest::ID, context))?;
        }
        commands.replies.stop(requests, RingKind::NOTIFICATION)?;
        commands.events.ring.stop(requests, RingKind::NOTIFICATION)?;
        requests.order(RequestKind::FUNC_DRV_UNRGTR, IdRequest::ZERO)?;
        requests.order(RequestKind::FUNC_RESET, ResetRequest::ZERO)
    };
    let closed = steps().is_ok();
    requests.release(closed)
}

pub fn measure(platform: &'static dyn Platform, profile: &Profile) -> Result<Measured> {
    // SAFETY: the box outlives the channel.
    let (_function, function) = unsafe { pinned(platform, Function::new(platform)?) }?;
    let mut requests = Requests::open(function)?;
    let survey = Survey::take(&mut requests, profile)?;
    let profile = &survey.profile;
    requests.release(true)?;

    let page = platform.dma().page_size();
    let in_pages = |bytes: usize| bytes.max(1).next_multiple_of(page);
    // A page is lost to alignment at each end of the region.
    let own = [
        Requests::BYTES,
        Commands::BYTES,
        usize::from(STATISTICS_CONTEXTS) * STATISTICS_BYTES,
        2 * page,
    ];
    let rings = ring_entries(profile).into_iter().flat_map(Ring::blocks);
    let boxes = [
        size_of::<Firmware>(),
        size_of::<Function>(),
        size_of::<EventCounts>(),
        size_of::<State>(),
        size_of::<Card>(),
        size_of::<Commands>(),
        size_of::<Backlog>(),
        size_of::<Ethernet>(),
    ];
    let private = (boxes.into_iter().chain([EventCounts::bytes(profile.cqs)]))
        .chain([profile.pds, profile.regions, profile.regions].map(Numbers::bytes))
        .chain([profile.cqs, profile.srqs, profile.qps].into_iter().flat_map(Registry::allocations))
        .chain([Quarantine::bytes(survey.store.keys)])
        .chain(survey.store.allocations())
        .chain(Context::allocations(profile.qps));
    let needs = MemoryNeeds {
        firmware_bytes: survey.store.blocks().map(in_pages).fold(0, usize::saturating_add),
        dma_bytes: rings
            .chain(own)
            .chain(Ethernet::blocks(profile.ethernet_mtu))
            .map(in_pages)
            .sum(),
        private_bytes: private.map(Region::footprint).sum(),
    };
    Ok((needs, [Context::key_bits(profile.qps), 0]))
}
