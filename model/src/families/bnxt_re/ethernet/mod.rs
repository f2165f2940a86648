//! The Ethernet side: its rings, and the requests and doorbells that manage them.

mod receive;
mod transmit;
mod vnic;

use super::layout::*;
use super::notifications::{Entry, Notifications, PHASE, Toggle};
use super::ring::Ring;
use super::setup::Resource;
use super::{Chip, Outcome, limits};
use crate::Rule;
use crate::function::table::Table;
use crate::function::{Function, require, violation};
use receive::Buffers;
use transmit::Transmitter;
use vnic::{Filter, Vnic};

/// A ring that reports frames.
struct Completions {
    ring: Ring,
    notification_ring: u32,
    handle: u64,
    armed: bool,
    toggle: Toggle,
}

impl Completions {
    fn notify_if_due(&mut self, function: &mut Function, notifications: &mut Notifications) {
        if self.armed && self.ring.waiting() > 0 {
            self.armed = false;
            notifications.notify(
                function,
                self.notification_ring,
                EntryKind::CQ,
                self.handle,
                self.toggle.advance(),
            );
        }
    }
}

pub(super) struct Ethernet {
    completions: Table<Completions>,
    transmitters: Table<Transmitter>,
    /// Receive and aggregation rings share their numbers.
    buffers: Table<Buffers>,
    vnics: Table<Vnic>,
    filters: Table<Filter>,
    rss_tables: Table<()>,
    /// A RoCE packet that finds no VNIC is no news: there has been one, or that has been reported.
    knows_roce: bool,
}

impl Default for Ethernet {
    fn default() -> Self {
        Self {
            completions: Table::of("completion ring", limits::COMPLETION_RINGS),
            transmitters: Table::of("transmit ring", limits::TRANSMIT_RINGS),
            buffers: Table::of("receive ring", limits::RECEIVE_RINGS),
            vnics: Table::of("VNIC", limits::VNICS),
            filters: Table::of("filter", limits::FILTERS),
            rss_tables: Table::of("RSS table", limits::RSS_TABLES),
            knows_roce: false,
        }
    }
}

impl Ethernet {
    /// How many objects there are.
    pub(super) fn len(&self) -> usize {
        let rings = self.completions.len() + self.transmitters.len() + self.buffers.len();
        rings + self.vnics.len() + self.filters.len() + self.rss_tables.len()
    }

    pub(super) fn has_frames(&self) -> bool {
        self.transmitters.values().any(Transmitter::has_frames)
    }

    pub(super) fn notifies(&self, ring: u32) -> bool {
        self.completions.values().any(|completions| completions.notification_ring == ring)
    }

    pub(super) fn counts_in(&self, context: u32) -> bool {
        self.transmitters.values().any(|ring| ring.statistics == context)
            || self.buffers.values().any(|ring| ring.statistics == context)
    }
}

impl Chip {
    pub(super) fn allocate_ethernet_ring(
        &mut self,
        request: &AllocateRing,
        mut ring: Ring,
    ) -> Outcome<u32> {
        use AllocateRing as A;
        let (kind, ethernet) = (request.get(A::KIND), &self.state.ethernet);
        let (resource, used) = match kind {
            RingKind::COMPLETION => (Resource::COMPLETION_RINGS, ethernet.completions.len()),
            RingKind::TRANSMIT => (Resource::TRANSMIT_RINGS, ethernet.transmitters.len()),
            RingKind::RECEIVE | RingKind::AGGREGATION => {
                (Resource::RECEIVE_RINGS, ethernet.buffers.len())
            }
            _ => return Err(violation!(self.function, BadParameter, "a ring of {kind:?}").into()),
        };
        self.check_reserved(&resource, used)?;
        let toggle = Toggle::new(self.is_p7());
        let (function, state) = (&mut self.function, &mut self.state);
        let (ethernet, statistics) = (&mut state.ethernet, request.get(A::STATISTICS));
        if kind == RingKind::COMPLETION {
            let named = request.get(A::HAS_NOTIFICATION_RING);
            require!(function, named, BadParameter, "a completion ring notifies no ring");
            let notification_ring = request.get(A::NOTIFICATION_RING).into();
            state.notifications.check(function, notification_ring)?;
            ring.check_blank(function, PHASE)?;
            let handle = request.get(A::HANDLE);
            let completions = Completions { ring, notification_ring, handle, armed: false, toggle };
            return Ok(ethernet.completions.insert(completions)?);
        }
        state.statistics.check(function, statistics, false)?;
        if kind == RingKind::TRANSMIT {
            let (completions, queue) =
                (request.get(A::COMPLETION_RING).into(), request.get(A::QUEUE));
            ethernet.completions.named(function, completions)?;
            require!(
                function,
                queue == u16::from(limits::PORT_QUEUE),
                BadParameter,
                "no queue {queue}"
            );
            return Ok(ethernet.transmitters.insert(Transmitter::new(
                ring,
                completions,
                statistics,
            ))?);
        }
        let serves = (kind == RingKind::AGGREGATION).then(|| request.get(A::RECEIVE_RING).into());
        if let Some(served) = serves {
            ethernet.buffers.named(function, served)?;
        }
        let padded = request.get(A::PAD_FRAMES);
        Ok(ethernet.buffers.insert(Buffers { ring, statistics, serves, padded })?)
    }

