//! Shared receive queues.

use core::marker::PhantomData;
use core::ops::Deref;

use super::cq::{Reader, Reservation, Retiree, Retiring};
use super::post::{Lane, Poster, posts_receives};
use crate::backend::{Counted, Owned, Private, SharedRing, SrqObject, SrqSpec};
use crate::families::dispatch;
use crate::queue::{FreeList, Shape, SharedReceives, SharedSlots, Side, WorkQueue};
use crate::raw::Raw;
use crate::{
    Buf, CloseError, Cq, CqHandle, Error, Features, Level, Pd, Qpn, Quantity, Receiving, Rejected,
    Reliable, Result, Safe, Scatter, Srqn, Transport, Xrc, XrcDomain,
};

/// Completions name a receive by 16 bits.
pub(super) const MAX_DEPTH: u32 = 1 << 16;

/// What a shared receive queue is created with. A plain number converts to it, as the depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqConfig {
    depth: u32,
    sges: u32,
}

impl SrqConfig {
    /// A queue for `depth` receives of one scatter entry each.
    pub fn new(depth: u32) -> Self {
        Self { depth, sges: 1 }
    }

    /// How many scatter entries a receive may have, at least.
    #[must_use]
    pub fn sges(self, sges: u32) -> Self {
        Self { sges: sges.max(1), ..self }
    }
}

impl From<u32> for SrqConfig {
    fn from(depth: u32) -> Self {
        Self::new(depth)
    }
}

/// An XRC queue has a completion queue of its own, because its queue pairs may be another user's.
#[derive(Debug)]
struct XrcPart {
    queue: WorkQueue,
    cq: Reservation,
    retiring: Retiring,
    _domain: XrcDomain,
}

#[derive(Debug)]
pub(super) struct SrqCore {
    pub object: Owned<dyn SrqObject>,
    pub slots: Private<SharedSlots>,
    pub shape: Shape,
    xrc: Option<XrcPart>,
    pub pd: Pd,
}

impl SrqCore {
    /// Destroys an XRC queue, which is the only way to stop it, and takes it off its CQ. If the card
    /// refuses, it stays there, unless it has been dropped. The queue is in its table.
    pub fn leave_cq(&self, reader: &mut Reader, is_dropped: bool) -> Result<()> {
        let Some(XrcPart { queue, cq, .. }) = &self.xrc else { return Ok(()) };
        let device = self.pd.device();
        let _gate = device.xrc_gate();
        let outcome = self.object.close();
        if outcome.is_ok() || is_dropped {
            // SAFETY: the queue completes on that CQ. Its receives that complete later, if the card
            // has not stopped it, are in slots that leak.
            unsafe { cq.cq.remove(reader, &device.tables().xrc_srqs, queue) };
        }
        outcome
    }
}

impl Drop for SrqCore {
    fn drop(&mut self) {
        if self.object.close().is_ok() {
            for buf in self.slots.abandon().filter_map(|wr| wr.buf) {
                // SAFETY: the card no longer has the queue, so the receive will never complete.
                drop(unsafe { Buf::from_raw(buf) });
            }
        }
    }
}

/// Names a shared receive queue when a queue pair is created, while another thread may be posting
/// to it. An [`Srq`] dereferences to one.
#[derive(Clone, Debug)]
pub struct SrqHandle<T: Transport = Reliable, L: Level = Safe> {
    pub(super) core: Counted<SrqCore>,
    types: PhantomData<(T, L)>,
}

impl<T: Transport, L: Level> SrqHandle<T, L> {
    /// The number by which events and XRC senders name the queue.
    pub fn number(&self) -> Srqn {
        Srqn(self.core.object.id().number)
    }

    /// How many receives may be outstanding.
    pub fn depth(&self) -> u32 {
        self.core.slots.depth()
    }

    /// A handle that lives on its own.
    pub fn handle(&self) -> Self {
        self.clone()
    }
}

