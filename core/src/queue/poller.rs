//! From a CQE to the work request that it finishes.
//!
//! There are two ways. `run.rs` is the fast loop, for successes. Everything else is matched into
//! the backlog (`matching.rs`), and is polled from there.

use core::mem::MaybeUninit;
use core::ptr::NonNull;

use super::backlog::Backlog;
use super::run::Owed;
use super::{
    Completes, CqCursor, Cqe, Cqes, Failure, PostedWr, Side, Signals, Table, WorkQueue, likely,
};
use crate::hal::barrier;
use crate::types::{Completion, Extra};
use crate::{Error, Opcode, Qpn, Result};

/// How many work queues of each side a poller finds without the device's table.
const ROWS: usize = 64;
/// How many CQEs a poller finds the work queues of at once.
const LOOK_AHEAD: usize = 16;

/// How many CQEs that yield no completion one poll passes, so that no card can hold it for ever.
const MOST_PASSED: u32 = 1 << 16;
/// No ring has more CQEs, since cards count them in 24 bits.
pub(crate) const MOST_IN_A_RING: u32 = 1 << 24;

/// A finished request. It owns its buffer.
#[derive(Debug)]
pub struct Completed {
    pub(crate) completion: Completion,
    pub(crate) buf: Option<NonNull<()>>,
    pub(crate) is_receive: bool,
}

impl PostedWr {
    #[inline(always)]
    pub(super) fn failed(&self, qpn: Qpn, Failure { status, vendor_code }: Failure) -> Completion {
        Completion::new(self.summary.failed(status), qpn).with(Extra::VendorCode(vendor_code))
    }

    /// The completion of a receive. A write with an immediate uses none of its memory; any other
    /// message that is too long for it cannot have arrived.
    #[inline(always)]
    pub(super) fn received(&self, qpn: Qpn, arrival: Completion) -> Completion {
        if likely(arrival.bytes() <= self.summary.bytes()) || arrival.opcode() == Opcode::RecvWrite
        {
            return arrival.of(self.summary.id, qpn);
        }
        self.failed(qpn, Failure::MALFORMED)
    }
}

/// A device's tables.
#[derive(Debug)]
pub(crate) struct Tables {
    pub qps: Table,
    pub xrc_srqs: Table,
}

/// A direct-mapped cache of the device's table, by [tag](Cqe::tag).
#[derive(Debug)]
struct Rows {
    tags: [u32; ROWS],
    queues: [NonNull<WorkQueue>; ROWS],
}

impl Rows {
    /// The row of a tag: the low bits of its key, which are in its first byte or its last. One
    /// multiplication brings both to the top. Any 64 keys in a row get different rows.
    #[inline]
    fn of(tag: u32) -> usize {
        const SHIFT: u32 = u32::BITS - ROWS.ilog2();
        (tag.wrapping_mul(33 << SHIFT | 1 << (SHIFT - 24)) >> SHIFT) as usize
    }

    /// What a row holds while it has no queue: a tag that belongs in another row, and so never matches.
    fn vacant(row: usize) -> u32 {
        row as u32 + 1
    }
}

/// The one reader of a CQ's ring, and of the slots of the work queues that complete on it.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Poller {
    pub(super) owed: Owed,
    /// Filled in place by `start`, so that creating a CQ does not copy them about a small stack.
    rows: MaybeUninit<[Rows; 2]>,
    pub(super) tables: NonNull<Tables>,
    pub(super) identity: usize,
    /// Whether a send that asked for no completion gets one all the same, just before the first
    /// later send that has one.
    pub(super) report_unsignaled: bool,
    /// Whether completions get their CQEs' timestamps. The fast loop has none, so no row is filled.
    pub(super) timestamps: bool,
    pub(super) backlog: Backlog,
    /// Whether the backlog has had a flush put in it since it was last empty.
    pub(super) has_flushed: bool,
    /// What was wrong with a CQE that has been skipped. It is reported after the backlog.
    pub(super) fault: Option<(&'static str, u32)>,
}

