//! Running futures with no runtime.

use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use bareverbs::Device;

use super::bed::PATIENCE;

/// A task of the present thread, which is polled by hand.
pub struct Task {
    is_woken: AtomicBool,
    thread: Thread,
}

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::SeqCst);
        self.thread.unpark();
    }
}

impl Task {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { is_woken: AtomicBool::new(false), thread: thread::current() })
    }

    pub fn is_woken(&self) -> bool {
        self.is_woken.load(Ordering::SeqCst)
    }

    pub fn poll<F: Future>(self: &Arc<Self>, future: Pin<&mut F>) -> Poll<F::Output> {
        self.is_woken.store(false, Ordering::SeqCst);
        future.poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }

    /// Polls a future that is pending, but only after each wake-up.
    #[track_caller]
    pub fn finish<F: Future>(self: &Arc<Self>, mut future: Pin<&mut F>) -> F::Output {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < PATIENCE, "the future has not been woken, or never ends");
            if !self.is_woken() {
                thread::park_timeout(PATIENCE);
            } else if let Poll::Ready(value) = self.poll(future.as_mut()) {
                return value;
            }
        }
    }
}

#[track_caller]
pub fn block_on<F: Future>(future: F) -> F::Output {
    let task = Task::new();
    task.clone().wake();
    task.finish(pin!(future))
}

/// Runs `body` while a thread runs the device's reactor.
pub fn reacting<T>(device: &Device, body: impl FnOnce() -> T) -> T {
    let mut reactor = device.reactor().expect("the device has no reactor");
    thread::scope(|scope| {
        let ((_running, stopped), (started, has_started)) =
            (mpsc::channel::<()>(), mpsc::channel());
        scope.spawn(move || {
            _ = reactor.turn();
            _ = started.send(());
            while stopped.try_recv() == Err(mpsc::TryRecvError::Empty)
                && reactor.turn_and_sleep(Duration::from_millis(20)).is_ok()
            {}
        });
        _ = has_started.recv();
        body()
    })
}
