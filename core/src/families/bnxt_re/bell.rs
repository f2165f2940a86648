//! Doorbells. Each names its queue, and a place in the ring with the parity of the pass.

use super::layout::{self, DoorbellKind};
use crate::hal::barrier;
use crate::memory::Doorbell;

/// The bits of a doorbell that hold the place.
const INDEX: u64 = layout::Doorbell::INDEX.mask();
const EPOCH: u64 = layout::Doorbell::EPOCH.mask();

/// What a queue's next doorbell says. Its place is in the low bits, so adding moves it on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bell(pub u64);

impl Bell {
    /// The start of the first pass over the ring of queue `id`.
    pub fn new(kind: DoorbellKind, id: u32) -> Self {
        let bell = layout::Doorbell::ZERO
            .with(layout::Doorbell::KIND, kind)
            .with(layout::Doorbell::ID, id)
            .with(layout::Doorbell::VALID, true);
        Self(u64::from_le_bytes(bell.0))
    }

    #[inline]
    pub fn index(self) -> u32 {
        (self.0 & INDEX) as u32
    }

    /// The same pass, at another place.
    #[inline]
    pub fn at(self, index: u32) -> Self {
        Self(self.0 & !INDEX | u64::from(index))
    }

    /// The next pass, at `index`.
    #[inline]
    pub fn wrapped(self, index: u32) -> Self {
        Self(self.at(index).0 ^ EPOCH)
    }

    /// The start of the first pass.
    pub fn restarted(self) -> Self {
        Self(self.0 & !(INDEX | EPOCH))
    }

    /// The same place, in a doorbell of another kind.
    pub fn of_kind(self, kind: DoorbellKind, toggle: u8) -> Self {
        let bell = layout::Doorbell(self.0.to_le_bytes())
            .with(layout::Doorbell::KIND, kind)
            .with(layout::Doorbell::TOGGLE, toggle);
        Self(u64::from_le_bytes(bell.0))
    }

    /// # Safety
    ///
    /// `page` is the doorbell of the queue's context, and the DMA that this starts is sound.
    #[inline]
    pub unsafe fn ring(self, page: &Doorbell) {
        barrier::before_handover();
        // SAFETY: the caller's duty is the same.
        unsafe { page.write64(self.0.to_le_bytes()) }
    }
}
