//! A software card's host with only what a simple board has. The bring-up tests use it too.

use std::alloc::GlobalAlloc;
use std::sync::Arc;

use bareverbs::hal::{Clock, CpuFence, DmaAlloc, Mmio, PciConfig, Platform};
use bareverbs_model::Host;

/// A host with no interrupt, which polls do not step: only then does a poll take the path that it
/// takes on a real card. Clones are the same host, so it can outlive a driver.
#[derive(Clone)]
pub struct PlainHost(Arc<Host>);

impl PlainHost {
    /// # Safety
    ///
    /// One thread uses its devices, and a device is never used again once the next is opened.
    pub unsafe fn new(host: Host) -> Self {
        Self(Arc::new(host))
    }
}

// SAFETY: every call but `cpu_fence` goes on to the host, which has one driver at a time.
unsafe impl Platform for PlainHost {
    fn config(&self) -> &dyn PciConfig {
        self.0.config()
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        self.0.bar(index)
    }

    fn dma(&self) -> &dyn DmaAlloc {
        self.0.dma()
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        self.0.private()
    }

    fn clock(&self) -> &dyn Clock {
        self.0.clock()
    }

    fn cpu_fence(&self) -> Option<CpuFence> {
        // SAFETY: the caller of `new` vouches for one thread.
        Some(unsafe { CpuFence::one_cpu() })
    }
}
