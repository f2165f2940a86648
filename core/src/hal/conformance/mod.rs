//! Checks for a new port. They need no heap, so they run on the system that is being ported to.
//!
//! [`platform`] checks a whole port with its card, and [`mmio`] a register window of your own
//! making. The others check one part, and need no card. Each returns the first [`Defect`].
//!
//! ```
//! use bareverbs::hal::{MappedRegisters, conformance};
//! # use bareverbs_model::{Fabric, Model};
//! # let mut board = Fabric::new().add(Model::Mlx4)?.host()?;
//!
//! // SAFETY: the check keeps that memory for as long as the window lives.
//! conformance::mmio(|base, size| unsafe { MappedRegisters::new(base, size) })?;
//! conformance::platform(&mut board)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A port that breaks its traits' safety rules badly enough may crash a check instead.

mod defect;
mod guard;
mod memory;
mod registers;

use core::ptr;
use core::time::Duration;

pub use defect::{Defect, Rule};
pub use memory::{dma, private};
pub use registers::mmio;

use super::{Clock, Platform};
use crate::pci::{Config, Enable};
use crate::{Error, Profile};

type Checked<T = ()> = Result<T, Defect>;

const FIRST_BAR: u16 = 0x10;
const BARS: u8 = 6;
const BAR_FLAGS: u32 = 0xf;
/// The low bits of a BAR's register, for memory with an address of 64 bits.
const WIDE_MEMORY: (u32, u32) = (0b111, 0b100);

/// Checks every part of a platform, and then starts and stops its card's firmware.
///
/// Only that last step shows that the card finds memory at its bus addresses. It resets the card,
/// and needs the memory of [`Profile::memory`].
pub fn platform(platform: &mut impl Platform) -> Checked {
    parts(platform)?;
    // SAFETY: the guard ends before this call does, and `memory` keeps no reference to it.
    let platform = unsafe { &*ptr::from_ref::<dyn Platform>(platform) };
    Profile::small().memory(&mut guard::Guarded::new(platform)).map(drop).map_err(|error| {
        match error {
            Error::NoRegisters => Defect::caused(Rule::BarsAssigned, error),
            // These are the first commands of mlx5 and bnxt_re, and only DMA tells that they have ended.
            Error::NoDma | Error::Timeout { what: "ENABLE_HCA" | "VER_GET", .. } => {
                Defect::caused(Rule::DmaArrives, error)
            }
            Error::Timeout { .. } | Error::BadCard { .. } | Error::Command { .. } => {
                Defect::caused(Rule::CardAnswers, error)
            }
            _ => Defect::caused(Rule::CardStarts, error),
        }
    })
}

fn parts(platform: &dyn Platform) -> Checked {
    let objects = || {
        let bars: [_; BARS as usize] =
            core::array::from_fn(|index| platform.bar(index as u8).map(address));
        let (dma, private) = (address(platform.dma()), address(platform.private()));
        (bars, dma, private, address(platform.config()), address(platform.clock()))
    };
    Rule::SameObjects.holds(objects() == objects())?;
    clock(platform.clock())?;
    private(platform.private())?;
    dma(platform.dma())?;
    function(platform)
}

fn address<T: ?Sized>(object: &T) -> usize {
    ptr::from_ref(object).addr()
}

/// Checks that a clock advances across pauses, and never goes back. It takes about 10 ms.
pub fn clock(clock: &dyn Clock) -> Checked {
    const LONG_ENOUGH: Duration = Duration::from_millis(10);
    /// A pause may return at once, and a clock may tick only every 10 ms.
    const PAUSES: u32 = 20_000_000;
    let micros = |time: Duration| time.as_micros() as u64;
    let start = clock.now();
    let mut last = start;
    for _ in 0..PAUSES {
        clock.pause(Duration::from_micros(100));
        let now = clock.now();
        Rule::ClockIsMonotonic.compare(now >= last, micros(last), micros(now))?;
        if now - start >= LONG_ENOUGH {
            return Ok(());
        }
        last = now;
    }
    Rule::ClockAdvances.equal(micros(LONG_ENOUGH), micros(last - start))
}

/// Checks configuration space, and that the windows are the BARs that it describes.
fn function(platform: &dyn Platform) -> Checked {
    let config = Config(platform.config());
    let identity = config.0.read32(0);
    let is_card = |word: u32| super::recognizes(word as u16, (word >> 16) as u16);
    let swapped = identity.swap_bytes();
    Rule::ConfigByteOrder.compare(is_card(identity) || !is_card(swapped), swapped, identity)?;
    Rule::CardIsPresent.holds(config.identity().is_some())?;
    for wanted in [Enable::empty(), Enable::MEMORY] {
        // SAFETY: this starts no DMA.
        let found = unsafe { config.switch(wanted, Enable::MEMORY - wanted) };
        Rule::ConfigWrites.equal(wanted.bits(), (found & Enable::MEMORY).bits())?;
    }

    let mut is_upper_half = false;
    for index in 0..BARS {
        let [register, next] =
            [index, index + 1].map(|it| config.0.read32(FIRST_BAR + 4 * u16::from(it)));
        let is_wide = register & WIDE_MEMORY.0 == WIDE_MEMORY.1;
        if let Some(window) = platform.bar(index) {
            Rule::BarNumbers.holds(!is_upper_half)?;
            Rule::BarsAssigned.holds(register & !BAR_FLAGS != 0 || is_wide && next != 0)?;
            let direct = window.direct().map_or(0, |pointer| pointer.addr().get() as u64);
            Rule::DirectPointer.equal(direct & !7, direct)?;
        }
        is_upper_half = !is_upper_half && is_wide;
    }
    Ok(())
}
