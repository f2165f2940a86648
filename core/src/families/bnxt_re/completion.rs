//! The completion queue. An entry is valid when its phase bit is that of the pass: set on the first.
//!
//! The card learns what has been consumed only from a doorbell. So the ring is larger than the
//! queue's capacity, and the doorbell rings only when half that slack is used up.
//! The other half is for the entry that each failed queue pair ends with, which no request pays for.
//! `verbs/cq/resize.rs` grows the queue as queue pairs join it.

use core::ptr::NonNull;

use super::bell::Bell;
use super::entry::{Entry, PHASE, VERDICT};
use super::layout::{Cqe, CqeKind, CqeTrailer, DoorbellKind};
use super::queues::{CqBuffer, CqStart};
use crate::hal::barrier;
use crate::memory::Doorbell;
use crate::queue;
use crate::sync::Deadline;
use crate::{Error, Notify, Result};

#[derive(Debug)]
pub struct CompletionRing {
    /// The oldest entry.
    next: NonNull<u8>,
    /// The phase bit that makes it valid.
    phase: u32,
    /// The entry after which the ring wraps or the doorbell is due.
    stop: NonNull<u8>,
    /// How many entries after that one are consumed before the doorbell is due.
    credit: u32,
    /// How many are consumed from one doorbell to the next.
    period: u32,
    /// Whether the oldest entries came from the last ring. They lie at the end, before the card's first.
    is_behind: bool,
    /// The doorbell of this pass.
    bell: Bell,
    doorbell: Doorbell,
    toggle: Option<NonNull<u32>>,
    first: NonNull<u8>,
    entries: u32,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl Send for CompletionRing {}
// SAFETY: a shared ring only reads that memory.
unsafe impl Sync for CompletionRing {}

impl CompletionRing {
    /// # Safety
    ///
    /// The buffer, the toggle and the doorbell outlive the value, and the start is inside the ring.
    pub(super) unsafe fn new(
        cqn: u32,
        buffer: &CqBuffer,
        start: CqStart,
        doorbell: Doorbell,
    ) -> Self {
        let (first, entries) = (buffer.buffer.cpu(), buffer.entries);
        let mut ring = Self {
            next: first,
            phase: if start.phase { PHASE } else { 0 },
            stop: first,
            credit: 0,
            period: ((entries - 1 - buffer.capacity) / 2).max(1),
            is_behind: false,
            bell: Bell::new(DoorbellKind::CQ, cqn),
            doorbell,
            toggle: start.toggle,
            first,
            entries,
        };
        ring.seek(start.index, ring.period);
        ring
    }

    fn entry(&self, index: u32) -> NonNull<u8> {
        // SAFETY: every caller keeps inside the ring.
        unsafe { self.first.add(index as usize * Cqe::SIZE) }
    }

    fn index(&self) -> u32 {
        ((self.next.addr().get() - self.first.addr().get()) / Cqe::SIZE) as u32
    }

    /// Goes to `index`, from where the doorbell is due after `credit` entries.
    fn seek(&mut self, index: u32, credit: u32) {
        let run = credit.min(self.entries - index);
        (self.next, self.stop) = (self.entry(index), self.entry(index + run - 1));
        self.credit = credit - run;
    }

    /// The index of the entry `ahead` after the oldest, and whether it is on the next pass.
    fn place(&self, ahead: u32) -> (u32, bool) {
        let index = self.index() + ahead;
        index.checked_sub(self.entries).map_or((index, false), |index| (index, true))
    }

    /// The doorbell that says that all before the entry `ahead` after the oldest are consumed.
    fn bell_at(&self, ahead: u32) -> Bell {
        match (self.place(ahead), self.is_behind) {
            ((index, false), false) | ((index, true), true) => self.bell.at(index),
            ((index, true), false) => self.bell.wrapped(index),
            ((_, false), true) => self.bell.at(0),
        }
    }

    fn ring(&self, bell: Bell) {
        barrier::before_release();
        // SAFETY: the doorbell is this queue's, and starts no DMA but to its ring.
        unsafe { bell.ring(&self.doorbell) }
    }

    /// Consumes the entry at the stop.
    #[cold]
    #[inline(never)]
    fn pass_stop(&mut self) {
        let ((index, wraps), bell, is_due) = (self.place(1), self.bell_at(1), self.credit == 0);
        if wraps {
            (self.phase, self.bell, self.is_behind) = (self.phase ^ PHASE, bell, false);
        }
        self.seek(index, if is_due { self.period } else { self.credit });
        if is_due {
            self.ring(bell);
        }
    }

