//! Pools of registered buffers.

use core::cell::UnsafeCell;
use core::fmt;
use core::ptr::{self, NonNull};

use super::buf::{HEADROOM, Header};
use super::region::MAX_MESSAGE;
use crate::backend::{Counted, Lock, Private};
use crate::raw::Mr;
use crate::sync::{Acquire, AtomicPtr, AtomicUsize, Relaxed, Release, SeqCst, Waiters};
use crate::{Access, Buf, Error, Frozen, Pd, Quantity, Result};

const MAX_BUFFERS: u32 = 1 << 24;

/// One buffer's bookkeeping. A pointer to a header is one to its entry too.
#[repr(C)]
pub(super) struct Entry {
    /// It belongs to its `Buf`, or to whichever list it is on.
    header: UnsafeCell<Header>,
    /// How many [`Frozen`] views and requests share it.
    pub shares: AtomicUsize,
}

pub(super) struct PoolCore {
    /// A stack of the buffers that have been dropped. A taker moves it whole to `free`.
    returned: AtomicPtr<Header>,
    /// Only the holder of `taking` changes it, or the pool's only handle.
    free: core::sync::atomic::AtomicPtr<Header>,
    taking: Lock<()>,
    handles: AtomicUsize,
    waiters: Waiters,
    entries: Option<Private<[Entry]>>,
    size: usize,
    region: Mr,
}

// SAFETY: each header has one owner at a time, and they pass it on through the two lists.
unsafe impl Send for PoolCore {}
// SAFETY: as above.
unsafe impl Sync for PoolCore {}

fn stride(size: usize) -> usize {
    HEADROOM + size.next_multiple_of(HEADROOM)
}

impl PoolCore {
    /// # Safety
    ///
    /// The header is this pool's, and its owner gives it up.
    #[inline]
    pub unsafe fn give_back(&self, header: NonNull<Header>) {
        let _ = self.returned.fetch_update(SeqCst, Relaxed, |top| {
            // SAFETY: the header is the caller's until the exchange succeeds.
            unsafe { (*header.as_ptr()).next = NonNull::new(top) };
            Some(header.as_ptr())
        });
        self.waiters.wake_after_seq_cst();
    }

    /// Takes a header off the lists, and tells whether it was the last.
    ///
    /// # Safety
    ///
    /// No other call is under way.
    #[inline]
    unsafe fn pop(&self) -> Option<(NonNull<Header>, bool)> {
        let header = NonNull::new(self.free.load(Relaxed))
            .or_else(|| NonNull::new(self.returned.swap(ptr::null_mut(), Acquire)))?;
        // SAFETY: a header on the list is the taker's.
        let next = unsafe { header.as_ref() }.next;
        self.free.store(next.map_or(ptr::null_mut(), NonNull::as_ptr), Relaxed);
        Some((header, next.is_none() && self.returned.load(Relaxed).is_null()))
    }

    fn entries(&self) -> &[Entry] {
        self.entries.as_deref().unwrap_or_default()
    }
}

/// Registered buffers of one size. A [`Buf`] returns when it is dropped, on any thread, and keeps
/// the pool's memory alive until then. Clones share the buffers, so each thread or task can have one.
///
#[doc = crate::verbs::example!(connected)]
/// # let target = peer_pd.expose(64, Access::REMOTE_WRITE)?;
/// let mut pool = pd.create_pool(1, 64)?;
/// qp.post_send(Request::write(pool.take_with(b"hello")?, target.remote()))?;
/// assert!(pool.take().is_err(), "the queue has the only buffer");
///
/// let completion = cq.wait(timeout)?.success()?;
/// assert_eq!(completion.data(), b"hello");
/// drop(completion);
/// assert_eq!(pool.take()?.len(), 64);
/// # Ok::<(), Error>(())
/// ```
pub struct Pool(Counted<PoolCore>);

