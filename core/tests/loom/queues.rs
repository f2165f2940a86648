//! A queue pair's own queues.

use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, Ordering};

use super::*;

#[test]
fn a_slot_goes_from_poster_to_poller_and_back() {
    each_order(|card, pd| {
        let mut cq = pd.device().create_cq(3).unwrap();
        let (mut qp, mut pool) = (connected(&pd, &cq, 1), pd.create_pool(2, 1).unwrap());
        let (qpn, bufs) = (qp.qpn(), [0, 1].map(|id| pool.take_with(&[id]).unwrap()));
        let poster = spawn(move || {
            for (id, buf) in (0..).zip(bufs) {
                insist(buf, |buf| qp.post_send(Request::send(buf).id(id)));
            }
            qp
        });
        for id in 0..2 {
            while card.doorbells() == id {
                yield_now();
            }
            card.complete(&cq, qpn, SEND, id as u16);
            let done = cq.poll().unwrap().unwrap();
            assert_eq!((done.id(), done.data()), (id.into(), &[id as u8][..]));
        }
        poster.join().unwrap();
    });
}

#[test]
fn a_completion_that_comes_before_its_request_gets_all_of_it_or_nothing() {
    each_order(|card, pd| {
        let mut cq = pd.device().create_cq(3).unwrap();
        let (mut qp, mut pool) = (connected(&pd, &cq, 1), pd.create_pool(1, 1).unwrap());
        card.complete(&cq, qp.qpn(), SEND, 0);
        let buf = pool.take_with(&[7]).unwrap();
        let poster = spawn(move || qp.post_send(Request::send(buf).id(7)).map(|()| qp));
        match cq.poll() {
            Ok(done) => assert_eq!(done.map(|it| (it.id(), it.data()[0])), Some((7, 7))),
            Err(error) => assert!(matches!(error, Error::BadCard { .. })),
        }
        drop((poster.join().unwrap().unwrap(), cq));
        assert_eq!(spare(&mut pool), 1);
    });
}

#[test]
fn nothing_of_a_dropped_queue_pair_is_polled_and_its_neighbour_loses_nothing() {
    each_order(|card, pd| {
        let (mut cq, mut pool) = (pd.device().create_cq(7).unwrap(), pd.create_pool(3, 1).unwrap());
        let (mut goes, mut stays) = (connected(&pd, &cq, 2), connected(&pd, &cq, 1));
        goes.post_recvs([(0, pool.take().unwrap()), (1, pool.take().unwrap())]).unwrap();
        stays.post_recv(9, pool.take().unwrap()).unwrap();
        let (qpn, has_gone) = (goes.qpn(), Arc::new(AtomicBool::new(false)));
        card.complete(&cq, qpn, !SEND, 0);
        card.complete(&cq, stays.qpn(), !SEND, 0);
        let flag = has_gone.clone();
        let dropper = spawn(move || {
            drop(goes);
            flag.store(true, Ordering::Release);
        });
        // It lands unless the queue pair has been stopped.
        card.complete(&cq, qpn, !SEND, 1);
        let mut ids = Vec::new();
        loop {
            let had_gone = has_gone.load(Ordering::Acquire);
            let Some(done) = cq.poll().unwrap() else { break };
            assert!(!had_gone || done.qpn() != qpn);
            ids.push(done.id());
        }
        assert!([&[9][..], &[0, 9], &[0, 9, 1]].contains(&&ids[..]), "{ids:?}");
        dropper.join().unwrap();
        assert!(cq.poll().unwrap().is_none());
        assert_eq!((spare(&mut pool), card.live_qps()), (3, 1));
    });
}

#[test]
fn a_number_that_is_taken_again_gets_only_its_new_holders_completions() {
    each_order(|card, pd| {
        let (mut cq, mut pool) = (pd.device().create_cq(7).unwrap(), pd.create_pool(2, 1).unwrap());
        let mut old = connected(&pd, &cq, 1);
        old.post_recv(1, pool.take().unwrap()).unwrap();
        card.complete(&cq, old.qpn(), !SEND, 0);
        drop(old);
        let (handle, buf) = (cq.handle(), pool.take().unwrap());
        let creator = spawn(move || {
            let mut new = pd.create_qp(&handle, &handle, QpConfig::reliable().depth(1)).unwrap();
            new.post_recv(2, buf).unwrap();
            new
        });
        assert!(cq.poll().unwrap().is_none());
        let new = creator.join().unwrap();
        assert!(cq.poll().unwrap().is_none());
        card.complete(&cq, new.qpn(), !SEND, 0);
        assert_eq!(cq.poll().unwrap().unwrap().id(), 2);
    });
}

#[test]
fn two_halves_and_their_completion_queue_may_be_dropped_at_once() {
    each_order(|card, pd| {
        let (cq, mut pool) = (pd.device().create_cq(3).unwrap(), pd.create_pool(2, 1).unwrap());
        let (mut send, mut recv, _) = connected(&pd, &cq, 1).split();
        send.post(Request::send(pool.take().unwrap())).unwrap();
        recv.post(0, pool.take().unwrap()).unwrap();
        card.complete(&cq, send.qpn(), SEND, 0);
        let threads = [spawn(move || drop(send)), spawn(move || drop(recv))];
        drop(cq);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!((spare(&mut pool), card.live_qps()), (2, 0));
    });
}

#[test]
fn two_threads_free_their_queue_pairs_while_the_owner_only_arms() {
    each_order(|card, pd| {
        let (mut cq, mut pool) = (pd.device().create_cq(7).unwrap(), pd.create_pool(2, 1).unwrap());
        let qps = [(); 2].map(|()| {
            let mut qp = connected(&pd, &cq, 1);
            qp.post_recv(0, pool.take().unwrap()).unwrap();
            card.complete(&cq, qp.qpn(), !SEND, 0);
            qp
        });
        let droppers = qps.map(|qp| spawn(move || drop(qp)));
        cq.arm(Notify::Any).unwrap();
        droppers.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!((spare(&mut pool), card.live_qps(), card.armings()), (2, 0, 1));
    });
}

#[test]
fn a_queue_pair_that_cannot_be_reset_is_destroyed_instead() {
    each_order(|card, pd| {
        let (mut cq, mut pool) = (pd.device().create_cq(7).unwrap(), pd.create_pool(2, 1).unwrap());
        let [dropped, closed] = [(); 2].map(|()| {
            let mut qp = connected(&pd, &cq, 1);
            qp.post_recv(0, pool.take().unwrap()).unwrap();
            qp
        });
        card.refuse_modify();
        drop(dropped);
        closed.close(&mut cq).unwrap();
        assert_eq!((spare(&mut pool), card.live_qps()), (2, 0));
    });
}
