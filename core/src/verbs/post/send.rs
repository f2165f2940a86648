//! The send half of a queue pair.

use super::{Lane, Poster, Rejected, Request};
use crate::families::{SendRing, dispatch};
use crate::queue::{PostCursor, Ring, Side};
use crate::raw::Raw;
use crate::verbs::qp::Lease;
use crate::{Level, Qpn, Reliable, Result, Safe, Transport};

pub(super) type Sends<T, L> = Lane<T, L, SendRing>;

/// The send half of a queue pair, from [`QueuePair::split`](crate::QueuePair::split).
#[derive(Debug)]
#[repr(C)]
pub struct SendQueue<T: Transport = Reliable, L: Level = Safe> {
    pub(super) lane: Sends<T, L>,
    pub(in crate::verbs) lease: Lease,
}

impl<T: Transport, L: Level> SendQueue<T, L> {
    /// # Safety
    ///
    /// The ring is that of `lease`'s queue pair, which is new and gets no other send half.
    pub(in crate::verbs) unsafe fn new(ring: SendRing, lease: Lease) -> Self {
        // SAFETY: the lease lies beside the poster, and the caller vouches for the rest.
        let poster = unsafe { Poster::for_sends(&lease) };
        Self { lane: Lane::new(ring, poster), lease }
    }

    /// # Safety
    ///
    /// The queue pair and its work queue have been reset.
    pub(in crate::verbs) unsafe fn restart(&mut self) {
        dispatch!(SendRing, &mut self.lane.ring, ring => ring.reset());
        // SAFETY: the lease keeps the work queue alive, and this cursor replaces the only other.
        self.lane.poster.cursor = unsafe { PostCursor::new(self.lease.queue(Side::Send)) };
    }

    /// The queue pair's number.
    pub fn qpn(&self) -> Qpn {
        self.lease.queue(Side::Send).qpn
    }

    /// How many more requests may be posted before one has to be polled.
    pub fn room(&self) -> u32 {
        self.lane.poster.cursor.room()
    }

    /// Waits until it has [`room`](Self::room). Another task or thread must poll its CQ, whose
    /// polls take a slower path from the first such wait on.
    pub async fn ready(&mut self) -> Result<()> {
        self.lease.until_room(Side::Send, || self.room()).await
    }
}

impl<T: Transport> SendQueue<T, Safe> {
    /// Posts a request and rings the doorbell.
    #[inline]
    pub fn post(&mut self, request: Request<'_, T>) -> Result<(), Rejected> {
        // SAFETY: a safe request owns its memory.
        unsafe { self.lane.submit(request.wr, request.posts) }
    }

    /// Posts requests in order, with one doorbell. It stops at the first that is refused.
    #[inline]
    pub fn post_all<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a, T>>,
    ) -> Result<(), Rejected> {
        // SAFETY: a safe request owns its memory.
        unsafe { self.lane.submit_all(requests.into_iter().map(|request| request.wr)) }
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
        unsafe { self.lane.submit(request.wr, request.posts) }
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
        unsafe { self.lane.submit_all(requests.into_iter().map(|request| request.wr)) }
    }
}
