//! NVIDIA (Mellanox) Connect-IB, ConnectX-4 and later, and BlueField.

mod completion;
mod decode;
mod firmware;
pub mod layout;
pub(crate) mod queues;
mod send;
#[cfg(feature = "json")]
mod timeline;
mod trace;

pub use firmware::raw::command;
use layout::{PCI_VENDOR, SEGMENT_BYTES};
pub(crate) use send::SendRing;

use crate::decode::walk::Catalog;
use crate::families::{Driver, Match, Measured, Opened, Quirks, mellanox};
use crate::hal::Platform;
use crate::{Profile, Result};

pub(crate) type CompletionRing = mellanox::completion::CompletionRing<completion::Format>;
pub(crate) type RecvRing = mellanox::recv::RecvRing<completion::Format>;
pub(crate) type SharedRing = mellanox::shared::SharedRing<completion::Format>;

/// The family's row of the table.
#[derive(Debug)]
pub(crate) struct Mlx5;

impl Driver for Mlx5 {
    /// A window has one entry, which counts its bytes in 31 bits (rdma-core, `set_bind_wr`). On
    /// Ethernet, a CQE's service level says which header the packet had (Linux, `handle_responder`).
    const QUIRKS: Quirks =
        Quirks { has_roce: true, window_bytes: 1 << 31, hides_priority: true, ..Quirks::NONE };
    const DOORBELLS: (u8, u64) = (0, SEGMENT_BYTES as u64);
    const CATALOG: &'static Catalog = &decode::CATALOG;

    type Control = firmware::Firmware;
    type Qp = firmware::Qp;
    type Mr = firmware::Region;
    type Watcher = trace::CommandWatcher;

    /// The IDs are those of rdma-core's `mlx5_hca_table`.
    fn identify(vendor: u16, device: u16) -> Option<Match> {
        match Some(device).filter(|_| vendor == PCI_VENDOR)? {
            0x1011 | 0x1012 => Some(Match::Refuses("a Connect-IB")),
            0x1014 | 0x1016 | 0x1018 | 0x101a | 0x101c | 0x101e | 0xa2d3 => {
                Some(Match::Refuses("a ConnectX virtual function"))
            }
            0x1013..=0x101f | 0x1021 | 0x1023 | 0x1025 | 0x1027 | 0x2101 => Some(Match::Drives),
            0xa2d2 | 0xa2d6 | 0xa2dc | 0xa2df => Some(Match::Drives),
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
        Some(alloc::boxed::Box::new(timeline::ConnectX::default()))
    }
}
