//! A PCI function that this program owns, as a platform for the drivers.

use std::alloc::{GlobalAlloc, System};
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bareverbs::hal::{Clock, DmaAlloc, MappedRegisters, Mmio, PciConfig, Platform};
use pci_types::{Bar, CommandRegister, EndpointHeader, MAX_BARS, PciHeader};

use crate::clock::Uptime;
use crate::machine::Machine;
use crate::memory::Memory;
use crate::{Card, Error};

/// A card that [`Card::claim`] has taken. Dropping it, or the device that was opened on it, lets
/// the card be taken again.
#[derive(Debug)]
pub struct Function {
    bars: [Option<MappedRegisters>; MAX_BARS],
    memory: Memory<System>,
    clock: Uptime,
    claim: Claim,
}

impl Function {
    pub(crate) fn claim(machine: &'static dyn Machine, card: Card) -> Result<Self, Error> {
        let claim = Claim::new(machine, card)?;
        crate::card::open_bridges(machine, card);
        let (memory, clock) = (Memory { heap: System, pages: machine }, Uptime::new());
        Ok(Self { bars: claim.map_bars()?, memory, clock, claim })
    }
}

// SAFETY: Hermit has no driver for these cards, and the claim keeps the rest of the program away.
// Mappings last for ever, and blocks lie in the heap. With no IOMMU the card is trusted.
unsafe impl Platform for Function {
    fn config(&self) -> &dyn PciConfig {
        &self.claim
    }

    fn cpu_fence(&self) -> Option<bareverbs::hal::CpuFence> {
        let has_one_cpu = std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() == 1);
        // SAFETY: Hermit starts all its CPUs before the application.
        has_one_cpu.then(|| unsafe { bareverbs::hal::CpuFence::one_cpu() })
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        Some(self.bars.get(usize::from(index))?.as_ref()?)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        &self.memory
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        &System
    }

    fn clock(&self) -> &dyn Clock {
        &self.clock
    }
}

/// The sole right to a function, and so to its configuration space.
struct Claim {
    machine: &'static dyn Machine,
    card: Card,
}

fn claimed() -> MutexGuard<'static, Vec<Card>> {
    static CLAIMED: Mutex<Vec<Card>> = Mutex::new(Vec::new());
    CLAIMED.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Claim {
    fn new(machine: &'static dyn Machine, card: Card) -> Result<Self, Error> {
        let mut claimed = claimed();
        if claimed.contains(&card) {
            return Err(Error::Busy { card });
        }
        claimed.push(card);
        Ok(Self { machine, card })
    }

    /// Maps the memory BARs where the firmware put them, and leaves them on and DMA off.
    fn map_bars(&self) -> Result<[Option<MappedRegisters>; MAX_BARS], Error> {
        let Self { machine, card } = *self;
        let header = EndpointHeader::from_header(PciHeader::new(card.address), machine);
        let mut header = header.ok_or(bareverbs::Error::DeviceGone)?;
        // Sizing a BAR moves it for a moment, during which it must not answer.
        let off = CommandRegister::MEMORY_ENABLE | CommandRegister::BUS_MASTER_ENABLE;
        header.update_command(machine, |command| command - off - CommandRegister::IO_ENABLE);

        let mut bars = [const { None }; MAX_BARS];
        let mut indexes = 0..MAX_BARS as u8;
        while let Some(index) = indexes.next() {
            let (address, size) = match header.bar(index, machine) {
                Some(Bar::Memory32 { address, size, .. }) => (address.into(), size.into()),
                Some(Bar::Memory64 { address, size, .. }) => {
                    indexes.next();
                    (address, size)
                }
                Some(Bar::Io { .. }) | None => continue,
            };
            let failed = |reason| Error::Bar { card, index, reason };
            if address == 0 {
                return Err(failed("the machine's firmware gave it no address"));
            }
            // SAFETY: that is where the claimed function answers.
            let base = unsafe { machine.map_registers(address, size) }.map_err(failed)?;
            // SAFETY: a BAR is aligned to 16 bytes or more, and the mapping is uncached and lasts.
            bars[usize::from(index)] = Some(unsafe { MappedRegisters::new(base, size as usize) });
        }
        header.update_command(machine, |command| command | CommandRegister::MEMORY_ENABLE);
        Ok(bars)
    }
}

// SAFETY: each access names the claimed function.
unsafe impl PciConfig for Claim {
    fn read32(&self, offset: u16) -> u32 {
        // SAFETY: reading configuration space changes nothing.
        unsafe { self.machine.read(self.card.address, offset) }
    }

    unsafe fn write32(&self, offset: u16, value: u32) {
        // SAFETY: the caller answers for the write's effects.
        unsafe { self.machine.write(self.card.address, offset, value) }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        claimed().retain(|card| *card != self.card);
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.card.fmt(f)
    }
}
