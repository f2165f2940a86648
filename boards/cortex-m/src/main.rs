//! QEMU's `mps2-an386`: a 32-bit CPU with no 64-bit atomics and no PCI.
//!
//! The program runs as on any other board, with real loads and stores to configuration space and
//! BARs. Nothing is at those addresses, so each access faults, and the handler passes it to a
//! software card. The command line names the kind of card.
#![no_std]
#![no_main]

extern crate alloc;

mod intruder;
mod machine;
mod trap;

use core::mem::MaybeUninit;
use core::ops::Range;
use core::time::Duration;

use bareverbs::Device;
use bareverbs_traffic::Failure;
use board_program::{Board, semihosted};
use cortex_m::psp::{self, Stack};
use linked_list_allocator::LockedHeap;

/// Only the software cards use it.
#[global_allocator]
static HEAP: LockedHeap = LockedHeap::empty();

struct Mps2;

// SAFETY: accesses to both reach the software cards, whose DMA is the CPU's own loads and stores.
unsafe impl Board for Mps2 {
    const ECAM: usize = machine::ECAM.start;
    const BAR_WINDOW: Option<Range<usize>> = Some(machine::BARS);

    fn now() -> Duration {
        // SAFETY: the machine has its timer there.
        Duration::from_micros(unsafe { (machine::TIMER as *const u32).read_volatile() }.into())
    }

    fn sleep(duration: Duration) -> bool {
        let microseconds = duration.as_micros().try_into().unwrap_or(u32::MAX);
        // SAFETY: as above.
        unsafe { (machine::TIMER as *mut u32).write_volatile(microseconds) };
        false
    }

    fn map_dma(memory: Range<usize>) -> u64 {
        machine::map_dma(memory)
    }

    fn check(devices: [&Device; 2]) -> Result<(), Failure> {
        intruder::check(devices)?;
        machine::report();
        Ok(())
    }
}

#[cortex_m_rt::entry]
fn main() -> ! {
    static mut MEMORY: [MaybeUninit<u8>; 4 << 20] = [MaybeUninit::uninit(); 4 << 20];
    /// The cards run on the handlers' stack, so this one holds only the program and the driver.
    static STACK: Stack<32768> = Stack::new();

    extern "C" fn program() -> ! {
        // SAFETY: this runs once, on a stack of 128 KiB.
        unsafe { semihosted::run::<Mps2>("") }
    }

    HEAP.lock().init_from_slice(MEMORY);
    semihosted::with_argument(|name| {
        machine::start(name.parse().unwrap_or_else(|e| panic!("{e}")))
    });
    psp::switch_to_privileged_psp(STACK.take_handle(), program)
}
