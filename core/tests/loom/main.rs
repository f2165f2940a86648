//! Every order in which threads can post, poll and drop, on the real queue code.
//!
//! `RUSTFLAGS="--cfg loom" cargo test -p bareverbs --test loom --target-dir target/loom`
#![cfg(loom)]

mod card;
mod host;

use bareverbs::*;
use card::{Card, SEND};
use loom::sync::Arc;
use loom::sync::atomic::{AtomicBool, Ordering};
use loom::thread::{Builder, JoinHandle, yield_now};

/// Loom's own stacks are too small for a debug build.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 17).spawn(body).unwrap()
}

/// Runs `body` in each order of its threads. All memory must have been freed afterwards.
fn each_order(body: fn(&Card, Pd)) {
    let mut model = loom::model::Builder::new();
    model.max_branches = 100_000;
    model.preemption_bound.get_or_insert(2);
    model.check(move || {
        let run = move || {
            host::with_services(|services| {
                let (card, device) = Card::open(services);
                body(&card, device.create_pd().unwrap());
            });
        };
        spawn(run).join().unwrap();
    });
}

fn connected(pd: &Pd, cq: &Cq, depth: u32) -> QueuePair {
    let qp = pd.create_qp(cq, cq, QpConfig::reliable().depth(depth)).unwrap();
    qp.connect(&qp.endpoint().unwrap()).unwrap();
    qp
}

fn spare(pool: &mut Pool) -> usize {
    std::iter::from_fn(|| pool.take().ok()).collect::<Vec<_>>().len()
}

/// Posts until there is room.
fn insist(mut buf: Buf, mut post: impl FnMut(Buf) -> Result<(), Rejected>) {
    while let Err(refused) = post(buf) {
        assert!(matches!(refused.error, Error::QueueFull { .. }), "{refused}");
        buf = refused.buf.unwrap();
        yield_now();
    }
}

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

/// A shared queue that is full, and two of its queue pairs, whose completion queues each hold an
/// entry for the receive at that index.
fn shared(card: &Card, pd: &Pd, pool: &mut Pool, indices: [u16; 2]) -> (Srq, [(Cq, QueuePair); 2]) {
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

fn poll_once((mut cq, qp): (Cq, QueuePair)) -> JoinHandle<(Result<u64>, Cq, QueuePair)> {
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