impl<T: Receiving> SrqHandle<T, Raw> {
    /// A handle for the QPs of another transport. At the raw level, all can share one queue.
    pub fn for_transport<U: Receiving>(&self) -> SrqHandle<U, Raw> {
        SrqHandle { core: self.core.clone(), types: PhantomData }
    }
}

/// A receive queue that many queue pairs of one transport draw from, and the right to post to it.
///
/// It is destroyed after the last of those queue pairs. A receive that a dropped queue pair had
/// taken yields no completion; its buffer returns to its pool.
///
#[doc = crate::verbs::example!(domains)]
/// let mut srq = pd.create_srq(8)?;
/// let mut pool = pd.create_pool(8, 64)?;
/// while let Ok(buf) = pool.take() {
///     srq.post(0, buf)?;
/// }
///
/// for _client in 0..2 {
///     let qp = pd.create_qp_with_srq(&cq, &cq, &srq, QpConfig::reliable())?;
/// #   let mut peer_qp = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable().inline_bytes(8))?;
/// #   peer_qp.connect(&qp.endpoint()?)?;
///     qp.connect(&peer_qp.endpoint()?)?;
///     peer_qp.post_send(Request::send(b"hello"))?;
///
///     let received = cq.wait(timeout)?.success()?;
///     assert_eq!((received.qpn(), received.data()), (qp.qpn(), &b"hello"[..]));
/// }
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Srq<T: Transport = Reliable, L: Level = Safe> {
    lane: Lane<T, L, SharedRing, FreeList>,
    /// Whether it is an XRC queue that its poller can still find.
    is_in_table: bool,
    handle: SrqHandle<T, L>,
}

impl Pd {
    /// Creates a shared receive queue for the safe level. Its transport is that of its queue pairs.
    pub fn create_srq<T: Receiving>(&self, config: impl Into<SrqConfig>) -> Result<Srq<T>> {
        Srq::new(self, config.into())
    }

    /// Creates a shared receive queue for the [`raw`](crate::raw) level.
    pub fn create_raw_srq<T: Receiving>(
        &self,
        config: impl Into<SrqConfig>,
    ) -> Result<Srq<T, Raw>> {
        Srq::new(self, config.into())
    }

    /// Creates a shared receive queue that XRC senders reach through any receiver of `domain`.
    pub fn create_xrc_srq<L: Level>(
        &self,
        domain: &XrcDomain,
        cq: &CqHandle<L>,
        config: impl Into<SrqConfig>,
    ) -> Result<Srq<Xrc, L>> {
        self.device().require_same(domain.device())?;
        self.device().require_same(cq.device())?;
        let _gate = self.device().xrc_gate();
        let mut srq = Srq::create(self, config.into(), Some((domain, cq)))?;
        if let Some(XrcPart { queue, cq, .. }) = &srq.core.xrc {
            let device = self.device();
            // SAFETY: the core stays in place, and is dropped only after it has left the table.
            unsafe { device.tables().xrc_srqs.insert(device.services(), &[(queue, cq.owner())]) }?;
        }
        srq.is_in_table = true;
        Ok(srq)
    }
}

impl<T: Receiving, L: Level> Srq<T, L> {
    /// Creates a shared receive queue, for code that is generic over the level.
    pub fn new(pd: &Pd, config: SrqConfig) -> Result<Self> {
        Self::create(pd, config, None)
    }
}

