//! The TCP connection on which two ends find each other. Every wait on it has a deadline.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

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

/// A connection to the peer.
#[derive(Debug)]
pub struct Link {
    stream: BufReader<TcpStream>,
    timeout: Duration,
}

impl Link {
    pub fn new(stream: TcpStream, timeout: Duration) -> Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(timeout))?;
        Ok(Self { stream: BufReader::new(stream), timeout })
    }

    pub fn connect(host: &str, port: u16, timeout: Duration) -> Result<Self> {
        let host = host.trim().trim_start_matches('[').trim_end_matches(']');
        ensure!(
            host.matches(':').count() != 1,
            "{host:?} is not a host; give the TCP port with --port"
        );
        let mut stream = Err(ErrorKind::AddrNotAvailable.into());
        let addresses = (host, port).to_socket_addrs();
        for address in addresses.with_context(|| format!("cannot find the host {host:?}"))? {
            stream = stream.or_else(|_: io::Error| TcpStream::connect_timeout(&address, timeout));
        }
        let advice = || format!("cannot connect to {host:?}, port {port} (start the server first)");
        Self::new(stream.with_context(advice)?, timeout)
    }

    /// Sends bytes in one piece, as the stock tools need them.
    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.stream.get_mut().write_all(bytes).map_err(|error| self.explain(&error, "it to listen"))
    }

    /// Reads `what`, up to and with the first byte that does not `belong`, or up to `limit` bytes.
    pub fn read(&mut self, what: &str, limit: usize, belongs: fn(u8) -> bool) -> Result<Vec<u8>> {
        let (mut bytes, start) = (Vec::new(), Instant::now());
        while bytes.len() < limit && bytes.last().is_none_or(|&byte| belongs(byte)) {
            if self.stream.buffer().is_empty() {
                let left = self.timeout.saturating_sub(start.elapsed());
                if left.is_zero() {
                    return Err(self.explain(&ErrorKind::TimedOut.into(), what));
                }
                self.stream.get_ref().set_read_timeout(Some(left))?;
            }
            let mut byte = [0];
            self.stream.read_exact(&mut byte).map_err(|error| self.explain(&error, what))?;
            bytes.extend(byte);
        }
        Ok(bytes)
    }

    /// Fails if the peer has hung up. It does not block.
    pub fn check(&mut self, what: &str) -> Result<()> {
        self.stream.get_ref().set_nonblocking(true)?;
        let has_ended = self.stream.fill_buf().map(<[u8]>::is_empty);
        self.stream.get_ref().set_nonblocking(false)?;
        match has_ended {
            Ok(true) => Err(self.explain(&ErrorKind::UnexpectedEof.into(), what)),
            Err(error) if error.kind() != ErrorKind::WouldBlock => Err(self.explain(&error, what)),
            _ => Ok(()),
        }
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

    fn explain(&self, error: &io::Error, what: &str) -> Error {
        use ErrorKind::{BrokenPipe, ConnectionReset, TimedOut, UnexpectedEof, WouldBlock};
        match error.kind() {
            UnexpectedEof | ConnectionReset | BrokenPipe => {
                anyhow!("the peer hung up while we waited for {what}; its own output may say why")
            }
            TimedOut | WouldBlock => gave_up(what, self.timeout),
            _ => anyhow!("the connection to the peer failed while we waited for {what}: {error}"),
        }
    }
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