    pub(super) fn free_ethernet_ring(&mut self, kind: RingKind, id: u32) -> Outcome {
        let (function, ethernet) = (&mut self.function, &mut self.state.ethernet);
        match kind {
            RingKind::COMPLETION => {
                let used = ethernet.transmitters.values().any(|ring| ring.completions == id);
                require!(function, !used, ObjectInUse, "completion ring {id} still has users");
                ethernet.completions.remove(function, id)?;
            }
            RingKind::TRANSMIT => drop(ethernet.transmitters.remove(function, id)?),
            RingKind::RECEIVE | RingKind::AGGREGATION => {
                ethernet.buffers.remove(function, id)?;
            }
            _ => return Err(violation!(function, BadParameter, "a ring of {kind:?}").into()),
        }
        Ok(())
    }

    pub(super) fn ring_ethernet(&mut self, doorbell: Doorbell) -> Result<(), Rule> {
        let (function, state) = (&mut self.function, &mut self.state);
        let (kind, id) = (doorbell.get(Doorbell::KIND), doorbell.get(Doorbell::ID));
        let ring = match kind {
            DoorbellKind::SQ => &mut state.ethernet.transmitters.named(function, id)?.ring,
            // Linux's handler may still refill a ring that has just been freed.
            DoorbellKind::SRQ
                if !function.synchronous && state.ethernet.buffers.get(id).is_none() =>
            {
                return Ok(());
            }
            DoorbellKind::SRQ => &mut state.ethernet.buffers.named(function, id)?.ring,
            _ => {
                let completions = state.ethernet.completions.named(function, id)?;
                completions.ring.consume(function, doorbell)?;
                completions.armed |=
                    kind == DoorbellKind::CQ_ARM_ALL && completions.toggle.is_in(doorbell);
                completions.notify_if_due(function, &mut state.notifications);
                return Ok(());
            }
        };
        ring.produce(function, doorbell, ring.consumed)
    }

    /// Writes entries that belong together to a completion ring.
    fn complete_frames(&mut self, id: u32, entries: &mut [Entry]) -> Result<(), Rule> {
        let (function, state) = (&mut self.function, &mut self.state);
        let completions = state.ethernet.completions.named(function, id)?;
        let fits = completions.ring.room() >= entries.len() as u64;
        require!(function, fits, EventOverrun, "completion ring {id} is full");
        entries.iter_mut().try_for_each(|entry| completions.ring.push(function, entry, PHASE))?;
        completions.notify_if_due(function, &mut state.notifications);
        Ok(())
    }

    /// Reports the end of a request to the ring that it names, if any.
    pub(super) fn report_done(&mut self, request: RequestHeader) {
        let ring = request.get(RequestHeader::COMPLETION_RING);
        if ring != NONE {
            let done = RequestDone::ZERO
                .with(RequestDone::KIND, EntryKind::REQUEST_DONE)
                .with(RequestDone::SEQUENCE, request.get(RequestHeader::SEQUENCE));
            let _ = self.complete_frames(ring.into(), &mut [done.0]);
        }
    }
}
