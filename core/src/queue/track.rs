//! What the poster and the poller of one work queue share.
//!
//! The poster fills a slot and stores its sequence number with `Release`, before the request goes
//! live. The poller reads a slot only when that number is the one it expects, and gives slots back
//! by storing the tail with `Release`.

use core::ptr::NonNull;

use super::SharedSlots;
use super::flush::Debt;
use super::gate::Gate;
use super::hold::Holds;
use crate::memory::{Allocator, Private};
use crate::sync::{Acquire, AtomicU8, AtomicU32, Handoff, Relaxed, Release};
use crate::verbs::Header;
use crate::verbs::completion::Summary;
use crate::{Buf, Mtu, Opcode, Psn, QpState, Qpn, Result};

/// The number of a queue's first request. Its low 16 bits are zero, as cards expect, and it is
/// close to the wrap so that any busy queue tests that.
pub(crate) const FIRST: u32 = 0u32.wrapping_sub(1 << 16);

/// The bit of a [mark](Track::mark) that says that the request asked for a completion.
pub(crate) const SIGNALED: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Send,
    Recv,
}

/// Where a ring's entries lie, for a card whose completions name a request by its offset.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(feature = "mthca"), allow(dead_code))]
pub(crate) struct Shape {
    /// The first entry. The ring lives for as long as its track is in a table.
    pub start: Option<NonNull<u8>>,
    /// The offset by which the card names it.
    pub offset: u32,
    pub log_stride: u32,
}

// SAFETY: the pointer is only a description; every access through it is `unsafe` on its own.
unsafe impl Send for Shape {}
// SAFETY: as above.
unsafe impl Sync for Shape {}

/// The private copy of what a request was.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Note {
    pub summary: Summary,
    /// The buffer that the request owns, at the safe level.
    pub buf: Option<NonNull<Header>>,
}

impl Note {
    /// Returns its buffer to the pool.
    ///
    /// # Safety
    ///
    /// The request has left its slot for good, and the card is done with it.
    pub unsafe fn discard(self) {
        // SAFETY: the caller's duty is the same.
        drop(self.buf.map(|header| unsafe { Buf::from_raw(header) }));
    }
}

// SAFETY: the buffer is owned, and `Buf` is `Send`.
unsafe impl Send for Note {}

#[derive(Debug)]
pub(crate) struct Slot {
    /// The number of the request that was posted here last.
    pub(super) sequence: AtomicU32,
    /// For a shared queue: the next slot in whichever list this one is on. For a send: its mark.
    pub(super) link: AtomicU32,
    pub(super) note: Handoff<Note>,
}

impl Slot {
    pub(super) fn new(sequence: u32, link: u32) -> Self {
        let note = Handoff::new(Note { summary: Summary::new(0, 0, Opcode::Recv), buf: None });
        Self { sequence: AtomicU32::new(sequence), link: AtomicU32::new(link), note }
    }
}

#[derive(Debug)]
pub(crate) struct Track {
    /// What its completions carry to name it.
    pub key: u32,
    pub qpn: Qpn,
    pub side: Side,
    pub depth: u32,
    /// The oldest request that is outstanding. Only the poller writes it.
    pub(super) tail: AtomicU32,
    pub(super) mask: u32,
    slots: Private<[Slot]>,
    /// Where its receives come from, if not from `slots`. Its owner keeps them alive.
    shared: Option<NonNull<SharedSlots>>,
    /// The state that the queue pair was last put in.
    state: AtomicU8,
    /// The first sequence number of its packets, and the code of its MTU.
    connection: (AtomicU32, AtomicU8),
    /// From a send ring's [`hint`](super::Sends::hint).
    pub hint: u32,
    /// That of its own ring, or of the shared one that it receives from.
    pub shape: Shape,
    pub(super) debt: Debt,
    pub(super) gate: Gate,
    pub(super) holds: Holds,
}

// SAFETY: `shared` points to a value that is `Sync`.
unsafe impl Send for Track {}
// SAFETY: as above.
unsafe impl Sync for Track {}

impl Track {
    pub fn new(allocator: Allocator, key: u32, qpn: Qpn, side: Side, depth: u32) -> Result<Self> {
        let count = depth.next_power_of_two();
        let slots =
            allocator.slice(count as usize, |index| Slot::new(Self::unused(index, count), 0))?;
        let (tail, state) = (AtomicU32::new(FIRST), AtomicU8::new(QpState::Reset as u8));
        let (mask, connection) = (count - 1, (AtomicU32::new(0), AtomicU8::new(0)));
        let (shared, hint, debt) = (None, 0, Debt::none());
        Ok(Self {
            key,
            qpn,
            side,
            depth,
            tail,
            mask,
            slots,
            shared,
            state,
            connection,
            hint,
            shape: Shape::default(),
            debt,
            gate: Gate::new(),
            holds: Holds::none(),
        })
    }

