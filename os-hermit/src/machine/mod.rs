//! What an architecture supplies. Hermit has no calls for any of it, but its applications run with
//! the kernel's privileges.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::env::consts::{ARCH, OS};
use std::fmt::Debug;
use std::ptr::NonNull;

use pci_types::ConfigRegionAccess;

use crate::Error;

/// Configuration space, and the page tables.
pub trait Machine: ConfigRegionAccess + PageTables {
    /// Maps `size` bytes at the physical `address` as device memory, for as long as the program
    /// runs, or says why it cannot. Mapping them again gives the same pointer.
    ///
    /// # Safety
    ///
    /// The range is a device's, and not RAM.
    unsafe fn map_registers(&self, address: u64, size: u64) -> Result<NonNull<u8>, &'static str>;
}

/// The way from the CPU's addresses to the card's.
pub trait PageTables: Debug + Sync {
    /// Where a virtual address leads, if it is mapped.
    fn translate(&self, address: usize) -> Option<Run>;
}

/// Memory that is physically contiguous from some virtual address on.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub physical: u64,
    /// How much is left of the page, which may be a large one.
    pub bytes: usize,
    pub writable: bool,
}

/// The machine that this program runs on, if it can be driven.
pub fn this() -> Result<&'static dyn Machine, Error> {
    #[cfg(target_arch = "x86_64")]
    if cfg!(target_os = "hermit") {
        // SAFETY: this is Hermit.
        return unsafe { x86::this() };
    }
    // The standard library has no name for Hermit.
    let os = if cfg!(target_os = "hermit") { "Hermit" } else { OS };
    Err(Error::Unsupported { os, architecture: ARCH })
}

#[cfg(all(test, not(target_os = "hermit")))]
mod tests {
    use super::*;

    #[test]
    fn another_system_or_architecture_is_refused_by_name() {
        let refusal = Error::Unsupported { os: OS, architecture: ARCH };
        assert!(refusal.to_string().ends_with(&format!("was built for {OS} on {ARCH}")));
        assert_eq!(crate::open().unwrap_err(), refusal);
        assert_eq!(crate::cards(), Err(refusal));
    }
}
