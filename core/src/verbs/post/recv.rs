//! The receive half of a queue pair, and the methods for posting that it shares with others.

use super::{Intake, Offers, Rejected, Scatter};
use crate::backend::RecvRing;
use crate::families::dispatch;
use crate::queue::{Ring, Side, Window};
use crate::raw::Raw;
use crate::verbs::qp::Lease;
use crate::{Level, Qpn, Receiving, Reliable, Result, Safe, Transport};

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
            #[inline]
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

            #[inline]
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