    /// Makes the entry `ahead` after the oldest a copy of `entry`.
    fn overwrite(&mut self, ahead: u32, entry: Entry) {
        let (index, wraps) = self.place(ahead);
        let verdict = entry.verdict | self.phase ^ if wraps { PHASE } else { 0 };
        // SAFETY: both are entries that the card has finished with, or has room without.
        unsafe {
            let to = self.entry(index);
            to.copy_from_nonoverlapping(entry.at, Cqe::SIZE);
            to.add(VERDICT).cast().write(verdict.to_le());
        }
    }
}

impl queue::Completes for CompletionRing {
    type Entry = Entry;

    #[inline]
    fn peek(&self) -> Option<Entry> {
        // SAFETY: it is an entry of this ring.
        unsafe { Entry::valid(self.next, self.phase) }
    }

    #[inline]
    fn consumes_quickly(&self) -> bool {
        self.next != self.stop
    }

    #[inline]
    fn consume(&mut self) {
        if !self.consumes_quickly() {
            return self.pass_stop();
        }
        // SAFETY: it is not the last entry.
        self.next = unsafe { self.next.add(Cqe::SIZE) };
    }

    /// It leaves the entry at the stop to [`consume`](Self::consume).
    #[inline]
    fn row(&self, most: u32) -> impl Iterator<Item = Entry> {
        let Self { next, phase, .. } = *self;
        let until_stop = (self.stop.addr().get() - next.addr().get()) / Cqe::SIZE;
        // SAFETY: those are entries of this ring.
        let entry = move |ahead| unsafe { Entry::valid(next.add(ahead * Cqe::SIZE), phase) };
        (0..until_stop.min(most as usize)).map_while(entry)
    }

    #[inline]
    fn consume_row(&mut self, count: u32) {
        // SAFETY: the row ends before the stop.
        self.next = unsafe { self.next.add(count as usize * Cqe::SIZE) };
    }

    fn peek_at(&self, ahead: u32) -> Option<Entry> {
        let (index, wraps) = (ahead < self.entries).then(|| self.place(ahead))?;
        // SAFETY: it is an entry of this ring.
        unsafe { Entry::valid(self.entry(index), self.phase ^ if wraps { PHASE } else { 0 }) }
    }

    fn shift(&mut self, from: u32, to: u32) {
        if let Some(entry) = self.peek_at(from).filter(|_| to < self.entries) {
            self.overwrite(to, entry);
        }
    }

    fn arm(&mut self, notify: Notify) {
        let kind = match notify {
            Notify::Any => DoorbellKind::CQ_ARM_ALL,
            Notify::Solicited => DoorbellKind::CQ_ARM_SOLICITED,
        };
        // SAFETY: the toggle outlives the ring.
        let toggle = self.toggle.map_or(0, |toggle| unsafe { toggle.read_volatile() });
        self.ring(self.bell_at(0).of_kind(kind, toggle as u8));
    }

    /// Whoever takes the card's notification has let it send the next.
    fn count_events(&mut self, _events: u32) {}

    /// The card ends the old ring with a cut-off entry, and starts the new one from its beginning.
    /// The entries that have not been polled go to its end, as if of a pass before the first.
    fn move_to(&mut self, mut new: Self, deadline: Deadline<'_>) -> Result<()> {
        let (pending, cutoff) = deadline.wait_for(
            "the end of a completion queue's resize",
            queue::RESIZE_POLL,
            || {
                let mut entries = (0..).map_while(|ahead| Some((ahead, self.peek_at(ahead)?)));
                Ok(entries.find(|(_, entry)| entry.kind() == CqeKind::CUTOFF))
            },
        )?;
        if pending >= new.entries {
            return Err(Error::CqOverrun);
        }
        // The card drops a doorbell that goes back within one pass, and a resize is no excuse.
        let last = self.bell_at(pending);
        new.bell = if last.index() == 0 { last } else { last.wrapped(0) };
        if pending != 0 {
            (new.phase, new.is_behind) = (0, true);
            new.seek(new.entries - pending, new.period + pending);
        }
        for (ahead, entry) in (0..pending).filter_map(|ahead| Some((ahead, self.peek_at(ahead)?))) {
            new.overwrite(ahead, entry);
        }
        new.ring(
            new.bell.of_kind(DoorbellKind::CQ_CUTOFF_ACK, cutoff.says(CqeTrailer::RESIZE_TOGGLE)),
        );
        *self = new;
        Ok(())
    }
}
