//! Starting the firmware, and asking it what the card can do.

use super::{Mlx4, plan, ports};
use crate::backend::Private;
use crate::families::hcr::firmware::card::Started;
use crate::families::hcr::firmware::plan::{Identity, Plan};
use crate::families::hcr::function::Function;
use crate::families::mlx4::layout::{
    FIRST_QUEUE_UAR, ICM_PAGE_SHIFT, INTERFACE_REVISION, Opcode, QueryDevice, QueryFirmware,
    StaticConfig,
};
use crate::families::mlx4::queues::{BlueFlamePage, Context, Page};
use crate::logging::step;
use crate::{Error, Profile, Result};

/// Doorbell pages have the card's smallest size, whatever the CPU's is.
pub const UAR_BYTES: usize = 1 << ICM_PAGE_SHIFT;

#[inline(never)]
pub fn start(started: &mut Started, profile: &Profile) -> Result<(Private<Plan>, Mlx4)> {
    let (identity, (bar, offset)) = run_firmware(started)?;
    let commands = &mut started.commands;
    step!("asking what the card can do");
    let caps: QueryDevice = commands.query(Opcode::QUERY_DEV_CAP.plain())?;
    if u32::from(caps.get(QueryDevice::LOG_MIN_PAGE)) > ICM_PAGE_SHIFT {
        return Err(Error::UndrivableCard { what: "a ConnectX whose smallest page is over 4 KiB" });
    }
    let (survey, private) = (ports::survey(commands, &caps, profile)?, commands.function.private());
    step!("fitting the profile to the card");
    let plan = profile.fit(|profile| {
        let mut plan = plan::make(&caps, identity, &survey.ports, profile, private)?;
        plan.ethernet = survey.ethernet(private, &caps, profile)?;
        Ok(plan)
    })?;
    let mut mlx4 = find_doorbells(commands.function, &caps)?;
    // As in Linux's `mlx4_init_hca`, a clock that cannot be reached costs only the timestamps.
    let clock = commands.function.locate(bar, offset, size_of::<u64>());
    mlx4.clock = clock.ok().filter(|_| caps.get(QueryDevice::TIMESTAMPS));
    Ok((plan, mlx4))
}

/// It also returns the BAR and the offset of the card's clock.
#[inline(never)]
fn run_firmware(Started { commands, areas }: &mut Started) -> Result<(Identity, (u8, u64))> {
    let firmware: QueryFirmware = commands.query_firmware()?;
    if firmware.get(QueryFirmware::INTERFACE) != INTERFACE_REVISION {
        return Err(Error::UndrivableCard {
            what: "a ConnectX whose firmware has another command interface than 3",
        });
    }
    let bar = |half| 2 * firmware.get::<u8>(half);
    let errors = firmware.get(QueryFirmware::ERROR_BUFFER);
    commands.function.place_errors(bar(QueryFirmware::ERROR_BUFFER_BAR), errors)?;
    step!("starting the firmware");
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
    Ok((identity, (bar(QueryFirmware::CLOCK_BAR), firmware.get(QueryFirmware::CLOCK))))
}

fn find_doorbells(function: &'static Function, caps: &QueryDevice) -> Result<Mlx4> {
    let log_uars = caps.get(QueryDevice::LOG_UAR_AREA) + (20 - ICM_PAGE_SHIFT as u8);
    let (window, area) = function.doorbells(log_uars)?;
    let offset = FIRST_QUEUE_UAR as usize * UAR_BYTES;
    // The BlueFlame pages follow the doorbell pages, in the same order.
    let combined = || window.size() - area >= area && window.combine_writes(area..2 * area);
    let blueflame = (caps.get(QueryDevice::BLUEFLAME) && combined()).then(|| {
        let register_bytes = 1u32 << caps.get(QueryDevice::LOG_BLUEFLAME_SIZE);
        let claimed = 1u32.checked_shl(caps.get(QueryDevice::LOG_BLUEFLAME_PER_PAGE).into());
        let registers = claimed.unwrap_or(u32::MAX).min(UAR_BYTES as u32 / register_bytes);
        BlueFlamePage { page: Page { window, offset: area + offset }, register_bytes, registers }
    });
    let cqe_bytes = if caps.get(QueryDevice::CQE_64) { 64 } else { 32 };
    Ok(Mlx4 {
        receivers: Default::default(),
        clock: None,
        context: Context::new(function.services(), Page { window, offset }, blueflame, cqe_bytes)?,
        uars: window,
        log_uars,
        cqe_bytes,
        static_rates: caps.get(QueryDevice::STATIC_RATES),
    })
}
