//! What the poster and the poller of one work queue share.
//!
//! The poster fills a slot and stores its sequence number with `Release`, before the WQE goes live.
//! The poller reads a slot only when that number is the one it expects, and gives slots back by
//! storing the tail with `Release`.

use core::cell::Cell;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::backlog::{Chain, Parked};
use super::hold::Holds;
use super::signals::FailureState;
use super::{Shape, SharedSlots, Signals};
use crate::memory::{Allocator, Private};
use crate::sync::{Acquire, AtomicBool, AtomicU8, AtomicU32, Handoff, Relaxed, Release};
use crate::types::Summary;
use crate::{Mtu, Opcode, Psn, QpState, Qpn, Result};

/// The number of a queue's first request. Its low 16 bits are zero, as cards expect, and it is
/// close to the wrap so that any busy queue tests that.
pub(crate) const FIRST: u32 = 0u32.wrapping_sub(1 << 16);

/// The bit of a [mark](WorkQueue::mark) that says that the request asked for a completion.
pub(crate) const SIGNALED: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Send,
    Recv,
}

/// The private copy of a work request, which the card cannot overwrite.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PostedWr {
    pub summary: Summary,
    /// The buffer that it owns, at the safe level. The verbs know its type.
    pub buf: Option<NonNull<()>>,
}

// SAFETY: the buffer is owned, and is `Send`.
unsafe impl Send for PostedWr {}

#[derive(Debug)]
pub(super) struct Slot {
    /// The number of the request that was posted here last.
    pub sequence: AtomicU32,
    /// In an SRQ, the next slot of whichever list this one is on. For a send, its mark.
    pub link: AtomicU32,
    pub wr: Handoff<PostedWr>,
}

impl Slot {
    /// Itself, if request `sequence` has been posted here. Unless that is before the tail, the
    /// poster leaves the slot alone from then on.
    #[inline]
    pub fn holding(&self, sequence: u32) -> Option<&Self> {
        super::likely(self.sequence.load(Acquire) == sequence).then_some(self)
    }
}

/// A queue's slots, and room for each one's completion to wait in the backlog.
#[derive(Debug)]
pub(super) struct Slots {
    pub slots: Private<[Slot]>,
    pub parked: Private<[MaybeUninit<Parked>]>,
}

impl Slots {
    /// `numbers` gives each slot's first `sequence` and `link`.
    pub fn new(
        allocator: Allocator,
        count: u32,
        numbers: fn(u32, u32) -> [u32; 2],
    ) -> Result<Self> {
        let slots = allocator.slice(count as usize, |index| {
            let [sequence, link] = numbers(index as u32, count).map(AtomicU32::new);
            let wr = PostedWr { summary: Summary::new(0, 0, Opcode::Recv), buf: None };
            Slot { sequence, link, wr: Handoff::new(wr) }
        })?;
        Ok(Self { slots, parked: allocator.slice(count as usize, |_| MaybeUninit::uninit())? })
    }
}

/// All that a poll reads or writes is in its first cache line. Only the poller touches the cells.
#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct WorkQueue {
    /// The oldest request that has not been matched with a CQE, or flushed.
    pub(super) matched: Cell<u32>,
    /// The oldest request whose slot the poster may not reuse. It follows `matched` once the CQEs
    /// have been given back to the card, and the completions to the program.
    pub(super) tail: AtomicU32,
    /// One less than the least power of two that holds the depth.
    pub mask: u32,
    pub qpn: Qpn,
    first_slot: NonNull<Slot>,
    /// While a poll has yet to move its tail, the next such queue.
    pub(super) next_matched: Cell<Option<NonNull<Self>>>,
    /// Where its receives come from, if not from its own slots. Its owner keeps them alive.
    shared: Option<NonNull<SharedSlots>>,
    /// What its CQEs carry to name it.
    pub key: u32,
    pub side: Side,
    pub is_datagram: bool,
    /// Whether all its requests are flushed in software, so that the card's CQEs no longer count.
    pub(super) is_flushed: Cell<bool>,
    /// Whether any of its requests has ever had a [hold](super::Hold).
    pub(super) has_holds: AtomicBool,
    /// That of its own ring, or of the SRQ that it receives from.
    pub shape: Shape,

    pub depth: u32,
    own: Slots,
    /// The state that the QP was last put in.
    state: AtomicU8,
    /// The first PSN of its packets, and the code of its MTU.
    connection: (AtomicU32, AtomicU8),
    pub(super) backlog: Chain,
    pub(super) failure: FailureState,
    pub(super) holds: Holds,
}

// SAFETY: only the poller touches the cells, and `shared` points to a value that is `Sync`.
unsafe impl Send for WorkQueue {}
// SAFETY: as above.
unsafe impl Sync for WorkQueue {}

