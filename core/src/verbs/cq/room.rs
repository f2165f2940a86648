//! The room that a completion queue keeps for each queue that completes on it.

use core::cell::Cell;

use super::{CqCore, CqHandle};
use crate::backend::{Counted, List};
use crate::families::Quirks;
use crate::{Error, Level, Result};

/// A shared receive queue needs its room once, however many of its queue pairs complete here.
#[derive(Debug)]
struct Sharers {
    queue: usize,
    count: Cell<u32>,
}

#[derive(Debug)]
pub(super) struct Room {
    pub capacity: u32,
    pub reserved: u32,
    /// How many queue pairs use it.
    pub qps: u32,
    /// The card was told to move to a new ring, and did not.
    pub is_stuck: bool,
    /// Why the last try to grow did not make room for its queue pairs.
    pub cannot_grow: Option<Error>,
    shared: List<Sharers>,
}

impl Room {
    pub fn new(capacity: u32) -> Self {
        Self {
            capacity,
            reserved: 0,
            qps: 0,
            is_stuck: false,
            cannot_grow: None,
            shared: List::default(),
        }
    }

    fn sharers(&self, queue: Option<usize>) -> Option<&Cell<u32>> {
        self.shared
            .iter()
            .find(|sharers| Some(sharers.queue) == queue)
            .map(|sharers| &sharers.count)
    }
}

/// A work queue's hold on its completion queue, and on its room there.
#[derive(Debug)]
pub(in crate::verbs) struct Reservation {
    entries: u32,
    shared: Option<usize>,
    qps: u32,
    pub cq: Counted<CqCore>,
}

impl Reservation {
    /// Reserves `depth` entries; for a shared queue, under its identity. `is_new_qp` counts one more
    /// queue pair too. A raw queue reserves no entries.
    pub fn new<L: Level>(
        cq: &CqHandle<L>,
        depth: u32,
        shared: Option<usize>,
        is_new_qp: bool,
    ) -> Result<Self> {
        let (needed, shared) = if L::SAFE { (depth, shared) } else { (0, None) };
        let mut room = cq.core.room.lock(cq.device().clock());
        if let Some(count) = room.sharers(shared) {
            count.update(|count| count + 1);
        } else {
            let free = room.capacity.saturating_sub(room.reserved);
            if needed > free {
                return Err(Error::NoRoom { needed, free });
            }
            if let Some(queue) = shared {
                room.shared
                    .push(cq.device().services().private, Sharers { queue, count: Cell::new(1) })?;
            }
            room.reserved += needed;
        }
        room.qps += u32::from(is_new_qp);
        drop(room);
        let this = Self { entries: needed, shared, qps: is_new_qp.into(), cq: cq.core.clone() };
        if Quirks::ANY.has_terminal_cqes && is_new_qp {
            this.cq.keep_room_for_failures()?;
        }
        Ok(this)
    }

    /// The identity of the completion queue, as its poller has it.
    pub fn owner(&self) -> usize {
        Counted::identity(&self.cq)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut room = self.cq.room.lock(self.cq.device.clock());
        room.qps -= self.qps;
        if let Some(count) = room.sharers(self.shared).filter(|count| count.get() > 1) {
            return count.update(|count| count - 1);
        }
        room.shared.remove(|sharers| Some(sharers.queue) == self.shared);
        room.reserved -= self.entries;
    }
}
