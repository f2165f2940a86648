//! Starting the firmware: Tavor's runs in the card's own memory, and Arbel's in memory that we lend.

use core::ops::Range;

use super::plan::{self, Figures};
use super::{Mthca, events};
use crate::backend::{Private, Records};
use crate::families::hcr::commands::Commands;
use crate::families::hcr::firmware::card::Started;
use crate::families::hcr::firmware::plan::{Identity, Plan};
use crate::families::hcr::function::Function;
use crate::families::mthca::layout::{
    Chip, ICM_PAGE_SHIFT, Opcode, QueryDevice, QueryFirmware, QueryMemory, REGISTER_BAR,
    REGISTER_BAR_SIZE, Status, TAVOR_CLEAR_INTERRUPT, Variant,
};
use crate::families::mthca::queues::Context;
use crate::hal::Mmio;
use crate::logging::step;
use crate::{Error, Profile, Result};

/// The firmware names registers by addresses on its own side of the bus.
pub fn register_offset(address: u64) -> u64 {
    address % REGISTER_BAR_SIZE as u64
}

#[inline(never)]
pub fn start(started: &mut Started, profile: &Profile) -> Result<(Private<Plan>, Mthca)> {
    let Started { commands, areas } = started;
    let function = commands.function;
    let (vendor, device) = function.config().identity().ok_or(Error::DeviceGone)?;
    let variant = Variant::of(vendor, device).ok_or(Error::UnknownCard { vendor, device })?;

    if variant == Variant::Tavor {
        step!("starting the firmware");
        commands.order(Opcode::SYS_EN.plain())?;
    }
    let firmware: QueryFirmware = commands.query_firmware()?;
    function
        .place_errors(REGISTER_BAR, register_offset(firmware.get(QueryFirmware::ERROR_BUFFER)))?;
    let (mut tables, mut clear, mut attached_memory) = (None, TAVOR_CLEAR_INTERRUPT as u64, false);
    if variant == Variant::Tavor {
        tables = Some(own_memory(commands, &firmware)?);
    } else {
        clear = register_offset(firmware.get(QueryFirmware::ARBEL_CLEAR_INTERRUPT));
        attached_memory = match commands.fetch(Opcode::ENABLE_LAM.plain()) {
            Err(error) if Status::NO_ATTACHED_MEMORY.caused(error) => false,
            outcome => outcome.map(|()| true)?,
        };
        step!("starting the firmware");
        areas.lend(commands, Opcode::MAP_FA, firmware.get(QueryFirmware::AREA_PAGES))?;
        commands.order(Opcode::RUN_FW.plain())?;
    }

    let version = [QueryFirmware::MAJOR, QueryFirmware::MINOR, QueryFirmware::SUBMINOR]
        .map(|part| firmware.get(part));
    let identity = Identity { version, clear_interrupt: (REGISTER_BAR, clear) };

    step!("asking what the card can do");
    let caps: QueryDevice = commands.query(Opcode::QUERY_DEV_CAP.plain())?;
    if u32::from(caps.get(QueryDevice::LOG_MIN_PAGE)) > ICM_PAGE_SHIFT {
        let what = "an InfiniHost whose smallest page is over 4 KiB";
        return Err(Error::UndrivableCard { what });
    }
    let sinai = matches!(Chip(device), Chip::SINAI | Chip::SINAI_OLD);
    let figures = |profile: &Profile| Figures::new(variant, sinai, &caps, profile);
    let (uars, _) = function.doorbells(figures(profile).log_uars)?;
    step!("fitting the profile to the card");
    let (plan, figures) = profile.fit(|profile| {
        let figures = figures(profile);
        let plan =
            plan::make(&caps, identity, tables.clone(), &figures, profile, function.private())?;
        Ok((plan, figures))
    })?;
    assemble(function, &firmware, plan, figures, (uars, attached_memory))
}

/// It is apart from [`start`], so that its values are not on the stack while the plan is made.
#[inline(never)]
fn assemble(
    function: &'static Function,
    firmware: &QueryFirmware,
    plan: Private<Plan>,
    figures: Figures,
    (uars, attached_memory): (&'static dyn Mmio, bool),
) -> Result<(Private<Plan>, Mthca)> {
    let variant = figures.variant;
    let page = (figures.uar as usize) << ICM_PAGE_SHIFT;
    let record_bytes = 1 << figures.log_record_bytes;
    let mthca = Mthca {
        context: Context::new(function.services(), variant, uars, page, record_bytes)?,
        vectors: Records::default(),
        events: events::Registers::new(function, variant, firmware, (uars, page), plan.eqn)?,
        figures,
        attached_memory,
    };
    Ok((plan, mthca))
}

/// The tables lie between the start of the card's memory and its firmware.
fn own_memory(commands: &mut Commands, firmware: &QueryFirmware) -> Result<Range<u64>> {
    let memory: QueryMemory = commands.query(Opcode::QUERY_DDR.plain())?;
    let free = memory.get(QueryMemory::START)..firmware.get(QueryFirmware::TAVOR_START);
    // With the top bit clear, no table's end overflows.
    if free.is_empty() || free.end > memory.get(QueryMemory::END).min(u64::MAX / 2) {
        return Err(Error::bad_card("firmware outside its own memory", free.end as u32));
    }
    Ok(free)
}
