//! The send half of a queue pair.

use super::poster::Poster;
use super::{Rejected, Request};
use crate::backend::SendRing;
use crate::families::dispatch;
use crate::queue::{Ring, Side, Window};
use crate::raw::Raw;
use crate::verbs::qp::Lease;
use crate::{Level, Qpn, Reliable, Result, Safe, Transport};

/// The send half of a queue pair, from [`QueuePair::split`](crate::QueuePair::split).
#[derive(Debug)]
pub struct SendQueue<T: Transport = Reliable, L: Level = Safe> {
    pub(super) ring: SendRing,
    pub(super) poster: Poster<T, L>,
    pub(in crate::verbs) lease: Lease,
}

impl<T: Transport, L: Level> SendQueue<T, L> {
    /// # Safety
    ///
    /// The ring is that of `lease`'s queue pair, which is new and gets no other send half.
    pub(in crate::verbs) unsafe fn new(ring: SendRing, lease: Lease) -> Self {
        // SAFETY: the lease lies beside the poster, and the caller vouches for the rest.
        let poster = unsafe { Poster::new(&lease) };
        Self { ring, poster, lease }
    }

    /// # Safety
    ///
    /// The queue pair and its track have been reset.
    pub(in crate::verbs) unsafe fn restart(&mut self) {
        dispatch!(SendRing, &mut self.ring, ring => ring.reset());
        // SAFETY: the lease keeps the track alive, and this window replaces the only other.
        self.poster.window = unsafe { Window::new(self.lease.track(Side::Send)) };
    }

    /// The queue pair's number.
    pub fn qpn(&self) -> Qpn {
        self.lease.track(Side::Send).qpn
    }

    /// How many more requests may be posted before one has to be polled.
    pub fn room(&self) -> u32 {
        self.lease.sizes.send_depth - self.poster.window.outstanding()
    }

    /// All that is rare or wrong leaves by one call, which nothing follows, so that no register has
    /// to be saved for it.
    #[inline]
    unsafe fn submit(&mut self, request: Request<'_, T, L>) -> Result<(), Rejected> {
        // SAFETY: the ring is the poster's, and the caller vouches for the memory.
        unsafe {
            dispatch!(SendRing, &mut self.ring, ring => {
                if ring.is_inlined()
                    && let Some(checked) = self.poster.plain(&request)
                    && self.poster.window.is_open()
                {
                    self.poster.write(ring, request, checked, true);
                    return Ok(());
                }
            });
            self.submit_any(request.rebuilt())
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn submit_any(&mut self, request: Request<'_, T, L>) -> Result<(), Rejected> {
        // SAFETY: the ring is the poster's, and the caller vouches for the memory.
        dispatch!(SendRing, &mut self.ring, ring => unsafe { self.poster.submit_any(ring, request, true) })
    }

    #[inline]
    unsafe fn submit_all<'a>(
        &mut self,
        requests: impl Iterator<Item = Request<'a, T, L>>,
    ) -> Result<(), Rejected> {
        // SAFETY: the ring is the poster's, and the caller vouches for the memory.
        dispatch!(SendRing, &mut self.ring, ring => unsafe { self.poster.submit_all(ring, requests) })
    }
}

impl<T: Transport> SendQueue<T, Safe> {
    /// Posts a request and rings the doorbell.
    #[inline]
    pub fn post(&mut self, request: Request<'_, T>) -> Result<(), Rejected> {
        // SAFETY: a safe request owns its memory.
        unsafe { self.submit(request) }
    }

    /// Posts requests in order, with one doorbell. It stops at the first that is refused.
    #[inline]
    pub fn post_all<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a, T>>,
    ) -> Result<(), Rejected> {
        // SAFETY: a safe request owns its memory.
        unsafe { self.submit_all(requests.into_iter()) }
    }
}

impl<T: Transport> SendQueue<T, Raw> {
    /// Posts a request and rings the doorbell.
    ///
    /// # Safety
    ///
    /// The card may read the memory that the request names, and write it for a read or an atomic,
    /// until this request or a later one completes, or the queue pair is reset or closed. Nothing
    /// that conflicts with that may happen meanwhile.
    #[inline]
    pub unsafe fn post(&mut self, request: Request<'_, T, Raw>) -> Result<(), Rejected> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.submit(request) }
    }

    /// Posts requests in order, with one doorbell. It stops at the first that is refused.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post), for each.
    #[inline]
    pub unsafe fn post_all<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a, T, Raw>>,
    ) -> Result<(), Rejected> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.submit_all(requests.into_iter()) }
    }
}
