//! Posting one work request, which is the same for sends and receives and for every family.

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use super::Rejected;
use super::check::{Checked, Limits, Rules};
use super::data::{Data, Wr};
use crate::queue::{Action, Cursor, PostCursor, Recording, Side, Work, likely};
use crate::types::Service;
use crate::verbs::memory::buf::Chain;
use crate::verbs::qp::QpCore;
use crate::{AddressHandle, Error, GRH_BYTES, Level, Pd, Result, Transport};

/// A request has one hold, and a datagram's may be for its address handle.
const LENT_DATAGRAM: Error =
    Error::Invalid("a datagram takes a `Buf` or inline bytes, and no frozen or exposed memory");

/// The poster's side of a queue, but for its ring. `C` is its [`Cursor`].
///
/// Its unsafe methods must be given that queue's ring, and requests of the queue's side. The memory
/// of a raw request must be the card's until the request completes.
#[derive(Debug)]
pub(in crate::verbs) struct Poster<T, L, C = PostCursor> {
    pub cursor: C,
    pub(super) limits: Limits,
    /// At the safe level, a send whose number has none of these bits is signalled.
    quiet_mask: u32,
    /// For a send queue, its QP.
    qp: Option<NonNull<QpCore>>,
    types: PhantomData<(T, L)>,
}

// SAFETY: it points to a `QpCore`, which is `Sync`.
unsafe impl<T: Send, L: Send, C: Send> Send for Poster<T, L, C> {}
// SAFETY: as above.
unsafe impl<T: Sync, L: Sync, C: Sync> Sync for Poster<T, L, C> {}

impl<T: Transport, L: Level> Poster<T, L> {
    /// # Safety
    ///
    /// The QP is new, outlives the poster, and gets no other for its sends.
    pub unsafe fn for_sends(qp: &QpCore) -> Self {
        Self {
            // SAFETY: the caller's duty is the same.
            cursor: unsafe { PostCursor::new(qp.queue(Side::Send)) },
            limits: Limits::new(&qp.pd, qp.sizes.send_sges, qp.sizes.inline_bytes),
            quiet_mask: (1 << (qp.sizes.send_depth / 2).max(1).ilog2()) - 1,
            qp: Some(qp.into()),
            types: PhantomData,
        }
    }
}

impl<T: Transport, L: Level, C> Poster<T, L, C> {
    pub(super) const RULES: Rules = Rules {
        is_safe: L::SAFE,
        is_xrc: matches!(T::SERVICE, Service::XrcSend),
        lead: if matches!(T::SERVICE, Service::Datagram) { GRH_BYTES as u32 } else { 0 },
    };

    pub fn for_receives(cursor: C, pd: &Pd, sges: u32) -> Self {
        Self {
            cursor,
            limits: Limits::new(pd, sges, 0),
            quiet_mask: 0,
            qp: None,
            types: PhantomData,
        }
    }

    /// How many SGEs a request may have.
    pub fn sges(&self) -> u32 {
        self.limits.sges
    }

    #[inline]
    fn qp<'a>(&self) -> Option<&'a QpCore> {
        // SAFETY: `for_sends`'s caller keeps it alive for as long as any method of ours runs.
        self.qp.map(|qp| unsafe { qp.as_ref() })
    }