impl<T: Transport, L: Level> Srq<T, L> {
    fn create(pd: &Pd, config: SrqConfig, xrc: Option<(&XrcDomain, &CqHandle<L>)>) -> Result<Self> {
        let (SrqConfig { depth, sges }, info) = (config, pd.device().info());
        info.features.require(Features::SHARED_RECEIVE)?;
        Quantity::SrqDepth.within(depth, 1, info.limits.srq_depth)?;
        Quantity::RecvSges.at_most(sges, info.limits.srq_sges)?;
        let room = xrc.map(|(_, cq)| Reservation::new(cq, depth, None, false)).transpose()?;
        let private = pd.device().services().private;
        let slots = private.boxed(SharedSlots::new(private, depth)?)?;

        let spec = SrqSpec {
            pd: pd.id(),
            depth,
            sges,
            xrc: xrc.map(|(domain, cq)| (domain.id(), cq.id())),
        };
        let new = pd.device().control().create_srq(&spec)?;
        let shape = dispatch!(SharedRing, &new.ring, ring => ring.shape());
        let xrc = match xrc.zip(room) {
            Some(((domain, _), cq)) => {
                let name = (new.object.id().number, Qpn(0), Side::Recv);
                // SAFETY: the core holds the slots, which never move, and the CQ beside the queue.
                let mut queue =
                    unsafe { WorkQueue::new(private, name, 0, Some(&slots), &cq.cq.signals) }?;
                queue.shape = shape;
                Some(XrcPart { queue, cq, retiring: Retiring::default(), _domain: domain.clone() })
            }
            None => None,
        };
        let core =
            private.counted(SrqCore { object: new.object, slots, shape, xrc, pd: pd.clone() })?;
        Ok(Self {
            // SAFETY: the slots are new, and the handle keeps them.
            lane: Lane::new(
                new.ring,
                Poster::for_receives(unsafe { FreeList::new(&core.slots) }, pd, new.sges),
            ),
            is_in_table: false,
            handle: SrqHandle { core, types: PhantomData },
        })
    }

    /// How many scatter entries a receive may have.
    pub fn sges(&self) -> u32 {
        self.lane.poster.sges()
    }

    /// How many more receives may be posted before one has to be polled. It takes time in step
    /// with the answer.
    pub fn room(&self) -> u32 {
        self.lane.poster.cursor.room()
    }

    /// Asks for one [`Event::SrqLimit`](crate::Event::SrqLimit) when fewer than `limit` receives
    /// are left. Zero asks for none.
    pub fn set_limit(&self, limit: u32) -> Result<()> {
        Quantity::SrqLimit.at_most(limit, self.depth())?;
        self.core.object.set_limit(limit)
    }

    /// Asks the card for the limit, which is zero once its event has come.
    pub fn limit(&self) -> Result<u32> {
        self.core.object.limit()
    }
}

posts_receives!(Srq<T: Transport>: post, post_all);

impl<T: Receiving, L: Level> Srq<T, L> {
    /// Destroys the queue, and reports what dropping it would not. Nothing else may still use it.
    #[allow(clippy::result_large_err, reason = "the handle comes back")]
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            Counted::get_mut(&mut this.handle.core)
                .ok_or(Error::InUse("shared receive queue"))?
                .object
                .close()
        })
    }
}

impl<L: Level> Srq<Xrc, L> {
    /// Destroys the queue, and reports what dropping it would not.
    #[allow(clippy::result_large_err, reason = "the handle comes back")]
    pub fn close(self, cq: &mut Cq<L>) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            let core = &this.handle.core;
            if core.xrc.as_ref().is_none_or(|xrc| xrc.cq.owner() != Counted::identity(&cq.core)) {
                return Err(Error::Invalid("that needs the shared queue's own completion queue"));
            }
            cq.lock().with(|reader| core.leave_cq(reader, false))?;
            this.is_in_table = false;
            Ok(())
        })
    }
}

impl<T: Transport, L: Level> Deref for Srq<T, L> {
    type Target = SrqHandle<T, L>;

    fn deref(&self) -> &SrqHandle<T, L> {
        &self.handle
    }
}

impl<T: Transport, L: Level> Drop for Srq<T, L> {
    fn drop(&mut self) {
        if let Some(xrc) = self.core.xrc.as_ref().filter(|_| self.is_in_table) {
            // SAFETY: it is in its table and is dropped once, and both it and the retiree hold the core.
            unsafe { xrc.cq.retire(&xrc.retiring, Retiree::XrcSrq(self.core.clone())) }
        }
    }
}
