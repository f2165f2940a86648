//! Dropping and closing handles that others depend on.

use std::any::Any;

use crate::harness::prelude::*;

/// Software cards check afterwards that nothing was freed too early, twice or never.
#[apply(case)]
fn handles_with_requests_outstanding_may_be_dropped_in_any_order(bed: &Bed) -> Outcome {
    const HANDLES: usize = 6;
    let mut b = Plan::reliable().end::<Safe>(bed, &bed.b)?;
    // Each start and direction, so that every handle goes both before and after every other.
    for order in 0..2 * HANDLES {
        let (pd, cq) = (bed.a.create_pd()?, bed.a.create_cq(32)?);
        let (mut pool, memory) = (pd.create_pool(4, 24)?, pd.expose(8, Access::REMOTE)?);
        let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable().port(bed.port))?;
        b.qp.reset(&mut b.cq)?;
        join(&qp, &b.qp)?;
        qp.post_recvs([(0, pool.take()?), (1, pool.take()?)])?;
        qp.post_send(Request::send(pool.take()?))?;
        b.send(0..1)?;
        b.ok(0)?;

        let buf = pool.take_with(b"outlives")?;
        let (send, recv, control) = qp.split();
        let mut handles: [Box<dyn Any>; HANDLES] = [
            Box::new(pd),
            Box::new(send),
            Box::new(cq),
            Box::new(pool),
            Box::new((recv, control)),
            Box::new(memory),
        ];
        handles.rotate_left(order % HANDLES);
        if order >= HANDLES {
            handles.reverse();
        }
        drop(handles);
        assert_eq!(&buf[..], b"outlives");
    }
    Ok(())
}

#[apply(case)]
fn what_a_dropped_domain_created_goes_on_working<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    a.pd = bed.a.create_pd()?;
    a.talks_to(&mut b, 0..2)
}

#[apply(case)]
fn a_close_that_is_refused_hands_back_a_handle_that_works(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let refused = a.cq.close().unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InUse);
    a.cq = refused.handle;
    let refused = a.pd.close().unwrap_err();
    assert_eq!(refused.error.kind(), ErrorKind::InUse);
    a.pd = refused.handle;
    let refused = a.qp.close(&mut bed.a.create_cq(1)?).unwrap_err();
    assert!(matches!(refused.error, Error::Invalid(_)), "{refused}");
    a.qp = refused.handle;
    assert_eq!(bed.a.clone().close().unwrap_err().error.kind(), ErrorKind::InUse);
    a.talks_to(&mut b, 0..1)
}

#[apply(case)]
fn handles_close_once_their_users_have(bed: &Bed) -> Outcome {
    let (pd, mut cq) = (bed.a.create_pd()?, bed.a.create_cq(64)?);
    let (closed, dropped) = (
        pd.create_qp(&cq, &cq, QpConfig::reliable())?,
        pd.create_qp(&cq, &cq, QpConfig::reliable())?,
    );
    pd.expose(1, Access::REMOTE_READ)?.close()?;
    pd.allocate(1, Access::empty())?.close()?;
    closed.close(&mut cq)?;
    drop(dropped);
    cq.close()?;
    Ok(pd.close()?)
}

#[apply(case)]
fn queue_pairs_are_freed_though_nobody_polls(bed: &Bed) -> Outcome {
    let (pd, mut cq, unused) = (bed.a.create_pd()?, bed.a.create_cq(32)?, bed.a.create_cq(1)?);
    for _ in 0..40 {
        drop(pd.create_qp(&cq, &unused, QpConfig::reliable().recv_depth(0))?);
        assert!(cq.poll()?.is_none());
    }
    Ok(pd.close()?)
}

