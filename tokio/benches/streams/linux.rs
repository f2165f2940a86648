use std::error::Error;
use std::future::poll_fn;
use std::hint::black_box;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bareverbs::{Device, Profile};
use bareverbs_model::{Card, Fabric, Model};
use bareverbs_tokio::{Rdma, RdmaListener, RdmaStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

#[global_allocator]
static HEAP: peak_alloc::PeakAlloc = peak_alloc::PeakAlloc;

const CONNECTIONS: usize = 10_000;

struct Lab {
    server: Card,
    client: Rdma,
    listener: RdmaListener,
}

impl Lab {
    async fn new(model: Model) -> Outcome<Self> {
        let (fabric, profile) = (Fabric::new(), Profile::new().qps(CONNECTIONS as u32 + 8));
        let open = || -> Outcome<_> {
            let card = fabric.add(model)?;
            let device = Device::open_with(card.host()?, &profile)?;
            device.wait_until_active(1, Duration::from_secs(10))?;
            Ok((card, device))
        };
        let ((_, near), (server, far)) = (open()?, open()?);
        let (client, far) = (Rdma::new(&near)?, Rdma::new(&far)?);
        Ok(Self { server, client, listener: far.listen(far.address(0)?).await? })
    }

    async fn pair(&mut self) -> Outcome<[RdmaStream; 2]> {
        Ok([
            self.client.connect(self.listener.local_addr()).await?,
            self.listener.accept().await?.0,
        ])
    }
}

/// Callgrind counts what runs inside this, but for posts and polls.
#[inline(never)]
#[unsafe(no_mangle)]
fn measured(poll: &mut dyn FnMut(&mut Context<'_>), context: &mut Context<'_>) {
    black_box(poll)(context);
}

#[inline(never)]
#[unsafe(no_mangle)]
fn case_ended(messages: usize) {
    println!("{messages}");
}

/// Runs messages to and fro. Each is there by the time that it is read, so no task sleeps.
async fn instructions([mut a, mut b]: [RdmaStream; 2]) -> Outcome {
    const TRIPS: usize = 1000;
    let mut bytes = [0; 256];
    for len in [Some(64), Some(256), None] {
        let mut message = Some(a.rdma().buffer_with(&bytes)?);
        let mut trips = async |count| {
            for _ in 0..count {
                match len {
                    Some(len) => {
                        a.write_all(&bytes[..len]).await?;
                        b.read_exact(&mut bytes[..len]).await?;
                        b.write_all(&bytes[..len]).await?;
                        a.read_exact(&mut bytes[..len]).await?;
                    }
                    None => {
                        a.send(message.take().ok_or("no message")?).await?;
                        let came = b.recv().await?.ok_or("no message")?;
                        b.send(came).await?;
                        message = a.recv().await?;
                    }
                }
            }
            Outcome::Ok(())
        };
        trips(TRIPS).await?;
        let mut counted = pin!(trips(TRIPS));
        poll_fn(|context| {
            let mut polled = Poll::Pending;
            measured(&mut |context| polled = counted.as_mut().poll(context), context);
            polled
        })
        .await?;
        case_ended(2 * TRIPS);
    }
    Ok(())
}

/// Both ends write 1 GiB at once, and each reader rests after every 4 MiB.
async fn bulk([a, b]: [RdmaStream; 2]) -> Outcome {
    const PART: usize = 1 << 20;
    let end = async |mut stream: RdmaStream| {
        let ((read, write), mut got, mut marks) =
            (stream.split(), vec![0; PART], Vec::with_capacity(1024));
        let writing = async {
            for number in 0..1024 {
                write.write_all(&[number as u8; PART][..]).await?;
            }
            Outcome::Ok(())
        };
        let reading = async {
            for number in 0..1024 {
                if number % 4 == 0 {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                read.read_exact(&mut got).await?;
                assert!(got.iter().all(|&byte| byte == number as u8));
                marks.push(HEAP.current_usage());
            }
            Ok(())
        };
        tokio::try_join!(Box::pin(writing), reading)
            .map(|_| [&marks[..16], &marks[..]].map(|it| it.iter().max().map_or(0, |it| it >> 10)))
    };
    let ([early, most], _) = tokio::try_join!(end(a), end(b))?;
    println!(
        "  1 GiB each way to slow readers: the process has {early} KiB over the first 16 MiB, and at most {most}"
    );
    Ok(())
}

async fn idle(lab: &mut Lab) -> Outcome {
    let (before, heap, start) = (lab.server.resources(), HEAP.current_usage(), Instant::now());
    let mut pairs = Vec::with_capacity(CONNECTIONS);
    for _ in 0..CONNECTIONS {
        let [mut a, mut b] = lab.pair().await?;
        a.write_all(b"hello").await?;
        b.read_exact(&mut [0; 5]).await?;
        pairs.push([a, b]);
    }
    let (after, each) = (lab.server.resources(), |bytes: usize| bytes / CONNECTIONS);
    println!(
        "  {CONNECTIONS} connections in {:.1?}. One end of each: {} bytes of DMA memory and {} of the driver's own; {} in all, with the software card's",
        start.elapsed(),
        each(after.block_bytes - before.block_bytes),
        each(after.private_bytes - before.private_bytes),
        each(HEAP.current_usage() - heap) / 2,
    );
    cpu("with those, and their probes", Duration::from_secs(20)).await;
    let [a, b] = &mut pairs[0];
    Ok(a.write_all(b"x").await.and(b.read_u8().await).map(drop)?)
}

async fn cpu(what: &str, time: Duration) {
    let start = cpu_time::ProcessTime::now();
    tokio::time::sleep(time).await;
    println!(
        "  idle {what}: {:.2}% of a core, for both ends",
        100.0 * start.elapsed().div_duration_f64(time)
    );
}

#[tokio::main(flavor = "current_thread")]
pub async fn main() -> Outcome {
    let model = std::env::args().skip(1).find(|it| !it.starts_with('-'));
    let model = model.map_or(Ok(Model::Mlx5), |it| it.parse())?;
    let mut lab = Lab::new(model).await?;
    if std::env::args().any(|it| it == "--instructions") {
        return instructions(lab.pair().await?).await;
    }
    println!("{model}");
    bulk(lab.pair().await?).await?;
    cpu("with no connection", Duration::from_secs(5)).await;
    idle(&mut lab).await
}
