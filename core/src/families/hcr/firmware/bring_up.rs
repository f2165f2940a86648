//! From reset to open ports, and back.
//!
//! Whatever has been handed to the card lives in a value that stops and resets the card before it
//! frees anything. So a failed step undoes all those before it by returning.

use super::card::{Card, Started, State};
use super::ethernet::EthernetPorts;
use super::events::EventQueue;
use super::management::Management;
use super::plan::{Kind, Plan};
use super::{Family, Firmware};
use crate::backend::{Lock, Private, Setup};
use crate::driver::events::{EventCounts, Listener};
use crate::driver::guard::pinned;
use crate::families::hcr::commands::Commands;
use crate::families::hcr::function::{Function, Watch};
use crate::families::hcr::icm::Areas;
use crate::families::hcr::layout::{ICM_PAGE_SHIFT, Opcode};
use crate::families::{Measured, Opened};
use crate::hal::{Platform, Region};
use crate::logging::step;
use crate::mad::{Agent, NodeInfo};
use crate::{DeviceInfo, Error, MemoryNeeds, Profile, Result};

pub fn open<F: Family>(
    platform: &'static dyn Platform,
    profile: &Profile,
) -> Result<Opened<Firmware<F>>> {
    // SAFETY: the box goes to `Firmware`, which drops it last.
    let (boxed, function) = unsafe { pinned(platform, Function::new(platform, F::LOCKS)?) }?;
    let mut started = Started::new(function, F::TOGGLES)?;
    let (plan, family) = F::start(&mut started, profile)?;
    step!("lending the card its context memory");
    let pages = auxiliary_pages(&mut started.commands, &plan)?;
    started.areas.lend(&mut started.commands, Opcode::MAP_ICM_AUX, pages)?;

    let card = assemble(started, plan, family)?;
    let firmware = Firmware { event_ring: Lock::new(None), card, _function: boxed };
    firmware.open()?;
    // This step needs the most stack, so it is called from here and not from inside another.
    step!("making the driver's own queues");
    let mut management = Management::new(firmware.card())?;
    management.add_qps()?;
    firmware.open_ports(management)?;
    let (info, [qp_key_bits, srq_key_bits]) = (firmware.describe()?, key_bits(&firmware.card.plan));
    let services = function.services();
    function.watch(Watch::Open);
    let setup = Setup { info, services, qp_key_bits, srq_key_bits, host: None };
    Ok((services.private.boxed(firmware)?, setup))
}

/// Starts the firmware just far enough to size everything.
pub fn measure<F: Family>(platform: &'static dyn Platform, profile: &Profile) -> Result<Measured> {
    // SAFETY: the box outlives every later local.
    let (_boxed, function) = unsafe { pinned(platform, Function::new(platform, F::LOCKS)?) }?;
    let mut started = Started::new(function, F::TOGGLES)?;
    let (plan, family) = F::start(&mut started, profile)?;
    let area = started.areas.bytes();
    let auxiliary = usize::from(auxiliary_pages(&mut started.commands, &plan)?) << ICM_PAGE_SHIFT;
    function.release(family.stop(&mut started.commands).is_ok())?;

    let page = platform.dma().page_size();
    let tables = plan.lent_tables().map(|(kind, shape)| shape.dma_bytes(plan.entries(kind).end));
    let (family_dma, family_private) = family.own_bytes(&plan, page);
    // A page is lost to alignment at the region's start, and another before the first ring.
    let own = [
        Commands::BYTES,
        EventQueue::dma_bytes(&plan).next_multiple_of(page),
        Management::<F>::buffer_bytes(&plan).next_multiple_of(page),
        family_dma,
        2 * page,
    ];
    let own_private = [
        size_of::<Firmware<F>>(),
        size_of::<Function>(),
        size_of::<Plan>(),
        size_of::<Card<F>>(),
        size_of::<EventQueue>(),
        EventCounts::bytes(plan.limits.cqs + 1),
        EventCounts::bytes(plan.limits.qps),
    ];
    let private = State::allocations(&plan).chain(own_private).map(Region::footprint);
    let others = [
        Areas::private_bytes(area),
        Areas::private_bytes(auxiliary),
        Management::<F>::private_bytes(&plan),
        family_private,
        plan.ethernet.as_ref().map_or(0, |_| Region::footprint(size_of::<EthernetPorts>())),
    ];
    let needs = MemoryNeeds {
        firmware_bytes: area + auxiliary,
        dma_bytes: tables.chain(own).fold(0, usize::saturating_add),
        private_bytes: private.chain(others).fold(0, usize::saturating_add),
    };
    Ok((needs, key_bits(&plan)))
}

