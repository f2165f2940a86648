//! Moving a CQ to a new ring: when its owner asks, and when its QPs need more room to fail in.
//!
//! bnxt_re writes one extra terminal CQE when a QP fails (Linux, `bnxt_qplib_cq_process_terminal`),
//! and no request pays for that. A ring has spare room for those in proportion to its capacity, so
//! the thread that creates one QP too many makes it grow.

use core::mem;
use core::time::Duration;

use super::access::Reader;
use super::room::Room;
use super::{Cq, CqCore};
use crate::backend::Deadline;
use crate::families::{CompletionRing, dispatch};
use crate::queue::{Completes, MOST_IN_A_RING};
use crate::{Error, Features, Level, Quantity, Result};

/// How long a card may take to leave the old ring, or another thread to let go of it.
const TIMEOUT: Duration = Duration::from_secs(5);
/// How often a wait looks whether that has happened.
const RESIZE_POLL: Duration = Duration::from_micros(100);

impl<L: Level> Cq<L> {
    /// Changes the capacity while traffic goes on. No completion is lost: a capacity under what is
    /// waiting to be polled, or under what queue pairs have reserved, is refused.
    pub fn resize(&mut self, capacity: u32) -> Result<()> {
        let core = &*self.handle.core;
        let info = core.device.info();
        info.features.require(Features::CQ_RESIZE)?;
        // SAFETY: the queue is borrowed exclusively.
        unsafe { core.lock() }.with(|reader| {
            let (poller, ring) = reader.split();
            poller.empty_ring(ring);
            let (waiting, mut room) = (poller.backlog_len(), core.room.lock(core.device.clock()));
            let least = (waiting as u64).max(room.reserved.into()).max(1);
            Quantity::CqCapacity.within(capacity, least, info.limits.cq_capacity)?;
            let for_qps = info.family.cq_capacity_for(room.qps).min(room.capacity);
            core.move_ring(reader, &mut room, capacity.max(for_qps))
        })
    }
}

impl Reader {
    /// Moves the CQEs that come before the old ring's end to the backlog. If that end has come, it
    /// changes to the `new` ring and returns true.
    fn try_to_move(&mut self, new: &mut CompletionRing) -> bool {
        for _ in 0..MOST_IN_A_RING {
            // A CQE that comes after this look may be the one that ends the ring.
            let is_empty = self.is_empty();
            if dispatch!(CompletionRing, (&mut self.ring, &mut *new), (old, new) => old.hand_over(new), else false)
            {
                mem::swap(&mut self.ring, new);
                return true;
            }
            let (poller, ring) = self.split();
            if is_empty || !ring.match_oldest(poller) {
                break;
            }
        }
        false
    }
}

impl CqCore {
    fn move_ring(&self, reader: &mut Reader, room: &mut Room, capacity: u32) -> Result<()> {
        if room.is_stuck {
            return Err(Error::Invalid(
                "an earlier resize of this completion queue never finished",
            ));
        }
        // Rings are powers of two, and kernels ignore a resize to the same one.
        if capacity <= room.capacity && capacity > room.capacity / 2 {
            return Ok(());
        }
        let mut new = self.object.resize(capacity)?;
        (room.is_stuck, room.capacity) = (true, room.capacity.min(new.capacity));
        let deadline = Deadline::after(self.device.clock(), TIMEOUT);
        deadline.wait_for("the end of a completion queue's resize", RESIZE_POLL, || {
            Ok(reader.try_to_move(&mut new.ring).then_some(()))
        })?;
        (room.is_stuck, room.capacity) = (false, new.capacity);
        self.object.resized();
        Ok(())
    }

    /// Makes sure that the ring has room for each of its QPs to fail. Any thread may call it.
    pub(super) fn keep_room_for_failures(&self) -> Result<()> {
        let (family, clock) = (self.device.info().family, self.device.clock());
        {
            let mut room = self.room.lock(clock);
            // The lock may be this very thread's, inside a `drain`. Then the ring can grow only
            // afterwards, so that is asked for early.
            let ahead = if self.is_locked() { room.qps / 2 } else { 0 };
            if family.cq_capacity_for(room.qps + ahead) <= room.capacity {
                return Ok(());
            }
            room.cannot_grow = None;
        }
        self.ask_to_grow();
        Deadline::after(clock, TIMEOUT).wait_for("a completion queue's growth", RESIZE_POLL, || {
            let room = self.room.lock(clock);
            if family.cq_capacity_for(room.qps) <= room.capacity {
                return Ok(Some(()));
            }
            room.cannot_grow.map_or(Ok(None), Err)
        })
    }

    /// Moves to a ring that has room for twice the QPs, or for as many as any ring has.
    pub(super) fn grow(&self, reader: &mut Reader) {
        let (info, mut room) = (self.device.info(), self.room.lock(self.device.clock()));
        let can_resize = info.features.contains(Features::CQ_RESIZE);
        let most = if can_resize { info.limits.cq_capacity } else { room.capacity };
        let capacity = info.family.cq_capacity_for(2 * room.qps).min(most).max(room.capacity);
        let outcome = self.move_ring(reader, &mut room, capacity);
        let fits = || Quantity::QpsPerCq.at_most(room.qps, info.family.qps_per_cq(room.capacity));
        room.cannot_grow = outcome.and_then(|()| fits()).err();
    }
}
