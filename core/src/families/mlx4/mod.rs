//! Mellanox ConnectX, ConnectX-2 and ConnectX-3.

mod completion;
mod decode;
mod firmware;
pub mod layout;
pub(crate) mod queues;
mod send;
#[cfg(feature = "json")]
mod timeline;

use crate::decode::walk::Catalog;
pub use crate::families::hcr::firmware::raw::Command;
use crate::families::hcr::firmware::{Family, Firmware, bring_up};
use crate::families::{Driver, Match, Measured, Opened, Quirks};
use crate::families::{hcr, mellanox};
use crate::hal::Platform;
use crate::{Profile, Result};
use layout::{PCI_VENDOR, UAR_BAR};
pub(crate) use send::SendRing;

pub(crate) type CompletionRing = mellanox::completion::CompletionRing<completion::Format>;
pub(crate) type RecvRing = mellanox::recv::RecvRing<completion::Format>;
pub(crate) type SharedRing = mellanox::shared::SharedRing<completion::Format>;

/// The family's row of the table.
pub(crate) struct Mlx4;

impl Driver for Mlx4 {
    const QUIRKS: Quirks =
        Quirks { has_roce: true, timestamps_hide_source: true, keeps_qp1: true, ..Quirks::NONE };
    const DOORBELLS: (u8, u64) = (UAR_BAR, 0);
    const CATALOG: &'static Catalog = &decode::CATALOG;

    type Control = Firmware<firmware::Mlx4>;
    type Qp = hcr::firmware::qp::Qp<firmware::Mlx4>;
    type Mr = hcr::firmware::keys::Region<firmware::Mlx4>;
    type Watcher = hcr::trace::CommandWatcher<{ firmware::Mlx4::TOGGLES }>;

    fn identify(vendor: u16, device: u16) -> Option<Match> {
        match Some(device).filter(|_| vendor == PCI_VENDOR)? {
            0x1002 | 0x1004 => Some(Match::Refuses("a ConnectX virtual function")),
            0x6368 | 0x6750 | 0x6372 | 0x675a | 0x6764 | 0x676e | 0x6778 => Some(Match::Drives),
            0x6340 | 0x634a | 0x6354 | 0x6732 | 0x673c | 0x6746 | 0x1000..=0x1010 => {
                Some(Match::Drives)
            }
            _ => None,
        }
    }

    fn open(platform: &'static dyn Platform, profile: &Profile) -> Result<Opened<Self::Control>> {
        bring_up::open(platform, profile)
    }

    fn measure(platform: &'static dyn Platform, profile: &Profile) -> Result<Measured> {
        bring_up::measure::<firmware::Mlx4>(platform, profile)
    }

    #[cfg(feature = "json")]
    fn explainer(_: u16, _: u16) -> Option<super::AnyExplainer> {
        Some(hcr::timeline::explainer(timeline::ConnectX::default()))
    }
}
