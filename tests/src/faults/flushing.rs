//! Flushes, which one card writes and another leaves to the driver.

use bareverbs::hal::Interrupt;

use crate::cards::Row;
use crate::harness::prelude::*;

/// An end whose card has failed its queue pair, with that failure polled and its event taken.
pub(super) fn failed<L: Kit>(lab: &Lab) -> Outcome<End<L>> {
    let (mut a, b) = lab.pair::<L>()?;
    let readonly = b.pd.expose(1, Access::REMOTE_READ)?;
    a.post(Request::write(a.data(b"x"), readonly.remote()))?;
    a.ends(0, Status::RemoteAccess)?;
    a.quiet()?;
    a.cq.take_event()?;
    Ok(a)
}

#[apply(case)]
fn of_one_success_and_eight_flushes_a_poll_for_two_takes_two<L: Kit>(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<L>()?;
    b.recv(0..9)?;
    a.send(0..1)?;
    a.ok(0)?;
    b.qp.modify(QpState::Error, &none())?;
    let mut seen = Vec::new();
    for count in [2, 2, 2, 2, 1, 0] {
        let mut batch = Completions::<2, L>::new();
        assert_eq!(b.cq.poll_into(&mut batch)?, count);
        seen.extend(batch.drain().map(|done| (done.as_ref().id(), done.as_ref().status())));
    }
    let status = |id| if id == 0 { Status::Success } else { Status::Flushed };
    assert_eq!(seen, Vec::from_iter((0..9).map(|id| (id, status(id)))));
    Ok(())
}

#[apply(case)]
fn a_post_after_a_failure_gives_an_armed_queue_one_event<L: Kit>(lab: &Lab) -> Outcome {
    let mut a = failed::<L>(lab)?;
    for (id, notify) in (0..4).zip([Notify::Any, Notify::Solicited].repeat(2)) {
        a.cq.arm(notify)?;
        assert!(!a.cq.take_event()?);
        if id < 2 {
            a.send(id..id + 1)?
        } else {
            a.recv(id..id + 1)?
        }
        a.cq.wait_for_event(Duration::from_secs(1))?;
        assert!(!a.cq.take_event()?);
        a.ends(id, Status::Flushed)?;
    }
    Ok(())
}

/// The post comes just as the poller goes to sleep, as another thread's may.
#[apply(case)]
fn a_post_after_a_failure_wakes_a_poller_that_sleeps(lab: &Lab) -> Outcome {
    Lab::run(Row { host: lab.row.host.interrupt(Interrupt::MsiX), ..lab.row }, |lab| {
        let End { qp, mut cq, .. } = failed::<Safe>(lab)?;
        // This takes the failure's interrupt, which would end the next sleep at once.
        assert!(cq.wait(MOMENT).is_err());
        let ((mut send, _recv, _control), start) = (qp.split(), lab.fabric.now());
        let mut request = Some(Request::send(Gather::none()).id(7));
        let post = move |step| {
            if let Some(request) = request.take_if(|_| step == Step::BeforeSleep) {
                send.post(request).unwrap();
            }
        };
        let done = lab.watches[0].meddle(post, || cq.wait(PATIENCE))?;
        assert_eq!((done.id(), done.status()), (7, Status::Flushed));
        assert!(
            lab.fabric.now() - start < Duration::from_millis(1),
            "it took {:?}",
            lab.fabric.now() - start
        );
        Ok(())
    })
}

/// The rounds leave the ring with each number of entries that the card has not been told are free.
#[apply(case)]
fn a_safe_queue_that_is_full_has_room_for_all_its_queue_pairs_to_fail(lab: &Lab) -> Outcome {
    let config = QpConfig::reliable().send_depth(0).recv_depth(2);
    let mut a = Plan::reliable().end::<Safe>(lab, &lab.a)?;
    let mut b = Plan::of(config.recv_depth(1)).cq(7).end::<Safe>(lab, &lab.b)?;
    join(&a.qp, &b.qp)?;
    for _ in 0..16 {
        a.talks_to(&mut b, 0..1)?;
        b.recv(6..7)?;
        let mut failed = Vec::new();
        for ids in [0..2, 2..4, 4..6] {
            let (mut near, mut far) = (a.another(QpConfig::reliable())?, b.another(config)?);
            join(&near, &far)?;
            far.post_recvs(b.inboxes(ids.clone()))?;
            near.post_sends(a.messages(ids.clone()))?;
            a.all_ok(ids)?;
            far.modify(QpState::Error, &none())?;
            failed.push(far);
        }
        a.send(6..7)?;
        a.ok(6)?;
        b.gets(0..7)?;
    }
    Ok(())
}

/// Queue pairs that share their receives reserve no entry of their own.
#[apply(case)]
fn the_smallest_queue_has_room_for_32_queue_pairs_to_fail(lab: &Lab) -> Outcome {
    let config = QpConfig::reliable().send_depth(0);
    let mut a = Plan::reliable().end::<Safe>(lab, &lab.a)?;
    let mut b = Plan::of(config.recv_depth(0)).cq(1).end::<Safe>(lab, &lab.b)?;
    let mut srq = b.pd.create_srq(1)?;
    b.qp = b.sharing(&srq, config)?;
    join(&a.qp, &b.qp)?;
    b.quiet()?;
    let others: Vec<_> = (1..32).map(|_| b.sharing(&srq, config)).collect::<Result<_>>()?;
    // The rounds leave the most entries that the card has not been told are free.
    for id in 0..64 {
        srq.post_all(b.inboxes(id..id + 1))?;
        a.send(id..id + 1)?;
        a.ok(id)?;
        if id == 62 {
            others.iter().try_for_each(|qp| qp.modify(QpState::Error, &none()))?;
        }
        b.gets(id..id + 1)?;
    }
    b.quiet()
}

#[apply(case)]
fn a_shared_receive_that_is_posted_again_during_a_drain_has_room_to_complete(lab: &Lab) -> Outcome {
    let config = QpConfig::reliable().send_depth(0);
    let mut a = Plan::reliable().end::<Safe>(lab, &lab.a)?;
    let mut b = Plan::of(config.recv_depth(0)).cq(3).end::<Safe>(lab, &lab.b)?;
    let mut srq = b.pd.create_srq(3)?;
    let (mut near, mut far) = (a.another(QpConfig::reliable())?, b.sharing(&srq, config)?);
    b.qp = b.sharing(&srq, config)?;
    join(&a.qp, &b.qp)?;
    join(&near, &far)?;
    srq.post_all(b.inboxes(0..3))?;
    a.send(0..1)?;
    a.ok(0)?;
    near.post_sends(a.messages(1..3))?;
    a.all_ok(1..3)?;

    let mut inboxes = b.inboxes(3..5).into_iter();
    let drained = far.drain(&mut b.cq, |_| {
        let (id, inbox) = inboxes.next().expect("only two receives are its own");
        srq.post(id, inbox).expect("its slot is free");
        a.send(id..id + 1).expect("the queue has room");
        a.ok(id).expect("the message arrives");
    })?;
    assert_eq!(drained.succeeded, 2);
    b.gets(0..1)?;
    b.gets(3..5)
}
