//! The seam under [`connect`](crate::connect): our own connection manager, or a kernel's.

use core::fmt;
use core::task::Waker;
use core::time::Duration;

use super::{Allocator, Private};
use crate::types::connection::{Address, Config, Counters};
use crate::{
    GRH_BYTES, Gid, Lid, Limits, Mtu, Path, Psn, QpAttributes, Qpn, Quantity, Result, Source,
};

/// The Q_Key of Linux's datagram services and multicast groups (`RDMA_UDP_QKEY`).
pub const GROUP_QKEY: u32 = 0x0123_4567;
/// The private data of a request starts with a header of this size, which has both addresses.
pub const ADDRESS_HEADER_BYTES: usize = 36;
/// The port space of connections by IP address, as in a service ID (IBTA volume 1, annex A11).
const SPACE_TCP: u16 = 0x0106;
/// That of datagram services.
const SPACE_UDP: u16 = 0x0111;
/// That of both, by GID.
const SPACE_IB: u16 = 0x013f;

/// Names a listener, or an attempt and then its connection, until that is released.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(pub u64);

/// What an attempt or a listener is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A reliable connection.
    Connection,
    /// A datagram service's QP.
    Service,
    /// A multicast group.
    Group,
}

impl Purpose {
    /// The space that the address's port number is in.
    pub fn space(self, address: &Address) -> u16 {
        match (address, self) {
            (Address::Gid(..), _) => SPACE_IB,
            (_, Self::Connection) => SPACE_TCP,
            _ => SPACE_UDP,
        }
    }

    /// The number by which a request names its listener.
    pub fn service_id(self, address: &Address) -> u64 {
        u64::from(self.space(address)) << 16 | u64::from(address.port())
    }
}

/// How far an attempt has come. One that has failed gives its error instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It has not succeeded yet.
    Waiting,
    /// It has.
    Open,
    /// We have disconnected, and the peer has not said so too.
    Closing,
    /// It had succeeded, and has ended.
    Closed,
}

/// What a peer's program has sent with a message, padded as that was.
#[derive(Clone, Copy)]
pub struct PrivateData {
    bytes: [u8; Self::MOST],
    len: u8,
}

impl PrivateData {
    /// What a REP message has room for, which is the most.
    const MOST: usize = 196;

    /// Keeps as much of `data` as any message has.
    pub fn new(data: &[u8]) -> Self {
        let (mut bytes, len) = ([0; Self::MOST], data.len().min(Self::MOST));
        bytes[..len].copy_from_slice(&data[..len]);
        Self { bytes, len: len as u8 }
    }

    /// The bytes.
    pub fn get(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

impl fmt::Debug for PrivateData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len)
    }
}

/// What is known of the other end.
#[derive(Clone, Copy, Debug)]
pub struct Peer {
    /// Our address.
    pub local: Address,
    /// Its address.
    pub remote: Address,
    /// What it has sent.
    pub data: PrivateData,
    /// The way to it. Of a request, only the local port need be known.
    pub path: Path,
    /// Its QP.
    pub qpn: Qpn,
    /// For datagrams, its Q_Key.
    pub qkey: u32,
    /// For a connection, once its request or its answer has come.
    pub terms: Terms,
}

impl Peer {
    /// One that has sent nothing yet.
    pub fn new(local: Address, remote: Address, path: Path) -> Self {
        Self {
            local,
            remote,
            data: PrivateData::new(&[]),
            path,
            qpn: Qpn(0),
            qkey: 0,
            terms: Terms::NONE,
        }
    }
}

/// What two ends have agreed on.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// The path's MTU.
    pub mtu: Mtu,
    /// The PSN that we expect first.
    pub recv_psn: Psn,
    /// The one that the peer does.
    pub send_psn: Psn,
    /// How many reads the peer answers at a time, and how many it sends.
    pub reads: [u8; 2],
    /// How often the end that connects proposes to send a packet again.
    pub retries: u8,
    /// How often the peer proposes that we do when it has no receive.
    pub rnr_retries: u8,
    /// Whether the peer takes its receives from an SRQ.
    pub has_srq: bool,
}

