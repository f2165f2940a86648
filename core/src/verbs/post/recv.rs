//! The receive half of a queue pair, and the methods for posting that it shares with others.

use super::{Lane, Poster, Rejected, Scatter};
use crate::families::{RecvRing, dispatch};
use crate::queue::{PostCursor, Ring, Side};
use crate::raw::Raw;
use crate::verbs::qp::Lease;
use crate::{Level, Qpn, Receiving, Reliable, Result, Safe, Transport};

/// The receive half of a queue pair, from [`QueuePair::split`](crate::QueuePair::split).
#[derive(Debug)]
pub struct RecvQueue<T: Transport = Reliable, L: Level = Safe> {
    pub(in crate::verbs) lane: Lane<T, L, RecvRing>,
    pub(in crate::verbs) lease: Lease,
}

impl<T: Transport, L: Level> RecvQueue<T, L> {
    /// # Safety
    ///
    /// The ring is that of `lease`'s queue pair, which is new and gets no other receive half.
    pub(in crate::verbs) unsafe fn new(ring: RecvRing, lease: Lease) -> Self {
        // SAFETY: the lease keeps the work queue alive.
        let cursor = unsafe { PostCursor::new(lease.queue(Side::Recv)) };
        let poster = Poster::for_receives(cursor, &lease.pd, lease.sizes.recv_sges.max(1));
        Self { lane: Lane::new(ring, poster), lease }
    }

    /// # Safety
    ///
    /// The queue pair and its work queue have been reset.
    pub(in crate::verbs) unsafe fn restart(&mut self) {
        dispatch!(RecvRing, &mut self.lane.ring, ring => ring.reset());
        // SAFETY: the lease keeps the work queue alive, and this cursor replaces the only other.
        self.lane.poster.cursor = unsafe { PostCursor::new(self.lease.queue(Side::Recv)) };
    }

    /// The queue pair's number.
    pub fn qpn(&self) -> Qpn {
        self.lease.queue(Side::Recv).qpn
    }

    /// How many more receives may be posted before one has to be polled.
    pub fn room(&self) -> u32 {
        self.lane.poster.cursor.room()
    }

    /// Waits until it has [`room`](Self::room), as [`SendQueue::ready`](crate::SendQueue::ready) does.
    pub async fn ready(&mut self) -> Result<()> {
        self.lease.until_room(Side::Recv, || self.room()).await
    }
}

/// Gives a queue that has a `lane` its methods for posting at both levels.
macro_rules! posts_receives {
    ($queue:ident<T: $transport:ident>: $post:ident, $post_all:ident $(via $half:ident)?) => {
        impl<T: $transport> $queue<T, Safe> {
            /// Posts a receive, whose completion carries `id`.
            #[inline]
            pub fn $post<'a>(&mut self, id: u64, into: impl Into<Scatter<'a>>) -> Result<(), Rejected> {
                // SAFETY: a safe receive owns its memory.
                unsafe { self$(.$half)?.lane.receive(id, into.into()) }
            }

            /// Posts receives in order, with one doorbell. It stops at the first that is refused.
            #[inline]
            pub fn $post_all<'a>(
                &mut self,
                receives: impl IntoIterator<Item = (u64, impl Into<Scatter<'a>>)>,
            ) -> Result<(), Rejected> {
                // SAFETY: a safe receive owns its memory.
                unsafe { self$(.$half)?.lane.submit_all(receives.into_iter().map(|(id, into)| into.into().into_receive(id))) }
            }
        }

        impl<T: $transport> $queue<T, Raw> {
            /// Posts a receive, whose completion carries `id`. A datagram's payload starts
            /// [`GRH_BYTES`](crate::GRH_BYTES) into its memory.
            ///
            /// # Safety
            ///
            /// The card may write the memory until the receive completes, or its queue is reset or
            /// closed. Nothing that conflicts with that may happen meanwhile.
            #[inline]
            pub unsafe fn $post<'a>(&mut self, id: u64, into: impl Into<Scatter<'a, Raw>>) -> Result<(), Rejected> {
                // SAFETY: the caller's duty is the same.
                unsafe { self$(.$half)?.lane.receive(id, into.into()) }
            }

            /// Posts receives in order, with one doorbell. It stops at the first that is refused.
            ///
            /// # Safety
            ///
            /// As for posting each alone.
            #[inline]
            pub unsafe fn $post_all<'a>(
                &mut self,
                receives: impl IntoIterator<Item = (u64, impl Into<Scatter<'a, Raw>>)>,
            ) -> Result<(), Rejected> {
                // SAFETY: the caller's duty is the same.
                unsafe { self$(.$half)?.lane.submit_all(receives.into_iter().map(|(id, into)| into.into().into_receive(id))) }
            }
        }
    };
}
pub(in crate::verbs) use posts_receives;

posts_receives!(RecvQueue<T: Receiving>: post, post_all);
