//! What the parts of a queue pair share, and what happens when the last of them is dropped.

use core::mem;
use core::ops::Deref;

use super::QpStateMachine;
use super::stranded::Stranded;
use crate::backend::{Counted, Lock};
use crate::queue::{Side, WorkQueue};
use crate::sync::{AcqRel, AtomicBool, AtomicU32, Relaxed};
use crate::verbs::cq::{CqCore, Reader, Reservation, Retiree, Retiring};
use crate::verbs::memory::window::BoundWindows;
use crate::verbs::srq::SrqCore;
use crate::{Error, Pd, QpSizes, QpState, Result};

pub(super) const SIDES: [Side; 2] = [Side::Send, Side::Recv];

/// Its arrays are indexed by [`Side`].
#[derive(Debug)]
pub(in crate::verbs) struct QpCore {
    /// First, so that the queue pair is destroyed before what it was created from.
    pub(super) machine: QpStateMachine,
    pub(super) queues: [WorkQueue; 2],
    pub(super) cqs: [Reservation; 2],
    pub(super) srq: Option<Counted<SrqCore>>,
    pub pd: Pd,
    pub sizes: QpSizes,
    pub windows: Lock<BoundWindows>,
    /// Counts its stops. A connection manager acts on it under this lock, and only in its own era.
    pub(super) era: Lock<u32>,
    pub(super) retiring: [Retiring; 2],
    /// How many leases there are.
    pub(super) users: AtomicU32,
    /// Whether the work queues are in the device's table.
    pub(super) is_in_table: AtomicBool,
}

impl QpCore {
    pub fn queue(&self, side: Side) -> &WorkQueue {
        &self.queues[side as usize]
    }

    #[inline]
    pub fn cq(&self, side: Side) -> &Counted<CqCore> {
        &self.cqs[side as usize].cq
    }

    /// Takes one side off its CQ, whose reader that is, and out of the device's table.
    ///
    /// # Safety
    ///
    /// It is in the table, the card has stopped it, and nothing posts to it.
    pub unsafe fn leave_cq(&self, reader: &mut Reader, side: Side) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.cq(side).remove(reader, &self.pd.device().tables().qps, self.queue(side)) }
    }

    pub(super) fn next_era(&self) -> u32 {
        let mut era = self.era.lock(self.pd.device().clock());
        *era = era.wrapping_add(1);
        *era
    }

    pub(super) fn stop(&self) -> Result<Stranded> {
        self.next_era();
        let stranded = Stranded::by(self);
        self.machine.stop(&self.queues, self.srq.is_some()).map(|()| stranded)
    }

    /// Stops a queue pair that will not be used again. If the card refuses a reset, it may still
    /// allow a destroy: dead bnxt_re firmware does (Linux, `bnxt_qplib_map_rc`).
    pub(super) fn stop_for_good(&self) -> Result<()> {
        match self.stop() {
            // The card has not flushed a shared receive yet, which destroying it would lose.
            Err(error @ Error::Timeout { .. }) => Err(error),
            Err(error) => self.machine.abort(&self.queues).map_err(|_| error),
            Ok(stranded) => {
                stranded.complete(self);
                Ok(())
            }
        }
    }

    /// Has the pollers flush a queue pair that is in the error state, if the card does not.
    pub(super) fn failed(&self) {
        if !self.pd.device().info().family.flushes_in_software() {
            return;
        }
        for queue in &self.queues {
            queue.set_state(QpState::Error);
            if self.is_in_table.load(Relaxed) {
                queue.report_failure();
            }
        }
    }

    /// Frees the windows of type 2 that it has bound, before its number can be used again.
    pub(super) fn release_windows(&self) {
        self.windows.lock(self.pd.device().clock()).release(self.machine.qpn());
    }
}

impl Drop for QpCore {
    fn drop(&mut self) {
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

    /// A hold that keeps the QP's number, but lets it be stopped and its buffers freed.
    pub(in crate::verbs) fn core(&self) -> Counted<QpCore> {
        self.0.clone()
    }

    pub(super) fn is_same(&self, other: &Self) -> bool {
        Counted::identity(&self.0) == Counted::identity(&other.0)
    }

    /// Lets the pollers find the work queues.
    pub(super) fn enter_table(&self) -> Result<()> {
        let device = self.pd.device();
        let entries = SIDES.map(|side| (self.queue(side), self.cqs[side as usize].owner()));
        // SAFETY: the core stays in place, and is dropped only after it has left the table.
        unsafe { device.tables().qps.insert(device.services(), &entries) }?;
        self.is_in_table.store(true, Relaxed);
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
        if self.users.fetch_sub(1, AcqRel) != 1 || !self.is_in_table.load(Relaxed) {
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
