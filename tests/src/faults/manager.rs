//! Our own connection manager, between two cards on one thread.

use bareverbs::connect::{
    Address, Config, Connection, Incoming, Listener, Pending, QKEY as GROUP_QKEY, Refusal, State,
};
use bareverbs_model::{Fault, When};

use crate::harness::prelude::*;

const PORT: u16 = 7471;
const GENERAL_QKEY: u32 = 0x8001_0000;

/// Runs `body` with two cards. They cannot both have the row's IPv4 address.
fn apart(lab: &Lab, body: impl FnOnce(&Lab) -> Outcome) -> Outcome {
    match has_ipv4(lab) {
        false => lab.apart(body),
        true => lab.again(lab.row.profile.ipv4(None), |lab| lab.apart(body)),
    }
}

fn has_ipv4(lab: &Lab) -> bool {
    lab.row.profile != lab.row.profile.ipv4(None)
}

fn ip(lab: &Lab, device: &Device, port: u16) -> Result<Address> {
    let gid = device.routable_gid(lab.port)?.gid;
    Ok((std::net::Ipv6Addr::from(gid).to_canonical(), port).into())
}

/// Services both cards until `ready` has a value.
fn drive<T>(lab: &Lab, mut ready: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let both = || [&lab.a, &lab.b].into_iter().try_for_each(Device::service);
    let value = poll_for(&lab.a, PATIENCE, || both().and_then(|()| ready()))?;
    value.ok_or(Error::timeout("the connection manager", PATIENCE))
}

fn idle(lab: &Lab, time: Duration) -> Result<()> {
    let end = lab.a.clock().now() + time;
    drive(lab, || Ok((lab.a.clock().now() >= end).then_some(())))
}

fn incoming<T: Transport>(lab: &Lab, listener: &mut Listener<T>) -> Result<Incoming<T>> {
    drive(lab, || listener.poll())
}

fn outcome<R>(lab: &Lab, pending: &mut Pending<R>) -> Result<R> {
    drive(lab, || pending.poll())
}

fn refusal<R: std::fmt::Debug>(lab: &Lab, pending: &mut Pending<R>) -> Refusal {
    match outcome(lab, pending) {
        Err(Error::NotConnected(refusal)) => refusal,
        other => panic!("{other:?} is no refusal"),
    }
}

/// The client's connection, and the server's.
fn link(lab: &Lab, listener: &mut Listener, [a, b]: [&QpControl; 2]) -> Result<[Connection; 2]> {
    let mut client = lab.a.connect(a, ip(lab, &lab.b, listener.address().port())?, b"")?;
    let mut server = incoming(lab, listener)?.accept(b, b"")?;
    Ok([outcome(lab, &mut client)?, outcome(lab, &mut server)?])
}

fn listen(lab: &Lab) -> Result<Listener> {
    lab.b.listen(ip(lab, &lab.b, PORT)?, Config::new())
}

fn closed(lab: &Lab, connection: &Connection) -> Result<()> {
    drive(lab, || Ok((connection.state()? == State::Closed).then_some(())))
}

fn padded(data: &[u8], len: usize) -> Vec<u8> {
    [data, &vec![0; len - data.len()]].concat()
}

