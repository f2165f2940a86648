//! From a reset to a card that takes verbs, and back.
//!
//! Whichever step fails, dropping the [`Commands`] resets the card before any memory that it has is
//! freed. A board's stack is small, so the steps are not inlined.

use super::card::{Card, Counted, State};
use super::commands::Commands;
use super::event_ring::EventRing;
use super::events::EventQueue;
use super::function::Function;
use super::link::Link;
use super::parking::Parking;
use super::pool::Pool;
use super::survey::Survey;
use super::{Firmware, port};
use crate::backend::{Lock, Private, Setup};
use crate::driver::events::{Backlog, EventCounts, Listener};
use crate::driver::guard::pinned;
use crate::driver::numbers::Numbers;
use crate::families::mellanox::events;
use crate::families::mlx5::layout::{
    AdapterReply, BIG_ENDIAN_HOST, CapabilityPage, Cqe, Eqe, HEAD_BYTES, InitHca, IssiReply,
    Opcode, PAGE_BYTES, PageStage, Register, VERSIONS, Versions,
};
use crate::families::mlx5::queues::{Context, SendRegister};
use crate::families::{Measured, Opened};
use crate::hal::{Interrupt, Platform, Region};
use crate::logging::step;
use crate::{DeviceInfo, Error, Family, MemoryNeeds, Profile, Result};

/// The version of the commands that these layouts describe.
const ISSI: u32 = 1;

pub fn open(platform: &'static dyn Platform, profile: &Profile) -> Result<Opened<Firmware>> {
    // SAFETY: the box outlives every later local, and then goes to `Firmware`, which drops it last.
    let (_function, function) = unsafe { pinned(platform, Function::new(platform)?) }?;
    let mut commands = Commands::open(function)?;
    boot(&mut commands)?;
    step!("asking what the card can do");
    let mut survey = Survey::take(&mut commands, profile)?;
    init(&mut commands, &mut survey)?;

    step!("starting the event queues");
    let firmware = Firmware { card: assemble(commands, survey)?, _function };
    let card = firmware.card();
    step!("making the driver's own queues");
    let link = Link::new(card)?;
    step!("enabling the port");
    card.link.lock(function.clock()).insert(link).start(card)?;
    card.state().open_quotas(&card.survey.profile);

    let (info, [qp_key_bits, srq_key_bits]) = (describe(card)?, key_bits(&card.survey.profile));
    let services = function.services();
    let setup = Setup { info, services, qp_key_bits, srq_key_bits, host: None };
    Ok((services.private.boxed(firmware)?, setup))
}

fn key_bits(profile: &Profile) -> [u32; 2] {
    [Counted::Qps.place_bits(profile), Counted::Srqs.place_bits(profile)]
}

/// The first steps of Linux's `mlx5_function_enable`, after which the capabilities can be read.
#[inline(never)]
fn boot(commands: &mut Commands) -> Result<()> {
    step!("enabling the function");
    commands.order(Opcode::ENABLE_HCA.plain())?;
    let versions: IssiReply = commands.query(Opcode::QUERY_ISSI.plain())?;
    if versions.get(IssiReply::SUPPORTED) & 1 << ISSI == 0 {
        return Err(Error::UndrivableCard { what: "a ConnectX whose firmware lacks ISSI 1" });
    }
    commands.order(Opcode::SET_ISSI.on(ISSI))?;
    let pages = commands.pages_wanted(PageStage::BOOT)?;
    commands.balance(pages)?;
    let mut order = [0; HEAD_BYTES];
    order[0] = if cfg!(target_endian = "big") { BIG_ENDIAN_HOST } else { 0 };
    commands.write_register(Register::HOST_ENDIANNESS, &order)
}

#[inline(never)]
fn init(commands: &mut Commands, survey: &mut Survey) -> Result<()> {
    step!("lending the firmware its pages");
    let pages = commands.pages_wanted(PageStage::INIT)?;
    commands.balance(pages)?;
    commands.order(Opcode::INIT_HCA.with(&InitHca::ZERO))?;
    // What it offers may have changed with its start.
    survey.caps = commands.capabilities(CapabilityPage::GENERAL, true)?;
    if survey.is_ethernet() {
        port::survey_ethernet(commands, survey)?;
    }
    Ok(())
}

