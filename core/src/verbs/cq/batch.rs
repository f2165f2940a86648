//! Polling for several completions at once.

use core::num::NonZero;
use core::ops::Deref;

use heapless::VecView;

use super::access::{Reader, Turn};
use super::{Cq, CqCore};
use crate::families::CompletionRing;
use crate::families::rings::{Variant, by_ring};
use crate::queue::Completes;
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
        // SAFETY: the queue is borrowed exclusively.
        let count = if let Some(mut turn) = unsafe { self.handle.core.quick_turn() } {
            if turn.with(|reader| reader.is_empty()) {
                return Ok(0);
            }
            fill_from_ring::<L>(turn, &mut batch.0)?
        } else {
            core::hint::cold_path();
            // SAFETY: the queue is borrowed exclusively.
            unsafe { fill_slowly::<L>(&self.handle.core, &mut batch.0) }?
        };
        Ok(count)
    }
}

type Batch<L> = VecView<<L as Level>::Completion>;

/// # Safety
///
/// The caller has the `Cq` to itself.
#[inline(never)]
unsafe fn fill_slowly<L: Level>(core: &CqCore, batch: &mut Batch<L>) -> Result<usize> {
    let fill = |turn: Turn<'_>| Ok(NonZero::new(fill_from_ring::<L>(turn, batch)?));
    // SAFETY: the caller's duty is the same.
    Ok(unsafe { core.in_slow_turn(fill) }?.map_or(0, NonZero::get))
}

#[inline]
fn fill_from_ring<L: Level>(mut turn: Turn<'_>, batch: &mut Batch<L>) -> Result<usize> {
    type Fill<L> = unsafe fn(Turn<'_>, &mut Batch<L>) -> Result<usize>;
    let fills = &const { by_ring!(CompletionRing, R => fill::<L, R> as Fill<L>) };
    // SAFETY: the function is for this ring.
    unsafe { fills.get(turn.with(|reader| reader.ring.row()))(turn, batch) }
}

/// # Safety
///
/// The ring is an `R`.
unsafe fn fill<L: Level, R: Completes + Variant<CompletionRing>>(
    mut turn: Turn<'_>,
    batch: &mut Batch<L>,
) -> Result<usize> {
    let (core, before) = (turn.0, batch.len());
    turn.with(|reader| {
        loop {
            if !reader.poller.has_backlog() {
                // SAFETY: the caller vouches for the ring, and the CQ is of this level.
                unsafe { fill_from_run::<L, R>(reader, batch) };
                if batch.is_full() || reader.is_empty() {
                    break;
                }
            }
            core::hint::cold_path();
            if batch.is_full() {
                break;
            }
            let Some(completed) = core.poll_any(reader)? else { break };
            // SAFETY: there is room.
            unsafe { batch.push_unchecked(L::complete(completed)) };
        }
        Ok(batch.len() - before)
    })
}

/// # Safety
///
/// The ring is an `R`, the CQ is of level `L`, and there is no backlog.
#[inline(always)]
unsafe fn fill_from_run<L: Level, R: Completes + Variant<CompletionRing>>(
    Reader { ring, poller }: &mut Reader,
    batch: &mut Batch<L>,
) {
    let (len, room) = (batch.len(), batch.capacity() - batch.len());
    // SAFETY: each free place is written at most once, in order, and then counted.
    unsafe {
        let mut next = batch.as_mut_ptr().add(len);
        let count = poller.run::<R, false>(R::of(ring), L::SAFE, room, |completed| {
            next.write(L::complete(completed));
            next = next.add(1);
        });
        batch.set_len(len + count);
    }
}
