//! `stream-race STACK server|client ADDRESS`. The client prints the microseconds of a round trip of
//! 64 bytes, and the MB/s of bytes one way.

use std::error::Error;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use bareverbs_tokio::{Config, Rdma};
use rdma_io::async_cm::AsyncCmListener;
use rdma_io::async_stream::AsyncRdmaStream;
use rdma_io::credit_ring_transport::CreditRingConfig;
use rdma_io::read_ring_transport::ReadRingConfig;
use rdma_io::send_recv_transport::SendRecvConfig;
use rdma_io::transport::TransportBuilder;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_util::compat::FuturesAsyncReadCompatExt;

type Outcome = Result<(), Box<dyn Error>>;

const TRIPS: u32 = 1000;
const PART: usize = 64 << 10;
const PARTS: u32 = 128;

async fn race(mut stream: impl AsyncRead + AsyncWrite + Unpin, serves: bool) -> Outcome {
    let (mut bytes, mut start) = (vec![7; PART], Instant::now());
    // The first tenth is not timed, since an emulator translates code at its first use.
    for trip in 0..TRIPS + TRIPS / 10 {
        if trip == TRIPS / 10 {
            start = Instant::now();
        }
        for sends in [!serves, serves] {
            match sends {
                true => stream.write_all(&bytes[..64]).await?,
                false => _ = stream.read_exact(&mut bytes[..64]).await?,
            }
        }
    }
    let (trip, start) = (start.elapsed() / TRIPS, Instant::now());
    for _ in 0..PARTS {
        match serves {
            true => _ = stream.read_exact(&mut bytes).await?,
            false => stream.write_all(&bytes).await?,
        }
    }
    if serves {
        stream.write_all(&[0]).await?;
        return Ok(_ = stream.read_u8().await);
    }
    stream.read_u8().await?;
    let rate = f64::from(PARTS) * PART as f64 / start.elapsed().as_secs_f64() / 1e6;
    Ok(println!("{:.1} {rate:.2}", trip.as_secs_f64() * 1e6))
}

async fn ours(config: Config, serves: bool, address: SocketAddr) -> Outcome {
    let rdma = Rdma::with(&bareverbs_linux::open_for(address)?.0, config)?;
    match serves {
        true => race(rdma.listen(address).await?.accept().await?.0, serves).await,
        false => race(rdma.connect(address).await?, serves).await,
    }
}

async fn theirs(builder: impl TransportBuilder, serves: bool, address: SocketAddr) -> Outcome {
    let listener = serves.then(|| AsyncCmListener::bind(&address)).transpose()?;
    let transport = match &listener {
        Some(listener) => builder.accept(listener).await?,
        None => builder.connect(&address).await?,
    };
    race(AsyncRdmaStream::new(transport).compat(), serves).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let [stack, role, address] = &args[..] else {
        return Err("give a stack, a role and an address".into());
    };
    let (serves, address) = (role == "server", address.parse()?);
    match stack.as_str() {
        "bareverbs" => ours(Config::new(), serves, address).await,
        "bareverbs-spin" => {
            ours(Config::new().spin(Duration::from_millis(2)), serves, address).await
        }
        "send-recv" => theirs(SendRecvConfig::stream(), serves, address).await,
        "credit-ring" => theirs(CreditRingConfig::default(), serves, address).await,
        "read-ring" => theirs(ReadRingConfig::default(), serves, address).await,
        _ => Err("there is no such stack".into()),
    }
}