impl Terms {
    const NONE: Self = Self {
        mtu: Mtu::B256,
        recv_psn: Psn(0),
        send_psn: Psn(0),
        reads: [0; 2],
        retries: 0,
        rnr_retries: 0,
        has_srq: false,
    };
}

/// Which message private data goes with.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Step {
    Request,
    Accept,
    Reject,
}

/// Refuses more private data than its message has room for.
pub fn check_data(purpose: Purpose, step: Step, data: &[u8]) -> Result<()> {
    let limits: [u8; 3] =
        if purpose == Purpose::Connection { [56, 196, 148] } else { [180, 136, 136] };
    Quantity::PrivateData.at_most(data.len() as u64, limits[step as usize])
}

/// How many reads a QP answers at a time, and how many it may send if the peer answers enough.
pub fn reads(config: &Config, limits: &Limits) -> [u8; 2] {
    [limits.reads_in, limits.reads_out].map(|limit| limit.min(config.reads))
}

/// What a manager may do to a user's QP. Once that has been reset or dropped, nothing has an effect.
pub trait Tethered: Send + Sync {
    /// Takes it from INIT to RTS.
    fn start(&self, receiving: &QpAttributes, sending: &QpAttributes) -> Result<()>;
    /// Puts it in the error state, which flushes its requests.
    fn fail(&self);
    /// Whether it has been neither reset nor dropped. It never waits.
    fn is_current(&self) -> bool;
    /// Attaches it to a multicast group.
    fn attach(&self, group: Gid, lid: Lid) -> Result<()>;
    /// Undoes that.
    fn detach(&self, group: Gid, lid: Lid);
}

/// A user's QP, as a manager holds it. It keeps the QP's number from being used again.
///
/// It also keeps the device open, so a manager lets go of it in [`Manager::release`] at the latest.
#[derive(Debug)]
pub struct Tether {
    /// The QP, unless it is [loose](Self::loose).
    pub qp: Option<Private<dyn Tethered>>,
    /// Its number.
    pub qpn: Qpn,
    /// Its port.
    pub port: u8,
    /// Its partition.
    pub pkey_index: u16,
    /// The local GID that its user chose.
    pub gid_index: Option<u16>,
    /// For datagrams, its Q_Key.
    pub qkey: u32,
    /// Whether it takes its receives from an SRQ.
    pub has_srq: bool,
    /// What [`reads`] gave for it.
    pub reads: [u8; 2],
}

impl Tether {
    /// Stands for a QP that its user takes through its states, as with librdmacm. The answer to its
    /// request then waits for [`Manager::confirm`].
    pub fn loose(qpn: Qpn, port: u8, qkey: u32) -> Self {
        Self {
            qp: None,
            qpn,
            port,
            pkey_index: 0,
            gid_index: None,
            qkey,
            has_srq: false,
            reads: [0; 2],
        }
    }

    /// As [`Tethered::fail`].
    pub fn fail(&self) {
        self.qp.iter().for_each(|it| it.fail());
    }

    /// As [`Tethered::is_current`]. The program is told nothing of a loose one.
    pub fn is_current(&self) -> bool {
        self.qp.as_ref().is_some_and(|it| it.is_current())
    }

    /// As [`Tethered::attach`].
    pub fn attach(&self, group: Gid, lid: Lid) -> Result<()> {
        self.qp.as_ref().map_or(Ok(()), |it| it.attach(group, lid))
    }

    /// Undoes that.
    pub fn detach(&self, group: Gid, lid: Lid) {
        self.qp.iter().for_each(|it| it.detach(group, lid));
    }