#[apply(case)]
fn both_ends_learn_the_others_address_and_data_and_can_talk<L: Kit>(lab: &Lab) -> Outcome {
    let gid = lab.b.routable_gid(lab.port)?.gid;
    let addresses = [
        (ip(lab, &lab.b, PORT)?, ip(lab, &lab.b, PORT)?),
        ("[::]:0".parse()?, ip(lab, &lab.b, 0)?),
        ((gid, PORT).into(), (gid, PORT).into()),
        ((Gid::default(), PORT).into(), (gid, PORT).into()),
    ];
    for (bound, wanted) in addresses {
        let (mut a, mut b) = Plan::reliable().ends::<L>(lab)?;
        let mut listener = lab.b.listen(bound, Config::new())?;
        let wanted =
            if wanted.port() == 0 { ip(lab, &lab.b, listener.address().port())? } else { wanted };
        let mut client = lab.a.connect(&a.qp, wanted, &pattern(1, 56))?;
        let request = incoming(lab, &mut listener)?;
        assert_eq!((request.data(), request.local()), (&pattern(1, 56)[..], wanted));
        let from = request.peer();
        let mut server = request.accept(&b.qp, &pattern(2, 196))?;
        let (client, server) = (outcome(lab, &mut client)?, outcome(lab, &mut server)?);
        assert_eq!((client.data(), server.data()), (&pattern(2, 196)[..], &pattern(1, 56)[..]));
        assert_eq!([client.peer(), client.local()], [wanted, from]);
        assert_eq!([server.local(), server.peer()], [wanted, from]);
        assert_eq!(from.gid(), lab.a.routable_gid(lab.port)?.gid);
        a.talks_to(&mut b, 0..2)?;
        b.talks_to(&mut a, 2..4)?;
        let (_, attributes) = a.qp.query()?;
        assert_eq!(attributes.mtu, Some(lab.a.port(lab.port)?.active_mtu));
    }
    Ok(())
}

#[apply(case)]
fn a_refusal_says_why(lab: &Lab) -> Outcome {
    let (a, _b) = Plan::reliable().ends::<Safe>(lab)?;
    let mut listener = listen(lab)?;
    let to = |port| lab.a.connect(&a.qp, ip(lab, &lab.b, port)?, b"");
    assert_eq!(refusal(lab, &mut to(PORT + 1)?), Refusal::NobodyListens);

    let mut pending = to(PORT)?;
    incoming(lab, &mut listener)?.reject(b"try later")?;
    assert_eq!(refusal(lab, &mut pending), Refusal::Rejected);
    assert_eq!(pending.refusal_data(), padded(b"try later", 148));
    assert_eq!(pending.poll().unwrap_err().kind(), ErrorKind::Refused);

    let mut pending = to(PORT)?;
    drop(incoming(lab, &mut listener)?);
    assert_eq!(refusal(lab, &mut pending), Refusal::Rejected);

    let mut pending = to(PORT)?;
    idle(lab, MOMENT)?;
    drop(listener);
    assert_eq!(refusal(lab, &mut pending), Refusal::NobodyListens);
    assert_eq!(a.qp.state()?, QpState::Init);
    Ok(())
}

#[apply(case)]
fn a_peer_that_is_not_there_ends_the_attempt(lab: &Lab) -> Outcome {
    let (a, _b) = Plan::reliable().ends::<Safe>(lab)?;
    let is_ethernet = lab.a.port(lab.port)?.link_layer == LinkLayer::Ethernet;
    let (nowhere, why) = match (has_ipv4(lab), is_ethernet) {
        (true, _) => ("192.0.2.99:1", Refusal::NoRoute),
        (false, true) => ("[fe80::99ff:fe00:1]:1", Refusal::NoAnswer),
        (false, false) => ("[fe80::99]:1", Refusal::NoRoute),
    };
    let start = lab.a.clock().now();
    let mut pending = lab.a.connect(&a.qp, nowhere.parse::<Address>()?, b"")?;
    let error = pending.wait(PATIENCE).unwrap_err();
    assert_eq!((error, error.kind()), (Error::NotConnected(why), ErrorKind::Unreachable));
    assert!(lab.a.clock().now() - start < Duration::from_secs(20));
    Ok(())
}

