//! The addresses by which peers name [`Exposed`](crate::Exposed) memory. None is given out twice.
//!
//! A key has few bits and comes back in the end. So it is the address that keeps an old
//! [`Remote`](crate::Remote) from naming new memory.

use spin::mutex::SpinMutex;

use crate::backend::Placement;
use crate::hal::Clock;
use crate::{Error, Result};

/// The addresses are a circle of this many bytes, which a program goes round at most once.
const CIRCLE: u64 = 1 << 63;
/// Where the circle starts. No user's pointer and no zero-based window reaches it, so an old
/// address does not fall in a raw region or a window either.
const FIRST: u64 = 1 << 62;

/// One for all devices, so that a card that is opened again carries on where it was. It is a lock
/// because some CPUs have no 64-bit atomics.
static PROGRESS: SpinMutex<Progress> = SpinMutex::new(Progress { began: None, used: 0 });

struct Progress {
    /// The clock's nanoseconds at the first address. They tell runs apart where there is no seed.
    began: Option<u64>,
    used: u64,
}

/// The address for `len` bytes.
pub(super) fn take(clock: &dyn Clock, len: usize, placement: Placement) -> Result<u64> {
    /// 2⁶⁴ over the golden ratio. As a factor, it puts close numbers far apart.
    const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
    let (seed, now) = (clock.seed(), clock.now().as_nanos() as u64);
    let mut progress = PROGRESS.lock();
    let origin = (seed ^ *progress.began.get_or_insert(now)).wrapping_mul(SPREAD);
    progress.advance(origin, len as u64, placement)
}

impl Progress {
    /// Takes the next `len` bytes of the circle that fit, counting from `origin`.
    fn advance(&mut self, origin: u64, len: u64, placement: Placement) -> Result<u64> {
        let align = |at: u64| at + (placement.like.wrapping_sub(at) & (placement.page - 1));
        let next = origin.wrapping_add(self.used) % CIRCLE;
        // A region cannot lie across the circle's end.
        let fits = align(next).saturating_add(len) <= CIRCLE;
        let start = align(if fits { next } else { CIRCLE });
        let used = self.used.saturating_add(start - next).saturating_add(len);
        if used > CIRCLE {
            return Err(Error::Invalid("the program has used all 2^63 bytes of remote addresses"));
        }
        self.used = used;
        Ok(FIRST + start % CIRCLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: Placement = Placement { like: 0, page: 4096 };

    #[test]
    fn an_address_keeps_its_offset_in_the_page_and_follows_the_last_region() {
        let mut progress = Progress { began: None, used: 0 };
        let huge = Placement { like: 0x7f12_3456_7000, page: 2 << 20 };
        assert_eq!(progress.advance(5, 4097, PAGE), Ok(FIRST + 0x1000));
        assert_eq!(progress.advance(5, 1, PAGE), Ok(FIRST + 0x3000));
        assert_eq!(progress.advance(5, 1, huge), Ok(FIRST + 0x16_7000));
        assert_eq!(progress.advance(5, 1, huge), Ok(FIRST + 0x36_7000));
    }

    #[test]
    fn the_addresses_wrap_once_and_end_before_the_first() {
        let (mut progress, origin) = (Progress { began: None, used: 0 }, u64::MAX - 0x1fff);
        assert_eq!(progress.advance(origin, 0x1000, PAGE), Ok(FIRST + CIRCLE - 0x2000));
        assert_eq!(progress.advance(origin, 0x1001, PAGE), Ok(FIRST));
        assert!(progress.advance(origin, u64::MAX, PAGE).is_err());
        assert_eq!(progress.advance(origin, CIRCLE - 0x4000, PAGE), Ok(FIRST + 0x2000));
        assert!(progress.advance(origin, 1, PAGE).is_err());
    }
}
