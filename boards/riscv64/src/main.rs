//! QEMU's RISC-V `virt`, in machine mode with no firmware. Cards interrupt by INTx.
#![no_std]
#![no_main]

use core::ops::Range;
use core::time::Duration;

use board_program::{Board, Wiring, semihosted};
use riscv::register::{mcause, mepc, mie, time};

const TICK_NANOSECONDS: u64 = 100;
const TIMER_COMPARE: *mut u64 = 0x0200_4000 as _;
const PLIC_PRIORITIES: *mut u32 = 0x0c00_0000 as _;
const PLIC_ENABLES: *mut u32 = 0x0c00_2000 as _;
const PLIC_CLAIM: *mut u32 = 0x0c20_0004 as _;
/// The lines of the bus's four pins.
const PCI_LINES: Range<usize> = 32..36;

struct Virt;

// SAFETY: machine mode has no translation, and this machine's DMA is coherent.
unsafe impl Board for Virt {
    const ECAM: usize = 0x3000_0000;
    const BAR_WINDOW: Option<Range<usize>> = Some(0x4000_0000..0x8000_0000);
    const WIRING: Wiring = Wiring::Pin;

    fn now() -> Duration {
        Duration::from_nanos(time::read64() * TICK_NANOSECONDS)
    }

    /// An interrupt ends `wfi` even while traps are off, so no handler is needed.
    fn sleep(duration: Duration) -> bool {
        let ticks = duration.as_nanos() as u64 / TICK_NANOSECONDS;
        // SAFETY: the machine has its timer and its interrupt controller there.
        unsafe {
            TIMER_COMPARE.write_volatile(time::read64() + ticks);
            riscv::asm::wfi();
            let line = PLIC_CLAIM.read_volatile();
            PLIC_CLAIM.write_volatile(line);
            line != 0
        }
    }
}

// The machine starts at the bottom of its RAM.
core::arch::global_asm!(".pushsection .reset, \"ax\"", "tail _start", ".popsection");

#[riscv_rt::entry]
fn main() -> ! {
    // SAFETY: this runs once, on a large stack. Traps stay off.
    unsafe {
        PCI_LINES.for_each(|line| PLIC_PRIORITIES.add(line).write_volatile(1));
        PLIC_ENABLES.add(PCI_LINES.start / 32).write_volatile((1 << PCI_LINES.len()) - 1);
        mie::set_mtimer();
        mie::set_mext();
        semihosted::with_argument(|line| semihosted::run::<Virt>(line))
    }
}

#[unsafe(export_name = "ExceptionHandler")]
extern "C" fn exception(_: &riscv_rt::TrapFrame) -> ! {
    panic!("exception {} at {:#x}", mcause::read().code(), mepc::read())
}
