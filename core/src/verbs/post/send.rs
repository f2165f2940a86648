//! The send half of a queue pair.

use core::marker::PhantomData;

use super::{Rejected, Request};
use crate::backend::{SendRing, Service};
use crate::family::dispatch;
use crate::queue::{Action, Note, Payload, Ring, Sends, Side, Target, Window, Work};
use crate::raw::Raw;
use crate::verbs::memory::buf::Extent;
use crate::verbs::memory::region::MAX_MESSAGE;
use crate::verbs::qp::Lease;
use crate::{Buf, Error, Features, Level, Qpn, Quantity, Reliable, Result, Safe, Transport};

const MAX_QUEUE_NUMBER: u32 = 0xff_ffff;
const ATOMIC_BYTES: u64 = 8;

/// The send half of a queue pair, from [`QueuePair::split`](crate::QueuePair::split).
#[derive(Debug)]
pub struct SendQueue<T: Transport = Reliable, L: Level = Safe> {
    ring: SendRing,
    poster: Poster<T, L>,
    pub(in crate::verbs) lease: Lease,
}

/// All of posting that is the same for every family.
#[derive(Debug)]
struct Poster<T, L> {
    window: Window,
    /// The identity of the protection domain.
    pd: usize,
    sges: u32,
    inline_bytes: u32,
    features: Features,
    /// At the safe level, a request whose number has none of these bits is signalled.
    quiet_mask: u32,
    types: PhantomData<(T, L)>,
}

/// Rings once for all that has been written, even if the caller's iterator unwinds: on some cards
/// a request is live before any doorbell, so it cannot be taken back.
struct Batch<'a, T, L, R: Sends> {
    poster: &'a mut Poster<T, L>,
    ring: &'a mut R,
    first: u32,
}

impl<T, L, R: Sends> Drop for Batch<'_, T, L, R> {
    #[inline(always)]
    fn drop(&mut self) {
        let head = self.poster.window.head();
        if head != self.first {
            // SAFETY: a request has been written since the last ring.
            unsafe { self.ring.ring(head) }
        }
    }
}

impl<T: Transport, L: Level> Poster<T, L> {
    /// Refuses what the queue cannot carry, and returns the size in bytes.
    #[inline(always)]
    fn check(&self, work: &Work<'_>, payload: Payload<'_>) -> Result<u32> {
        if let Payload::List(sges) = payload {
            Quantity::SendSges.at_most(sges.len() as u64, self.sges)?;
        }
        let bytes = payload.bytes();
        if payload.is_inline() {
            Quantity::InlineBytes.at_most(bytes, self.inline_bytes)?;
        } else {
            Quantity::MessageBytes.at_most(bytes, MAX_MESSAGE)?;
        }
        match work.action {
            Action::CompareSwap { .. } | Action::FetchAdd { .. } => {
                self.features.require(Features::ATOMICS)?;
                Quantity::AtomicBytes.within(bytes, ATOMIC_BYTES, ATOMIC_BYTES)?;
                Quantity::SendSges.at_most(payload.sges().len() as u64, 1u32)?;
            }
            Action::SendInvalidate(_) | Action::Invalidate(_) => {
                self.features.require(Features::INVALIDATE)?
            }
            Action::Bind(bind) => bind.check(self.pd)?,
            _ => {}
        }
        match work.target {
            Target::Datagram(to) if to.address.pd.identity() != self.pd => {
                return Err(Error::Invalid(
                    "the address handle belongs to another protection domain",
                ));
            }
            Target::Datagram(to) => Quantity::QueueNumber.at_most(to.qpn.0, MAX_QUEUE_NUMBER)?,
            Target::Xrc(srqn) => Quantity::QueueNumber.at_most(srqn.0, MAX_QUEUE_NUMBER)?,
            Target::Peer if T::SERVICE == Service::XrcSend && !work.action.is_local() => {
                return Err(Error::Invalid(
                    "an XRC request must name a shared receive queue with `via`",
                ));
            }
            Target::Peer => {}
        }
        Ok(bytes as u32)
    }

    /// Whether `request` would pass every check but that for room.
    fn accepts(&self, request: &Request<'_, T, L>) -> bool {
        match &request.data.buf {
            None => self.check(&request.work, request.data.payload).is_ok(),
            Some(buf) => buf
                .list(self.pd, Extent::Contents, (Quantity::SendSges, self.sges))
                .is_ok_and(|sges| self.check(&request.work, Payload::List(&sges)).is_ok()),
        }
    }

    /// Checks and writes a request, and rings for it if it is `alone`. `ends_batch` is asked only
    /// of a request that is sure to be posted, and that would otherwise go unsignalled.
    ///
    /// # Safety
    ///
    /// The ring is this poster's, and the memory of a raw request is the card's until it completes.
    #[inline(always)]
    unsafe fn submit(
        &mut self,
        ring: &mut impl Sends,
        request: Request<'_, T, L>,
        alone: bool,
        ends_batch: impl FnOnce(&Self) -> bool,
    ) -> Result<(), (Error, Option<Buf>)> {
        let Request { work, data, .. } = request;
        // SAFETY: the caller vouches for raw memory, and a buffer moves into the queue.
        unsafe {
            let (payload, buf) = match data.buf.filter(|_| L::SAFE) {
                None => (data.payload, None),
                Some(buf) => match buf.single(self.pd, Extent::Contents) {
                    Some(sge) => (Payload::One(sge), Some(buf)),
                    None => return self.submit_chain(ring, work, buf, alone, ends_batch),
                },
            };
            self.write(ring, work, payload, buf, alone, ends_batch)
        }
    }

