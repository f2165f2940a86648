//! The state machine's entries, and how they change. It is given its packets and the time, and sends
//! through a [`Wire`].

use core::cell::Cell;
use core::task::Waker;
use core::time::Duration;

use super::messages::{Answered, Bytes, Dreq, Head, Kind, Reason, Rej, Verdict};
use super::retry::{Lane, Retry};
use super::table::{Chain, Index, Sort, Table};
use crate::backend::manager::{Peer, Progress, Purpose, Tether};
use crate::backend::{Allocator, List, Private};
use crate::connect::{Address, Config, Counters, Refusal};
use crate::{DeviceInfo, Error, Gid, Guid, Mtu, Path, Psn, Qpn, Result};

/// How long a connection that has ended still answers for its ID. No packet is as late as that.
pub const TIME_WAIT: Duration = Duration::from_secs(1);
/// How long an answer that gets no acknowledgement is kept. Linux asks again after 4.3 s.
const ANSWER_WAIT: Duration = Duration::from_secs(10);
/// The most hash chains of each sort.
const MOST_CHAINS: u32 = 4096;

/// What the machine needs of the network.
pub trait Wire {
    /// Sends a MAD to the QP1 there, or loses it. It returns false if it has no room for one now.
    fn send(&mut self, to: &Path, mad: &Bytes) -> bool;

    /// As [`Control::neighbour`](crate::backend::Control::neighbour).
    fn neighbour(&mut self, path: &Path, ask: bool) -> Result<Option<Path>>;

    /// The MTU of a port.
    fn mtu(&mut self, port: u8) -> Result<Mtu>;
}

/// The network, and the time.
pub struct Io<'a> {
    pub wire: &'a mut dyn Wire,
    pub now: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Waiting for a path from the subnet administrator, or for a station from ARP.
    Locating,
    /// A REQ, a SIDR_REQ or a request to join has been sent.
    Asking,
    /// A peer's request waits in its listener's backlog.
    Offered,
    /// The program has that request.
    Taken,
    /// A REP has been sent.
    Replied,
    Open,
    /// A DREQ, or a request to leave, has been sent.
    Closing,
    Over,
}

/// The list of [`Sort::Queue`] that an entry is on.
#[derive(Clone, Copy)]
pub enum Queue {
    Lane(Lane),
    Backlog(u64),
    Lingering,
}

/// One attempt, and then its connection.
pub struct Entry {
    pub purpose: Purpose,
    pub stage: Stage,
    /// Why it has never opened.
    pub failure: Option<Error>,
    /// Whether the program has its key.
    pub is_held: bool,
    pub qp: Option<Tether>,
    pub config: Config,
    pub peer: Peer,
    /// Where its messages go.
    pub to: Path,
    /// The peer's card, and its ID for this entry once that is known.
    pub guid: Guid,
    pub remote_id: Option<u32>,
    /// What is being sent. Before a request is answered it is that request.
    pub message: Bytes,
    /// Whether `message` answers the peer's request, should that come again.
    pub has_answer: bool,
    /// Whether the peer's REP is answered when it comes. For a loose QP that waits for the program.
    pub is_confirmed: bool,
    /// What a request needs to know of its own end.
    pub origin: Origin,
    pub retry: Retry,
    pub queue: Option<Queue>,
    /// When it opened.
    pub since: Duration,
    pub waker: Option<Waker>,
}

#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub gid: Gid,
    pub pkey: u16,
    /// The largest MTU of the port, or zero.
    pub mtu: u8,
    /// On InfiniBand: the local GID that a path must be routed from, if any.
    pub gid_index: Option<u16>,
    pub is_ethernet: bool,
}

impl Entry {
    pub fn new(purpose: Purpose, stage: Stage, config: Config, peer: Peer) -> Self {
        Self {
            purpose,
            stage,
            failure: None,
            is_held: false,
            qp: None,
            config,
            peer,
            to: peer.path,
            guid: Guid(0),
            remote_id: None,
            message: [0; _],
            has_answer: false,
            is_confirmed: false,
            origin: Origin::default(),
            retry: Retry::new(),
            queue: None,
            since: Duration::ZERO,
            waker: None,
        }
    }

    /// Whether a packet has come from the port that this entry talks to.
    pub fn talks_to(&self, from: &Path) -> bool {
        let gid = |path: &Path| path.route.map(|route| route.gid);
        let is_same = if self.to.mac.is_some() {
            gid(&self.to) == gid(from)
        } else {
            self.to.lid == from.lid
        };
        is_same && self.to.port == from.port
    }

    pub fn progress(&self) -> Result<Progress> {
        self.failure.map_or(Ok(()), Err)?;
        Ok(match self.stage {
            Stage::Open => Progress::Open,
            Stage::Closing => Progress::Closing,
            Stage::Over => Progress::Closed,
            _ => Progress::Waiting,
        })
    }
}

pub struct Listening {
    pub service: u64,
    pub purpose: Purpose,
    pub address: Address,
    pub config: Config,
    pub backlog: Cell<Chain>,
    pub waker: Cell<Option<Waker>>,
}

