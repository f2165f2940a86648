//! The choices of an [`Rdma`](crate::Rdma).

use std::io;
use std::time::Duration;

use bareverbs::connect;

use crate::error::invalid;
use crate::wire::Terms;

/// The sizes and times of an [`Rdma`](crate::Rdma) and all its connections. Two ends need not agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Config {
    pub(crate) terms: Terms,
    pub(crate) receives: u32,
    pub(crate) spin: Duration,
    pub(crate) keepalive: Duration,
    pub(crate) port: u8,
    pub(crate) connect: connect::Config,
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            terms: Terms { window: 16, message_bytes: 32 << 10 },
            receives: 64,
            spin: Duration::ZERO,
            keepalive: Duration::from_secs(5),
            port: 1,
            connect: connect::Config::new().timeout(16),
        }
    }

    /// The size of each buffer, and so of the longest message that this end takes: from 64 bytes to
    /// 1 GiB. The default is 32 KiB.
    pub fn message_bytes(mut self, bytes: u32) -> Self {
        self.terms.message_bytes = bytes;
        self
    }

    /// How many messages a peer may send that have not been read. The default is 16.
    pub fn window(mut self, messages: u16) -> Self {
        self.terms.window = messages;
        self
    }

    /// How many receives all connections share. The default is 64. A sender that finds none is held
    /// up for a moment, so raise it if many send at once.
    pub fn receives(self, receives: u32) -> Self {
        Self { receives, ..self }
    }

    /// How long to keep polling after a message or a one-sided request, which saves the time of a
    /// wake-up and costs CPU. A message that fills its buffer starts no spin. The default is zero.
    pub fn spin(self, spin: Duration) -> Self {
        Self { spin, ..self }
    }

    /// How often a silent peer is probed. The default is 5 seconds.
    pub fn keepalive(self, keepalive: Duration) -> Self {
        Self { keepalive, ..self }
    }

    /// The card's port that connections start from. The default is 1.
    pub fn port(self, port: u8) -> Self {
        Self { port, ..self }
    }

    /// The connection manager's choices. The default is its own, but with a `timeout` of 16, so that
    /// a packet is given up after 2.1 seconds.
    pub fn connect(self, connect: connect::Config) -> Self {
        Self { connect, ..self }
    }

    pub(crate) fn check(&self) -> io::Result<()> {
        if !self.terms.are_possible() {
            return Err(invalid(
                "`window` must be at least 1, and `message_bytes` from 64 bytes to 1 GiB",
            ));
        }
        if self.keepalive < Duration::from_millis(1) {
            return Err(invalid("`keepalive` must be at least 1 ms"));
        }
        Ok(())
    }
}

impl Default for Config {
    fn default() -> Self {
        Self::new()
    }
}
