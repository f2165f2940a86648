//! Polling for several completions at once.

use crate::harness::prelude::*;

/// Polls in batches of `N` until `count` completions have come, and returns their ids and statuses.
fn gather<const N: usize, L: Kit>(end: &mut End<L>, count: usize) -> Outcome<Vec<(u64, Status)>> {
    let (mut all, mut batch) = (Vec::new(), Completions::<N, L>::new());
    while all.len() < count {
        let poll = || end.cq.poll_into(&mut batch).map(|added| (added != 0).then_some(added));
        assert_eq!(poll_for(end.pd.device(), PATIENCE, poll)?, Some(batch.len()), "after {all:?}");
        all.extend(batch.drain().map(|it| end.finish(it)).map(|done| (done.id(), done.status())));
    }
    Ok(all)
}

fn successes(ids: impl Iterator<Item = u64>) -> Vec<(u64, Status)> {
    ids.map(|id| (id, Status::Success)).collect()
}

#[apply(case)]
fn runs_of_sends_come_in_order_wherever_the_rings_wrap<L: Kit>(bed: &Bed) -> Outcome {
    let plan = Plan::of(QpConfig::reliable().send_depth(12).recv_depth(0)).cq(15);
    let (mut a, b) = plan.connect::<L>(bed)?;
    let target = b.pd.expose(1, Access::REMOTE_WRITE)?;
    for round in 0..24 {
        let ids = 100 * round..100 * round + 1 + (5 * round + 11) % 12;
        let write = |id| Request::write(a.data(b"x"), target.remote()).id(id);
        a.post_apart(ids.clone().map(write).collect())?;
        assert_eq!(gather::<5, L>(&mut a, ids.clone().count())?, successes(ids));
    }
    a.quiet()
}

#[apply(case)]
fn a_batch_takes_receives_silent_sends_and_other_queue_pairs<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    let (mut other, far) = (a.another(QpConfig::reliable())?, b.another(QpConfig::reliable())?);
    join(&other, &far)?;
    let target = b.pd.expose(1, Access::REMOTE_WRITE)?;
    a.recv(200..204)?;
    for id in 0..12 {
        let write = |id| Request::write(a.data(b"x"), target.remote()).id(id);
        let (own, others) = (write(id).signaled(id % 4 != 1), write(100 + id));
        a.post(own)?;
        if id % 3 == 0 {
            L::post(&mut other, others)?;
            b.send(200 + id / 3..201 + id / 3)?;
        }
    }
    let own = (0..12).filter(|id| L::IS_SAFE || id % 4 != 1);
    let expected = successes(own.chain((100..112).step_by(3)).chain(200..204));
    let mut all = gather::<16, L>(&mut a, expected.len())?;
    // Each queue's own order is kept.
    all.sort_by_key(|(id, _)| id / 100);
    assert_eq!(all, expected);
    a.quiet()
}

#[apply(case)]
fn a_failure_ends_a_run_and_the_rest_are_flushed<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, b) = bed.pair::<L>()?;
    let target = b.pd.expose(1, Access::REMOTE_WRITE)?;
    let write = |id| Request::write(a.data(&[0; 2][..1 + usize::from(id == 5)]), target.remote());
    a.post_all((0..9).map(|id| write(id).id(id)).collect())?;
    let failed = (5..9).zip([Status::RemoteAccess].into_iter().chain([Status::Flushed; 3]));
    assert_eq!(gather::<4, L>(&mut a, 9)?, [successes(0..5), failed.collect()].concat());
    a.quiet()
}

#[apply(case)]
fn a_batch_keeps_what_it_holds_and_a_full_one_takes_nothing(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let mut batch = Completions::<3>::new();
    b.recv(0..4)?;
    for (ids, added) in [(0..2, 2), (2..4, 1)] {
        a.send(ids.clone())?;
        a.all_ok(ids)?;
        let wanted = batch.len() + added;
        let poll = || b.cq.poll_into(&mut batch).map(|_| (batch.len() == wanted).then_some(()));
        assert!(poll_for(&bed.b, PATIENCE, poll)?.is_some());
    }
    assert_eq!((batch.is_full(), b.cq.poll_into(&mut batch)?), (true, 0));
    assert!(batch.iter().map(|completion| completion.id()).eq(0..3));
    let spare = b.spare_buffers();
    batch.clear();
    assert_eq!(b.spare_buffers(), spare + 3);
    b.gets(3..4)
}