#[apply(case)]
fn shared_receives_come_back_whatever_became_of_their_completion_queue(bed: &Bed) -> Outcome {
    let (mut a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let (mut srq, spare, mut kept) = (b.pd.create_srq(2)?, b.spare_buffers(), Vec::new());
    for drops_cq in [true, false, true, false] {
        let cq = bed.b.create_cq(32)?;
        let qp = b.pd.create_qp_with_srq(&cq, &cq, &srq, QpConfig::reliable().port(bed.port))?;
        a.qp.reset(&mut a.cq)?;
        join(&a.qp, &qp)?;
        srq.post_all(b.inboxes(0..2))?;
        a.send(0..2)?;
        a.all_ok(0..2)?;
        kept.extend(Some(cq).filter(|_| !drops_cq));
        drop(qp);
        assert_eq!(b.spare_buffers(), spare);
    }
    Ok(())
}

#[apply(case)]
fn a_queue_pair_may_be_dropped_while_its_neighbour_is_drained(bed: &Bed) -> Outcome {
    let (mut a, _b) = bed.pair::<Safe>()?;
    let (spare, mut other) = (a.spare_buffers(), a.another(QpConfig::reliable())?);
    other.post_recvs(a.inboxes(0..2))?;
    a.recv(2..4)?;
    let mut other = Some(other);
    assert_eq!(a.qp.drain(&mut a.cq, |_| other = None)?.flushed, 2);
    assert_eq!(a.spare_buffers(), spare);
    Ok(())
}

#[apply(case)]
fn queue_pairs_come_and_go_on_one_thread_while_another_polls(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().connect::<Safe>(bed)?;
    let (pd, cq, port) = (b.pd.clone(), b.cq.handle(), bed.port);
    let dropper = std::thread::spawn(move || {
        let mut pool = pd.create_pool(1, 8)?;
        for _ in 0..50 {
            let mut qp = pd.create_qp(&cq, &cq, QpConfig::reliable().port(port))?;
            qp.post_recv(0, pool.take()?)?;
        }
        pool.take().map(drop)
    });
    while !dropper.is_finished() {
        a.talks_to(&mut b, 0..4)?;
    }
    dropper.join().unwrap()?;
    a.talks_to(&mut b, 0..4)
}

#[apply(case)]
fn a_shared_queue_keeps_its_depth_when_clients_go_in_mid_message(bed: &Bed) -> Outcome {
    const SIZE: usize = 4 << 20;
    let (mut a, mut b) = Plan::reliable().buffers(1, SIZE).ends::<Safe>(bed)?;
    let (mut srq, mut pool) = (b.pd.create_srq(2)?, b.pd.create_pool(2, SIZE)?);
    // It lives throughout, and might hold a receive for all that the shared queue can tell.
    let bystander = b.sharing(&srq, QpConfig::reliable())?;
    bystander.connect(&bystander.endpoint()?)?;
    let mut source = a.pd.create_pool(1, SIZE)?;
    for ending in 0..3 {
        let mut far = b.sharing(&srq, QpConfig::reliable())?;
        join(&a.qp, &far)?;
        while let Ok(buf) = pool.take() {
            srq.post(0, buf)?;
        }
        a.post(Request::send(source.take()?))?;
        bed.a.clock().pause(Duration::from_millis(5));
        a.qp.reset(&mut a.cq)?;
        bed.a.clock().pause(MOMENT);
        match ending {
            0 => drop(far),
            1 => far.close(&mut b.cq)?,
            _ => assert_eq!(far.drain(&mut b.cq, drop)?.cause, None),
        }
    }
    while let Ok(buf) = pool.take() {
        srq.post(0, buf)?;
    }
    let far = b.sharing(&srq, QpConfig::reliable())?;
    join(&a.qp, &far)?;
    a.post_all((0..2).map(|id| Request::send(Gather::none()).id(id)).collect())?;
    a.all_ok(0..2)
}

#[apply(case)]
fn unsignalled_sends_from_a_small_pool_give_their_buffers_back(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<Safe>()?;
    let (mut pool, target) = (a.pd.create_pool(4, 8)?, b.pd.expose(8, Access::REMOTE_WRITE)?);
    for id in 0..4 {
        a.post(Request::write(pool.take()?, target.remote()).id(id).signaled(false))?;
    }
    a.all_ok(0..4)?;

    // With buffers to spare the queue cannot know that no more will follow.
    a.post(Request::write(pool.take()?, target.remote()).signaled(false))?;
    let error = a.cq.wait(MOMENT).unwrap_err();
    assert!(
        matches!(error, Error::Timeout { what, .. } if what.contains("unsignalled")),
        "{error}"
    );
    Ok(())
}
