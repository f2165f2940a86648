//! Safe code that tries to make a card reach memory that is not its own.

use std::mem;

use bareverbs_model::Fabric;

use crate::harness::prelude::*;

/// Both cards give their first objects the same numbers and keys, so only the verbs can tell.
#[apply(case)]
fn the_objects_of_two_devices_do_not_mix(lab: &Lab) -> Outcome {
    lab.apart(|lab| {
        let (mut a, mut b) = lab.pair::<Safe>()?;
        let (config, mut srq) = (QpConfig::reliable(), b.pd.create_srq(1)?);
        let refusals = [
            a.pd.create_qp(&b.cq, &a.cq, config).map(drop),
            a.pd.create_qp(&a.cq, &b.cq, config).map(drop),
            a.sharing(&srq, config).map(drop),
            a.qp.reset(&mut b.cq),
            a.post(b.message(0)).map_err(Error::from),
            a.qp.post_recvs(b.inboxes(0..1)).map_err(Error::from),
            srq.post_all(a.inboxes(0..1)).map_err(Error::from),
        ];
        assert!(refusals.iter().all(|it| matches!(it, Err(Error::Invalid(_)))), "{refusals:?}");
        a.talks_to(&mut b, 0..1)
    })
}

#[apply(case)]
fn a_forgotten_queue_pair_keeps_all_that_the_card_may_touch(lab: &Lab) -> Outcome {
    // The lab's own cards must not leak.
    let card = Fabric::new().add(lab.row.card)?;
    let device = Device::open_with(card.host()?, &Profile::small())?;
    device.wait_until_active(1, PATIENCE)?;
    let end = || -> Result<_> {
        let (pd, cq) = (device.create_pd()?, device.create_cq(32)?);
        Ok((pd.create_qp(&cq, &cq, QpConfig::reliable())?, pd.create_pool(1, 64)?, cq))
    };
    let ((mut kept, mut pool, mut cq), mut lost) = (end()?, end()?);
    join(&kept, &lost.0)?;
    lost.0.post_recv(0, lost.1.take()?)?;
    mem::forget(lost.0);
    drop((lost.1, lost.2));

    kept.post_send(Request::send(pool.take()?))?;
    cq.wait(PATIENCE)?.check()?;
    assert_eq!(card.take_violations(), []);
    drop((kept, pool, cq));
    assert_eq!(device.close().unwrap_err().error.kind(), ErrorKind::InUse);
    Ok(())
}
