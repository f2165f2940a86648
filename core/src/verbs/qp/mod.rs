//! Queue pairs.

mod config;
mod connect;
mod control;
mod lease;
mod machine;
mod stranded;
mod teardown;
mod tether;
mod transitions;

use core::ops::Deref;

pub use config::QpConfig;
pub use connect::Endpoint;
pub(super) use control::Holder;
pub use control::QpControl;
pub(super) use lease::{Lease, QpCore};
pub(super) use machine::QpStateMachine;
pub use teardown::{Cqs, Drained};

use super::cq::Reservation;
use super::post::posts_receives;
use super::srq::SrqCore;
use crate::backend::{Counted, Lock, NewQp, QpSpec, Service};
use crate::families::dispatch;
use crate::queue::{Ring, Side, WorkQueue};
use crate::raw::{Descriptor, Raw, Staged};
use crate::sync::{AtomicBool, AtomicU32};
use crate::{
    CqHandle, Error, Level, Pd, QpSizes, Qpn, Receiving, RecvQueue, Rejected, Reliable, Request,
    Result, Safe, Scatter, SendQueue, SrqHandle, Transport,
};

/// A queue pair: a send queue, a receive queue and the state of their connection.
///
/// It is created ready to take receives. [`QpControl`], which it dereferences to, connects it.
/// Dropping it stops and frees it, whether or not its completion queues are polled. Its buffers
/// return to their pools, and none of its completions is seen again.
///
#[doc = crate::verbs::example!(domains)]
/// # let mut peer_qp = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable())?;
/// # peer_qp.post_recv(0, peer_pd.create_pool(1, 64)?.take()?)?;
/// let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable().depth(8).inline_bytes(32))?;
///
/// // Endpoints travel by any other means, such as TCP.
/// let message = qp.endpoint()?.to_bytes();
/// peer_qp.connect(&Endpoint::from_bytes(&message)?)?;
/// qp.connect(&peer_qp.endpoint()?)?;
///
/// qp.post_send(Request::send(b"hello"))?;
/// cq.wait(timeout)?.check()?;
/// assert_eq!(peer_cq.wait(timeout)?.success()?.data(), b"hello");
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[repr(C)]
pub struct QueuePair<T: Transport = Reliable, L: Level = Safe> {
    send: SendQueue<T, L>,
    recv: RecvQueue<T, L>,
    control: QpControl<T>,
}

/// The parts of a queue pair, each of which may live on its own thread.
type Parts<T, L> = (SendQueue<T, L>, RecvQueue<T, L>, QpControl<T>);

impl Pd {
    /// Creates a queue pair whose sends and receives complete on those queues, which may be the same.
    pub fn create_qp<T: Transport, L: Level>(
        &self,
        send_cq: &CqHandle<L>,
        recv_cq: &CqHandle<L>,
        config: QpConfig<T>,
    ) -> Result<QueuePair<T, L>> {
        QueuePair::new(self, [send_cq, recv_cq], None, &config)
    }

    /// Creates a queue pair that takes its receives from a shared queue.
    pub fn create_qp_with_srq<T: Receiving, L: Level>(
        &self,
        send_cq: &CqHandle<L>,
        recv_cq: &CqHandle<L>,
        srq: &SrqHandle<T, L>,
        config: QpConfig<T>,
    ) -> Result<QueuePair<T, L>> {
        QueuePair::new(self, [send_cq, recv_cq], Some(&srq.core), &config)
    }
}

