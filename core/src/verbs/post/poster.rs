//! Checking and writing send requests, which is the same for every family.

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use super::{Rejected, Request};
use crate::backend::Service;
use crate::queue::{Action, Note, Payload, SIGNALED, Sends, Side, Target, Window, Work, likely};
use crate::verbs::completion::Summary;
use crate::verbs::memory::buf::{Chain, Extent};
use crate::verbs::memory::region::MAX_MESSAGE;
use crate::verbs::qp::{Lease, QpCore};
use crate::{Buf, Error, Features, Level, Quantity, Result, Transport};

const MAX_QUEUE_NUMBER: u32 = 0xff_ffff;
const ATOMIC_BYTES: u64 = 8;

/// All of posting that is the same for every family.
#[derive(Debug)]
pub(super) struct Poster<T, L> {
    pub window: Window,
    /// The identity of the protection domain.
    pd: usize,
    sges: u32,
    inline_bytes: u32,
    message_bytes: u32,
    features: Features,
    /// At the safe level, a request whose number has none of these bits is signalled.
    quiet_mask: u32,
    qp: NonNull<QpCore>,
    types: PhantomData<(T, L)>,
}

// SAFETY: it points to a `QpCore`, which is `Sync`.
unsafe impl<T: Send, L: Send> Send for Poster<T, L> {}
// SAFETY: as above.
unsafe impl<T: Sync, L: Sync> Sync for Poster<T, L> {}

/// Rings once for all that has been written, even if the caller's iterator unwinds: on some cards
/// a request is live before any doorbell, so it cannot be taken back.
struct Batch<'a, T, L, R: Sends> {
    poster: &'a mut Poster<T, L>,
    ring: &'a mut R,
    first: u32,
}

impl<T, L, R: Sends> Drop for Batch<'_, T, L, R> {
    #[inline]
    fn drop(&mut self) {
        let head = self.poster.window.head();
        if head != self.first {
            // SAFETY: a request has been written since the last ring.
            unsafe { self.ring.ring(head) }
        }
    }
}

/// A safe request that has been admitted. Unless another follows, it ends the batch, signalled.
struct Last<'a, 'b, 'c, T: Transport, L: Level, R: Sends> {
    batch: &'c mut Batch<'b, T, L, R>,
    request: ManuallyDrop<Request<'a, T, L>>,
    checked: (Payload<'a>, u32),
}

impl<T: Transport, L: Level, R: Sends> Drop for Last<'_, '_, '_, T, L, R> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the request is taken once. It has been admitted, and owns its memory.
        unsafe {
            let request = ManuallyDrop::take(&mut self.request).signaled(true);
            self.batch.poster.write(self.batch.ring, request, self.checked, false);
        }
    }
}

impl<T: Transport, L: Level> Poster<T, L> {
    /// # Safety
    ///
    /// The queue pair is new, outlives the poster, and gets no other.
    pub unsafe fn new(lease: &Lease) -> Self {
        Self {
            // SAFETY: the caller's duty is the same.
            window: unsafe { Window::new(lease.track(Side::Send)) },
            pd: lease.pd.identity(),
            sges: lease.sizes.send_sges,
            inline_bytes: lease.sizes.inline_bytes,
            message_bytes: lease.pd.device().control().max_message_bytes().min(MAX_MESSAGE),
            features: lease.pd.device().info().features,
            quiet_mask: (1 << (lease.sizes.send_depth / 2).max(1).ilog2()) - 1,
            qp: NonNull::from(&**lease),
            types: PhantomData,
        }
    }

    #[inline]
    fn qp(&self) -> &QpCore {
        // SAFETY: `new`'s caller keeps it alive.
        unsafe { self.qp.as_ref() }
    }

    /// Refuses what the queue cannot carry, and returns the size in bytes.
    #[inline]
    pub fn check(&self, work: &Work<'_>, payload: Payload<'_>) -> Result<u32> {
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
            Action::CompareSwap { at, .. } | Action::FetchAdd { at, .. } => {
                self.features.require(Features::ATOMICS)?;
                // The peer would fail both ends (IBTA 9.4.5). A raw test rig may want just that.
                if L::SAFE && !at.address.is_multiple_of(ATOMIC_BYTES) {
                    return Err(Error::Invalid(
                        "an atomic's remote address must be aligned to 8 bytes",
                    ));
                }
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

    /// The payload and the size of a request that passes every check and is nothing rare.
    #[inline]
    pub fn plain<'a>(&self, request: &Request<'a, T, L>) -> Option<(Payload<'a>, u32)> {
        if matches!(request.work.action, Action::Bind(_)) {
            return None;
        }
        let payload = request.data.plain(self.pd, Extent::Contents)?;
        Some((payload, self.check(&request.work, payload).ok()?))
    }

    /// The payload and the size of any request. Every kind of ring shares this code.
    fn check_any<'a>(
        &self,
        request: &Request<'a, T, L>,
        chain: &'a mut Chain,
    ) -> Result<(Payload<'a>, u32)> {
        let is_atomic =
            matches!(request.work.action, Action::CompareSwap { .. } | Action::FetchAdd { .. });
        let most = (Quantity::SendSges, if is_atomic { 1 } else { self.sges });
        let payload = request.data.resolve(self.pd, Extent::Contents, most, chain)?;
        // An atomic's limits are lower than its queue's, and so are the ones to state.
        if is_atomic {
            Quantity::SendSges.at_most(payload.sges().len() as u64, 1u32)?;
            Quantity::AtomicBytes.at_most(payload.bytes(), ATOMIC_BYTES)?;
        }
        // At the raw level the card decides. A plain buffer is too small to need this.
        if L::SAFE && !payload.is_inline() {
            Quantity::MessageBytes.at_most(payload.bytes(), self.message_bytes)?;
        }
        Ok((payload, self.check(&request.work, payload)?))
    }