    #[cold]
    #[inline(never)]
    unsafe fn submit_chain(
        &mut self,
        ring: &mut impl Sends,
        work: Work<'_>,
        buf: Buf,
        alone: bool,
        ends_batch: impl FnOnce(&Self) -> bool,
    ) -> Result<(), (Error, Option<Buf>)> {
        match buf.list(self.pd, Extent::Contents, (Quantity::SendSges, self.sges)) {
            // SAFETY: the entries are the buffer's, which moves into the queue.
            Ok(sges) => unsafe {
                self.write(ring, work, Payload::List(&sges), Some(buf), alone, ends_batch)
            },
            Err(error) => Err((error, Some(buf))),
        }
    }

    #[inline(always)]
    unsafe fn write(
        &mut self,
        ring: &mut impl Sends,
        mut work: Work<'_>,
        payload: Payload<'_>,
        buf: Option<Buf>,
        alone: bool,
        ends_batch: impl FnOnce(&Self) -> bool,
    ) -> Result<(), (Error, Option<Buf>)> {
        let len = match self
            .check(&work, payload)
            .and_then(|len| self.window.reserve(ring).map(|()| len))
        {
            Ok(len) => len,
            Err(error) => return Err((error, buf)),
        };
        // A buffer comes back only behind a signalled request, so none may wait for ever for one.
        if L::SAFE && !work.signaled {
            work.signaled = self.window.is_closing()
                || self.window.head().wrapping_add(1) & self.quiet_mask == 0
                || ends_batch(self);
        }
        let note =
            Note { id: work.id, buf: buf.map(Buf::into_raw), len, opcode: work.action.opcode() };
        // SAFETY: there is room, the request has been checked, and the caller vouches for its memory.
        unsafe {
            let sequence = self.window.push(note);
            if alone {
                ring.post(sequence, &work, payload)
            } else {
                ring.write(sequence, &work, payload)
            }
        }
        if let Action::Bind(bind) = work.action {
            bind.commit();
        }
        Ok(())
    }

    #[inline(always)]
    unsafe fn submit_all<'a>(
        &mut self,
        ring: &mut impl Sends,
        mut requests: impl Iterator<Item = Request<'a, T, L>>,
    ) -> Result<(), Rejected> {
        let batch = &mut Batch { first: self.window.head(), poster: self, ring };
        // The next request, if it has been asked for already.
        let mut following = None;
        while let Some(request) = following.take().unwrap_or_else(|| requests.next()) {
            let ends_batch = |poster: &Self| {
                !following.insert(requests.next()).as_ref().is_some_and(|next| poster.accepts(next))
            };
            if let Err((error, buf)) =
                // SAFETY: the caller's duty is the same.
                unsafe { batch.poster.submit(batch.ring, request, false, ends_batch) }
            {
                let index = batch.poster.window.head().wrapping_sub(batch.first) as usize;
                return Err(Rejected { error, index, buf });
            }
        }
        Ok(())
    }
}

impl<T: Transport, L: Level> SendQueue<T, L> {
    /// # Safety
    ///
    /// The ring is that of `lease`'s queue pair, which is new and gets no other send half.
    pub(in crate::verbs) unsafe fn new(ring: SendRing, lease: Lease) -> Self {
        let poster = Poster {
            // SAFETY: the lease keeps the track alive.
            window: unsafe { Window::new(lease.track(Side::Send)) },
            pd: lease.pd.identity(),
            sges: lease.sizes.send_sges,
            inline_bytes: lease.sizes.inline_bytes,
            features: lease.pd.device().info().features,
            quiet_mask: (1 << (lease.sizes.send_depth / 2).max(1).ilog2()) - 1,
            types: PhantomData,
        };
        Self { ring, poster, lease }
    }

    pub(in crate::verbs) fn suspend(&mut self) {
        self.poster.window.suspend();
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

    #[cfg_attr(not(debug_assertions), inline(always))]
    unsafe fn submit(&mut self, request: Request<'_, T, L>) -> Result<(), Rejected> {
        // SAFETY: the ring is the poster's, and the caller vouches for the memory.
        dispatch!(SendRing, &mut self.ring, ring => unsafe { self.poster.submit(ring, request, true, |_| false) })
            .map_err(|(error, buf)| Rejected { error, index: 0, buf })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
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
    #[inline(always)]
    pub fn post(&mut self, request: Request<'_, T>) -> Result<(), Rejected> {
        // SAFETY: a safe request owns its memory.
        unsafe { self.submit(request) }
    }

    /// Posts requests in order, with one doorbell. It stops at the first that is refused.
    #[inline(always)]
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
    #[inline(always)]
    pub unsafe fn post(&mut self, request: Request<'_, T, Raw>) -> Result<(), Rejected> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.submit(request) }
    }

    /// Posts requests in order, with one doorbell. It stops at the first that is refused.
    ///
    /// # Safety
    ///
    /// As for [`post`](Self::post), for each.
    #[inline(always)]
    pub unsafe fn post_all<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a, T, Raw>>,
    ) -> Result<(), Rejected> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.submit_all(requests.into_iter()) }
    }
}