pub struct Machine {
    pub table: Table<Entry>,
    pub listeners: List<Listening>,
    pub lanes: [super::retry::Outgoing; 2],
    /// The entries that have ended and that only duplicates need, and how many of them are kept.
    lingering: (Chain, u32),
    pub ended: Chain,
    changed: Chain,
    /// The hash chains of [`Sort::ByRequest`] and [`Sort::ByQp`].
    chains: Private<[[Chain; 2]]>,
    pub counters: Counters,
    pub guid: Guid,
    /// The address that was last asked for, and when.
    pub asked: Option<(Gid, Duration)>,
    pub private: Allocator,
    salt: u64,
    random: u64,
}

/// The output function of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}

impl Machine {
    pub fn new(private: Allocator, info: &DeviceInfo, seed: u64) -> Result<Self> {
        let (guid, qps) = (info.node_guid, info.limits.qps.max(1));
        let salt = mix(seed ^ mix(guid.0));
        Ok(Self {
            table: Table::new(private, salt as u32)?,
            listeners: List::default(),
            lanes: Default::default(),
            lingering: (Chain::EMPTY, qps),
            ended: Chain::EMPTY,
            changed: Chain::EMPTY,
            chains: private.slice(qps.min(MOST_CHAINS) as usize, |_| [Chain::EMPTY; 2])?,
            counters: Counters::default(),
            guid,
            asked: None,
            private,
            salt: mix(salt),
            random: salt,
        })
    }

    pub fn random(&mut self) -> u64 {
        self.random = self.random.wrapping_add(0x9e37_79b9_7f4a_7c15);
        mix(self.random)
    }

    pub fn random_psn(&mut self) -> Psn {
        Psn(self.random() as u32 >> 8)
    }

    pub fn listener(&self, service: u64) -> Option<&Listening> {
        self.listeners.iter().find(|it| it.service == service)
    }

    fn hash(&self, guid: Guid, number: u32) -> usize {
        (mix(mix(guid.0 ^ self.salt) ^ u64::from(number)) % self.chains.len() as u64) as usize
    }

    /// Puts an entry on its hash chain of that sort, or takes it off.
    pub fn set_indexed(&mut self, index: Index, sort: Sort, is_indexed: bool) {
        let (entry, is_by_qp) = (&self.table[index], matches!(sort, Sort::ByQp));
        let number = if is_by_qp { entry.peer.qpn.0 } else { entry.remote_id.unwrap_or(0) };
        let hash = self.hash(entry.guid, number);
        let change = if is_indexed { Table::link } else { Table::unlink };
        change(&mut self.table, &mut self.chains[hash][usize::from(is_by_qp)], sort, index);
    }

    /// The entry that a peer's request with that ID has made.
    pub fn by_request(&self, guid: Guid, id: u32, from: &Path) -> Option<Index> {
        let [chain, _] = self.chains[self.hash(guid, id)];
        self.table.members(chain, Sort::ByRequest).find(|&index| {
            let entry = &self.table[index];
            (entry.guid, entry.remote_id) == (guid, Some(id)) && entry.talks_to(from)
        })
    }

    /// The entry that is connected to a peer's QP.
    pub fn by_qp(&self, guid: Guid, qpn: Qpn, from: &Path) -> Option<Index> {
        let [_, chain] = self.chains[self.hash(guid, qpn.0)];
        self.table.members(chain, Sort::ByQp).find(|&index| {
            let entry = &self.table[index];
            (entry.guid, entry.peer.qpn) == (guid, qpn) && entry.talks_to(from)
        })
    }

    /// Moves an entry to the end of a queue, or off its own.
    pub fn requeue(&mut self, index: Index, queue: Option<Queue>) {
        let old = core::mem::replace(&mut self.table[index].queue, queue);
        for (queue, is_new) in [(old, false), (queue, true)] {
            let change = if is_new { Table::link } else { Table::unlink };
            let mut change = |chain: &mut Chain| change(&mut self.table, chain, Sort::Queue, index);
            match queue {
                None => {}
                Some(Queue::Lane(lane)) => change(&mut self.lanes[lane as usize].waiting),
                Some(Queue::Lingering) => change(&mut self.lingering.0),
                Some(Queue::Backlog(service)) => {
                    for listener in self.listeners.iter().filter(|it| it.service == service) {
                        let mut backlog = listener.backlog.get();
                        change(&mut backlog);
                        listener.backlog.set(backlog);
                    }
                }
            }
        }
    }

    /// Starts a message from an entry to its peer.
    pub fn message(&self, index: Index, kind: Kind) -> Bytes {
        let (id, remote_id) = (self.table.id(index), self.table[index].remote_id.unwrap_or(0));
        Head::message(kind, u64::from(kind.0) << 32 | u64::from(id), [id, remote_id])
    }

    pub fn open(&mut self, io: &Io<'_>, index: Index) {
        self.settle(index);
        let entry = &mut self.table[index];
        (entry.stage, entry.since) = (Stage::Open, io.now);
    }

