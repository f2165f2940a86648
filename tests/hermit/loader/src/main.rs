//! Starts the Hermit application that QEMU is given as its `-initrd`. No package has Hermit's own
//! loader.
#![no_std]
#![no_main]

extern crate alloc;

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;
use core::fmt::{self, Write};
use core::mem::{self, MaybeUninit};
use core::num::NonZero;
use core::{ptr, slice};

use hermit_entry::boot_info::{BootInfo, HardwareInfo, PlatformInfo};
use hermit_entry::elf::KernelObject;
use linked_list_allocator::LockedHeap;
use pvh::start_info::reader::StartInfoReader;
use pvh::start_info::{MemmapTableEntry, MemmapType};
use vm_fdt::{FdtWriter, FdtWriterResult};
use x86_64::instructions::port::Port;
use x86_64::registers::control::{Cr0Flags, Cr4Flags, EferFlags};
use x86_64::structures::gdt::DescriptorFlags;
use x86_64::structures::paging::PageTableFlags;

/// Hermit takes all RAM above the application, and leaves the loader's tables and data under it.
const LOAD_ADDRESS: usize = 2 << 20;
const SERIAL_PORT: u16 = 0x3f8;
const EXIT_PORT: u16 = 0xf4;

const TABLE: PageTableFlags = PageTableFlags::PRESENT.union(PageTableFlags::WRITABLE);
core::arch::global_asm!(
    include_str!("entry.s"),
    main = sym main,
    cr0 = const Cr0Flags::PROTECTED_MODE_ENABLE.union(Cr0Flags::PAGING).bits(),
    cr4 = const Cr4Flags::PHYSICAL_ADDRESS_EXTENSION.bits(),
    efer = const EferFlags::LONG_MODE_ENABLE.union(EferFlags::NO_EXECUTE_ENABLE).bits(),
    table = const TABLE.bits(),
    large_page = const TABLE.union(PageTableFlags::HUGE_PAGE).bits(),
    code_segment = const DescriptorFlags::KERNEL_CODE64.bits(),
);
pvh::xen_elfnote_phys32_entry!(entry32);
unsafe extern "C" {
    fn entry32() -> !;
}

#[global_allocator]
static HEAP: LockedHeap = LockedHeap::empty();

extern "C" fn main(start_info: u32) -> ! {
    static mut SPACE: [u8; 32 << 10] = [0; _];
    // SAFETY: this runs once, and QEMU puts the start info in low memory, which is mapped.
    let info = unsafe {
        HEAP.lock().init((&raw mut SPACE).cast(), 32 << 10);
        StartInfoReader::from_paddr_identity(start_info).expect("booted through PVH")
    };
    let ram = info.memmap().iter().filter(|range| range.ty() == MemmapType::Ram);
    let ram: Vec<_> = ram.collect();
    let arguments = info.cmdline().unwrap_or_default().to_str().expect("-append is UTF-8");
    let tree = describe(&ram, info.raw().rsdp_paddr, arguments).expect("a valid tree").leak();

    let file = info.modlist().next().expect("an -initrd").as_slice();
    let application = KernelObject::parse(file).expect("a Hermit application");
    let size = application.mem_size();
    assert!(LOAD_ADDRESS + size <= file.as_ptr().addr(), "the machine has too little low memory");
    let place = ptr::with_exposed_provenance_mut::<MaybeUninit<u8>>(LOAD_ADDRESS);
    // SAFETY: that is mapped RAM between the loader and the file.
    let memory = unsafe { slice::from_raw_parts_mut(place, size) };
    let loaded = application.load_kernel(memory, LOAD_ADDRESS as u64);

    let hardware_info = HardwareInfo {
        phys_addr_range: 0..ram.iter().map(|range| range.addr + range.size).max().expect("RAM"),
        serial_port_base: NonZero::new(SERIAL_PORT),
        device_tree: NonZero::new(tree.as_ptr().expose_provenance() as u64),
    };
    let boot =
        BootInfo { hardware_info, load_info: loaded.load_info, platform_info: PlatformInfo::Fdt };
    // SAFETY: `parse` has checked that the application has this version of the entry.
    unsafe {
        let entry = mem::transmute::<u64, hermit_entry::Entry>(loaded.entry_point);
        entry(Box::leak(Box::new(boot.into())), 0)
    }
}

/// The device tree from which Hermit takes its memory, its ACPI tables and its command line.
fn describe(ram: &[&MemmapTableEntry], rsdp: u64, arguments: &str) -> FdtWriterResult<Vec<u8>> {
    let mut tree = FdtWriter::new()?;
    let root = tree.begin_node("")?;
    tree.property_string("compatible", "hermit,pvh")?;
    tree.property_u32("#address-cells", 2)?;
    tree.property_u32("#size-cells", 2)?;
    let ranges = ram.iter().map(|range| ("memory", range.addr, range.size));
    for (name, address, size) in ranges.chain([("hermit,rsdp", rsdp, 1)]) {
        let node = tree.begin_node(&format!("{name}@{address:x}"))?;
        tree.property_array_u64("reg", &[address, size])?;
        tree.end_node(node)?;
    }
    let chosen = tree.begin_node("chosen")?;
    tree.property_string("bootargs", arguments)?;
    tree.end_node(chosen)?;
    tree.end_node(root)?;
    tree.finish()
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        // SAFETY: QEMU's serial port needs no set-up, and reaches no memory.
        text.bytes().for_each(|byte| unsafe { Port::new(SERIAL_PORT).write(byte) });
        Ok(())
    }
}

#[panic_handler]
fn panic(panic: &core::panic::PanicInfo<'_>) -> ! {
    let _ = writeln!(Console, "the loader {panic}");
    loop {
        // SAFETY: this ends QEMU with the status 1.
        unsafe { Port::new(EXIT_PORT).write(0u8) };
    }
}
