//! Shared receive queues.

use super::*;

/// A shared queue that is full, and two of its queue pairs, whose completion queues each hold an
/// entry for the receive at that index.
pub fn shared(
    card: &Card,
    pd: &Pd,
    pool: &mut Pool,
    indices: [u16; 2],
) -> (Srq, [(Cq, QueuePair); 2]) {
    let mut srq: Srq = pd.create_srq(2).unwrap();
    srq.post_all((0..2).map(|id| (id, pool.take().unwrap()))).unwrap();
    let sharers = indices.map(|index| {
        let cq = pd.device().create_cq(3).unwrap();
        let qp = pd.create_qp_with_srq(&cq, &cq, &srq, QpConfig::reliable().send_depth(0)).unwrap();
        card.complete(&cq, qp.qpn(), !SEND, index);
        (cq, qp)
    });
    (srq, sharers)
}

pub fn poll_once((mut cq, qp): (Cq, QueuePair)) -> JoinHandle<(Result<u64>, Cq, QueuePair)> {
    spawn(move || (cq.poll().map(|done| done.unwrap().id()), cq, qp))
}

#[test]
fn two_pollers_give_shared_receives_back_while_the_poster_takes_them() {
    each_order(|card, pd| {
        let mut pool = pd.create_pool(5, 1).unwrap();
        let (mut srq, sharers) = shared(card, &pd, &mut pool, [1, 0]);
        let mut bufs: Vec<_> = (0..3).map(|_| pool.take().unwrap()).collect();
        let pollers = sharers.map(poll_once);
        let mut post =
            || srq.post(2, bufs.pop().unwrap()).map_err(|it| bufs.extend(it.buf)).is_ok();
        let early = [post(), post()];
        let polled = pollers.map(|poller| poller.join().unwrap());
        assert_eq!((polled[0].0, polled[1].0), (Ok(1), Ok(0)));
        let all = early.into_iter().chain([post(), post(), post()]);
        assert_eq!(all.filter(|&posted| posted).count(), 2);
    });
}

#[test]
fn a_shared_receive_that_is_reported_twice_goes_to_one_poller() {
    each_order(|card, pd| {
        let mut pool = pd.create_pool(2, 1).unwrap();
        let (_srq, sharers) = shared(card, &pd, &mut pool, [1, 1]);
        let polled = sharers.map(poll_once).map(|poller| poller.join().unwrap());
        assert_eq!(polled.iter().filter(|(id, ..)| *id == Ok(1)).count(), 1);
        assert_eq!(spare(&mut pool), 1);
    });
}

#[test]
fn a_shared_receive_comes_back_once_when_its_queue_pair_is_dropped_under_the_poller() {
    each_order(|card, pd| {
        let mut pool = pd.create_pool(3, 1).unwrap();
        let (mut srq, [(mut cq, qp), _other]) = shared(card, &pd, &mut pool, [0, 1]);
        let buf = pool.take().unwrap();
        let dropper = spawn(move || {
            drop(qp);
            (srq.post(2, buf).is_ok(), srq)
        });
        assert!(cq.poll().unwrap().is_none_or(|done| done.id() == 0));
        let (is_posted, mut srq) = dropper.join().unwrap();
        assert!(cq.poll().unwrap().is_none());
        assert_eq!(spare(&mut pool), 2 - usize::from(is_posted));
        assert_eq!(srq.post(3, pool.take().unwrap()).is_ok(), !is_posted);
    });
}

#[test]
fn a_shared_queue_may_be_dropped_while_its_queue_pairs_are() {
    each_order(|card, pd| {
        let mut pool = pd.create_pool(2, 1).unwrap();
        let (srq, [first, (cq, qp)]) = shared(card, &pd, &mut pool, [0, 1]);
        let dropper = spawn(move || drop((qp, srq, cq)));
        drop(first);
        dropper.join().unwrap();
        assert_eq!((spare(&mut pool), card.live_qps()), (2, 0));
    });
}
