//! What goes wrong with packets, and when.

use alloc::vec::Vec;

/// Something that happens to a packet on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mishap {
    /// It never arrives.
    Loss,
    /// It arrives twice.
    Duplication,
    /// The next packet for the same port overtakes it.
    Reordering,
    /// One of its bits is flipped, for the receiver's CRC check to find.
    Corruption,
}

/// A rule for which packets meet a [`Mishap`]. Subnet management packets are spared, and not counted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PacketFault {
    mishap: Mishap,
    trigger: Trigger,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trigger {
    /// Of every 2^32 packets.
    Rate(u64),
    /// Packets to go, with the one that is hit.
    Countdown(u64),
}

impl PacketFault {
    /// Hits each packet with probability `rate`, by the fabric's seed: none at 0, all from 1 up.
    pub fn at_rate(mishap: Mishap, rate: f64) -> Self {
        Self { mishap, trigger: Trigger::Rate((rate * (1u64 << 32) as f64) as u64) }
    }

    /// Hits one packet: the `n`th after the rule is added, where 1 is the next.
    pub fn nth(mishap: Mishap, n: u64) -> Self {
        Self { mishap, trigger: Trigger::Countdown(n) }
    }
}

#[derive(Debug)]
pub(super) struct Faults {
    pub rules: Vec<PacketFault>,
    pub random: fastrand::Rng,
}

impl Faults {
    pub(super) fn new(seed: u64) -> Self {
        Self { rules: Vec::new(), random: fastrand::Rng::with_seed(seed) }
    }

    /// Counts a packet against every rule, and returns the mishap of the first that hits it.
    pub(super) fn draw(&mut self) -> Option<Mishap> {
        let mut drawn = None;
        self.rules.retain_mut(|rule| {
            let hit = match &mut rule.trigger {
                Trigger::Rate(rate) => u64::from(self.random.u32(..)) < *rate,
                Trigger::Countdown(left) => {
                    let hit = *left == 1;
                    *left = left.saturating_sub(1);
                    hit
                }
            };
            drawn = drawn.or(hit.then_some(rule.mishap));
            rule.trigger != Trigger::Countdown(0)
        });
        drawn
    }
}
