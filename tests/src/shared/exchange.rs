//! Connecting through the exchange over datagrams.

use bareverbs::exchange::{Address, Config, Exchange, Handshake, MAX_DATA, Peer};

use super::datagrams;
use crate::harness::prelude::*;

const REQUEST: u8 = 1;
const REPLY: u8 = 2;
const READY: u8 = 3;
const DONE: u8 = 4;
const REFUSE: u8 = 5;

pub fn open<L: Kit>(bed: &Bed, end: &End<L>) -> Result<Exchange> {
    Exchange::new(&end.pd, Config::new().port(bed.port).key(QKEY))
}

/// Drives both ends until both have finished, and returns what the server and the client heard.
pub fn finish(bed: &Bed, server: &mut Handshake, client: &mut Handshake) -> Result<(Peer, Peer)> {
    let mut peers = None;
    until(&bed.a, || {
        peers = server.poll()?.zip(client.poll()?);
        Ok(peers.is_some())
    })?;
    Ok(peers.expect("the wait has ended"))
}

/// A peer that knows the exchange only from its description.
struct Stranger {
    end: End<Safe, Datagram>,
    handle: AddressHandle,
    to: Qpn,
}

impl Stranger {
    /// One on the device `a`, which talks to an exchange on `b`.
    fn new(bed: &Bed, exchange: &Exchange, near: &QpControl) -> Outcome<Self> {
        let mut end = datagrams::ready::<Safe>(bed, &bed.a)?;
        end.recv(0..4)?;
        let handle = end.pd.create_address(&end.qp.path_to(&near.endpoint()?)?)?;
        let shown = exchange.address().to_string();
        let to = Qpn(u32::from_str_radix(shown.rsplit_once("/0x").unwrap().1, 16)?);
        Ok(Self { end, handle, to })
    }

    fn say(&mut self, bytes: &[u8]) -> Outcome {
        self.end.post(Request::datagram(self.end.data(bytes), self.handle.to(self.to, QKEY)))?;
        self.end.ok(0).map(drop)
    }

    /// Polls `handshake` until a datagram has come here.
    fn hear(&mut self, bed: &Bed, handshake: &mut Handshake) -> Outcome<Vec<u8>> {
        let mut heard = None;
        until(&bed.a, || {
            heard = self.end.cq.poll()?;
            if heard.is_none() {
                handshake.poll()?;
            }
            Ok(heard.is_some())
        })?;
        Ok(heard.unwrap().success()?.data().to_vec())
    }
}

fn message(kind: u8, token: u64, endpoint: &Endpoint, data: &[u8]) -> Vec<u8> {
    let (len, token) = ((data.len() as u16).to_be_bytes(), token.to_be_bytes());
    [&b"BVEX"[..], &[1, kind], &len, &token, &endpoint.to_bytes(), data].concat()
}

fn waited_for(outcome: Result<Peer>) -> &'static str {
    match outcome {
        Err(Error::Timeout { what, .. }) => what,
        other => panic!("no timeout: {other:?}"),
    }
}

#[apply(case)]
fn two_ends_trade_endpoints_and_data_and_are_then_connected<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<L>(bed)?;
    let (mut client, mut server) = (open(bed, &a)?, open(bed, &b)?);
    let (address, most) = (server.address(), pattern(1, MAX_DATA));
    let chosen = none().timeout(18).send_psn(Psn(7)).mtu(Mtu::B512);
    let (by_server, by_client) = finish(
        bed,
        &mut server.accept(&b.qp, &most)?.attributes(&chosen),
        &mut client.connect(&a.qp, address, b"hi")?.attributes(&none().timeout(18)),
    )?;
    assert_eq!((by_server.data(), by_client.data()), (&b"hi"[..], &most[..]));
    assert_eq!((by_server.endpoint(), by_client.endpoint().psn), (&a.qp.endpoint()?, Psn(7)));
    assert_eq!(a.qp.query()?.1.mtu, Some(Mtu::B512));
    a.talks_to(&mut b, 0..1)?;
    b.talks_to(&mut a, 0..1)
}

#[apply(case)]
fn ends_that_choose_different_mtus_connect_with_the_smaller(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let (mut client, mut server) = (open(bed, &a)?, open(bed, &b)?);
    let address = server.address();
    finish(
        bed,
        &mut server.accept(&b.qp, b"")?.attributes(&none().mtu(Mtu::B1024)),
        &mut client.connect(&a.qp, address, b"")?.attributes(&none().mtu(Mtu::B256)),
    )?;
    assert_eq!([a.qp.query()?.1.mtu, b.qp.query()?.1.mtu], [Some(Mtu::B256); 2]);
    Ok(())
}

