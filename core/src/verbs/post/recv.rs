//! The receive half of a queue pair, and what it shares with shared receive queues.

use core::marker::PhantomData;

use super::{Rejected, Scatter};
use crate::backend::{RecvRing, Service};
use crate::family::dispatch;
use crate::queue::{Note, Payload, Receives, Ring, Side, Window};
use crate::raw::{Raw, Sge};
use crate::verbs::memory::buf::Extent;
use crate::verbs::memory::region::MAX_MESSAGE;
use crate::verbs::qp::Lease;
use crate::{
    Buf, Error, GRH_BYTES, Level, Opcode, Pd, Qpn, Quantity, Receiving, Reliable, Result, Safe,
    Transport,
};

/// A ring of receives, with the poster's place in it.
pub(in crate::verbs) trait Offers {
    /// Writes one receive, if there is room.
    ///
    /// # Safety
    ///
    /// The list fits the ring, and its memory is the card's until it completes.
    unsafe fn push(&mut self, note: Note, sges: &[Sge]) -> Result<()>;

    /// # Safety
    ///
    /// A receive has been written since the last ring.
    unsafe fn ring(&mut self);
}

impl<R: Receives> Offers for (&mut Window, &mut R) {
    #[inline(always)]
    unsafe fn push(&mut self, note: Note, sges: &[Sge]) -> Result<()> {
        self.0.reserve(self.1)?;
        // SAFETY: there is room, and the caller vouches for the rest.
        unsafe { self.1.write(self.0.push(note), sges) };
        Ok(())
    }

    #[inline(always)]
    unsafe fn ring(&mut self) {
        // SAFETY: the caller's duty is the same.
        unsafe { self.1.ring(self.0.head()) }
    }
}

/// Rings once for all that has been written, even if the caller's iterator unwinds.
struct Batch<O: Offers> {
    queue: O,
    written: usize,
}

impl<O: Offers> Drop for Batch<O> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.written != 0 {
            // SAFETY: a receive has been written since the last ring.
            unsafe { self.queue.ring() }
        }
    }
}

/// The checks on a queue's receives.
#[derive(Debug)]
pub(in crate::verbs) struct Intake<T, L> {
    /// The identity of the protection domain.
    pd: usize,
    sges: u32,
    types: PhantomData<(T, L)>,
}

impl<T: Transport, L: Level> Intake<T, L> {
    /// A datagram's route header lands before its buffer.
    const LEAD: u32 = if matches!(T::SERVICE, Service::Datagram) { GRH_BYTES as u32 } else { 0 };
    const EXTENT: Extent = Extent::Room { lead: Self::LEAD };

    pub fn new(pd: &Pd, sges: u32) -> Self {
        Self { pd: pd.identity(), sges, types: PhantomData }
    }

