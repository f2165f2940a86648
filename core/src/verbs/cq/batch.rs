//! Polling for several completions at once.

use core::mem::MaybeUninit;
use core::ops::Deref;

use heapless::VecView;

use super::poll::take_any;
use super::{Cq, Reader};
use crate::families::dispatch;
use crate::queue::{Completes, Entry, Poller, likely};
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
    /// how many. A run of one queue's sends costs about half as much as with [`poll`](Self::poll).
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
        if let Some(mut turn) = unsafe { self.handle.core.quick_turn() } {
            return turn.with(
                #[inline]
                |reader| {
                    // Each family has its own way out, so that no flag is made and tested.
                    dispatch!(CompletionRing, &reader.ring, ring => if ring.peek().is_none() {
                        return Ok(0);
                    });
                    // Taking the result apart keeps that of an empty poll out of memory.
                    let count = fill::<L>(reader, &mut batch.0)?;
                    Ok(count)
                },
            );
        }
        let count = self.fill_slowly(&mut batch.0)?;
        Ok(count)
    }

    #[cold]
    #[inline(never)]
    fn fill_slowly(&mut self, batch: &mut VecView<L::Completion>) -> Result<usize> {
        self.idle();
        // SAFETY: the queue is borrowed exclusively.
        let Some(mut turn) = (unsafe { self.handle.core.turn() }) else { return Ok(0) };
        turn.with(|reader| match reader.poller.is_flushing() {
            true => fill_with_any::<L>(reader, batch, batch.len()),
            false => fill::<L>(reader, batch),
        })
    }
}

/// Fills a batch from a ring none of whose queues is being flushed in software.
#[inline(never)]
fn fill<L: Level>(reader: &mut Reader, batch: &mut VecView<L::Completion>) -> Result<usize> {
    let before = batch.len();
    let is_done = dispatch!(CompletionRing, &mut reader.ring, ring => {
        extend(batch, #[inline] |room| take_run::<L, _>(&reader.poller, ring, room));
        batch.is_full() || ring.peek().is_none()
    });
    if is_done { Ok(batch.len() - before) } else { fill_with_any::<L>(reader, batch, before) }
}

#[inline(never)]
fn fill_with_any<L: Level>(
    reader: &mut Reader,
    batch: &mut VecView<L::Completion>,
    before: usize,
) -> Result<usize> {
    loop {
        if !reader.poller.is_flushing() {
            dispatch!(CompletionRing, &mut reader.ring, ring => {
                extend(batch, |room| take_plain::<L, _>(&mut reader.poller, ring, room));
                if ring.peek().is_none() {
                    break;
                }
            });
        }
        if batch.is_full() {
            break;
        }
        let Some(completion) = take_any::<L>(reader)? else { break };
        // SAFETY: there is room.
        unsafe { batch.push_unchecked(completion) };
    }
    Ok(batch.len() - before)
}

/// The free places of a batch, which are filled in order.
struct Room<T> {
    next: *mut MaybeUninit<T>,
    left: usize,
}

impl<T> Room<T> {
    /// # Safety
    ///
    /// A place is left.
    #[inline]
    unsafe fn put(&mut self, value: T) {
        // SAFETY: the caller's duty covers it.
        unsafe {
            self.next.write(MaybeUninit::new(value));
            self.next = self.next.add(1);
        }
        self.left -= 1;
    }
}

/// Lets `fill` add to a batch, with its place in registers. It hands back what room is left.
#[inline]
fn extend<T>(batch: &mut VecView<T>, fill: impl FnOnce(Room<T>) -> Room<T>) {
    let (len, capacity) = (batch.len(), batch.capacity());
    // SAFETY: a batch holds no more than its capacity, and all but what is left has been filled.
    unsafe {
        let room = fill(Room { next: batch.as_mut_ptr().add(len).cast(), left: capacity - len });
        batch.set_len(capacity - room.left);
    }
}

/// Takes the run of sends that the oldest entry may begin.
#[inline]
fn take_run<L: Level, R: Completes>(
    poller: &Poller,
    ring: &mut R,
    mut room: Room<L::Completion>,
) -> Room<L::Completion> {
    let Some(entry) = ring.peek() else { return room };
    let Some(run) = poller.run(entry) else { return room };
    let left = room.left;
    // SAFETY: it runs at most once for each place.
    let put = |done| unsafe { room.put(L::complete(done)) };
    let count = run.many(L::SAFE, (ring, entry.send_tag()), left as u32, put);
    // The same as `put` has counted, which the loop then need not.
    Room { left: left - count as usize, ..room }
}

#[inline(never)]
fn take_later_run<L: Level, R: Completes>(
    poller: &Poller,
    ring: &mut R,
    room: Room<L::Completion>,
) -> Room<L::Completion> {
    take_run::<L, R>(poller, ring, room)
}

/// Takes sends and receives of any queues, and stops at the first thing that is rare.
#[inline(never)]
fn take_plain<L: Level, R: Completes>(
    poller: &mut Poller,
    ring: &mut R,
    mut room: Room<L::Completion>,
) -> Room<L::Completion> {
    while room.left != 0
        && let Some(entry) = ring.peek()
    {
        if !likely(entry.is_good_send()) {
            let Some(done) = poller.quick_receive(ring, entry) else { break };
            // SAFETY: a place is left.
            unsafe { room.put(L::complete(done)) };
            continue;
        }
        let done = match poller.run(entry) {
            None => poller.other_run(entry).and_then(|run| run.one(L::SAFE, ring, entry)),
            Some(run) if run.ended_by(L::SAFE, entry).is_some() => {
                let left = room.left;
                room = take_later_run::<L, R>(poller, ring, room);
                if room.left != left {
                    continue;
                }
                None
            }
            Some(_) => None,
        };
        let Some(done) = done.or_else(|| poller.quick_send(L::SAFE, ring, entry)) else { break };
        // SAFETY: a place is left.
        unsafe { room.put(L::complete(done)) };
    }
    room
}
