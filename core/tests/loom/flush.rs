//! Flushing in software.

use super::*;

fn fail(qp: &QpControl) {
    qp.modify(QpState::Error, &QpAttributes::new()).unwrap();
}

/// Takes what is waiting, as each one's identifier, status and first byte.
fn waiting(cq: &mut Cq) -> Vec<(u64, Status, Option<u8>)> {
    let polled = std::iter::from_fn(|| cq.poll().unwrap());
    polled.map(|done| (done.id(), done.status(), done.data().first().copied())).collect()
}

#[test]
fn a_request_that_races_a_failure_is_flushed_once_and_whole() {
    each_order_on(Family::BnxtRe, |_, pd| {
        let (mut cq, mut pool) = (pd.device().create_cq(3).unwrap(), pd.create_pool(1, 1).unwrap());
        let ((mut send, _recv, control), buf) =
            (connected(&pd, &cq, 1).split(), pool.take_with(&[7]).unwrap());
        let poster = spawn(move || send.post(Request::send(buf).id(7)).map(|()| send));
        fail(&control);
        let mut seen = waiting(&mut cq);
        let _send = poster.join().unwrap().unwrap();
        seen.extend(waiting(&mut cq));
        assert_eq!(seen, [(7, Status::Flushed, Some(7))]);
    });
}

#[test]
fn a_failure_that_another_thread_finds_flushes_only_what_had_not_succeeded() {
    each_order_on(Family::BnxtRe, |card, pd| {
        let (mut cq, mut pool) = (pd.device().create_cq(7).unwrap(), pd.create_pool(2, 1).unwrap());
        let mut qp = connected(&pd, &cq, 2);
        qp.post_sends([0, 1].map(|id| Request::send(pool.take_with(&[id]).unwrap()).id(id.into())))
            .unwrap();
        card.complete(&cq, qp.qpn(), SEND, 0);
        let poller = spawn(move || (waiting(&mut cq), cq));
        // The second time, the poller may or may not have heard of the first.
        fail(&qp);
        fail(&qp);
        let (mut seen, mut cq) = poller.join().unwrap();
        seen.extend(waiting(&mut cq));
        assert_eq!(seen, [(0, Status::Success, Some(0)), (1, Status::Flushed, Some(1))]);
    });
}

#[test]
fn a_queue_pair_may_be_dropped_while_it_is_flushed() {
    each_order_on(Family::BnxtRe, |card, pd| {
        let (mut cq, mut pool) = (pd.device().create_cq(7).unwrap(), pd.create_pool(2, 1).unwrap());
        let mut qp = connected(&pd, &cq, 2);
        qp.post_recvs([0, 1].map(|id| (id, pool.take().unwrap()))).unwrap();
        fail(&qp);
        let dropper = spawn(move || drop(qp));
        let seen = waiting(&mut cq);
        assert!(seen.iter().map(|done| done.0).eq(0..seen.len() as u64), "{seen:?}");
        dropper.join().unwrap();
        assert_eq!(waiting(&mut cq), []);
        assert_eq!((spare(&mut pool), card.live_qps()), (2, 0));
    });
}

#[test]
fn a_completion_queue_that_is_dropped_keeps_off_the_queues_that_it_was_flushing() {
    each_order_on(Family::BnxtRe, |card, pd| {
        let mut cq = pd.device().create_cq(7).unwrap();
        let [first, second] = [(); 2].map(|()| connected(&pd, &cq, 1));
        [&first, &second].into_iter().for_each(|qp| fail(qp));
        assert_eq!(waiting(&mut cq), []);
        drop(first);
        let dropper = spawn(move || drop(second));
        drop(cq);
        dropper.join().unwrap();
        assert_eq!(card.live_qps(), 0);
    });
}
