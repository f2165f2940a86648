//! Polling for several completions at once.

use core::mem;
use core::ops::Deref;
use core::slice;

use heapless::VecView;

use super::access::{Reader, Turn};
use super::{Cq, CqCore};
use crate::families::CompletionRing;
use crate::families::rings::{Variant, by_ring};
use crate::queue::{Completed, Completes, likely};
use crate::{Level, Result, Safe};

/// Up to `N` completions, oldest first, which [`Cq::poll_into`] adds to. It
/// needs no heap, and dereferences to a slice.
#[derive(Debug)]
pub struct Completions<const N: usize, L: Level = Safe>(heapless::Vec<L::Completion, N>);

impl<const N: usize, L: Level> Completions<N, L> {
    /// An empty batch.
    pub const fn new() -> Self {
        const { assert!(N != 0 && N <= u32::MAX as usize, "a batch holds from 1 to u32::MAX") };
        Self(heapless::Vec::new())
    }

    /// Whether a poll has no room in it. More completions may then be waiting.
    #[inline]
    pub fn is_full(&self) -> bool {
        self.0.is_full()
    }

    /// Takes the completions out. Those that the iterator has not reached are dropped with it.
    #[inline]
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = L::Completion> {
        self.0.drain(..)
    }

    /// Drops the completions, whose buffers return to their pools.
    #[inline]
    pub fn clear(&mut self) {
        self.0.clear();
    }
}

impl<const N: usize, L: Level> Default for Completions<N, L> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const N: usize, L: Level> Deref for Completions<N, L> {
    type Target = [L::Completion];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<L: Level> Cq<L> {
    /// Adds the oldest completions to `batch`, until it is full or no more are waiting, and returns
    /// how many. Each costs about half as much as with [`poll`](Self::poll).
    ///
    /// After an error, which is as for `poll`, the batch holds those that came before it.
    ///
    #[doc = crate::verbs::example!(connected)]
    /// # let target = peer_pd.expose(1, Access::REMOTE_WRITE)?;
    /// # let mut pool = pd.create_pool(3, 1)?;
    /// for id in 0..3 {
    ///     qp.post_send(Request::write(pool.take_with(b"x")?, target.remote()).id(id))?;
    /// }
    /// let mut batch = Completions::<16>::new();
    /// while batch.len() < 3 {
    ///     cq.poll_into(&mut batch)?;
    /// }
    /// assert!(batch.drain().map(|completion| completion.id()).eq(0..3));
    /// # Ok::<(), Error>(())
    /// ```
    #[inline]
    pub fn poll_into<const N: usize>(&mut self, batch: &mut Completions<N, L>) -> Result<usize> {
        let core = &*self.handle.core;
        // SAFETY: the queue is borrowed exclusively, and a quick turn finds no backlog.
        let count = unsafe {
            if let Some(mut turn) = core.quick_turn() {
                if turn.with(|reader| reader.is_empty()) {
                    return Ok(0);
                }
                fill::<L>(&mut batch.0, turn, fill_slowly::<L>)?
            } else {
                fill_slowly::<L>(&mut batch.0, core, 0)?
            }
        };
        // Taking the results apart keeps that of an empty poll out of memory.
        Ok(count)
    }
}

type Batch<L> = VecView<<L as Level>::Completion>;

/// Goes on filling a batch that has got that many completions so far, and returns how many in all.
/// The caller must have the `Cq` to itself, and no turn.
type Rest<L> = unsafe fn(&mut Batch<L>, &CqCore, usize) -> Result<usize>;

/// Fills a batch by one run of the fast loop. If more may be waiting then, `rest` goes on.
///
/// # Safety
///
/// The CQ is of level `L`, and has no backlog.
#[inline]
unsafe fn fill<L: Level>(batch: &mut Batch<L>, mut turn: Turn<'_>, rest: Rest<L>) -> Result<usize> {
    type Fill<L> = unsafe fn(&mut Batch<L>, Turn<'_>, Rest<L>) -> Result<usize>;
    let fills = &const { by_ring!(CompletionRing, R => fill_from::<L, R> as Fill<L>) };
    // SAFETY: the function is for this ring, and the caller vouches for the rest.
    unsafe { fills.get(turn.with(|reader| reader.ring.row()))(batch, turn, rest) }
}

/// It is as unsafe as `fill`, and the ring must be an `R`.
unsafe fn fill_from<L: Level, R: Completes + Variant<CompletionRing>>(
    batch: &mut Batch<L>,
    mut turn: Turn<'_>,
    rest: Rest<L>,
) -> Result<usize> {
    let core = turn.0;
    // SAFETY: the caller's duty is the same, and the run has filled the places that it counts.
    unsafe {
        let count = turn.with(|Reader { ring, poller }| {
            let (len, capacity) = (batch.len(), batch.capacity());
            let free =
                slice::from_raw_parts_mut(batch.as_mut_ptr().add(len).cast(), capacity - len);
            poller.run(R::of(ring), L::SAFE, free, L::complete)
        });
        batch.set_len(batch.len() + count);
        let is_done = batch.is_full() || turn.with(|reader| reader.is_empty());
        drop(turn);
        if likely(is_done) { Ok(count) } else { rest(batch, core, count) }
    }
}

/// A [`Rest`] that takes whatever there is, by the fast loop where it can.
#[cold]
#[inline(never)]
pub(super) unsafe fn fill_slowly<L: Level>(
    batch: &mut Batch<L>,
    core: &CqCore,
    count: usize,
) -> Result<usize> {
    // SAFETY: the caller's duty is the same.
    let filled = unsafe { fill_any::<L>(batch, core, count) };
    core.after_poll();
    filled
}

/// It is as unsafe as a [`Rest`].
#[inline]
unsafe fn fill_any<L: Level>(batch: &mut Batch<L>, core: &CqCore, count: usize) -> Result<usize> {
    let (before, mut idler) = (batch.len() - count, core.device.idler());
    // Whether the fast loop has just refused the oldest CQE.
    let mut is_rare = false;
    while !batch.is_full() {
        // SAFETY: the caller has the `Cq` to itself.
        let Some(mut turn) = (unsafe { core.quick_turn().or_else(|| core.turn()) }) else { break };
        if !mem::take(&mut is_rare) && turn.with(|it| !it.poller.has_backlog() && !it.is_empty()) {
            // SAFETY: there is no backlog.
            is_rare = unsafe { fill::<L>(batch, turn, |_, _, count| Ok(count)) }? == 0;
        } else if let Some(completed) = turn.with(|reader| core.poll_any(reader))? {
            _ = batch.push(L::complete(completed));
        } else {
            drop(turn);
            // A software card is stepped once, if the poll would find nothing.
            let Some(platform) = idler.take().filter(|_| batch.len() == before) else { break };
            platform.idle();
        }
    }
    Ok(batch.len() - before)
}

impl CqCore {
    /// Takes the oldest completion, of whatever kind.
    fn poll_any(&self, reader: &mut Reader) -> Result<Option<Completed>> {
        let (poller, ring) = reader.split();
        let polled = poller.poll(ring, &self.signals);
        self.note_backlog(poller);
        polled
    }
}
