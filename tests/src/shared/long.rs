//! Tests that take tens of thousands of requests, or thousands of objects.

use crate::harness::prelude::*;

const PAST_16_BITS: u64 = 66_000;

#[apply(case)]
fn the_smallest_rings_carry_more_than_65536_messages<L: Kit>(bed: &Bed) -> Outcome {
    let plan = Plan::of(QpConfig::reliable().depth(1)).cq(2).buffers(1, 24);
    let (mut a, mut b) = plan.connect::<L>(bed)?;
    (0..PAST_16_BITS).try_for_each(|id| a.talks_to(&mut b, id..id + 1))
}

/// Two sends go first, so that one group of four has its tail at 65,534.
#[apply(case)]
fn one_completion_frees_exactly_four_sends_across_the_16_bit_wrap<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) =
        Plan::of(QpConfig::reliable().depth(4)).cq(8).buffers(4, 24).connect::<L>(bed)?;
    a.talks_to(&mut b, 0..2)?;
    for first in (2..PAST_16_BITS).step_by(4) {
        let (ids, last) = (first..first + 4, first + 3);
        b.recv(ids.clone())?;
        a.post_all(ids.clone().map(|id| a.message(id).signaled(id == last)).collect())?;
        assert_eq!(a.qp.send_room(), 0);
        a.all_ok(if L::IS_SAFE { first } else { last }..last + 1)?;
        assert_eq!(a.qp.send_room(), 4);
        b.gets(ids)?;
    }
    Ok(())
}

/// The two queue pairs complete on queues of their own, which are polled in the other order.
#[apply(case)]
fn a_shared_queue_takes_more_than_65536_receives_back_out_of_order(bed: &Bed) -> Outcome {
    let ((mut a, mut b), (mut c, mut d)) = (bed.pair::<Safe>()?, bed.pair::<Safe>()?);
    let mut srq: Srq = b.pd.create_srq(15)?;
    let config = QpConfig::reliable().port(bed.port);
    b.qp = b.sharing(&srq, config)?;
    d.qp = b.pd.create_qp_with_srq(&d.cq, &d.cq, &srq, config)?;
    (a.qp, c.qp) = (a.another(config)?, c.another(config)?);
    join(&a.qp, &b.qp)?;
    join(&c.qp, &d.qp)?;
    for first in (0..PAST_16_BITS).step_by(15) {
        let (middle, end) = (first + 1 + first % 13, first + 15);
        srq.post_all(b.inboxes(first..end))?;
        a.send(first..middle)?;
        a.all_ok(first..middle)?;
        c.send(middle..end)?;
        c.all_ok(middle..end)?;
        d.gets(middle..end)?;
        b.gets(first..middle)?;
    }
    Ok(())
}

#[apply(case)]
fn one_completion_queue_serves_thousands_of_queue_pairs<L: Kit>(bed: &Bed) -> Outcome {
    const COUNT: u32 = 2000;
    let config = QpConfig::reliable().depth(1);
    let plan = Plan::of(config).cq(2 * COUNT + 2).buffers(COUNT as usize, 24);
    let (mut a, mut b) = plan.ends::<L>(bed)?;
    let mut pairs = Vec::new();
    for id in 0..COUNT.into() {
        let (near, mut far) = (a.another(config)?, b.another(config)?);
        join(&near, &far)?;
        L::receive(&mut far, b.inboxes(id..id + 1))?;
        pairs.push((near, far));
    }
    for (id, (near, _)) in (0..).zip(&mut pairs) {
        L::post(near, a.message(id))?;
    }
    let mut seen = vec![[0; 2]; pairs.len()];
    for _ in 0..COUNT {
        let (sent, got) = (a.next()?, b.next()?);
        sent.check()?;
        assert_eq!(sent.qpn(), pairs[sent.id() as usize].0.qpn());
        assert_eq!(got.qpn(), pairs[got.id() as usize].1.qpn());
        assert_eq!(got.data, pattern(got.id(), 24));
        seen[sent.id() as usize][0] += 1;
        seen[got.id() as usize][1] += 1;
    }
    assert!(seen.iter().all(|&counts| counts == [1, 1]));
    Ok(())
}

#[apply(case)]
fn an_xrc_shared_queue_takes_more_than_65536_receives(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::xrc()).ends::<Safe>(bed)?;
    let domain = bed.b.create_xrc_domain()?;
    let receiver = domain.create_receiver(QpConfig::xrc().port(bed.port))?;
    let mut srq = b.pd.create_xrc_srq(&domain, &b.cq, 15)?;
    join(&a.qp, &receiver)?;
    for ids in (0..PAST_16_BITS).step_by(15).map(|first| first..first + 15) {
        srq.post_all(b.inboxes(ids.clone()))?;
        a.post_all(ids.clone().map(|id| a.message(id).via(srq.number())).collect())?;
        a.all_ok(ids.clone())?;
        b.gets(ids)?;
    }
    Ok(())
}
