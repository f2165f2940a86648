//! A switch with one card on it, whose second port leads to the cards of other processes.

use alloc::boxed::Box;

use bareverbs::{Guid, Lid, Mtu};

use super::{Jack, Switch};
use crate::subnet::PortSet;
use crate::wire::{Frame, LinkLayer};

/// The card's port, and the uplink's.
const CARD: u8 = 1;
const UPLINK: u8 = 2;
/// How many frames come in before the card has its turn.
const BATCH: usize = 16;

/// The way to the other processes. It loses nothing that a living process is sent.
pub(crate) trait Uplink: Send {
    /// Sends a frame to whoever has its address. It returns false if there is no room yet.
    fn send(&mut self, frame: &Frame) -> bool;

    /// Takes the next frame that has come, if there is one.
    fn receive(&mut self, into: &mut Frame) -> bool;

    /// Tells senders that all which has been received is answered, and tells whether frames still wait
    /// to go out.
    fn commit(&mut self) -> bool;

    /// Whether the process with that address is alive, but has stopped taking our frames.
    fn is_stalled(&mut self, lid: Lid, mac: [u8; 6]) -> bool;
}

pub(super) struct Link {
    way: Box<dyn Uplink>,
    /// When a frame last went either way.
    last_frame: u64,
    is_held_up: bool,
}

impl Switch {
    /// Gives the one card the LID of that `seat`, and has the others' lead out. `seats` are their
    /// ports' GUIDs, from seat 1 on.
    #[cfg_attr(not(all(feature = "shared", target_os = "linux")), allow(dead_code))]
    pub(crate) fn add_uplink(&mut self, way: Box<dyn Uplink>, seat: u8, seats: &[(Guid, Mtu)]) {
        let layer = self.socket(CARD).layer;
        if layer == LinkLayer::InfiniBand {
            self.infiniband.share(seat, seats, [CARD, UPLINK]);
        }
        if let Some(jack) = self.attach(layer) {
            self.socket(UPLINK).is_uplink = true;
            crate::subnet::Links::set_signal(self, jack, true);
        }
        self.uplink = Some(Link { way, last_frame: 0, is_held_up: false });
    }

    /// Whether there is an uplink, and the card's link is up.
    #[cfg(feature = "std")]
    pub(crate) fn is_sharing(&self) -> bool {
        self.uplink.is_some() && self.sockets.first().is_some_and(|card| card.up)
    }

    /// When the uplink last carried a frame, and whether frames wait for room in it.
    pub(crate) fn uplink_traffic(&self) -> Option<(u64, bool)> {
        self.uplink.as_ref().map(|link| (link.last_frame, link.is_held_up))
    }

    pub(crate) fn is_stalled(&mut self, lid: Lid, mac: [u8; 6]) -> bool {
        self.uplink.as_mut().is_some_and(|link| link.way.is_stalled(lid, mac))
    }

    /// Sends what the card has for others, and takes some of what they have for it.
    pub(super) fn exchange(&mut self) -> bool {
        let Some(mut link) = self.uplink.take() else { return false };
        let (layer, mut busy) = (self.socket(CARD).layer, false);
        let jack = Jack::new(UPLINK, layer);
        while self.behind(jack).queue.front().is_some_and(|it| link.way.send(&it.frame)) {
            self.receive(jack).into_iter().for_each(|frame| self.recycle(frame));
            busy = true;
        }
        link.is_held_up = self.has_frames(jack);
        if self.socket(CARD).queue.is_empty() {
            link.is_held_up |= link.way.commit();
            for _ in 0..BATCH {
                let mut frame = self.frame();
                if !link.way.receive(&mut frame) {
                    self.recycle(frame);
                    break;
                }
                self.deliver(layer, PortSet::of(CARD), frame, None, false);
                busy = true;
            }
        }
        if busy {
            link.last_frame = self.now;
        }
        self.uplink = Some(link);
        busy
    }
}