    /// Connects the QP. Its timers are those of our `config`, whatever the peer has proposed.
    pub fn connect(&self, Peer { path, qpn, terms, .. }: &Peer, config: &Config) -> Result<()> {
        let receiving = QpAttributes::new()
            .path(*path)
            .mtu(terms.mtu)
            .remote_qpn(*qpn)
            .recv_psn(terms.recv_psn)
            .reads_in(self.reads[0])
            .rnr_timer(config.rnr_timer);
        let sending = QpAttributes::new()
            .send_psn(terms.send_psn)
            .reads_out(self.reads[1].min(terms.reads[0]))
            .timeout(config.timeout)
            .retries(config.retries)
            .rnr_retries(config.rnr_retries);
        self.qp.as_ref().map_or(Ok(()), |it| it.start(&receiving, &sending))
    }
}

/// A device's connection manager. Its callers have checked sizes and ranges.
pub trait Manager: Send + Sync + 'static {
    /// Starts listening, and tells at which address: a port of zero becomes a free one.
    fn listen(&self, purpose: Purpose, address: Address, config: &Config)
    -> Result<(Key, Address)>;

    /// Stops listening, and refuses the requests that have not been taken.
    fn stop_listening(&self, listener: Key);

    /// Takes a listener's oldest request, and waits up to `timeout` for one. It may return sooner.
    fn next_request(&self, listener: Key, timeout: Duration) -> Result<Option<Key>>;

    /// Has `waker` woken once, when the listener may have a request. It replaces any earlier one.
    fn watch_listener(&self, listener: Key, waker: Waker);

    /// Starts an attempt.
    fn start(
        &self,
        purpose: Purpose,
        qp: Tether,
        address: Address,
        data: &[u8],
        config: &Config,
    ) -> Result<Key>;

    /// Accepts a request.
    fn accept(&self, request: Key, qp: Tether, data: &[u8], config: &Config) -> Result<()>;

    /// Tells the peer that a [loose](Tether::loose) QP, whose request it has accepted, is ready.
    fn confirm(&self, key: Key) -> Result<()>;

    /// Refuses a request.
    fn reject(&self, request: Key, data: &[u8]) -> Result<()>;

    /// Ends a connection, unless it has ended.
    fn disconnect(&self, key: Key) -> Result<()>;

    /// Tells how far an attempt is. While that is `known`, it waits up to `timeout`, or less.
    fn progress(&self, key: Key, known: Progress, timeout: Duration) -> Result<Progress>;

    /// Has `waker` woken once, when an attempt may have come further. It replaces any earlier one.
    fn watch(&self, key: Key, waker: Waker);

    /// Tells what is known of the other end.
    fn peer(&self, key: Key) -> Result<Peer>;

    /// Refuses, abandons, disconnects or leaves, as fits. The key is not used again.
    fn release(&self, key: Key);

    /// The QP of the oldest connection that its peer has ended, once. It never waits.
    fn next_ended(&self) -> Option<Qpn>;

    /// Whether there may be such a QP, that the backend's own events do not stand for.
    fn has_ended(&self) -> bool {
        false
    }

    /// Does what is due, unless another thread is at it, and tells how long the caller may sleep.
    fn service(&self) -> Result<Duration> {
        Ok(Duration::MAX)
    }

    /// What it has counted, if it counts.
    fn counters(&self) -> Option<Counters> {
        None
    }
}

/// Moves a manager into private memory.
pub fn boxed_manager<M: Manager>(private: Allocator, manager: M) -> Result<Private<dyn Manager>> {
    // SAFETY: the coercion keeps the address.
    private.boxed(manager).map(|it| unsafe { it.unsize::<dyn Manager>(|pointer| pointer) })
}

/// Takes the connection manager's MADs from an InfiniBand port's QP1.
pub trait Inbox: Sync {
    /// It is called by whichever thread services the card.
    fn deliver(&self, port: u8, from: Source, grh: &[u8; GRH_BYTES], mad: &[u8; 256]);
}
