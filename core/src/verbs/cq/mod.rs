//! Completion queues.

mod access;
mod batch;
mod future;
mod poll;
mod resize;
mod retire;
mod room;
mod wait;

use core::marker::PhantomData;
use core::ops::Deref;

use access::{Access, FENCED};
pub(super) use access::{Locked, Reader};
pub use batch::Completions;
pub(super) use retire::{Retiree, Retiring};
pub(super) use room::Reservation;

use crate::backend::{Counted, CqObject, CqSpec, Id, Lock, NewCq, Owned};
use crate::queue::{Poller, Signals};
use crate::raw::Raw;
use crate::sync::{AtomicBool, AtomicU32, Relaxed, Waiters};
use crate::{CloseError, Cqn, Device, Error, Features, Level, Quantity, Result, Safe};

/// What a completion queue is created with. A plain number converts to it, as the capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CqConfig {
    capacity: u32,
    vector: Option<u32>,
    timestamps: bool,
}

impl CqConfig {
    /// A queue for at least `capacity` completions, whose events come on vector 0.
    pub fn new(capacity: u32) -> Self {
        Self { capacity, vector: Some(0), timestamps: false }
    }

    /// Chooses the completion vector, and so the interrupt, that its events come on.
    #[must_use]
    pub fn vector(self, vector: u32) -> Self {
        Self { vector: Some(vector), ..self }
    }

    /// Makes a queue that is only ever polled. On Linux that saves a file descriptor.
    #[must_use]
    pub fn without_events(self) -> Self {
        Self { vector: None, ..self }
    }

    /// Gives completions a [`timestamp`](crate::raw::Completion::timestamp), which needs
    /// [`Features::TIMESTAMPS`]. Polling then takes a slower path.
    ///
    #[doc = crate::verbs::example!(domains)]
    /// # let peer_qp = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable())?;
    /// # let target = peer_pd.expose(2, Access::REMOTE)?;
    /// let mut cq = device.create_cq(CqConfig::new(64).timestamps())?;
    /// let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
    /// # peer_qp.connect(&qp.endpoint()?)?;
    /// # qp.connect(&peer_qp.endpoint()?)?;
    ///
    /// let posted = device.read_clock()?;
    /// qp.post_send(Request::write(b"hi", target.remote()))?;
    /// let completed = cq.wait(timeout)?.timestamp();
    /// let took = device.info().clock.zip(completed).map(|(clock, at)| clock.between(posted, at));
    /// assert!(took.is_some_and(|took| took < timeout));
    /// # Ok::<(), Error>(())
    /// ```
    #[must_use]
    pub fn timestamps(self) -> Self {
        Self { timestamps: true, ..self }
    }
}

impl From<u32> for CqConfig {
    fn from(capacity: u32) -> Self {
        Self::new(capacity)
    }
}

#[derive(Debug)]
pub(super) struct CqCore {
    access: Access,
    dropped: retire::Retired,
    /// Whether a lone unsignalled send has been posted to one of its queues, at the safe level.
    has_unsignaled: AtomicBool,
    pub has_timestamps: bool,
    room: Lock<room::Room>,
    pub signals: Signals,
    /// The futures that wait for a poll to make room, or for the program to take an event.
    waiters: Waiters,
    /// Whether every poll is sure to wake them.
    wakes_posters: AtomicBool,
    /// How often the program has asked for an event.
    takes: AtomicU32,
    object: Owned<dyn CqObject>,
    device: Device,
}

impl CqCore {
    /// Takes note of a send that may wait for ever for its completion, so that a wait can say so.
    #[inline]
    pub fn note_unsignaled(&self) {
        if !self.has_unsignaled.load(Relaxed) {
            self.has_unsignaled.store(true, Relaxed);
        }
    }
}

/// Names a completion queue when a queue pair is created, while another thread may be polling it.
/// A [`Cq`] dereferences to one.
#[derive(Clone, Debug)]
pub struct CqHandle<L: Level = Safe> {
    pub(super) core: Counted<CqCore>,
    level: PhantomData<L>,
}

impl<L: Level> CqHandle<L> {
    /// The number by which events name the queue.
    pub fn number(&self) -> Cqn {
        Cqn(self.id().number)
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.core.device
    }

    /// How many completions it holds, which may be more than was asked for.
    pub fn capacity(&self) -> u32 {
        self.core.room.lock(self.device().clock()).capacity
    }

    /// A handle that lives on its own.
    pub fn handle(&self) -> Self {
        self.clone()
    }

    pub(super) fn id(&self) -> Id {
        self.core.object.id()
    }
}

