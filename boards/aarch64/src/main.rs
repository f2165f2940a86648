//! QEMU's Arm `virt`, at EL1 with no firmware. Cards do not interrupt, so waits poll.
#![no_std]
#![no_main]

use core::ops::Range;
use core::time::Duration;

use aarch64_cpu::registers::{CNTFRQ_EL0, CNTV_CTL_EL0, CNTV_TVAL_EL0, CNTVCT_EL0};
use aarch64_cpu::registers::{Readable, Writeable};
use aarch64_rt::{ExceptionHandlers, InitialPagetable};
use board_program::{Board, semihosted};

const GIC_DISTRIBUTOR_ON: *mut u32 = 0x0800_0000 as _;
const GIC_ENABLES: *mut u32 = 0x0800_0100 as _;
const GIC_CPU_ON: *mut u32 = 0x0801_0000 as _;
const GIC_PRIORITY_MASK: *mut u32 = 0x0801_0004 as _;
const TIMER_LINE: u32 = 27;

/// Blocks of 1 GiB that are valid and accessed: devices that hold no code, and shared, cached memory.
const DEVICES: usize = 0x401 | 3 << 53;
const MEMORY: usize = 0x401 | 3 << 8 | 1 << 2;

struct Virt;

// SAFETY: the table below maps both as device memory, and this machine's DMA is coherent.
unsafe impl Board for Virt {
    const ECAM: usize = 0x40_1000_0000;
    const BAR_WINDOW: Option<Range<usize>> = Some(0x1000_0000..0x3eff_0000);

    fn now() -> Duration {
        let nanoseconds = u128::from(CNTVCT_EL0.get()) * 1_000_000_000;
        Duration::from_nanos_u128(nanoseconds / u128::from(CNTFRQ_EL0.get()))
    }

    /// The timer ends `wfi` even while interrupts are masked, so no handler is needed.
    fn sleep(duration: Duration) -> bool {
        let ticks = duration.as_nanos() * u128::from(CNTFRQ_EL0.get()) / 1_000_000_000;
        CNTV_TVAL_EL0.set(ticks.min(i32::MAX as u128) as u64);
        CNTV_CTL_EL0.write(CNTV_CTL_EL0::ENABLE::SET);
        aarch64_cpu::asm::wfi();
        false
    }
}

aarch64_rt::initial_pagetable!(
    {
        let mut table = [0; 512];
        table[0] = DEVICES;
        table[1] = 1 << 30 | MEMORY;
        table[Virt::ECAM >> 30] = Virt::ECAM >> 30 << 30 | DEVICES;
        InitialPagetable(table)
    },
    aarch64_rt::DEFAULT_MAIR,
    aarch64_rt::DEFAULT_SCTLR,
    aarch64_rt::DEFAULT_TCR_EL1
);

aarch64_rt::exception_handlers!(Virt);
impl ExceptionHandlers for Virt {}

critical_section::set_impl!(Virt);
// SAFETY: there is one CPU, and its interrupts are always masked.
unsafe impl critical_section::Impl for Virt {
    unsafe fn acquire() {}
    unsafe fn release((): ()) {}
}

aarch64_rt::entry!(main, 64);
fn main(_: u64, _: u64, _: u64, _: u64) -> ! {
    // SAFETY: this runs once, on a large stack, and the machine has its interrupt controller there.
    unsafe {
        GIC_ENABLES.write_volatile(1 << TIMER_LINE);
        GIC_PRIORITY_MASK.write_volatile(0xff);
        GIC_DISTRIBUTOR_ON.write_volatile(1);
        GIC_CPU_ON.write_volatile(1);
        semihosted::with_argument(|line| semihosted::run::<Virt>(line))
    }
}