impl Pd {
    /// Allocates and registers `count` zeroed buffers of `size` bytes, each on its own cache lines.
    /// Peers cannot access them.
    pub fn create_pool(&self, count: usize, size: usize) -> Result<Pool> {
        Quantity::BufferCount.within(count as u64, 1, MAX_BUFFERS)?;
        Quantity::BufferBytes.at_most(size as u64, MAX_MESSAGE)?;
        let bytes = stride(size) as u64 * count as u64;
        Quantity::RegionBytes.at_most(bytes, isize::MAX as u64)?;
        let region = self.allocate(bytes as usize, Access::LOCAL_WRITE)?;

        let private = self.device().services().private;
        let mut core = private.counted(PoolCore {
            returned: AtomicPtr::new(ptr::null_mut()),
            free: ptr::null_mut::<Header>().into(),
            taking: Lock::default(),
            handles: AtomicUsize::new(1),
            waiters: Waiters::in_turns(),
            entries: None,
            size,
            region,
        })?;
        let entries = private.slice(count, |index| {
            // SAFETY: the region has `count` strides.
            let start = unsafe { core.region.memory().cast().add(index * stride(size) + HEADROOM) };
            let header = Header::new(&core, self, core.region.lkey(), start, size as u32);
            Entry { header: UnsafeCell::new(header), shares: AtomicUsize::new(0) }
        })?;
        for index in (0..count).rev() {
            // SAFETY: it is one of the entries, which no one else has seen.
            unsafe { core.give_back(Private::as_ptr(&entries).cast::<Entry>().add(index).cast()) };
        }
        if let Some(core) = Counted::get_mut(&mut core) {
            core.entries = Some(entries);
        }
        Ok(Pool(core))
    }
}

impl Pool {
    /// Takes a buffer. It has its full length, and whatever it held last.
    #[inline]
    pub fn take(&mut self) -> Result<Buf> {
        let popped = match self.0.handles.load(Acquire) {
            // SAFETY: this handle is borrowed exclusively, so it stays the only one.
            1 => unsafe { self.0.pop() },
            _ => self.pop_shared(),
        };
        let (header, is_last) = popped.ok_or_else(|| Error::Exhausted {
            what: "buffers in the pool",
            limit: self.count() as u32,
        })?;
        // SAFETY: the header has left the pool's list, with a count of its own.
        Ok(unsafe { Buf::lend(header, self.0.clone(), is_last) })
    }

    #[inline(never)]
    fn pop_shared(&self) -> Option<(NonNull<Header>, bool)> {
        let _taking = self.0.taking.lock(self.0.region.0.pd.device().clock());
        // SAFETY: every other handle takes the lock too, for as long as this one lives.
        unsafe { self.0.pop() }
    }

    /// Takes a buffer that holds a copy of `bytes`.
    #[inline]
    pub fn take_with(&mut self, bytes: &[u8]) -> Result<Buf> {
        let mut buf = self.take()?;
        buf.set(bytes).map(|()| buf)
    }

    /// Takes a buffer, once one is free. Dropping the future loses none.
    pub async fn next(&mut self) -> Buf {
        if let Ok(buf) = self.take() {
            return buf;
        }
        let core = self.0.clone();
        core.waiters.wait_for(|| true, |_, _| self.take().ok()).await
    }

    /// How many buffers it has in all.
    pub fn count(&self) -> usize {
        self.0.entries().len()
    }

    /// How many of them are free. It takes time in step with the answer.
    pub fn available(&mut self) -> usize {
        let _taking = self.0.taking.lock(self.0.region.0.pd.device().clock());
        let list = |first| {
            // SAFETY: a header stays on its list, unchanged, until a taker pops it.
            let after = |header: &NonNull<Header>| unsafe { header.as_ref() }.next;
            core::iter::successors(NonNull::new(first), after).count()
        };
        list(self.0.free.load(Relaxed)) + list(self.0.returned.load(Acquire))
    }

    /// The capacity of each buffer.
    pub fn buf_size(&self) -> usize {
        self.0.size
    }

    /// The view that has exactly these bytes, if they lie in one of this pool's buffers and that is
    /// frozen. So a `bytes::Bytes` that was made from a [`Frozen`] can be sent with no copy.
    pub fn frozen(&self, bytes: &[u8]) -> Option<Frozen> {
        let start = self.0.region.memory().addr().get() + HEADROOM;
        let at = core::ptr::from_ref(bytes.first()?).addr().checked_sub(start)?;
        let (index, offset) = (at / stride(self.0.size), at % stride(self.0.size));
        let entries = self.0.entries.as_ref().filter(|it| index < it.len())?;
        // SAFETY: it is one of the entries, and the bytes are borrowed.
        unsafe {
            Frozen::around(Private::as_ptr(entries).cast::<Entry>().add(index), offset, bytes.len())
        }
    }
}

impl Clone for Pool {
    fn clone(&self) -> Self {
        self.0.handles.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.handles.fetch_sub(1, Release);
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} bytes)", self.count(), self.buf_size())
    }
}
