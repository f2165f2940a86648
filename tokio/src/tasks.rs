//! The engine's own tasks: one for each CQ, one that finds dead peers, and a keeper for each connection.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use bareverbs::Notify;
use bareverbs::connect::Connection;
use bareverbs_linux::Channel;
use tokio::io::unix::AsyncFd;
use tokio::time::{sleep, timeout};

use crate::buffers::RETRY;
use crate::engine::Engine;
use crate::error::Failure;
use crate::link::{Ending, Link};

/// How long a dropped stream goes on trying to deliver what was written.
const LINGER: Duration = Duration::from_secs(60);
/// The same for all streams together, when their runtime shuts down.
const LAST_CALL: Duration = Duration::from_secs(3);

/// Lets the tasks that are ready run first. `yield_now` would also make a system call to look for I/O.
async fn step_back() {
    let mut has_yielded = false;
    poll_fn(|context| match mem::replace(&mut has_yielded, true) {
        true => Poll::Ready(()),
        false => (context.waker().wake_by_ref(), Poll::Pending).1,
    })
    .await;
}

/// Hands out a CQ's completions, and sleeps only once it is armed and has been found empty since.
pub async fn drive(engine: Weak<Engine>, cq: usize, channel: AsyncFd<Channel>) {
    let (mut is_armed, mut has_woken, mut seen, mut since) = (false, false, 0, None);
    while let Some(strong) = engine.upgrade() {
        let spin = strong.config.spin;
        let (has_found, activity, is_short) = {
            let state = &mut *strong.lock();
            state.restock();
            (state.poll(cq), state.activity, state.missing != 0)
        };
        if !spin.is_zero() && activity != seen {
            (seen, since) = (activity, Some(Instant::now()));
        }
        // Arming takes system calls, so those that were woken go first. A runtime's main future is
        // not among the tasks that `step_back` lets run.
        let spins =
            mem::replace(&mut has_woken, has_found) || since.is_some_and(|it| it.elapsed() < spin);
        if !has_found && !spins && !mem::replace(&mut is_armed, true) {
            let state = &mut *strong.lock();
            if let Err(error) =
                state.cqs[cq].take_event().and_then(|_| state.cqs[cq].arm(Notify::Any))
            {
                return state.fail_all(cq, Failure::Verbs(error));
            }
            continue;
        }
        drop(strong);
        if has_found {
            step_back().await;
        } else if spins {
            tokio::task::yield_now().await;
        } else {
            // With no receives nothing may come, and a buffer that a user drops wakes nobody.
            let ready = if is_short {
                timeout(RETRY, channel.readable()).await.ok()
            } else {
                Some(channel.readable().await)
            };
            match ready {
                Some(Ok(mut ready)) => (ready.clear_ready(), is_armed = false).0,
                Some(Err(_)) => return,
                None => {}
            }
        }
    }
}

pub fn watch(channel: Channel) -> io::Result<AsyncFd<Channel>> {
    // SAFETY: a channel owns one descriptor for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(channel, tokio::io::Interest::READABLE) }?)
}

/// Probes the peers that have been silent for a whole period, and gives up memory that is not in use.
pub async fn patrol(engine: Weak<Engine>, period: Duration) {
    loop {
        sleep(period).await;
        let Some(engine) = engine.upgrade() else { return };
        let mut state = engine.lock();
        for (_, (link, _)) in &mut state.links {
            if !mem::take(&mut link.is_lively) {
                link.probe();
            }
        }
        let _pools = state.buffers.shrink();
        drop(state);
    }
}

/// Owns a link's QP. Dropping it ends the link, and lets that finish sending if the runtime is going.
#[derive(Debug)]
pub struct Keeper {
    pub engine: Arc<Engine>,
    pub key: usize,
    pub connection: Option<Connection>,
}

impl Keeper {
    /// Waits until either end is done with the connection, and disconnects.
    pub async fn run(mut self) {
        let Self { engine, key, connection: Some(connection) } = &mut self else { return };
        let until = |is_due: fn(&Link) -> bool| {
            let (engine, key) = (&**engine, *key);
            poll_fn(move |context| {
                let state = &mut *engine.lock();
                state.link(key).keeper = Some(context.waker().clone());
                if is_due(state.link(key)) { Poll::Ready(()) } else { Poll::Pending }
            })
        };
        let finished = async {
            until(|link| link.is_finished() || link.close != Ending::No).await;
            _ = Box::pin(timeout(LINGER, until(Link::is_finished))).await;
        };
        let why = tokio::select! {
            closed = connection.closed() => closed.map_or_else(Failure::Verbs, |()| Failure::Reset),
            () = finished => Failure::Reset,
        };
        self.retire(why);
        // The card stays open meanwhile, in case that message is lost.
        if let Some(connection) = &mut self.connection {
            _ = Box::pin(timeout(LAST_CALL, connection.closed())).await;
        }
    }

    /// Disconnects first, which stops the QP: so its last completion is in the CQ.
    fn retire(&self, why: Failure) {
        self.connection.iter().for_each(|it| _ = it.disconnect());
        let qp = self.engine.lock().retire(self.key, why);
        if qp.map(drop).is_some() {
            self.engine.lock().recount();
        }
    }

    /// No task will run again, so this polls for itself.
    fn finish_sending(&self) {
        loop {
            let mut state = self.engine.lock();
            let link = state.link(self.key);
            if link.is_finished() {
                return;
            }
            link.abandon();
            let cq = link.cq;
            if state.last_call.get_or_insert_with(Instant::now).elapsed() > LAST_CALL {
                return;
            }
            if !state.poll(cq) {
                drop(state);
                thread::sleep(Duration::from_micros(50));
            }
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        if self.connection.is_some() {
            self.finish_sending();
        }
        self.retire(Failure::Shutdown);
        self.engine.lock().release(self.key);
    }
}
