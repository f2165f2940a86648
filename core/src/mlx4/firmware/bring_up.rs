//! From reset to open ports, and back.
//!
//! Whatever has been handed to the card lives in a value that stops and resets the card before it
//! frees anything. So a failed step undoes all those before it by returning.

use super::card::{Card, Started, State};
use super::events::EventQueue;
use super::management::Management;
use super::plan::{Kind, MAX_PORTS, Plan, Port};
use super::{ETHERNET_ONLY, Firmware};
use crate::backend::{Host, Lock, Private, Services, Setup};
use crate::driver::events::{Listener, Tallies};
use crate::hal::{Platform, Region};
use crate::mellanox::commands::Commands;
use crate::mellanox::function::{Function, Locks};
use crate::mellanox::icm::Areas;
use crate::mellanox::management::{Agent, NodeAttribute, PortAttribute};
use crate::mlx4::layout::{
    FIRST_QUEUE_UAR, ICM_PAGE_SHIFT, INTERFACE_REVISION, OWNERSHIP_REGISTER, Opcode, QueryDevice,
    QueryFirmware, QueryPort, SEMAPHORE_REGISTER, SetPort, StaticConfig, Status, UAR_BAR,
};
use crate::mlx4::queues::{BlueFlamePage, Context, Page};
use crate::{Device, DeviceInfo, Error, Family, MemoryNeeds, Profile, Result};

const LOCKS: Locks =
    Locks { ownership: Some(OWNERSHIP_REGISTER), semaphore: Some(SEMAPHORE_REGISTER) };
/// Doorbell pages have the card's smallest size, whatever the CPU's is.
pub const UAR_BYTES: usize = 1 << ICM_PAGE_SHIFT;

/// What the firmware says of itself, as far as it is needed later.
struct Identity {
    version: [u16; 3],
    /// The BAR and offset of the register that lowers the interrupt pin.
    clear_interrupt: (u8, u64),
}

/// A BlueFlame register's size in bytes, and how many a page has.
type BlueFlame = Option<(u32, u32)>;

pub fn open(host: Host, profile: &Profile) -> Result<Device> {
    // SAFETY: `host` outlives every local here, and then goes to the device that owns the rest.
    let platform = unsafe { host.platform() };
    let (boxed, function) = find(platform)?;
    let (mut started, identity) = start_firmware(function)?;
    let (plan, blueflame) = make_plan(&mut started.commands, profile)?;
    let pages = auxiliary_pages(&mut started.commands, &plan)?;
    started.areas.lend(&mut started.commands, Opcode::MAP_ICM_AUX, pages)?;

    let services =
        Services { private: function.private(), dma: function.dma(), clock: function.clock() };
    let card = assemble(started, plan, services, blueflame)?;
    let firmware = Firmware { card, _function: boxed };
    let card = &*firmware.card;
    open_card(card, &identity)?;
    let info = describe(card, &identity)?;

    let (qp_key_bits, srq_key_bits) =
        (card.plan.index_bits(Kind::Qp).into(), card.plan.index_bits(Kind::Srq).into());
    Device::from_backend(
        firmware,
        Setup { info, services, qp_key_bits, srq_key_bits, host: Some(host) },
    )
}

/// Starts the firmware just far enough to size everything.
pub fn measure(platform: &'static dyn Platform, profile: &Profile) -> Result<MemoryNeeds> {
    let (_boxed, function) = find(platform)?;
    let (mut started, _) = start_firmware(function)?;
    let (plan, _) = make_plan(&mut started.commands, profile)?;
    let area = started.areas.bytes();
    let auxiliary = usize::from(auxiliary_pages(&mut started.commands, &plan)?) << ICM_PAGE_SHIFT;
    function.release(started.commands.order(Opcode::UNMAP_FA.plain()).is_ok())?;

    let page = platform.dma().page_size();
    let tables = plan.tables().map(|(kind, shape)| shape.dma_bytes(plan.numbers(kind).end));
    // A page is lost to alignment at the region's start, and another before the first ring.
    let own = [
        Commands::BYTES,
        EventQueue::dma_bytes(&plan, page),
        Management::dma_bytes(&plan, page),
        2 * page,
    ];
    let own_private = [
        size_of::<Function>(),
        size_of::<Plan>(),
        size_of::<Card>(),
        size_of::<EventQueue>(),
        Tallies::bytes(plan.limits.cqs + 1),
    ];
    let private = State::allocations(&plan).chain(own_private).map(Region::footprint);
    let (qp_key_bits, srq_key_bits) =
        (plan.index_bits(Kind::Qp).into(), plan.index_bits(Kind::Srq).into());
    let others = [
        Areas::private_bytes(area),
        Areas::private_bytes(auxiliary),
        Management::private_bytes(&plan),
        Device::private_bytes::<Firmware>(qp_key_bits, srq_key_bits),
    ];
    Ok(MemoryNeeds {
        firmware_bytes: area + auxiliary,
        dma_bytes: tables.chain(own).fold(0, usize::saturating_add),
        private_bytes: private.chain(others).fold(0, usize::saturating_add),
    })
}

