//! A counted pointer into private memory.

use core::alloc::Layout;
use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::NonNull;

use super::Allocator;
use crate::Result;
use crate::sync::{Acquire, AtomicUsize, Relaxed, Release, fence};

/// A count that only leaked handles can reach. It then sticks, so the value leaks too.
const STUCK: usize = usize::MAX / 2;

#[repr(C)]
pub(crate) struct Inner<T> {
    /// First, so that a pointer to it costs no addition.
    value: T,
    count: AtomicUsize,
    allocator: Allocator,
    /// Always [`destroy`]. A poll or a buffer's drop may let go of the last count, and so run
    /// firmware commands. `cargo xtask size` proves that those two cannot panic, up to this pointer.
    destroy: unsafe fn(NonNull<Self>),
}

/// # Safety
///
/// The count has just reached zero.
unsafe fn destroy<T>(inner: NonNull<Inner<T>>) {
    fence(Acquire);
    // SAFETY: the caller was the last owner, so it may take the value and free the block.
    unsafe {
        let taken = inner.read();
        taken.allocator.free(inner.cast(), Layout::new::<Inner<T>>());
    }
}

/// Shared ownership of a value in private memory.
///
/// The last owner frees the memory first and drops the value afterwards, so the value may be what
/// keeps the allocator alive. Its `Drop` therefore sees it at another address.
pub struct Counted<T>(NonNull<Inner<T>>);

// SAFETY: as for `Arc`: any thread may use the value, and any may drop it.
unsafe impl<T: Send + Sync> Send for Counted<T> {}
// SAFETY: as above.
unsafe impl<T: Send + Sync> Sync for Counted<T> {}

impl Allocator {
    /// Moves `value` into private memory, with one owner.
    pub fn counted<T>(self, value: T) -> Result<Counted<T>> {
        self.counted_at(|_| value)
    }

    /// The same for a value that must know its [identity](Counted::identity).
    pub(crate) fn counted_at<T>(self, make: impl FnOnce(usize) -> T) -> Result<Counted<T>> {
        let inner = self.allocate(Layout::new::<Inner<T>>())?.cast::<Inner<T>>();
        // SAFETY: the block is new, and fits.
        unsafe {
            let value = make(inner.addr().get());
            inner.write(Inner { count: AtomicUsize::new(1), allocator: self, value, destroy });
        }
        Ok(Counted(inner))
    }
}

impl<T> Counted<T> {
    /// The private memory that one takes.
    pub(crate) const BYTES: usize = size_of::<Inner<T>>();

    #[inline]
    fn inner(&self) -> &Inner<T> {
        // SAFETY: this owner keeps it alive.
        unsafe { self.0.as_ref() }
    }

    /// Whether the value has another owner.
    pub fn is_shared(this: &Self) -> bool {
        this.inner().count.load(Acquire) != 1
    }

    /// The value, if this is its only owner.
    pub fn get_mut(this: &mut Self) -> Option<&mut T> {
        if Self::is_shared(this) {
            return None;
        }
        // SAFETY: no other owner exists, and this one is borrowed exclusively.
        Some(unsafe { &mut this.0.as_mut().value })
    }

    /// A number that no other live value has.
    #[inline]
    pub fn identity(this: &Self) -> usize {
        this.0.addr().get()
    }

    /// The pointer, without a count of its own.
    pub(crate) fn as_raw(this: &Self) -> NonNull<Inner<T>> {
        this.0
    }

    /// A view of the value that does not give up a count unless it is unwrapped.
    ///
    /// # Safety
    ///
    /// `raw` came from `as_raw`, and the value has an owner for as long as the view is used.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: NonNull<Inner<T>>) -> ManuallyDrop<Self> {
        ManuallyDrop::new(Self(raw))
    }
}

impl<T> Clone for Counted<T> {
    #[inline]
    fn clone(&self) -> Self {
        let count = &self.inner().count;
        if count.fetch_add(1, Relaxed) >= STUCK {
            count.store(STUCK + STUCK / 2, Relaxed);
        }
        Self(self.0)
    }
}

impl<T> Deref for Counted<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner().value
    }
}

impl<T> Drop for Counted<T> {
    #[inline]
    fn drop(&mut self) {
        if self.inner().count.fetch_sub(1, Release) == 1 {
            core::hint::cold_path();
            // SAFETY: the count has just reached zero.
            unsafe { (self.inner().destroy)(self.0) }
        }
    }
}

impl<T> fmt::Debug for Counted<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Pointer::fmt(&self.0, f)
    }
}
