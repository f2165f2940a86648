//! The cable between a card's port and the switch.

use bareverbs::{Guid, Mtu};

use super::Assignment;
use crate::wire::LinkLayer;

/// A port of the switch, as the card that is plugged into it knows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Jack {
    number: u8,
    layer: LinkLayer,
}

impl Jack {
    pub(crate) fn new(number: u8, layer: LinkLayer) -> Self {
        Self { number, layer }
    }

    pub(crate) fn layer(self) -> LinkLayer {
        self.layer
    }

    pub(crate) fn number(self) -> u8 {
        self.number
    }
}

/// The switch's end of each link, which is all of the switch that a card's port sees.
pub(crate) trait Links {
    /// Switches the card's end of the link on or off.
    fn set_signal(&mut self, jack: Jack, signal: bool);

    /// Whether the card's end of the link is on.
    fn signal(&self, jack: Jack) -> bool;

    /// While the link is up, a number that differs from the last time that it was.
    fn training(&self, jack: Jack) -> Option<u32>;

    /// What the built-in subnet manager gives to the card's port, if that manager is on.
    fn assignment(&mut self, jack: Jack, guid: Guid, mtu: Mtu) -> Option<Assignment>;
}
