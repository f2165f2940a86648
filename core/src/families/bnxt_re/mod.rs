//! Broadcom NetXtreme RoCE cards.

mod bell;
mod completion;
mod cqe;
mod decode;
mod firmware;
pub mod layout;
pub(crate) mod queues;
mod recv;
mod send;
#[cfg(feature = "json")]
mod timeline;
mod trace;

pub(crate) use completion::CompletionRing;
pub use firmware::raw::{command, request};
use layout::{DOORBELL_BAR, VENDOR_ID};
pub(crate) use recv::{RecvRing, SharedRing};
pub(crate) use send::SendRing;

use crate::decode::walk::Catalog;
use crate::families::{Driver, Match, Measured, Opened, Quirks};
use crate::hal::Platform;
use crate::{Profile, Result};

/// The family's row of the table.
#[derive(Debug)]
pub(crate) struct BnxtRe;

impl Driver for BnxtRe {
    /// See Linux's `bnxt_qplib_process_flush_list` and `bnxt_qplib_cq_process_terminal`.
    const QUIRKS: Quirks = Quirks {
        flushes_in_software: true,
        has_terminal_cqes: true,
        has_roce: true,
        ..Quirks::NONE
    };
    const DOORBELLS: (u8, u64) = (DOORBELL_BAR, 0);
    const CATALOG: &'static Catalog = &decode::CATALOG;

    type Control = firmware::Firmware;
    type Qp = firmware::Qp;
    type Mr = firmware::Key;
    type Watcher = trace::CommandWatcher;

    fn identify(vendor: u16, device: u16) -> Option<Match> {
        match Some(device).filter(|_| vendor == VENDOR_ID)? {
            0x1750..=0x1752 | 0x1800..=0x1805 => Some(Match::Drives),
            0x1606 | 0x16c1 | 0x16e5 | 0x1806..=0x1809 | 0x1819 | 0x181b | 0xd800 => {
                Some(Match::Refuses("a NetXtreme virtual function"))
            }
            0x1605 | 0x1614 | 0x16c0 | 0x16ce..=0x16f1 | 0x1760..=0x1763 | 0xd802 | 0xd804 => {
                Some(Match::Refuses(firmware::OTHER_GENERATION))
            }
            _ => None,
        }
    }

    fn open(platform: &'static dyn Platform, profile: &Profile) -> Result<Opened<Self::Control>> {
        firmware::open(platform, profile)
    }

    fn measure(platform: &'static dyn Platform, profile: &Profile) -> Result<Measured> {
        firmware::measure(platform, profile)
    }

    #[cfg(feature = "json")]
    fn explainer(_: u16, _: u16) -> Option<super::AnyExplainer> {
        Some(alloc::boxed::Box::new(BnxtRe))
    }
}