#[apply(case)]
fn what_cannot_be_sent_is_refused_at_once(lab: &Lab) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(lab)?;
    let (mut listener, address) = (listen(lab)?, ip(lab, &lab.b, PORT)?);
    let too_long = |limit: u8| Some(too_large(Quantity::PrivateData, limit));
    assert_eq!(lab.a.connect(&a.qp, address, &[0; 57]).err(), too_long(56));
    assert_eq!(listen(lab).err(), Some(Error::InUse("port")));
    assert_eq!(
        lab.b.listen(address, Config::new().backlog(1025)).err(),
        Some(too_large(Quantity::Backlog, 1024u32))
    );
    assert_matches!(lab.b.listen((Gid([1; 16]), 1), Config::new()), Err(Error::Invalid(_)));
    for bad in ["0.0.0.0:1", "[::]:1", "224.0.0.1:1", "[ff02::1]:1"] {
        assert_matches!(lab.a.connect(&a.qp, bad.parse::<Address>()?, b""), Err(Error::Invalid(_)));
    }
    assert_past(
        lab.a.connect_with(&a.qp, address, b"", Config::new().retries(8)).map(drop),
        Attribute::Retries,
        7,
    );

    let mut pending = lab.a.connect(&a.qp, address, b"")?;
    assert_eq!(incoming(lab, &mut listener)?.accept(&b.qp, &[0; 197]).err(), too_long(196));
    assert_eq!(refusal(lab, &mut pending), Refusal::Rejected);
    let _connections = link(lab, &mut listener, [&a.qp, &b.qp])?;
    assert_eq!(
        lab.a.connect(&a.qp, address, b"").err(),
        Some(Error::WrongState(QpState::ReadyToSend))
    );
    Ok(())
}

#[apply(case)]
fn disconnecting_flushes_both_ends_and_tells_the_other<L: Kit>(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<L>(lab)?;
    let mut listener = listen(lab)?;
    for by_drop in [false, true] {
        let [client, server] = link(lab, &mut listener, [&a.qp, &b.qp])?;
        a.recv(0..2)?;
        b.recv(0..2)?;
        let client = if by_drop {
            drop(client);
            None
        } else {
            client.disconnect().map(|()| Some(client))?
        };
        // Only the wait services the server.
        assert_eq!(b.cq.wait(PATIENCE)?.as_ref().status(), Status::Flushed);
        b.all_end(1..2, Status::Flushed)?;
        a.all_end(0..2, Status::Flushed)?;
        assert_eq!(lab.count(&lab.b, Event::Qp(b.qp.qpn(), QpEvent::Disconnected))?, 1);
        assert_eq!(lab.count(&lab.a, Event::Qp(a.qp.qpn(), QpEvent::Disconnected))?, 0);
        assert_eq!(server.state()?, State::Closed);
        client.iter().try_for_each(|client| closed(lab, client))?;
        a.qp.reset(&mut a.cq)?;
        b.qp.reset(&mut b.cq)?;
    }
    Ok(())
}

#[apply(case)]
fn an_old_connection_leaves_its_queue_pairs_next_one_alone(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
    let (mut listener, second) = (listen(lab)?, b.another(QpConfig::reliable().port(lab.port))?);
    let [old_client, old_server] = link(lab, &mut listener, [&a.qp, &second])?;
    a.qp.reset(&mut a.cq)?;
    // The server still has the QP's old connection, and ends that as stale.
    let [client, server] = link(lab, &mut listener, [&a.qp, &b.qp])?;
    assert_eq!((old_server.state()?, second.state()?), (State::Closed, QpState::Error));
    drop((old_client, old_server));
    idle(lab, MOMENT)?;
    assert_eq!([client.state()?, server.state()?], [State::Open; 2]);
    a.talks_to(&mut b, 0..2)
}

#[apply(case)]
fn a_client_that_gives_up_is_not_connected(lab: &Lab) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(lab)?;
    let (mut listener, address) = (listen(lab)?, ip(lab, &lab.b, PORT)?);
    let pending = lab.a.connect(&a.qp, address, b"")?;
    idle(lab, MOMENT)?;
    drop(pending);
    idle(lab, MOMENT)?;
    assert!(listener.poll()?.is_none());

    let pending = lab.a.connect(&a.qp, address, b"")?;
    let request = incoming(lab, &mut listener)?;
    drop(pending);
    idle(lab, MOMENT)?;
    assert_eq!(request.accept(&b.qp, b"").err(), Some(Refusal::Abandoned.into()));
    assert_eq!(b.qp.state()?, QpState::Init);
    Ok(())
}

