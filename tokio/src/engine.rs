//! What the connections of one [`Rdma`](crate::Rdma) share, under one lock: the SRQ, the CQs and the buffers.
//!
//! Whoever polls a CQ hands out every completion that it takes, and wakes whom each is for. Only
//! that CQ's own task takes its events and arms it, so another's poll cannot cost it a wake-up.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use bareverbs::{Completions, Cq, CqHandle, Opcode, Pd, QueuePair, Srq, SrqHandle};
use bareverbs_linux::Background;
use rustc_hash::FxHashMap;
use slab::Slab;
use tokio::runtime::Handle;
use tokio::task::{JoinSet, coop};

use crate::Config;
use crate::buffers::Buffers;
use crate::error::{Failure, verbs};
use crate::link::{Link, STREAM_DEPTH};

const BATCH: usize = 16;
/// After this many batches of other connections' traffic, a task lets the others run.
const ROUNDS: usize = 8;

#[derive(Debug)]
pub struct Engine {
    state: Mutex<State>,
    pub queues: Mutex<Queues>,
    pub srq: SrqHandle,
    pub pd: Pd,
    pub config: Config,
    pub runtime: Handle,
    _background: Background,
}

/// What creating a QP needs, apart from the lock of the data path.
#[derive(Debug, Default)]
pub struct Queues {
    pub cqs: Vec<CqHandle>,
    /// The engine's own tasks, which end with it.
    pub tasks: JoinSet<()>,
}

#[derive(Debug)]
pub struct State {
    /// Each with how many owners it has: the program's handles together, and its keeper.
    pub links: Slab<(Link, u8)>,
    by_qpn: FxHashMap<u32, usize>,
    pub cqs: Vec<Cq>,
    srq: Srq,
    /// How many receives the SRQ lacks.
    pub missing: u32,
    /// How many completions were worth spinning after, with wrapping.
    pub activity: u32,
    /// Once the runtime is shutting down, when the connections' time to finish sending is up.
    pub last_call: Option<Instant>,
    pub buffers: Buffers,
}

impl Engine {
    pub fn new(pd: Pd, config: Config) -> io::Result<Arc<Self>> {
        let runtime = Handle::try_current().map_err(io::Error::other)?;
        let srq = pd.create_srq(config.receives).map_err(verbs)?;
        let count = (config.receives + STREAM_DEPTH) as usize;
        let buffers =
            Buffers::new(&pd, count, config.terms.message_bytes as usize).map_err(verbs)?;
        let (links, by_qpn, cqs, handle) =
            (Slab::new(), FxHashMap::default(), Vec::new(), srq.handle());
        let mut state =
            State { links, by_qpn, cqs, srq, missing: 0, activity: 0, last_call: None, buffers };
        state.recount();
        Ok(Arc::new(Self {
            state: Mutex::new(state),
            queues: Mutex::default(),
            srq: handle,
            _background: Background::start(pd.device()).map_err(verbs)?,
            pd,
            config,
            runtime,
        }))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tries `attempt` on a link, and again after polling its CQ. If it still has to wait, the task
    /// is left in the place that `waker` picks.
    #[inline]
    pub fn poll_link<T>(
        &self,
        (key, context): (usize, &mut Context<'_>),
        waker: impl FnOnce(&mut Link) -> &mut Option<Waker>,
        mut attempt: impl FnMut(&mut Link, &mut Buffers) -> io::Result<Option<T>>,
    ) -> Poll<io::Result<T>> {
        let budget = ready!(coop::poll_proceed(context));
        let state = &mut *self.lock();
        for _ in 0..ROUNDS {
            let (link, _) = &mut state.links[key];
            if let Some(outcome) = attempt(link, &mut state.buffers).transpose() {
                budget.made_progress();
                state.restock();
                return Poll::Ready(outcome);
            }
            let cq = link.cq;
            if !state.poll(cq) {
                let (link, _) = &mut state.links[key];
                match waker(link) {
                    Some(old) => old.clone_from(context.waker()),
                    place => *place = Some(context.waker().clone()),
                }
                return Poll::Pending;
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

impl State {
    pub fn link(&mut self, key: usize) -> &mut Link {
        &mut self.links[key].0
    }

    /// Adds a link that has one owner, and that has yet to be given that QP.
    pub fn insert(&mut self, qp: &QueuePair, cq: usize, window: u16) -> usize {
        self.by_qpn.insert(qp.qpn().0, self.links.vacant_key());
        self.links.insert((Link::new(qp, cq, window), 1))
    }

    /// Takes a link's QP away, once all that has come for it has been handed out. Drop that with
    /// the lock released, and then [`recount`](Self::recount).
    pub fn retire(&mut self, key: usize, why: Failure) -> Option<QueuePair> {
        let cq = self.link(key).cq;
        // No more than this can have been in the CQ.
        for _ in 0..=self.cqs[cq].capacity() as usize / BATCH {
            if !self.poll(cq) {
                break;
            }
        }
        let link = self.link(key);
        link.fail(why);
        for index in 0..link.operations.capacity() {
            link.conclude(index, Err(link.failure.unwrap_or(why)));
        }
        let qp = link.qp.take()?;
        self.by_qpn.remove(&qp.qpn().0);
        Some(qp)
    }

    /// Gives up one owner's share of a link.
    pub fn release(&mut self, key: usize) {
        self.links[key].1 -= 1;
        if self.links[key].1 == 0 {
            self.links.remove(key);
        }
    }

    /// Hands out one batch of a CQ's completions, and tells whether there were any.
    pub fn poll(&mut self, cq: usize) -> bool {
        let mut batch = Completions::<BATCH>::new();
        let outcome = self.cqs[cq].poll_into(&mut batch);
        if matches!(outcome, Ok(0)) {
            return false;
        }
        for completion in batch.drain() {
            // Full messages and bare credits are bulk. Many of those share one wake-up, and spinning
            // would only take the CPU from a card that is software.
            let is_exchange = match completion.opcode() {
                Opcode::Recv | Opcode::RecvWrite => {
                    self.missing += 1;
                    (1..self.buffers.size).contains(&(completion.bytes() as usize))
                }
                opcode => opcode != Opcode::Send,
            };
            self.activity = self.activity.wrapping_add(is_exchange.into());
            if let Some(&key) = self.by_qpn.get(&completion.qpn().0) {
                self.links[key].0.complete(completion, &mut self.buffers);
            }
        }
        self.restock();
        // A CQE that was skipped may have been a message, so none that follows it may be delivered.
        if let Err(error) = outcome {
            self.fail_all(cq, Failure::Verbs(error));
        }
        true
    }

    /// Ends the connections on a CQ that cannot be relied on. They take no more completions.
    #[cold]
    pub fn fail_all(&mut self, cq: usize, failure: Failure) {
        self.by_qpn.retain(|_, &mut key| {
            let (link, _) = &mut self.links[key];
            (link.cq == cq).then(|| link.fail(failure)).is_none()
        });
    }

    /// Replaces the receives that have been used. Where memory is short, senders wait meanwhile.
    #[inline]
    pub fn restock(&mut self) {
        while self.missing != 0
            && self.buffers.take().is_ok_and(|buf| self.srq.post(0, buf).is_ok())
        {
            self.missing -= 1;
        }
    }

    /// The same for those that a dropped QP has taken with it.
    pub fn recount(&mut self) {
        self.missing = self.srq.room();
        self.restock();
    }
}
