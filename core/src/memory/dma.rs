//! An owner of DMA memory, and access to the fields that a card reads and writes in it.

use core::alloc::Layout;
use core::fmt;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use crate::hal::{BusAddr, DmaAlloc, DmaBlock, DmaError};
use crate::layout::{self, Field, Value};
use crate::{Error, Result};

/// A device's source of DMA memory, with the highest address that its card can reach.
#[derive(Clone, Copy)]
pub struct Dma {
    /// The platform's allocator.
    pub source: &'static dyn DmaAlloc,
    /// The card's address limit.
    pub limit: BusAddr,
}

impl Dma {
    /// Allocates `bytes` of zeroed memory, aligned to `align`.
    pub fn zeroed(self, bytes: usize, align: usize) -> Result<DmaBuffer> {
        let failed = |cause| Error::Dma { bytes, cause };
        let layout = Layout::from_size_align(bytes.max(1), align)
            .map_err(|_| failed(DmaError::Exhausted))?;
        let block = self.source.alloc(layout, self.limit).map_err(failed)?;
        let buffer = DmaBuffer { block: ManuallyDrop::new(block), source: self.source };
        if !buffer.bus().0.is_multiple_of(align as u64) {
            return Err(Error::Invalid("the platform's `DmaAlloc` returned a misaligned block"));
        }
        // SAFETY: the block is ours, and has that size.
        unsafe { buffer.cpu().write_bytes(0, layout.size()) };
        Ok(buffer)
    }

    /// Allocates zeroed whole pages that hold at least `bytes`.
    pub fn pages(self, bytes: usize) -> Result<DmaBuffer> {
        let page = self.source.page_size();
        self.zeroed(bytes.max(1).checked_next_multiple_of(page).unwrap_or(usize::MAX), page)
    }
}

impl fmt::Debug for Dma {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dma").field("limit", &self.limit).finish_non_exhaustive()
    }
}

/// A block of DMA memory that is freed on drop. Whoever gives its address to a card must keep it,
/// or forget it, until the card has stopped using it.
pub struct DmaBuffer {
    block: ManuallyDrop<DmaBlock>,
    source: &'static dyn DmaAlloc,
}

impl DmaBuffer {
    /// Where the CPU finds it.
    pub fn cpu(&self) -> NonNull<u8> {
        self.block.cpu()
    }

    /// Where the card finds it.
    pub fn bus(&self) -> BusAddr {
        self.block.bus()
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.block.layout().size()
    }
}

impl Drop for DmaBuffer {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: the block came from this source, is taken once, and its owner is done with it.
        unsafe { self.source.free(ManuallyDrop::take(&mut self.block)) }
    }
}

impl fmt::Debug for DmaBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.block.fmt(f)
    }
}

/// Reads a field that a card may be writing, in one access.
///
/// # Safety
///
/// An `L` lies at `at`, and the number that holds the field is aligned to its size.
#[inline(always)]
pub(crate) unsafe fn load<L: layout::Layout, T: Value>(at: NonNull<u8>, field: Field<L, T>) -> T {
    let place = field.place();
    // A closure that is not inlined would check the field's place at run time.
    macro_rules! decode {
        ($bytes:expr) => {
            T::read($bytes, place.alone(), L::ORDER)
        };
    }
    // SAFETY: the caller vouches for the address.
    unsafe {
        let at = at.add(place.offset());
        match place.unit() {
            1 => decode!(&[at.read_volatile()]),
            2 => decode!(&at.cast::<u16>().read_volatile().to_ne_bytes()),
            4 => decode!(&at.cast::<u32>().read_volatile().to_ne_bytes()),
            _ => decode!(&at.cast::<u64>().read_volatile().to_ne_bytes()),
        }
    }
}

/// Copies one 32-bit word of `value`, the one that holds `field`, to its place, in one access.
/// This is how a word that hands something to the card is written.
///
/// # Safety
///
/// An `L` lies at `at`, aligned to four bytes, and the card does not write that word.
#[inline(always)]
pub(crate) unsafe fn store<L: layout::Layout, T: Value>(
    at: NonNull<u8>,
    value: L,
    field: Field<L, T>,
) {
    let offset = field.offset() & !3;
    const { assert!(size_of::<L>().is_multiple_of(4)) };
    // SAFETY: a field lies inside its layout, which is whole words. The caller vouches for `at`.
    unsafe {
        let word = (&raw const value).byte_add(offset).cast::<u32>().read_unaligned();
        at.add(offset).cast().write_volatile(word);
    }
}

/// Copies a layout that a card has written. A volatile read of the whole would be unrolled.
///
/// # Safety
///
/// There is room for an `L` at `at`.
pub(crate) unsafe fn copy_out<L: layout::Layout>(at: NonNull<u8>) -> L {
    #[inline(never)]
    unsafe fn copy(from: NonNull<u8>, into: &mut [u8]) {
        for (index, byte) in into.iter_mut().enumerate() {
            // SAFETY: the caller vouches for the room.
            *byte = unsafe { from.add(index).read_volatile() };
        }
    }
    let mut value = L::ZERO;
    // SAFETY: the caller's duty is the same.
    unsafe { copy(at, value.as_mut()) };
    value
}
