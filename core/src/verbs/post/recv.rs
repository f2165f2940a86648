//! The receive half of a queue pair, and the methods for posting that it shares with others.

use core::mem::ManuallyDrop;

use super::{Data, Poster, Rejected, Scatter, Wr};
use crate::families::rings::Variant;
use crate::families::{RecvRing, dispatch};
use crate::queue::{Cursor, Payload, PostCursor, Ring, Side};
use crate::raw::Raw;
use crate::verbs::qp::Lease;
use crate::{Level, Qpn, Receiving, Reliable, Result, Safe, Transport};

/// The receive half of a queue pair, from [`QueuePair::split`](crate::QueuePair::split).
#[derive(Debug)]
pub struct RecvQueue<T: Transport = Reliable, L: Level = Safe> {
    ring: RecvRing,
    poster: Poster<T, L>,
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
        Self { ring, poster, lease }
    }

    /// # Safety
    ///
    /// The queue pair and its work queue have been reset.
    pub(in crate::verbs) unsafe fn restart(&mut self) {
        dispatch!(RecvRing, &mut self.ring, ring => ring.reset());
        // SAFETY: the lease keeps the work queue alive, and this cursor replaces the only other.
        self.poster.cursor = unsafe { PostCursor::new(self.lease.queue(Side::Recv)) };
    }

    /// The queue pair's number.
    pub fn qpn(&self) -> Qpn {
        self.lease.queue(Side::Recv).qpn
    }

    /// How many more receives may be posted before one has to be polled.
    pub fn room(&self) -> u32 {
        self.poster.cursor.room()
    }
}

impl<T: Transport, L: Level, C> Poster<T, L, C> {
    /// Posts a receive of one SGE or buffer, which arrives in registers.
    #[inline(always)]
    pub unsafe fn receive_one<R>(
        &mut self,
        ring: &mut R,
        id: u64,
        into: impl Into<Data<'static>>,
    ) -> Result<(), Rejected>
    where
        C: Cursor<R>,
    {
        // SAFETY: the copy is forgotten, and so is the original if its buffer has been posted. The
        // caller vouches for the rest.
        unsafe {
            let into = ManuallyDrop::new(into);
            let copy = Wr::receive(id, core::ptr::read(&*into).into());
            if self.post_plain(ring, &mut ManuallyDrop::new(copy)) {
                return Ok(());
            }
            self.receive_one_slowly(ring, id, ManuallyDrop::into_inner(into))
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn receive_one_slowly<R>(
        &mut self,
        ring: &mut R,
        id: u64,
        into: impl Into<Data<'static>>,
    ) -> Result<(), Rejected>
    where
        C: Cursor<R>,
    {
        // SAFETY: the caller's duty is the same.
        unsafe { self.post_any(ring, Wr::receive(id, into.into()), true) }
    }

    /// Each family has a function of its own, so that it saves no registers for another's sake.
    #[inline(never)]
    pub unsafe fn receive_all<'a, R>(
        &mut self,
        ring: &mut R,
        receives: impl Iterator<Item = (u64, impl Into<Scatter<'a, L>>)>,
    ) -> Result<(), Rejected>
    where
        C: Cursor<R>,
    {
        let receives = receives.map(|(id, into)| Wr::receive(id, into.into().into_data()));
        // SAFETY: the caller's duty is the same.
        unsafe { self.post_all(ring, receives, false) }
    }
}

/// Gives a queue that has a `ring` of that kind and a `poster` its unsafe `submit` and `submit_all`.
macro_rules! submits_receives {
    ($queue:ident: $kind:ident) => {
        impl<T: Transport, L: Level> $queue<T, L> {
            #[inline]
            pub(in crate::verbs) unsafe fn submit(&mut self, id: u64, into: Scatter<'_, L>) -> Result<(), Rejected> {
                // SAFETY: the caller's duty is the same.
                unsafe {
                    match into.into_data() {
                        Data::Buf(buf) if L::SAFE => self.submit_one(id, buf),
                        Data::Memory(Payload::One(sge)) if !L::SAFE => self.submit_one(id, sge),
                        list => self.submit_list(id, list),
                    }
                }
            }

            #[inline]
            unsafe fn submit_one<M: Into<Data<'static>>>(&mut self, id: u64, into: M) -> Result<(), Rejected> {
                type Post<Q, M> = unsafe fn(&mut Q, u64, M) -> Result<(), Rejected>;
                let posts = &const {
                    $crate::families::rings::by_ring!($kind, R => (|this, id, into| {
                        // SAFETY: the ring is an `R`, and the caller vouches for the memory.
                        unsafe { this.poster.receive_one::<R>(Variant::of(&mut this.ring), id, into) }
                    }) as Post<Self, M>)
                };
                // SAFETY: the function is for this ring, and the caller vouches for the memory.
                unsafe { posts.get(self.ring.row())(self, id, into) }
            }

            #[inline(never)]
            unsafe fn submit_list(&mut self, id: u64, list: Data<'_>) -> Result<(), Rejected> {
                // SAFETY: the ring is the poster's, and the caller vouches for the memory.
                dispatch!($kind, &mut self.ring, ring => unsafe { self.poster.post_any(ring, Wr::receive(id, list), true) })
            }

            #[inline]
            pub(in crate::verbs) unsafe fn submit_all<'a>(
                &mut self,
                receives: impl Iterator<Item = (u64, impl Into<Scatter<'a, L>>)>,
            ) -> Result<(), Rejected> {
                // SAFETY: the ring is the poster's, and the caller vouches for the memory.
                dispatch!($kind, &mut self.ring, ring => unsafe { self.poster.receive_all(ring, receives) })
            }
        }
    };
}
pub(in crate::verbs) use submits_receives;

submits_receives!(RecvQueue: RecvRing);

/// Gives a queue that has `submit` and `submit_all` its methods for posting at both levels.
macro_rules! posts_receives {
    ($queue:ident<T: $transport:ident>: $post:ident, $post_all:ident $(via $half:ident)?) => {
        impl<T: $transport> $queue<T, Safe> {
            /// Posts a receive, whose completion carries `id`.
            #[inline]
            pub fn $post<'a>(&mut self, id: u64, into: impl Into<Scatter<'a>>) -> Result<(), Rejected> {
                // SAFETY: a safe receive owns its memory.
                unsafe { self$(.$half)?.submit(id, into.into()) }
            }

            /// Posts receives in order, with one doorbell. It stops at the first that is refused.
            #[inline]
            pub fn $post_all<'a>(
                &mut self,
                receives: impl IntoIterator<Item = (u64, impl Into<Scatter<'a>>)>,
            ) -> Result<(), Rejected> {
                // SAFETY: a safe receive owns its memory.
                unsafe { self$(.$half)?.submit_all(receives.into_iter()) }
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
                unsafe { self$(.$half)?.submit(id, into.into()) }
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
                unsafe { self$(.$half)?.submit_all(receives.into_iter()) }
            }
        }
    };
}
pub(in crate::verbs) use posts_receives;

posts_receives!(RecvQueue<T: Receiving>: post, post_all);