    /// Gives it its ring's shape. Each send of a ring that has one is marked with its offset.
    pub fn set_shape(&mut self, shape: Shape) {
        self.shape = shape;
        if cfg!(feature = "mthca") && shape.start.is_some() {
            for (index, slot) in (0..).zip(self.slots.iter()) {
                slot.link.store(shape.offset + (index << shape.log_stride), Relaxed);
            }
        }
    }

    /// Makes its receives come from a shared queue.
    ///
    /// # Safety
    ///
    /// `shared` stays in place for as long as the track is in a table.
    pub unsafe fn sharing(self, shared: &SharedSlots) -> Self {
        Self { shared: Some(shared.into()), ..self }
    }

    /// One less than the number of slots, which is the least power of two that holds the depth.
    #[cfg(feature = "mthca")]
    #[inline]
    pub fn mask(&self) -> u32 {
        self.mask
    }

    /// The number of the oldest outstanding request. Only the poller asks.
    #[cfg(feature = "mthca")]
    pub fn oldest(&self) -> u32 {
        self.tail.load(Relaxed)
    }

    /// The number that a slot would have had, one pass before the first.
    fn unused(index: usize, count: u32) -> u32 {
        FIRST.wrapping_sub(count).wrapping_add(index as u32)
    }

    #[inline]
    pub(super) fn shared(&self) -> Option<&SharedSlots> {
        // SAFETY: `sharing`'s caller keeps it alive.
        self.shared.map(|shared| unsafe { shared.as_ref() })
    }

    #[inline]
    pub(super) fn slot(&self, sequence: u32) -> &Slot {
        // SAFETY: the mask is one less than the number of slots.
        unsafe { self.slots.get_unchecked((sequence & self.mask) as usize) }
    }

    /// Where a slot lies, as a pointer that may be advanced up to the end of them all.
    #[inline]
    pub(super) fn cursor(&self, sequence: u32) -> NonNull<Slot> {
        // SAFETY: as in `slot`.
        unsafe { Private::as_ptr(&self.slots).cast::<Slot>().add((sequence & self.mask) as usize) }
    }

    /// The note of request `sequence`, if that has been posted.
    ///
    /// # Safety
    ///
    /// The caller is the poller, and `sequence` is not before the tail.
    #[inline]
    pub(super) unsafe fn posted(&self, sequence: u32) -> Option<Note> {
        let slot = self.slot(sequence);
        // SAFETY: the poster wrote the note before the number, and leaves it until the tail passes.
        (slot.sequence.load(Acquire) == sequence).then(|| unsafe { slot.note.with(|note| *note) })
    }

    /// What the send ring [marked](super::Sends::mark) request `sequence` with, if that has been
    /// posted.
    #[inline]
    pub fn mark(&self, sequence: u32) -> Option<u32> {
        let slot = self.slot(sequence);
        (slot.sequence.load(Acquire) == sequence).then(|| slot.link.load(Relaxed))
    }

    /// Takes the oldest outstanding request, which the card will never complete.
    ///
    /// # Safety
    ///
    /// The caller is the poller, or there is none any more, and the card has stopped.
    pub unsafe fn abandon(&self) -> Option<Note> {
        let tail = self.tail.load(Relaxed);
        // SAFETY: the caller's duty covers it.
        unsafe { self.posted(tail).inspect(|_| self.advance(tail, tail.wrapping_add(1), false)) }
    }

    /// Starts again from the first request. None is outstanding, and nothing posts or polls.
    pub fn reset(&self) {
        for (index, slot) in self.slots.iter().enumerate() {
            slot.sequence.store(Self::unused(index, self.mask + 1), Relaxed);
        }
        self.gate.reset();
        self.tail.store(FIRST, Release);
    }

    pub fn state(&self) -> QpState {
        QpState::ALL
            .get(usize::from(self.state.load(Acquire)))
            .map_or(QpState::Error, |&state| state)
    }

    /// What [`set_connection`](Self::set_connection) gave before the state that was read last.
    pub(super) fn connection(&self) -> (Psn, Mtu) {
        let (psn, mtu) = &self.connection;
        (Psn(psn.load(Relaxed)), Mtu::from_code(mtu.load(Relaxed)).unwrap_or(Mtu::B256))
    }

    pub fn set_connection(&self, first: Psn, mtu: Option<Mtu>) {
        self.connection.0.store(first.0, Relaxed);
        self.connection.1.store(mtu.map_or(0, Mtu::code), Relaxed);
    }

    pub fn set_state(&self, state: QpState) {
        self.state.store(state as u8, Release);
    }
}
