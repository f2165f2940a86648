//! Peers that die, and peers that break the wire format. The latter are written from its page alone.

use std::io::ErrorKind;

use bareverbs::connect::{self, Connection};
use bareverbs::{Cq, QpConfig, QueuePair, Request};
use bareverbs_model::{Fault, When};
use bareverbs_tokio::Access;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::*;

const GREETING: &[u8] = b"BVST\x01\0\0\x02\0\0\x01\0";
const DATA: u32 = 1 << 16;
const END: u32 = 1 << 17;

fn brisk() -> Config {
    Config::new().keepalive(Duration::from_millis(50)).connect(connect::Config::new().timeout(12))
}

#[tokio::test]
async fn a_dead_peer_ends_every_pending_call_and_a_silent_one_none() {
    on(Model::ALL, brisk(), async |lab| {
        let ((mut idle, _its_peer), (mut busy, its_peer)) = (lab.pair().await, lab.pair().await);
        let table = its_peer.rdma().expose(8, Access::REMOTE).unwrap();
        assert!(stalls(idle.recv()).await && stalls(busy.write_all(&[0; 1 << 20])).await);
        lab.cards[1].set_cable(1, false).unwrap();
        let memory = busy.peer_memory();
        let outcomes = tokio::join!(
            idle.recv(),
            busy.write_all(&[0; 1 << 20]),
            memory.fetch_add(table.range(), 1)
        );
        let errors = [
            outcomes.0.unwrap_err(),
            outcomes.1.unwrap_err(),
            outcomes.2.unwrap_err(),
            busy.shutdown().await.unwrap_err(),
        ];
        assert_eq!(errors.map(|it| it.kind()), [ErrorKind::TimedOut; 4]);
    })
    .await;
}

#[tokio::test]
async fn a_card_that_fails_ends_its_streams_and_its_listener() {
    on_each(async |lab| {
        let (_client, mut server) = lab.pair().await;
        assert!(stalls(server.recv()).await);
        lab.cards[1].remove();
        let (read, accepted) = tokio::join!(server.recv(), lab.listener.accept());
        assert!(read.is_err() && accepted.unwrap_err().to_string().contains("removed"));
        drop(server);
        lab.cards[1].take_violations();
    })
    .await;
}

#[tokio::test]
async fn a_cqe_that_is_skipped_ends_the_stream_instead_of_leaving_a_gap() {
    on_each(async |lab| {
        let (mut client, mut server) = lab.pair().await;
        client.write_all(b"a").await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), b'a');
        lab.cards[1].inject(Fault::MalformedCqe, When::Nth(1));
        _ = (client.write_all(b"b").await, client.write_all(b"c").await);
        let next = server.read_u8().await;
        assert!(next.as_ref().is_err() || next.is_ok_and(|it| it == b'b'));
    })
    .await;
}

/// A client that follows no rules.
struct Stranger {
    qp: QueuePair,
    _cq: Cq,
    _connection: Connection,
}

impl Stranger {
    /// It fails with the server's data.
    async fn connect(lab: &Lab, greeting: &[u8]) -> Result<Self, Vec<u8>> {
        let (pd, cq) = (lab.client.pd(), lab.devices[0].create_cq(64).unwrap());
        let qp = pd.create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
        let mut pending = lab.devices[0].connect(&qp, lab.listener.local_addr(), greeting).unwrap();
        let connection =
            pending.outcome().await.map_err(|_| pending.refusal_data()[..6].to_vec())?;
        assert!(connection.data().starts_with(GREETING));
        Ok(Self { qp, _cq: cq, _connection: connection })
    }
}

#[tokio::test]
async fn a_peer_that_breaks_the_format_is_refused_and_harms_no_other() {
    on(Model::ALL, Config::new().window(2).message_bytes(256), async |lab| {
        let (mut client, mut server) = lab.pair().await;
        let greetings: [&[u8]; 4] =
            [b"GET /", b"BVST\x02", b"BVST\x01\0\0\0\0\0\x01\0", b"BVST\x01\0\0\x01\0\0\0\x3f"];
        for (greeting, reason) in greetings.into_iter().zip([1, 2, 3, 3]) {
            assert_eq!(
                Stranger::connect(lab, greeting).await.err(),
                Some([&b"BVST\x01"[..], &[reason]].concat())
            );
        }
        type Sends = &'static [(Option<u32>, usize)];
        let crimes: [(Sends, &str, usize); 7] = [
            (&[(None, 1)], "no mark", 0),
            (&[(Some(1 << 20), 0)], "unknown one", 0),
            (&[(Some(1), 0)], "not owed", 0),
            (&[(Some(0), 1)], "not marked as data", 0),
            (
                &[(Some(DATA), 1), (Some(DATA), 1), (Some(DATA), 1), (Some(DATA | END), 1)],
                "no credit",
                2,
            ),
            (&[(Some(END), 0), (Some(DATA), 1)], "after its end", 0),
            (&[(Some(DATA), 257)], "longer than", 0),
        ];
        let mut pool = lab.client.pd().create_pool(4, 257).unwrap();
        for (sends, words, good_bytes) in crimes {
            let mut stranger = Stranger::connect(lab, GREETING).await.unwrap();
            let (mut victim, mut bytes) = (lab.listener.accept().await.unwrap().0, Vec::new());
            let requests = sends.iter().map(|&(mark, len)| {
                let buf = pool.take_with(&vec![0; len]).unwrap();
                match mark {
                    Some(mark) => Request::send_with_immediate(buf, mark),
                    None => Request::send(buf),
                }
            });
            stranger.qp.post_sends(requests).unwrap();
            stranger._connection.closed().await.unwrap();
            let error = victim.read_to_end(&mut bytes).await.unwrap_err();
            assert_eq!(
                (error.kind(), bytes.len()),
                (ErrorKind::InvalidData, good_bytes),
                "{words}: {error}"
            );
            assert!(error.to_string().contains(words), "{error}");
        }
        client.write_all(b"fine").await.unwrap();
        assert_eq!(server.recv().await.unwrap().unwrap()[..], *b"fine");
    })
    .await;
}

#[tokio::test]
async fn a_server_of_another_protocol_is_refused_by_name() {
    on(&[Model::Mlx4], Config::new(), async |lab| {
        let (server, cq) = (lab.listener.rdma(), lab.devices[1].create_cq(64).unwrap());
        let qp = server.pd().create_qp(&cq, &cq, QpConfig::reliable()).unwrap();
        let mut listener =
            lab.devices[1].listen(server.address(9).unwrap(), connect::Config::new()).unwrap();
        let address = listener.address();
        let newer = async { listener.next().await.unwrap().reject(b"BVST\x02\x02").unwrap() };
        assert!(
            tokio::join!(lab.client.connect(address), newer)
                .0
                .unwrap_err()
                .to_string()
                .contains("it has version 2")
        );
        let other = async { listener.next().await.unwrap().accept(&qp, b"hello").unwrap() };
        assert!(
            tokio::join!(lab.client.connect(address), other)
                .0
                .unwrap_err()
                .to_string()
                .contains("no bareverbs stream")
        );
    })
    .await;
}
