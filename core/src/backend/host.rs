//! A platform of any type, kept in its own private memory.

use core::alloc::Layout;
use core::ptr::NonNull;

use crate::hal::Platform;
use crate::{Error, Result};

/// Owns a platform, so that no handle needs its type or a lifetime.
#[derive(Debug)]
pub struct Host {
    platform: NonNull<dyn Platform>,
    release: unsafe fn(NonNull<u8>),
}

// SAFETY: it owns a `Platform`, which is `Send` and `Sync`.
unsafe impl Send for Host {}
// SAFETY: as above.
unsafe impl Sync for Host {}

impl Host {
    /// Moves `platform` into memory that it allocates itself.
    pub fn new<P: Platform>(platform: P) -> Result<Self> {
        /// A platform may have no size, and an allocation must have one.
        fn layout<P>() -> Layout {
            Layout::new::<(P, u8)>()
        }

        unsafe fn release<P: Platform>(block: NonNull<u8>) {
            // SAFETY: the block holds a `P` and came from it, and a platform may be moved.
            unsafe { block.cast::<P>().read().private().dealloc(block.as_ptr(), layout::<P>()) }
        }

        // SAFETY: the size is not zero.
        let block = NonNull::new(unsafe { platform.private().alloc(layout::<P>()) });
        let block = block.ok_or(Error::OutOfMemory { bytes: layout::<P>().size() })?.cast::<P>();
        // SAFETY: the block is new, and fits a `P`.
        unsafe { block.write(platform) };
        Ok(Self { platform: block, release: release::<P> })
    }

    /// The platform.
    ///
    /// # Safety
    ///
    /// The reference, and whatever is made from it, is not used once this value has been dropped.
    pub unsafe fn platform(&self) -> &'static dyn Platform {
        // SAFETY: the platform stays in place until `drop`.
        unsafe { self.platform.as_ref() }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // SAFETY: `release` was made for this platform's type, and runs once.
        unsafe { (self.release)(self.platform.cast()) }
    }
}
