//! Mellanox InfiniHost: Tavor, which has its own memory, and the mem-free Arbel and Sinai.
//!
//! Each ring is written once, with the variant as a constant: a queue has its variant's code from
//! the moment that it is created.

mod completion;
mod decode;
mod firmware;
pub mod layout;
pub(crate) mod queues;
mod recv;
mod send;
mod shared;
#[cfg(feature = "json")]
mod timeline;

use crate::decode::walk::Catalog;
use crate::families::hcr;
pub use crate::families::hcr::firmware::raw::Command;
use crate::families::hcr::firmware::{Family, Firmware, bring_up};
use crate::families::{Driver, Match, Measured, Opened, Quirks};
use crate::hal::Platform;
use crate::{Profile, Result};
use layout::{Chip, UAR_BAR, Variant};

macro_rules! variants {
    ($($module:ident = $arbel:literal),*) => {$(
        pub(crate) mod $module {
            pub type SendRing = super::send::SendRing<$arbel>;
            pub type RecvRing = super::recv::RecvRing<$arbel>;
            pub type SharedRing = super::shared::SharedRing<$arbel>;
            pub type CompletionRing = super::completion::CompletionRing<$arbel>;
        }
    )*};
}
variants!(tavor = false, arbel = true);

/// The family's row of the table.
pub(crate) struct Mthca;

impl Driver for Mthca {
    const QUIRKS: Quirks = Quirks::NONE;
    const DOORBELLS: (u8, u64) = (UAR_BAR, 0);
    const CATALOG: &'static Catalog = &decode::CATALOG;

    type Control = Firmware<firmware::Mthca>;
    type Qp = hcr::firmware::qp::Qp<firmware::Mthca>;
    type Mr = hcr::firmware::keys::Region<firmware::Mthca>;
    type Watcher = hcr::trace::CommandWatcher<{ firmware::Mthca::TOGGLES }>;

    fn identify(vendor: u16, device: u16) -> Option<Match> {
        Variant::of(vendor, device).map(|_| match Chip(device) {
            // A platform reaches one function, and so could not set the bridge up again.
            Chip::TAVOR => Match::Refuses("a PCI-X InfiniHost, whose reset also clears its bridge"),
            _ => Match::Drives,
        })
    }

    fn open(platform: &'static dyn Platform, profile: &Profile) -> Result<Opened<Self::Control>> {
        bring_up::open(platform, profile)
    }

    fn measure(platform: &'static dyn Platform, profile: &Profile) -> Result<Measured> {
        bring_up::measure::<firmware::Mthca>(platform, profile)
    }

    #[cfg(feature = "json")]
    fn explainer(vendor: u16, device: u16) -> Option<super::AnyExplainer> {
        Variant::of(vendor, device).map(hcr::timeline::explainer)
    }
}
