//! One end of a conversation: a queue pair with all that it needs.

use std::any::TypeId;
use std::cell::RefCell;
use std::iter;
use std::ops::Range;
use std::time::Duration;

use bareverbs::*;

use super::bed::{Bed, MOMENT, none, pattern, poll_for};
use super::case::Outcome;
use super::habits::Habits;
use super::kit::{Done, Kit, Purpose};

pub const QKEY: u32 = 0x1234_5678;
/// About a second for an acknowledgement, which an emulated peer on a busy machine may need.
const TIMEOUT: u8 = 18;

/// How the two ends of a test are made.
#[derive(Clone, Copy)]
pub struct Plan<T: Transport = Reliable> {
    config: QpConfig<T>,
    cq: u32,
    count: usize,
    size: usize,
    attributes: QpAttributes,
}

impl Plan {
    pub fn reliable() -> Self {
        Self::of(QpConfig::reliable())
    }
}

impl<T: Transport> Plan<T> {
    pub fn of(config: QpConfig<T>) -> Self {
        Self { config, cq: 127, count: 32, size: 256, attributes: none() }
    }

    /// The capacity of each end's completion queue.
    pub fn cq(self, cq: u32) -> Self {
        Self { cq, ..self }
    }

    /// How many buffers each end may have in flight in each direction, and their size.
    pub fn buffers(self, count: usize, size: usize) -> Self {
        Self { count, size, ..self }
    }

    pub fn attributes(self, attributes: QpAttributes) -> Self {
        Self { attributes, ..self }
    }

    /// One end, not connected.
    pub fn end<L: Kit>(&self, bed: &Bed, device: &Device) -> Result<End<L, T>> {
        let (pd, cq) = (device.create_pd()?, Cq::new(device, self.cq.into())?);
        let qp = pd.create_qp(&cq, &cq, self.config.port(bed.port))?;
        let store = RefCell::new(L::store(&pd, self.count, self.size)?);
        Ok(End { qp, cq, pd, store, size: self.size, port: bed.port, patience: bed.patience })
    }

    /// An end on each device, not connected.
    pub fn ends<L: Kit>(&self, bed: &Bed) -> Result<(End<L, T>, End<L, T>)> {
        Ok((self.end(bed, &bed.a)?, self.end(bed, &bed.b)?))
    }

    /// An end on each device, connected to the other.
    pub fn connect<L: Kit>(&self, bed: &Bed) -> Result<(End<L, T>, End<L, T>)>
    where
        T: Connected,
    {
        let (a, b) = self.ends(bed)?;
        join_with(&a.qp, &b.qp, self.attributes).map(|()| (a, b))
    }
}

impl Bed {
    /// Two ends of a reliable connection, with the default sizes.
    pub fn pair<L: Kit>(&self) -> Result<(End<L>, End<L>)> {
        Plan::reliable().connect(self)
    }
}

/// Connects two queue pairs to each other.
pub fn join<T: Connected>(a: &QpControl<T>, b: &QpControl<T>) -> Result<()> {
    join_with(a, b, none())
}

fn join_with<T: Connected>(
    a: &QpControl<T>,
    b: &QpControl<T>,
    mut chosen: QpAttributes,
) -> Result<()> {
    if !is::<T, Unreliable>() {
        chosen.timeout.get_or_insert(TIMEOUT);
    }
    let (to_a, to_b) = (a.endpoint()?, b.endpoint()?);
    for (qp, mut peer) in [(a, to_b), (b, to_a)] {
        peer.psn = chosen.send_psn.unwrap_or(peer.psn);
        qp.connect_with(&peer, &chosen)?;
    }
    Ok(())
}

fn is<T: Transport, U: Transport>() -> bool {
    TypeId::of::<T>() == TypeId::of::<U>()
}

/// A queue pair, the one completion queue of both its sides, its domain and its buffers.
pub struct End<L: Kit, T: Transport = Reliable> {
    pub qp: QueuePair<T, L>,
    pub cq: Cq<L>,
    pub pd: Pd,
    store: RefCell<L::Store>,
    size: usize,
    port: u8,
    patience: Duration,
}

impl<L: Kit, T: Transport> End<L, T> {
    /// One more queue pair on the same completion queue.
    pub fn another<U: Transport>(&self, config: QpConfig<U>) -> Result<QueuePair<U, L>> {
        self.pd.create_qp(&self.cq, &self.cq, config.port(self.port))
    }

    /// One more that receives from `srq`.
    pub fn sharing<U: Receiving>(
        &self,
        srq: &SrqHandle<U, L>,
        config: QpConfig<U>,
    ) -> Result<QueuePair<U, L>> {
        self.pd.create_qp_with_srq(&self.cq, &self.cq, srq, config.port(self.port))
    }

