//! An attempt that has not ended yet.

use core::task::Waker;
use core::time::Duration;

use crate::backend::Deadline;
use crate::backend::manager::{Key, Peer, PrivateData, Progress};
use crate::{Device, Error, Result};

/// Owns a manager's key.
#[derive(Debug)]
pub(super) struct Attempt {
    pub device: Device,
    pub key: Key,
}

impl Attempt {
    pub fn peer(&self) -> Result<Peer> {
        self.device.manager()?.peer(self.key)
    }

    pub fn progress(&self) -> Result<Progress> {
        self.device.manager()?.progress(self.key, Progress::Waiting, Duration::ZERO)
    }

    /// Waits until its progress is what is `wanted`.
    pub fn wait_until(
        &self,
        wanted: fn(Progress) -> bool,
        what: &'static str,
        timeout: Duration,
    ) -> Result<()> {
        let (manager, mut known) = (self.device.manager()?, None);
        wait(&self.device, what, timeout, |left| {
            let (last, left) = known.map_or((Progress::Waiting, Duration::ZERO), |it| (it, left));
            Ok(wanted(*known.insert(manager.progress(self.key, last, left)?)).then_some(()))
        })
    }

    /// The same as a future.
    pub async fn until(&self, wanted: fn(Progress) -> bool) -> Result<()> {
        let manager = self.device.manager()?;
        let look = |waker: &Waker| {
            manager.watch(self.key, waker.clone());
            self.progress().map(|it| wanted(it).then_some(())).transpose()
        };
        self.device.until_connecting(look).await
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.device.started_manager().into_iter().for_each(|manager| manager.release(self.key));
    }
}

/// Calls `look`, which may sleep for the time that it is given, until it has a value.
pub(super) fn wait<T>(
    device: &Device,
    what: &'static str,
    timeout: Duration,
    mut look: impl FnMut(Duration) -> Result<Option<T>>,
) -> Result<T> {
    let (mut deadline, mut found) = (Deadline::after(device.clock(), timeout), None);
    loop {
        let left = deadline.remaining(what);
        if let Some(found) = found.take().map_or_else(|| look(Duration::ZERO), |it| Ok(Some(it)))? {
            return Ok(found);
        }
        deadline.sleep(left?, |left| look(left).map(|it| found = it))?;
    }
}

/// An attempt that will give an `R`. Dropping it abandons the attempt, and tells the peer.
///
/// An attempt that fails leaves its QP as it was if that had not been connected yet, and otherwise
/// in the error state.
#[derive(Debug)]
#[must_use = "dropping it abandons the attempt"]
pub struct Pending<R> {
    attempt: Option<Attempt>,
    what: &'static str,
    finish: fn(Attempt, Peer) -> R,
    refusal: PrivateData,
}

impl<R> Pending<R> {
    pub(super) fn new(
        attempt: Attempt,
        what: &'static str,
        finish: fn(Attempt, Peer) -> R,
    ) -> Self {
        Self { attempt: Some(attempt), what, finish, refusal: PrivateData::new(&[]) }
    }

    /// Gives the outcome if there is one, without blocking. A peer that refuses or cannot be reached
    /// is an [`Error::NotConnected`].
    pub fn poll(&mut self) -> Result<Option<R>> {
        match self.attempt()?.progress() {
            Ok(Progress::Waiting) => Ok(None),
            outcome => self.conclude(outcome.map(drop)).map(Some),
        }
    }

    /// Waits up to `timeout` for the outcome. After an [`Error::Timeout`] the attempt goes on.
    pub fn wait(&mut self, timeout: Duration) -> Result<R> {
        let outcome = self.attempt()?.wait_until(|it| it != Progress::Waiting, self.what, timeout);
        self.conclude(outcome)
    }

    /// Gives the outcome, once there is one. If the future is dropped, the attempt goes on.
    pub async fn outcome(&mut self) -> Result<R> {
        let outcome = self.attempt()?.until(|it| it != Progress::Waiting).await;
        self.conclude(outcome)
    }

    /// The private data that came with the peer's refusal. It is empty until then.
    pub fn refusal_data(&self) -> &[u8] {
        self.refusal.get()
    }

    fn attempt(&self) -> Result<&Attempt> {
        self.attempt.as_ref().ok_or(Error::Invalid("this attempt has already given its outcome"))
    }

    fn conclude(&mut self, outcome: Result<()>) -> Result<R> {
        let peer = self.attempt()?.peer()?;
        if let Err(Error::NotConnected(_)) = outcome {
            self.refusal = peer.data;
        }
        outcome?;
        self.attempt.take().map(|attempt| (self.finish)(attempt, peer)).ok_or(Error::DeviceGone)
    }
}
