//! Unreliable datagrams, replies to them, and multicast.

use crate::harness::prelude::*;

pub fn ready<L: Kit>(bed: &Bed, device: &Device) -> Result<End<L, Datagram>> {
    let config = QpConfig::datagram(QKEY).inline_bytes(16).send_sges(2).recv_sges(2);
    let end = Plan::of(config).buffers(8, mtu(bed)?).end(bed, device)?;
    end.qp.activate().map(|()| end)
}

fn mtu(bed: &Bed) -> Result<usize> {
    Ok(bed.a.port(bed.port)?.active_mtu.min(bed.b.port(bed.port)?.active_mtu).bytes() as usize)
}

pub fn address<L: Kit>(from: &End<L, Datagram>, to: &QpControl<Datagram>) -> Result<AddressHandle> {
    from.pd.create_address(&from.qp.path_to(&to.endpoint()?)?)
}

/// The way to `gid` and `lid`, with a route header.
fn routed(bed: &Bed, gid: Gid, lid: Lid) -> Result<Path> {
    Ok(Path::new(bed.port, lid).route(Route::new(gid, bed.a.routable_gid(bed.port)?.index)))
}

pub fn global_path(bed: &Bed, to: &Endpoint) -> Result<Path> {
    let mut path = routed(bed, to.gid, to.lid)?;
    path.mac = to.mac;
    Ok(path)
}

#[apply(case)]
fn a_datagram_of_up_to_the_mtu_arrives_after_room_for_its_header<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = (ready::<L>(bed, &bed.a)?, ready::<L>(bed, &bed.b)?);
    let (handle, port) = (address(&a, &b.qp)?, bed.a.port(bed.port)?);
    for (id, len) in (0..).zip([0, 1, 255, mtu(bed)?]) {
        b.recv(id..id + 1)?;
        a.post(Request::datagram(a.data(&pattern(id, len)), handle.to(b.qp.qpn(), QKEY)).id(id))?;
        let got = b.ok(id)?;
        assert_eq!(got.data, pattern(id, len));
        assert_eq!(got.bytes() as usize, if L::IS_SAFE { len } else { GRH_BYTES + len });
        assert_eq!((got.source().qpn, got.immediate()), (a.qp.qpn(), None));
        assert_eq!(got.source().has_route_header, port.link_layer == LinkLayer::Ethernet);
        assert!(port.link_layer == LinkLayer::Ethernet || got.source().lid == port.lid);
        a.ok(id)?;
    }
    Ok(handle.close()?)
}

#[apply(case)]
fn a_datagram_may_be_inline_or_in_parts_and_carry_an_immediate<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = (ready::<L>(bed, &bed.a)?, ready::<L>(bed, &bed.b)?);
    let handle = address(&a, &b.qp)?;
    let (to, inboxes) = (handle.to(b.qp.qpn(), QKEY), vec![b.inbox(0, 1), b.inbox(1, 2)]);
    L::receive(&mut b.qp, inboxes)?;
    a.post(Request::datagram_with_immediate(b"inline", to, 0x0102_0304))?;
    a.post(Request::datagram(a.parts(&[b"in ", b"parts"]), to).id(1))?;
    let first = b.ok(0)?;
    assert_eq!((first.immediate(), &first.data[..]), (Some(0x0102_0304), &b"inline"[..]));
    assert_eq!(b.ok(1)?.data, b"in parts");
    a.all_ok(0..2)
}

#[apply(case)]
fn a_reply_finds_the_sender_with_and_without_a_route_header<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = (ready::<L>(bed, &bed.a)?, ready::<L>(bed, &bed.b)?);
    let (from, to) = (a.qp.endpoint()?, b.qp.endpoint()?);
    for path in [a.qp.path_to(&to)?, global_path(bed, &to)?] {
        a.recv(1..2)?;
        b.recv(0..1)?;
        let out = a.pd.create_address(&path)?;
        a.post(Request::datagram(b"question", out.to(to.qpn, QKEY)))?;
        a.ok(0)?;
        let got = b.ok(0)?;
        assert_eq!(got.source().has_route_header, path.route.is_some());
        let way_back = bed.b.reply_path(bed.port, got.source(), &got.header)?;
        assert_eq!(way_back.route.map(|route| route.gid), path.route.map(|_| from.gid));
        let back = b.pd.create_address(&way_back)?;
        b.post(Request::datagram(b"answer", back.to(got.source().qpn, QKEY)))?;
        b.ok(0)?;
        assert_eq!(a.ok(1)?.data, b"answer");
    }
    Ok(())
}

