//! The host's memory as a card sees it, through an IOMMU that forgives nothing.
//!
//! Each block or mapping has a window of bus addresses to itself. A block has exactly the
//! alignment that was asked for; a mapping's pages have a hole between each two. Windows are
//! reused as late as possible, so that a stale address finds nothing.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicU32, Ordering};

use crate::{Bus, BusError};

const WINDOW_BITS: u32 = 40;
const INDEX_BITS: u32 = 20;
const GENERATIONS: u64 = 7;
/// A window is reused only once this many others are free as well.
const QUARANTINE: usize = 64;

/// What a driver holds of its [`Host`](crate::Host). The default value means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resources {
    /// DMA blocks.
    pub blocks: usize,
    /// The bytes in them.
    pub block_bytes: usize,
    /// Mappings of callers' memory.
    pub mappings: usize,
    /// Allocations of private memory.
    pub private_allocations: usize,
    /// The bytes in them.
    pub private_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shape {
    /// Contiguous, starting this far into its window.
    Block { align: usize },
    /// In pages of two to this power.
    Pages { shift: u32, writable: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Window {
    pub(super) start: NonNull<u8>,
    pub(super) len: usize,
    pub(super) shape: Shape,
}

// SAFETY: a window only describes memory that its owner has lent to the card, for any thread.
unsafe impl Send for Window {}

#[derive(Default)]
pub(super) struct Memory {
    /// Each window's latest base, and what is in it.
    windows: Vec<(u64, Option<Window>)>,
    free: VecDeque<usize>,
    pub(super) resources: Resources,
    pub(super) interrupted: bool,
    pub(super) pin: bool,
}

impl Memory {
    /// Opens a window, and returns its base.
    ///
    /// # Safety
    ///
    /// The memory stays valid, and writable unless its shape says not, until the window is closed.
    pub(super) unsafe fn open(&mut self, window: Window) -> Option<u64> {
        let align = if let Shape::Block { align } = window.shape { align } else { 0 };
        if window.len.max(align) as u64 >= 1 << (WINDOW_BITS - 2) {
            return None;
        }
        if self.free.len() <= QUARANTINE && self.windows.len() < 1 << INDEX_BITS {
            self.free.push_front(self.windows.len());
            self.windows.push((0, None));
        }
        let index = self.free.pop_front()?;
        let generation = (self.windows[index].0 >> (WINDOW_BITS + INDEX_BITS)) % GENERATIONS + 1;
        let base = (generation << INDEX_BITS | index as u64) << WINDOW_BITS;
        self.windows[index] = (base, Some(window));
        Some(base)
    }

    /// Closes the window that holds `address`, if it `is_expected`.
    pub(super) fn close(&mut self, address: u64, is_expected: impl Fn(&Window) -> bool) -> bool {
        let found = self.find(address).is_some_and(|(window, _)| is_expected(window));
        if found {
            self.windows[Self::index(address)].1 = None;
            self.free.push_back(Self::index(address));
        }
        found
    }

    /// The bus address of a mapping's page.
    pub(super) fn page(base: u64, index: usize, shift: u32) -> u64 {
        base.wrapping_add((2 * index as u64 + 1) << shift)
    }

    fn index(address: u64) -> usize {
        (address >> WINDOW_BITS) as usize % (1 << INDEX_BITS)
    }

    fn find(&self, address: u64) -> Option<(&Window, u64)> {
        let (base, window) = self.windows.get(Self::index(address))?;
        let offset = address.checked_sub(*base).filter(|offset| offset >> WINDOW_BITS == 0)?;
        Some((window.as_ref()?, offset))
    }

    /// Where the CPU has `len` bytes at a bus address, and whether they may be written.
    #[inline]
    fn translate(&self, address: u64, len: usize) -> Option<(NonNull<u8>, bool)> {
        let (window, offset) = self.find(address)?;
        let (offset, writable) = match window.shape {
            Shape::Block { align } => (offset.checked_sub(align as u64)?, true),
            Shape::Pages { shift, writable } => {
                let (page, size) = (offset >> shift, 1u64 << shift);
                let within = offset % size;
                if page % 2 == 0 || len as u64 > size - within {
                    return None;
                }
                let lead = window.start.addr().get() as u64 % size;
                ((((page / 2) << shift) + within).checked_sub(lead)?, writable)
            }
        };
        if offset.checked_add(len as u64)? > window.len as u64 {
            return None;
        }
        // SAFETY: the offset lies inside the window's memory.
        Some((unsafe { window.start.add(offset as usize) }, writable))
    }
}

/// The word at `pointer`, if an access of `len` bytes there is one aligned word.
///
/// # Safety
///
/// The bytes are valid for as long as the result is used.
unsafe fn word<'a>(pointer: NonNull<u8>, len: usize) -> Option<&'a AtomicU32> {
    let pointer = Some(pointer.cast::<AtomicU32>()).filter(|word| len == 4 && word.is_aligned())?;
    // SAFETY: the pointer is aligned, and the caller vouches for its four bytes.
    Some(unsafe { pointer.as_ref() })
}

impl Bus for Memory {
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), BusError> {
        let (source, _) = self.translate(address, into.len()).ok_or(BusError::Unmapped)?;
        // SAFETY: the window is open, so its memory is valid. A driver keeps off what it has given
        // to the card, except for the words that hand things over, which are read as one.
        unsafe {
            match word(source, into.len()) {
                Some(word) => into.copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes()),
                None => ptr::copy_nonoverlapping(source.as_ptr(), into.as_mut_ptr(), into.len()),
            }
        }
        Ok(())
    }

    fn write(&mut self, address: u64, from: &[u8]) -> Result<(), BusError> {
        let (target, writable) = self.translate(address, from.len()).ok_or(BusError::Unmapped)?;
        if !writable {
            return Err(BusError::ReadOnly);
        }
        // SAFETY: as for reading, and the window is writable.
        unsafe {
            match word(target, from.len()).zip(from.first_chunk()) {
                Some((word, bytes)) => word.store(u32::from_ne_bytes(*bytes), Ordering::Relaxed),
                None => ptr::copy_nonoverlapping(from.as_ptr(), target.as_ptr(), from.len()),
            }
        }
        Ok(())
    }

    fn set_intx(&mut self, asserted: bool) {
        self.pin = asserted;
        self.interrupted |= asserted;
    }

    fn send_msix(&mut self, vector: u16) {
        self.interrupted |= vector == 0;
    }
}
