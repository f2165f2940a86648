//! A card's own clock, by which it stamps completions.

use core::time::Duration;

/// A reading of a card's clock. [`CardClock::between`] turns two into a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct Ticks(pub u64);

/// A card's clock. It runs freely from any start, and wraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct CardClock {
    khz: core::num::NonZeroU32,
    bits: u8,
}

impl CardClock {
    /// `None` for a card that gives no rate.
    #[doc(hidden)]
    pub fn new(khz: u32, bits: u8) -> Option<Self> {
        Some(Self { khz: khz.try_into().ok()?, bits: bits.clamp(1, u64::BITS as u8) })
    }

    /// How many times it ticks in a millisecond.
    pub fn khz(self) -> u32 {
        self.khz.get()
    }

    /// The reading after which it wraps to zero.
    pub fn last(self) -> Ticks {
        Ticks(u64::MAX >> (u64::BITS as u8 - self.bits))
    }

    /// The time from one reading to a later one, less than one wrap after it.
    pub fn between(self, earlier: Ticks, later: Ticks) -> Duration {
        let (ticks, khz) = (later.0.wrapping_sub(earlier.0) & self.last().0, u64::from(self.khz()));
        Duration::from_millis(ticks / khz) + Duration::from_nanos(ticks % khz * 1_000_000 / khz)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_between_readings_allows_for_a_wrap() {
        let clock = CardClock::new(156_250, 48).unwrap();
        assert_eq!(clock.between(Ticks(0xffff_ffff_fffb), Ticks(5)), Duration::from_nanos(64));
        assert_eq!(clock.between(Ticks(0), Ticks(156_250_000 * 3600)), Duration::from_secs(3600));
        assert_eq!(CardClock::new(0, 48), None);
    }
}
