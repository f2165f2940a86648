//! What the driver needs from the system under it.
//!
//! A port to a new system implements [`Platform`] for one PCI function. The parts usually exist
//! already: [`MappedRegisters`] is an [`Mmio`] over a mapped BAR, and [`Region`] is both a
//! [`DmaAlloc`] and a private allocator over a fixed piece of memory. [`conformance`] checks the result.

pub mod barrier;
pub mod conformance;
mod directory;
mod dma;
mod fence;
mod heap;
mod mmio;
mod region;

use core::alloc::GlobalAlloc;
use core::time::Duration;

#[doc(hidden)]
pub use directory::{Directory, Published};
pub use dma::{BusAddr, DmaAlloc, DmaBlock, DmaError, DmaMapping};
pub use fence::CpuFence;
pub use mmio::{MappedRegisters, Mmio};
pub use region::Region;

/// Whether a PCI function with these numbers is a card of a selected family, for a port's scan of
/// its bus. [`Device::open`](crate::Device::open) brings such a card up, or says why its kind needs
/// a kernel's driver.
///
/// ```
/// assert!(bareverbs::hal::recognizes(0x15b3, 0x1003)); // ConnectX-3
/// assert!(!bareverbs::hal::recognizes(0x1af4, 0x1041)); // virtio-net
/// ```
pub fn recognizes(vendor: u16, device: u16) -> bool {
    crate::Family::of_pci(vendor, device).is_some()
}

/// One PCI function, and the services that driving it takes.
///
/// # Safety
///
/// The implementer promises that:
/// - nothing else drives this function while the value lives;
/// - each method returns the same object every time;
/// - moving the value leaves what it has allocated or mapped valid;
/// - no method of it or of its parts unwinds, since the driver may be halfway through a change;
/// - each of those that is safe to call is sound for any argument, not only for the driver's;
/// - the card cannot write memory from [`private`](Self::private), or is trusted not to.
pub unsafe trait Platform: Send + Sync + 'static {
    /// The function's configuration space.
    fn config(&self) -> &dyn PciConfig;

    /// The memory BAR whose register (the lower one, if it has two) is number `index`.
    fn bar(&self, index: u8) -> Option<&dyn Mmio>;

    /// Memory that the card can reach.
    fn dma(&self) -> &dyn DmaAlloc;

    /// Memory for the driver's own bookkeeping, which holds pointers.
    fn private(&self) -> &(dyn GlobalAlloc + Sync);

    /// The clock behind every deadline.
    fn clock(&self) -> &dyn Clock;

    /// Resets the function and restores its configuration, or returns false to leave that to the driver.
    ///
    /// Only a platform that hides part of configuration space from the driver needs this, as VFIO
    /// does the payload size. Only mlx4 and mthca ask, whose own reset no kernel would notice.
    fn reset(&self) -> bool {
        false
    }

    /// How the card's interrupt reaches this system.
    ///
    /// The driver asks once, after it has reset the card. A reset clears the MSI-X table, so this
    /// is the moment to fill and enable it.
    fn interrupt(&self) -> Interrupt {
        Interrupt::None
    }

    /// Blocks until the card interrupts or `timeout` passes. It may return sooner.
    ///
    /// An interrupt that came since the last call makes it return at once.
    fn wait_for_interrupt(&self, timeout: Duration) {
        self.clock().pause(timeout.min(Duration::from_micros(100)));
    }

    /// How to make every CPU pass a memory fence, which spares each poll one. Asked once.
    fn cpu_fence(&self) -> Option<CpuFence> {
        None
    }

    /// Whether every poll that finds nothing should call [`idle`](Self::idle). Asked once.
    fn wants_idle(&self) -> bool {
        false
    }

    /// Lets a software card make progress while its user spins on a completion queue.
    fn idle(&self) {}

    #[doc(hidden)]
    fn directory(&self) -> Option<&dyn Directory> {
        None
    }
}

/// How a card's interrupt is wired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum Interrupt {
    /// Not at all: events are found by polling.
    None,
    /// The level-triggered INTx pin.
    Pin,
    /// MSI-X, which the platform has enabled, with vector 0 routed.
    MsiX,
}

/// The configuration space of one PCI function.
///
/// # Safety
///
/// Accesses must reach that function and no other. The driver's offsets are multiples of four.
pub unsafe trait PciConfig: Sync {
    /// Reads a register. An absent function reads as all ones.
    fn read32(&self, offset: u16) -> u32;

    /// Writes a register.
    ///
    /// # Safety
    ///
    /// The write must not move a BAR that is in use, or let the card reach memory it should not.
    unsafe fn write32(&self, offset: u16, value: u32);
}

/// A monotonic clock that can give way to other work.
pub trait Clock: Sync {
    /// The time since any fixed moment. It never goes back, and it advances across a `pause`.
    fn now(&self) -> Duration;

    /// Sleeps, yields or spins for up to `duration`. It may return sooner.
    fn pause(&self, duration: Duration);

    /// A number that stays the same while the program runs, and differs in its next run: random
    /// bits, a count of boots, or the date at the start.
    ///
    /// It decides where the addresses of [`Exposed`](crate::Exposed) memory start, so that those
    /// which peers kept from an earlier run name nothing. With the default, only the nanosecond at
    /// which the first is made tells two runs apart.
    fn seed(&self) -> u64 {
        0
    }
}

/// The program's global allocator, as a source of private memory.
#[cfg(feature = "alloc")]
#[derive(Clone, Copy, Debug, Default)]
pub struct Heap;

// SAFETY: every call goes unchanged to the global allocator.
#[cfg(feature = "alloc")]
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: core::alloc::Layout) -> *mut u8 {
        // SAFETY: the caller's duty is the same.
        unsafe { alloc::alloc::alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: core::alloc::Layout) {
        // SAFETY: the caller's duty is the same.
        unsafe { alloc::alloc::dealloc(ptr, layout) }
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/porting.md")]
struct Porting;