    /// Stops the QP of an entry that has connected it. If that was the peer's doing, the program is told.
    fn stop_qp(&mut self, index: Index, is_by_peer: bool) {
        let entry = &self.table[index];
        if entry.purpose == Purpose::Connection
            && matches!(entry.stage, Stage::Replied | Stage::Open)
        {
            entry.qp.iter().for_each(|it| it.fail());
            if is_by_peer && entry.failure.is_none() {
                self.table.link(&mut self.ended, Sort::Ended, index);
            }
            self.set_indexed(index, Sort::ByQp, false);
        }
    }

    /// Ends an entry that has opened, or that the peer has used although its RTU was lost.
    pub fn end(&mut self, io: &Io<'_>, index: Index) {
        self.stop_qp(index, true);
        self.settle(index);
        self.table[index].stage = Stage::Over;
        self.linger(io, index);
    }

    /// Ends an entry that has not opened.
    pub fn fail(&mut self, io: &Io<'_>, index: Index, why: impl Into<Error>) {
        self.table[index].failure.get_or_insert(why.into());
        self.end(io, index);
    }

    /// Keeps an entry that is over for a while, for the sake of duplicates.
    pub fn linger(&mut self, io: &Io<'_>, index: Index) {
        let time = if self.table[index].has_answer { ANSWER_WAIT } else { TIME_WAIT };
        self.table.set_timer(index, io.now + time);
        self.requeue(index, Some(Queue::Lingering));
        let (chain, most) = self.lingering;
        chain.first().filter(|_| chain.len() > most).into_iter().for_each(|it| self.forget(it));
    }

    /// Ends an entry's life on the wire. It is freed unless the program still has its key.
    pub fn forget(&mut self, index: Index) {
        self.settle(index);
        self.set_indexed(index, Sort::ByRequest, false);
        if !self.table[index].is_held {
            self.table.remove(index);
        }
    }

    /// Stops a connection, and tells its peer until that answers.
    pub fn disconnect(&mut self, index: Index, is_by_peer: bool) {
        match self.table[index].stage {
            Stage::Replied => self.table[index].failure = Some(Refusal::Abandoned.into()),
            Stage::Open => {}
            _ => return,
        }
        self.stop_qp(index, is_by_peer);
        let qpn = self.table[index].peer.qpn;
        let dreq = Dreq(self.message(index, Kind::DREQ)).with(Dreq::RECEIVER_QPN, qpn);
        self.ask(index, Stage::Closing, dreq.0);
    }

    /// Tells the peer of a connection that we no longer wait for it.
    pub fn send_timeout(&mut self, io: &mut Io<'_>, index: Index) {
        let rej = Rej::new(self.message(index, Kind::REJ), Answered::NOTHING, Reason::TIMEOUT)
            .with(Rej::DETAIL_BYTES, size_of::<Guid>() as u8)
            .with(Rej::GUID, self.guid);
        io.wire.send(&self.table[index].to, &rej.0);
    }

    /// Takes note that the program has let go of an entry, which may still have to tell its peer.
    /// Its waker has been taken.
    pub fn release(&mut self, io: &mut Io<'_>, index: Index) {
        let Entry { purpose, stage, .. } = self.table[index];
        match (purpose, stage) {
            (Purpose::Group, _) => self.leave(index),
            (_, Stage::Taken) => self.refuse(io, index, (Reason::CONSUMER, Verdict::REJECTED), &[]),
            (Purpose::Connection, Stage::Asking | Stage::Replied) => self.send_timeout(io, index),
            _ => {}
        }
        if purpose == Purpose::Connection {
            // A REJ may be lost, and a peer that has had our REP is connected.
            self.disconnect(index, false);
        }
        self.table.unlink(&mut self.ended, Sort::Ended, index);
        self.table.unlink(&mut self.changed, Sort::Changed, index);
        let entry = &mut self.table[index];
        (entry.is_held, entry.qp) = (false, None);
        match (entry.stage, entry.queue) {
            (Stage::Closing, _) | (Stage::Over, Some(_)) => {}
            _ => self.forget(index),
        }
    }

    /// Takes note that an entry's future, if it has one, must look again.
    pub fn touch(&mut self, index: Index) {
        if self.table[index].waker.is_some() {
            self.table.unlink(&mut self.changed, Sort::Changed, index);
            self.table.link(&mut self.changed, Sort::Changed, index);
        }
    }

    /// Takes the waker of a future that has news.
    pub fn next_waker(&mut self) -> Option<Waker> {
        let Some(index) = self.changed.first() else {
            let mut asked = self.listeners.iter().filter(|it| it.backlog.get().len() != 0);
            return asked.find_map(|it| it.waker.take());
        };
        self.table.unlink(&mut self.changed, Sort::Changed, index);
        self.table[index].waker.take()
    }

    /// The QP of the oldest connection that its peer has ended, unless that QP has moved on.
    pub fn next_ended(&mut self) -> Option<Qpn> {
        loop {
            let index = self.ended.first()?;
            self.table.unlink(&mut self.ended, Sort::Ended, index);
            if let Some(qp) = self.table[index].qp.as_ref().filter(|it| it.is_current()) {
                return Some(qp.qpn);
            }
        }
    }
}