// SAFETY: it points to tables and work queues, which are `Sync`.
unsafe impl Send for Poller {}
// SAFETY: as above.
unsafe impl Sync for Poller {}

impl Poller {
    /// # Safety
    ///
    /// The tables outlive the poller, and no other poller has this identity in them. Its methods
    /// are given only its own CQ's ring and signals, and [`start`](Self::start) is the first.
    #[inline(always)]
    pub unsafe fn new(
        tables: &Tables,
        identity: usize,
        [report_unsignaled, timestamps]: [bool; 2],
    ) -> Self {
        Self {
            rows: MaybeUninit::uninit(),
            owed: Owed::NOTHING,
            tables: tables.into(),
            identity,
            report_unsignaled,
            timestamps,
            backlog: Backlog::default(),
            has_flushed: false,
            fault: None,
        }
    }

    /// Makes every row vacant.
    pub fn start(&mut self) {
        for side in [Side::Send, Side::Recv] {
            for row in 0..ROWS {
                // SAFETY: both places are inside `rows`, and are only written.
                unsafe {
                    let rows = self.rows.as_mut_ptr().cast::<Rows>().add(side as usize);
                    (*rows).tags[row] = Rows::vacant(row);
                    (*rows).queues[row] = NonNull::dangling();
                }
            }
        }
    }

    #[inline(always)]
    fn rows_mut(&mut self, side: Side) -> &mut Rows {
        // SAFETY: `start` has filled them.
        unsafe { &mut self.rows.assume_init_mut()[side as usize] }
    }

