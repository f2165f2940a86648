//! The end that waits for requests.

use core::marker::PhantomData;
use core::task::Waker;
use core::time::Duration;

use super::pending::{Attempt, wait};
use super::{Address, Config, Connection, Pending, Step, check_config, check_data};
use crate::backend::manager::{Key, Peer, Purpose};
use crate::{Datagram, Device, Error, QpControl, Reliable, Result, Transport};

/// Takes the requests for one address and port. Dropping it refuses those that still wait, and
/// leaves its connections open.
#[derive(Debug)]
pub struct Listener<T: Transport = Reliable> {
    device: Device,
    key: Key,
    address: Address,
    purpose: Purpose,
    config: Config,
    transport: PhantomData<T>,
}

impl<T: Transport> Listener<T> {
    pub(super) fn new(
        device: &Device,
        purpose: Purpose,
        address: Address,
        config: Config,
    ) -> Result<Self> {
        check_config(&config)?;
        let (key, address) = device.manager()?.listen(purpose, address.canonical(), &config)?;
        Ok(Self { device: device.clone(), key, address, purpose, config, transport: PhantomData })
    }

    /// Its address, with the port that it has been given.
    pub fn address(&self) -> Address {
        self.address
    }

    /// Takes the oldest request, without blocking.
    pub fn poll(&mut self) -> Result<Option<Incoming<T>>> {
        self.take(Duration::ZERO)
    }

    /// Takes the oldest request, and waits up to `timeout` for one.
    pub fn wait(&mut self, timeout: Duration) -> Result<Incoming<T>> {
        wait(&self.device, "a request", timeout, |left| self.take(left))
    }

    /// Takes the oldest request, once there is one. Dropping the future loses none.
    pub async fn next(&mut self) -> Result<Incoming<T>> {
        let manager = self.device.manager()?;
        let look = |waker: &Waker| {
            manager.watch_listener(self.key, waker.clone());
            self.take(Duration::ZERO).transpose()
        };
        self.device.until_connecting(look).await
    }

    fn take(&self, timeout: Duration) -> Result<Option<Incoming<T>>> {
        let Self { ref device, purpose, config, transport, .. } = *self;
        let Some(key) = device.manager()?.next_request(self.key, timeout)? else { return Ok(None) };
        let attempt = Attempt { device: device.clone(), key };
        Ok(Some(Incoming { peer: attempt.peer()?, attempt, purpose, config, transport }))
    }
}

impl<T: Transport> Drop for Listener<T> {
    fn drop(&mut self) {
        self.device.started_manager().into_iter().for_each(|it| it.stop_listening(self.key));
    }
}

/// A peer's request. Dropping it refuses.
#[derive(Debug)]
#[must_use = "dropping it refuses the request"]
pub struct Incoming<T: Transport = Reliable> {
    attempt: Attempt,
    peer: Peer,
    purpose: Purpose,
    config: Config,
    transport: PhantomData<T>,
}

impl<T: Transport> Incoming<T> {
    /// The address that the peer says it has. Nothing proves it.
    pub fn peer(&self) -> Address {
        self.peer.remote
    }

    /// The address that it has asked for.
    pub fn local(&self) -> Address {
        self.peer.local
    }

    /// The card's port that it came by. The QP that accepts it must be on that port.
    pub fn port(&self) -> u8 {
        self.peer.path.port
    }

    /// Its [private data](super#private-data).
    pub fn data(&self) -> &[u8] {
        self.peer.data.get()
    }

    /// Refuses it, with data that may say why.
    pub fn reject(self, data: &[u8]) -> Result<()> {
        check_data(self.purpose, Step::Reject, data)?;
        self.attempt.device.manager()?.reject(self.attempt.key, data)
    }

    fn answer(self, qp: &QpControl<T>, data: &[u8]) -> Result<Attempt> {
        let Attempt { device, key } = &self.attempt;
        device.require_same(qp.device())?;
        check_data(self.purpose, Step::Accept, data)?;
        let qp = qp.tether(&self.config)?;
        if qp.port != self.port() {
            return Err(Error::Invalid("the request came by another port than the queue pair's"));
        }
        device.manager()?.accept(*key, qp, data, &self.config).map(|()| self.attempt)
    }
}

impl Incoming<Reliable> {
    /// Connects a QP that is new or has been reset, and answers the peer. Messages may arrive from
    /// now on, but send none before the attempt has given its connection.
    pub fn accept(self, qp: &QpControl<Reliable>, data: &[u8]) -> Result<Pending<Connection>> {
        Ok(Pending::new(self.answer(qp, data)?, "the peer to confirm", Connection::new))
    }
}

impl Incoming<Datagram> {
    /// Tells the peer the number and the Q_Key of `qp`.
    pub fn accept(self, qp: &QpControl<Datagram>, data: &[u8]) -> Result<()> {
        self.answer(qp, data).map(drop)
    }
}