    /// Posts a request and rings for it, unless it is rare or wrong. If it returns true, the
    /// request's buffer has moved into the queue.
    #[inline(always)]
    pub unsafe fn post_plain<R>(&mut self, ring: &mut R, wr: &mut ManuallyDrop<Wr<'_>>) -> bool
    where
        C: Cursor<R>,
    {
        let Some(checked) = self.limits.plain(Self::RULES, wr) else { return false };
        if !self.cursor.is_open() {
            return false;
        }
        // SAFETY: it has been checked, there is room, and the caller vouches for the rest.
        unsafe { self.write(ring, wr, checked, true) };
        true
    }

    /// Writes a request, whose buffer moves into the queue, and rings for it if it is `alone`.
    ///
    /// # Safety
    ///
    /// The cursor is open, and the request has been checked.
    #[inline(always)]
    pub(super) unsafe fn write<R>(
        &mut self,
        ring: &mut R,
        wr: &mut ManuallyDrop<Wr<'_>>,
        (payload, len): Checked<'_>,
        alone: bool,
    ) where
        C: Cursor<R>,
    {
        let (qp, Wr { work, data }) = (self.qp(), &mut **wr);
        let mut buf = match data {
            Data::Buf(buf) if L::SAFE => Some(buf),
            _ => None,
        };
        if let (Action::Recv, Some(buf)) = (work.action, &mut buf) {
            buf.offer(Self::RULES.lead);
        }
        if let Some(cursor) = self.cursor.ordered() {
            // A buffer comes back only behind a signalled send, so none may wait for ever for one.
            if L::SAFE && !likely(work.is_signaled()) {
                work.set(
                    Work::SIGNALED,
                    cursor.is_closing()
                        || cursor.head().wrapping_add(1) & self.quiet_mask == 0
                        || alone && buf.as_ref().is_some_and(|buf| buf.emptied_pool()),
                );
                if let Some(qp) = qp.filter(|_| alone && !work.is_signaled()) {
                    qp.cq(Side::Send).note_unsignaled();
                }
            }
            if T::SERVICE == Service::Datagram
                && let Action::Datagram { to, .. } = work.action
                && let Some(hold) = AddressHandle::hold(to)
            {
                // SAFETY: a queue of datagrams allows holds, and this request is the next.
                unsafe { cursor.hold(hold) };
            }
        }
        let buf = L::SAFE.then(|| buf.map(|buf| buf.as_raw()));
        let recording = Recording { len, opcode: work.action.opcode(), buf };
        // SAFETY: the caller's duty covers it.
        unsafe { self.cursor.write(ring, work, payload, recording, alone) }
    }

    /// Checks and writes any request, and rings for it if it is `alone`.
    #[cold]
    #[inline(never)]
    pub unsafe fn post_any<R>(
        &mut self,
        ring: &mut R,
        mut wr: Wr<'_>,
        alone: bool,
    ) -> Result<(), Rejected>
    where
        C: Cursor<R>,
    {
        let mut chain = Chain::new();
        let checked = self.limits.any(Self::RULES, &wr, &mut chain).and_then(|checked| {
            self.cursor.reserve(ring)?;
            let (Some(qp), Some(cursor)) = (self.qp(), self.cursor.ordered()) else {
                return Ok(checked);
            };
            let hold = match (wr.bind(), &wr.data) {
                // SAFETY: this is the QP's poster, its cursor is open, and the bind is written next.
                (Some(bind), _) => unsafe { bind.hold(qp) }?,
                (_, Data::Lent(_)) if T::SERVICE == Service::Datagram => return Err(LENT_DATAGRAM),
                // SAFETY: this is the QP's poster.
                (_, Data::Lent(bytes)) => unsafe { bytes.hold_on(qp) }?,
                _ => return Ok(checked),
            };
            // SAFETY: holds have been allowed, and this request is the next.
            unsafe { cursor.hold(hold) };
            wr.work = wr.with_next_key();
            // What it holds can be freed only once it is known to have completed.
            wr.work.set(Work::SIGNALED, L::SAFE || wr.work.is_signaled());
            Ok(checked)
        });
        let checked = match checked {
            Ok(checked) => checked,
            Err(error) => return Err(Rejected { error, index: 0, buf: wr.data.into_buf() }),
        };
        let bind = wr.bind();
        // SAFETY: it has been checked, there is room, and the caller vouches for the rest.
        unsafe { self.write(ring, &mut ManuallyDrop::new(wr), checked, alone) };
        bind.inspect(|bind| bind.commit());
        Ok(())
    }
}