impl<T: Transport, L: Level> QueuePair<T, L> {
    fn new(
        pd: &Pd,
        [send_cq, recv_cq]: [&CqHandle<L>; 2],
        srq: Option<&Counted<SrqCore>>,
        config: &QpConfig<T>,
    ) -> Result<Self> {
        let device = pd.device();
        device.require_same(send_cq.device())?;
        device.require_same(recv_cq.device())?;
        srq.map_or(Ok(()), |srq| device.require_same(srq.pd.device()))?;
        if srq.is_some()
            && T::SERVICE == Service::Unreliable
            && device.info().family.strands_receives()
        {
            // After a lost packet the kernel takes the next WQE, and forgets the last (`get_srq_wqe`).
            return Err(Error::Invalid(
                "Soft-RoCE would lose the shared receives of an unreliable connection; give it its own",
            ));
        }
        if T::SERVICE == Service::Datagram
            && recv_cq.core.has_timestamps
            && device.info().family.timestamps_hide_source()
        {
            return Err(Error::Invalid(
                "this card cannot report both a datagram's sender and its time; receive on a completion queue without timestamps",
            ));
        }
        let sizes = config.checked_sizes(device.info(), srq.is_some())?;
        let receives = srq.map_or(sizes.recv_depth, |srq| srq.slots.depth());
        let is_apart = Counted::identity(&send_cq.core) != Counted::identity(&recv_cq.core);
        let sends = Reservation::new(send_cq, sizes.send_depth, None, true)?;
        let receives = Reservation::new(recv_cq, receives, srq.map(Counted::identity), is_apart)
            .map_err(|error| match error {
                Error::NoRoom { needed, free } if !is_apart => Error::NoRoom {
                    needed: needed + sizes.send_depth,
                    free: free + sizes.send_depth,
                },
                error => error,
            })?;

        let made = pd.create_unbound_qp(&QpSpec {
            service: T::SERVICE,
            pd: pd.id(),
            send_cq: send_cq.id(),
            recv_cq: recv_cq.id(),
            srq: srq.map(|srq| srq.object.id()),
            sizes,
            low_latency: config.low_latency,
            is_qp1: config.is_qp1,
        });
        let this = Self::assemble(pd, made, [sends, receives], srq, (sizes, config));
        if let Ok(this) = &this {
            if !config.starts_in_reset {
                this.control.init()?;
            }
            this.send.lease.enter_table()?;
        }
        this
    }

    /// It is apart so that its large frame is not on the stack during a firmware command.
    #[inline(never)]
    fn assemble(
        pd: &Pd,
        made: Result<NewQp>,
        [sends, receives]: [Reservation; 2],
        srq: Option<&Counted<SrqCore>>,
        (sizes, config): (QpSizes, &QpConfig<T>),
    ) -> Result<Self> {
        let (device, NewQp { object, key, rings }) = (pd.device(), made?);
        let (private, qpn) = (device.services().private, Qpn(object.id().number));
        let shared = srq.map(|srq| &*srq.slots);
        // SAFETY: the core holds the CQs and the SRQ beside the work queues.
        let (mut send, mut recv) = unsafe {
            (
                WorkQueue::new(
                    private,
                    (key, qpn, Side::Send),
                    sizes.send_depth,
                    None,
                    &sends.cq.signals,
                )?,
                WorkQueue::new(
                    private,
                    (key, qpn, Side::Recv),
                    sizes.recv_depth,
                    shared,
                    &receives.cq.signals,
                )?,
            )
        };
        send.shape = dispatch!(SendRing, &rings.send, ring => ring.shape());
        recv.shape = srq.map_or_else(
            || dispatch!(RecvRing, &rings.recv, ring => ring.shape()),
            |srq| srq.shape,
        );
        if T::SERVICE == Service::Datagram {
            recv.is_datagram = true;
            // SAFETY: nothing else has the work queue yet.
            unsafe { send.allow_holds(private) }?;
        }
        let core = private.counted(QpCore {
            machine: QpStateMachine::new(device, object, T::SERVICE, config.home),
            queues: [send, recv],
            cqs: [sends, receives],
            srq: srq.cloned(),
            pd: pd.clone(),
            sizes: rings.sizes,
            windows: Lock::default(),
            era: Lock::default(),
            retiring: Default::default(),
            users: AtomicU32::new(0),
            is_in_table: AtomicBool::new(false),
        })?;
        // SAFETY: the rings are this new queue pair's, and each gets one half.
        let (send, recv) = unsafe {
            (
                SendQueue::new(rings.send, Lease::new(&core)),
                RecvQueue::new(rings.recv, Lease::new(&core)),
            )
        };
        let control = QpControl::new(Holder::Queues(Lease::new(&core)));
        Ok(Self { send, recv, control })
    }

