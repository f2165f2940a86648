//! Shared receive queues.

use super::datagrams;
use crate::harness::prelude::*;

type Shared<L> = (End<L>, End<L>, Srq<Reliable, L>);

/// A connection whose far end receives from a queue of that size.
fn shared<L: Kit>(bed: &Bed, config: impl Into<SrqConfig>) -> Result<Shared<L>> {
    let (a, mut b) = Plan::reliable().ends::<L>(bed)?;
    let srq = Srq::new(&b.pd, config.into())?;
    b.qp = b.sharing(&srq, QpConfig::reliable())?;
    join(&a.qp, &b.qp).map(|()| (a, b, srq))
}

#[apply(case)]
fn queue_pairs_take_shared_receives_in_the_order_of_posting<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b, mut srq) = shared::<L>(bed, 5)?;
    let (mut near, far) =
        (a.another(QpConfig::reliable())?, b.sharing(&srq, QpConfig::reliable())?);
    join(&near, &far)?;
    L::share(&mut srq, b.inboxes(0..4))?;
    for id in 0..40 {
        L::share(&mut srq, b.inboxes(id + 4..id + 5))?;
        let (message, is_second) = (a.message(id), id % 3 == 0);
        L::post(if is_second { &mut near } else { &mut a.qp }, message)?;
        a.ok(id)?;
        let got = b.ok(id)?;
        assert_eq!(
            (got.qpn(), got.data),
            (if is_second { far.qpn() } else { b.qp.qpn() }, pattern(id, 24))
        );
    }
    assert_eq!(b.recv(0..1).unwrap_err().error.kind(), ErrorKind::InvalidInput);
    Ok(())
}

#[apply(case)]
fn one_receive_too_many_is_refused_and_the_free_list_survives<L: Kit>(bed: &Bed) -> Outcome {
    for depth in [1, 7, 8] {
        let (mut a, mut b, mut srq) = shared::<L>(bed, depth)?;
        let count = u64::from(depth);
        for _ in 0..3 {
            let refused = L::share(&mut srq, b.inboxes(0..count + 1)).unwrap_err();
            assert_eq!(refused.index, depth as usize);
            assert_matches!(refused.error, Error::QueueFull { depth: named, .. } if named == depth);
            a.send(0..count)?;
            a.all_ok(0..count)?;
            b.gets(0..count)?;
        }
    }
    Ok(())
}

#[apply(case)]
fn a_shared_receive_scatters_and_one_entry_too_many_is_refused<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b, mut srq) = shared::<L>(bed, SrqConfig::new(4).sges(2))?;
    let sges = srq.sges();
    let refused =
        L::share(&mut srq, vec![b.inbox(0, 2), b.inbox(1, sges as usize + 1)]).unwrap_err();
    assert_eq!((refused.index, refused.error), (1, too_large(Quantity::RecvSges, sges)));
    a.qp.reset(&mut a.cq)?;
    b.qp.reset(&mut b.cq)?;
    a.qp = a.another(QpConfig::reliable().send_sges(2))?;
    join(&a.qp, &b.qp)?;
    let bytes = pattern(1, 400);
    a.post(Request::send(a.parts(&[&bytes[..200], &bytes[200..]])))?;
    assert_eq!(b.ok(0)?.data, bytes);
    L::share(&mut srq, b.inboxes(1..2))?;
    a.send(1..2)?;
    b.gets(1..2)
}

#[apply(case)]
fn sizes_past_the_limits_are_refused_with_the_limit(bed: &Bed) -> Outcome {
    let (pd, limits) = (bed.a.create_pd()?, bed.a.info().limits);
    let create = |config: SrqConfig| pd.create_raw_srq::<Reliable>(config);
    let (depth, sges) = (limits.srq_depth.min(1 << 16), limits.srq_sges.min(64));
    let deepest = create(depth.into())?;
    assert_eq!(deepest.set_limit(depth + 1), Err(too_large(Quantity::SrqLimit, depth)));
    assert!(create(SrqConfig::new(1).sges(sges))?.sges() >= sges);
    assert_eq!(create((depth + 1).into()).err(), Some(too_large(Quantity::SrqDepth, depth)));
    assert_eq!(
        create(SrqConfig::new(1).sges(sges + 1)).err(),
        Some(too_large(Quantity::RecvSges, sges))
    );
    assert!(matches!(create(0.into()), Err(Error::TooSmall { what: Quantity::SrqDepth, .. })));
    Ok(())
}

#[apply(case)]
fn each_limit_raises_one_event_when_the_queue_falls_below_it<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b, mut srq) = shared::<L>(bed, 8)?;
    let event = Event::SrqLimit(srq.number());
    for _ in 0..2 {
        L::share(&mut srq, b.inboxes(0..8))?;
        srq.set_limit(4)?;
        a.send(0..3)?;
        b.gets(0..3)?;
        assert_eq!((bed.count(&bed.b, event)?, srq.limit()?), (0, 4));
        a.send(3..8)?;
        b.gets(3..8)?;
        a.all_ok(0..8)?;
        bed.event(&bed.b, event)?;
        assert_eq!((bed.count(&bed.b, event)?, srq.limit()?), (0, 0));
    }
    Ok(())
}

