//! Soft-RoCE: rings that the Linux kernel shares with a process, and works through as a card would.
//!
//! The kernel allocates the rings and keeps their indices at their start. It hands back each
//! request's 64-bit tag, in which we say which request of which queue it was.

mod completion;
mod decode;
pub(crate) mod layout;
pub(crate) mod queues;
mod recv;
mod send;

pub(crate) use completion::CompletionRing;
pub(crate) use recv::{RecvRing, SharedRing};
pub(crate) use send::SendRing;

use crate::backend::{Control, MrObject, QpObject};
use crate::decode::walk::Catalog;
use crate::families::{Driver, Match, Measured, Opened, Quirks};
use crate::hal::Platform;
use crate::{Error, Profile, Result};

const NO_CARD: Error = Error::Invalid("Soft-RoCE is no PCI card: only Linux can open it");

/// The family's row of the table. It has no PCI IDs, so nothing is ever brought up or traced.
pub(crate) struct Rxe;

impl Driver for Rxe {
    /// See Linux's `get_srq_wqe`.
    const QUIRKS: Quirks = Quirks { strands_receives: true, has_roce: true, ..Quirks::NONE };
    const DOORBELLS: (u8, u64) = (0, 0);
    const CATALOG: &'static Catalog = &decode::CATALOG;

    type Control = dyn Control;
    type Qp = dyn QpObject;
    type Mr = dyn MrObject;
    type Watcher = ();

    fn identify(_: u16, _: u16) -> Option<Match> {
        None
    }

    fn open(_: &'static dyn Platform, _: &Profile) -> Result<Opened<Self::Control>> {
        Err(NO_CARD)
    }

    fn measure(_: &'static dyn Platform, _: &Profile) -> Result<Measured> {
        Err(NO_CARD)
    }

    #[cfg(feature = "json")]
    fn explainer(_: u16, _: u16) -> Option<super::AnyExplainer> {
        None
    }
}
