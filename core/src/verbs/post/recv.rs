//! The receive half of a queue pair, and what it shares with shared receive queues.

use core::marker::PhantomData;

use super::{Gather, Rejected, Scatter};
use crate::backend::{RecvRing, Service};
use crate::family::dispatch;
use crate::queue::{Note, Payload, Receives, Ring, Side, Window};
use crate::raw::{Raw, Sge};
use crate::verbs::completion::Summary;
use crate::verbs::memory::buf::{Chain, Extent};
use crate::verbs::memory::region::MAX_MESSAGE;
use crate::verbs::qp::Lease;
use crate::{
    Buf, GRH_BYTES, Level, Opcode, Pd, Qpn, Quantity, Receiving, Reliable, Result, Safe, Transport,
};

/// A ring of receives, with the poster's place in it.
pub(in crate::verbs) trait Offers {
    /// Whether posting is worth inlining into the caller.
    #[inline(always)]
    fn is_inlined(&self) -> bool {
        true
    }

    /// Whether one more receive may be written, with no call to `reserve`.
    fn is_open(&self) -> bool;

    /// Makes sure that one more receive may be written.
    fn reserve(&mut self) -> Result<()>;

    /// Writes one receive, and rings for it if it is `alone`. `owning` says whether this queue's receives may have buffers.
    ///
    /// # Safety
    ///
    /// It is open, the list fits the ring, and its memory is the card's until it completes.
    unsafe fn push(&mut self, note: Note, owning: bool, sges: &[Sge], alone: bool);

    /// # Safety
    ///
    /// A receive has been written since the last ring.
    unsafe fn ring(&mut self);
}

impl<R: Receives> Offers for (&mut Window, &mut R) {
    #[inline(always)]
    fn is_inlined(&self) -> bool {
        self.1.is_inlined()
    }

    #[inline(always)]
    fn is_open(&self) -> bool {
        self.0.is_open()
    }

    fn reserve(&mut self) -> Result<()> {
        self.0.reserve(self.1)
    }

    #[inline(always)]
    unsafe fn push(&mut self, note: Note, owning: bool, sges: &[Sge], alone: bool) {
        // SAFETY: the caller's duty is the same.
        unsafe {
            let sequence = self.0.head();
            self.0.push(sequence, note, owning);
            if alone { self.1.post(sequence, sges) } else { self.1.write(sequence, sges) }
        }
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

    #[inline(always)]
    fn check(&self, payload: Payload<'_>) -> Result<u32> {
        if let Payload::List(sges) = payload {
            Quantity::RecvSges.at_most(sges.len() as u64, self.sges)?;
        }
        let bytes = payload.bytes();
        Quantity::MessageBytes.at_most(bytes, MAX_MESSAGE).map(|()| bytes as u32)
    }

    /// The memory and the size of a receive that can be written at once and is nothing rare.
    #[inline(always)]
    pub fn plain<'a>(
        &self,
        queue: &impl Offers,
        Scatter(memory): &Scatter<'a, L>,
    ) -> Option<(Payload<'a>, u32)> {
        let payload = memory.plain(self.pd, Self::EXTENT).filter(|_| queue.is_open())?;
        Some((payload, self.check(payload).ok()?))
    }