#[apply(case)]
fn only_datagrams_with_the_queue_pairs_key_arrive(bed: &Bed) -> Outcome {
    let (mut a, mut b) = (ready::<Safe>(bed, &bed.a)?, ready::<Safe>(bed, &bed.b)?);
    let handle = address(&a, &b.qp)?;
    for (right, wrong) in [(QKEY, 7), (7, QKEY)] {
        b.qp.modify(QpState::ReadyToSend, &none().qkey(right))?;
        assert_eq!(b.qp.query()?.1.qkey, Some(right));
        b.recv(0..1)?;
        a.post(Request::datagram(b"wrong", handle.to(b.qp.qpn(), wrong)))?;
        a.post(Request::datagram(b"right", handle.to(b.qp.qpn(), right)).id(1))?;
        a.all_ok(0..2)?;
        assert_eq!(b.ok(0)?.data, b"right");
    }
    Ok(())
}

#[apply(case)]
fn an_address_of_another_domain_or_a_path_out_of_range_is_refused(bed: &Bed) -> Outcome {
    let (mut a, other) = (ready::<Safe>(bed, &bed.a)?, ready::<Safe>(bed, &bed.a)?);
    let (foreign, own) = (address(&other, &other.qp)?, address(&a, &other.qp)?);
    let refused = a.post(Request::datagram(b"x", foreign.to(other.qp.qpn(), QKEY))).unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InvalidInput);
    let refused = a.post(Request::datagram(b"x", own.to(Qpn(1 << 24), QKEY))).unwrap_err();
    assert_eq!(refused.error, too_large(Quantity::QueueNumber, 0xff_ffffu32));

    let mut path = a.qp.path_to(&other.qp.endpoint()?)?;
    let gids = bed.a.port(bed.port)?.gids;
    let refusal = a.pd.create_address(&path.route(Route::new(Gid([1; 16]), gids))).err();
    assert_eq!(refusal, Some(too_large(Quantity::GidIndex, gids - 1)));
    path.service_level = 16;
    let refusal = a.pd.create_address(&path);
    assert!(matches!(refusal, Err(Error::TooLarge { what: Quantity::ServiceLevel, .. })));
    Ok(())
}

/// A group of the kind that the port's link carries, and its LID.
pub fn group(bed: &Bed, number: u8) -> Result<(Gid, Lid)> {
    let sender = std::net::Ipv6Addr::from(bed.a.routable_gid(bed.port)?.gid);
    let group = match sender.to_ipv4_mapped() {
        Some(_) => std::net::Ipv4Addr::new(239, 0, 0, number).to_ipv6_mapped(),
        None => std::net::Ipv6Addr::new(0xff12, 0x601b, 0xffff, 0, 0, 0, 0, number.into()),
    };
    Ok((group.into(), Lid(0xc000 + u16::from(number))))
}

#[apply(case)]
fn a_multicast_reaches_each_member_once_until_it_leaves<L: Kit>(bed: &Bed) -> Outcome {
    let mut a = ready::<L>(bed, &bed.a)?;
    let mut members = [ready::<L>(bed, &bed.b)?, ready(bed, &bed.b)?, ready(bed, &bed.b)?];
    let ((gid, lid), (other_gid, other_lid)) = (group(bed, 1)?, group(bed, 2)?);
    members[0].qp.attach(gid, lid)?;
    members[0].qp.attach(gid, lid)?;
    members[1].qp.attach(gid, lid)?;
    members[2].qp.attach(other_gid, other_lid)?;
    let handle = a.pd.create_address(&routed(bed, gid, lid)?)?;
    members.iter_mut().try_for_each(|member| member.recv(0..4))?;
    for (id, joined) in [(0, 0..2), (1, 1..2)] {
        a.post(Request::datagram(a.data(&pattern(id, 100)), handle.to_group(QKEY)))?;
        a.ok(0)?;
        for member in &mut members[joined.clone()] {
            let got = member.ok(id)?;
            assert_eq!((got.source().qpn, got.source().has_route_header), (a.qp.qpn(), true));
            assert_eq!(got.data, pattern(id, 100));
        }
        members.iter_mut().try_for_each(End::quiet)?;
        members[joined.start].qp.detach(gid, lid)?;
    }
    Ok(())
}

#[apply(case)]
fn joining_and_leaving_say_what_is_wrong_and_closing_leaves_every_group(bed: &Bed) -> Outcome {
    let mut a = ready::<Safe>(bed, &bed.a)?;
    let (gid, lid) = group(bed, 1)?;
    a.qp.attach(gid, lid)?;
    let refusal = |outcome: Result<()>| outcome.unwrap_err().to_string();
    assert!(refusal(a.qp.attach(a.qp.endpoint()?.gid, lid)).contains("not a multicast address"));
    assert!(refusal(a.qp.attach(gid, Lid(lid.0 + 1))).contains("under another LID"));
    let (other_gid, other_lid) = group(bed, 2)?;
    assert!(refusal(a.qp.detach(other_gid, other_lid)).contains("not in that multicast group"));
    a.qp.attach(other_gid, other_lid)?;
    Ok(a.qp.close(&mut a.cq)?)
}
