//! What failed QPs do to their CQ on a card that leaves flushing to software: later posts reach no
//! card, and each failure takes a CQE that no request pays for.

use std::sync::{Arc, Mutex};

use bareverbs::hal::Interrupt;
use bareverbs_model::{Fault, When};

use super::flushing::failed;
use crate::cards::Row;
use crate::harness::prelude::*;

fn no_queues() -> QpConfig {
    QpConfig::reliable().depth(0)
}

fn with_msix(lab: &Lab, body: impl FnOnce(&Lab) -> Outcome) -> Outcome {
    Lab::run(Row { host: lab.row.host.interrupt(Interrupt::MsiX), ..lab.row }, body)
}

#[apply(case)]
fn a_post_to_a_failed_qp_interrupts_once_for_each_arming<L: Kit>(lab: &Lab) -> Outcome {
    with_msix(lab, |lab| {
        let (mut a, watch) = (failed::<L>(lab)?, &lab.watches[0]);
        // There are enough to pass the end of each ring.
        for id in (0..400).step_by(2) {
            a.cq.arm(if id % 8 < 4 { Notify::Any } else { Notify::Solicited })?;
            while watch.takes_interrupt() {}
            for id in id..id + 2 {
                if id % 4 < 2 {
                    a.send(id..id + 1)?
                } else {
                    a.recv(id..id + 1)?
                }
                assert_eq!(watch.takes_interrupt(), id % 2 == 0, "request {id}");
            }
            assert!(a.cq.take_event()? && !a.cq.take_event()?);
            a.all_end(id..id + 2, Status::Flushed)?;
        }
        Ok(())
    })
}

#[apply(case)]
fn a_post_to_a_qp_that_has_failed_and_been_reset_raises_no_event(lab: &Lab) -> Outcome {
    let mut a = failed::<Safe>(lab)?;
    a.qp.reset(&mut a.cq)?;
    a.qp.init()?;
    a.cq.arm(Notify::Any)?;
    a.recv(0..1)?;
    assert!(matches!(a.cq.wait_for_event(MOMENT), Err(Error::Timeout { .. })));
    Ok(())
}

fn idle_qps<L: Kit>(end: &End<L>, count: usize) -> Result<Vec<QueuePair<Reliable, L>>> {
    (0..count).map(|_| end.another(no_queues())).collect()
}

fn fail_all<L: Kit>(qps: &[QueuePair<Reliable, L>]) -> Result<()> {
    qps.iter().try_for_each(|qp| qp.modify(QpState::Error, &none()))
}

/// A connection whose far CQ has 16 entries, and a healthy QP that can fill it.
fn small<L: Kit>(lab: &Lab) -> Result<(End<L>, End<L>)> {
    let a = Plan::reliable().end(lab, &lab.a)?;
    let b = Plan::of(no_queues().recv_depth(16)).cq(16).end(lab, &lab.b)?;
    join(&a.qp, &b.qp).map(|()| (a, b))
}

/// Has the messages `ids` wait in the far CQ.
fn fill<L: Kit>(a: &mut End<L>, b: &mut End<L>, ids: std::ops::Range<u64>) -> Outcome {
    b.recv(ids.clone())?;
    a.send(ids.clone())?;
    a.all_ok(ids)
}

#[apply(case)]
fn three_hundred_idle_qps_that_fail_on_a_small_cq_harm_no_other<L: Kit>(lab: &Lab) -> Outcome {
    let (mut a, mut b) = small::<L>(lab)?;
    fill(&mut a, &mut b, 0..8)?;
    b.cq.arm(Notify::Any)?;
    let idle = idle_qps(&b, 300)?;
    fail_all(&idle)?;
    fill(&mut a, &mut b, 8..16)?;
    b.gets(0..16)?;
    b.quiet()?;
    assert_eq!(lab.count(&lab.b, Event::CqError(b.cq.number()))?, 0);
    a.talks_to(&mut b, 0..16)
}

#[apply(case)]
fn qps_that_fail_as_they_are_created_fit_a_cq_that_nobody_polls(lab: &Lab) -> Outcome {
    let (mut a, mut b) = small::<Raw>(lab)?;
    fill(&mut a, &mut b, 0..16)?;
    let mut idle = Vec::new();
    for _ in 0..300 {
        idle.push(b.another(no_queues())?);
        fail_all(&idle[idle.len() - 1..])?;
    }
    b.gets(0..16)?;
    a.talks_to(&mut b, 0..16)
}

#[apply(case)]
fn a_resize_counts_only_completions_and_keeps_room_for_failures<L: Kit>(lab: &Lab) -> Outcome {
    let (mut a, mut b) = small::<L>(lab)?;
    b.cq.resize(2000)?;
    let idle = idle_qps(&b, 300)?;
    fail_all(&idle[..150])?;
    fill(&mut a, &mut b, 0..16)?;
    b.cq.resize(16)?;
    fail_all(&idle[150..])?;
    b.gets(0..16)?;
    a.talks_to(&mut b, 0..16)
}

#[apply(case)]
fn a_qp_may_be_created_inside_a_drain_that_holds_its_cq(lab: &Lab) -> Outcome {
    let (_a, mut b) = small::<Safe>(lab)?;
    let (pd, cq, mut idle) = (b.pd.clone(), b.cq.handle(), Vec::new());
    for _ in 0..100 {
        b.recv(0..1)?;
        b.qp.drain(&mut b.cq, |_| idle.push(pd.create_qp(&cq, &cq, no_queues()).unwrap()))?;
        b.qp.init()?;
    }
    fail_all(&idle)?;
    b.quiet()
}

#[apply(case)]
fn a_cq_that_cannot_grow_refuses_the_qp_by_that_cause_and_grows_later(lab: &Lab) -> Outcome {
    let (mut a, mut b) = small::<Raw>(lab)?;
    const RESIZE_CQ: u16 = 0x800c;
    let refusal = Fault::CommandStatus { opcode: Some(RESIZE_CQ), status: 3 };
    lab.cards[1].inject(refusal, When::Always);
    let mut idle = idle_qps(&b, 31)?;
    match b.another(no_queues()) {
        Ok(_) => assert_eq!(lab.cards[1].faults_fired(), 0),
        Err(error) => assert_matches!(error, Error::Command { name: "RESIZE_CQ", status: 3, .. }),
    }
    lab.cards[1].clear_faults();
    idle.extend(idle_qps(&b, 100)?);
    fail_all(&idle)?;
    a.talks_to(&mut b, 0..16)
}

/// It polls, as an interrupt handler does, at each step of the calls that make its CQ grow.
#[apply(case)]
fn a_poll_that_meets_the_growth_of_its_cq_does_not_wait_and_is_woken_afterwards(
    lab: &Lab,
) -> Outcome {
    let (mut a, mut b) = small::<Safe>(lab)?;
    b.recv(0..16)?;
    let End { cq, pd, qp: _qp, .. } = b;
    let (handle, cq, mut idle) = (cq.handle(), Arc::new(Mutex::new(cq)), Vec::new());
    for id in 0..70 {
        cq.lock().unwrap().arm(Notify::Any)?;
        let interrupted = cq.clone();
        let handler = move |_| assert!(interrupted.lock().unwrap().poll().unwrap().is_none());
        idle.push(lab.watches[1].meddle(handler, || pd.create_qp(&handle, &handle, no_queues()))?);
        if id % 5 == 0 {
            a.send(0..1)?;
            a.ok(0)?;
            let mut cq = cq.lock().unwrap();
            assert!(cq.take_event()? && cq.poll()?.is_some());
        }
    }
    Ok(())
}
