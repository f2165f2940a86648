//! A box in private memory.

use core::alloc::{GlobalAlloc, Layout};
use core::fmt;
use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;

use crate::{Error, Result};

/// A device's source of private memory.
#[derive(Clone, Copy)]
pub struct Allocator(pub &'static (dyn GlobalAlloc + Sync));

impl Allocator {
    /// Moves `value` into private memory.
    pub fn boxed<T>(self, value: T) -> Result<Private<T>> {
        let pointer = self.allocate(Layout::new::<T>())?.cast();
        // SAFETY: the block is new, and fits a `T`.
        unsafe { pointer.write(value) };
        Ok(Private { pointer, allocator: self })
    }

    /// Builds a slice of `len` items in private memory.
    pub fn slice<T>(self, len: usize, mut item: impl FnMut(usize) -> T) -> Result<Private<[T]>> {
        let layout =
            Layout::array::<T>(len).map_err(|_| Error::OutOfMemory { bytes: usize::MAX })?;
        let first = self.allocate(layout)?.cast::<T>();
        for index in 0..len {
            // SAFETY: the block is new, and fits `len` items.
            unsafe { first.add(index).write(item(index)) };
        }
        Ok(Private { pointer: NonNull::slice_from_raw_parts(first, len), allocator: self })
    }

    #[inline(never)]
    pub(super) fn allocate(self, layout: Layout) -> Result<NonNull<u8>> {
        if layout.size() == 0 {
            return Ok(layout.dangling_ptr());
        }
        // SAFETY: the size is not zero.
        NonNull::new(unsafe { self.0.alloc(layout) })
            .ok_or(Error::OutOfMemory { bytes: layout.size() })
    }

    /// # Safety
    ///
    /// `allocate` gave `block` for `layout`, and it is not used again.
    #[inline(never)]
    pub(super) unsafe fn free(self, block: NonNull<u8>, layout: Layout) {
        if layout.size() != 0 {
            // SAFETY: the caller's duty is the same.
            unsafe { self.0.dealloc(block.as_ptr(), layout) }
        }
    }
}

impl fmt::Debug for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Allocator")
    }
}

/// A value in private memory. It never moves, and pointers to it survive a move of the box.
pub struct Private<T: ?Sized> {
    pointer: NonNull<T>,
    allocator: Allocator,
}

// SAFETY: the box owns its value, and the allocator is `Sync`.
unsafe impl<T: ?Sized + Send> Send for Private<T> {}
// SAFETY: a shared box gives only `&T`.
unsafe impl<T: ?Sized + Sync> Sync for Private<T> {}

impl<T: ?Sized> Private<T> {
    /// The value's address, good for as long as the box lives.
    pub fn as_ptr(this: &Self) -> NonNull<T> {
        this.pointer
    }

    /// Turns the box into one of a trait object.
    ///
    /// # Safety
    ///
    /// `coerce` returns its argument.
    pub(crate) unsafe fn unsize<U: ?Sized>(
        self,
        coerce: fn(NonNull<T>) -> NonNull<U>,
    ) -> Private<U> {
        let this = ManuallyDrop::new(self);
        Private { pointer: coerce(this.pointer), allocator: this.allocator }
    }
}

impl<T: ?Sized> Deref for Private<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the box owns a live value.
        unsafe { self.pointer.as_ref() }
    }
}

impl<T: ?Sized> DerefMut for Private<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the box owns a live value, and is borrowed exclusively.
        unsafe { self.pointer.as_mut() }
    }
}

impl<T: ?Sized> Drop for Private<T> {
    fn drop(&mut self) {
        let layout = Layout::for_value::<T>(self);
        // SAFETY: the box owns the value and its block, which has that layout.
        unsafe {
            self.pointer.drop_in_place();
            self.allocator.free(self.pointer.cast(), layout);
        }
    }
}

impl<T: ?Sized> fmt::Debug for Private<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Pointer::fmt(&self.pointer, f)
    }
}
