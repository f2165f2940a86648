//! A connection of the connection manager that carries short messages, one at a time.

use std::time::Duration;

use anyhow::{Context, Result};
use bareverbs::connect::{Address, Connection, Incoming, Listener, Pending};
use bareverbs::{
    Completion, Cq, Device, ErrorKind, Gather, Path, Pd, Pool, QpConfig, QueuePair, Remote,
    Request, Rkey, Status,
};

use crate::route::Route;

pub const MAX_MESSAGE: usize = 1024;
const RECEIVES: u32 = 8;
/// How long a peer may be silent before it is probed.
const SILENCE: Duration = Duration::from_secs(5);
/// How long the peer gets to answer when we disconnect.
const PARTING: Duration = Duration::from_secs(2);

/// What a wait for a message has found.
#[derive(Debug)]
pub enum Heard {
    Message(Vec<u8>),
    Nothing,
    HungUp,
}

#[derive(Debug)]
pub struct Messenger {
    connection: Connection,
    queues: Queues,
    timeout: Duration,
}

#[derive(Debug)]
struct Queues {
    qp: QueuePair,
    sends: Cq,
    receives: Cq,
    pool: Pool,
    pd: Pd,
}

impl Queues {
    fn new(device: &Device, port: u8) -> Result<Self> {
        let (pd, sends) = (device.create_pd()?, device.create_cq(1)?);
        let receives = device.create_cq(RECEIVES)?;
        let config = QpConfig::reliable().port(port).send_depth(1).recv_depth(RECEIVES);
        let mut qp = pd.create_qp(&sends, &receives, config)?;
        let mut pool = pd.create_pool(RECEIVES as usize + 1, MAX_MESSAGE)?;
        for _ in 0..RECEIVES {
            qp.post_recv(0, pool.take()?)?;
        }
        Ok(Self { qp, sends, receives, pool, pd })
    }

    fn join(
        self,
        pending: bareverbs::Result<Pending<Connection>>,
        timeout: Duration,
    ) -> Result<Messenger> {
        Ok(Messenger { connection: pending?.wait(timeout)?, queues: self, timeout })
    }
}

/// Waits for a client, for as long as it takes.
pub fn next_client(listener: &mut Listener) -> Result<Incoming> {
    loop {
        match listener.wait(Duration::from_secs(3600)) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            incoming => return Ok(incoming?),
        }
    }
}

impl Messenger {
    pub fn connect(device: &Device, port: u8, route: &Route, timeout: Duration) -> Result<Self> {
        let queues = Queues::new(device, port)?;
        let pending = device.connect_with(&queues.qp, route.address, b"", route.config());
        queues
            .join(pending, timeout)
            .with_context(|| format!("cannot connect to {}", route.address))
    }

    pub fn accept(device: &Device, incoming: Incoming, timeout: Duration) -> Result<Self> {
        let (queues, peer) = (Queues::new(device, incoming.port())?, incoming.peer());
        let pending = incoming.accept(&queues.qp, b"");
        queues.join(pending, timeout).with_context(|| format!("cannot accept {peer}"))
    }

    pub fn peer(&self) -> Address {
        self.connection.peer()
    }

    pub fn pd(&self) -> &Pd {
        &self.queues.pd
    }

    /// The path that the connection manager has found.
    pub fn path(&self) -> Result<Path> {
        self.queues.qp.query()?.1.path.context("the card reports no path for the connection")
    }

    /// Posts a request, and waits until it has ended, well or not.
    pub fn perform(&mut self, request: Request<'_>) -> Result<Completion> {
        self.queues.qp.post_send(request)?;
        Ok(self.queues.sends.wait(self.timeout)?)
    }

    /// A peer may hang up as soon as it has the message, and overtake its acknowledgement. So that
    /// is no failure here, and the next [`receive`](Self::receive) tells of it.
    pub fn send(&mut self, message: &[u8]) -> Result<()> {
        let buf = self.queues.pool.take_with(message)?;
        match self.perform(Request::send(buf)) {
            Ok(done) if done.status() != Status::Flushed => Ok(done.check()?),
            Err(error) if !self.has_ended() => Err(error),
            _ => Ok(()),
        }
    }

    /// A peer that ends at once sends its DREQ only once, and that may be lost. So a silent one is probed.
    pub fn receive(&mut self, timeout: Duration) -> Result<Heard> {
        let mut left = timeout;
        loop {
            match self.receive_within(left.min(SILENCE))? {
                Heard::Nothing if left > SILENCE => left -= SILENCE,
                heard => return Ok(heard),
            }
            let probe = Request::write(Gather::none(), Remote { address: 0, rkey: Rkey(0) });
            if !self.perform(probe).is_ok_and(|done| done.check().is_ok()) {
                return Ok(Heard::HungUp);
            }
        }
    }

    fn receive_within(&mut self, timeout: Duration) -> Result<Heard> {
        let done = match self.queues.receives.wait(timeout) {
            Ok(done) if done.status() != Status::Flushed => done.success()?,
            Ok(_) => return Ok(Heard::HungUp),
            Err(error) if error.kind() != ErrorKind::TimedOut => return Err(error.into()),
            Err(_) => return Ok(if self.has_ended() { Heard::HungUp } else { Heard::Nothing }),
        };
        let message = done.data().into();
        let buf = done.into_buf().context("a receive came back without its buffer")?;
        match self.queues.qp.post_recv(0, buf) {
            Err(error) if !self.has_ended() => Err(error.into()),
            _ => Ok(Heard::Message(message)),
        }
    }

    fn has_ended(&self) -> bool {
        self.connection.state() == Ok(bareverbs::connect::State::Closed)
    }
}

impl Drop for Messenger {
    /// Our own driver repeats a lost DREQ only while the process lives.
    fn drop(&mut self) {
        let _ =
            self.connection.disconnect().and_then(|()| self.connection.wait_until_closed(PARTING));
    }
}
