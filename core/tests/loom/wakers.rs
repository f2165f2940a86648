//! Futures. A wake-up that is lost shows as a deadlock.

use std::task::{Context, Waker};

use loom::future::block_on;

use super::*;

/// Three threads spin on one lock here, and with two pre-emptions their orders take over an hour.
#[test]
fn a_buffer_that_is_dropped_wakes_each_future_in_turn() {
    each_order_within(1, Family::Mlx4, |_, pd| {
        let mut pool = pd.create_pool(1, 1).unwrap();
        let (only, mut other) = (pool.take().unwrap(), pool.clone());
        let waiter = spawn(move || drop(block_on(other.next())));
        let dropper = spawn(move || drop(only));
        drop(block_on(pool.next()));
        [waiter, dropper].into_iter().for_each(|it| it.join().unwrap());
        assert_eq!(pool.available(), 1);
    });
}

#[test]
fn a_future_that_takes_its_turn_wakes_the_next() {
    each_order(|_, pd| {
        let mut pool = pd.create_pool(1, 1).unwrap();
        let (only, mut other) = (pool.take().unwrap(), pool.clone());
        let mut first = Box::pin(pool.next());
        assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let waiter = spawn(move || drop(block_on(other.next())));
        drop(only);
        drop(block_on(first));
        waiter.join().unwrap();
    });
}

#[test]
fn a_future_that_is_dropped_as_it_is_woken_passes_the_buffer_on() {
    each_order(|_, pd| {
        let mut pool = pd.create_pool(1, 1).unwrap();
        let (only, mut other) = (pool.take().unwrap(), pool.clone());
        let mut first = Box::pin(pool.next());
        assert!(first.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let waiter = spawn(move || drop(block_on(other.next())));
        let dropper = spawn(move || drop(only));
        drop(first);
        [waiter, dropper].into_iter().for_each(|it| it.join().unwrap());
    });
}

#[test]
fn a_poll_on_another_thread_wakes_the_future_that_waits_for_room() {
    for in_batch in [false, true] {
        let body: fn(&Card, Pd) = if in_batch { room::<true> } else { room::<false> };
        each_order(body);
    }
}

fn room<const IN_BATCH: bool>(card: &Card, pd: Pd) {
    let (mut cq, mut pool) = (pd.device().create_cq(3).unwrap(), pd.create_pool(1, 1).unwrap());
    let mut qp = connected(&pd, &cq, 1);
    qp.post_send(Request::send(pool.take().unwrap())).unwrap();
    card.complete(&cq, qp.qpn(), SEND, 0);
    let poller = spawn(move || {
        let polled = match IN_BATCH {
            true => cq.poll_into(&mut Completions::<2>::new()).unwrap(),
            false => cq.poll().unwrap().iter().len(),
        };
        (polled, cq)
    });
    block_on(qp.send_ready()).unwrap();
    assert_eq!((qp.send_room(), poller.join().unwrap().0), (1, 1));
}

#[test]
fn a_turn_wakes_a_future_that_is_about_to_sleep() {
    each_order(|card, pd| {
        let (mut cq, mut reactor) =
            (pd.device().create_cq(3).unwrap(), pd.device().reactor().unwrap());
        let mut qp = connected(&pd, &cq, 1);
        qp.post_recv(7, Scatter::none()).unwrap();
        let handle = cq.handle();
        let waiter = spawn(move || block_on(cq.next()).unwrap().id());
        // Loom does not see the ring, so this lets the future come as far as it will.
        yield_now();
        card.complete(&handle, qp.qpn(), !SEND, 0);
        card.raise_event();
        reactor.turn().unwrap();
        assert_eq!(waiter.join().unwrap(), 7);
    });
}

#[test]
fn a_frozen_buffer_returns_once_whichever_view_is_last() {
    each_order(|_, pd| {
        let mut pool = pd.create_pool(1, 1).unwrap();
        let view = pool.take().unwrap().freeze().unwrap();
        let other = view.clone();
        let dropper = spawn(move || drop(other));
        drop(view.thaw());
        dropper.join().unwrap();
        assert_eq!(spare(&mut pool), 1);
    });
}
