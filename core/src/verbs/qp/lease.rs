//! What the parts of a queue pair share, and what happens when the last of them is dropped.

use core::mem;
use core::ops::Deref;

use super::Machine;
use crate::backend::Counted;
use crate::queue::{Side, Track};
use crate::sync::{AcqRel, AtomicBool, AtomicU32, Relaxed};
use crate::verbs::cq::{Reservation, Retiree, Retiring};
use crate::verbs::srq::SrqCore;
use crate::{Pd, QpSizes, QpState, Result};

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

    /// For the poller that has taken a [`Retiree::Failed`]: the state by now.
    pub fn take_failure(&self, side: Side) -> QpState {
        self.failing[side as usize].1.swap(false, AcqRel);
        self.track(side).state()
    }

    pub(super) fn stop(&self) -> Result<()> {
        self.machine.stop(&self.tracks, self.srq.is_some())
    }
}

impl Drop for QpCore {
    fn drop(&mut self) {
        if self.machine.object.close().is_err() && self.machine.last_state() != QpState::Reset {
            return;
        }
        for track in &self.tracks {
            // SAFETY: the card has stopped, and the queue pair has left its pollers.
            while let Some(note) = unsafe { track.abandon() } {
                // SAFETY: the request will never complete, so its buffer is ours.
                unsafe { note.discard() }
            }
        }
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
        if self.stop().is_err() {
            // The card may go on using the rings and the buffers.
            return mem::forget(self.0.clone());
        }
        for side in SIDES {
            let (cq, node) = (&self.cqs[side as usize], &self.retiring[side as usize]);
            cq.shrink_to(self.track(side).outstanding());
            // SAFETY: only the last lease gets here, and both it and the retiree hold the core.
            unsafe { cq.retire(node, Retiree::Qp(self.0.clone(), side)) };
        }
    }
}
