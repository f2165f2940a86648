//! Reads, writes and atomics on a peer's memory.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Poll, Waker};

use bareverbs::{Buf, Completion, RemoteRange, Request};

use crate::Payload;
use crate::buffers::Buffers;
use crate::error::{Failure, invalid, verbs};
use crate::link::{Link, Operation};
use crate::stream::Handle;

/// The memory that a connection's peer has [exposed](crate::Rdma::expose). The peer's program takes no part.
///
/// Clone it for each task. Sixteen requests are in flight at a time, and the rest wait their turn.
/// A request whose future is dropped may still take effect. One that the peer's card refuses, such
/// as for memory that has been dropped, ends the whole connection.
#[derive(Clone, Debug)]
pub struct PeerMemory(pub(crate) Arc<Handle>);

/// A request in flight. Dropping it leaves the link to discard the outcome.
struct Posted<'a> {
    handle: &'a Handle,
    index: Option<usize>,
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let Some(index) = self.index else { return };
        let state = &mut *self.handle.rdma.0.lock();
        let operations = &mut state.link(self.handle.key).operations;
        match &mut operations[index] {
            Operation::Posted { waker, .. } => *waker = None,
            Operation::Done(_) => drop(operations.remove(index)),
        }
    }
}

impl PeerMemory {
    /// Reads all of `from` into a buffer that has the capacity for it.
    pub async fn read(&self, mut into: Buf, from: RemoteRange) -> io::Result<Buf> {
        drop(into.unchain());
        into.set_len(from.len().try_into().unwrap_or(usize::MAX)).map_err(verbs)?;
        let done =
            self.perform(|link, _, it| link.start(Request::read(into, from.start()), it)).await?;
        done.into_buf().ok_or_else(|| Failure::Reset.into())
    }

    /// Writes at the start of `to`, which must be long enough.
    pub async fn write(&self, data: impl Into<Payload>, to: RemoteRange) -> io::Result<()> {
        let data = data.into();
        let to = to.slice(..data.len() as u64).map_err(verbs)?.start();
        self.perform(|link, _, it| data.with(|data| link.start(Request::write(data, to), it)))
            .await
            .map(drop)
    }

    /// Adds to the aligned number that `at` covers, and returns what that was.
    pub async fn fetch_add(&self, at: RemoteRange, add: u64) -> io::Result<u64> {
        self.atomic(at, |old| Request::fetch_add(old, at.start(), add)).await
    }

    /// Stores `swap` there if it is `compare`, and returns what it was.
    pub async fn compare_swap(&self, at: RemoteRange, compare: u64, swap: u64) -> io::Result<u64> {
        self.atomic(at, |old| Request::compare_swap(old, at.start(), compare, swap)).await
    }

    async fn atomic(
        &self,
        at: RemoteRange,
        request: impl FnOnce(Buf) -> Request<'static>,
    ) -> io::Result<u64> {
        if at.len() != size_of::<u64>() as u64 {
            return Err(invalid(format!(
                "an atomic's range has {} bytes, and must have 8",
                at.len()
            )));
        }
        let done = self
            .perform(|link, buffers, it| link.start(request(buffers.take().map_err(verbs)?), it));
        done.await?.old_value().ok_or_else(|| Failure::Reset.into())
    }

    async fn perform(
        &self,
        start: impl FnOnce(&mut Link, &mut Buffers, Operation) -> io::Result<usize>,
    ) -> io::Result<Completion> {
        let handle @ Handle { rdma, key, places, .. } = &*self.0;
        let _place = places.clone().acquire_owned().await.map_err(io::Error::other)?;
        let index = {
            let state = &mut *rdma.0.lock();
            let operation = Operation::Posted { waker: Some(Waker::noop().clone()), _place };
            start(&mut state.links[*key].0, &mut state.buffers, operation)?
        };
        let mut posted = Posted { handle, index: Some(index) };
        poll_fn(|context| {
            let state = &mut *rdma.0.lock();
            let operations = &mut state.link(*key).operations;
            if let Operation::Posted { waker, .. } = &mut operations[index] {
                *waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            posted.index = None;
            match operations.remove(index) {
                Operation::Done(outcome) => Poll::Ready(Ok(outcome?)),
                Operation::Posted { .. } => Poll::Pending,
            }
        })
        .await
    }
}
