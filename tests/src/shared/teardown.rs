//! Draining, resetting and destroying queue pairs that still have requests.

use crate::harness::prelude::*;

#[apply(case)]
fn a_drain_returns_each_request_once_and_the_cause_apart<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    let readonly = b.pd.expose(8, Access::REMOTE_READ)?;
    a.recv(10..13)?;
    b.recv(0..2)?;
    let mut batch = a.messages(0..2);
    batch.push(Request::write(a.data(b"x"), readonly.remote()).id(2));
    batch.extend(a.messages(3..5));
    a.post_all(batch)?;
    until(&bed.a, || Ok(a.qp.state()? == QpState::Error))?;

    let mut ids = Vec::new();
    let drained = a.qp.drain(&mut a.cq, |completion| ids.push(completion.as_ref().id()))?;
    assert_eq!(ids, [0, 1, 2, 3, 4, 10, 11, 12]);
    assert_eq!(drained.cause.map(|it| (it.id(), it.status())), Some((2, Status::RemoteAccess)));
    assert_eq!((drained.succeeded, drained.flushed, a.qp.state()?), (2, 5, QpState::Reset));
    a.quiet()
}

#[apply(case)]
fn a_drain_of_a_healthy_queue_pair_returns_every_buffer(bed: &Bed) -> Outcome {
    let (mut a, _b) = bed.pair::<Safe>()?;
    let spare = a.spare_buffers();
    a.recv(3..7)?;
    a.send(0..3)?;
    let mut buffers = Vec::new();
    let drained = a.qp.drain(&mut a.cq, |completion| buffers.extend(completion.into_buf()))?;
    assert_eq!((drained.cause, drained.flushed, buffers.len()), (None, 7, 7));
    assert_eq!(buffers[1][..], pattern(1, 24));
    assert_eq!(a.spare_buffers(), spare - 7);
    drop(buffers);
    assert_eq!(a.spare_buffers(), spare);
    Ok(())
}

#[apply(case)]
fn after_a_reset_and_a_new_connection_only_new_work_completes<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = Plan::of(QpConfig::reliable().inline_bytes(64)).connect::<L>(bed)?;
    for round in 1..5 {
        b.recv(0..round + 2)?;
        a.post_all((0..round).map(|id| Request::send(&[9; 64]).id(id)).collect())?;
        a.ok(0)?;
        let before = a.qp.endpoint()?;
        a.qp.reset(&mut a.cq)?;
        b.qp.reset(&mut b.cq)?;
        assert_eq!(b.recv(0..1).unwrap_err().error, Error::WrongState(QpState::Reset));
        assert_eq!((a.qp.send_room(), b.qp.recv_room()), (16, 16));
        assert_ne!(a.qp.endpoint()?.psn, before.psn);
        join(&a.qp, &b.qp)?;
        a.talks_to(&mut b, 100..103)?;
    }
    a.quiet()?;
    b.quiet()
}

/// A kernel may hear of the failure only while it carries out the reset.
#[apply(case)]
fn a_reset_that_follows_a_failure_at_once_holds(bed: &Bed) -> Outcome {
    let mut a = Plan::reliable().end::<Safe>(bed, &bed.a)?;
    let mut b = Plan::reliable().buffers(2, 100).end::<Safe>(bed, &bed.b)?;
    for _ in 0..50 {
        join(&a.qp, &b.qp)?;
        b.recv(0..1)?;
        a.post(Request::send(a.data(&[1; 101])))?;
        // Sleeping for the completion would wait for the kernel.
        until(&bed.b, || Ok(b.cq.poll()?.is_some()))?;
        b.qp.reset(&mut b.cq)?;
        a.qp.reset(&mut a.cq)?;
        assert_eq!((a.qp.state()?, b.qp.state()?), (QpState::Reset, QpState::Reset));
    }
    Ok(())
}

