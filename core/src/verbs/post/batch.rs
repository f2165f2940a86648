//! Posting several work requests with one doorbell.

use core::mem::{self, ManuallyDrop};

use super::check::Checked;
use super::data::Wr;
use super::{Poster, Rejected};
use crate::queue::{Cursor, likely};
use crate::{Level, Transport};

/// Rings once for all that has been written, even if the caller's iterator unwinds: on some cards
/// a WQE is live before any doorbell, so it cannot be taken back.
struct Batch<'a, T, L, C: Cursor<R>, R> {
    poster: &'a mut Poster<T, L, C>,
    ring: &'a mut R,
    first: u32,
}

impl<T, L, C: Cursor<R>, R> Drop for Batch<'_, T, L, C, R> {
    #[inline]
    fn drop(&mut self) {
        if self.poster.cursor.head() != self.first {
            // SAFETY: a request has been written since the last ring.
            unsafe { self.poster.cursor.ring(self.ring) }
        }
    }
}

impl<T: Transport, L: Level, C: Cursor<R>, R> Batch<'_, T, L, C, R> {
    /// Passes a request that is right, is nothing rare, and has room.
    #[inline(always)]
    fn admit<'a>(&mut self, wr: &Wr<'a>) -> Option<Checked<'a>> {
        likely(self.poster.cursor.try_reserve(self.ring)).then_some(())?;
        self.poster.limits.plain(Poster::<T, L, C>::RULES, wr)
    }

    /// It is as unsafe as [`Poster::post_any`].
    #[inline(always)]
    unsafe fn add_any(&mut self, wr: ManuallyDrop<Wr<'_>>) -> Result<(), Rejected> {
        core::hint::cold_path();
        // The call gets a copy. That keeps the original in registers on every other path.
        let Wr { mut work, data } = ManuallyDrop::into_inner(wr);
        work.signaled |= L::SAFE;
        // SAFETY: the caller's duty is the same.
        let outcome = unsafe { self.poster.post_any(self.ring, Wr { work, data }, false) };
        let index = || self.poster.cursor.head().wrapping_sub(self.first) as usize;
        outcome.map_err(|rejected| Rejected { index: index(), ..rejected })
    }
}

/// A safe send that has been admitted. If the caller's iterator unwinds, it ends the batch.
struct Admitted<'a, 'b, 'c, T: Transport, L: Level, C: Cursor<R>, R> {
    batch: &'c mut Batch<'b, T, L, C, R>,
    wr: &'c mut ManuallyDrop<Wr<'a>>,
}

impl<T: Transport, L: Level, C: Cursor<R>, R> Drop for Admitted<'_, '_, '_, T, L, C, R> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the request is not used again, and owns its memory.
        _ = unsafe { self.batch.add_any(core::ptr::read(self.wr)) };
    }
}

impl<T: Transport, L: Level, C> Poster<T, L, C> {
    /// Posts requests in order, and stops at the first that is refused. `are_sends` tells their side.
    #[inline(always)]
    pub unsafe fn post_all<'a, R>(
        &mut self,
        ring: &mut R,
        requests: impl Iterator<Item = Wr<'a>>,
        are_sends: bool,
    ) -> Result<(), Rejected>
    where
        C: Cursor<R>,
    {
        let mut batch = Batch { first: self.cursor.head(), poster: self, ring };
        let mut requests = requests.map(ManuallyDrop::new);
        let mut next = requests.next();
        while let Some(mut wr) = next {
            let Some(checked) = batch.admit(&wr) else {
                // SAFETY: the caller's duty is the same.
                unsafe { batch.add_any(wr) }?;
                next = requests.next();
                continue;
            };
            // SAFETY: it has been admitted, and the caller vouches for the rest.
            unsafe {
                if !(L::SAFE && are_sends) {
                    batch.poster.write(batch.ring, &mut wr, checked, false);
                    next = requests.next();
                    continue;
                }
                // A safe send is signalled unless the next is sure to follow it, and the next is
                // asked for only once this one is sure to be posted.
                let admitted = Admitted { batch: &mut batch, wr: &mut wr };
                next = requests.next();
                mem::forget(admitted);
                if !wr.work.signaled {
                    let is_plain =
                        |next: &Wr<'_>| batch.poster.limits.plain(Self::RULES, next).is_some();
                    wr.work.signaled = !next.as_deref().is_some_and(is_plain);
                }
                batch.poster.write(batch.ring, &mut wr, checked, false);
            }
        }
        Ok(())
    }
}
