//! What attempts give: a connection, a datagram service, or a place in a multicast group.

use core::time::Duration;

use super::Address;
use super::pending::Attempt;
use crate::backend::manager::{Peer, Progress};
use crate::{Path, Qpn, Result};

/// Whether a [`Connection`] has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub enum State {
    /// Neither end has disconnected.
    Open,
    /// We have, and the peer has not answered yet.
    Closing,
    /// Both ends have, or we have given up telling the peer.
    Closed,
}

/// A QP's connection to a peer. Dropping it disconnects.
///
/// When either end disconnects, the QP enters the error state, so its requests complete as flushed.
/// Disconnecting can overtake data: wait for your last send's completion first. If it was the peer,
/// the device also has a [`QpEvent::Disconnected`](crate::QpEvent::Disconnected). A peer that loses
/// power or its cable says nothing, and shows only when a request to it fails.
///
/// Dropping the QP frees its buffers, but keeps its number until this is dropped too.
#[derive(Debug)]
#[must_use = "dropping it disconnects"]
pub struct Connection {
    attempt: Attempt,
    peer: Peer,
}

impl Connection {
    pub(super) fn new(attempt: Attempt, peer: Peer) -> Self {
        Self { attempt, peer }
    }

    /// The peer's address.
    pub fn peer(&self) -> Address {
        self.peer.remote
    }

    /// Our own.
    pub fn local(&self) -> Address {
        self.peer.local
    }

    /// The [private data](super#private-data) of the peer's request, or of its answer to ours.
    pub fn data(&self) -> &[u8] {
        self.peer.data.get()
    }

    /// Whether it has ended. It does not block.
    pub fn state(&self) -> Result<State> {
        Ok(match self.attempt.progress()? {
            Progress::Waiting | Progress::Open => State::Open,
            Progress::Closing => State::Closing,
            Progress::Closed => State::Closed,
        })
    }

    /// Stops the QP and tells the peer, unless the connection has ended already. It does not wait.
    pub fn disconnect(&self) -> Result<()> {
        self.attempt.device.manager()?.disconnect(self.attempt.key)
    }

    /// Waits up to `timeout` until it is [closed](State::Closed). A program that is about to close
    /// its own card should disconnect and wait, in case the message is lost.
    pub fn wait_until_closed(&self, timeout: Duration) -> Result<()> {
        self.attempt.wait_until(|it| it == Progress::Closed, "the connection to end", timeout)
    }

    /// Waits until it is [closed](State::Closed), as a future.
    pub async fn closed(&mut self) -> Result<()> {
        self.attempt.until(|it| it == Progress::Closed).await
    }
}

/// A datagram service that has been [found](crate::Device::find).
#[derive(Clone, Copy, Debug)]
pub struct Service(Peer);

impl Service {
    pub(super) fn new(_: Attempt, peer: Peer) -> Self {
        Self(peer)
    }

    /// The way there, for [`Pd::create_address`](crate::Pd::create_address).
    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Its QP's number.
    pub fn qpn(&self) -> Qpn {
        self.0.qpn
    }

    /// Its QP's Q_Key.
    pub fn qkey(&self) -> u32 {
        self.0.qkey
    }

    /// The [private data](super#private-data) of its answer.
    pub fn data(&self) -> &[u8] {
        self.0.data.get()
    }
}

/// A QP's place in a multicast group. Dropping it leaves the group.
#[derive(Debug)]
#[must_use = "dropping it leaves the group"]
pub struct Membership {
    _attempt: Attempt,
    path: Path,
}

impl Membership {
    pub(super) fn new(_attempt: Attempt, peer: Peer) -> Self {
        Self { _attempt, path: peer.path }
    }

    /// The way to the group, for [`Pd::create_address`](crate::Pd::create_address). Send
    /// [`to_group`](crate::AddressHandle::to_group) with [`QKEY`](super::QKEY).
    pub fn path(&self) -> &Path {
        &self.path
    }
}
