//! Notification rings, which are the card's only source of interrupts, and the making of all rings.

use super::layout::*;
use super::pages::{Description, MIN_SHIFT, Pages};
use super::ring::Ring;
use super::setup::Resource;
use super::{Chip, Outcome, limits};
use crate::Rule;
use crate::function::table::Table;
use crate::function::{Function, require, violation};

pub(super) type Entry = [u8; RING_ENTRY_SIZE];
pub(super) const PHASE: usize = RingEntry::PHASE.offset();

/// On P7, a count of two bits that each notification carries. The card ignores an arming doorbell
/// that does not repeat the last one (Linux, `bnxt_qplib_service_nq` and `bnxt_qplib_ring_db`).
#[derive(Clone, Copy)]
pub(super) struct Toggle(Option<u8>);

impl Toggle {
    pub(super) fn new(is_p7: bool) -> Self {
        Self(is_p7.then_some(0))
    }

    pub(super) fn advance(&mut self) -> u8 {
        self.0 = self.0.map(|count| (count + 1) % 4);
        self.0.unwrap_or(0)
    }

    pub(super) fn is_in(self, doorbell: Doorbell) -> bool {
        self.0.is_none_or(|count| count == doorbell.get(Doorbell::TOGGLE))
    }
}

struct Queue {
    ring: Ring,
    /// None if it is polled.
    vector: Option<u16>,
    armed: bool,
}

impl Queue {
    /// The card has no interrupt pin: without MSI-X it stays silent.
    fn interrupt_if_due(&mut self, function: &mut Function) {
        if self.armed && self.ring.waiting() > 0 {
            self.armed = false;
            if let Some(vector) = self.vector.filter(|_| function.config.msix_enabled()) {
                function.interrupt(vector);
            }
        }
    }
}

pub(super) struct Notifications(Table<Queue>);

impl Default for Notifications {
    fn default() -> Self {
        Self(Table::of("notification ring", limits::VECTORS))
    }
}

impl Notifications {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn check(&mut self, function: &mut Function, id: u32) -> Result<(), Rule> {
        self.0.named(function, id).map(drop)
    }

    pub(super) fn post(&mut self, function: &mut Function, id: u32, mut entry: Entry) {
        let Some(queue) = self.0.get(id) else { return };
        if queue.ring.room() == 0 {
            violation!(function, EventOverrun, "notification ring {id} is full");
        } else if queue.ring.push(function, &mut entry, PHASE).is_ok() {
            queue.interrupt_if_due(function);
        }
    }

    /// Tells the driver that the queue which it knows as `handle` has something to report.
    pub(super) fn notify(
        &mut self,
        function: &mut Function,
        id: u32,
        kind: EntryKind,
        handle: u64,
        toggle: u8,
    ) {
        let entry = Notification::ZERO
            .with(Notification::KIND, kind)
            .with(Notification::TOGGLE, toggle)
            .with(Notification::SRQ_LIMIT, kind == EntryKind::SRQ)
            .with(Notification::HANDLE_LOW, handle as u32)
            .with(Notification::HANDLE_HIGH, (handle >> 32) as u32);
        self.post(function, id, entry.0);
    }

    pub(super) fn ring(&mut self, function: &mut Function, doorbell: Doorbell) -> Result<(), Rule> {
        let queue = self.0.named(function, doorbell.get(Doorbell::ID))?;
        let (ring, arms) = (&mut queue.ring, doorbell.get(Doorbell::KIND) == DoorbellKind::NQ_ARM);
        // Linux masks a ring without the lock of its handler, so that index can be an old one.
        let stale = ring.count_of(doorbell, ring.consumed, ring.produced).is_none();
        if arms || !stale || function.synchronous {
            ring.consume(function, doorbell)?;
        }
        queue.armed = arms;
        queue.interrupt_if_due(function);
        Ok(())
    }
}

/// The memory of a ring that a request describes.
fn ring_of(function: &mut Function, request: &AllocateRing) -> Result<Ring, Rule> {
    use AllocateRing as A;
    let (entries, address) = (request.get(A::ENTRIES), request.get(A::ADDRESS));
    let (levels, offset) = (request.get(A::LEVELS), request.get(A::FIRST_OFFSET));
    let sized = entries.is_power_of_two() && (2..=limits::MAX_RING_ENTRIES).contains(&entries);
    require!(
        function,
        sized && levels <= 1 && offset == 0,
        BadParameter,
        "a ring of {entries} entries, with {levels} levels and offset {offset}"
    );
    let shift = if levels == 0 { MIN_SHIFT } else { request.get(A::PAGE_SHIFT) };
    let listed =
        Pages::new(function, Description { address, levels, shift, list_shift: shift }, 0)?;
    let mut pages = if levels == 0 { Pages::contiguous(address) } else { listed.unmarked() };
    let last = pages.locate(function, u64::from(entries - 1) * RING_ENTRY_SIZE as u64)?;
    function.load::<RingEntry>(last)?;
    Ok(Ring::new(pages, entries, RING_ENTRY_SIZE))
}

impl Chip {
    pub(super) fn allocate_ring(&mut self, request: AllocateRing) -> Outcome<u32> {
        let mut ring = ring_of(&mut self.function, &request)?;
        if request.get(AllocateRing::KIND) != RingKind::NOTIFICATION {
            return self.allocate_ethernet_ring(&request, ring);
        }
        let (vector, mode) =
            (request.get(AllocateRing::VECTOR), request.get(AllocateRing::INTERRUPT_MODE));
        let used = self.state.notifications.len().max(vector.into());
        self.check_reserved(&Resource::VECTORS, used)?;
        let (function, queues) = (&mut self.function, &mut self.state.notifications.0);
        let known = [InterruptMode::MSIX, InterruptMode::POLLED].contains(&mode);
        require!(function, known, BadParameter, "a notification ring in {mode:?}");
        ring.check_blank(function, PHASE)?;
        let vector = (mode == InterruptMode::MSIX).then_some(vector);
        Ok(queues.insert(Queue { ring, vector, armed: false })?)
    }

    pub(super) fn free_ring(&mut self, request: FreeRing) -> Outcome {
        let (kind, id) = (request.get(FreeRing::KIND), request.get(FreeRing::RING).into());
        if kind != RingKind::NOTIFICATION {
            return self.free_ethernet_ring(kind, id);
        }
        let (function, state) = (&mut self.function, &mut self.state);
        let serves_commands = state.commands.event_ring() == Some(id);
        let used = state.ethernet.notifies(id)
            || state.roce.notifies(id)
            || (serves_commands && state.roce.is_running());
        require!(function, !used, ObjectInUse, "notification ring {id} still has users");
        state.notifications.0.remove(function, id)?;
        state.setup.event_ring.take_if(|ring| *ring == id);
        if serves_commands {
            state.commands = Default::default();
        }
        Ok(())
    }

    pub(super) fn report_link(&mut self, up: bool) {
        let setup = &self.state.setup;
        if let Some(ring) = setup.event_ring.filter(|_| setup.wants_link_events) {
            let event = AsyncEvent::ZERO
                .with(AsyncEvent::KIND, EntryKind::ASYNC_EVENT)
                .with(AsyncEvent::EVENT, AsyncEventKind::LINK_STATUS)
                .with(AsyncEvent::LINK_UP, up);
            self.state.notifications.post(&mut self.function, ring, event.0);
        }
    }
}
