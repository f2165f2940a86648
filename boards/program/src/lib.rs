//! What every board runs. A board describes itself as a [`Board`], and calls [`run`].
//!
//! Nothing here needs a global allocator. A check that fails panics, and the board's handler then
//! calls [`log_panic`] and ends the machine with a failure.
#![no_std]

mod board;
mod card;
mod interrupt;
mod memory;
mod pci;
#[cfg(feature = "semihosting")]
pub mod semihosted;

use core::panic::PanicInfo;
use core::time::Duration;

use bareverbs::{Device, Error, Profile};
use bareverbs_traffic::Failure;
pub use board::{Board, Wiring};
use card::Card;
use defmt::{Display2Format, println};
use memory::{Share, Stack};

/// How long anything may take. The host of an emulated machine can be very busy.
const PATIENCE: Duration = Duration::from_secs(60);
const PROFILE: Profile = Profile::small();

/// Checks transfers between the board's first two cards, and tells whether all passed.
///
/// # Safety
///
/// It is called once, with 64 KiB of stack to spare.
pub unsafe fn run<B: Board>(command_line: &str) -> bool {
    // SAFETY: the caller's duty is the same.
    let (stack, shares) = unsafe { (Stack::paint(), Share::all::<B>()) };
    let result = match command_line.trim() {
        "" => check_pair::<B>(shares, &stack),
        other => panic!("the command line must be empty, not `{other}`"),
    };
    match result {
        Ok(()) => println!("passed"),
        Err(error) => println!("failed: {}", Display2Format(&error)),
    }
    result.is_ok()
}

/// Logs a panic.
pub fn log_panic(panic: &PanicInfo<'_>) {
    println!("failed: {}", Display2Format(panic));
}

#[inline(never)]
fn check_pair<B: Board>(shares: &'static [Share; 2], stack: &Stack) -> Result<(), Failure> {
    let mut bus = pci::Bus::<B>::new();
    let (a, firmware) = open(&mut bus, &shares[0])?;
    let (b, _) = open(&mut bus, &shares[1])?;
    for device in [&a, &b] {
        device.wait_until_active(1, PATIENCE)?;
    }
    println!("checked: {} operations", bareverbs_traffic::between(&a, &b)?.operations);
    interrupt::check(B::WIRING, &a, &b)?;
    B::check([&a, &b])?;
    for device in [a, b] {
        device.close().map_err(Error::from)?;
    }

    println!("stack: {} bytes", stack.used());
    let (dma, private) = shares[0].used();
    println!("firmware: {} bytes", firmware);
    println!("dma: {} bytes", dma.saturating_sub(firmware));
    println!("private: {} bytes", private);
    defmt::assert!(shares.iter().all(Share::is_free), "a closed card has kept memory");
    Ok(())
}

/// Brings up the next card on the bus. Also returns the memory that its firmware demands.
#[inline(never)]
fn open<B: Board>(bus: &mut pci::Bus<B>, share: &'static Share) -> Result<(Device, usize), Error> {
    let function = defmt::expect!(bus.next(), "too few cards of a family that is built in");
    let mut card = Card::<B>::new(function, share);
    let needs = PROFILE.memory(&mut card)?;
    let device = Device::open_with(card, &PROFILE)?;
    defmt::info!("opened {} {}", device.info().family, Display2Format(&device.info().node_guid));
    Ok((device, needs.firmware_bytes))
}
