//! Sleeping until a card or the timer interrupts. At all other times interrupts are held back.

use core::arch::naked_asm;
use core::sync::atomic::{AtomicBool, Ordering};
use core::time::Duration;

use board_program::Wiring;
use x86_64::VirtAddr;
use x86_64::instructions::interrupts;
use x86_64::instructions::port::Port;
use x86_64::structures::idt::InterruptDescriptorTable;

const APIC: usize = 0xfee0_0000;
const END_OF_INTERRUPT: usize = 0xb0;
const SPURIOUS: usize = 0xf0;
const TIMER: usize = 0x320;
const TIMER_COUNT: usize = 0x380;
const TIMER_DIVIDER: usize = 0x3e0;
const ENABLED: u32 = 1 << 8;
/// QEMU's timer then counts nanoseconds.
const BY_ONE: u32 = 0b1011;

/// The mask of the legacy controller, through which firmware has left a timer ticking. Masking the
/// APIC's input instead does not take back a tick that QEMU already has pending.
const LEGACY_MASK_PORT: u16 = 0x21;

const CARD_VECTOR: u8 = 0x20;
const WAKE_VECTOR: u8 = 0x2f;
pub const WIRING: Wiring = Wiring::Message { address: APIC as u64, data: CARD_VECTOR as u32 };

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

#[unsafe(naked)]
extern "C" fn card_handler() {
    naked_asm!("mov byte ptr [rip + {}], 1", "iretq", sym INTERRUPTED)
}

#[unsafe(naked)]
extern "C" fn wake_handler() {
    naked_asm!("iretq")
}

fn write(register: usize, value: u32) {
    // SAFETY: the CPU has its APIC there, and it reaches no memory.
    unsafe { ((APIC + register) as *mut u32).write_volatile(value) }
}

/// # Safety
///
/// It is called once.
pub unsafe fn start() {
    static mut TABLE: InterruptDescriptorTable = InterruptDescriptorTable::new();
    let table = &raw mut TABLE;
    // SAFETY: nothing else names the table, and both handlers leave every register as it was.
    unsafe {
        (&mut *table)[CARD_VECTOR].set_handler_addr(VirtAddr::from_ptr(card_handler as *const ()));
        (&mut *table)[WAKE_VECTOR].set_handler_addr(VirtAddr::from_ptr(wake_handler as *const ()));
        (*table).load();
    }
    // SAFETY: this only holds interrupts back.
    unsafe { Port::new(LEGACY_MASK_PORT).write(u8::MAX) };
    write(SPURIOUS, ENABLED | u32::from(WAKE_VECTOR));
    write(TIMER_DIVIDER, BY_ONE);
    write(TIMER, WAKE_VECTOR.into());
}

pub fn sleep(duration: Duration) -> bool {
    write(TIMER_COUNT, duration.as_nanos().clamp(1, u32::MAX.into()) as u32);
    interrupts::enable_and_hlt();
    interrupts::disable();
    // Both vectors have one priority, so the APIC has held the other back.
    write(END_OF_INTERRUPT, 0);
    INTERRUPTED.swap(false, Ordering::Relaxed)
}