/// The function, and a reference that must not be used once the box is dropped.
fn find(platform: &'static dyn Platform) -> Result<(Private<Function>, &'static Function)> {
    let function = Function::new(platform, LOCKS)?;
    let boxed = function.private().boxed(function)?;
    // SAFETY: the box never moves its value, and both callers drop it after all that refers to it.
    let function = unsafe { Private::as_ptr(&boxed).as_ref() };
    Ok((boxed, function))
}

#[inline(never)]
fn start_firmware(function: &'static Function) -> Result<(Started, Identity)> {
    let mut started = Started { commands: Commands::new(function, true)?, areas: Areas::default() };
    let Started { commands, areas } = &mut started;
    function.claim()?;

    let firmware: QueryFirmware = commands.query(Opcode::QUERY_FW.plain())?;
    if firmware.get(QueryFirmware::INTERFACE) != INTERFACE_REVISION {
        return Err(Error::UndrivableCard {
            what: "a ConnectX whose firmware has another command interface than 3",
        });
    }
    let bar = |half| 2 * firmware.get::<u8>(half);
    function
        .watch(bar(QueryFirmware::ERROR_BUFFER_BAR), firmware.get(QueryFirmware::ERROR_BUFFER))?;
    areas.lend(commands, Opcode::MAP_FA, firmware.get(QueryFirmware::AREA_PAGES))?;
    commands.order(Opcode::RUN_FW.plain())?;

    let smallest_pages = StaticConfig::ZERO.with(StaticConfig::SET_PAGE_SIZE, true);
    match commands.send(Opcode::MOD_STAT_CFG.plain(), &smallest_pages.0) {
        // Old firmware refuses. What matters is the page size that it then reports.
        Err(Error::Command { .. }) => {}
        outcome => outcome?,
    }
    let identity = Identity {
        version: [QueryFirmware::MAJOR, QueryFirmware::MINOR, QueryFirmware::SUBMINOR]
            .map(|part| firmware.get(part)),
        clear_interrupt: (
            bar(QueryFirmware::CLEAR_INTERRUPT_BAR),
            firmware.get(QueryFirmware::CLEAR_INTERRUPT),
        ),
    };
    Ok((started, identity))
}

#[inline(never)]
fn make_plan(commands: &mut Commands, profile: &Profile) -> Result<(Private<Plan>, BlueFlame)> {
    let caps: QueryDevice = commands.query(Opcode::QUERY_DEV_CAP.plain())?;
    let (count, log_page) = (caps.get(QueryDevice::PORTS), caps.get(QueryDevice::LOG_MIN_PAGE));
    if !(1..=MAX_PORTS).contains(&count.into()) {
        return Err(Error::BadCard { what: "an impossible number of ports", value: count.into() });
    }
    if u32::from(log_page) > ICM_PAGE_SHIFT {
        return Err(Error::UndrivableCard { what: "a ConnectX whose smallest page is over 4 KiB" });
    }
    // Ports keep their numbers, so one that is Ethernet hides those after it too.
    let mut ports = heapless::Vec::new();
    for number in 1..=count {
        let port: QueryPort = commands.query(Opcode::QUERY_PORT.on(number.into()))?;
        if !port.get(QueryPort::INFINIBAND) {
            break;
        }
        _ = ports.push(Port::new(&port));
    }
    if ports.is_empty() {
        return Err(Error::UndrivableCard { what: ETHERNET_ONLY });
    }
    let blueflame = caps.get(QueryDevice::BLUEFLAME).then(|| {
        let bytes = 1u32 << caps.get(QueryDevice::LOG_BLUEFLAME_SIZE);
        let claimed = 1u32.checked_shl(caps.get(QueryDevice::LOG_BLUEFLAME_PER_PAGE).into());
        (bytes, claimed.unwrap_or(u32::MAX).min(UAR_BYTES as u32 / bytes))
    });
    Ok((commands.function.private().boxed(Plan::new(&caps, ports, profile)?)?, blueflame))
}

fn auxiliary_pages(commands: &mut Commands, plan: &Plan) -> Result<u16> {
    let pages = commands.run(Opcode::SET_ICM_SIZE.plain().input(plan.icm_bytes))?;
    let value = pages.try_into().unwrap_or(u32::MAX);
    pages
        .try_into()
        .map_err(|_| Error::BadCard { what: "an absurd need for auxiliary pages", value })
}