    /// Whether something comes before the ring's CQEs, so that only [`poll`](Self::poll) may be used.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty() || self.fault.is_some()
    }

    /// How many completions wait in the backlog.
    pub fn backlog_len(&self) -> usize {
        self.backlog.len()
    }

    /// Whether a flush that was made in software may wait to be polled. The card raises no event for it.
    pub fn has_flushes(&self) -> bool {
        self.has_flushed && !self.backlog.is_empty()
    }

    /// The work queue on that side of the QP with that key, if it completes here.
    #[inline]
    pub(super) fn look_up<'a>(&self, key: u32, side: Side) -> Option<&'a WorkQueue> {
        // SAFETY: we are that identity's poller, and a queue lives until we have forgotten it.
        unsafe { self.tables.as_ref().qps.find(key, side, self.identity) }
    }

    /// For a receive through XRC whose SRQ completes here: that, and the receiving QP.
    #[inline]
    pub(super) fn xrc_srq<'a>(&self, cqe: impl Cqe) -> Option<(&'a WorkQueue, Qpn)> {
        let (srqn, qpn) = cqe.xrc()?;
        // SAFETY: we are that identity's poller, and a queue lives until we have collected it.
        Some((unsafe { self.tables.as_ref().xrc_srqs.find(srqn, Side::Recv, self.identity) }?, qpn))
    }

    /// Whether a CQE's QP may have a row. None may before the XRC receives with its number are gone.
    #[inline(always)]
    fn may_have_row<C: Cqe>(&self, cqe: C, side: Side) -> bool {
        let is_xrc = || C::XRC_LOOKS_PLAIN && side == Side::Recv && self.xrc_srq(cqe).is_some();
        !(self.timestamps || is_xrc())
    }

    /// The work queue with that tag, if it has a row.
    #[inline(always)]
    pub(super) fn row<'a>(&self, tag: u32, side: Side) -> Option<&'a WorkQueue> {
        // SAFETY: `start` has filled them.
        let (rows, row) = (unsafe { &self.rows.assume_init_ref()[side as usize] }, Rows::of(tag));
        // SAFETY: a queue lives until we have forgotten it.
        likely(rows.tags[row] == tag).then(|| unsafe { rows.queues[row].as_ref() })
    }

    /// Gives a row to the work queue that a CQE is for, unless that is being flushed in software.
    #[inline(always)]
    pub(super) fn fill_row<'a>(&mut self, cqe: impl Cqe, side: Side) -> Option<&'a WorkQueue> {
        self.may_have_row(cqe, side).then_some(())?;
        let queue = self.look_up(cqe.key(side), side).filter(|queue| !queue.is_flushed.get())?;
        let (rows, tag) = (self.rows_mut(side), cqe.tag(side));
        (rows.tags[Rows::of(tag)], rows.queues[Rows::of(tag)]) = (tag, queue.into());
        Some(queue)
    }

    /// Does as [`fill_row`](Self::fill_row) for the CQE at `at`, and first for those after it. Among
    /// thousands of QPs each lookup misses the CPU's caches three times (table, queue and slot),
    /// and here those misses overlap.
    ///
    /// # Safety
    ///
    /// There is a good CQE of that side at `at`, which is in the ring's run.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn fill_rows<'a>(
        &mut self,
        ring: &impl Completes,
        at: CqCursor,
        side: Side,
    ) -> Option<&'a WorkQueue> {
        let mut later = at;
        // SAFETY: only places of the run are read.
        unsafe {
            self.may_have_row(ring.read(at), side).then_some(())?;
            for ahead in 1..LOOK_AHEAD {
                later = ring.next(later);
                let Some(cqe) =
                    ring.is_in_run(later).then(|| ring.read(later)).filter(|cqe| cqe.is_valid())
                else {
                    break;
                };
                barrier::after_ownership();
                let side = if cqe.is_good_send() { Side::Send } else { Side::Recv };
                match self.row(cqe.tag(side), side) {
                    // An earlier call has been here, and two queues have wanted the same row.
                    Some(_) if ahead == 1 => break,
                    Some(_) => {}
                    None => match self.fill_row(cqe, side) {
                        Some(queue) => _ = queue.mark(queue.oldest()),
                        None => break,
                    },
                }
            }
            self.fill_row(ring.read(at), side)
        }
    }

    pub(super) fn forget(&mut self, queue: &WorkQueue) {
        let Rows { tags, queues } = self.rows_mut(queue.side);
        for (row, (tag, cached)) in tags.iter_mut().zip(queues).enumerate() {
            if *cached == queue.into() {
                *tag = Rows::vacant(row);
            }
        }
    }

    /// Polls for anything. A CQE that fits no request is consumed, and is an error.
    pub fn poll(&mut self, ring: &mut dyn Cqes, signals: &Signals) -> Result<Option<Completed>> {
        for _ in 0..MOST_PASSED {
            if let Some(queue) = self.backlog.next_queue() {
                // SAFETY: it is in our backlog.
                return Ok(unsafe { self.backlog.pop(queue) });
            }
            self.has_flushed = false;
            if let Some((what, value)) = self.fault.take() {
                return Err(Error::BadCard { what, value });
            }
            if !ring.match_oldest(self) {
                break;
            }
            self.flush_failed(ring, signals, None);
        }
        Ok(None)
    }

    /// Moves all of the ring's CQEs to the backlog. That ends the holds of their requests.
    pub fn empty_ring(&mut self, ring: &mut dyn Cqes) {
        for _ in 0..MOST_IN_A_RING {
            if !ring.match_oldest(self) {
                break;
            }
        }
    }

    /// Moves all that a stopped queue still has to the backlog: what has completed, and then the
    /// rest as flushed. Once [`take`](Self::take) has found no more, it may leave its table.
    ///
    /// # Safety
    ///
    /// The queue completes here, the card has stopped it, and nothing posts to it.
    pub unsafe fn collect(&mut self, ring: &mut dyn Cqes, signals: &Signals, queue: &WorkQueue) {
        self.empty_ring(ring);
        self.flush_failed(ring, signals, Some(queue));
        self.flush(queue, u32::MAX);
        self.forget(queue);
    }

    /// Takes a queue's oldest completion out of the backlog.
    ///
    /// # Safety
    ///
    /// The queue completes here.
    pub unsafe fn take(&mut self, queue: &WorkQueue) -> Option<Completed> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.backlog.pop(queue) }
    }
}
