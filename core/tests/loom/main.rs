//! Every order in which threads can post, poll, flush, reset and drop, on the real queue code.
//!
//! `RUSTFLAGS="--cfg loom" cargo test -p bareverbs --test loom --target-dir target/loom`
#![cfg(loom)]

mod card;
mod flush;
mod host;
mod queues;
mod reset;
mod shared;
mod wakers;

use bareverbs::*;
use card::{Card, SEND};
use loom::thread::{Builder, JoinHandle, yield_now};

/// Loom's own stacks are too small for a debug build.
fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    Builder::new().stack_size(1 << 17).spawn(body).unwrap()
}

/// Runs `body` in each order of its threads. All memory must have been freed afterwards.
fn each_order(body: fn(&Card, Pd)) {
    each_order_on(Family::Mlx4, body);
}

fn each_order_on(family: Family, body: fn(&Card, Pd)) {
    each_order_within(2, family, body);
}

fn each_order_within(preemptions: usize, family: Family, body: fn(&Card, Pd)) {
    let mut model = loom::model::Builder::new();
    model.max_branches = 100_000;
    model.preemption_bound.get_or_insert(preemptions);
    model.check(move || {
        let run = move || {
            host::with_services(|services| {
                let (card, device) = Card::open(services, family);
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
