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
#[cfg(all(feature = "shared", target_os = "linux"))]
pub(crate) use hosted::Alarm;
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
    use crate::lock::Lock;
    use crate::time::nanoseconds;
    use crate::world::World;

    std::thread_local! {
        /// It lives as long as its thread.
        static ALIVE: Arc<()> = Arc::new(());
    }

    /// While a driver polls, and so steps the fabric itself, the thread only looks this often.
    const NAP: Duration = Duration::from_micros(500);

    /// What the thread of a shared fabric sleeps on, since other processes must be able to wake it.
    pub(crate) trait Alarm: Send + Sync {
        /// Sleeps until it is rung, or until a frame comes if it `listens`. A ring is never lost.
        fn sleep(&self, time: Duration, listens: bool, is_busy: bool);
        fn ring(&self);
    }

    pub(crate) struct Pace {
        pub(crate) time: Time,
        pub(crate) alarm: Option<Arc<dyn Alarm>>,
        /// Whether a driver has polled since the thread last looked.
        pub(crate) is_attended: bool,
        is_napping: bool,
        /// The threads that have used the fabric, the latest first.
        users: Vec<Weak<()>>,
        /// In real time: the moment up to which the clock has followed.
        followed: Option<Instant>,
        /// The thread that runs the timers, and the fabric's time until which it sleeps.
        stepper: Option<(Thread, u64)>,
    }

    impl Pace {
        pub(crate) fn new(time: Time) -> Self {
            Self {
                time,
                alarm: None,
                is_attended: false,
                is_napping: false,
                users: Vec::new(),
                followed: None,
                stepper: None,
            }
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

        fn ring(&self) {
            match (&self.alarm, &self.stepper) {
                (Some(alarm), _) => alarm.ring(),
                (_, Some((thread, _))) => thread.unpark(),
                _ => {}
            }
        }

        /// Takes note that a driver stops polling, to sleep.
        pub(crate) fn leave_unattended(&mut self) {
            self.is_attended = false;
            if core::mem::take(&mut self.is_napping) {
                self.ring();
            }
        }

        /// Makes sure that the timers are run by `deadline`, in real time.
        pub(crate) fn schedule(&mut self, world: &Arc<Lock<World>>, deadline: u64) {
            match &mut self.stepper {
                Some((_, alarm)) if *alarm <= deadline || self.is_napping => {}
                Some((_, alarm)) => {
                    *alarm = deadline;
                    self.ring();
                }
                None => {
                    let world = Arc::downgrade(world);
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
            self.ring();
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
            let (last_frame, is_held_up) = world.switch.uplink_traffic().unwrap_or_default();
            let (alarm, mut deadline) =
                (world.pace.alarm.clone(), world.next_deadline().unwrap_or(u64::MAX));
            let pace = &mut world.pace;
            pace.is_napping = core::mem::take(&mut pace.is_attended) && alarm.is_some();
            // A sender that waits for room has a deadline of now, and nobody tells it of room.
            let least = if is_held_up { (now - last_frame).min(20 * nanoseconds(NAP)) } else { 0 };
            if pace.is_napping || is_held_up {
                deadline = deadline.min(now + nanoseconds(NAP));
            }
            pace.stepper.iter_mut().for_each(|(_, alarm)| *alarm = deadline);
            let (listens, has_sleepers) = (!pace.is_napping, world.sleepers != 0);
            drop(world);
            if has_sleepers {
                lock.wake();
            }
            drop(lock);
            // A fabric that always has work must still let its drivers in.
            let time = Duration::from_nanos(deadline.saturating_sub(now).max(least).max(1000));
            match alarm {
                Some(alarm) => alarm.sleep(time, listens, last_frame == now),
                None => thread::park_timeout(time),
            }
        }
    }
}

#[cfg(not(feature = "std"))]
mod bare {
    use alloc::sync::Arc;

    use super::Time;
    use crate::lock::Lock;
    use crate::world::World;

    pub(crate) struct Pace {
        pub(crate) time: Time,
        pub(crate) is_attended: bool,
    }

    impl Pace {
        pub(crate) fn new(time: Time) -> Self {
            Self { time, is_attended: false }
        }

        pub(crate) fn is_real(&self) -> bool {
            false
        }

        pub(crate) fn enter(&mut self) -> u64 {
            0
        }

        pub(crate) fn leave_unattended(&mut self) {}

        pub(crate) fn schedule(&mut self, _: &Arc<Lock<World>>, _: u64) {}
    }
}
