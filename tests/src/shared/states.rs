//! The state machine of a queue pair, one step at a time.

use QpState::{Init, ReadyToReceive, ReadyToSend, Reset, SendDrained};

use crate::harness::prelude::*;

/// Rights that every driver can give a queue pair: some cannot give fewer.
const READ_AND_WRITE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

fn to_receive(qp: &QpControl, peer: &Endpoint) -> Result<QpAttributes> {
    let attributes = none().path(qp.path_to(peer)?).mtu(Mtu::B512).remote_qpn(peer.qpn);
    Ok(attributes.recv_psn(peer.psn).reads_in(2).rnr_timer(5))
}

fn to_send(psn: Psn) -> QpAttributes {
    none().send_psn(psn).timeout(18).retries(6).rnr_retries(5).reads_out(1)
}

#[apply(case)]
fn a_query_finds_what_each_step_set(bed: &Bed) -> Outcome {
    let (mut a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let peer = b.qp.endpoint()?;
    a.qp.reset(&mut a.cq)?;
    assert_eq!(a.qp.state()?, Reset);
    a.qp.modify(Init, &none().port(bed.port).pkey_index(0).access(READ_AND_WRITE))?;
    assert_eq!(a.qp.state()?, Init);
    let first = to_receive(&a.qp, &peer)?;
    a.qp.modify(ReadyToReceive, &first)?;
    assert_eq!(a.qp.state()?, ReadyToReceive);
    a.qp.modify(ReadyToSend, &to_send(Psn(0x12_3456)))?;
    a.qp.modify(ReadyToSend, &none().rnr_timer(9))?;

    let (state, it) = a.qp.query()?;
    assert_eq!((state, it.port, it.pkey_index), (ReadyToSend, Some(bed.port), Some(0)));
    assert_eq!(it.access.map(|access| access & Access::REMOTE), Some(READ_AND_WRITE));
    assert_eq!((it.mtu, it.remote_qpn), (Some(Mtu::B512), Some(peer.qpn)));
    assert_eq!((it.recv_psn, it.send_psn), (Some(peer.psn), Some(Psn(0x12_3456))));
    assert_eq!((it.reads_in, it.reads_out, it.rnr_timer), (Some(2), Some(1), Some(9)));
    assert_eq!((it.timeout, it.retries, it.rnr_retries), (Some(18), Some(6), Some(5)));
    let goal = |path: Path| (path.lid, path.route.map(|route| route.gid));
    assert_eq!(it.path.map(goal), first.path.map(goal));
    Ok(())
}

#[apply(case)]
fn a_query_finds_the_access_that_was_last_set(bed: &Bed) -> Outcome {
    let (a, b) = Plan::of(QpConfig::reliable().access(Access::REMOTE_WRITE)).ends::<Safe>(bed)?;
    a.qp.modify(Init, &none().access(Access::REMOTE_READ))?;
    join(&a.qp, &b.qp)?;
    let access = a.qp.query()?.1.access;
    assert_eq!(access.map(|access| access & Access::REMOTE), Some(Access::REMOTE_READ));
    Ok(())
}

#[apply(case)]
fn a_step_names_each_attribute_that_is_missing(bed: &Bed) -> Outcome {
    let (mut a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let receiving = to_receive(&a.qp, &b.qp.endpoint()?)?;
    a.qp.reset(&mut a.cq)?;
    macro_rules! step {
        ($from:expr => $to:expr, $all:expr, $($field:ident)*) => {
            $(
                let mut fewer = $all;
                fewer.$field = None;
                let expected = format!("going from {} to {} needs the attribute `{}`", $from, $to, stringify!($field));
                assert_eq!(a.qp.modify($to, &fewer).unwrap_err().to_string(), expected);
            )*
            assert_eq!(a.qp.state()?, $from);
            a.qp.modify($to, &$all)?;
        };
    }
    let initial = none().port(bed.port).pkey_index(0).access(READ_AND_WRITE);
    step!(Reset => Init, initial, port pkey_index access);
    step!(Init => ReadyToReceive, receiving, path mtu remote_qpn recv_psn reads_in rnr_timer);
    step!(ReadyToReceive => ReadyToSend, to_send(Psn(1)), send_psn timeout retries rnr_retries reads_out);
    Ok(())
}

#[apply(case)]
fn a_step_names_an_attribute_that_it_cannot_set(bed: &Bed) -> Outcome {
    let (a, _b) = bed.pair::<Safe>()?;
    let (from, to) = (ReadyToSend, ReadyToSend);
    for (changes, attribute) in [
        (none().mtu(Mtu::B256), Attribute::Mtu),
        (none().qkey(1), Attribute::Qkey),
        (none().send_psn(Psn(1)), Attribute::SendPsn),
        (none().port(bed.port), Attribute::Port),
    ] {
        assert_matches!(
            a.qp.modify(to, &changes),
            Err(Error::UnexpectedAttribute { attribute: named, from: old, to: new, .. })
                if (named, old, new) == (attribute, from, to)
        );
    }
    Ok(())
}

#[apply(case)]
fn a_step_names_an_attribute_that_is_out_of_range(bed: &Bed) -> Outcome {
    let (a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let (good, info) = (to_receive(&a.qp, &b.qp.endpoint()?)?, bed.a.info());
    let step = |changes| a.qp.modify(ReadyToReceive, &changes);
    assert_past(step(good.rnr_timer(32)), Attribute::RnrTimer, 31);
    assert_past(step(good.recv_psn(Psn(1 << 24))), Attribute::RecvPsn, 0xff_ffff);
    let reads = info.limits.reads_in;
    assert_past(step(good.reads_in(reads + 1)), Attribute::ReadsIn, reads.into());
    let pkeys = bed.a.port(bed.port)?.pkeys;
    assert_eq!(step(good.pkey_index(pkeys)), Err(too_large(Quantity::PkeyIndex, pkeys - 1)));
    let port = a.qp.modify(Init, &none().port(info.ports + 1));
    assert_eq!(port, Err(too_large(Quantity::Port, info.ports)));
    Ok(step(good)?)
}

#[track_caller]
fn assert_illegal(qp: &QueuePair, old: QpState, new: QpState) {
    let refusal = qp.modify(new, &none()).unwrap_err();
    assert_matches!(refusal, Error::IllegalTransition { from, to, .. } if (from, to) == (old, new));
}

#[apply(case)]
fn steps_that_do_not_exist_are_refused_and_error_and_reset_always_work(bed: &Bed) -> Outcome {
    let (mut a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let initial = none().port(bed.port).pkey_index(0).access(READ_AND_WRITE);
    let ladder = [
        (Init, initial, &[Init, ReadyToReceive][..]),
        (ReadyToReceive, to_receive(&a.qp, &b.qp.endpoint()?)?, &[ReadyToSend]),
        (ReadyToSend, to_send(Psn(1)), &[ReadyToSend, SendDrained]),
        (QpState::Error, none(), &[]),
    ];
    for (height, &(from, _, legal)) in ladder.iter().enumerate() {
        for fails_first in [false, true] {
            a.qp.reset(&mut a.cq)?;
            assert_eq!(a.qp.state()?, Reset);
            assert_illegal(&a.qp, Reset, QpState::Error);
            ladder[..=height].iter().try_for_each(|(to, changes, _)| a.qp.modify(*to, changes))?;
            for &to in QpState::ALL[1..6].iter().filter(|to| !legal.contains(to)) {
                assert_illegal(&a.qp, from, to);
            }
            if fails_first {
                a.qp.modify(QpState::Error, &none())?;
                assert_eq!(a.qp.state()?, QpState::Error);
            }
        }
    }
    assert!(a.qp.modify(Reset, &none()).unwrap_err().to_string().contains("`QueuePair::reset`"));
    Ok(())
}

#[apply(case)]
fn a_queue_pair_that_is_ready_to_receive_does_so_and_does_not_send(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(bed)?;
    let (to_a, to_b) = (a.qp.endpoint()?, b.qp.endpoint()?);
    b.qp.modify(ReadyToReceive, &to_receive(&b.qp, &to_a)?)?;
    a.qp.connect_with(&to_b, &none().mtu(Mtu::B512))?;
    a.talks_to(&mut b, 0..2)?;
    assert_eq!(b.send(0..1).unwrap_err().error, Error::WrongState(ReadyToReceive));
    b.qp.modify(ReadyToSend, &to_send(to_b.psn))?;
    b.talks_to(&mut a, 0..2)
}

#[apply(case)]
fn a_drained_send_queue_holds_its_requests_until_it_is_started_again<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    a.talks_to(&mut b, 0..1)?;
    a.qp.modify(SendDrained, &none().notify_drained(true))?;
    bed.event(&bed.a, Event::Qp(a.qp.qpn(), QpEvent::Drained))?;
    assert_eq!(a.qp.state()?, SendDrained);
    b.recv(1..3)?;
    a.send(1..3)?;
    b.quiet()?;
    b.talks_to(&mut a, 7..8)?;
    a.qp.modify(SendDrained, &none().retries(3))?;
    a.qp.modify(ReadyToSend, &none())?;
    a.all_ok(1..3)?;
    assert_eq!(a.qp.query()?.1.retries, Some(3));
    b.gets(1..3)
}

#[apply(case)]
fn a_connection_moves_to_its_alternate_path_when_told(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    for (qp, peer) in [(&a.qp, &b.qp), (&b.qp, &a.qp)] {
        let mut path = qp.path_to(&peer.endpoint()?)?;
        path.service_level = 1;
        let changes = none().alternate_path(AlternatePath::new(path, 0, 19));
        qp.modify(ReadyToSend, &changes.migration(Migration::Rearm))?;
    }
    a.talks_to(&mut b, 0..1)?;
    b.talks_to(&mut a, 0..1)?;
    a.qp.modify(ReadyToSend, &none().migration(Migration::Migrated))?;
    a.talks_to(&mut b, 1..2)?;
    bed.event(&bed.b, Event::Qp(b.qp.qpn(), QpEvent::PathMigrated))?;
    assert_eq!(b.qp.query()?.1.path.map(|path| path.service_level), Some(1));
    Ok(())
}

#[apply(case)]
fn sizes_past_the_devices_limits_are_refused_with_the_limit(bed: &Bed) -> Outcome {
    let (a, limits) = (Plan::reliable().end::<Raw>(bed, &bed.a)?, bed.a.info().limits);
    let (config, depth) = (QpConfig::reliable(), limits.queue_depth);
    let (gather, scatter) = (limits.send_sges.min(64), limits.recv_sges.min(64));
    for (config, refusal) in [
        (config.send_depth(depth + 1), too_large(Quantity::SendDepth, depth)),
        (config.recv_depth(depth + 1), too_large(Quantity::RecvDepth, depth)),
        (config.send_sges(gather + 1), too_large(Quantity::SendSges, gather)),
        (config.recv_sges(scatter + 1), too_large(Quantity::RecvSges, scatter)),
    ] {
        assert_eq!(a.another(config).err(), Some(refusal));
    }
    assert_eq!(a.another(config.depth(depth))?.send_room(), depth);
    Ok(())
}