    /// A registered copy of `bytes`.
    #[track_caller]
    pub fn data(&self, bytes: &[u8]) -> Gather<'static, L> {
        self.parts(&[bytes])
    }

    #[track_caller]
    pub fn parts(&self, parts: &[&[u8]]) -> Gather<'static, L> {
        L::gather(&mut self.store.borrow_mut(), parts).expect("a buffer is free")
    }

    /// Room for the result of the read or atomic `id`.
    #[track_caller]
    pub fn room(&self, id: u64, lens: &[usize]) -> Scatter<'static, L> {
        L::scatter(&mut self.store.borrow_mut(), Purpose::Read(id), lens, 0)
            .expect("a buffer is free")
    }

    /// The receive `id`, of that many whole buffers.
    #[track_caller]
    pub fn inbox(&self, id: u64, parts: usize) -> (u64, Scatter<'static, L>) {
        let (lens, lead) =
            (vec![self.size; parts], if is::<T, Datagram>() { GRH_BYTES } else { 0 });
        let room = L::scatter(&mut self.store.borrow_mut(), Purpose::Recv(id), &lens, lead);
        (id, room.expect("a buffer is free"))
    }

    /// A receive of one buffer for each of `ids`.
    pub fn inboxes(&self, ids: Range<u64>) -> Vec<(u64, Scatter<'static, L>)> {
        ids.map(|id| self.inbox(id, 1)).collect()
    }

    pub fn post(&mut self, request: Request<T, L>) -> Result<(), Rejected> {
        L::post(&mut self.qp, request)
    }

    pub fn post_all(&mut self, requests: Vec<Request<T, L>>) -> Result<(), Rejected> {
        L::post_all(&mut self.qp, requests)
    }

    /// The same, so that each request has an entry of its own in the completion ring.
    pub fn post_apart(&mut self, requests: Vec<Request<T, L>>) -> Result<(), Rejected> {
        if !Habits::of(self.pd.device()).merges_sends {
            return self.post_all(requests);
        }
        for request in requests {
            self.post_all(vec![request])?;
            self.pd.device().clock().pause(MOMENT);
        }
        Ok(())
    }

    pub fn recv(&mut self, ids: Range<u64>) -> Result<(), Rejected>
    where
        T: Receiving,
    {
        let inboxes = self.inboxes(ids);
        L::receive(&mut self.qp, inboxes)
    }

    pub fn finish(&self, completion: L::Completion) -> Done {
        L::finish(&mut self.store.borrow_mut(), completion)
    }

    /// Polls for the next completion. It never arms the queue.
    pub fn next(&mut self) -> Result<Done> {
        let completion = poll_for(self.pd.device(), self.patience, || self.cq.poll())?;
        Ok(self.finish(completion.ok_or(Error::timeout("a completion", self.patience))?))
    }

    /// The next completion is for `id`, and has that status.
    #[track_caller]
    pub fn ends(&mut self, id: u64, status: Status) -> Outcome<Done> {
        let done = self.next()?;
        assert_eq!((done.id(), done.status()), (id, status), "{:?}", *done);
        Ok(done)
    }

    /// The next completion is for `id`, which succeeded.
    #[track_caller]
    pub fn ok(&mut self, id: u64) -> Outcome<Done> {
        self.ends(id, Status::Success)
    }

    /// The next completions are for `ids`, which all have that status.
    #[track_caller]
    pub fn all_end(&mut self, ids: Range<u64>, status: Status) -> Outcome {
        for id in ids {
            self.ends(id, status)?;
        }
        Ok(())
    }

    #[track_caller]
    pub fn all_ok(&mut self, ids: Range<u64>) -> Outcome {
        self.all_end(ids, Status::Success)
    }

    /// The next completions are the receives `ids`, each with the [`message`](Self::message) of that number.
    #[track_caller]
    pub fn gets(&mut self, ids: Range<u64>) -> Outcome {
        for id in ids {
            assert_eq!(self.ok(id)?.data, pattern(id, MESSAGE), "message {id}");
        }
        Ok(())
    }

    /// Nothing completes for a moment.
    #[track_caller]
    pub fn quiet(&mut self) -> Outcome {
        let stray = poll_for(self.pd.device(), MOMENT, || self.cq.poll())?;
        assert!(stray.is_none(), "nothing should complete, but {stray:?} did");
        Ok(())
    }
}

const MESSAGE: usize = 24;

impl<L: Kit, T: Connected> End<L, T> {
    /// The send `id`, with a few bytes that depend on that number.
    pub fn message(&self, id: u64) -> Request<'static, T, L> {
        Request::send(self.data(&pattern(id, MESSAGE))).id(id)
    }

    pub fn messages(&self, ids: Range<u64>) -> Vec<Request<'static, T, L>> {
        ids.map(|id| self.message(id)).collect()
    }

    /// Posts the messages `ids` as one batch.
    pub fn send(&mut self, ids: Range<u64>) -> Result<(), Rejected> {
        self.post_all(self.messages(ids))
    }

    /// Sends the messages `ids` to `peer`, and checks both ends' completions.
    #[track_caller]
    pub fn talks_to(&mut self, peer: &mut Self, ids: Range<u64>) -> Outcome
    where
        T: Receiving,
    {
        peer.recv(ids.clone())?;
        self.send(ids.clone())?;
        self.all_ok(ids.clone())?;
        peer.gets(ids)
    }
}

impl<T: Transport> End<Safe, T> {
    /// How many of its buffers are in the pool.
    pub fn spare_buffers(&self) -> usize {
        let mut pool = self.store.borrow_mut();
        iter::from_fn(|| pool.take().ok()).collect::<Vec<_>>().len()
    }
}
