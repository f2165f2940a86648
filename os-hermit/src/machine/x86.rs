//! x86-64: configuration space through I/O ports, and the page tables through CR3.
//!
//! Hermit keeps its tables at virtual addresses that equal their physical ones, shares them among
//! all cores, and maps nothing in the upper half of the address space. Registers go there. Entries
//! are only ever added, so no other core's TLB has to be told.

use std::alloc::{GlobalAlloc, Layout, System};
use std::num::NonZero;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, PoisonError};

use pci_types::{ConfigRegionAccess, PciAddress};
use x86_64::instructions::port::Port;
use x86_64::instructions::segmentation::{CS, Segment};
use x86_64::registers::control::Cr3;
use x86_64::structures::paging::mapper::TranslateResult;
use x86_64::structures::paging::{
    FrameAllocator, Mapper, OffsetPageTable, Page, PageSize, PageTable, PageTableFlags as Flags,
    PhysFrame, Size2MiB, Size4KiB, Translate,
};
use x86_64::{PhysAddr, PrivilegeLevel, VirtAddr};

use super::{Machine, PageTables, Run};
use crate::Error;

const CONFIG_ADDRESS: u16 = 0xcf8;
const CONFIG_DATA: u16 = 0xcfc;
const CONFIG_ENABLE: u32 = 1 << 31;
/// The ports do not reach PCI Express's extended registers, and no driver needs them.
const CONFIG_BYTES: u16 = 256;

/// Registers appear at this address plus their physical one.
const WINDOW: u64 = 0xffff_8000_0000_0000;
/// It stops short of the last top-level entry, which some loaders point back at the table.
const WINDOW_BYTES: u64 = 255 << 39;

type Tables = OffsetPageTable<'static>;

#[derive(Debug)]
struct X86 {
    /// An access takes two ports. The kernel is done with them before `main` starts.
    ports: Mutex<()>,
    tables: Mutex<Spare>,
}

/// # Safety
///
/// The program runs on Hermit.
pub unsafe fn this() -> Result<&'static dyn Machine, Error> {
    static THIS: X86 = X86 { ports: Mutex::new(()), tables: Mutex::new(Spare([None; _])) };
    if CS::get_reg().rpl() == PrivilegeLevel::Ring0 { Ok(&THIS) } else { Err(Error::Unprivileged) }
}

impl X86 {
    fn with_register<T>(
        &self,
        function: PciAddress,
        offset: u16,
        access: impl FnOnce(Port<u32>) -> T,
    ) -> Option<T> {
        let place =
            [offset as u8 & !3, function.device() << 3 | function.function(), function.bus(), 0];
        let _alone = self.ports.lock().unwrap_or_else(PoisonError::into_inner);
        (offset < CONFIG_BYTES).then(|| {
            // SAFETY: this runs in ring 0, and only chooses a register.
            unsafe { Port::new(CONFIG_ADDRESS).write(CONFIG_ENABLE | u32::from_le_bytes(place)) };
            access(Port::new(CONFIG_DATA))
        })
    }

    fn with_tables<T>(&self, action: impl FnOnce(&mut Tables, &mut Spare) -> T) -> T {
        let mut spare = self.tables.lock().unwrap_or_else(PoisonError::into_inner);
        let top = ptr::with_exposed_provenance_mut(Cr3::read().0.start_address().as_u64() as usize);
        // SAFETY: the tables are identity-mapped, and the lock keeps our own threads apart. The
        // kernel may change entries meanwhile, but not the window's, nor those of memory in use.
        action(&mut unsafe { OffsetPageTable::new(&mut *top, VirtAddr::zero()) }, &mut spare)
    }
}

impl ConfigRegionAccess for X86 {
    unsafe fn read(&self, function: PciAddress, offset: u16) -> u32 {
        // SAFETY: reading configuration space changes nothing.
        self.with_register(function, offset, |mut data| unsafe { data.read() }).unwrap_or(u32::MAX)
    }

    unsafe fn write(&self, function: PciAddress, offset: u16, value: u32) {
        // SAFETY: the caller answers for the write's effects.
        self.with_register(function, offset, |mut data| unsafe { data.write(value) });
    }
}

