//! Pools of registered buffers.

use core::cell::UnsafeCell;
use core::ptr::{self, NonNull};

use super::buf::{HEADROOM, Header};
use super::region::MAX_MESSAGE;
use crate::backend::{Counted, Private};
use crate::raw::Mr;
use crate::sync::{Acquire, AtomicPtr, Relaxed, Release};
use crate::{Access, Buf, Error, Pd, Quantity, Result};

const MAX_BUFFERS: u32 = 1 << 24;

pub(super) struct PoolCore {
    /// A stack of the buffers that have been dropped. The pool's owner takes it whole.
    returned: AtomicPtr<Header>,
    /// Each belongs to its `Buf`, or to whichever list it is on.
    headers: Option<Private<[UnsafeCell<Header>]>>,
    region: Mr,
}

// SAFETY: each header has one owner at a time, and they pass it on through `returned`.
unsafe impl Send for PoolCore {}
// SAFETY: as above.
unsafe impl Sync for PoolCore {}

impl PoolCore {
    /// # Safety
    ///
    /// The header is this pool's, and its owner gives it up.
    #[inline]
    pub unsafe fn give_back(&self, header: NonNull<Header>) {
        let _ = self.returned.fetch_update(Release, Relaxed, |top| {
            // SAFETY: the header is the caller's until the exchange succeeds.
            unsafe { (*header.as_ptr()).next = NonNull::new(top) };
            Some(header.as_ptr())
        });
    }
}

/// Registered buffers of one size. A [`Buf`] returns when it is dropped, on any thread, and keeps
/// the pool's memory alive until then.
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
#[derive(Debug)]
pub struct Pool {
    free: Option<NonNull<Header>>,
    count: u32,
    core: Counted<PoolCore>,
}

// SAFETY: it owns the headers on its list, and they are `Send`.
unsafe impl Send for Pool {}
// SAFETY: a shared pool gives no access to them.
unsafe impl Sync for Pool {}

impl Pd {
    /// Allocates and registers `count` zeroed buffers of `size` bytes, each on its own cache lines.
    /// Peers cannot access them.
    pub fn create_pool(&self, count: usize, size: usize) -> Result<Pool> {
        Quantity::BufferCount.within(count as u64, 1, MAX_BUFFERS)?;
        Quantity::BufferBytes.at_most(size as u64, MAX_MESSAGE)?;
        let stride = HEADROOM + size.next_multiple_of(HEADROOM);
        let bytes = stride as u64 * count as u64;
        Quantity::RegionBytes.at_most(bytes, isize::MAX as u64)?;
        let region = self.allocate(bytes as usize, Access::LOCAL_WRITE)?;

        let private = self.device().services().private;
        let returned = AtomicPtr::new(ptr::null_mut());
        let mut core = private.counted(PoolCore { returned, headers: None, region })?;
        let headers = private.slice(count, |index| {
            // SAFETY: the region has `count` strides.
            let start = unsafe { core.region.memory().cast().add(index * stride + HEADROOM) };
            UnsafeCell::new(Header::new(&core, self, core.region.lkey(), start, size as u32))
        })?;
        let mut free = None;
        for header in headers.iter().rev() {
            // SAFETY: no one else has seen the header.
            unsafe { (*header.get()).next = free };
            free = NonNull::new(header.get());
        }
        if let Some(core) = Counted::get_mut(&mut core) {
            core.headers = Some(headers);
        }
        Ok(Pool { free, count: count as u32, core })
    }
}

impl Pool {
    /// Takes a buffer. It has its full length, and whatever it held last.
    #[inline]
    pub fn take(&mut self) -> Result<Buf> {
        let header = self
            .free
            .or_else(|| NonNull::new(self.core.returned.swap(ptr::null_mut(), Acquire)))
            .ok_or(Error::Exhausted { what: "buffers in the pool", limit: self.count })?;
        // SAFETY: a header on the list is the pool's, and leaves it here with a count of its own.
        unsafe {
            self.free = header.as_ref().next;
            let is_last = self.free.is_none() && self.core.returned.load(Relaxed).is_null();
            Ok(Buf::lend(header, self.core.clone(), is_last))
        }
    }

    /// Takes a buffer that holds a copy of `bytes`.
    #[inline]
    pub fn take_with(&mut self, bytes: &[u8]) -> Result<Buf> {
        let mut buf = self.take()?;
        buf.set(bytes).map(|()| buf)
    }
}
