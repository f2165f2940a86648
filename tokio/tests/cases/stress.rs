//! Many bytes, many connections, and futures that are dropped at random.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use bareverbs::connect;
use bareverbs_model::{Fault, When};
use bareverbs_tokio::{ReadHalf, WriteHalf};
use fastrand::Rng;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;

use crate::*;

/// Polls a future a few times, and drops it if it has not ended by then.
async fn perhaps<F: Future>(random: &mut Rng, future: F) -> Option<F::Output> {
    let (mut future, mut polls) = (pin!(future), random.u8(1..5));
    poll_fn(|context| {
        polls -= 1;
        match future.as_mut().poll(context) {
            Poll::Pending if polls == 0 => Poll::Ready(None),
            polled => polled.map(Some),
        }
    })
    .await
}

async fn write_fitfully(mut half: WriteHalf, rdma: Rdma, bytes: Vec<u8>, mut random: Rng) {
    let mut rest = &bytes[..];
    while !rest.is_empty() {
        let most = [8, 100, 1024][random.usize(..3)];
        let part = &rest[..random.usize(1..=most).min(rest.len())];
        let taken = match random.bool() {
            true => perhaps(&mut random, half.write(part)).await.map(Result::unwrap),
            false => perhaps(&mut random, half.send(rdma.buffer_with(part).unwrap()))
                .await
                .map(|it| it.map(|()| part.len()).unwrap()),
        };
        rest = &rest[taken.unwrap_or(0)..];
        if taken.is_none() {
            tokio::task::yield_now().await;
        }
    }
    while perhaps(&mut random, half.shutdown()).await.map(Result::unwrap).is_none() {
        tokio::task::yield_now().await;
    }
}

async fn read_fitfully(mut half: ReadHalf, mut random: Rng) -> Vec<u8> {
    let mut all = Vec::new();
    loop {
        let mut part = vec![0; random.usize(1..2000)];
        let got = match random.bool() {
            true => perhaps(&mut random, half.read(&mut part))
                .await
                .map(|len| part[..len.unwrap()].to_vec()),
            false => perhaps(&mut random, half.recv())
                .await
                .map(|it| it.unwrap().map_or(Vec::new(), |it| it.to_vec())),
        };
        match got {
            Some(got) if got.is_empty() => return all,
            Some(got) => all.extend(got),
            None => tokio::task::yield_now().await,
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn cancelling_at_random_under_packet_faults_delivers_every_byte_once_and_in_order() {
    let seeds = std::env::var("BAREVERBS_SEEDS").map_or(2, |it| it.parse().unwrap());
    for seed in 0..seeds {
        let window = [1, 2, 5, 40][seed as usize % 4];
        let config = Config::new()
            .window(window)
            .message_bytes(1024)
            .receives(8)
            .connect(connect::Config::new().timeout(9));
        on(Model::ALL, config, async |lab| {
            let faults = [
                Fault::PacketLoss,
                Fault::PacketDuplication,
                Fault::PacketReordering,
                Fault::PacketCorruption,
            ];
            faults.into_iter().for_each(|fault| lab.fabric.inject(fault, When::Rate(0.01)));
            let ((client, server), mut random) = (lab.pair().await, Rng::with_seed(seed));
            let [first, second] = [(client, 0), (server, 1)].map(|(stream, end)| {
                let (rdma, (read, write)) = (stream.rdma().clone(), stream.into_split());
                let writer = tokio::spawn(write_fitfully(
                    write,
                    rdma,
                    noise(2 * seed + end, 100_000),
                    random.fork(),
                ));
                (writer, tokio::spawn(read_fitfully(read, random.fork())))
            });
            for ((writer, reader), from) in [(first, 1), (second, 0)] {
                writer.await.unwrap();
                assert!(reader.await.unwrap() == noise(2 * seed + from, 100_000), "seed {seed}");
            }
            assert!(lab.fabric.strikes().len() >= 3);
        })
        .await;
    }
}

/// One task blocks in a write at each end while it also reads, with as few receives as can be. That is
/// rust-rdma-io's `read-ring-concurrent-stream-deadlock`.
#[tokio::test]
async fn both_ends_write_at_once_to_slow_readers_with_flat_memory() {
    const BYTES: usize = 4 << 20;
    on(Model::ALL, Config::new().receives(1).message_bytes(4096).window(4), async |lab| {
        let ((client, server), cards) = (lab.pair().await, lab.cards.clone());
        let memory = || cards.iter().map(|card| card.resources().block_bytes).sum::<usize>();
        let before = memory();
        let end = async |mut stream: RdmaStream, own, other| {
            let ((read, write), mut got) = (stream.split(), vec![0; BYTES]);
            let writing = async { write.write_all(&noise(own, BYTES)).await.unwrap() };
            let reading = async {
                for part in got.chunks_mut(BYTES / 8) {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                    read.read_exact(part).await.unwrap();
                    assert!(memory() <= before + (128 << 10));
                }
            };
            tokio::join!(writing, reading);
            assert!(got == noise(other, BYTES));
        };
        tokio::join!(end(client, 5, 6), end(server, 6, 5));
    })
    .await;
}

/// Bursts for many sleeping readers come on one edge of one descriptor, and are longer than a batch.
/// That is rust-rdma-io's `cq-notification-loss`.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_reader_of_many_connections_is_woken_and_all_memory_comes_back() {
    const COUNT: usize = 100;
    const MORE_CQS: usize = 3;
    on(
        &[Model::Mlx5, Model::BnxtRe],
        Config::new().message_bytes(256).keepalive(Duration::from_millis(200)),
        async |lab| {
            let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
            let (before, mut used) = (tasks(), Vec::new());
            for _ in 0..2 {
                let (mut clients, mut echoes) = (Vec::new(), JoinSet::new());
                for _ in 0..COUNT {
                    let (client, server) = lab.pair().await;
                    let (mut from, mut to) = server.into_split();
                    echoes.spawn(async move { tokio::io::copy(&mut from, &mut to).await.unwrap() });
                    clients.push(client);
                }
                lab.fabric.hold(true);
                for (seed, client) in (0..).zip(&mut clients) {
                    client.write_all(&noise(seed, 1000)).await.unwrap();
                }
                lab.fabric.hold(false);
                for (seed, mut client) in (0..).zip(clients) {
                    let mut back = vec![0; 1000];
                    client.read_exact(&mut back).await.unwrap();
                    assert_eq!(back, noise(seed, 1000));
                }
                assert_eq!(echoes.join_all().await, [1000; COUNT]);
                // Each connection's keeper ends, and then only the engines' own tasks are left.
                while tasks() > before + 2 * MORE_CQS {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                // Two patrols later, the spare pools have gone.
                tokio::time::sleep(Duration::from_millis(500)).await;
                used.push(lab.cards[1].resources().block_bytes);
            }
            assert!(used[1] <= used[0] + (256 << 10), "{used:?}");
        },
    )
    .await;
}
