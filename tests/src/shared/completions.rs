//! Completion queues: room, sharing, resizing and overrun.

use crate::harness::prelude::*;

#[apply(case)]
fn sends_and_receives_may_complete_on_different_queues<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<L>(bed)?;
    let mut receives = Cq::<L>::new(&bed.a, 16.into())?;
    a.qp = a.pd.create_qp(&a.cq, &receives, QpConfig::reliable().port(bed.port))?;
    join(&a.qp, &b.qp)?;
    a.recv(7..8)?;
    b.send(7..8)?;
    b.ok(7)?;
    a.talks_to(&mut b, 0..2)?;
    assert_eq!(receives.wait(PATIENCE)?.as_ref().id(), 7);
    assert_eq!(a.qp.reset(&mut a.cq).unwrap_err().kind(), ErrorKind::InvalidInput);
    Ok(a.qp.reset((&mut a.cq, &mut receives))?)
}

#[apply(case)]
fn a_safe_queue_refuses_queue_pairs_that_could_overrun_it(bed: &Bed) -> Outcome {
    let (pd, mut cq) = (bed.a.create_pd()?, bed.a.create_cq(20)?);
    let capacity = cq.capacity();
    assert!(capacity >= 20);
    let of = |sends, receives| QpConfig::reliable().send_depth(sends).recv_depth(receives);
    let first = pd.create_qp(&cq, &cq, of(capacity - 8, 4))?;
    assert_matches!(
        pd.create_qp(&cq, &cq, of(3, 2)),
        Err(Error::NoRoom { needed: 5, free: 4, .. })
    );
    let second = pd.create_qp(&cq, &cq, of(2, 2))?;
    first.close(&mut cq)?;
    drop(second);
    pd.create_qp(&cq, &cq, of(capacity - 1, 1))?;
    Ok(())
}

#[apply(case)]
fn a_queue_holds_as_many_completions_as_it_says<L: Kit>(bed: &Bed) -> Outcome {
    let capacity = Cq::<L>::new(&bed.b, 9.into())?.capacity();
    let mut a = Plan::of(QpConfig::reliable().depth(capacity))
        .cq(2 * capacity)
        .buffers(capacity as usize, 24)
        .end::<L>(bed, &bed.a)?;
    let config = QpConfig::reliable().send_depth(0).recv_depth(capacity);
    let mut b = Plan::of(config).cq(9).buffers(capacity as usize, 24).end::<L>(bed, &bed.b)?;
    join(&a.qp, &b.qp)?;
    for _ in 0..3 {
        a.talks_to(&mut b, 0..capacity.into())?;
    }
    Ok(())
}

#[apply(case)]
fn a_capacity_out_of_range_is_refused_with_the_limit(bed: &Bed) -> Outcome {
    let (what, most) = (Quantity::CqCapacity, bed.a.info().limits.cq_capacity);
    assert_eq!(bed.a.create_cq(most + 1).err(), Some(too_large(what, most)));
    assert_matches!(
        bed.a.create_cq(0),
        Err(Error::TooSmall { what: Quantity::CqCapacity, asked: 0, limit: 1, .. })
    );
    let mut cq = bed.a.create_cq(1)?;
    cq.resize(2)?;
    assert_eq!(cq.resize(most + 1), Err(too_large(what, most)));
    Ok(())
}

/// Each round leaves the ring at another place, with a different number of entries waiting.
#[apply(case)]
fn a_resize_keeps_what_is_waiting_wherever_the_ring_stands<L: Kit>(bed: &Bed) -> Outcome {
    let plan = Plan::of(QpConfig::reliable().send_depth(0).recv_depth(7)).cq(7);
    let (mut a, mut b) = (Plan::reliable().end::<L>(bed, &bed.a)?, plan.end::<L>(bed, &bed.b)?);
    join(&a.qp, &b.qp)?;
    for round in 0..48 {
        let (waiting, capacity) = (round % 8, [20, 7, 130, 15, 7][round as usize % 5]);
        b.recv(0..waiting)?;
        a.send(0..waiting)?;
        a.all_ok(0..waiting)?;
        b.cq.resize(capacity)?;
        assert!(b.cq.capacity() >= capacity);
        b.gets(0..waiting)?;
        a.talks_to(&mut b, 10..11 + round % 3)?;
    }
    b.quiet()
}

#[apply(case)]
fn a_resize_under_traffic_loses_nothing<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().buffers(32, 4096).connect::<L>(bed)?;
    for capacity in [300, 32, 64, 1000, 32, 33] {
        // The sends are being retried, so they land while the queues change.
        a.send(0..16)?;
        b.recv(0..8)?;
        b.cq.resize(capacity)?;
        b.recv(8..16)?;
        a.cq.resize(capacity)?;
        a.all_ok(0..16)?;
        b.gets(0..16)?;
    }
    Ok(())
}

#[apply(case)]
fn a_resize_below_what_is_waiting_is_refused<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    b.cq.resize(40)?;
    b.recv(0..9)?;
    a.send(0..9)?;
    a.all_ok(0..9)?;
    b.gets(0..1)?;
    // A safe queue also keeps the room that its queue pair has reserved.
    let least = if L::IS_SAFE { 32 } else { 8 };
    assert_matches!(
        b.cq.resize(4),
        Err(Error::TooSmall { what: Quantity::CqCapacity, asked: 4, limit, .. }) if limit == least
    );
    b.gets(1..9)
}

#[apply(case)]
fn events_go_on_after_a_resize(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    for capacity in [300, 40, 100, 40, 300] {
        b.cq.resize(capacity)?;
        b.cq.take_event()?;
        b.cq.arm(Notify::Any)?;
        a.talks_to(&mut b, 0..1)?;
        b.cq.wait_for_event(PATIENCE)?;
    }
    Ok(())
}

#[apply(case)]
fn an_overrun_raises_an_event_and_overwrites_nothing(bed: &Bed) -> Outcome {
    let capacity = bed.a.create_raw_cq(32)?.capacity();
    // A ring may have room for twice its capacity, rounded up, and for 127 entries at least.
    let depth = 4 * capacity + 4;
    let plan = Plan::of(QpConfig::reliable().depth(depth)).cq(32).buffers(depth as usize, 8);
    let (mut a, b) = plan.connect::<Raw>(bed)?;
    let target = b.pd.expose(1, Access::REMOTE_WRITE)?;
    let write = |id| Request::write(a.data(b"x"), target.remote()).id(id);
    a.post_apart((0..depth.into()).map(write).collect())?;
    bed.event(&bed.a, Event::CqError(a.cq.number()))?;
    a.all_ok(0..capacity.into())?;
    a.qp.close(&mut a.cq)?;
    Ok(a.cq.close()?)
}
