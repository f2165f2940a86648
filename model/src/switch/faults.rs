//! What goes wrong with packets and links. Subnet management packets are spared, and not counted.

use alloc::vec::Vec;

use bareverbs::layout::Layout;

use super::{Jack, Switch};
use crate::fault::Faults;
use crate::subnet::PortSet;
use crate::time::nanoseconds;
use crate::wire::{Frame, LinkLayer, Lrh, MANAGEMENT_LANE};
use crate::{Fault, When};

/// The faults of the wire, by the ports whose packets they count.
#[derive(Debug)]
pub(super) struct WireFaults {
    scopes: Vec<(PortSet, Faults)>,
    /// Chooses the bits to flip, and the seed of each scope.
    random: fastrand::Rng,
}

impl WireFaults {
    pub(super) fn new(seed: u64) -> Self {
        Self { scopes: Vec::new(), random: fastrand::Rng::with_seed(seed) }
    }

    #[inline]
    pub(super) fn any(&self) -> bool {
        !self.scopes.is_empty()
    }

    /// Counts a packet from `port` in each of its scopes, and returns the first fault that strikes.
    fn strike(&mut self, port: u8, applies: fn(Fault) -> bool) -> Option<Fault> {
        let mut struck = None;
        for (_, faults) in self.scopes.iter_mut().filter(|(ports, _)| ports.contains(port)) {
            let drawn = faults.count(&applies);
            struck = struck.or_else(|| drawn.inspect(|&fault| faults.note(fault)));
        }
        struck
    }

    /// Flips a bit that the invariant CRC covers. Other damage is for the link's own CRC to find,
    /// so a frame with no such bit is lost: then it returns false.
    pub(super) fn corrupt(&mut self, layer: LinkLayer, frame: &mut Frame) -> bool {
        let Some(covered) = frame.transport_range(layer).filter(|range| !range.is_empty()) else {
            return false;
        };
        frame.seal(layer);
        let bit = self.random.u32(8 * covered.start as u32..8 * covered.end as u32);
        frame.bytes_mut()[bit as usize / 8] ^= 1 << (bit % 8);
        true
    }
}

impl Switch {
    /// Arms a fault for the packets that `ports` send.
    pub(crate) fn add_fault(&mut self, ports: PortSet, fault: Fault, when: When) {
        self.send_singly();
        let WireFaults { scopes, random } = &mut self.faults;
        let index = scopes.iter().position(|scope| scope.0 == ports).unwrap_or_else(|| {
            scopes.push((ports, Faults::new(random.u64(..))));
            scopes.len() - 1
        });
        scopes[index].1.add(fault, when);
    }

    /// The faults that were armed for just these ports, or for any.
    pub(crate) fn faults(&mut self, only: Option<PortSet>) -> impl Iterator<Item = &mut Faults> {
        let scopes = self.faults.scopes.iter_mut();
        scopes.filter(move |scope| only.is_none_or(|it| it == scope.0)).map(|scope| &mut scope.1)
    }

    /// Counts a packet against the faults, flaps its link if that is due, and returns its mishap.
    #[cold]
    pub(super) fn befall(&mut self, from: Jack, frame: &Frame) -> Option<Fault> {
        let lane = Lrh::read_from(frame.bytes()).map(|lrh| lrh.get(Lrh::LANE));
        if from.layer() == LinkLayer::InfiniBand && lane == Some(MANAGEMENT_LANE) {
            return None;
        }
        if self.socket(from.number()).up
            && let Some(Fault::LinkFlap(time)) =
                self.faults.strike(from.number(), |fault| matches!(fault, Fault::LinkFlap(_)))
        {
            self.socket(from.number()).down_until =
                Some(self.now.saturating_add(nanoseconds(time)));
            self.train(from.number(), true);
        }
        self.faults.strike(from.number(), Fault::is_mishap)
    }
}
