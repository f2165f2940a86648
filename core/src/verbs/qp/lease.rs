//! What the parts of a queue pair share, and what happens when the last of them is dropped.

use core::mem;
use core::ops::Deref;

use super::Machine;
use super::stranded::Stranded;
use crate::backend::{Counted, Lock};
use crate::queue::{Side, Track};
use crate::sync::{AcqRel, AtomicBool, AtomicU32, Relaxed};
use crate::verbs::cq::{CqCore, Reservation, Retiree, Retiring};
use crate::verbs::memory::window::BoundWindows;
use crate::verbs::srq::SrqCore;
use crate::{Error, Pd, QpSizes, QpState, Result};

pub(super) const SIDES: [Side; 2] = [Side::Send, Side::Recv];

/// Its arrays are indexed by [`Side`].
#[derive(Debug)]
pub(in crate::verbs) struct QpCore {
    /// First, so that the queue pair is destroyed before what it was created from.
    pub(super) machine: Machine,
    pub(super) tracks: [Track; 2],
    pub(super) cqs: [Reservation; 2],
    pub(super) srq: Option<Counted<SrqCore>>,
    pub pd: Pd,
    pub sizes: QpSizes,
    pub windows: Lock<BoundWindows>,
    pub(super) retiring: [Retiring; 2],
    /// How each side tells its poller of a failure, and whether it is doing so.
    pub(super) failing: [(Retiring, AtomicBool); 2],
    /// How many leases there are.
    pub(super) users: AtomicU32,
    /// Whether the tracks are in the device's table.
    pub(super) is_seated: AtomicBool,
}

impl QpCore {
    pub fn track(&self, side: Side) -> &Track {
        &self.tracks[side as usize]
    }

    #[inline]
    pub fn cq(&self, side: Side) -> &Counted<CqCore> {
        &self.cqs[side as usize].cq
    }

    /// For the poller that has taken a [`Retiree::Failed`]: the state by now.
    pub fn take_failure(&self, side: Side) -> QpState {
        self.failing[side as usize].1.swap(false, AcqRel);
        self.track(side).state()
    }

    pub(super) fn stop(&self) -> Result<Stranded> {
        let stranded = Stranded::by(self);
        self.machine.stop(&self.tracks, self.srq.is_some()).map(|()| stranded)
    }

    /// Stops a queue pair that will not be used again. If the card refuses a reset, it may still
    /// allow a destroy: dead bnxt_re firmware does (Linux, `bnxt_qplib_map_rc`).
    pub(super) fn stop_for_good(&self) -> Result<()> {
        match self.stop() {
            // The card has not flushed a shared receive yet, which destroying it would lose.
            Err(error @ Error::Timeout { .. }) => Err(error),
            Err(error) => self.machine.abort(&self.tracks).map_err(|_| error),
            Ok(stranded) => {
                stranded.complete(self);
                Ok(())
            }
        }
    }

    /// Frees the windows of type 2 that it has bound, before its number can be used again.
    pub(super) fn release_windows(&self) {
        self.windows.lock(self.pd.device().clock()).release(self.machine.qpn());
    }
}

impl Drop for QpCore {
    /// It has been stopped and has left its pollers, or has never had a request.
    fn drop(&mut self) {
        for track in &self.tracks {
            // SAFETY: the card has stopped, and there is no poller.
            while let Some(note) = unsafe { track.abandon() } {
                // SAFETY: the request will never complete, so its buffer is ours.
                unsafe { note.discard() }
            }
        }
        self.release_windows();
    }
}

/// The hold that a half or the control handle has on a queue pair.
#[derive(Debug)]
pub(in crate::verbs) struct Lease(Counted<QpCore>);

impl Lease {
    pub(super) fn new(core: &Counted<QpCore>) -> Self {
        core.users.fetch_add(1, Relaxed);
        Self(core.clone())
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Counted::identity(&self.0) == Counted::identity(&other.0)
    }

    /// Has the pollers flush a queue pair that is in the error state, if the card does not.
    pub(super) fn failed(&self) {
        if !self.pd.device().info().family.flushes_in_software() {
            return;
        }
        for side in SIDES {
            let (node, is_listed) = &self.failing[side as usize];
            self.track(side).set_state(QpState::Error);
            if self.is_seated.load(Relaxed) && !is_listed.swap(true, AcqRel) {
                // SAFETY: the flag keeps the node to one use, and the retiree holds the core.
                unsafe {
                    self.cqs[side as usize].retire(node, Retiree::Failed(self.0.clone(), side))
                };
            }
        }
    }

    /// Lets the pollers find the tracks.
    pub(super) fn seat(&self) -> Result<()> {
        let device = self.pd.device();
        let seats = SIDES.map(|side| (self.track(side), self.cqs[side as usize].owner()));
        // SAFETY: the core stays in place, and a seated one is dropped only after it has retired.
        unsafe { device.tables().qps.insert(device.services(), &seats) }?;
        self.is_seated.store(true, Relaxed);
        Ok(())
    }
}

impl Deref for Lease {
    type Target = QpCore;

    fn deref(&self) -> &QpCore {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if self.users.fetch_sub(1, AcqRel) != 1 || !self.is_seated.load(Relaxed) {
            return;
        }
        // A group that cannot be left fails the destruction, which then leaks the rings alone.
        let _ = self.machine.detach_all();
        if self.stop_for_good().is_err() {
            // The card may go on using the rings and the buffers.
            return mem::forget(self.0.clone());
        }
        for side in SIDES {
            let (cq, node) = (&self.cqs[side as usize], &self.retiring[side as usize]);
            // SAFETY: only the last lease gets here, and both it and the retiree hold the core.
            unsafe { cq.retire(node, Retiree::Qp(self.0.clone(), side)) };
        }
    }
}
