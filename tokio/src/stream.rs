//! A connection as its user has it: a stream, and its two halves.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bareverbs::Buf;
use bareverbs::connect::{Address, Connection};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Semaphore;

use crate::link::ONE_SIDED_DEPTH;
use crate::tasks::Keeper;
use crate::wire::Terms;
use crate::{Payload, PeerMemory, Rdma, open};

/// The program's share of a link. Dropping it closes the connection.
#[derive(Debug)]
pub(crate) struct Handle {
    pub rdma: Rdma,
    pub key: usize,
    /// The send queue's places for one-sided requests.
    pub places: Arc<Semaphore>,
    local: Address,
    peer: Address,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let state = &mut *self.rdma.0.lock();
        state.link(self.key).abandon();
        state.link(self.key).discard();
        // A task that drops thousands of streams does not yield, and their peers' answers need receives.
        let cq = state.link(self.key).cq;
        state.poll(cq);
        state.release(self.key);
    }
}

/// A reliable connection that carries bytes, as `tokio::net::TcpStream` does, and whole messages.
///
/// Both share one order: a message can be read as bytes, and bytes arrive as messages of any length.
/// A writer waits once the peer has its [window](crate::Config::window) of unread messages. `flush`
/// has nothing to do, and `shutdown` returns when the peer's card has every byte.
///
/// Dropping it closes the connection once what was written has been delivered, as with TCP.
#[derive(Debug)]
pub struct RdmaStream {
    read: ReadHalf,
    write: WriteHalf,
}

/// The reading half of an [`RdmaStream`].
#[derive(Debug)]
pub struct ReadHalf(Arc<Handle>);

/// The writing half of an [`RdmaStream`]. Dropping it shuts that direction down.
#[derive(Debug)]
pub struct WriteHalf(Arc<Handle>);

impl RdmaStream {
    /// Connects from the card that [`Rdma::for_address`] gives.
    pub async fn connect(address: impl ToString) -> io::Result<Self> {
        let address = open::resolve(address.to_string()).await?;
        open::shared_by_runtime(address).await?.connect(address).await
    }

    pub(crate) fn open(mut keeper: Keeper, connection: Connection, peers: Terms) -> Self {
        let (rdma, key) = (Rdma(keeper.engine.clone()), keeper.key);
        {
            let (link, owners) = &mut rdma.0.lock().links[key];
            link.open(peers);
            *owners += 1;
        }
        let (local, peer) = (connection.local(), connection.peer());
        keeper.connection = Some(connection);
        rdma.0.runtime.spawn(keeper.run());
        let places = Arc::new(Semaphore::new(ONE_SIDED_DEPTH as usize));
        let handle = Arc::new(Handle { rdma, key, places, local, peer });
        Self { read: ReadHalf(handle.clone()), write: WriteHalf(handle) }
    }

    /// Our address.
    pub fn local_addr(&self) -> Address {
        self.read.0.local
    }

    /// The peer's. Nothing proves it.
    pub fn peer_addr(&self) -> Address {
        self.read.0.peer
    }

    /// What it shares with other connections, and where its buffers come from.
    pub fn rdma(&self) -> &Rdma {
        &self.read.0.rdma
    }

    /// The way to the peer's memory. The connection stays open while that lives.
    pub fn peer_memory(&self) -> PeerMemory {
        PeerMemory(self.read.0.clone())
    }

    /// The longest message that the peer takes.
    pub fn max_message_bytes(&self) -> usize {
        self.rdma().0.lock().link(self.read.0.key).longest_message()
    }

    /// Borrows both halves, to use them at the same time.
    pub fn split(&mut self) -> (&mut ReadHalf, &mut WriteHalf) {
        (&mut self.read, &mut self.write)
    }

    /// Splits it into halves for two tasks.
    pub fn into_split(self) -> (ReadHalf, WriteHalf) {
        (self.read, self.write)
    }

    /// As [`WriteHalf::send`].
    pub async fn send(&mut self, message: impl Into<Payload>) -> io::Result<()> {
        self.write.send(message).await
    }

    /// As [`ReadHalf::recv`].
    pub async fn recv(&mut self) -> io::Result<Option<Buf>> {
        self.read.recv().await
    }
}

impl ReadHalf {
    /// Takes the next message in the buffer that it arrived in, or `None` after the last. It may be
    /// kept for any time, and sent on. Dropping the future loses none.
    pub async fn recv(&mut self) -> io::Result<Option<Buf>> {
        let Handle { rdma, key, .. } = &*self.0;
        poll_fn(|context| {
            rdma.0.poll_link((*key, context), |it| &mut it.reader, |link, _| link.recv())
        })
        .await
    }
}

impl WriteHalf {
    /// Sends one whole message with no copy, and returns once the card has it. If the future is
    /// dropped before that, none of it is sent.
    pub async fn send(&mut self, message: impl Into<Payload>) -> io::Result<()> {
        let (Handle { rdma, key, .. }, mut message) = (&*self.0, Some(message.into()));
        poll_fn(|context| {
            rdma.0.poll_link(
                (*key, context),
                |it| &mut it.writer,
                |link, _| link.send(&mut message),
            )
        })
        .await
    }
}

impl Drop for WriteHalf {
    fn drop(&mut self) {
        // The last handle's closing says so too.
        if Arc::strong_count(&self.0) > 1 {
            self.0.rdma.0.lock().link(self.0.key).end();
        }
    }
}

impl AsyncRead for ReadHalf {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Handle { rdma, key, .. } = &*self.0;
        rdma.0.poll_link(
            (*key, context),
            |it| &mut it.reader,
            |link, buffers| link.read(into, buffers),
        )
    }
}

impl AsyncWrite for WriteHalf {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Handle { rdma, key, .. } = &*self.0;
        rdma.0.poll_link(
            (*key, context),
            |it| &mut it.writer,
            |link, buffers| link.write(parts, buffers),
        )
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Handle { rdma, key, .. } = &*self.0;
        rdma.0.poll_link((*key, context), |it| &mut it.writer, |link, _| link.shut_down())
    }
}

impl AsyncRead for RdmaStream {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.read).poll_read(context, into)
    }
}

impl AsyncWrite for RdmaStream {
    #[inline]
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.write).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.write).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.write).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.write).poll_shutdown(context)
    }
}