/// The rounds put the end of the ring at each place among the waiting completions.
#[apply(case)]
fn the_end_of_one_queue_pair_leaves_the_others_completions_in_order<L: Kit>(bed: &Bed) -> Outcome {
    let receives = QpConfig::reliable().send_depth(0).recv_depth(3);
    let mut a = Plan::reliable().end::<L>(bed, &bed.a)?;
    let mut b = Plan::of(receives).cq(7).end::<L>(bed, &bed.b)?;
    join(&a.qp, &b.qp)?;
    for round in 0..24 {
        let (mut near, mut far) = (a.another(QpConfig::reliable())?, b.another(receives)?);
        join(&near, &far)?;
        b.recv(0..3)?;
        L::receive(&mut far, b.inboxes(10..13))?;
        for id in 0..3 {
            L::post(&mut near, a.message(10 + id))?;
            a.ok(10 + id)?;
            a.send(id..id + 1)?;
            a.ok(id)?;
        }
        match round % 3 {
            0 => drop(far),
            1 => far.close(&mut b.cq)?,
            _ => far.reset(&mut b.cq)?,
        }
        b.gets(0..3)?;
        a.talks_to(&mut b, 3..4)?;
    }
    b.quiet()
}

#[apply(case)]
fn a_new_queue_pair_gets_none_of_an_old_ones_completions<L: Kit>(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<L>()?;
    for round in 0..8 {
        b.recv(50..54)?;
        a.send(50..54)?;
        a.all_ok(50..52)?;
        // Whichever numbers the new ones get, the old ones' entries are still in the rings.
        let config = QpConfig::reliable();
        a.qp = a.another(config)?;
        b.qp = b.another(config)?;
        if round % 2 == 0 {
            b.qp = b.another(config)?;
        }
        join(&a.qp, &b.qp)?;
        a.talks_to(&mut b, 0..3)?;
    }
    a.quiet()?;
    b.quiet()
}

#[apply(case)]
fn a_dropped_queue_pairs_buffers_return_with_no_poll(bed: &Bed) -> Outcome {
    let (mut a, mut b) = bed.pair::<Safe>()?;
    let spare = a.spare_buffers();
    a.recv(0..4)?;
    a.send(0..4)?;
    // Two of the receives complete, and wait in the ring.
    b.send(0..2)?;
    b.all_ok(0..2)?;
    a.qp = a.another(QpConfig::reliable())?;
    assert_eq!(a.spare_buffers(), spare);
    a.quiet()
}

#[apply(case)]
fn the_halves_and_the_completion_queue_work_on_three_threads(bed: &Bed) -> Outcome {
    use std::sync::mpsc::channel;
    const COUNT: u64 = 200;

    let a = Plan::reliable().end::<Safe>(bed, &bed.a)?;
    a.qp.connect_with(&a.qp.endpoint()?, &none().timeout(18))?;
    let End { qp, mut cq, pd, .. } = a;
    let (mut send, mut recv, control) = qp.split();
    let mut pool = pd.create_pool(16, 8)?;
    let ((to_sender, sendable), (to_receiver, receivable)) = (channel::<Buf>(), channel::<Buf>());
    for _ in 0..8 {
        to_sender.send(pool.take()?)?;
        to_receiver.send(pool.take()?)?;
    }
    let sender = std::thread::spawn(move || {
        for (id, mut buf) in (0..COUNT).zip(&sendable) {
            buf.set(&id.to_le_bytes())?;
            send.post(Request::send(buf).id(id))?;
        }
        Ok::<_, Error>(send)
    });
    let receiver = std::thread::spawn(move || {
        (0..COUNT).zip(&receivable).try_for_each(|(id, buf)| recv.post(id, buf)).map(|()| recv)
    });
    let mut next = [0; 2];
    while next != [COUNT; 2] {
        let completion = cq.wait(PATIENCE)?.success()?;
        let side = usize::from(completion.opcode() == Opcode::Recv);
        assert_eq!(
            (completion.id(), completion.data()),
            (next[side], &next[side].to_le_bytes()[..])
        );
        next[side] += 1;
        // A thread that has finished takes no more.
        drop([&to_sender, &to_receiver][side].send(completion.into_buf().unwrap()));
    }
    let (send, recv) = (sender.join().unwrap()?, receiver.join().unwrap()?);
    Ok(QueuePair::join(send, recv, control).unwrap().close(&mut cq)?)
}

#[apply(case)]
fn parts_of_different_queue_pairs_do_not_join(bed: &Bed) -> Outcome {
    let a = Plan::reliable().end::<Safe>(bed, &bed.a)?;
    let (send, _, _) = a.another(QpConfig::reliable())?.split();
    let (_, recv, control) = a.qp.split();
    let (send, recv, control) = QueuePair::join(send, recv, control).unwrap_err();
    assert!(send.qpn() != control.qpn() && recv.qpn() == control.qpn());
    Ok(())
}