#[apply(case)]
fn a_send_to_an_empty_shared_queue_waits_or_gives_up(bed: &Bed) -> Outcome {
    let (mut a, mut b, mut srq) = shared::<Safe>(bed, 4)?;
    a.send(0..1)?;
    a.quiet()?;
    srq.post_all(b.inboxes(0..1))?;
    a.ok(0)?;
    b.gets(0..1)?;

    a.qp.reset(&mut a.cq)?;
    b.qp.reset(&mut b.cq)?;
    a.qp.connect_with(&b.qp.endpoint()?, &none().rnr_retries(1))?;
    b.qp.connect(&a.qp.endpoint()?)?;
    a.send(0..1)?;
    a.ends(0, Status::RnrRetryExceeded).map(drop)
}

#[apply(case)]
fn a_failed_queue_pair_says_that_it_takes_no_more_and_leaves_the_rest<L: Kit>(
    bed: &Bed,
) -> Outcome {
    let (mut a, mut b, mut srq) = shared::<L>(bed, 4)?;
    L::share(&mut srq, b.inboxes(0..2))?;
    let failed = b.sharing(&srq, QpConfig::reliable())?;
    failed.connect(&failed.endpoint()?)?;
    failed.modify(QpState::Error, &none())?;
    bed.event(&bed.b, Event::Qp(failed.qpn(), QpEvent::LastReceive))?;
    b.quiet()?;
    a.send(0..2)?;
    b.gets(0..2)
}

#[apply(case)]
fn a_sharing_queue_pair_flushes_its_sends_after_the_first_fails<L: Kit>(bed: &Bed) -> Outcome {
    let (a, mut b, _srq) = shared::<L>(bed, 4)?;
    let readonly = a.pd.expose(1, Access::REMOTE_READ)?;
    b.post_all((0..3).map(|id| Request::write(b.data(b"x"), readonly.remote()).id(id)).collect())?;
    b.ends(0, Status::RemoteAccess)?;
    b.all_end(1..3, Status::Flushed)?;
    b.quiet()
}

#[apply(case)]
fn receives_that_a_destroyed_queue_pair_had_taken_come_back<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b, mut srq) = shared::<L>(bed, 4)?;
    for closes in [false, true, false] {
        let (mut near, far) =
            (a.another(QpConfig::reliable())?, b.sharing(&srq, QpConfig::reliable())?);
        join(&near, &far)?;
        L::share(&mut srq, b.inboxes(0..4))?;
        L::post_all(&mut near, a.messages(0..3))?;
        a.all_ok(0..3)?;
        a.send(3..4)?;
        a.ok(3)?;
        if closes {
            far.close(&mut b.cq)?
        } else {
            drop(far)
        }
        b.gets(3..4)?;
    }
    b.quiet()
}

#[apply(case)]
fn a_shared_queue_outlasts_its_handle_and_then_returns_its_buffers(bed: &Bed) -> Outcome {
    let (mut a, mut b, mut srq) = shared::<Safe>(bed, 4)?;
    let spare = b.spare_buffers();
    srq.post_all(b.inboxes(0..4))?;
    let refused = srq.close().unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InUse);
    drop(refused.handle);
    a.send(0..1)?;
    b.gets(0..1)?;
    b.qp = b.another(QpConfig::reliable())?;
    b.quiet()?;
    assert_eq!(b.spare_buffers(), spare);
    Ok(b.pd.create_srq::<Reliable>(1)?.close()?)
}

#[apply(case)]
fn datagrams_arrive_through_a_shared_queue<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = (datagrams::ready::<L>(bed, &bed.a)?, datagrams::ready::<L>(bed, &bed.b)?);
    let mut srq = Srq::new(&b.pd, 2.into())?;
    b.qp = b.sharing(&srq, QpConfig::datagram(QKEY))?;
    b.qp.activate()?;
    L::share(&mut srq, b.inboxes(0..1))?;
    let handle = datagrams::address(&a, &b.qp)?;
    a.post(Request::datagram(b"shared", handle.to(b.qp.qpn(), QKEY)))?;
    let got = b.ok(0)?;
    assert_eq!((got.source().qpn, &got.data[..]), (a.qp.qpn(), &b"shared"[..]));
    a.ok(0).map(drop)
}

#[apply(case)]
fn receives_that_a_queue_pair_had_taken_come_back_when_it_is_reset<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b, mut srq) = shared::<L>(bed, 4)?;
    for _ in 0..3 {
        L::share(&mut srq, b.inboxes(0..4))?;
        a.send(0..4)?;
        a.all_ok(0..4)?;
        b.gets(0..1)?;
        a.qp.reset(&mut a.cq)?;
        b.qp.reset(&mut b.cq)?;
        join(&a.qp, &b.qp)?;
    }
    b.quiet()
}

#[apply(case)]
fn shared_batches_around_a_doorbells_limit_offer_each_receive_once<L: Kit>(bed: &Bed) -> Outcome {
    let plan = Plan::of(QpConfig::reliable().depth(513)).cq(2000).buffers(513, 24);
    let (mut a, mut b) = plan.ends::<L>(bed)?;
    let mut srq = Srq::new(&b.pd, 513.into())?;
    b.qp = b.sharing(&srq, QpConfig::reliable())?;
    join(&a.qp, &b.qp)?;
    for count in [255, 256, 257, 513] {
        L::share(&mut srq, b.inboxes(0..count))?;
        a.send(0..count)?;
        a.all_ok(0..count)?;
        b.gets(0..count)?;
    }
    a.send(0..1)?;
    b.quiet()
}
