//! The send half of a queue pair.

use core::hint::assert_unchecked;
use core::mem::ManuallyDrop;

use super::data::{Data, Wr};
use super::{Poster, Rejected, Request};
use crate::families::rings::{ByRing, Variant, by_ring};
use crate::families::{SendRing, dispatch};
use crate::queue::{Payload, PostCursor, Ring, Side, likely};
use crate::raw::Raw;
use crate::types::Service;
use crate::verbs::qp::Lease;
use crate::{Level, Qpn, Reliable, Result, Safe, Transport};

/// Posts a request of one kind to one family's ring. It changes nothing and returns false if the
/// request needs the general path; otherwise the request's buffer has moved into the queue.
type Post<T, L> = unsafe fn(&mut SendQueue<T, L>, &mut ManuallyDrop<Wr<'_>>) -> bool;

/// The functions that post one kind of request.
pub(super) struct Posts<T: Transport, L: Level>(ByRing<Post<T, L>>);

impl<T: Transport, L: Level> Posts<T, L> {
    /// For the action `VERB`, with one run of inline bytes or else with one SGE or buffer.
    #[inline]
    pub fn of<const VERB: u8, const INLINE: bool>() -> &'static Self {
        &const { Self(by_ring!(SendRing, R => post::<T, L, R, VERB, INLINE> as Post<T, L>)) }
    }

    /// For the kinds that only the general path takes.
    #[inline]
    pub fn none() -> &'static Self {
        &const { Self(ByRing([|_, _| false; _])) }
    }
}

/// # Safety
///
/// The queue's ring is an `R`, the request is of that kind, and its memory is the card's until it
/// completes.
unsafe fn post<T: Transport, L: Level, R, const VERB: u8, const INLINE: bool>(
    queue: &mut SendQueue<T, L>,
    wr: &mut ManuallyDrop<Wr<'_>>,
) -> bool
where
    R: Ring + Variant<SendRing>,
{
    // SAFETY: the caller's duty covers it, and only XRC has a way to name an SRQ.
    unsafe {
        assert_unchecked(wr.work.action.verb() == VERB);
        assert_unchecked(T::SERVICE == Service::XrcSend || wr.work.srqn.0 == 0);
        assert_unchecked(match wr.data {
            Data::Memory(Payload::Inline(_)) => INLINE,
            Data::Memory(Payload::One(_)) => !INLINE && !L::SAFE,
            Data::Buf(_) => !INLINE && L::SAFE,
            _ => false,
        });
        queue.poster.post_plain(R::of(&mut queue.ring), wr)
    }
}

/// Each family has a function of its own, so that it saves no registers for another's sake.
#[inline(never)]
unsafe fn post_all<'a, T: Transport, L: Level>(
    poster: &mut Poster<T, L>,
    ring: &mut impl Ring,
    requests: impl Iterator<Item = Request<'a, T, L>>,
) -> Result<(), Rejected> {
    // SAFETY: the caller's duty is the same.
    unsafe { poster.post_all(ring, requests.map(|request| request.wr), true) }
}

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
        let poster = unsafe { Poster::for_sends(&lease) };
        Self { ring, poster, lease }
    }

    /// # Safety
    ///
    /// The queue pair and its work queue have been reset.
    pub(in crate::verbs) unsafe fn restart(&mut self) {
        dispatch!(SendRing, &mut self.ring, ring => ring.reset());
        // SAFETY: the lease keeps the work queue alive, and this cursor replaces the only other.
        self.poster.cursor = unsafe { PostCursor::new(self.lease.queue(Side::Send)) };
    }

    /// The queue pair's number.
    pub fn qpn(&self) -> Qpn {
        self.lease.queue(Side::Send).qpn
    }

    /// How many more requests may be posted before one has to be polled.
    pub fn room(&self) -> u32 {
        self.poster.cursor.room()
    }

    #[inline]
    unsafe fn submit(&mut self, request: Request<'_, T, L>) -> Result<(), Rejected> {
        let (post, mut wr) = (request.posts.0.get(self.ring.row()), ManuallyDrop::new(request.wr));
        // SAFETY: the function is for this ring and this request, which is taken only if it has not
        // been posted. The caller vouches for the memory.
        unsafe { if likely(post(self, &mut wr)) { Ok(()) } else { self.submit_any(&mut wr, true) } }
    }

    /// Takes the request, and rings for it if it is `alone`.
    #[cold]
    #[inline(never)]
    pub(super) unsafe fn submit_any(
        &mut self,
        wr: &mut ManuallyDrop<Wr<'_>>,
        alone: bool,
    ) -> Result<(), Rejected> {
        // SAFETY: the ring is the poster's, and the caller vouches for the rest.
        unsafe {
            let wr = ManuallyDrop::take(wr);
            dispatch!(SendRing, &mut self.ring, ring => self.poster.post_any(ring, wr, alone))
        }
    }

    #[inline]
    unsafe fn submit_all<'a>(
        &mut self,
        requests: impl Iterator<Item = Request<'a, T, L>>,
    ) -> Result<(), Rejected> {
        // SAFETY: the ring is the poster's, and the caller vouches for the memory.
        dispatch!(SendRing, &mut self.ring, ring => unsafe { post_all(&mut self.poster, ring, requests) })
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
