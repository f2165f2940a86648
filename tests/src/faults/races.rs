//! A card that acts in the middle of one of the driver's calls.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::harness::prelude::*;

/// Runs `action` on the far end, and lets the held packets go at its step `nth`, or after it. It
/// also tells whether there were that many steps.
fn landing_at<T>(lab: &Lab, nth: usize, action: impl FnOnce() -> T) -> (T, bool) {
    let (fabric, landed) = (lab.fabric.clone(), Arc::new(AtomicBool::new(false)));
    let (mut steps, lands) = (0.., landed.clone());
    let release = move |_| {
        if steps.next() == Some(nth) {
            fabric.hold(false);
            lands.store(true, Relaxed);
        }
    };
    let result = lab.watches[1].meddle(release, action);
    lab.fabric.hold(false);
    (result, landed.load(Relaxed))
}

/// Runs `body` for each step, until it says that there was no such step.
fn at_each_step(mut body: impl FnMut(usize) -> Outcome<bool>) -> Outcome {
    let mut nth = 0;
    while body(nth)? {
        nth += 1;
    }
    assert!(nth >= 2, "the call touched no register");
    Ok(())
}

#[apply(case)]
fn a_completion_that_lands_while_its_queue_pair_ends_is_never_returned(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<Safe>()?;
    let spare = b.spare_buffers();
    for way in ["drop", "close", "reset"] {
        at_each_step(|nth| {
            let (mut near, mut far) =
                (a.another(QpConfig::reliable())?, b.another(QpConfig::reliable())?);
            join(&near, &far)?;
            far.post_recvs(b.inboxes(9..10))?;
            b.recv(0..1)?;
            lab.fabric.hold(true);
            near.post_send(a.message(9))?;
            a.send(0..1)?;
            let (kept, landed) = landing_at(lab, nth, || match way {
                "close" => far.close(&mut b.cq).map(|()| None).map_err(|refused| refused.error),
                "reset" => far.reset(&mut b.cq).map(|()| Some(far)),
                _ => {
                    drop(far);
                    Ok(None)
                }
            });
            let _kept = kept?;
            near.close(&mut a.cq)?;
            a.ok(0)?;
            b.gets(0..1)?;
            assert!(b.cq.poll()?.is_none() && b.spare_buffers() == spare, "{way} at {nth}");
            Ok(landed)
        })?;
    }
    Ok(())
}

#[apply(case)]
fn completions_that_land_at_any_step_of_a_resize_are_kept_in_order(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<Raw>()?;
    at_each_step(|nth| {
        b.recv(0..5)?;
        a.send(0..2)?;
        a.all_ok(0..2)?;
        lab.fabric.hold(true);
        a.send(2..5)?;
        let (resized, landed) = landing_at(lab, nth, || b.cq.resize([7, 20][nth % 2]));
        resized?;
        a.all_ok(2..5)?;
        b.gets(0..5).map(|()| landed)
    })
}

/// Each arming must be followed by an event, or by a poll that finds the completion.
#[apply(case)]
fn a_completion_that_lands_at_any_step_of_arming_is_not_slept_through(lab: &Lab) -> Outcome {
    let (mut a, mut b) = lab.pair::<Safe>()?;
    for notify in [Notify::Any, Notify::Solicited, Notify::Solicited].repeat(2) {
        at_each_step(|nth| {
            b.recv(0..1)?;
            lab.fabric.hold(true);
            a.post(a.message(0).solicited(true))?;
            let (armed, landed) = landing_at(lab, nth, || b.cq.arm(notify));
            armed?;
            // At step 0 it came before the doorbell, and may raise none.
            assert!(b.cq.take_event()? || nth == 0, "{notify:?} at {nth}");
            a.ok(0)?;
            b.gets(0..1).map(|()| landed)
        })?;
    }
    Ok(())
}

/// The command succeeds, but whatever the card writes into the old ring is taken out again.
#[apply(case)]
fn a_resize_whose_last_entry_never_comes_times_out_and_keeps_both_rings(lab: &Lab) -> Outcome {
    let (watch, _first) = (&lab.watches[0], lab.a.create_cq(15)?);
    let (cq, old) = watch.blocks(|| lab.a.create_cq(15));
    let mut cq = cq?;
    // SAFETY: each is the start of a live block.
    let hide = unsafe {
        let blank =
            Vec::from_iter(old.iter().map(|it| (it.start, peek(&(it.start..it.start + 64)))));
        let watch = watch.clone();
        move |_| {
            let is_live = |at| watch.seen().blocks.iter().any(|block| block.start == at);
            blank.iter().filter(|(at, _)| is_live(*at)).for_each(|(at, bytes)| poke(*at, bytes));
        }
    };
    if !Habits::of(&lab.a).marks_resize {
        return Ok(cq.resize(1000)?);
    }
    let (outcome, new) = watch.blocks(|| watch.meddle(hide, || cq.resize(1000)));
    assert_matches!(outcome, Err(Error::Timeout { millis: 5000, .. }));
    assert!(cq.poll()?.is_none() && matches!(cq.resize(2000), Err(Error::Invalid(_))));
    let live = || old.iter().chain(&new).filter(|it| watch.seen().blocks.contains(it)).count();
    assert!(!new.is_empty() && live() == old.len() + new.len());
    cq.close()?;
    assert_eq!(live(), 0);
    Ok(())
}
