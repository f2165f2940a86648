//! Virtual time, which is counted in nanoseconds.

use core::time::Duration;

pub(crate) fn nanoseconds(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}
