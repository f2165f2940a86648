//! Arming a completion queue, and waiting for it.

use std::thread;

use crate::harness::prelude::*;

#[track_caller]
fn no_event<L: Level>(cq: &mut Cq<L>) {
    let outcome = cq.wait_for_event(MOMENT);
    assert_matches!(outcome, Err(Error::Timeout { millis: 20, .. }));
}

/// More cycles than a card's two bits of arming sequence can count.
#[apply(case)]
fn each_arming_gives_one_event<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    a.talks_to(&mut b, 0..1)?;
    no_event(&mut b.cq);
    for _ in 0..6 {
        b.cq.arm(Notify::Any)?;
        b.cq.arm(Notify::Any)?;
        b.recv(0..1)?;
        a.send(0..1)?;
        b.cq.wait_for_event(PATIENCE)?;
        b.gets(0..1)?;
        a.ok(0)?;
        a.talks_to(&mut b, 1..3)?;
        no_event(&mut b.cq);
    }
    Ok(())
}

#[apply(case)]
fn arming_for_solicited_ignores_other_messages<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    let target = b.pd.expose(1, Access::REMOTE_WRITE)?;
    for cycle in 0..6 {
        b.cq.arm(Notify::Solicited)?;
        a.talks_to(&mut b, 0..1)?;
        no_event(&mut b.cq);
        b.recv(1..2)?;
        let write = Request::write_with_immediate(a.data(b"x"), target.remote(), 7).id(1);
        a.post(if cycle % 2 == 0 { a.message(1) } else { write }.solicited(true))?;
        b.cq.wait_for_event(PATIENCE)?;
        b.ok(1)?;
        a.ok(1)?;
    }
    Ok(())
}

#[apply(case)]
fn a_failure_wakes_a_queue_that_is_armed_for_solicited(bed: &Bed) -> Outcome {
    let (_a, mut b) = bed.pair::<Safe>()?;
    b.recv(0..1)?;
    b.cq.arm(Notify::Solicited)?;
    b.qp.modify(QpState::Error, &none())?;
    b.cq.wait_for_event(bed.patience)?;
    b.ends(0, Status::Flushed).map(drop)
}

#[apply(case)]
fn arming_for_any_overrides_arming_for_solicited(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    b.cq.arm(Notify::Solicited)?;
    b.cq.arm(Notify::Any)?;
    a.talks_to(&mut b, 0..1)?;
    Ok(b.cq.wait_for_event(PATIENCE)?)
}

#[apply(case)]
fn one_event_stands_for_more_completions_than_one_poll_takes<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    b.recv(0..16)?;
    b.cq.arm(Notify::Any)?;
    a.send(0..16)?;
    a.all_ok(0..16)?;
    b.cq.wait_for_event(PATIENCE)?;
    assert_eq!(b.cq.poll_into(&mut Completions::<4, L>::new())?, 4);
    for id in 4..16 {
        assert_eq!(b.cq.wait(PATIENCE)?.as_ref().id(), id);
    }
    let outcome = b.cq.wait(MOMENT).map(drop);
    assert_matches!(outcome, Err(Error::Timeout { millis: 20, .. }));
    Ok(())
}

/// Each end sleeps until the other answers, so one lost wake-up stops both.
#[apply(case)]
fn no_wake_up_is_lost_between_two_threads(bed: &Bed) -> Outcome {
    fn play(mut end: End<Safe>, serves: bool) -> Result<()> {
        const ROUNDS: u64 = 100;
        if serves {
            end.send(0..1)?;
        }
        for id in 0..ROUNDS {
            while end.cq.wait(PATIENCE)?.success()?.opcode() != Opcode::Recv {}
            end.recv(0..1)?;
            if !serves || id + 1 < ROUNDS {
                end.send(0..1)?;
            }
        }
        // The last answer must not be dropped with its queue pair.
        while end.qp.send_room() < 16 {
            end.cq.wait(PATIENCE)?.success()?;
        }
        Ok(())
    }
    let (mut a, mut b) = bed.pair::<Safe>()?;
    a.recv(0..2)?;
    b.recv(0..2)?;
    let other = thread::spawn(|| play(b, false));
    play(a, true)?;
    Ok(other.join().unwrap()?)
}

#[apply(case)]
fn a_queue_with_an_event_that_was_never_taken_closes(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    b.cq.arm(Notify::Any)?;
    a.talks_to(&mut b, 0..1)?;
    b.qp.close(&mut b.cq)?;
    b.cq.close()?;
    // The next queue may get the same number, but not the event.
    no_event(&mut bed.b.create_cq(8)?);
    Ok(())
}

#[apply(case)]
fn a_queue_without_events_refuses_arming_but_can_be_waited_on(bed: &Bed) -> Outcome {
    let (mut a, b) = Plan::reliable().ends::<Safe>(bed)?;
    let mut cq = bed.b.create_cq(CqConfig::new(32).without_events())?;
    assert_eq!(cq.arm(Notify::Any).unwrap_err().kind(), ErrorKind::InvalidInput);
    let mut qp = b.pd.create_qp(&cq, &cq, QpConfig::reliable().port(bed.port))?;
    join(&a.qp, &qp)?;
    qp.post_recvs(b.inboxes(7..8))?;
    a.send(7..8)?;
    assert_eq!(cq.wait(PATIENCE)?.success()?.id(), 7);
    Ok(())
}

#[apply(case)]
fn the_last_completion_vector_delivers_and_the_next_is_refused(bed: &Bed) -> Outcome {
    let last = bed.a.info().limits.completion_vectors - 1;
    let on = |vector| bed.a.create_cq(CqConfig::new(32).vector(vector));
    assert_eq!(on(last + 1).err(), Some(too_large(Quantity::CompletionVector, last)));
    let mut cq = on(last)?;
    let mut qp = bed.a.create_pd()?.create_qp(&cq, &cq, QpConfig::reliable())?;
    qp.post_recv(0, Scatter::none())?;
    cq.arm(Notify::Any)?;
    qp.modify(QpState::Error, &none())?;
    Ok(cq.wait_for_event(PATIENCE)?)
}