impl PageTables for X86 {
    fn translate(&self, address: usize) -> Option<Run> {
        let address = VirtAddr::try_new(address as u64).ok()?;
        match self.with_tables(|tables, _| tables.translate(address)) {
            TranslateResult::Mapped { frame, offset, flags } if flags.contains(Flags::PRESENT) => {
                Some(Run {
                    physical: frame.start_address().as_u64() + offset,
                    bytes: (frame.size() - offset) as usize,
                    writable: flags.contains(Flags::WRITABLE),
                })
            }
            _ => None,
        }
    }
}

impl Machine for X86 {
    unsafe fn map_registers(&self, address: u64, size: u64) -> Result<NonNull<u8>, &'static str> {
        let end = address.checked_add(size).filter(|&end| end <= WINDOW_BYTES);
        let end = end.ok_or("it lies above 127 TiB")?;
        let mut at = address & !(Size4KiB::SIZE - 1);
        while at < end {
            let is_large = at.is_multiple_of(Size2MiB::SIZE) && end - at >= Size2MiB::SIZE;
            let map = if is_large { map_page::<Size2MiB> } else { map_page::<Size4KiB> };
            // SAFETY: the caller vouches for the range, and no RAM shares a page with a BAR.
            at += self.with_tables(|tables, spare| unsafe { map(tables, spare, at) })?;
        }
        let start = NonZero::new((WINDOW + address) as usize).expect("the window is not at zero");
        Ok(NonNull::with_exposed_provenance(start))
    }
}

/// Maps one page of registers, unless it is mapped already, and returns its size.
///
/// # Safety
///
/// The page is no RAM.
unsafe fn map_page<S: PageSize>(
    tables: &mut Tables,
    spare: &mut Spare,
    address: u64,
) -> Result<u64, &'static str>
where
    Tables: Mapper<S>,
{
    // The two bits together choose an entry of the default PAT that is strongly uncached.
    let uncached = Flags::NO_CACHE | Flags::WRITE_THROUGH;
    let flags = uncached | Flags::PRESENT | Flags::WRITABLE | Flags::NO_EXECUTE;
    let page = Page::<S>::containing_address(VirtAddr::new(WINDOW + address));
    let frame = PhysFrame::containing_address(PhysAddr::new(address));
    if tables.translate_addr(page.start_address()) != Some(frame.start_address()) {
        spare.refill(tables)?;
        // SAFETY: the frame holds no Rust value, and a page that is in use is refused.
        let mapped = unsafe { tables.map_to(page, frame, flags, spare) };
        mapped.map_err(|_| "this kernel uses the upper half of the address space")?.flush();
    }
    Ok(S::SIZE)
}

/// Pages of the heap that are ready to become tables. They are never freed.
#[derive(Debug)]
struct Spare([Option<PhysFrame>; 3]);

impl Spare {
    /// Makes sure of one page for each level under the top.
    fn refill(&mut self, tables: &Tables) -> Result<(), &'static str> {
        for place in self.0.iter_mut().filter(|place| place.is_none()) {
            // SAFETY: a table's size is not zero.
            let page = NonNull::new(unsafe { System.alloc(Layout::new::<PageTable>()) });
            let page = page.ok_or("the heap has no room for its page tables")?;
            let physical = tables.translate_addr(VirtAddr::from_ptr(page.as_ptr()));
            let at_home = |at: &PhysAddr| {
                VirtAddr::try_new(at.as_u64())
                    .is_ok_and(|it| tables.translate_addr(it) == Some(*at))
            };
            let physical =
                physical.filter(at_home).ok_or("this kernel does not identity-map RAM")?;
            *place = Some(PhysFrame::containing_address(physical));
        }
        Ok(())
    }
}

// SAFETY: each frame is a whole page that the heap has given up, and is handed out once.
unsafe impl FrameAllocator<Size4KiB> for Spare {
    fn allocate_frame(&mut self) -> Option<PhysFrame> {
        self.0.iter_mut().find_map(Option::take)
    }
}
