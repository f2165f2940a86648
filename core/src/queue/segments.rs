//! Writing a WQE.

use core::ptr::NonNull;

use crate::layout::Layout;

/// Lays layouts end to end in a ring's entry.
pub(crate) struct Segments {
    entry: NonNull<u8>,
    offset: usize,
}

impl Segments {
    /// # Safety
    ///
    /// Whatever is put fits in the entry from `offset` on, and the card does not own it.
    #[inline]
    pub unsafe fn new(entry: NonNull<u8>, offset: usize) -> Self {
        Self { entry, offset }
    }

    #[inline]
    pub fn put<L: Layout>(&mut self, segment: L) {
        // SAFETY: `new`'s caller vouches for the room.
        unsafe { copy_words(segment.as_ref(), self.entry.add(self.offset)) };
        self.offset += L::SIZE;
    }

    /// Where the next one would go.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }
}

/// Copies bytes of a known size eight at a time, which joins a field with the padding beside it.
///
/// # Safety
///
/// They fit at `to`.
#[inline]
pub(crate) unsafe fn copy_words(bytes: &[u8], to: NonNull<u8>) {
    let (rest, words) = bytes.as_rchunks();
    // SAFETY: the caller vouches for the room.
    unsafe {
        to.as_ptr().copy_from_nonoverlapping(rest.as_ptr(), rest.len());
        for (index, &word) in words.iter().enumerate() {
            to.add(rest.len()).cast::<u64>().add(index).write_unaligned(u64::from_ne_bytes(word));
        }
    }
}

/// The most that [`copy_short`] takes.
pub(crate) const SHORT_COPY: usize = 64;

/// Copies a few bytes with overlapping moves. A call to `memcpy` would cost more than the copy.
///
/// # Safety
///
/// There are at most [`SHORT_COPY`], and they fit at `to`, which does not overlap them.
#[inline(always)]
pub(crate) unsafe fn copy_short(bytes: &[u8], to: NonNull<u8>) {
    let len = bytes.len();
    // SAFETY: each use below copies `size` bytes from `at`, and `at + size <= len`.
    let part = |at: usize, size: usize| unsafe {
        to.add(at).as_ptr().copy_from_nonoverlapping(bytes.as_ptr().add(at), size)
    };
    let both_ends = |size: usize| {
        part(0, size);
        part(len - size, size);
    };
    if len >= 16 {
        both_ends(16);
        if len > 32 {
            part(16, 16);
            part(len - 32, 16);
        }
    } else if len >= 8 {
        both_ends(8);
    } else if len >= 4 {
        both_ends(4);
    } else if len >= 1 {
        both_ends(1);
        part(len / 2, 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_copy_moves_exactly_its_bytes() {
        let source: [u8; SHORT_COPY] = core::array::from_fn(|index| index as u8 + 1);
        for len in 0..=SHORT_COPY {
            let mut target = [0; SHORT_COPY + 2];
            // SAFETY: the target has room.
            unsafe { copy_short(&source[..len], NonNull::from(&mut target[1..]).cast()) };
            assert_eq!(target[1..=len], source[..len]);
            assert!(target[0] == 0 && target[len + 1..].iter().all(|&byte| byte == 0));
        }
    }
}
