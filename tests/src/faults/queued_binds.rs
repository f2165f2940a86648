//! Windows whose binds wait in a queue.

use crate::harness::prelude::*;

#[apply(case)]
fn a_window_of_type_2_serves_no_new_queue_pair_while_another_has_its_bind(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<Safe>()?;
    let (window, memory) = (b.pd.create_window(WindowKind::Type2)?, b.pd.expose(8, Access::BIND)?);
    let bind = || memory.span(0, 8).map(|span| Request::bind(&window, span, Access::REMOTE_WRITE));
    b.post(bind()?)?;
    b.ok(0)?;
    let (old, config) = (window.remote(), QpConfig::reliable().port(lab.port));

    // This bind waits behind a send that has no receive.
    let (mut near, mut far) = lab.pair::<Safe>()?;
    far.qp = b.pd.create_qp(&far.cq, &far.cq, config)?;
    near.qp.reset(&mut near.cq)?;
    join(&near.qp, &far.qp)?;
    far.post(Request::send(Gather::none()))?;
    far.post(bind()?)?;

    // The next queue pair would get the same number.
    drop(b.qp);
    b.qp = b.pd.create_qp(&b.cq, &b.cq, config)?;
    a.qp.reset(&mut a.cq)?;
    join(&a.qp, &b.qp)?;
    assert_eq!(b.qp.post_send(bind()?).unwrap_err().error.kind(), ErrorKind::InUse);
    a.post(Request::write(a.data(&[1; 8]), old))?;
    a.ends(0, Status::RemoteAccess)?;
    assert_eq!(contents(&memory), [0; 8]);

    far.qp.reset(&mut far.cq)?;
    a.qp.reset(&mut a.cq)?;
    b.qp.reset(&mut b.cq)?;
    join(&a.qp, &b.qp)?;
    b.post(bind()?)?;
    b.ok(0)?;
    a.post(Request::write(a.data(&[1; 8]), window.remote()))?;
    a.ok(0).map(drop)
}
