//! Connecting queue pairs where there is no TCP: two ends trade [`Endpoint`]s over datagrams.
//!
//! A server [accepts](Exchange::accept), and a client [connects](Exchange::connect) to its
//! [`Address`]. Each gives a queue pair and a few bytes for the other, such as a
//! [`Remote`](crate::Remote). Lost, repeated and late datagrams do no harm. A peer in another
//! language can follow [the messages](#the-messages).
//!
#![doc = crate::verbs::example!(domains)]
//! use bareverbs::exchange::{Address, Config, Exchange};
//!
//! // The server offers some memory.
//! let mut table = peer_pd.expose(64, Access::REMOTE_READ)?;
//! table.write(0, b"hello")?;
//! let served = peer_pd.create_qp(&peer_cq, &peer_cq, QpConfig::reliable())?;
//! let mut server = Exchange::new(&peer_pd, Config::new())?;
//! let mut accepting = server.accept(&served, &table.remote().to_bytes())?;
//!
//! // The client knows nothing but the server's LID.
//! let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable())?;
//! let mut client = Exchange::new(&pd, Config::new())?;
//! let mut connecting = client.connect(&qp, Address::lid(peer.port(1)?.lid), b"")?;
//!
//! // On two machines, each end calls `wait(timeout)` instead.
//! let answer = loop {
//!     if let (Some(_), Some(answer)) = (accepting.poll()?, connecting.poll()?) {
//!         break answer;
//!     }
//! };
//! # drop(connecting);
//! let remote = Remote::from_bytes(answer.data().try_into().unwrap());
//! qp.post_send(Request::read(pd.create_pool(1, 5)?.take()?, remote))?;
//! assert_eq!(cq.wait(timeout)?.success()?.data(), b"hello");
//! # Ok::<(), Error>(())
//! ```
//!
//! # The messages
//!
//! Each is one UD send, whose Q_Key is [`Config::key`]. Numbers are big-endian.
//!
//! | Bytes | Field |
//! |---|---|
//! | 0–3 | `BVEX` |
//! | 4 | The version, 1 |
//! | 5 | The kind |
//! | 6–7 | The length of the data, up to 192 |
//! | 8–15 | A token that the client chooses anew for each handshake, and that the server repeats |
//! | 16 | The endpoint's version, 1 |
//! | 17 | The sender's MTU: 1 for 256 bytes, up to 5 for 4096 |
//! | 18–19 | Its LID |
//! | 20–23 | The number of the queue pair to be connected |
//! | 24–27 | The first sequence number that it sends |
//! | 28–43 | Its GID |
//! | 44 | How many reads and atomics it answers at a time |
//! | 45 | The RoCE versions that it can use with that GID: 1 for v1, 2 for v2, 3 for both. Zero on InfiniBand, or to say nothing. |
//! | 46–51 | Its Ethernet address, or zeros where a peer can find that out |
//! | 52 on | The data, in a request or a reply. Bytes after it are ignored. |
//!
//! Bytes 16 to 51 are `Endpoint::to_bytes`. Both ends connect with the smaller MTU, and the latest
//! RoCE version that both have. The datagrams themselves use the client's latest version, so give
//! the client a v1 `Config::gid_index` for a server with only v1.
//!
//! | Kind | From | Sent |
//! |---|---|---|
//! | 1, request | Client | Every 50 ms, until a reply or a refusal comes |
//! | 2, reply | Server | Once its queue pair is ready to send, and again for each copy of the request |
//! | 3, ready | Client | Once its own is, to the reply's source: every 50 ms until done comes, and at most 20 times |
//! | 4, done | Server | For each ready |
//! | 5, refuse | Server | For a request of another version, or with an endpoint that it cannot connect to |
//!
//! - The server answers to the datagram's source, and never repeats by itself.
//! - The server has finished at ready. It fails if its client is silent for 10 s before that.
//! - The client has finished at done, or after its last ready, because a server whose done was lost
//!   may no longer listen. If all 20 were lost, the server fails and the client learns of it from
//!   its first send.
//! - A server ignores requests with the tokens of its last 16 clients for 10 s, and those that came
//!   before `accept`.
//! - Bytes 0 to 5 and 8 to 15 mean the same in every version. All that is malformed, or of an
//!   unknown kind or token, is ignored.

