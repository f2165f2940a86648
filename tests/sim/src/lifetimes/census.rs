//! Counting the numbers and buffers that are free, by taking them all.

use bareverbs::raw::Raw;
use bareverbs::{Access, Cq, Device, Pd, QpConfig, Reliable, Result};

use super::Server;
use crate::faults::Wrecked;
use crate::memory::Memory;
use crate::{queues, say};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Qp,
    Cq,
    Srq,
    Key,
    Pd,
}

pub const KINDS: [Kind; 5] = [Kind::Qp, Kind::Cq, Kind::Srq, Kind::Key, Kind::Pd];

/// A card may round a profile's figures up, and counting thousands of objects would be slow.
const MOST: usize = 128;

pub struct Census {
    /// How many objects of each kind could be created at the start.
    room: [usize; KINDS.len()],
    cq: Cq<Raw>,
    pd: Pd,
}

fn count<T>(create: impl Fn() -> Result<T>) -> usize {
    Vec::from_iter((0..MOST).map_while(|_| create().ok())).len()
}

impl Census {
    pub fn new(device: &Device) -> Self {
        let (cq, pd) = (device.create_raw_cq(1).unwrap(), device.create_pd().unwrap());
        let mut census = Self { room: [0; _], cq, pd };
        census.room = KINDS.map(|kind| census.free(kind));
        census
    }

    fn free(&mut self, kind: Kind) -> usize {
        let Self { cq, pd, .. } = &*self;
        let free = match kind {
            Kind::Qp => count(|| pd.create_qp(cq, cq, QpConfig::reliable().depth(1))),
            Kind::Cq => count(|| pd.device().create_cq(1)),
            Kind::Srq => count(|| pd.create_srq::<Reliable>(1)),
            Kind::Key => count(|| pd.allocate(1, Access::empty())),
            Kind::Pd => count(|| pd.device().create_pd()),
        };
        assert!(self.cq.poll().unwrap().is_none());
        free
    }

    /// All numbers of a kind are free, but for those of `alive` objects. It returns how many are.
    pub fn check(&mut self, kind: Kind, alive: usize) -> usize {
        let (free, room) = (self.free(kind), self.room[kind as usize]);
        assert!(free + alive >= room, "{kind:?} numbers are lost: {free} + {alive} of {room}");
        free
    }
}

impl<L: Memory> Server<'_, L> {
    pub(super) fn take_census(&mut self) -> Result<(), Wrecked> {
        let kind = KINDS[self.random.usize(..KINDS.len())];
        say!(self, "count the buffers, and the numbers for {kind:?}");
        self.stock.assert_none_lost();
        let domains = self.srqs.values().filter(|srq| srq.kind == queues::Kind::Xrc).count();
        let alive = match kind {
            Kind::Qp => self.links.len(),
            // Each XRC domain takes a CQ.
            Kind::Cq => self.cqs.len() + domains,
            Kind::Srq => self.srqs.len(),
            // The buffers are a region too, and memory that windows may be bound to is two.
            Kind::Key => 2 * self.keys.regions.len() + self.keys.windows.len() + 1,
            Kind::Pd => 1,
        };
        let free = self.census.check(kind, alive) as u64;
        self.keys.issued += if kind == Kind::Key { free } else { 0 };
        self.counts.add("control verbs", 2 * free);
        self.counts.add("censuses", 1);
        Ok(())
    }
}
