//! Endpoints, and connecting in one call.

use crate::harness::prelude::*;

#[apply(case)]
fn endpoints_connect_after_travelling_as_bytes_or_as_json(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(bed)?;
    let (to_a, to_b) = (a.qp.endpoint()?, b.qp.endpoint()?);
    let from_bytes = Endpoint::from_bytes(&to_a.to_bytes())?;
    let from_json = serde_json::from_str(&serde_json::to_string(&to_b)?)?;
    assert_eq!((from_bytes, from_json), (to_a, to_b));
    a.qp.connect(&from_json)?;
    b.qp.connect(&from_bytes)?;

    let target = b.pd.expose(4, Access::REMOTE_WRITE)?;
    let remote: Remote = serde_json::from_str(&serde_json::to_string(&target.remote())?)?;
    a.post(Request::write(a.data(b"here"), Remote::from_bytes(remote.to_bytes())))?;
    a.ok(0)?;
    assert_eq!(contents(&target), b"here");
    b.talks_to(&mut a, 0..1)
}

#[apply(case)]
fn an_endpoint_describes_its_port_and_its_queue_pair(bed: &Bed) -> Outcome {
    let (a, port) = (Plan::reliable().end::<Safe>(bed, &bed.a)?, bed.a.port(bed.port)?);
    let endpoint = a.qp.endpoint()?;
    assert_eq!((endpoint.qpn, endpoint.lid, endpoint.mtu), (a.qp.qpn(), port.lid, port.active_mtu));
    assert_eq!(endpoint.gid, bed.a.routable_gid(bed.port)?.gid);
    assert!(endpoint.psn.0 < 1 << 24 && endpoint.reads >= 1, "{endpoint:?}");
    Ok(())
}

#[apply(case)]
fn bytes_that_are_no_endpoint_are_refused(bed: &Bed) -> Outcome {
    let bytes = Plan::reliable().end::<Safe>(bed, &bed.a)?.qp.endpoint()?.to_bytes();
    let refusal = |bytes: &[u8]| Endpoint::from_bytes(bytes).unwrap_err().to_string();
    assert_eq!(refusal(&bytes[1..]), "an endpoint has 36 bytes");
    assert_eq!(refusal(&[0; 36]), "an endpoint starts with the version 1");
    assert_eq!(
        refusal(&[&[1, 6], &bytes[2..]].concat()),
        "an endpoint's MTU has a code from 1 to 5"
    );
    Ok(())
}

#[apply(case)]
fn connecting_takes_the_lesser_mtu_and_number_of_reads(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let mut peer = b.qp.endpoint()?;
    (peer.mtu, peer.reads) = (Mtu::B512, 2);
    a.qp.connect(&peer)?;
    let (state, found) = a.qp.query()?;
    assert_eq!(
        (state, found.mtu, found.reads_out),
        (QpState::ReadyToSend, Some(Mtu::B512), Some(2))
    );
    let retries = Some(Habits::of(&bed.a).most_retries);
    assert_eq!((found.timeout, found.retries, found.rnr_retries), (Some(14), retries, Some(7)));
    assert_eq!(a.qp.connect(&peer), Err(Error::WrongState(QpState::ReadyToSend)));
    Ok(())
}

#[apply(case)]
fn a_choice_beyond_what_the_peer_offers_is_refused_by_name(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let mut peer = b.qp.endpoint()?;
    (peer.mtu, peer.reads) = (Mtu::B512, 2);
    let refusal = |chosen| a.qp.connect_with(&peer, &chosen).unwrap_err().to_string();
    assert_eq!(
        refusal(none().mtu(Mtu::B1024)),
        "the attribute `mtu` is 1024, but the peer's endpoint allows at most 512"
    );
    assert_eq!(
        refusal(none().reads_out(3)),
        "the attribute `reads_out` is 3, but the peer's endpoint allows at most 2"
    );
    assert_eq!(a.qp.state()?, QpState::Init);
    Ok(a.qp.connect_with(&peer, &none().mtu(Mtu::B512).reads_out(2))?)
}

#[apply(case)]
fn what_is_only_assumed_of_a_peer_limits_no_choice(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let Endpoint { lid, gid, qpn, psn, mtu, mac, .. } = b.qp.endpoint()?;
    let mut peer = Endpoint::new(lid, gid, qpn, psn);
    peer.mac = mac;
    let chosen = none().mtu(mtu.min(a.qp.endpoint()?.mtu)).reads_out(2);

    let mut told = peer;
    told.mtu = Mtu::B256;
    assert_matches!(a.qp.connect_with(&told, &chosen), Err(Error::BeyondPeer { limit: 256, .. }));

    a.qp.connect_with(&peer, &chosen)?;
    let found = a.qp.query()?.1;
    assert_eq!((found.mtu, found.reads_out), (chosen.mtu, Some(2)));
    let another = a.another(QpConfig::reliable())?;
    Ok(another.connect_with(&Endpoint::from_bytes(&peer.to_bytes())?, &chosen)?)
}

#[apply(case)]
fn a_default_connection_gives_up_on_a_peer_that_has_gone(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(bed)?;
    a.qp.connect(&b.qp.endpoint()?)?;
    b.qp.close(&mut b.cq)?;
    a.send(0..1)?;
    a.ends(0, Status::RetryExceeded).map(drop)
}

#[apply(case)]
fn a_connection_that_is_refused_changes_nothing(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(bed)?;
    let good = b.qp.endpoint()?;
    let (mut far, mut nowhere) = (good, good);
    (far.qpn, nowhere.lid, nowhere.gid) = (Qpn(1 << 24), Lid(0), Gid::default());
    assert_past(a.qp.connect(&far), Attribute::RemoteQpn, 0xff_ffff);
    assert_past(a.qp.connect_with(&good, &none().retries(8)), Attribute::Retries, 7);
    assert!(a.qp.connect(&nowhere).unwrap_err().to_string().contains("must give its"));
    assert_eq!(a.qp.state()?, QpState::Init);
    join(&a.qp, &b.qp)?;
    a.talks_to(&mut b, 0..1)
}

#[apply(case)]
fn a_connection_with_a_global_route_carries_long_messages(bed: &Bed) -> Outcome {
    let end = |device: &Device| {
        let config = QpConfig::reliable().gid_index(device.routable_gid(bed.port)?.index);
        Plan::of(config).buffers(2, 9000).end::<Safe>(bed, device)
    };
    let (mut a, mut b) = (end(&bed.a)?, end(&bed.b)?);
    join(&a.qp, &b.qp)?;
    let route = a.qp.query()?.1.path.and_then(|path| path.route);
    assert_eq!(route.map(|route| route.gid), Some(b.qp.endpoint()?.gid));
    b.recv(0..1)?;
    a.post(Request::send(a.data(&pattern(1, 9000))))?;
    assert_eq!(b.ok(0)?.data, pattern(1, 9000));
    Ok(())
}

#[apply(case)]
fn a_queue_pair_may_be_connected_to_itself<L: Kit>(bed: &Bed) -> Outcome {
    let mut a = Plan::reliable().end::<L>(bed, &bed.a)?;
    a.qp.connect(&a.qp.endpoint()?)?;
    let target = a.pd.expose(4, Access::REMOTE_WRITE)?;
    a.post(Request::write(a.data(b"self"), target.remote()))?;
    a.ok(0)?;
    assert_eq!(contents(&target), b"self");
    Ok(())
}
