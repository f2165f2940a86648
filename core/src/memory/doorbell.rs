//! A register that the data path writes.

use core::fmt;
use core::ptr::NonNull;

use crate::hal::Mmio;
use crate::{Error, Result};

/// A place in a register window: a plain store on a real card, and a call on any other.
#[derive(Clone, Copy)]
pub struct Doorbell {
    direct: Option<NonNull<u8>>,
    window: &'static dyn Mmio,
    offset: usize,
}

// SAFETY: the pointer is the window's own, and the window is `Sync`.
unsafe impl Send for Doorbell {}
// SAFETY: as above.
unsafe impl Sync for Doorbell {}

impl Doorbell {
    /// The first `len` bytes of the doorbell page that the card has named.
    pub(crate) fn in_page(window: &'static dyn Mmio, page: usize, len: usize) -> Result<Self> {
        let outside = Error::bad_card("a doorbell page outside its BAR", page as u32);
        Self::new(window, page, len).ok_or(outside)
    }

    /// The `size` bytes at `offset`, if the window holds them.
    pub fn new(window: &'static dyn Mmio, offset: usize, size: usize) -> Option<Self> {
        (offset.checked_add(size)? <= window.size()).then(|| {
            // SAFETY: the offset is inside the window, which the pointer covers.
            let direct = window.direct().map(|base| unsafe { base.add(offset) });
            Self { direct, window, offset }
        })
    }

    /// The place `bytes` further on.
    ///
    /// # Safety
    ///
    /// It is inside the size that `new` was given.
    #[inline]
    #[must_use]
    pub unsafe fn add(self, bytes: usize) -> Self {
        // SAFETY: the caller keeps inside the window.
        let direct = self.direct.map(|at| unsafe { at.add(bytes) });
        Self { direct, offset: self.offset + bytes, ..self }
    }

    /// The place's address, if plain stores reach it.
    #[inline]
    pub fn direct(&self) -> Option<NonNull<u8>> {
        self.direct
    }

    /// Writes four bytes in one access.
    ///
    /// # Safety
    ///
    /// They fit, the place is aligned for them, and the DMA that they start is sound.
    #[inline]
    pub unsafe fn write32(&self, bytes: [u8; 4]) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match self.direct {
                Some(at) => at.cast().write_volatile(u32::from_ne_bytes(bytes)),
                None => {
                    core::hint::cold_path();
                    self.window.write32(self.offset, u32::from_le_bytes(bytes));
                }
            }
        }
    }

    /// Writes eight bytes that no other doorbell may split.
    ///
    /// # Safety
    ///
    /// As for [`write32`](Self::write32).
    #[inline]
    pub unsafe fn write64(&self, bytes: [u8; 8]) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            match self.direct {
                Some(at) if cfg!(target_pointer_width = "64") => {
                    at.cast().write_volatile(u64::from_ne_bytes(bytes));
                }
                // On a 32-bit CPU the window holds the lock that keeps the halves together.
                _ => {
                    core::hint::cold_path();
                    self.window.write64(self.offset, u64::from_le_bytes(bytes));
                }
            }
        }
    }
}

impl fmt::Debug for Doorbell {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Doorbell({:#x})", self.offset)
    }
}