/// Allocates all that the open card will use, and hands none of it over yet.
#[inline(never)]
fn assemble(
    started: Started,
    plan: Private<Plan>,
    services: Services,
    blueflame: BlueFlame,
) -> Result<Private<Card>> {
    let function = started.commands.function;
    let state = State::new(started, &plan)?;

    // The BlueFlame pages follow the doorbell pages, in the same order.
    let area = UAR_BYTES
        .checked_shl(plan.log_uars.into())
        .filter(|&bytes| bytes != 0)
        .unwrap_or(usize::MAX);
    let offset = FIRST_QUEUE_UAR as usize * UAR_BYTES;
    let window = function.platform.bar(UAR_BAR).filter(|bar| bar.size() >= area);
    let window = window.ok_or(Error::MissingBar { index: UAR_BAR, bytes: area })?;
    let combined = || window.size() - area >= area && window.combine_writes(area..2 * area);
    let blueflame = blueflame.filter(|_| combined()).map(|(register_bytes, registers)| {
        BlueFlamePage { page: Page { window, offset: area + offset }, register_bytes, registers }
    });
    let context = Context::new(services, Page { window, offset }, blueflame, plan.cqe_bytes)?;

    services.private.boxed(Card {
        events: Lock::new(services.private.boxed(EventQueue::new(function, &plan, window)?)?),
        management: Lock::new(Management::new(services, &context, &plan)?),
        tallies: Tallies::new(services.private, plan.own(Kind::Cq), plan.limits.cqs + 1)?,
        state: Lock::new(state),
        receivers: Lock::default(),
        listener: Listener::default(),
        context,
        plan,
        function,
    })
}

#[inline(never)]
fn open_card(card: &Card, identity: &Identity) -> Result<()> {
    let (clock, plan) = (card.function.clock(), &*card.plan);
    let (management, state) = (&mut *card.management.lock(clock), &mut **card.state());
    state.map_reserved(plan)?;
    state.commands.send(Opcode::INIT_HCA.plain(), &plan.init_hca().0)?;
    card.events.lock(clock).start(state, plan, identity.clear_interrupt)?;
    state.commands.order(Opcode::CONF_SPECIAL_QP.on(plan.special_qps()))?;
    for (number, port) in (1..).zip(&plan.ports) {
        set_port(&mut state.commands, number, port)?;
    }
    management.start(state, plan)?;
    // QP0 is ready by now for the manager's first question.
    (1..=plan.ports.len() as u32)
        .try_for_each(|port| state.commands.order(Opcode::INIT_PORT.on(port)))
}

/// Offers the subnet the port's largest MTU, with as many lanes as its buffers then allow.
fn set_port(commands: &mut Commands, number: u8, port: &Port) -> Result<()> {
    let capabilities = Agent { commands, port: number }.port()?.get(PortAttribute::CAPABILITIES);
    let mut request = SetPort::ZERO;
    request.set(SetPort::SET_MTU, true);
    request.set(SetPort::MTU, port.mtu);
    request.set(SetPort::SET_VLS, true);
    request.set(SetPort::CAPABILITIES, capabilities);
    let too_many = |error| Status::BAD_SIZE.caused(error) || Status::EXCEEDS_LIMIT.caused(error);
    let mut lanes = 8;
    loop {
        request.set(SetPort::VLS, lanes);
        match commands.send(Opcode::SET_PORT.on(number.into()), &request.0) {
            Err(error) if lanes > 1 && too_many(error) => lanes /= 2,
            outcome => return outcome,
        }
    }
}

fn describe(card: &Card, identity: &Identity) -> Result<DeviceInfo> {
    let node = Agent { commands: &mut card.state().commands, port: 1 }.node()?;
    let mut info = DeviceInfo::blank(Family::Mlx4);
    info.vendor_id = node.get(NodeAttribute::VENDOR);
    info.part_id = card.function.config().identity().ok_or(Error::DeviceGone)?.1.into();
    info.hardware_version = node.get(NodeAttribute::REVISION);
    info.firmware_version = identity.version;
    info.node_guid = node.get(NodeAttribute::GUID);
    info.system_guid = node.get(NodeAttribute::SYSTEM_GUID);
    info.ports = card.plan.ports.len() as u8;
    info.features = card.plan.features;
    info.limits = card.plan.limits;
    Ok(info)
}

/// Takes everything back from the firmware, in the reverse order. That spares the card a reset.
pub fn close(card: &Card) -> Result<()> {
    let (clock, plan) = (card.function.clock(), &*card.plan);
    let (management, state) = (&mut *card.management.lock(clock), &mut **card.state());
    let commands = &mut state.commands;
    (1..=plan.ports.len() as u32)
        .try_for_each(|port| commands.order(Opcode::CLOSE_PORT.on(port)))?;
    management.stop(commands, plan)?;
    commands.order(Opcode::CONF_SPECIAL_QP.on(0))?;
    EventQueue::stop(commands, plan)?;
    commands.order(Opcode::CLOSE_HCA.plain())?;
    state.unmap_all()?;
    state.commands.order(Opcode::UNMAP_ICM_AUX.plain())?;
    state.commands.order(Opcode::UNMAP_FA.plain())
}
