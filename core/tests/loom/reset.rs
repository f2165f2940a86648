//! Resetting a queue pair while other threads use what it shares.

use super::shared::{poll_once, shared};
use super::*;

#[test]
fn a_reset_finishes_with_a_neighbour_that_is_dropped_meanwhile() {
    each_order(|card, pd| {
        let (mut cq, mut pool) = (pd.device().create_cq(7).unwrap(), pd.create_pool(2, 1).unwrap());
        let mut qps = [(); 2].map(|()| connected(&pd, &cq, 1));
        for (id, qp) in (0..).zip(&mut qps) {
            qp.post_recv(id, pool.take().unwrap()).unwrap();
            card.complete(&cq, qp.qpn(), !SEND, 0);
        }
        let [goes, mut stays] = qps;
        let resetter = spawn(move || {
            let mut ids = Vec::new();
            stays.drain(&mut cq, |done| ids.push(done.id())).unwrap();
            (ids, stays, cq)
        });
        drop(goes);
        let (ids, _stays, mut cq) = resetter.join().unwrap();
        assert!(cq.poll().unwrap().is_none());
        assert_eq!((ids, spare(&mut pool), card.live_qps()), (vec![1], 2, 1));
    });
}

#[test]
fn a_reset_gives_its_shared_receive_to_the_poster_while_another_is_polled() {
    each_order(|card, pd| {
        let mut pool = pd.create_pool(3, 1).unwrap();
        let (mut srq, [(mut cq, mut qp), other]) = shared(card, &pd, &mut pool, [0, 1]);
        let (poller, buf) = (poll_once(other), pool.take().unwrap());
        let poster = spawn(move || (srq.post(2, buf).is_ok(), srq));
        let mut ids = Vec::new();
        qp.drain(&mut cq, |done| ids.push(done.id())).unwrap();
        let ((is_posted, mut srq), polled) = (poster.join().unwrap(), poller.join().unwrap());
        assert_eq!((ids, polled.0), (vec![0], Ok(1)));
        let more = (3..6).take_while(|&id| pool.take().is_ok_and(|buf| srq.post(id, buf).is_ok()));
        assert_eq!(more.count(), 2 - usize::from(is_posted));
    });
}

#[test]
fn after_a_reset_neither_an_old_entry_nor_an_old_failure_ends_a_new_request() {
    each_order_on(Family::BnxtRe, |card, pd| {
        let (mut cq, mut pool) = (pd.device().create_cq(3).unwrap(), pd.create_pool(1, 1).unwrap());
        let mut qp = connected(&pd, &cq, 1);
        qp.post_send(Request::send(pool.take().unwrap()).id(1)).unwrap();
        card.complete(&cq, qp.qpn(), SEND, 0);
        qp.modify(QpState::Error, &QpAttributes::new()).unwrap();
        qp.reset(&mut cq).unwrap();
        let (qpn, buf) = (qp.qpn(), pool.take_with(&[2]).unwrap());
        let poster = spawn(move || {
            qp.connect(&qp.endpoint().unwrap()).unwrap();
            qp.post_send(Request::send(buf).id(2)).map(|()| qp)
        });
        while card.doorbells() == 1 {
            assert!(cq.poll().unwrap().is_none());
            yield_now();
        }
        card.complete(&cq, qpn, SEND, 0);
        let done = cq.poll().unwrap().unwrap();
        assert_eq!((done.id(), done.status(), done.data()), (2, Status::Success, &[2][..]));
        poster.join().unwrap().unwrap();
    });
}
