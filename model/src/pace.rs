//! When a fabric's clock follows real time, and the thread that then runs its timers.

/// What a [`Fabric`](crate::Fabric)'s clock does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Time {
    /// Virtual while one thread uses the fabric, and real while several that have used it are alive.
    /// Without the feature `std` it is always virtual.
    #[default]
    Auto,
    /// It moves only when a driver waits, and skips to the next timer. Runs are fast, and repeat.
    Virtual,
    /// It follows the system's clock. Waits sleep, and a thread runs the cards' timers.
    #[cfg(feature = "std")]
    Real,
}

#[cfg(not(feature = "std"))]
pub(crate) use bare::Pace;
#[cfg(feature = "std")]
pub(crate) use hosted::Pace;

#[cfg(feature = "std")]
mod hosted {
    use alloc::sync::{Arc, Weak};
    use alloc::vec::Vec;
    use core::time::Duration;
    use std::thread::{self, Thread};
    use std::time::Instant;

    use super::Time;
    use crate::Fabric;
    use crate::lock::Lock;
    use crate::time::nanoseconds;
    use crate::world::World;

    std::thread_local! {
        /// It lives as long as its thread.
        static ALIVE: Arc<()> = Arc::new(());
    }

    pub(crate) struct Pace {
        pub(crate) time: Time,
        /// The threads that have used the fabric, the latest first.
        users: Vec<Weak<()>>,
        /// In real time: the moment up to which the clock has followed.
        followed: Option<Instant>,
        /// The thread that runs the timers, and the fabric's time until which it sleeps.
        stepper: Option<(Thread, u64)>,
    }

    impl Pace {
        pub(crate) fn new(time: Time) -> Self {
            Self { time, users: Vec::new(), followed: None, stepper: None }
        }

        pub(crate) fn is_real(&self) -> bool {
            self.followed.is_some()
        }

        /// Takes note of the calling thread, and returns the real time that the clock has to follow.
        #[inline]
        pub(crate) fn enter(&mut self) -> u64 {
            if self.time == Time::Auto {
                _ = ALIVE.try_with(|alive| {
                    if self.users.first().is_none_or(|it| it.as_ptr() != Arc::as_ptr(alive)) {
                        self.put_first(alive);
                    }
                });
            }
            if self.time == Time::Real || self.users.len() > 1 || self.is_real() {
                self.follow()
            } else {
                0
            }
        }

        #[cold]
        fn put_first(&mut self, alive: &Arc<()>) {
            let known = self.users.iter().position(|it| it.as_ptr() == Arc::as_ptr(alive));
            let place = known.unwrap_or_else(|| {
                self.users.retain(|it| it.strong_count() != 0);
                self.users.push(Arc::downgrade(alive));
                self.users.len() - 1
            });
            self.users.swap(0, place);
        }

        fn follow(&mut self) -> u64 {
            while self.users.get(1).is_some_and(|it| it.strong_count() == 0) {
                self.users.swap_remove(1);
            }
            let is_real =
                self.time == Time::Real || self.time == Time::Auto && self.users.len() > 1;
            let now = Instant::now();
            let last = core::mem::replace(&mut self.followed, is_real.then_some(now));
            last.map_or(0, |last| nanoseconds(now - last))
        }

        /// Makes sure that the timers are run by `deadline`, in real time.
        pub(crate) fn schedule(&mut self, fabric: &Fabric, deadline: u64) {
            match &mut self.stepper {
                Some((_, alarm)) if *alarm <= deadline => {}
                Some((thread, alarm)) => {
                    *alarm = deadline;
                    thread.unpark();
                }
                None => {
                    let world = Arc::downgrade(&fabric.0);
                    let builder = thread::Builder::new().name("bareverbs-fabric".into());
                    // Without the thread, the timers still run whenever a driver polls or waits.
                    let spawned = builder.spawn(move || step(&world));
                    self.stepper = spawned.ok().map(|it| (it.thread().clone(), deadline));
                }
            }
        }
    }

    impl Drop for Pace {
        fn drop(&mut self) {
            self.stepper.iter().for_each(|(thread, _)| thread.unpark());
        }
    }

    /// Runs each timer when it is due, until time is virtual again or the fabric has gone.
    fn step(fabric: &Weak<Lock<World>>) {
        while let Some(lock) = fabric.upgrade() {
            let mut world = lock.lock();
            world.now = world.now.saturating_add(world.pace.follow());
            if !world.pace.is_real() {
                return world.pace.stepper = None;
            }
            let now = world.now;
            world.advance(now, |_| false);
            let deadline = world.next_deadline().unwrap_or(u64::MAX);
            world.pace.stepper.iter_mut().for_each(|(_, alarm)| *alarm = deadline);
            drop(world);
            lock.wake();
            drop(lock);
            // A fabric that always has work must still let its drivers in.
            thread::park_timeout(Duration::from_nanos(deadline.saturating_sub(now).max(1000)));
        }
    }
}

#[cfg(not(feature = "std"))]
mod bare {
    use super::Time;

    pub(crate) struct Pace {
        pub(crate) time: Time,
    }

    impl Pace {
        pub(crate) fn new(time: Time) -> Self {
            Self { time }
        }

        pub(crate) fn is_real(&self) -> bool {
            false
        }

        pub(crate) fn enter(&mut self) -> u64 {
            0
        }

        pub(crate) fn schedule(&mut self, _: &crate::Fabric, _: u64) {}
    }
}
