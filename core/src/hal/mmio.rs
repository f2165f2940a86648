//! A card's registers.

use core::ops::Range;
use core::ptr::NonNull;

use volatile_register::RW;

/// A window of device registers.
///
/// Values are little-endian, as PCI is: the low byte of a value belongs to the lowest offset, on
/// every CPU. Offsets are in bytes, and aligned to the size of the access.
///
/// # Safety
///
/// The implementer promises that each call is one access of its width, that accesses reach the
/// device in the order they were made, and that a pointer from [`direct`](Self::direct) covers
/// the whole window for as long as the value lives.
pub unsafe trait Mmio: Sync {
    /// The size of the window in bytes.
    fn size(&self) -> usize;

    /// Reads a register. A card that has gone, or an offset past the end, reads as all ones.
    fn read32(&self, offset: usize) -> u32;

    /// Writes a register. A write past the end is dropped.
    ///
    /// # Safety
    ///
    /// The DMA that this write may start must be sound.
    unsafe fn write32(&self, offset: usize, value: u32);

    /// Writes a 64-bit register. Where the CPU needs two stores, the one at `offset` goes first
    /// and no other `write64` comes between them.
    ///
    /// # Safety
    ///
    /// As for [`write32`](Self::write32).
    unsafe fn write64(&self, offset: usize, value: u64);

    /// The window's address, if plain stores reach it.
    ///
    /// The driver asks once for each queue, and then rings doorbells through the pointer. A
    /// software card or a tracer returns `None`, and gets every access as a call.
    fn direct(&self) -> Option<NonNull<u8>> {
        None
    }

    /// Asks that writes to `range` be combined into bursts, and tells whether they are.
    ///
    /// Without it the driver rings ordinary doorbells, which costs a little latency.
    fn combine_writes(&self, range: Range<usize>) -> bool {
        let _ = range;
        false
    }
}

/// An [`Mmio`] over registers that are mapped into the address space.
///
/// A 32-bit CPU writes a 64-bit doorbell in two halves, under a spin lock. An interrupt handler that
/// calls the driver could wait for that lock for ever, so it needs the `critical-section` feature.
#[derive(Debug)]
pub struct MappedRegisters {
    base: NonNull<u8>,
    size: usize,
    /// Keeps the two halves of a 64-bit doorbell together.
    #[cfg(not(target_pointer_width = "64"))]
    halves: spin::mutex::SpinMutex<()>,
}

// SAFETY: device registers may be accessed from any thread, and every access is volatile.
unsafe impl Send for MappedRegisters {}
// SAFETY: as above.
unsafe impl Sync for MappedRegisters {}

impl MappedRegisters {
    /// Wraps `size` bytes of registers at `base`.
    ///
    /// # Safety
    ///
    /// `base` is aligned to 8 bytes, and the range is mapped as device memory for as long as the
    /// value lives.
    pub const unsafe fn new(base: NonNull<u8>, size: usize) -> Self {
        Self {
            base,
            size,
            #[cfg(not(target_pointer_width = "64"))]
            halves: spin::mutex::SpinMutex::new(()),
        }
    }

    fn register<T: Copy>(&self, offset: usize) -> Option<&RW<T>> {
        let fits = offset.is_multiple_of(size_of::<T>())
            && offset.checked_add(size_of::<T>()).is_some_and(|end| end <= self.size);
        // SAFETY: the register is aligned and inside the window, which `new`'s caller keeps mapped.
        fits.then(|| unsafe { self.base.add(offset).cast().as_ref() })
    }
}

// SAFETY: each method is one volatile access, and `new`'s caller vouches for the mapping.
unsafe impl Mmio for MappedRegisters {
    fn size(&self) -> usize {
        self.size
    }

    fn read32(&self, offset: usize) -> u32 {
        self.register(offset).map_or(u32::MAX, |register| u32::from_le(register.read()))
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        if let Some(register) = self.register(offset) {
            // SAFETY: the caller answers for the write's effects.
            unsafe { register.write(value.to_le()) }
        }
    }

    #[cfg(target_pointer_width = "64")]
    unsafe fn write64(&self, offset: usize, value: u64) {
        if let Some(register) = self.register(offset) {
            // SAFETY: the caller answers for the write's effects.
            unsafe { register.write(value.to_le()) }
        }
    }

    #[cfg(not(target_pointer_width = "64"))]
    unsafe fn write64(&self, offset: usize, value: u64) {
        if let Some([low, high]) =
            self.register(offset).zip(self.register(offset | 4)).map(<[_; 2]>::from)
        {
            let write = || {
                let _together = self.halves.lock();
                // SAFETY: the caller answers for the write's effects.
                unsafe {
                    RW::write(low, (value as u32).to_le());
                    RW::write(high, ((value >> 32) as u32).to_le());
                }
            };
            cfg_select! {
                feature = "critical-section" => { critical_section::with(|_| write()) }
                _ => { write() }
            }
        }
    }

    fn direct(&self) -> Option<NonNull<u8>> {
        Some(self.base)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_little_endian_and_stray_offsets_touch_nothing() {
        let mut memory = [0u64; 3];
        // SAFETY: the array is aligned and outlives the window, which covers two of its words.
        unsafe {
            let window = MappedRegisters::new(NonNull::from(&mut memory).cast(), 16);
            window.write32(4, 0x0403_0201);
            window.write64(8, 0x1817_1615_1413_1211);
            window.write32(16, 7);
            window.write32(2, 7);
            assert_eq!(window.read32(12), 0x1817_1615);
            assert_eq!(window.read32(16), u32::MAX);
        }
        assert_eq!(memory[0].to_ne_bytes(), [0, 0, 0, 0, 1, 2, 3, 4]);
        assert_eq!(memory[2], 0);
    }
}
