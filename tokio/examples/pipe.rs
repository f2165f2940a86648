//! Copies standard input to the peer's standard output, both ways, until both have closed.
//!
//!     pipe --listen 0.0.0.0:7471
//!     pipe 192.0.2.1:7471

use std::io;

use bareverbs_tokio::{RdmaListener, RdmaStream};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy, copy_buf, stdin, stdout};

/// Copies both ways at once.
pub async fn pipe(
    stream: RdmaStream,
    input: impl AsyncRead + Unpin,
    mut output: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let (mut from, mut to) = stream.into_split();
    let sending = async {
        copy_buf(&mut BufReader::with_capacity(64 << 10, input), &mut to).await?;
        to.shutdown().await
    };
    tokio::try_join!(sending, copy(&mut from, &mut output)).map(drop)
}

async fn run() -> io::Result<()> {
    let args: Vec<_> = std::env::args().skip(1).collect();
    let stream = match &args[..] {
        [flag, address] if flag == "--listen" => {
            let mut listener = RdmaListener::bind(address).await?;
            eprintln!("listening on {}", listener.local_addr());
            listener.accept().await?.0
        }
        [address] if !address.starts_with('-') => RdmaStream::connect(address).await?,
        _ => return Err(io::Error::other("usage: pipe [--listen] ADDRESS:PORT")),
    };
    pipe(stream, stdin(), stdout()).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if let Err(error) = run().await {
        eprintln!("error: {error}");
        // Returning would wait for a read of standard input that may never end.
        std::process::exit(1);
    }
}