#[apply(case)]
fn a_server_may_take_longer_to_answer_than_a_dead_one_is_waited_for(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
    let mut listener = listen(lab)?;
    let mut client = lab.a.connect(&a.qp, ip(lab, &lab.b, PORT)?, b"")?;
    let request = incoming(lab, &mut listener)?;
    assert_eq!(client.wait(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    idle(lab, Duration::from_secs(25))?;
    assert!(listener.poll()?.is_none());
    let mut server = request.accept(&b.qp, b"")?;
    let _connections = (outcome(lab, &mut client)?, outcome(lab, &mut server)?);
    a.talks_to(&mut b, 0..1)
}

#[apply(case)]
fn any_one_lost_packet_is_made_up_for(lab: &Lab) -> Outcome {
    apart(lab, |lab| {
        let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
        let mut listener = listen(lab)?;
        for nth in 1.. {
            lab.fabric.inject(Fault::PacketLoss, When::Nth(nth));
            let [client, server] = link(lab, &mut listener, [&a.qp, &b.qp])?;
            client.disconnect()?;
            [client, server].iter().try_for_each(|it| closed(lab, it))?;
            lab.fabric.clear_faults();
            a.qp.reset(&mut a.cq)?;
            b.qp.reset(&mut b.cq)?;
            if lab.fabric.statistics().lost < nth {
                assert!(nth > 5, "REQ, REP, RTU, DREQ and DREP are five");
                break;
            }
        }
        assert!(listener.poll()?.is_none());
        Ok(())
    })
}

/// A QP that sends whatever it is given to `b`'s QP1.
struct Stranger(End<Safe, Datagram>, AddressHandle);

impl Stranger {
    fn new(lab: &Lab, near: &QpControl) -> Outcome<Self> {
        let end =
            Plan::of(QpConfig::datagram(GENERAL_QKEY)).buffers(32, 256).end::<Safe>(lab, &lab.a)?;
        end.qp.activate()?;
        let handle = end.pd.create_address(&end.qp.path_to(&near.endpoint()?)?)?;
        Ok(Self(end, handle))
    }

    fn say(&mut self, bytes: &[u8]) -> Outcome {
        self.0.post(Request::datagram(self.0.data(bytes), self.1.to(Qpn(1), GENERAL_QKEY)))?;
        self.0.ok(0).map(drop)
    }
}

/// A message of that kind from the ID `id`, written from chapter 12 of the specification.
fn mad(kind: u8, id: u32) -> [u8; 256] {
    let mut mad = [0; 256];
    (mad[0], mad[1], mad[2], mad[3], mad[17]) = (1, 7, 2, 3, kind);
    mad[24..28].copy_from_slice(&id.to_be_bytes());
    mad
}

/// A REQ for `PORT` over IPv6, with an MTU of 256, from QP `id` of an unknown card.
fn req(id: u32) -> [u8; 256] {
    let mut req = mad(0x10, id);
    req[32..40].copy_from_slice(&(0x0106_0000 + u64::from(PORT)).to_be_bytes());
    req[56..60].copy_from_slice(&(id << 8).to_be_bytes());
    (req[74], req[165]) = (0x10, 0x60);
    req
}

#[apply(case)]
fn a_flood_meets_the_backlog_and_harms_no_connection(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(lab)?;
    let mut listener = lab.b.listen("[::]:7471".parse::<Address>()?, Config::new().backlog(5))?;
    let connections = link(lab, &mut listener, [&a.qp, &b.qp])?;
    let (mut stranger, counters) =
        (Stranger::new(lab, &b.qp)?, || lab.b.connection_counters().unwrap());
    let before = counters();
    for id in 1..=50 {
        let (mut old, mut unknown) = (req(id), mad(0x7f, id));
        (old[2], unknown[28]) = (1, id as u8);
        // REJ, RTU and DREQ for connections that it has guessed.
        for packet in [req(id), old, unknown, mad(0x12, id), mad(0x14, id), mad(0x15, id)] {
            stranger.say(&packet)?;
        }
        lab.b.service()?;
    }
    stranger.say(&req(5))?;
    lab.b.service()?;
    let after = counters();
    assert_eq!(after.overflows - before.overflows, 45);
    assert_eq!(after.malformed - before.malformed, 100);
    assert_eq!(after.duplicates - before.duplicates, 1);
    assert!(after.stray - before.stray >= 150, "{after:?}");
    assert_eq!(std::iter::from_fn(|| listener.poll().unwrap()).count(), 5);
    assert_eq!(connections.each_ref().map(Connection::state), [Ok(State::Open); 2]);
    a.talks_to(&mut b, 0..1)
}

#[apply(case)]
fn a_datagram_service_is_found_or_says_why_not(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::datagram(QKEY)).ends::<Safe>(lab)?;
    [&a, &b].into_iter().try_for_each(|end| end.qp.activate())?;
    let address = ip(lab, &lab.b, PORT)?;
    let (_connections, mut listener) =
        (listen(lab)?, lab.b.listen_datagram(address, Config::new())?);
    let find = |port| lab.a.find(&a.qp, ip(lab, &lab.b, port)?, &pattern(1, 180), Config::new());
    assert_eq!(refusal(lab, &mut find(PORT + 1)?), Refusal::NobodyListens);

    let mut pending = find(PORT)?;
    incoming(lab, &mut listener)?.reject(b"no")?;
    assert_eq!(
        (refusal(lab, &mut pending), pending.refusal_data()),
        (Refusal::Rejected, &padded(b"no", 136)[..])
    );

    let mut pending = find(PORT)?;
    let request = incoming(lab, &mut listener)?;
    assert_eq!(request.data(), pattern(1, 180));
    request.accept(&b.qp, &pattern(2, 136))?;
    let service = outcome(lab, &mut pending)?;
    assert_eq!(
        (service.qpn(), service.qkey(), service.data()),
        (b.qp.qpn(), QKEY, &pattern(2, 136)[..])
    );

    let handle = a.pd.create_address(service.path())?;
    b.recv(0..1)?;
    a.post(Request::datagram(a.data(b"found"), handle.to(service.qpn(), service.qkey())))?;
    assert_eq!(b.ok(0)?.data, b"found");
    Ok(())
}

#[apply(case)]
fn a_group_is_joined_by_its_address_until_its_membership_is_dropped(lab: &Lab) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::datagram(GROUP_QKEY)).ends::<Safe>(lab)?;
    [&a, &b].into_iter().try_for_each(|end| end.qp.activate())?;
    let group: Address = "[ff0e::1:2]:0".parse()?;
    let join =
        |qp: &QpControl<Datagram>| outcome(lab, &mut qp.device().join(qp, group, Config::new())?);
    if !lab.a.info().features.contains(Features::MULTICAST) {
        assert_eq!(join(&a.qp).err(), Some(Error::Unsupported(Features::MULTICAST)));
        return Ok(());
    }
    let (sender, receiver) = (join(&a.qp)?, join(&b.qp)?);
    assert_matches!(join(&b.qp), Err(Error::Invalid(_)));
    assert_eq!(sender.path().lid, receiver.path().lid);
    let handle = a.pd.create_address(sender.path())?;
    b.recv(0..2)?;
    let mut say = |text: &[u8]| {
        a.post(Request::datagram(a.data(text), handle.to_group(GROUP_QKEY)))?;
        a.ok(0).map(drop)
    };
    say(b"to all")?;
    assert_eq!(b.ok(0)?.data, b"to all");
    drop(receiver);
    say(b"to the rest")?;
    b.quiet()
}
