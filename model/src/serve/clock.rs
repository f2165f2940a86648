//! Ties a fabric's virtual time to real time.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::lock;
use crate::time::nanoseconds;
use crate::{Fabric, Time};

pub(super) struct Clock {
    pub(super) fabric: Fabric,
    /// A real moment, and the fabric's time then.
    origin: (Instant, Duration),
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// The fabric's time until which the clock's thread sleeps.
    alarm: Duration,
    users: usize,
}

impl Clock {
    pub(super) fn new(fabric: &Fabric) -> Self {
        fabric.world().pace.time = Time::Virtual;
        Self {
            fabric: fabric.clone(),
            origin: (Instant::now(), fabric.now()),
            state: Mutex::new(State { alarm: Duration::ZERO, users: 0 }),
            changed: Condvar::new(),
        }
    }

    fn now(&self) -> Duration {
        self.origin.1 + self.origin.0.elapsed()
    }

    /// Lets what is under way finish, and then runs each overdue timer once. To replay them all
    /// would make a sender that retries for ever take longer than the time that it makes up for.
    pub(super) fn catch_up(&self) {
        self.fabric.change(|world| {
            world.run();
            world.now = world.now.max(nanoseconds(self.now()));
            world.advance(world.now, |_| false);
        });
    }

    /// Wakes the clock's thread if the fabric now has a deadline before its alarm.
    pub(super) fn reschedule(&self) {
        if let Some(deadline) = self.fabric.next_deadline()
            && deadline < lock(&self.state).alarm
        {
            self.changed.notify_one();
        }
    }

    pub(super) fn add_user(&self) {
        lock(&self.state).users += 1;
    }

    pub(super) fn remove_user(&self) {
        lock(&self.state).users -= 1;
        self.changed.notify_one();
    }

    /// Runs the fabric at each of its deadlines, and sleeps in between, until no user is left.
    pub(super) fn run(&self, after_running: impl Fn()) {
        loop {
            self.catch_up();
            after_running();
            // The deadline is read under the lock, so `reschedule` cannot miss the new alarm.
            let mut state = lock(&self.state);
            if state.users == 0 {
                return;
            }
            state.alarm = self.fabric.next_deadline().unwrap_or(Duration::MAX);
            let sleep = state.alarm.saturating_sub(self.now());
            let woken = self.changed.wait_timeout(state, sleep);
            woken.unwrap_or_else(PoisonError::into_inner).0.alarm = Duration::ZERO;
            // A fabric that always has work must still let the guests' accesses in.
            thread::yield_now();
        }
    }
}