    /// # Safety
    ///
    /// As for [`Offers::push`], and `payload` is the buffer's if there is one.
    #[inline(always)]
    unsafe fn write(
        queue: &mut impl Offers,
        id: u64,
        buf: Option<Buf>,
        (payload, len): (Payload<'_>, u32),
        alone: bool,
    ) {
        let buf = buf.map(|mut buf| {
            buf.offer(Self::LEAD);
            buf.into_raw()
        });
        // SAFETY: the caller's duty is the same.
        unsafe {
            queue.push(
                Note { summary: Summary::new(id, len, Opcode::Recv), buf },
                L::SAFE,
                payload.sges(),
                alone,
            )
        }
    }

    /// Posts a receive that [`plain`](Self::plain) has passed.
    ///
    /// # Safety
    ///
    /// The ring takes lists of this size, and the memory of a raw receive is the card's until it
    /// completes.
    #[inline(always)]
    pub unsafe fn submit(
        &self,
        mut queue: impl Offers,
        id: u64,
        into: Scatter<'_, L>,
        checked: (Payload<'_>, u32),
    ) {
        // SAFETY: the caller's duty covers what has not been checked.
        unsafe { Self::write(&mut queue, id, into.0.buf, checked, true) }
    }

    /// Checks and writes any receive, the `index`th of its batch. It is as unsafe as `submit`.
    #[cold]
    #[inline(never)]
    unsafe fn write_any(
        &self,
        queue: &mut impl Offers,
        id: u64,
        memory: Gather<'_, L>,
        index: usize,
    ) -> Result<(), Rejected> {
        let mut chain = Chain::new();
        let checked = memory
            .resolve(self.pd, Self::EXTENT, (Quantity::RecvSges, self.sges), &mut chain)
            .and_then(|payload| {
                let len = self.check(payload)?;
                queue.reserve().map(|()| (payload, len))
            });
        match checked {
            // SAFETY: the caller's duty covers what has not been checked.
            Ok(checked) => unsafe { Self::write(queue, id, memory.buf, checked, false) },
            Err(error) => return Err(Rejected { error, index, buf: memory.buf }),
        }
        Ok(())
    }

    /// Posts receives with one doorbell. It is as unsafe as `submit`.
    #[inline(always)]
    pub unsafe fn submit_all<'a>(
        &self,
        queue: impl Offers,
        receives: impl Iterator<Item = (u64, impl Into<Scatter<'a, L>>)>,
    ) -> Result<(), Rejected> {
        let Batch { queue, written } = &mut Batch { queue, written: 0 };
        for (id, memory) in receives {
            let memory = memory.into();
            // SAFETY: the caller's duty covers what is not checked here.
            unsafe {
                match self.plain(queue, &memory) {
                    Some(checked) => Self::write(queue, id, memory.0.buf, checked, false),
                    None => self.write_any(queue, id, memory.0.rebuilt(), *written)?,
                }
            }
            *written += 1;
        }
        Ok(())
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
}

/// Gives a queue its unsafe `submit` and `submit_all`. `$offers` joins `$ring` with the rest of `$this`.
macro_rules! submits_receives {
    ($queue:ident: $kind:ident, |$this:ident, $ring:ident| $offers:expr) => {
        impl<T: Transport, L: Level> $queue<T, L> {
            /// All that is rare or wrong leaves by one call, which nothing follows.
            #[cfg_attr(not(debug_assertions), inline(always))]
            pub(in crate::verbs) unsafe fn submit(&mut self, id: u64, into: Scatter<'_, L>) -> Result<(), Rejected> {
                let $this = self;
                // SAFETY: the intake has the ring's size, and the caller vouches for the memory.
                unsafe {
                    dispatch!($kind, &mut $this.ring, $ring => {
                        let queue = $offers;
                        if queue.is_inlined() && let Some(checked) = $this.intake.plain(&queue, &into) {
                            $this.intake.submit(queue, id, into, checked);
                            return Ok(());
                        }
                    });
                    $this.submit_any(id, into.rebuilt())
                }
            }

            #[cold]
            #[inline(never)]
            unsafe fn submit_any(&mut self, id: u64, into: Scatter<'_, L>) -> Result<(), Rejected> {
                // SAFETY: the caller's duty is the same.
                unsafe { self.submit_all(core::iter::once((id, into))) }
            }

            #[cfg_attr(not(debug_assertions), inline(always))]
            pub(in crate::verbs) unsafe fn submit_all<'a>(
                &mut self,
                receives: impl Iterator<Item = (u64, impl Into<Scatter<'a, L>>)>,
            ) -> Result<(), Rejected> {
                let $this = self;
                // SAFETY: the intake has the ring's size, and the caller vouches for the memory.
                dispatch!($kind, &mut $this.ring, $ring => unsafe { $this.intake.submit_all($offers, receives) })
            }
        }
    };
}
pub(in crate::verbs) use submits_receives;

submits_receives!(RecvQueue: RecvRing, |queue, ring| (&mut queue.window, ring));

/// Gives a queue that has `submit` and `submit_all` its methods for posting at both levels.
macro_rules! posts_receives {
    ($queue:ident<T: $transport:ident>: $post:ident, $post_all:ident $(via $half:ident)?) => {
        impl<T: $transport> $queue<T, Safe> {
            /// Posts a receive, whose completion carries `id`.
            #[inline(always)]
            pub fn $post<'a>(&mut self, id: u64, into: impl Into<Scatter<'a>>) -> Result<(), Rejected> {
                // SAFETY: a safe receive owns its memory.
                unsafe { self$(.$half)?.submit(id, into.into()) }
            }

            /// Posts receives in order, with one doorbell. It stops at the first that is refused.
            #[inline(always)]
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
            #[inline(always)]
            pub unsafe fn $post<'a>(&mut self, id: u64, into: impl Into<Scatter<'a, Raw>>) -> Result<(), Rejected> {
                // SAFETY: the caller's duty is the same.
                unsafe { self$(.$half)?.submit(id, into.into()) }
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
                unsafe { self$(.$half)?.submit_all(receives.into_iter()) }
            }
        }
    };
}
pub(in crate::verbs) use posts_receives;

posts_receives!(RecvQueue<T: Receiving>: post, post_all);
