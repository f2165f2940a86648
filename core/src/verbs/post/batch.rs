//! Posting several work requests with one doorbell.

use core::mem::ManuallyDrop;

use super::check::Checked;
use super::data::Wr;
use super::{Poster, Rejected};
use crate::queue::{Cursor, Work, likely};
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
        work.set(Work::SIGNALED, L::SAFE || work.is_signaled());
        // SAFETY: the caller's duty is the same.
        let outcome = unsafe { self.poster.post_any(self.ring, Wr { work, data }, false) };
        let index = || self.poster.cursor.head().wrapping_sub(self.first) as usize;
        outcome.map_err(|rejected| Rejected { index: index(), ..rejected })
    }
}

/// A safe send that has been admitted. Unless another follows, it ends the batch, signalled.
struct Last<'a, 'b, 'c, T: Transport, L: Level, C: Cursor<R>, R> {
    batch: &'c mut Batch<'b, T, L, C, R>,
    wr: ManuallyDrop<Wr<'a>>,
    checked: Checked<'a>,
}

impl<T: Transport, L: Level, C: Cursor<R>, R> Drop for Last<'_, '_, '_, T, L, C, R> {
    #[inline(always)]
    fn drop(&mut self) {
        self.wr.work.set(Work::SIGNALED, true);
        // SAFETY: the request has been admitted, and owns its memory.
        unsafe { self.batch.poster.write(self.batch.ring, &mut self.wr, self.checked, false) }
    }
}

impl<T: Transport, L: Level, C> Poster<T, L, C> {
    /// Posts requests in order, and stops at the first that is refused.
    #[inline]
    pub unsafe fn post_all<'a, R, const ARE_SENDS: bool>(
        &mut self,
        ring: &mut R,
        requests: impl Iterator<Item = Wr<'a>>,
    ) -> Result<(), Rejected>
    where
        C: Cursor<R>,
    {
        let mut batch = Batch { first: self.cursor.head(), poster: self, ring };
        let mut requests = requests.map(ManuallyDrop::new);
        // SAFETY: a request is written only once it has been admitted. The caller vouches for the rest.
        unsafe {
            if !const { L::SAFE && ARE_SENDS } {
                for mut wr in requests {
                    match batch.admit(&wr) {
                        Some(checked) => batch.poster.write(batch.ring, &mut wr, checked, false),
                        None => batch.add_any(wr)?,
                    }
                }
                return Ok(());
            }
            // A safe send is signalled unless the next is sure to follow it, and the next is asked
            // for only once this one is sure to be posted.
            let Some(mut wr) = requests.next() else { return Ok(()) };
            loop {
                let Some(checked) = batch.admit(&wr) else {
                    batch.add_any(wr)?;
                    let Some(following) = requests.next() else { return Ok(()) };
                    wr = following;
                    continue;
                };
                let last = Last { batch: &mut batch, wr, checked };
                let Some(following) = requests.next() else { return Ok(()) };
                wr = ManuallyDrop::new(ManuallyDrop::take(&mut ManuallyDrop::new(last).wr));
                if !wr.work.is_signaled()
                    && batch.poster.limits.plain(Self::RULES, &following).is_none()
                {
                    wr.work.set(Work::SIGNALED, true);
                }
                batch.poster.write(batch.ring, &mut wr, checked, false);
                wr = following;
            }
        }
    }
}