/// Makes the event queues, and the open card's bookkeeping.
#[inline(never)]
fn assemble(commands: Private<Commands>, survey: Private<Survey>) -> Result<Private<Card>> {
    let (function, profile) = (commands.function, &survey.profile);
    let private = function.private();
    let interrupt = match function.platform.interrupt() {
        Interrupt::MsiX => Interrupt::MsiX,
        _ => Interrupt::None,
    };
    let ring = EventRing::new(function, survey.event_entries(), profile.first_index)?;
    let mut events = private.boxed(EventQueue {
        backlog: Backlog::default(),
        ring,
        interrupt,
        is_behind: false,
    })?;
    // It is declared after the ring, so that it stops the card before that is freed.
    let mut state = State::new(commands, profile)?;
    state.commands.interrupt = interrupt;

    let uar = state.commands.create(Opcode::ALLOC_UAR.plain())?;
    let page = (function.registers, (uar as usize).saturating_mul(PAGE_BYTES));
    let doorbell = SendRegister::shared(page.0, page.1)?;
    let context = Context::new(function.services(), page, Cqe::SIZE as u32, survey.queue_limits())?;
    state.commands.start_page_events(uar)?;
    events.ring.uar = uar;
    state.commands.start_events(&mut events.ring, events::wanted(survey.features()))?;

    let counts = |queues: Counted| EventCounts::new(private, 0, 1 << queues.place_bits(profile));
    let (cq_events, last_receives) = (counts(Counted::Cqs)?, counts(Counted::Qps)?);
    private.boxed(Card {
        state: Lock::new(state),
        eqn: events.ring.eqn.unwrap_or(0),
        events: Lock::new(events),
        link: Lock::new(None),
        receivers: Default::default(),
        cq_events,
        last_receives,
        refused_mads: Default::default(),
        listener: Listener::default(),
        context,
        uar,
        doorbell,
        survey,
        function,
    })
}

#[inline(never)]
fn describe(card: &Card) -> Result<DeviceInfo> {
    let (mut info, config) = (DeviceInfo::blank(Family::Mlx5), card.function.config());
    let versions: Versions = card.function.read(VERSIONS, 0);
    let commands = &mut card.state().commands;
    info.vendor_id =
        commands.query::<AdapterReply>(Opcode::QUERY_ADAPTER.plain())?.get(AdapterReply::VENDOR);
    info.part_id = config.identity().ok_or(Error::DeviceGone)?.1.into();
    info.hardware_version = config.revision().into();
    info.firmware_version = [
        versions.get(Versions::MAJOR),
        versions.get(Versions::MINOR),
        versions.get(Versions::SUBMINOR),
    ];
    [info.node_guid, info.system_guid] = port::guids(commands, &card.survey)?;
    (info.ports, info.features, info.limits) = (1, card.survey.features(), card.survey.limits());
    info.set_clock(card.survey.clock());
    Ok(info)
}

/// Takes everything back from the firmware, in the reverse order. That spares the card a reset.
pub fn close(card: &Card) -> Result<()> {
    let mut link = card.link.lock(card.function.clock());
    link.iter().try_for_each(|link| link.stop(card))?;
    {
        let State { commands, parking, .. } = &mut *card.state();
        parking.clear(commands)?;
    }
    *link = None;
    let commands = &mut card.state().commands;
    commands.stop_events(Some(card.eqn))?;
    commands.stop_page_events()?;
    commands.order(Opcode::DEALLOC_UAR.on(card.uar))?;
    commands.order(Opcode::TEARDOWN_HCA.plain())?;
    disable(commands)
}

fn disable(commands: &mut Commands) -> Result<()> {
    commands.reclaim()?;
    commands.order(Opcode::DISABLE_HCA.plain())
}

/// Boots the firmware just far enough to size everything.
pub fn measure(platform: &'static dyn Platform, profile: &Profile) -> Result<Measured> {
    // SAFETY: the box outlives every later local.
    let (_function, function) = unsafe { pinned(platform, Function::new(platform)?) }?;
    let mut commands = Commands::open(function)?;
    boot(&mut commands)?;
    let survey = Survey::take(&mut commands, profile)?;
    let start =
        [commands.pages_lent(), commands.pages_wanted(PageStage::INIT)?.1.max(0).unsigned_abs()];
    let is_closed = disable(&mut commands).is_ok();
    commands.release(is_closed)?;

    let (page, profile) = (platform.dma().page_size(), &survey.profile);
    let [[boot, boot_chunks], [init, init_chunks]] =
        start.map(|it| Pool::bytes(it as usize, true, page));
    let [later, later_chunks] = Pool::bytes(survey.later_pages(), false, page);
    let (link_dma, link_private) = Link::allocations(&survey);
    // A page is lost to alignment at each end of the region.
    let own = [survey.event_entries() as usize * Eqe::SIZE, 2 * page];
    let blocks = Commands::BLOCKS.into_iter().chain(own).chain(link_dma);
    let [qps, cqs, srqs] =
        [Counted::Qps, Counted::Cqs, Counted::Srqs].map(|it| 1 << it.place_bits(profile));
    let boxes = [
        size_of::<Firmware>(),
        size_of::<Function>(),
        size_of::<Commands>(),
        size_of::<Survey>(),
        size_of::<Card>(),
        size_of::<Parking>(),
        size_of::<EventQueue>(),
        EventCounts::bytes(qps),
        EventCounts::bytes(cqs),
    ];
    let private = boxes.into_iter().chain([qps, cqs, srqs].map(Numbers::bytes)).chain(link_private);
    let chunks = [boot_chunks, init_chunks, later_chunks];
    let needs = MemoryNeeds {
        firmware_bytes: boot.saturating_add(init),
        dma_bytes: blocks
            .map(|bytes| bytes.next_multiple_of(page))
            .fold(later, usize::saturating_add),
        private_bytes: private.map(Region::footprint).chain(chunks).fold(0, usize::saturating_add),
    };
    Ok((needs, key_bits(profile)))
}
