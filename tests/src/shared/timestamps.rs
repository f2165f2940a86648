//! Completions that say when the card wrote them.

use bareverbs::{CqConfig, Ticks};

use crate::harness::prelude::*;

/// A connection whose near end's completions have timestamps.
fn stamped<L: Kit>(bed: &Bed) -> Outcome<(End<L>, End<L>)> {
    let (mut a, b) = Plan::reliable().ends::<L>(bed)?;
    a.cq = Cq::<L>::new(&bed.a, CqConfig::new(255).timestamps())?;
    a.qp = a.another(QpConfig::reliable())?;
    join(&a.qp, &b.qp)?;
    Ok((a, b))
}

fn next_stamp<L: Kit>(end: &mut End<L>) -> Outcome<Option<Ticks>> {
    Ok(end.cq.wait(PATIENCE)?.as_ref().timestamp())
}

#[apply(case)]
fn a_timestamp_lies_between_the_clock_at_the_post_and_at_the_poll<L: Kit>(bed: &Bed) -> Outcome {
    const PAUSE: Duration = Duration::from_millis(20);
    let (mut a, mut b) = stamped::<L>(bed)?;
    let (clock, start) = (bed.a.info().clock.expect("it has timestamps"), bed.a.read_clock()?);
    a.recv(1..2)?;
    b.recv(0..1)?;
    a.send(0..1)?;
    let sent = next_stamp(&mut a)?;
    bed.a.clock().pause(PAUSE);
    b.send(1..2)?;
    let (received, end) = (next_stamp(&mut a)?, bed.a.read_clock()?);
    let times =
        [sent, received, Some(end)].map(|it| clock.between(start, it.expect("a timestamp")));
    assert!(
        times.is_sorted() && times[1] - times[0] >= PAUSE * 9 / 10 && times[2] < PATIENCE,
        "{times:?}"
    );
    Ok(())
}

#[apply(case)]
fn a_failed_request_has_no_timestamp_and_nor_has_a_plain_queue<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = stamped::<L>(bed)?;
    a.recv(0..2)?;
    b.send(0..1)?;
    assert_eq!((next_stamp(&mut a)?.is_some(), next_stamp(&mut b)?), (true, None));
    a.qp.modify(QpState::Error, &none())?;
    assert_eq!(next_stamp(&mut a)?, None);
    Ok(())
}
