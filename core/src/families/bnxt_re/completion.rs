//! The CQ. A CQE is valid when its phase bit is that of the pass: set on the first.
//!
//! The card learns what has been consumed only from a doorbell. So the ring is larger than the
//! queue's capacity, and the doorbell rings only when half that slack is used up.
//! The other half is for the entry that each failed queue pair ends with, which no request pays for.
//! `verbs/cq/resize.rs` grows the queue as queue pairs join it.

use core::ptr::NonNull;

use super::bell::Bell;
use super::cqe::{Entry, OWNER_OPCODE, PHASE};
use super::layout::{Cqe, CqeKind, CqeTrailer, DoorbellKind};
use super::queues::{CqBuffer, CqStart};
use crate::Notify;
use crate::hal::barrier;
use crate::memory::Doorbell;
use crate::queue::{self, CqCursor, likely};

#[derive(Debug)]
#[repr(C)]
pub struct CompletionRing {
    /// At the oldest CQE.
    cursor: CqCursor,
    /// Where a cursor is when the ring wraps or the doorbell is due.
    stop: usize,
    /// How many CQEs after that are consumed before the doorbell is due.
    credit: u32,
    /// How many are consumed from one doorbell to the next.
    period: u32,
    /// The doorbell of this pass.
    bell: Bell,
    doorbell: Doorbell,
    toggle: Option<NonNull<u32>>,
    /// Where a cursor is at the first CQE.
    first: NonNull<u32>,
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
        // SAFETY: it is inside the ring.
        let (first, entries) =
            (unsafe { buffer.buffer.cpu().add(OWNER_OPCODE).cast() }, buffer.entries);
        let mask = PHASE.to_le();
        let mut ring = Self {
            cursor: CqCursor { word: first, empty: if start.phase { 0 } else { mask }, mask },
            stop: 0,
            credit: 0,
            period: ((entries - 1 - buffer.capacity) / 2).max(1),
            bell: Bell::new(DoorbellKind::CQ, cqn),
            doorbell,
            toggle: start.toggle,
            first,
            entries,
        };
        ring.seek(start.index, ring.period);
        ring
    }

    fn index(&self) -> u32 {
        (self.cursor.word.addr().get().wrapping_sub(self.first.addr().get()) / Cqe::SIZE) as u32
    }

    /// Goes to `index`, from where the doorbell is due after `credit` CQEs.
    fn seek(&mut self, index: u32, credit: u32) {
        let run = credit.min(self.entries - index);
        // SAFETY: every caller keeps inside the ring.
        self.cursor.word = unsafe { self.first.byte_add(index as usize * Cqe::SIZE) };
        self.stop = self.cursor.word.addr().get().wrapping_add(run as usize * Cqe::SIZE);
        self.credit = credit - run;
    }

    fn ring(&self, bell: Bell) {
        barrier::before_release();
        // SAFETY: the doorbell is this queue's, and starts no DMA but to its ring.
        unsafe { bell.ring(&self.doorbell) }
    }

    #[cold]
    #[inline(never)]
    fn leave_stop(&mut self) {
        let (mut index, is_due) = (self.index(), self.credit == 0);
        if index == self.entries {
            (index, self.bell) = (0, self.bell.wrapped(0));
            self.cursor.empty ^= self.cursor.mask;
        }
        self.seek(index, if is_due { self.period } else { self.credit });
        if is_due {
            self.ring(self.bell.at(index));
        }
    }
}

impl queue::Completes for CompletionRing {
    type Cqe = Entry;

    #[inline]
    fn cursor(&self) -> &CqCursor {
        &self.cursor
    }

    #[inline]
    fn run_len(&self) -> usize {
        self.stop.wrapping_sub(self.cursor.word.addr().get()) / Cqe::SIZE
    }

    #[inline]
    fn is_in_run(&self, at: CqCursor) -> bool {
        at.word.addr().get() != self.stop
    }

    #[inline]
    unsafe fn read(&self, at: CqCursor) -> Entry {
        // SAFETY: the caller's duty covers it.
        unsafe { Entry::read(at) }
    }

    #[inline]
    unsafe fn next(&self, at: CqCursor) -> CqCursor {
        at.after(Cqe::SIZE)
    }

    #[inline]
    unsafe fn consume(&mut self, at: CqCursor, _: u32) {
        self.cursor.word = at.word;
        if !likely(self.is_in_run(at)) {
            self.leave_stop();
        }
    }

    #[inline]
    fn consumes_quickly(&self) -> bool {
        self.is_in_run(self.cursor.after(Cqe::SIZE))
    }

    fn arm(&mut self, notify: Notify) {
        let kind = match notify {
            Notify::Any => DoorbellKind::CQ_ARM_ALL,
            Notify::Solicited => DoorbellKind::CQ_ARM_SOLICITED,
        };
        // SAFETY: the toggle outlives the ring.
        let toggle = self.toggle.map_or(0, |toggle| unsafe { toggle.read_volatile() });
        self.ring(self.bell.at(self.index()).of_kind(kind, toggle as u8));
    }

    /// The card ends the old ring with a cut-off CQE, and starts the new one from its beginning.
    fn hand_over(&mut self, new: &mut Self) -> bool {
        let Some(cutoff) =
            self.oldest(queue::Cqe::is_valid).filter(|cqe| cqe.kind() == CqeKind::CUTOFF)
        else {
            return false;
        };
        // The card drops a doorbell that goes back within one pass, even across a resize.
        new.bell = if self.index() == 0 { self.bell.at(0) } else { self.bell.wrapped(0) };
        new.ring(
            new.bell.of_kind(DoorbellKind::CQ_CUTOFF_ACK, cutoff.says(CqeTrailer::RESIZE_TOGGLE)),
        );
        true
    }
}
