//! Finds cards in memory-mapped configuration space, and gives their BARs addresses.

use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::{self, NonNull};

use bareverbs::hal::{self, MappedRegisters, Mmio, PciConfig};
use pci_types::capability::PciCapability;
use pci_types::{
    Bar, CommandRegister, ConfigRegionAccess, EndpointHeader, MAX_BARS, PciAddress, PciHeader,
    PciPciBridgeHeader,
};

use crate::Board;

const DEVICES_PER_BUS: u16 = 32;
const FIRST_BAR: u16 = 0x10;

/// Configuration space, which starts at this address.
#[derive(Clone, Copy)]
struct Ecam(usize);

impl Ecam {
    fn register(self, at: PciAddress, offset: u16) -> *mut u32 {
        let [bus, device, function] = [at.bus(), at.device(), at.function()].map(usize::from);
        let offset = bus << 20 | device << 15 | function << 12 | usize::from(offset & 0xffc);
        ptr::with_exposed_provenance_mut(self.0 + offset)
    }
}

impl ConfigRegionAccess for Ecam {
    unsafe fn read(&self, at: PciAddress, offset: u16) -> u32 {
        // SAFETY: the board has mapped configuration space.
        u32::from_le(unsafe { self.register(at, offset).read_volatile() })
    }

    unsafe fn write(&self, at: PciAddress, offset: u16, value: u32) {
        // SAFETY: as above, and the caller answers for the write's effects.
        unsafe { self.register(at, offset).write_volatile(value.to_le()) }
    }
}

/// Yields the first function of each card, with its BARs on.
pub struct Bus<B> {
    /// The slots that have not been looked at, counted across all buses.
    slots: Range<u16>,
    free: Option<Range<usize>>,
    board: PhantomData<B>,
}

impl<B: Board> Bus<B> {
    pub fn new() -> Self {
        let buses = if B::BAR_WINDOW.is_some() { 1 } else { 256 };
        Self { slots: 0..buses * DEVICES_PER_BUS, free: B::BAR_WINDOW, board: PhantomData }
    }

    fn card(slot: u16) -> Option<EndpointHeader> {
        let (bus, device) = (slot / DEVICES_PER_BUS, slot % DEVICES_PER_BUS);
        let header = PciHeader::new(PciAddress::new(0, bus as u8, device as u8, 0));
        let (vendor, device) = header.id(Ecam(B::ECAM));
        hal::recognizes(vendor, device)
            .then(|| EndpointHeader::from_header(header, Ecam(B::ECAM)))?
    }

    /// A bridge drops the DMA of all that is behind it unless it is a bus master itself, and
    /// firmware need not make it one. Linux does the same in `pci_enable_bridge`.
    fn open_bridges_to(bus: u8) {
        let ecam = Ecam(B::ECAM);
        // A bridge is on a bus with a lower number than those behind it.
        for place in 0..u16::from(bus) << 8 {
            let [above, slot] = place.to_be_bytes();
            let header = PciHeader::new(PciAddress::new(0, above, slot >> 3, slot & 7));
            if let Some(mut bridge) = PciPciBridgeHeader::from_header(header, ecam)
                && (bridge.secondary_bus_number(ecam)..=bridge.subordinate_bus_number(ecam))
                    .contains(&bus)
            {
                let on = CommandRegister::MEMORY_ENABLE | CommandRegister::BUS_MASTER_ENABLE;
                bridge.update_command(ecam, |command| command | on);
            }
        }
    }

    /// Sizes the BARs, and places them if that is left to us. The card must not decode meanwhile.
    fn bars(&mut self, header: &EndpointHeader) -> [Option<MappedRegisters>; MAX_BARS] {
        let (ecam, mut bars) = (Ecam(B::ECAM), [const { None }; MAX_BARS]);
        let mut indices = 0..MAX_BARS as u8;
        while let Some(index) = indices.next() {
            let (mut start, size) = match header.bar(index, ecam) {
                Some(bar @ Bar::Memory32 { .. }) => bar.unwrap_mem(),
                Some(bar @ Bar::Memory64 { .. }) => {
                    indices.next();
                    bar.unwrap_mem()
                }
                _ => continue,
            };
            if let Some(free) = &mut self.free {
                start = free.start.next_multiple_of(size);
                let fits = free.end.checked_sub(start).is_some_and(|room| size <= room);
                defmt::assert!(fits, "the board has no room for a BAR of {} bytes", size);
                free.start = start + size;
                // `write_bar` panics on a 32-bit CPU if the BAR has two registers.
                for (half, register) in (index..indices.start).enumerate() {
                    let (offset, word) = (4 * u16::from(register), start as u64 >> (32 * half));
                    // SAFETY: the place is aligned, and in the board's window where no other BAR is.
                    unsafe {
                        ecam.write(header.header().address(), FIRST_BAR + offset, word as u32)
                    };
                }
            }
            let base = NonNull::new(ptr::with_exposed_provenance_mut(start));
            // SAFETY: the board has mapped every BAR for good, and a BAR is aligned to its size.
            bars[usize::from(index)] = base.map(|base| unsafe { MappedRegisters::new(base, size) });
        }
        bars
    }
}

impl<B: Board> Iterator for Bus<B> {
    type Item = Function;

    #[inline(never)]
    fn next(&mut self) -> Option<Function> {
        let (ecam, mut header) = (Ecam(B::ECAM), self.slots.find_map(Self::card)?);
        if B::BAR_WINDOW.is_none() {
            Self::open_bridges_to(header.header().address().bus());
        }
        header.update_command(ecam, |command| command - CommandRegister::MEMORY_ENABLE);
        let bars = self.bars(&header);
        header.update_command(ecam, |command| command | CommandRegister::MEMORY_ENABLE);
        Some(Function { ecam, header, bars })
    }
}

/// One function of a card.
pub struct Function {
    ecam: Ecam,
    header: EndpointHeader,
    bars: [Option<MappedRegisters>; MAX_BARS],
}

impl Function {
    pub fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        Some(self.bars.get(usize::from(index))?.as_ref()?)
    }

    /// Makes MSI-X vector 0 write `data` to `address`, if the function has that.
    pub fn enable_msix(&self, address: u64, data: u32) -> Option<()> {
        const UNMASKED: u32 = 0;
        let mut msix = self.header.capabilities(self.ecam).find_map(|found| match found {
            PciCapability::MsiX(msix) => Some(msix),
            _ => None,
        })?;
        let (table, entry) = (self.bar(msix.table_bar())?, msix.table_offset() as usize);
        let words = [address as u32, (address >> 32) as u32, data, UNMASKED];
        for (offset, word) in (entry..).step_by(size_of::<u32>()).zip(words) {
            // SAFETY: the message goes to the board's interrupt controller.
            unsafe { table.write32(offset, word) };
        }
        msix.set_enabled(true, self.ecam);
        Some(())
    }
}

// SAFETY: every access names this function.
unsafe impl PciConfig for Function {
    fn read32(&self, offset: u16) -> u32 {
        // SAFETY: the function exists.
        unsafe { self.ecam.read(self.header.header().address(), offset) }
    }

    unsafe fn write32(&self, offset: u16, value: u32) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.ecam.write(self.header.header().address(), offset, value) }
    }
}
