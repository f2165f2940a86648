//! Doorbells. Each names its queue, and a place in the ring with the parity of the pass.

use core::ptr::NonNull;

use super::layout::{self, DoorbellKind};
use crate::hal::barrier;
use crate::memory::Doorbell;
use crate::queue::Gate;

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

/// A gate that sends every post the slow way.
static NEVER_OPEN: Gate = Gate::new();

/// The doorbell page as a QP's work queue rings it: through its [`Gate`].
#[derive(Debug)]
pub(super) struct GatedPage {
    /// The gate that a post tries: the queue's own, or [`NEVER_OPEN`].
    tried: NonNull<Gate>,
    own: NonNull<Gate>,
    pub page: Doorbell,
}

impl GatedPage {
    pub fn new(page: Doorbell) -> Self {
        Self { tried: (&NEVER_OPEN).into(), own: (&NEVER_OPEN).into(), page }
    }

    /// # Safety
    ///
    /// As for [`Ring::use_gate`](crate::queue::Ring::use_gate).
    pub unsafe fn use_gate(&mut self, gate: &Gate) {
        (self.tried, self.own) = (gate.into(), gate.into());
        // A 32-bit CPU rings through the window, which keeps the two halves together.
        if let Some(at) = self.page.direct().filter(|_| cfg!(target_pointer_width = "64")) {
            gate.open(at);
        }
    }

    /// Says whether posts must go the slow way even while the QP is healthy.
    pub fn divert(&mut self, is_diverted: bool) {
        self.tried = if is_diverted { (&NEVER_OPEN).into() } else { self.own };
    }

    /// Rings with one store and returns true, or leaves it to [`ring_slowly`](Self::ring_slowly).
    ///
    /// # Safety
    ///
    /// As for [`Bell::ring`].
    #[inline]
    pub unsafe fn try_ring(&self, bell: Bell) -> bool {
        barrier::before_handover();
        // SAFETY: the gate is in place, and holds only this page's address. The caller vouches for
        // the DMA.
        unsafe {
            let at = self.tried.as_ref().doorbell();
            crate::queue::likely(at.map(|at| at.cast().write_volatile(bell.0.to_le())).is_some())
        }
    }

    /// # Safety
    ///
    /// As for [`Bell::ring`].
    #[cold]
    #[inline(never)]
    pub unsafe fn ring_slowly(&self, bell: Bell) {
        // SAFETY: the caller's duty is the same, and the gate is in place.
        unsafe {
            bell.ring(&self.page);
            self.own.as_ref().posted();
        }
    }
}