mod address;
mod handshake;
mod message;
mod socket;

use core::time::Duration;

pub use address::Address;
pub use handshake::Handshake;
use heapless::Deque;
use socket::Socket;

use crate::{Connected, Datagram, Endpoint, Error, Pd, QpConfig, QpControl, Result};

/// The most bytes that one end gives the other. With them, a message fits the smallest MTU.
pub const MAX_DATA: usize = 192;

/// Where an [`Exchange`] lives. Unless told otherwise, that is port 1 and its first partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    port: u8,
    pkey_index: u16,
    gid_index: Option<u16>,
    key: u32,
}

impl Config {
    /// The defaults.
    pub const fn new() -> Self {
        Self { port: 1, pkey_index: 0, gid_index: None, key: u32::from_be_bytes(*b"BVX1") }
    }

    /// The local port, from 1.
    pub const fn port(self, port: u8) -> Self {
        Self { port, ..self }
    }

    /// The partition, as an index into the port's P_Key table.
    pub const fn pkey_index(self, pkey_index: u16) -> Self {
        Self { pkey_index, ..self }
    }

    /// The local GID, as for [`QpConfig::gid_index`].
    pub const fn gid_index(self, gid_index: u16) -> Self {
        Self { gid_index: Some(gid_index), ..self }
    }

    /// The Q_Key, of 31 bits. It names the service as a TCP port does: both ends need the same,
    /// and each server on one port needs its own. The default is `0x42565831`.
    pub const fn key(self, key: u32) -> Self {
        Self { key, ..self }
    }

    fn qp(&self) -> Result<QpConfig<Datagram>> {
        if self.key.cast_signed() < 0 {
            return Err(Error::Invalid(
                "an exchange's key has 31 bits: higher ones are privileged",
            ));
        }
        let config = QpConfig::datagram(self.key).port(self.port).pkey_index(self.pkey_index);
        Ok(self.gid_index.map_or(config, |index| config.gid_index(index)))
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}

/// A datagram queue pair that connects other queue pairs, one at a time, as server or as client.
///
/// It takes one queue pair, one completion queue, and one pool of 7.5 KiB.
#[derive(Debug)]
pub struct Exchange {
    socket: Socket,
    /// The tokens of the latest clients, and when each was connected.
    served: Deque<(u64, Duration), 16>,
    last_token: u64,
}

impl Exchange {
    /// Opens an exchange on a port that is active.
    pub fn new(pd: &Pd, config: Config) -> Result<Self> {
        let last_token = pd.device().info().node_guid.0;
        Ok(Self { socket: Socket::new(pd, config)?, served: Deque::new(), last_token })
    }

    /// Where clients find it.
    pub fn address(&self) -> Address {
        self.socket.address
    }

    /// Starts to connect `qp` to the next client, which gets `data`.
    pub fn accept<'a, T: Connected>(
        &'a mut self,
        qp: &'a QpControl<T>,
        data: &[u8],
    ) -> Result<Handshake<'a, T>> {
        Handshake::new(self, qp, None, data)
    }

    /// Starts to connect `qp` to the server at that address, which gets `data`. The server may
    /// start later.
    pub fn connect<'a, T: Connected>(
        &'a mut self,
        qp: &'a QpControl<T>,
        server: Address,
        data: &[u8],
    ) -> Result<Handshake<'a, T>> {
        Handshake::new(self, qp, Some(server), data)
    }
}

/// What the other end of a [`Handshake`] has said of itself.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    endpoint: Endpoint,
    data: heapless::Vec<u8, MAX_DATA>,
}

impl Peer {
    /// The queue pair that ours is connected to.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The bytes that it gave.
    pub fn data(&self) -> &[u8] {
        &self.data
    }
}
