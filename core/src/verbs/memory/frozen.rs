//! Buffers that nobody may change, and so that many requests may send at once.

use core::mem::{self, ManuallyDrop};
use core::ops::{Deref, RangeBounds};
use core::ptr::NonNull;
use core::{fmt, slice};

use super::buf::Extent;
use super::pool::Entry;
use crate::queue::Hold;
use crate::raw::Sge;
use crate::sync::{AcqRel, Acquire, Relaxed, Release};
use crate::types::bounds;
use crate::verbs::post::Lent;
use crate::{Buf, Error, Result};

/// A count that only leaked views can reach. It then sticks, so the buffer leaks too.
const STUCK: usize = usize::MAX / 2;

/// Some bytes of a buffer that has been [frozen](Buf::freeze). Clones and slices share the buffer,
/// which returns to its pool after the last of them, and the last request that sends any.
///
/// `bytes::Bytes::from_owner` takes one with no copy, and [`Pool::frozen`](crate::Pool::frozen) leads back.
///
#[doc = crate::verbs::example!(connected)]
/// # let target = peer_pd.expose(64, Access::REMOTE_WRITE)?;
/// let mut pool = pd.create_pool(1, 64)?;
/// let text = pool.take_with(b"hello, world")?.freeze()?;
/// qp.post_send(Request::write(&text.slice(7..)?, target.remote()))?;
/// qp.post_send(Request::write(&text, target.remote().offset(5)))?;
/// drop(text);
/// assert_eq!(pool.available(), 0);
///
/// cq.wait(timeout)?.check()?;
/// cq.wait(timeout)?.check()?;
/// assert_eq!(pool.available(), 1);
/// # Ok::<(), Error>(())
/// ```
pub struct Frozen {
    entry: NonNull<Entry>,
    offset: u32,
    len: u32,
}

// SAFETY: views only read the header and the bytes, and count themselves atomically.
unsafe impl Send for Frozen {}
// SAFETY: as above.
unsafe impl Sync for Frozen {}

impl Buf {
    /// Gives up changing the buffer, so that it can be shared and sliced. A chain is refused.
    pub fn freeze(self) -> Result<Frozen> {
        if self.parts().nth(1).is_some() {
            return Err(Error::Invalid("a chain cannot be frozen; unchain it first"));
        }
        let frozen = Frozen { entry: self.as_raw().cast(), offset: 0, len: self.len() as u32 };
        mem::forget(self);
        frozen.entry().shares.store(1, Release);
        Ok(frozen)
    }
}

impl Frozen {
    /// A view of those bytes of the entry's buffer, if that is frozen and has them.
    ///
    /// # Safety
    ///
    /// The entry is alive, and the caller has a borrow of the bytes, which are not empty.
    pub(super) unsafe fn around(entry: NonNull<Entry>, offset: usize, len: usize) -> Option<Self> {
        let share = |shares| (shares != 0).then(|| shares + usize::from(shares < STUCK));
        // SAFETY: the caller keeps it alive, and this touches no part that a `Buf` owns.
        unsafe { &(*entry.as_ptr()).shares }.fetch_update(Acquire, Relaxed, share).ok()?;
        let mut view = Self { entry, offset: 0, len: 0 };
        (offset + len <= view.buf().len()).then_some(())?;
        (view.offset, view.len) = (offset as u32, len as u32);
        Some(view)
    }

    fn entry(&self) -> &Entry {
        // SAFETY: the buffer keeps its pool alive, and no `Buf` changes the header while it is frozen.
        unsafe { self.entry.as_ref() }
    }

    fn buf(&self) -> ManuallyDrop<Buf> {
        // SAFETY: it is the frozen buffer, which only the last view takes back.
        ManuallyDrop::new(unsafe { Buf::from_raw(self.entry.cast()) })
    }

    /// A view of a part of these bytes.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (offset, len) = bounds(range, self.len.into(), |it| it as u64)?;
        let mut view = self.clone();
        (view.offset, view.len) = (self.offset + offset as u32, len as u32);
        Ok(view)
    }

    /// Takes the whole buffer back, unless another view or a request has it too.
    pub fn thaw(self) -> Result<Buf, Self> {
        match self.entry().shares.compare_exchange(1, 0, Acquire, Relaxed) {
            Ok(_) => Ok(ManuallyDrop::into_inner(ManuallyDrop::new(self).buf())),
            Err(_) => Err(self),
        }
    }
}

impl Lent for Frozen {
    fn sge(&self, pd: usize) -> Option<Sge> {
        let whole = self.buf().part(pd, Extent::Contents)?;
        Some(Sge { address: whole.address + u64::from(self.offset), len: self.len, ..whole })
    }

    fn hold(&self) -> Hold {
        let end = |entry: NonNull<()>, _| drop(Self { entry: entry.cast(), offset: 0, len: 0 });
        // SAFETY: the hold has a share of its own, which any thread may give up.
        unsafe { Hold::new(ManuallyDrop::new(self.clone()).entry.cast(), end) }
    }
}

impl Clone for Frozen {
    fn clone(&self) -> Self {
        let shares = &self.entry().shares;
        if shares.fetch_add(1, Relaxed) >= STUCK {
            shares.store(STUCK + STUCK / 2, Relaxed);
        }
        Self { ..*self }
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if self.entry().shares.fetch_sub(1, AcqRel) == 1 {
            drop(ManuallyDrop::into_inner(self.buf()));
        }
    }
}

impl Deref for Frozen {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the range is inside the buffer, which nothing changes or frees while the view lives.
        unsafe {
            slice::from_raw_parts(self.buf().as_ptr().add(self.offset as usize), self.len as usize)
        }
    }
}

impl AsRef<[u8]> for Frozen {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Frozen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Frozen({} bytes)", self.len)
    }
}