    /// Posts receives with one doorbell.
    ///
    /// # Safety
    ///
    /// The ring takes lists of this size, and the memory of a raw receive is the card's until it
    /// completes.
    #[inline(always)]
    pub unsafe fn submit<'a>(
        &self,
        queue: impl Offers,
        receives: impl Iterator<Item = (u64, impl Into<Scatter<'a, L>>)>,
    ) -> Result<(), Rejected> {
        let mut batch = Batch { queue, written: 0 };
        for (id, memory) in receives {
            let Scatter(memory) = memory.into();
            // SAFETY: the caller vouches for raw memory, and a buffer moves into the queue.
            let outcome = unsafe {
                match memory.buf.filter(|_| L::SAFE) {
                    None => self.write(&mut batch.queue, id, memory.payload, None),
                    Some(buf) => match buf.single(self.pd, Self::EXTENT) {
                        Some(sge) => self.write(&mut batch.queue, id, Payload::One(sge), Some(buf)),
                        None => self.write_chain(&mut batch.queue, id, buf),
                    },
                }
            };
            outcome.map_err(|(error, buf)| Rejected { error, index: batch.written, buf })?;
            batch.written += 1;
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    unsafe fn write_chain(
        &self,
        queue: &mut impl Offers,
        id: u64,
        buf: Buf,
    ) -> Result<(), (Error, Option<Buf>)> {
        match buf.list(self.pd, Self::EXTENT, (Quantity::RecvSges, self.sges)) {
            // SAFETY: the entries are the buffer's, which moves into the queue.
            Ok(sges) => unsafe { self.write(queue, id, Payload::List(&sges), Some(buf)) },
            Err(error) => Err((error, Some(buf))),
        }
    }

    #[inline(always)]
    unsafe fn write(
        &self,
        queue: &mut impl Offers,
        id: u64,
        memory: Payload<'_>,
        mut buf: Option<Buf>,
    ) -> Result<(), (Error, Option<Buf>)> {
        if let Some(buf) = &mut buf {
            buf.offer(Self::LEAD);
        }
        let buf = buf.map(Buf::into_raw);
        let mut post = || {
            if let Payload::List(sges) = memory {
                Quantity::RecvSges.at_most(sges.len() as u64, self.sges)?;
            }
            let bytes = memory.bytes();
            Quantity::MessageBytes.at_most(bytes, MAX_MESSAGE)?;
            // SAFETY: the list fits, and the caller vouches for its memory.
            unsafe {
                queue.push(Note { id, buf, len: bytes as u32, opcode: Opcode::Recv }, memory.sges())
            }
        };
        // SAFETY: a receive that was refused has not taken the buffer.
        post().map_err(|error| (error, buf.map(|header| unsafe { Buf::from_raw(header) })))
    }
}

/// The receive half of a queue pair, from [`QueuePair::split`](crate::QueuePair::split).
#[derive(Debug)]
pub struct RecvQueue<T: Transport = Reliable, L: Level = Safe> {
    ring: RecvRing,
    window: Window,
    intake: Intake<T, L>,
    pub(in crate::verbs) lease: Lease,
}

impl<T: Transport, L: Level> RecvQueue<T, L> {
    /// # Safety
    ///
    /// The ring is that of `lease`'s queue pair, which is new and gets no other receive half.
    pub(in crate::verbs) unsafe fn new(ring: RecvRing, lease: Lease) -> Self {
        // SAFETY: the lease keeps the track alive.
        let window = unsafe { Window::new(lease.track(Side::Recv)) };
        Self { ring, window, intake: Intake::new(&lease.pd, lease.sizes.recv_sges.max(1)), lease }
    }

    pub(in crate::verbs) fn suspend(&mut self) {
        self.window.suspend();
    }

    /// # Safety
    ///
    /// The queue pair and its track have been reset.
    pub(in crate::verbs) unsafe fn restart(&mut self) {
        dispatch!(RecvRing, &mut self.ring, ring => ring.reset());
        // SAFETY: the lease keeps the track alive, and this window replaces the only other.
        self.window = unsafe { Window::new(self.lease.track(Side::Recv)) };
    }

    /// The queue pair's number.
    pub fn qpn(&self) -> Qpn {
        self.lease.track(Side::Recv).qpn
    }

    /// How many more receives may be posted before one has to be polled.
    pub fn room(&self) -> u32 {
        self.lease.sizes.recv_depth - self.window.outstanding()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub(in crate::verbs) unsafe fn submit<'a>(
        &mut self,
        receives: impl Iterator<Item = (u64, impl Into<Scatter<'a, L>>)>,
    ) -> Result<(), Rejected> {
        // SAFETY: the intake has the ring's size, and the caller vouches for the memory.
        dispatch!(RecvRing, &mut self.ring, ring => unsafe { self.intake.submit((&mut self.window, ring), receives) })
    }
}

/// Gives a queue that has `submit` its methods for posting at both levels.
macro_rules! posts_receives {
    ($queue:ident<T: $transport:ident>: $post:ident, $post_all:ident => $($path:ident).+) => {
        impl<T: $transport> $queue<T, Safe> {
            /// Posts a receive, whose completion carries `id`.
            #[inline(always)]
            pub fn $post<'a>(&mut self, id: u64, into: impl Into<Scatter<'a>>) -> Result<(), Rejected> {
                self.$post_all([(id, into)])
            }

            /// Posts receives in order, with one doorbell. It stops at the first that is refused.
            #[inline(always)]
            pub fn $post_all<'a>(
                &mut self,
                receives: impl IntoIterator<Item = (u64, impl Into<Scatter<'a>>)>,
            ) -> Result<(), Rejected> {
                // SAFETY: a safe receive owns its memory.
                unsafe { self.$($path).+(receives.into_iter()) }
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
            #[inline(always)]
            pub unsafe fn $post<'a>(&mut self, id: u64, into: impl Into<Scatter<'a, Raw>>) -> Result<(), Rejected> {
                // SAFETY: the caller's duty is the same.
                unsafe { self.$post_all([(id, into)]) }
            }

            /// Posts receives in order, with one doorbell. It stops at the first that is refused.
            ///
            /// # Safety
            ///
            /// As for posting each alone.
            #[inline(always)]
            pub unsafe fn $post_all<'a>(
                &mut self,
                receives: impl IntoIterator<Item = (u64, impl Into<Scatter<'a, Raw>>)>,
            ) -> Result<(), Rejected> {
                // SAFETY: the caller's duty is the same.
                unsafe { self.$($path).+(receives.into_iter()) }
            }
        }
    };
}
pub(in crate::verbs) use posts_receives;

posts_receives!(RecvQueue<T: Receiving>: post, post_all => submit);