    /// Writes a request, and rings for it if it is `alone`.
    ///
    /// # Safety
    ///
    /// The ring is this poster's, the window is open, and `payload` is the request's own and has
    /// been checked. The memory of a raw request is the card's until it completes.
    #[inline]
    pub unsafe fn write(
        &mut self,
        ring: &mut impl Sends,
        request: Request<'_, T, L>,
        (payload, len): (Payload<'_>, u32),
        alone: bool,
    ) {
        let Request { mut work, data, .. } = request;
        // A buffer comes back only behind a signalled request, so none may wait for ever for one.
        if L::SAFE && !work.signaled {
            work.signaled = self.window.is_closing()
                || self.window.head().wrapping_add(1) & self.quiet_mask == 0
                || alone && data.buf.as_ref().is_some_and(Buf::emptied_pool);
            if alone && !work.signaled {
                self.qp().cq(Side::Send).note_unsignaled();
            }
        }
        let note = Note {
            summary: Summary::new(work.id, len, work.action.opcode()),
            buf: data.buf.map(Buf::into_raw),
        };
        let sequence = self.window.head();
        // SAFETY: the caller's duty covers it, and a buffer has moved into the queue.
        unsafe {
            if T::SERVICE == Service::Datagram
                && let Target::Datagram(to) = work.target
                && let Some(hold) = to.address.hold()
            {
                self.window.hold(hold);
            }
            if let Some(mark) = ring.mark() {
                self.window.mark(mark | if work.signaled { SIGNALED } else { 0 });
            }
            let note = || self.window.push(sequence, note, L::SAFE);
            if alone {
                ring.post(sequence, &work, payload, note)
            } else {
                ring.write(sequence, &work, payload, note)
            }
        }
    }

    /// Checks and writes any request, and rings for it if it is `alone`.
    ///
    /// # Safety
    ///
    /// The ring is this poster's, and the memory of a raw request is the card's until it completes.
    #[cold]
    #[inline(never)]
    pub unsafe fn submit_any(
        &mut self,
        ring: &mut impl Sends,
        mut request: Request<'_, T, L>,
        alone: bool,
    ) -> Result<(), Rejected> {
        let mut chain = Chain::new();
        let checked = self.check_any(&request, &mut chain);
        let checked = checked.and_then(|checked| self.window.reserve(ring).map(|()| checked));
        let bind = if let Action::Bind(bind) = request.work.action { Some(bind) } else { None };
        // SAFETY: this is the queue pair's poster, and its window has been opened.
        let held = checked.and_then(|checked| unsafe {
            if let Some(bind) = bind {
                let hold = bind.hold(self.qp())?;
                self.window.hold(hold);
                // The window can be freed only once its bind is known to have completed.
                request.work.signaled |= L::SAFE;
            }
            Ok(checked)
        });
        match held {
            // SAFETY: the caller's duty covers what has not been checked.
            Ok(checked) => unsafe { self.write(ring, request, checked, alone) },
            Err(error) => return Err(Rejected { error, index: 0, buf: request.data.buf }),
        }
        bind.inspect(|bind| bind.commit());
        Ok(())
    }

    /// Posts a batch. It is as unsafe as `submit_any`.
    #[inline]
    pub unsafe fn submit_all<'a>(
        &mut self,
        ring: &mut impl Sends,
        mut requests: impl Iterator<Item = Request<'a, T, L>>,
    ) -> Result<(), Rejected> {
        let mut batch = Batch { first: self.window.head(), poster: self, ring };
        // SAFETY: the caller's duty covers what is not checked here.
        unsafe {
            if !L::SAFE {
                for request in requests {
                    match batch.admit(&request) {
                        Some(checked) => batch.poster.write(batch.ring, request, checked, false),
                        None => batch.add_any(request)?,
                    }
                }
                return Ok(());
            }
            // A request is signalled unless the next is sure to follow it, and the next is asked for
            // only once this one is sure to be posted.
            let mut next = || requests.next().map(ManuallyDrop::new);
            let Some(mut request) = next() else { return Ok(()) };
            loop {
                let Some(checked) = batch.admit(&request) else {
                    batch.add_any(ManuallyDrop::into_inner(request).signaled(true))?;
                    let Some(following) = next() else { return Ok(()) };
                    request = following;
                    continue;
                };
                let last = Last { batch: &mut batch, request, checked };
                let Some(following) = next() else { return Ok(()) };
                request =
                    ManuallyDrop::new(ManuallyDrop::take(&mut ManuallyDrop::new(last).request));
                if !request.work.signaled && batch.poster.plain(&following).is_none() {
                    request.work.signaled = true;
                }
                batch.poster.write(batch.ring, ManuallyDrop::into_inner(request), checked, false);
                request = following;
            }
        }
    }
}

impl<T: Transport, L: Level, R: Sends> Batch<'_, T, L, R> {
    /// As [`Poster::plain`], for a request that there is room for too.
    #[inline]
    fn admit<'a>(&mut self, request: &Request<'a, T, L>) -> Option<(Payload<'a>, u32)> {
        if likely(self.poster.window.try_reserve(self.ring)) {
            self.poster.plain(request)
        } else {
            None
        }
    }

    /// It is as unsafe as [`Poster::submit_any`].
    #[inline]
    unsafe fn add_any(&mut self, request: Request<'_, T, L>) -> Result<(), Rejected> {
        core::hint::cold_path();
        // SAFETY: the caller's duty is the same.
        let outcome = unsafe { self.poster.submit_any(self.ring, request.rebuilt(), false) };
        outcome.map_err(|rejected| Rejected {
            index: self.poster.window.head().wrapping_sub(self.first) as usize,
            ..rejected
        })
    }
}
