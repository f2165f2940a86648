//! The one lock around a fabric: the system's where there is one, and a spin lock on bare metal.

#[cfg(not(feature = "std"))]
pub(crate) use bare::*;
#[cfg(feature = "std")]
pub(crate) use hosted::*;

#[cfg(feature = "std")]
mod hosted {
    use core::time::Duration;
    use std::sync::{Condvar, Mutex, PoisonError};

    pub(crate) type Guard<'a, T> = std::sync::MutexGuard<'a, T>;

    pub(crate) struct Lock<T>(Mutex<T>, Condvar);

    impl<T> Lock<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(Mutex::new(value), Condvar::new())
        }

        /// A panic under the lock must not turn every later `drop` into a second panic.
        pub(crate) fn lock(&self) -> Guard<'_, T> {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)
        }

        /// Gives other threads up to `time` in which to call [`wake`](Self::wake).
        pub(crate) fn wait<'a>(&'a self, guard: Guard<'a, T>, time: Duration) -> Guard<'a, T> {
            self.1.wait_timeout(guard, time).unwrap_or_else(PoisonError::into_inner).0
        }

        pub(crate) fn wake(&self) {
            self.1.notify_all();
        }
    }

    pub(crate) use std::thread::{sleep, yield_now};

    /// Measures real time.
    pub(crate) struct Stopwatch(std::time::Instant);

    impl Stopwatch {
        pub(crate) fn start() -> Self {
            Self(std::time::Instant::now())
        }

        pub(crate) fn left_of(&self, time: Duration) -> Option<Duration> {
            time.checked_sub(self.0.elapsed())
        }
    }
}

#[cfg(not(feature = "std"))]
mod bare {
    use core::time::Duration;

    pub(crate) type Guard<'a, T> = spin::mutex::SpinMutexGuard<'a, T>;

    pub(crate) struct Lock<T>(spin::mutex::SpinMutex<T>);

    impl<T> Lock<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(spin::mutex::SpinMutex::new(value))
        }

        pub(crate) fn lock(&self) -> Guard<'_, T> {
            self.0.lock()
        }

        pub(crate) fn wait<'a>(&'a self, guard: Guard<'a, T>, _: Duration) -> Guard<'a, T> {
            guard
        }

        pub(crate) fn wake(&self) {}
    }

    pub(crate) fn yield_now() {}

    pub(crate) fn sleep(_: Duration) {}

    /// With no real clock, every real wait is over at once.
    pub(crate) struct Stopwatch;

    impl Stopwatch {
        pub(crate) fn start() -> Self {
            Self
        }

        pub(crate) fn left_of(&self, _: Duration) -> Option<Duration> {
            None
        }
    }
}
