//! What a stream does when nothing goes wrong.

use std::io::{ErrorKind, IoSlice};

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::*;

async fn rest(stream: &mut (impl AsyncReadExt + Unpin)) -> Vec<u8> {
    let mut bytes = Vec::new();
    stream.read_to_end(&mut bytes).await.map(|_| bytes).unwrap()
}

#[tokio::test]
async fn one_direction_goes_on_when_the_other_has_been_shut_down() {
    on_each(async |lab| {
        let (mut client, mut server) = lab.pair().await;
        assert_eq!(
            [client.local_addr(), client.peer_addr()],
            [server.peer_addr(), server.local_addr()]
        );
        let parts = [IoSlice::new(b"hel"), IoSlice::new(b""), IoSlice::new(b"lo")];
        assert_eq!(
            (client.write(b"").await.unwrap(), client.write_vectored(&parts).await.unwrap()),
            (0, 5)
        );
        client.shutdown().await.unwrap();
        assert_eq!(client.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(rest(&mut server).await, b"hello");
        let long = noise(1, 1 << 20);
        let (_reading, mut writing) = server.into_split();
        let write = async { writing.write_all(&long).await.map(|()| drop(writing)).unwrap() };
        assert!(tokio::join!(write, rest(&mut client)).1 == long);
    })
    .await;
}

#[tokio::test]
async fn a_writer_waits_for_a_reader_and_dropping_it_still_delivers_all() {
    on(Model::ALL, Config::new().window(4).message_bytes(100), async |lab| {
        let (mut client, mut server) = lab.pair().await;
        let bytes = noise(2, 104);
        // Each of the window's messages has one byte, and the rest gather in one buffer.
        for byte in &bytes {
            client.write_all(&[*byte]).await.unwrap();
        }
        assert!(stalls(client.write(b"more")).await);
        drop(client);
        tokio::time::sleep(Duration::from_millis(50)).await;
        assert_eq!(rest(&mut server).await, bytes);
        assert_eq!(server.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        server.shutdown().await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn messages_keep_their_bounds_and_are_sent_on_with_no_copy() {
    on_each(async |lab| {
        let (mut client, mut server) = lab.pair().await;
        let (rdma, limit) = (client.rdma().clone(), client.max_message_bytes());
        for len in [0, 1, limit, 10] {
            client.send(rdma.buffer_with(&noise(3, len)).unwrap()).await.unwrap();
        }
        let long = rdma.pd().create_pool(1, limit + 1).unwrap().take().unwrap();
        assert!(client.send(long).await.unwrap_err().to_string().contains("is 32768"));
        for len in [0, 1] {
            assert_eq!(server.recv().await.unwrap().unwrap()[..], noise(3, len));
        }
        let bytes = Bytes::from_owner(server.recv().await.unwrap().unwrap().freeze().unwrap());
        let part = server.rdma().frozen(&bytes.slice(100..300)).unwrap();
        assert_eq!(part.as_ptr(), bytes[100..].as_ptr());
        server.send(part).await.unwrap();
        drop(bytes);
        assert_eq!(client.recv().await.unwrap().unwrap()[..], noise(3, limit)[100..300]);
        assert_eq!(server.read_u8().await.unwrap(), noise(3, 10)[0]);
        assert_eq!(server.recv().await.unwrap().unwrap()[..], noise(3, 10)[1..]);
        drop(client);
        assert!(server.recv().await.unwrap().is_none());
    })
    .await;
}

/// rust-rdma-io's `credit-ring-ooo-overwrite`.
#[tokio::test]
async fn a_message_that_is_kept_is_not_overwritten_however_many_follow() {
    on(&[Model::Mlx5], Config::new().message_bytes(256).receives(4), async |lab| {
        let (mut client, mut server) = lab.pair().await;
        let mut kept = Vec::new();
        for seed in 0..500 {
            client.send(lab.client.buffer_with(&noise(seed, 256)).unwrap()).await.unwrap();
            kept.extend(server.recv().await.unwrap().filter(|_| seed % 10 == 0));
        }
        assert!(
            (0..).step_by(10).zip(&kept).all(|(seed, it)| it[..] == noise(seed, 256))
                && kept.len() == 50
        );
    })
    .await;
}

#[tokio::test]
async fn a_port_is_free_as_soon_as_its_listener_is_dropped() {
    on(&[Model::Mlx4], Config::new(), async |lab| {
        let (server, address) =
            (lab.listener.rdma().clone(), lab.listener.rdma().address(7).unwrap());
        let listener = server.listen(address).await.unwrap();
        assert_eq!(server.listen(address).await.unwrap_err().kind(), ErrorKind::AddrInUse);
        drop(listener);
        drop(server.listen(address).await.unwrap());
        assert_eq!(
            lab.client.connect(address).await.unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        assert!(
            lab.client.connect("no port").await.unwrap_err().to_string().contains("\"no port\"")
        );
    })
    .await;
}

#[test]
fn what_was_written_is_delivered_although_the_runtime_ends_at_once() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (fabric, bytes) = (Fabric::new(), noise(4, 300_000));
    let [near, far] = fabric.open_pair(Model::Mlx5).unwrap();
    let (serving, leaving) = (runtime(), runtime());
    let mut listener = serving.block_on(async {
        let rdma = Rdma::new(&far).unwrap();
        rdma.listen(rdma.address(0).unwrap()).await.unwrap()
    });
    let address = listener.local_addr();
    let reader = std::thread::spawn(move || {
        serving.block_on(async { rest(&mut listener.accept().await.unwrap().0).await })
    });
    leaving.block_on(async {
        let mut stream = Rdma::new(&near).unwrap().connect(address).await.unwrap();
        fabric.hold(true);
        stream.write_all(&bytes).await.unwrap();
    });
    let release = std::thread::spawn(move || {
        (std::thread::sleep(Duration::from_millis(50)), fabric.hold(false))
    });
    drop(leaving);
    near.close().expect("nothing has kept the card");
    release.join().unwrap();
    assert!(reader.join().unwrap() == bytes);
}

#[tokio::test]
async fn a_short_message_starts_a_spin_and_bulk_does_not() {
    /// Whether it parks in each of several pauses. A spin may start only when the CQ's event comes.
    async fn runtime_sleeps() -> bool {
        let parks = || tokio::runtime::Handle::current().metrics().worker_park_count(0);
        for _ in 0..10 {
            let before = parks();
            tokio::time::sleep(Duration::from_millis(30)).await;
            if parks() == before {
                return false;
            }
        }
        true
    }

    on(Model::ALL, Config::new().message_bytes(100).spin(Duration::MAX), async |lab| {
        let (mut client, mut server) = lab.pair().await;
        for (len, sleeps) in [(4000, true), (99, false)] {
            let (sent, mut got) = (noise(4, len), vec![0; len]);
            tokio::try_join!(client.write_all(&sent), server.read_exact(&mut got)).unwrap();
            assert!(got == sent);
            assert_eq!(runtime_sleeps().await, sleeps, "after {len} bytes");
        }
    })
    .await;
}
