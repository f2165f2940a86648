//! The end that waits for connections.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::{fmt, io};

use bareverbs::connect::{Address, Listener};
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::error::{Failure, verbs};
use crate::{Rdma, RdmaStream};

/// The future that owns the listener. The handle drops it, which frees the port at once, where
/// aborting its task would only do so later.
struct Answering(Mutex<Option<Pin<Box<dyn Future<Output = ()> + Send>>>>);

impl Answering {
    fn poll(&self, context: &mut Context<'_>) -> Poll<()> {
        let future = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        future.take_if(|it| it.as_mut().poll(context).is_ready());
        if future.is_some() { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl fmt::Debug for Answering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Answering")
    }
}

/// Takes connections, as `tokio::net::TcpListener` does.
///
/// A task of its own answers requests side by side, so a slow client holds up no other, and a client
/// is connected before `accept` is called. Once its backlog of streams is full, requests wait.
#[derive(Debug)]
pub struct RdmaListener {
    streams: mpsc::Receiver<io::Result<RdmaStream>>,
    answering: Arc<Answering>,
    task: AbortHandle,
    address: Address,
    rdma: Rdma,
}

impl RdmaListener {
    /// Listens on the card that [`Rdma::for_address`] gives. For `0.0.0.0` that is the first.
    pub async fn bind(address: impl ToString) -> io::Result<Self> {
        let address = crate::open::resolve(address.to_string()).await?;
        Self::new(&crate::open::shared_by_runtime(address).await?, address)
    }

    pub(crate) fn new(rdma: &Rdma, address: Address) -> io::Result<Self> {
        let config = rdma.0.config.connect;
        let listener = rdma.pd().device().listen(address, config).map_err(verbs)?;
        let (address, (sender, streams)) =
            (listener.address(), mpsc::channel(config.backlog as usize));
        let answering =
            Arc::new(Answering(Mutex::new(Some(Box::pin(answer(rdma.clone(), listener, sender))))));
        let theirs = answering.clone();
        let task =
            rdma.0.runtime.spawn(poll_fn(move |context| theirs.poll(context))).abort_handle();
        Ok(Self { streams, answering, task, address, rdma: rdma.clone() })
    }

    /// Its address, with the port that it has been given.
    pub fn local_addr(&self) -> Address {
        self.address
    }

    /// What its connections share.
    pub fn rdma(&self) -> &Rdma {
        &self.rdma
    }

    /// Takes the oldest connection, and the address that its peer claims. Dropping the future loses none.
    pub async fn accept(&mut self) -> io::Result<(RdmaStream, Address)> {
        poll_fn(|context| self.poll_accept(context)).await
    }

    /// The same, for a `Future` or a `Stream` of your own.
    pub fn poll_accept(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<(RdmaStream, Address)>> {
        self.streams.poll_recv(context).map(|stream| {
            let stream = stream.ok_or(Failure::Shutdown)??;
            let peer = stream.peer_addr();
            Ok((stream, peer))
        })
    }
}

async fn answer(rdma: Rdma, mut listener: Listener, streams: mpsc::Sender<io::Result<RdmaStream>>) {
    while let Ok(place) = streams.clone().reserve_owned().await {
        match listener.next().await {
            Ok(request) => {
                let rdma = rdma.clone();
                tokio::spawn(async move {
                    rdma.accept(request).await.map(|it| drop(place.send(Ok(it))))
                });
            }
            Err(error) => drop(place.send(Err(verbs(error)))),
        }
    }
}

impl Drop for RdmaListener {
    fn drop(&mut self) {
        self.answering.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        self.task.abort();
    }
}
