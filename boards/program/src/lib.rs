//! What every board runs. A board describes itself as a [`Board`], and calls [`run`].
//!
//! Nothing here needs a global allocator. A check that fails panics, and the board's handler then
//! calls [`log_panic`] and ends the machine with a failure.
#![no_std]

mod board;
mod card;
mod connection;
#[cfg(feature = "embassy")]
mod embassy;
mod memory;
mod pci;
#[cfg(feature = "semihosting")]
pub mod semihosted;
#[cfg(feature = "stock")]
mod stock;

use core::panic::PanicInfo;
use core::time::Duration;

use bareverbs::hal::{MappedRegisters, conformance};
use bareverbs::{Device, Error, Profile};
use bareverbs_traffic::{Failure, Server};
pub use board::{Board, Wiring};
use card::Card;
use defmt::{Display2Format, info, println};
use memory::{Share, Stack};
use pci::Bus;

/// How long anything may take. The host of an emulated machine can be very busy.
const PATIENCE: Duration = Duration::from_secs(60);
/// How long another machine may take to boot and to start its subnet manager.
const PEER_PATIENCE: Duration = Duration::from_secs(600);
const PROFILE: Profile = Profile::small();

/// Runs the checks, and tells whether all passed.
///
/// With an empty command line they run between the board's first two cards. With `peer`, the first
/// card waits for another machine. With `cm` or `cm-lossy` it meets librdmacm's programs there.
///
/// # Safety
///
/// It is called once, with 64 KiB of stack to spare.
pub unsafe fn run<B: Board>(command_line: &str) -> bool {
    // SAFETY: the caller's duty is the same.
    let shares = unsafe { Share::all::<B>() };
    // The second card's memory is not measured.
    conform::<B>(&shares[1]);
    // SAFETY: as above.
    let mut stack = unsafe { Stack::paint() };
    let result = match command_line.trim() {
        "" => check_pair::<B>(shares, &mut stack),
        word if word.eq_ignore_ascii_case("peer") => serve_peer::<B>(&shares[0]),
        #[cfg(feature = "stock")]
        word @ ("cm" | "cm-lossy") => meet_stock::<B>(&shares[0], word != "cm"),
        other => {
            panic!("the command line must be empty, `peer`, `cm` or `cm-lossy`, not `{other}`")
        }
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
fn conform<B: Board>(share: &'static Share) {
    // SAFETY: the check keeps that memory for as long as the window lives.
    let checked = conformance::mmio(|base, size| unsafe { MappedRegisters::new(base, size) })
        .and_then(|()| conformance::platform(&mut Card::<B>::next(&mut Bus::new(), share)));
    checked.unwrap_or_else(|defect| panic!("{defect}"));
    info!("the platform conforms");
}

#[inline(never)]
fn check_pair<B: Board>(shares: &'static [Share; 2], stack: &mut Stack) -> Result<(), Failure> {
    let firmware = firmware_bytes::<B>(&shares[0])?;
    let mut bus = Bus::<B>::new();
    let devices = [open(&mut bus, &shares[0])?, open(&mut bus, &shares[1])?];
    let [a, b] = &devices;
    for device in [a, b] {
        device.wait_until_active(1, PATIENCE)?;
    }
    connection::check(a, B::WIRING)?;
    let both_ends = stack.apart(|| {
        println!("checked: {} operations", bareverbs_traffic::between(a, b)?.operations);
        // SAFETY: `run` is called once.
        #[cfg(feature = "embassy")]
        unsafe { embassy::check::<B>(a) }?;
        B::check([a, b])
    })?;
    for device in devices {
        device.close().map_err(Error::from)?;
    }

    let (dma, private) = shares[0].used();
    println!("stack: {} bytes", stack.used());
    println!("stack with both ends: {} bytes", both_ends.max(stack.used()));
    println!("firmware: {} bytes", firmware);
    println!("dma: {} bytes", dma.saturating_sub(firmware));
    println!("private: {} bytes", private);
    defmt::assert!(shares.iter().all(Share::is_free), "a closed card has kept memory");
    Ok(())
}

#[inline(never)]
fn serve_peer<B: Board>(share: &'static Share) -> Result<(), Failure> {
    let device = open(&mut Bus::<B>::new(), share)?;
    device.wait_until_active(1, PEER_PATIENCE)?;
    let server = Server::new(&device)?;
    println!("listening at {}", Display2Format(&server.address()));
    println!("checked: {} operations", server.serve(PEER_PATIENCE)?.operations);
    Ok(device.close().map_err(Error::from)?)
}

#[cfg(feature = "stock")]
#[inline(never)]
fn meet_stock<B: Board>(share: &'static Share, is_lossy: bool) -> Result<(), Failure> {
    let device = Device::open_with(Card::next(&mut Bus::<B>::new(), share), &stock::PROFILE)?;
    stock::check(&device, is_lossy)?;
    device.close().map_err(Error::from)?;
    defmt::assert!(share.is_free(), "a closed card has kept memory");
    Ok(())
}

/// The DMA memory that the first card's firmware demands.
#[inline(never)]
fn firmware_bytes<B: Board>(share: &'static Share) -> Result<usize, Error> {
    Ok(PROFILE.memory(&mut Card::<B>::next(&mut Bus::new(), share))?.firmware_bytes)
}

/// Brings up the next card on the bus.
#[inline(never)]
fn open<B: Board>(bus: &mut Bus<B>, share: &'static Share) -> Result<Device, Error> {
    let device = Device::open_with(Card::next(bus, share), &PROFILE)?;
    info!("opened {} {}", device.info().family, Display2Format(&device.info().node_guid));
    Ok(device)
}
