//! Awaiting completions, room and buffers.

use std::pin::pin;
use std::task::Poll;

use crate::harness::prelude::*;
use crate::harness::tasks::{Task, block_on, reacting};

#[apply(case)]
fn a_future_sleeps_until_its_completion_and_loses_none_when_dropped<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    b.recv(0..6)?;
    reacting(&bed.b, || {
        for id in 0..6 {
            let (task, mut next) = (Task::new(), Box::pin(b.cq.next()));
            assert!(task.poll(next.as_mut()).is_pending());
            if id == 0 {
                bed.b.clock().pause(MOMENT);
                assert!(!task.is_woken(), "nothing has happened");
            }
            a.send(id..id + 1)?;
            a.ok(id)?;
            let done = if id % 2 == 0 {
                task.finish(next.as_mut())
            } else {
                (drop(next), block_on(b.cq.next())).1
            };
            assert_eq!(done?.as_ref().id(), id);
        }
        Ok(())
    })
}

#[apply(case)]
fn a_future_goes_on_when_its_reactor_has_gone(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    b.recv(0..1)?;
    let (reactor, task, mut next) = (bed.b.reactor()?, Task::new(), pin!(b.cq.next()));
    assert_eq!(bed.b.reactor().err(), Some(Error::InUse("device's reactor")));
    assert!(task.poll(next.as_mut()).is_pending() && !task.is_woken());
    drop(reactor);
    a.send(0..1)?;
    task.finish(next)?.check()?;
    a.ok(0).map(drop)
}

#[apply(case)]
fn a_future_hears_of_a_request_that_is_posted_to_a_failed_qp(bed: &Bed) -> Outcome {
    let (_a, mut b) = bed.pair::<Safe>()?;
    b.qp.modify(QpState::Error, &none())?;
    let (task, (id, inbox)) = (Task::new(), b.inbox(7, 1));
    reacting(&bed.b, || {
        let mut next = pin!(b.cq.next());
        assert!(task.poll(next.as_mut()).is_pending());
        b.qp.post_recv(id, inbox)?;
        assert_eq!(task.finish(next)?.status(), Status::Flushed);
        Ok(())
    })
}

#[apply(case)]
fn a_poll_wakes_the_future_that_waits_for_the_room_that_it_makes(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::reliable().depth(2)).connect::<Safe>(bed)?;
    for in_batch in [false, true] {
        b.recv(0..2)?;
        a.send(0..2)?;
        for (End { qp, cq, .. }, sends) in [(&mut a, true), (&mut b, false)] {
            let task = Task::new();
            let mut room =
                pin!(async { if sends { qp.send_ready().await } else { qp.recv_ready().await } });
            assert!(task.poll(room.as_mut()).is_pending() && !task.is_woken());
            let mut polled = 0;
            until(&bed.a, || {
                polled += match in_batch {
                    true => cq.poll_into(&mut Completions::<2>::new())?,
                    false => cq.poll()?.iter().len(),
                };
                Ok(polled == 2)
            })?;
            assert!(task.is_woken());
            assert_eq!(task.poll(room), Poll::Ready(Ok(())));
        }
    }
    let mut silent = a.another(QpConfig::reliable().send_depth(0))?;
    assert_matches!(block_on(silent.send_ready()), Err(Error::QueueFull { depth: 0, .. }));
    Ok(())
}

#[apply(case)]
fn a_free_buffer_goes_to_the_next_future_if_the_first_is_dropped(bed: &Bed) -> Outcome {
    let mut pool = bed.a.create_pd()?.create_pool(1, 8)?;
    let (mut second, mut third, only) = (pool.clone(), pool.clone(), pool.take()?);
    let tasks = [(); 3].map(|()| Task::new());
    let mut futures = [&mut pool, &mut second, &mut third].map(|it| Box::pin(it.next()));
    assert!(tasks.iter().zip(&mut futures).all(|(task, it)| task.poll(it.as_mut()).is_pending()));
    drop(only);
    assert_eq!(tasks.each_ref().map(|it| it.is_woken()), [true, false, false]);
    let [first, mut second, mut third] = futures;
    drop(first);
    drop(tasks[1].finish(second.as_mut()));
    assert_eq!(tasks[2].finish(third.as_mut()).len(), 8);
    Ok(())
}
