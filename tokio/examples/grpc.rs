//! tonic's own health service, over RDMA. The client makes many calls at once on one connection.
//!
//!     grpc --listen 0.0.0.0:7471
//!     grpc 192.0.2.1:7471

use std::error::Error;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bareverbs_tokio::{Rdma, RdmaListener, RdmaStream};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::JoinSet;
use tonic::transport::server::Connected;
use tonic::transport::{Endpoint, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const CALLS: usize = 200;

/// tonic wants a stream of connections, and a trait of its own on each.
struct Incoming(RdmaListener);
struct Connection(RdmaStream);

impl tokio_stream::Stream for Incoming {
    type Item = io::Result<Connection>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_accept(context).map(|it| Some(it.map(|(stream, _)| Connection(stream))))
    }
}

impl Connected for Connection {
    type ConnectInfo = bareverbs_tokio::Address;

    fn connect_info(&self) -> Self::ConnectInfo {
        self.0.peer_addr()
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}

/// Serves until it fails.
pub async fn server(listener: RdmaListener) -> Result {
    let (_reporter, service) = tonic_health::server::health_reporter();
    eprintln!("listening on {}", listener.local_addr());
    Ok(Server::builder().serve_with_incoming(service, Incoming(listener)).await?)
}

/// Makes the calls, and says how they went.
pub async fn client(rdma: Rdma, address: String) -> Result<String> {
    let connector = tower::service_fn(move |_| {
        let (rdma, address) = (rdma.clone(), address.clone());
        async move { rdma.connect(address).await.map(TokioIo::new) }
    });
    let channel = Endpoint::from_static("http://rdma").connect_with_connector(connector).await?;
    let call = |mut client: HealthClient<_>| async move {
        client.check(HealthCheckRequest::default()).await
    };
    let calls: JoinSet<_> = (0..CALLS).map(|_| call(HealthClient::new(channel.clone()))).collect();
    let answers = calls.join_all().await.into_iter().collect::<std::result::Result<Vec<_>, _>>()?;
    Ok(format!(
        "{} calls, and the last says {:?}",
        answers.len(),
        answers[CALLS - 1].get_ref().status()
    ))
}

#[tokio::main]
async fn main() -> Result {
    let args: Vec<_> = std::env::args().skip(1).collect();
    match &args[..] {
        [flag, address] if flag == "--listen" => server(RdmaListener::bind(address).await?).await,
        [address] => client(Rdma::for_address(address).await?, address.clone())
            .await
            .map(|it| println!("{it}")),
        _ => Err("usage: grpc [--listen] ADDRESS:PORT".into()),
    }
}