impl WorkQueue {
    /// # Safety
    ///
    /// `signals` are those of the CQ that it completes on. They and `shared` outlive the queue.
    pub unsafe fn new(
        allocator: Allocator,
        (key, qpn, side): (u32, Qpn, Side),
        depth: u32,
        shared: Option<&SharedSlots>,
        signals: &Signals,
    ) -> Result<Self> {
        let count = depth.next_power_of_two();
        let own = Slots::new(allocator, count + 1, |index, all| [Self::unused(index, all - 1), 0])?;
        Ok(Self {
            matched: Cell::new(FIRST),
            tail: AtomicU32::new(FIRST),
            mask: count - 1,
            qpn,
            first_slot: Private::as_ptr(&own.slots).cast(),
            next_matched: Cell::new(None),
            shared: shared.map(NonNull::from),
            key,
            side,
            is_datagram: false,
            is_flushed: Cell::new(false),
            has_holds: AtomicBool::new(false),
            shape: Shape::NONE,
            depth,
            own,
            state: AtomicU8::new(QpState::Reset as u8),
            connection: (AtomicU32::new(0), AtomicU8::new(0)),
            backlog: Chain::new(),
            failure: FailureState::new(signals),
            holds: Holds::none(),
        })
    }

    /// The number that a slot would have had, one pass before the first. For the slot after the
    /// last that is `FIRST`, which no poll expects there before the poster has changed it.
    fn unused(index: u32, count: u32) -> u32 {
        FIRST.wrapping_sub(count).wrapping_add(index)
    }

    /// The oldest request that has had no CQE. Only the poller asks.
    #[inline]
    pub fn oldest(&self) -> u32 {
        self.matched.get()
    }

    /// The oldest request whose slot the poster may not reuse.
    pub fn tail(&self) -> u32 {
        self.tail.load(Acquire)
    }

    #[inline]
    pub(super) fn shared(&self) -> Option<&SharedSlots> {
        // SAFETY: `new`'s caller keeps it alive.
        self.shared.map(|shared| unsafe { shared.as_ref() })
    }

    /// The slots that its requests are in.
    pub(super) fn slots(&self) -> &Slots {
        self.shared().map_or(&self.own, |shared| &shared.slots)
    }

    /// Where a request's slot lies, as a pointer that may be advanced up to the one after the last.
    #[inline]
    pub(super) fn slot(&self, sequence: u32) -> NonNull<Slot> {
        // SAFETY: the mask is less than the number of slots.
        unsafe { self.first_slot.add((sequence & self.mask) as usize) }
    }

    /// Gives the slot after the last a number that is far from `head`. A poll that steps from slot
    /// to slot then stops there, with no test for the wrap. The poster calls this in every pass.
    pub(super) fn fence_slots(&self, head: u32) {
        self.own.slots.last().inspect(|end| end.sequence.store(head ^ 1 << 31, Relaxed));
    }

    /// The slot of request `sequence`, if that has been posted.
    #[inline]
    pub(super) fn posted(&self, sequence: u32) -> Option<&Slot> {
        // SAFETY: the slots live as long as the queue.
        unsafe { self.slot(sequence).as_ref() }.holding(sequence)
    }

    /// What the send ring [marked](super::Ring::mark) request `sequence` with, if that has been posted.
    #[inline]
    pub fn mark(&self, sequence: u32) -> Option<u32> {
        self.posted(sequence).map(|slot| slot.link.load(Relaxed))
    }

    /// Marks each slot by its index, for a ring whose marks are the same on every pass.
    pub fn set_marks(&self, mark: impl Fn(u32) -> u32) {
        (0..).zip(&*self.own.slots).for_each(|(index, slot)| slot.link.store(mark(index), Relaxed));
    }

    /// Starts again from the first request.
    ///
    /// # Safety
    ///
    /// The caller is the poller, and has taken all the queue's completions. Nothing posts.
    pub unsafe fn reset(&self) {
        for (index, slot) in (0..).zip(&*self.own.slots) {
            slot.sequence.store(Self::unused(index, self.mask + 1), Relaxed);
        }
        self.failure.reset();
        self.is_flushed.set(false);
        self.matched.set(FIRST);
        self.tail.store(FIRST, Release);
    }

    pub fn state(&self) -> QpState {
        QpState::ALL
            .get(usize::from(self.state.load(Acquire)))
            .map_or(QpState::Error, |&state| state)
    }

    pub fn set_state(&self, state: QpState) {
        self.state.store(state as u8, Release);
    }

    /// What [`set_connection`](Self::set_connection) gave before the state that was read last.
    pub fn connection(&self) -> (Psn, Mtu) {
        let (psn, mtu) = &self.connection;
        (Psn(psn.load(Relaxed)), Mtu::from_code(mtu.load(Relaxed)).unwrap_or(Mtu::B256))
    }

    pub fn set_connection(&self, first: Psn, mtu: Option<Mtu>) {
        self.connection.0.store(first.0, Relaxed);
        self.connection.1.store(mtu.map_or(0, Mtu::code), Relaxed);
    }
}
