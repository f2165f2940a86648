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
    assert_eq!(refused.error, Error::InUse("completion queue"));
    a.cq = refused.handle;
    let refused = a.pd.close().unwrap_err();
    assert_eq!(refused.error, Error::InUse("protection domain"));
    a.pd = refused.handle;
    let refused = a.qp.close(&mut bed.a.create_cq(1)?).unwrap_err();
    assert!(matches!(refused.error, Error::Invalid(_)), "{refused}");
    a.qp = refused.handle;
    assert_eq!(bed.a.clone().close().unwrap_err().error, Error::InUse("device"));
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
