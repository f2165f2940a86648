//! The built-in subnet manager.
//!
//! It lives in the switch and sets ports directly rather than by datagram, so it needs no help
//! from any host. It acts only when a link trains, and so does not fight a real one.

use bareverbs::Lid;

use super::mad::PortInfo;
use super::settings::Settings;
use super::{Port, PortEvent, PortState};

/// The LID of the switch, and so of the manager.
const MANAGER_LID: Lid = Lid(1);
/// The longest that a packet lives, as a power of two of 4.096 µs: a second, as is customary.
const SUBNET_TIMEOUT: u8 = 18;

/// What the manager gives a port.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Assignment {
    pub lid: Lid,
}

impl Assignment {
    /// For what is behind switch port `port`; 0 is the switch itself. A card keeps its LID for good.
    pub(crate) fn behind(port: u8) -> Self {
        Self { lid: Lid(MANAGER_LID.0 + u16::from(port)) }
    }

    pub(super) fn apply(self, settings: &mut Settings) {
        settings.info.set(PortInfo::LID, self.lid);
        settings.info.set(PortInfo::LMC, 0);
        settings.info.set(PortInfo::SM_LID, MANAGER_LID);
        settings.info.set(PortInfo::SUBNET_TIMEOUT, SUBNET_TIMEOUT);
        settings.state = PortState::Active;
    }
}

impl Port {
    pub(super) fn adopt(&mut self, assignment: Assignment) {
        if self.lid() != assignment.lid {
            self.raise(PortEvent::LidChanged);
        }
        assignment.apply(&mut self.settings);
    }
}
