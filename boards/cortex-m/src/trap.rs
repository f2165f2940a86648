//! Carries out a load or store that has faulted, and resumes behind it.
//!
//! Only single words are carried out, since no more is atomic on this CPU. A doubleword store to a
//! doorbell, which an interrupt could restart halfway, is a panic.

use core::arch::naked_asm;

use cortex_m::peripheral::SCB;

use crate::machine;

/// What the CPU has pushed.
#[repr(C)]
struct Frame {
    r0_to_r3: [u32; 4],
    r12: u32,
    lr: u32,
    pc: *const u16,
    xpsr: u32,
}

struct Registers<'a>(&'a mut Frame, &'a mut [u32; 8]);

impl Registers<'_> {
    fn number(&mut self, number: u16) -> &mut u32 {
        match usize::from(number) {
            low @ 0..4 => &mut self.0.r0_to_r3[low],
            12 => &mut self.0.r12,
            14 => &mut self.0.lr,
            saved => &mut self.1[saved - 4],
        }
    }
}

#[unsafe(export_name = "HardFault")]
#[unsafe(naked)]
extern "C" fn entry() {
    naked_asm!(
        // This bit of the return code tells which stack has the frame.
        "tst lr, #4",
        "ite eq",
        "mrseq r0, msp",
        "mrsne r0, psp",
        "push {{r4-r12, lr}}",
        "mov r1, sp",
        "bl {}",
        "pop {{r4-r12, pc}}",
        sym carry_out,
    )
}

extern "C" fn carry_out(frame: &mut Frame, r4_to_r11: &mut [u32; 8]) {
    /// A precise bus fault whose address is known.
    const AT_AN_ADDRESS: u32 = 0x8200;
    const EXCEPTION_NUMBER: u32 = 0x1ff;
    // SAFETY: only this handler uses the fault registers, and writing their bits back clears them.
    let (cause, address) = unsafe {
        let control = &*SCB::PTR;
        let fault = (control.cfsr.read(), control.bfar.read() as usize);
        control.cfsr.write(fault.0);
        fault
    };
    let (pc, in_thread) = (frame.pc, frame.xpsr & EXCEPTION_NUMBER == 0);
    assert!(cause == AT_AN_ADDRESS, "fault {cause:#x} at {pc:?}");
    // SAFETY: an instruction is there, and more code after it.
    let [first, second] = unsafe { pc.cast::<[u16; 2]>().read() };
    let mut registers = Registers(frame, r4_to_r11);

    let (halfwords, is_load, register) = match first {
        // LDR and STR, with a number or a register as the offset.
        _ if first & 0xf000 == 0x6000 || first & 0xf600 == 0x5000 => {
            (1, first & 0x0800 != 0, first & 7)
        }
        // Their wide forms.
        _ if first & 0xff60 == 0xf840 => {
            if first & 0x0080 == 0 && second & 0x0900 == 0x0900 {
                let (base, step) = (registers.number(first & 15), i32::from(second & 0xff));
                *base = base.wrapping_add_signed(if second & 0x0200 != 0 { step } else { -step });
            }
            (2, first & 0x0010 != 0, second >> 12)
        }
        _ => panic!("the access to {address:#x} at {pc:?} is not one word wide"),
    };
    if is_load {
        *registers.number(register) = machine::load(address);
    } else {
        machine::store(address, *registers.number(register), in_thread);
    }
    frame.pc = pc.wrapping_add(halfwords);
    frame.xpsr = next_in_block(frame.xpsr);
}

/// Steps the state of an IT block, whose eight bits lie in two fields of the status register.
fn next_in_block(xpsr: u32) -> u32 {
    let state = xpsr >> 25 & 0x03 | xpsr >> 8 & 0xfc;
    let next = if state & 0x07 == 0 { 0 } else { state & 0xe0 | state << 1 & 0x1f };
    xpsr & !0x0600_fc00 | (next & 0x03) << 25 | (next & 0xfc) << 8
}