/// A completion queue, and the right to poll it.
///
/// At the safe level it cannot overrun: each queue pair reserves room for all its requests when it
/// is created, so the capacity must cover the sum of their depths. On a NetXtreme each queue pair
/// that fails takes an entry more. At both levels, the queue grows by itself to keep room for those.
///
/// It may be dropped before its queue pairs, and need never be polled: a queue pair that is dropped
/// takes its own completions away.
///
#[doc = crate::verbs::example!(connected)]
/// # let (mut pool, target) = (pd.create_pool(2, 8)?, peer_pd.expose(8, Access::REMOTE_WRITE)?);
/// assert!(cq.poll()?.is_none());
/// qp.post_send(Request::write(pool.take()?, target.remote()).id(1))?;
/// qp.post_send(Request::write(pool.take()?, target.remote()).id(2))?;
///
/// // Sleep for one completion, and spin for the other.
/// assert_eq!(cq.wait(timeout)?.success()?.id(), 1);
/// let second = loop {
///     if let Some(completion) = cq.poll()? {
///         break completion;
///     }
/// };
/// assert_eq!((second.id(), second.status()), (2, Status::Success));
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
pub struct Cq<L: Level = Safe> {
    has_events: bool,
    handle: CqHandle<L>,
}

impl Device {
    /// Creates a completion queue for the safe level.
    pub fn create_cq(&self, config: impl Into<CqConfig>) -> Result<Cq> {
        Cq::new(self, config.into())
    }

    /// Creates a completion queue for the [`raw`](crate::raw) level.
    pub fn create_raw_cq(&self, config: impl Into<CqConfig>) -> Result<Cq<Raw>> {
        Cq::new(self, config.into())
    }
}

impl<L: Level> Cq<L> {
    /// Creates a completion queue, for code that is generic over the level.
    pub fn new(device: &Device, config: CqConfig) -> Result<Self> {
        let (CqConfig { capacity, vector, timestamps }, limits) = (config, &device.info().limits);
        if timestamps {
            device.info().features.require(Features::TIMESTAMPS)?;
        }
        Quantity::CqCapacity.within(capacity, 1, limits.cq_capacity)?;
        Quantity::CompletionVector
            .at_most(vector.unwrap_or(0), limits.completion_vectors.saturating_sub(1))?;
        Self::assemble(
            device,
            device.control().create_cq(&CqSpec { capacity, vector, timestamps })?,
            config,
        )
    }

    /// It is apart so that its large frame is not on the stack during a firmware command.
    #[inline(never)]
    fn assemble(
        device: &Device,
        new: NewCq,
        CqConfig { vector, timestamps, .. }: CqConfig,
    ) -> Result<Self> {
        let is_fenced = device.idler().is_some() || device.cpu_fence().is_none();
        let core = device.services().private.counted_at(|identity| {
            // SAFETY: the core keeps the device and the object in place, and its identity is its own.
            let (poller, signals) = unsafe {
                (
                    Poller::new(device.tables(), identity, [L::SAFE, timestamps]),
                    Signals::new(
                        if is_fenced { FENCED } else { 0 },
                        &*new.object,
                        device.cpu_fence(),
                    ),
                )
            };
            CqCore {
                access: Access::new(Reader { ring: new.ring.ring, poller }),
                dropped: retire::Retired::new(),
                has_unsignaled: AtomicBool::new(false),
                has_timestamps: timestamps,
                room: Lock::new(room::Room::new(new.ring.capacity)),
                signals,
                waiters: Waiters::new(),
                wakes_posters: AtomicBool::new(false),
                takes: AtomicU32::new(0),
                object: new.object,
                device: device.clone(),
            }
        })?;
        // SAFETY: it has just been made.
        unsafe { core.access.start() };
        let handle = CqHandle { core, level: PhantomData };
        Ok(Self { has_events: vector.is_some(), handle })
    }

    /// Takes the ring for longer than a poll does.
    pub(super) fn lock(&mut self) -> Locked<'_> {
        // SAFETY: the queue is borrowed exclusively for as long as the lock is held.
        unsafe { self.handle.core.lock() }
    }

    /// Destroys the queue, and reports what dropping it would not. Nothing else may still use it.
    #[allow(clippy::result_large_err, reason = "the handle comes back")]
    pub fn close(self) -> Result<(), CloseError<Self>> {
        CloseError::unless(self, |this| {
            drop(this.lock());
            if Counted::is_shared(&this.handle.core) {
                return Err(Error::InUse("completion queue"));
            }
            this.handle.core.object.close()
        })
    }
}

impl<L: Level> Drop for Cq<L> {
    fn drop(&mut self) {
        self.handle.core.object.watch(false);
        // SAFETY: the queue is borrowed exclusively.
        unsafe { self.handle.core.disown() }
    }
}

impl<L: Level> Deref for Cq<L> {
    type Target = CqHandle<L>;

    fn deref(&self) -> &CqHandle<L> {
        &self.handle
    }
}