#[apply(case)]
fn a_server_speaks_the_documented_bytes_and_ignores_all_others(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let (mut server, theirs, ours) = (open(bed, &b)?, a.qp.endpoint()?, b.qp.endpoint()?);
    let mut stranger = Stranger::new(bed, &server, &b.qp)?;
    let mut accepting = server.accept(&b.qp, b"table")?;

    let request = message(REQUEST, 77, &theirs, b"hi");
    let with = |at: usize, byte| [&request[..at], &[byte], &request[at + 1..]].concat();
    let too_much = message(REQUEST, 77, &theirs, &[0; MAX_DATA + 1]);
    let noise = [vec![], request[..53].to_vec(), with(0, 0), with(5, 9), with(17, 6), too_much];
    for bytes in noise.into_iter().chain([vec![0; 512], message(READY, 77, &theirs, b"")]) {
        stranger.say(&bytes)?;
        assert_eq!(waited_for(accepting.wait(MOMENT)), "a client");
    }
    stranger.say(&with(4, 2))?;
    assert_eq!(stranger.hear(bed, &mut accepting)?, message(REFUSE, 77, &ours, b""));
    assert_eq!(b.qp.state()?, QpState::Init);

    for _ in 0..2 {
        stranger.say(&request)?;
        assert_eq!(stranger.hear(bed, &mut accepting)?, message(REPLY, 77, &ours, b"table"));
    }
    stranger.say(&message(READY, 78, &theirs, b""))?;
    assert_eq!(waited_for(accepting.wait(MOMENT)), "the client's confirmation");
    stranger.say(&message(READY, 77, &theirs, b""))?;
    assert_eq!(accepting.wait(PATIENCE)?.data(), b"hi");
    assert_eq!(stranger.hear(bed, &mut accepting)?, message(DONE, 77, &ours, b""));
    Ok(())
}

#[apply(case)]
fn a_late_copy_of_a_served_request_does_not_take_the_next_queue_pair(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let (mut server, theirs) = (open(bed, &b)?, a.qp.endpoint()?);
    let mut stranger = Stranger::new(bed, &server, &b.qp)?;
    let next = b.another(QpConfig::reliable())?;
    for (qp, answers) in [(&b.qp, &[REPLY, DONE][..]), (&next, &[DONE])] {
        let mut accepting = server.accept(qp, b"")?;
        stranger.say(&message(REQUEST, 5, &theirs, b""))?;
        for &answer in answers {
            if answer == DONE {
                stranger.say(&message(READY, 5, &theirs, b""))?;
            }
            assert_eq!(stranger.hear(bed, &mut accepting)?[5], answer);
        }
    }
    assert_eq!(next.state()?, QpState::Init);
    Ok(())
}

#[apply(case)]
fn an_endpoint_that_cannot_be_connected_to_is_refused_to_its_sender(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let (mut server, mut theirs) = (open(bed, &b)?, a.qp.endpoint()?);
    let mut stranger = Stranger::new(bed, &server, &b.qp)?;
    let mut accepting = server.accept(&b.qp, b"")?;
    theirs.qpn = Qpn(1 << 24);
    stranger.say(&message(REQUEST, 5, &theirs, b""))?;
    assert!(matches!(accepting.wait(PATIENCE), Err(Error::AttributeTooLarge { .. })));
    assert_eq!(stranger.hear(bed, &mut accepting)?[5], REFUSE);
    assert_eq!(b.qp.state()?, QpState::Init);
    Ok(())
}

#[apply(case)]
fn a_client_says_why_it_was_refused(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    for (version, what) in [(1, "this endpoint"), (2, "version 1 of the exchange")] {
        let mut client = open(bed, &b)?;
        let mut stranger = Stranger::new(bed, &client, &b.qp)?;
        let server = open(bed, &a)?.address().qpn(stranger.end.qp.qpn());
        let mut connecting = client.connect(&b.qp, server, b"hi")?;
        let request = stranger.hear(bed, &mut connecting)?;
        let token = u64::from_be_bytes(request[8..16].try_into()?);
        assert_eq!(request, message(REQUEST, token, &b.qp.endpoint()?, b"hi"));

        stranger.say(&message(REPLY, !token, &a.qp.endpoint()?, b""))?;
        let mut refusal = message(REFUSE, token, &a.qp.endpoint()?, b"");
        refusal[4] = version;
        stranger.say(&refusal)?;
        assert_eq!(connecting.wait(PATIENCE), Err(Error::Refused(what)));
    }
    Ok(())
}

#[apply(case)]
fn what_cannot_work_is_refused_before_anything_is_sent(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let mut exchange = open(bed, &a)?;
    let refusal = exchange.accept(&a.qp, &[0; MAX_DATA + 1]).err();
    assert_eq!(refusal, Some(too_large(Quantity::MessageBytes, MAX_DATA as u64)));
    let (wrong, cause) = match bed.a.port(bed.port)?.link_layer {
        LinkLayer::InfiniBand => (Address::gid(b.qp.endpoint()?.gid), "must give its LID"),
        _ => (Address::lid(Lid(1)), "must give its GID"),
    };
    assert!(exchange.connect(&a.qp, wrong, b"").unwrap_err().to_string().contains(cause));
    join(&a.qp, &b.qp)?;
    assert_eq!(exchange.accept(&a.qp, b"").err(), Some(Error::WrongState(QpState::ReadyToSend)));
    let privileged = Exchange::new(&a.pd, Config::new().port(bed.port).key(1 << 31));
    assert!(privileged.unwrap_err().to_string().contains("31 bits"));
    Ok(())
}
