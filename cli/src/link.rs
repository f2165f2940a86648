//! The channel beside a test's QPs, on which its two ends agree: TCP, or with `-R` one more QP.

use std::collections::VecDeque;
use std::io::ErrorKind::{BrokenPipe, ConnectionReset, Interrupted, TimedOut, WouldBlock};
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::messenger::{Heard, MAX_MESSAGE, Messenger};
use crate::route;

/// The version of the lines of JSON that two bareverbs ends exchange.
const VERSION: u32 = 1;
/// The most bytes in one of those lines.
const MAX_LINE: usize = 1024;

/// The first line from each end.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Greeting {
    bareverbs: String,
    version: u32,
}

/// A server that has no client yet.
#[derive(Debug)]
pub struct Listener(TcpListener);

impl Listener {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        TcpListener::bind(address).map(Self).with_context(|| format!("cannot listen on {address}"))
    }

    /// Waits for one client, for as long as it takes.
    pub fn accept(self, timeout: Duration) -> Result<Link> {
        Link::new(self.0.accept().context("cannot accept a client")?.0, timeout)
    }
}

/// What carries a link's bytes.
#[derive(Debug)]
enum Carrier {
    Tcp(TcpStream),
    Rdma(Box<Messenger>),
}

impl Carrier {
    fn send(&mut self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Tcp(stream) => Ok(stream.write_all(bytes)?),
            Self::Rdma(peer) => bytes.chunks(MAX_MESSAGE).try_for_each(|it| peer.send(it)),
        }
    }

    fn receive(&mut self, timeout: Duration) -> Result<Heard> {
        let stream = match self {
            Self::Tcp(stream) => stream,
            Self::Rdma(peer) => return peer.receive(timeout),
        };
        stream.set_read_timeout(Some(timeout).filter(|it| !it.is_zero()))?;
        stream.set_nonblocking(timeout.is_zero())?;
        let mut bytes = [0; MAX_MESSAGE];
        let read = stream.read(&mut bytes);
        stream.set_nonblocking(false)?;
        match read {
            Ok(0) => Ok(Heard::HungUp),
            Ok(len) => Ok(Heard::Message(bytes[..len].into())),
            Err(error) if matches!(error.kind(), TimedOut | WouldBlock | Interrupted) => {
                Ok(Heard::Nothing)
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// A connection to the peer.
#[derive(Debug)]
pub struct Link {
    carrier: Carrier,
    unread: VecDeque<u8>,
    timeout: Duration,
}

impl Link {
    pub fn new(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self { carrier: Carrier::Tcp(stream), unread: VecDeque::new(), timeout })
    }

    pub fn over(peer: Messenger, timeout: Duration) -> Self {
        Self { carrier: Carrier::Rdma(peer.into()), unread: VecDeque::new(), timeout }
    }

    pub fn connect(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        let mut stream = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in route::look_up(host, port)? {
            stream = stream.or_else(|_: io::Error| TcpStream::connect_timeout(&address, timeout));
        }
        let advice = || format!("cannot connect to {host:?}, port {port} (start the server first)");
        Self::new(stream.with_context(advice)?, timeout)
    }

    /// Sends bytes in one piece, as the stock tools need them.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.carrier.send(bytes).map_err(|error| self.explain(error, "it to listen"))
    }

    /// Reads `what`, up to and with the first byte that does not `belong`, or up to `limit` bytes.
    pub fn read(&mut self, what: &str, limit: usize, belongs: fn(u8) -> bool) -> Result<Vec<u8>> {
        let (mut bytes, start) = (Vec::new(), Instant::now());
        while bytes.len() < limit && bytes.last().is_none_or(|&byte| belongs(byte)) {
            if self.unread.is_empty() {
                let left = self.timeout.saturating_sub(start.elapsed());
                ensure!(!left.is_zero(), gave_up(what, self.timeout));
                self.fill(what, left)?;
            }
            bytes.extend(self.unread.pop_front());
        }
        Ok(bytes)
    }

    /// Fails if the peer has hung up. It does not block.
    pub fn check(&mut self, what: &str) -> Result<()> {
        if self.unread.is_empty() { self.fill(what, Duration::ZERO) } else { Ok(()) }
    }

    fn fill(&mut self, what: &str, timeout: Duration) -> Result<()> {
        match self.carrier.receive(timeout).map_err(|error| self.explain(error, what))? {
            Heard::Message(bytes) => self.unread.extend(bytes),
            Heard::Nothing => {}
            Heard::HungUp => return Err(hung_up(what)),
        }
        Ok(())
    }

    /// Sends a line of JSON to a bareverbs peer.
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.write(format!("{}\n", serde_json::to_string(message)?).as_bytes())
    }

    /// Reads a line of JSON from a bareverbs peer.
    pub fn receive<T: DeserializeOwned>(&mut self, what: &str) -> Result<T> {
        let line = self.read(what, MAX_LINE, |byte| !byte.is_ascii_control())?;
        serde_json::from_slice(&line).with_context(|| malformed(what, &line))
    }

    /// Makes sure that the peer runs the same command of a bareverbs that we understand.
    pub fn greet(&mut self, command: &str) -> Result<()> {
        let ours = Greeting { bareverbs: command.into(), version: VERSION };
        self.send(&ours)?;
        let theirs: Greeting = self.receive(&format!("the greeting of `bareverbs {command}`"))?;
        ensure!(
            theirs == ours,
            "the peer speaks version {} of {:?}, and this end version {VERSION} of {command:?}",
            theirs.version,
            theirs.bareverbs
        );
        Ok(())
    }

    fn explain(&self, error: Error, what: &str) -> Error {
        match error.downcast_ref().map(io::Error::kind) {
            Some(ConnectionReset | BrokenPipe) => hung_up(what),
            Some(TimedOut | WouldBlock) => gave_up(what, self.timeout),
            _ => error
                .context(format!("the connection to the peer failed while we waited for {what}")),
        }
    }
}

/// The error of a wait that the peer has ended.
pub fn hung_up(what: &str) -> Error {
    anyhow!("the peer hung up while we waited for {what}; its own output may say why")
}

/// The error of a wait that ran out.
pub fn gave_up(what: &str, timeout: Duration) -> Error {
    anyhow!("gave up waiting for {what} after {timeout:?} (--timeout sets that)")
}

/// Says that the peer sent `bytes` in place of `what`.
pub fn malformed(what: &str, bytes: &[u8]) -> String {
    const SHOWN: usize = 80;
    let (start, more) = bytes.split_at(bytes.len().min(SHOWN));
    let more = if more.is_empty() { "" } else { "..." };
    format!("malformed handshake: expected {what}, but got \"{}\"{more}", start.escape_ascii())
}
