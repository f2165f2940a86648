//! QEMU's `q35`, booted through PVH. Firmware has placed the BARs, and cards interrupt by MSI-X.
#![no_std]
#![no_main]

mod apic;
mod log;

use core::ops::Range;
use core::time::Duration;

use board_program::{Board, Wiring};
use pvh::start_info::reader::StartInfoReader;
use x86_64::instructions::port::Port;

const HPET_FEMTOSECONDS: *const u32 = 0xfed0_0004_usize as _;
const HPET_ENABLE: *mut u32 = 0xfed0_0010_usize as _;
const HPET_COUNTER: *const u64 = 0xfed0_00f0_usize as _;
/// QEMU's `isa-debug-exit`, which exits with twice the value and one more.
const EXIT_PORT: u16 = 0xf4;

struct Q35;

// SAFETY: `start.s` maps the upper half of the first 4 GiB uncached, where firmware puts all
// devices of a machine with little memory. DMA is always coherent.
unsafe impl Board for Q35 {
    const ECAM: usize = 0xb000_0000;
    const BAR_WINDOW: Option<Range<usize>> = None;
    const WIRING: Wiring = apic::WIRING;

    fn now() -> Duration {
        // SAFETY: the machine has an HPET there.
        let (ticks, tick) =
            unsafe { (HPET_COUNTER.read_volatile(), HPET_FEMTOSECONDS.read_volatile()) };
        Duration::from_nanos_u128(u128::from(ticks) * u128::from(tick) / 1_000_000)
    }

    fn sleep(duration: Duration) -> bool {
        apic::sleep(duration)
    }
}

core::arch::global_asm!(include_str!("start.s"), main = sym main, options(att_syntax));
pvh::xen_elfnote_phys32_entry!(start32);
unsafe extern "C" {
    fn start32() -> !;
}

extern "C" fn main(start_info: u32) -> ! {
    log::start();
    // SAFETY: this runs once, on a large stack and with the loader's start info.
    exit(unsafe {
        HPET_ENABLE.write_volatile(1);
        apic::start();
        let line = StartInfoReader::from_paddr_identity(start_info).and_then(|info| info.cmdline());
        let line = line.unwrap_or_default().to_str().expect("the command line is UTF-8");
        board_program::run::<Q35>(line)
    })
}

#[panic_handler]
fn panic(panic: &core::panic::PanicInfo<'_>) -> ! {
    board_program::log_panic(panic);
    exit(false)
}

/// QEMU's status is 3 for a pass and 1 for a failure. It is 0 after a triple fault.
fn exit(passed: bool) -> ! {
    // SAFETY: the port ends the machine, or is unused.
    unsafe { Port::new(EXIT_PORT).write(u8::from(passed)) };
    loop {
        x86_64::instructions::hlt();
    }
}
