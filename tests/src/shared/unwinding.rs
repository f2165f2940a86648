//! A caller's closure that panics in the middle of a verb.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crate::harness::prelude::*;

/// Drains a queue pair into a closure that keeps the first `count` completions, and then panics.
fn interrupted_drain(end: &mut End<Safe>, count: usize) -> Vec<Completion> {
    let mut kept = Vec::new();
    let each = |completion| {
        kept.push(completion);
        if kept.len() == count {
            resume_unwind(Box::new(()));
        }
    };
    catch_unwind(AssertUnwindSafe(|| end.qp.drain(&mut end.cq, each))).unwrap_err();
    kept
}

/// Otherwise the card would take the old receives again, whose buffers the program has by then.
#[apply(case)]
fn a_drain_that_unwinds_still_empties_the_queue_pair(bed: &Bed) -> Outcome {
    for count in 1..=5 {
        let (mut a, mut b) = bed.pair::<Safe>()?;
        let spare = b.spare_buffers();
        b.recv(0..4)?;
        b.send(4..5)?;
        a.send(0..2)?;
        a.all_ok(0..2)?;
        let kept = interrupted_drain(&mut b, count);
        let contents = || Vec::from_iter(kept.iter().map(|done| done.data().to_vec()));
        let before = contents();
        b.quiet()?;
        assert_eq!(b.spare_buffers(), spare - count);

        a.qp.reset(&mut a.cq)?;
        join(&a.qp, &b.qp)?;
        a.talks_to(&mut b, 10..14)?;
        assert_eq!(contents(), before);
    }
    Ok(())
}

/// Otherwise an old entry would end the next receive in that slot, while the card still has it.
#[apply(case)]
fn a_drain_that_unwinds_leaves_no_entry_for_a_shared_receive(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::reliable().ends::<Safe>(bed)?;
    let mut srq = b.pd.create_srq(2)?;
    b.qp = b.sharing(&srq, QpConfig::reliable())?;
    join(&a.qp, &b.qp)?;
    srq.post_all(b.inboxes(0..2))?;
    a.send(0..2)?;
    a.all_ok(0..2)?;
    interrupted_drain(&mut b, 1);
    srq.post_all(b.inboxes(2..4))?;
    b.quiet()
}