fn key_bits(plan: &Plan) -> [u32; 2] {
    [plan.index_bits(Kind::Qp).into(), plan.index_bits(Kind::Srq).into()]
}

fn auxiliary_pages(commands: &mut Commands, plan: &Plan) -> Result<u16> {
    let Some(bytes) = plan.icm_bytes else { return Ok(0) };
    let pages = commands.run(Opcode::SET_ICM_SIZE.plain(), bytes)?;
    let value = pages.try_into().unwrap_or(u32::MAX);
    pages.try_into().or(Err(Error::bad_card("an absurd need for auxiliary pages", value)))
}

/// Allocates the open card's bookkeeping, and hands nothing over yet.
#[inline(never)]
fn assemble<F: Family>(
    started: Started,
    plan: Private<Plan>,
    family: F,
) -> Result<Private<Card<F>>> {
    let function = started.commands.function;
    let (private, state) = (function.private(), State::new(started, &plan)?);
    private.boxed(Card {
        events: Lock::new(private.boxed(EventQueue::new(function, &plan)?)?),
        cq_events: EventCounts::new(private, plan.own(Kind::Cq), plan.limits.cqs + 1)?,
        last_receives: EventCounts::new(private, plan.numbers(Kind::Qp).start, plan.limits.qps)?,
        state: Lock::new(state),
        management: Lock::new(None),
        refused_mads: Default::default(),
        listener: Listener::default(),
        family,
        plan,
        function,
    })
}

impl<F: Family> Firmware<F> {
    #[inline(never)]
    fn open(&self) -> Result<()> {
        let card = self.card();
        let (clock, plan) = (card.function.clock(), &*card.plan);
        card.state().map_reserved(plan)?;
        step!("placing the card's tables");
        card.family.open(&mut card.state().commands, plan)?;
        card.function.watch(Watch::Opening);
        step!("starting the event queue");
        card.start_events(&mut self.event_ring.lock(clock))?;
        step!("setting the ports up");
        card.family.start_special(&mut card.state().commands, plan)
    }

    #[inline(never)]
    fn open_ports(&self, management: Private<Management<F>>) -> Result<()> {
        let (card, plan) = (self.card(), &*self.card.plan);
        card.management
            .lock(card.function.clock())
            .insert(management)
            .start(&mut card.state().commands, false)?;
        step!("enabling the ports");
        // QP0 is ready by now for the manager's first question.
        (1..=plan.ports.len() as u8)
            .try_for_each(|port| card.family.enable_port(&mut card.state().commands, plan, port))
    }

    fn describe(&self) -> Result<DeviceInfo> {
        let (node, plan) = (self.ask(1, |agent| agent.node_info())?, &*self.card.plan);
        let mut info = DeviceInfo::blank(F::NAME);
        info.vendor_id = node.get(NodeInfo::VENDOR);
        info.part_id = self.card.function.config().identity().ok_or(Error::DeviceGone)?.1.into();
        info.hardware_version = node.get(NodeInfo::REVISION);
        info.firmware_version = plan.identity.version;
        info.node_guid = node.get(NodeInfo::GUID);
        info.system_guid = node.get(NodeInfo::SYSTEM_GUID);
        info.ports = plan.ports.len() as u8;
        info.features = plan.features;
        info.limits = plan.limits;
        info.set_clock(F::clock(&self.card)?);
        Ok(info)
    }

    /// Takes everything back from the firmware, in the reverse order. That spares the card a reset.
    pub(super) fn close(&self) -> Result<()> {
        let (card, clock) = (&*self.card, self.card.function.clock());
        let order = |command| card.state().commands.order(command);
        (1..=card.plan.ports.len() as u32)
            .try_for_each(|port| order(Opcode::CLOSE_PORT.on(port)))?;
        let mut management = card.management.lock(clock);
        management.iter().try_for_each(|management| management.stop())?;
        *management = None;
        card.family.stop_special(&mut card.state().commands, &card.plan)?;
        card.stop_events()?;
        *self.event_ring.lock(clock) = None;
        card.function.watch(Watch::Off);
        order(Opcode::CLOSE_HCA.plain())?;
        card.state().unmap_all()?;
        if card.plan.icm_bytes.is_some() {
            order(Opcode::UNMAP_ICM_AUX.plain())?;
        }
        card.family.stop(&mut card.state().commands)
    }
}
