//! The clock behind the driver's deadlines.

use std::sync::{Condvar, LazyLock, Mutex};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use bareverbs::hal::Clock;

/// A pause shorter than this is not worth a timer interrupt.
const LONGEST_SPIN: Duration = Duration::from_micros(50);

#[derive(Debug)]
pub struct Uptime(Instant);

impl Uptime {
    pub fn new() -> Self {
        Self(Instant::now())
    }
}

impl Clock for Uptime {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    /// Hermit's `sleep` spins for anything under 10 ms, which is nearly every pause of a driver. A
    /// timed wait blocks, so that the CPU halts or a less urgent thread runs.
    fn pause(&self, duration: Duration) {
        if duration <= LONGEST_SPIN {
            thread::sleep(duration);
        } else if let Ok(guard) = Mutex::new(()).lock() {
            drop(Condvar::new().wait_timeout_while(guard, duration, |()| true));
        }
    }

    /// The date at the first call, in nanoseconds.
    fn seed(&self) -> u64 {
        static DATE: LazyLock<SystemTime> = LazyLock::new(SystemTime::now);
        DATE.duration_since(SystemTime::UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
    }
}