    /// The depths that it was created with, and the other sizes as it really has them.
    pub fn sizes(&self) -> QpSizes {
        self.send.lease.sizes
    }

    /// How many more sends may be posted before one has to be polled.
    pub fn send_room(&self) -> u32 {
        self.send.room()
    }

    /// How many more receives may be posted before one has to be polled.
    pub fn recv_room(&self) -> u32 {
        self.recv.room()
    }

    /// Waits for room for a send, as [`SendQueue::ready`] does.
    pub async fn send_ready(&mut self) -> Result<()> {
        self.send.ready().await
    }

    /// Waits for room for a receive, likewise.
    pub async fn recv_ready(&mut self) -> Result<()> {
        self.recv.ready().await
    }

    /// Splits it into parts that may live on three threads. It is dropped with the last of them.
    pub fn split(self) -> Parts<T, L> {
        (self.send, self.recv, self.control)
    }

    /// Undoes [`split`](Self::split). Parts of different queue pairs come back as they were.
    #[allow(clippy::result_large_err, reason = "the handles come back")]
    pub fn join(
        send: SendQueue<T, L>,
        recv: RecvQueue<T, L>,
        control: QpControl<T>,
    ) -> Result<Self, Parts<T, L>> {
        if control
            .lease()
            .is_some_and(|lease| lease.is_same(&send.lease) && lease.is_same(&recv.lease))
        {
            Ok(Self { send, recv, control })
        } else {
            Err((send, recv, control))
        }
    }
}

impl<T: Transport> QueuePair<T, Safe> {
    /// Posts a request and rings the doorbell.
    #[inline]
    pub fn post_send(&mut self, request: Request<'_, T>) -> Result<(), Rejected> {
        self.send.post(request)
    }

    /// Posts requests in order, with one doorbell. It stops at the first that is refused.
    #[inline]
    pub fn post_sends<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a, T>>,
    ) -> Result<(), Rejected> {
        self.send.post_all(requests)
    }
}

impl<T: Transport> QueuePair<T, Raw> {
    /// Posts a request and rings the doorbell.
    ///
    /// # Safety
    ///
    /// As for a raw [`SendQueue`]'s `post`.
    #[inline]
    pub unsafe fn post_send(&mut self, request: Request<'_, T, Raw>) -> Result<(), Rejected> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.send.post(request) }
    }

    /// Posts requests in order, with one doorbell. It stops at the first that is refused.
    ///
    /// # Safety
    ///
    /// As for posting each alone.
    #[inline]
    pub unsafe fn post_sends<'a>(
        &mut self,
        requests: impl IntoIterator<Item = Request<'a, T, Raw>>,
    ) -> Result<(), Rejected> {
        // SAFETY: the caller's duty is the same.
        unsafe { self.send.post_all(requests) }
    }

    /// Starts writing requests without ringing the doorbell. [`Staged`] has an example.
    pub fn stage_sends(&mut self) -> Staged<'_, T> {
        self.send.stage()
    }

    /// As [`SendQueue::describe`]: a request's descriptor, which is not posted.
    pub fn describe_send(&self, request: &Request<'_, T, Raw>) -> Result<Descriptor> {
        self.send.describe(request)
    }
}

posts_receives!(QueuePair<T: Receiving>: post_recv, post_recvs via recv);

impl<T: Transport, L: Level> Deref for QueuePair<T, L> {
    type Target = QpControl<T>;

    fn deref(&self) -> &QpControl<T> {
        &self.control
    }
}
