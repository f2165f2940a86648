//! The data path's neutral half: what a family's rings must do, and what the poster and the poller
//! of a queue share.
//!
//! A family only encodes and decodes. Room, identifiers, buffers and every check on what the card
//! reports are handled here, once.

mod descriptor;
mod entry;
mod finish;
mod flush;
mod gate;
mod hold;
mod poller;
mod ring;
mod run;
mod segments;
mod shared;
mod sweep;
mod table;
mod track;
mod window;
mod work;

pub(crate) use descriptor::{DESCRIPTOR_UNIT, Descriptors, Outline};
pub(crate) use entry::{Arrival, Completes, Entry, Extra, Failure, RESIZE_POLL, Role};
#[allow(unused_imports, reason = "only some families flush in software")]
pub(crate) use flush::{FLUSH_ALL, FLUSHING};
pub(crate) use gate::{Gate, Waker};
pub(crate) use hold::Hold;
pub use poller::Done;
pub(crate) use poller::{Poller, Tables};
pub(crate) use ring::{Receives, Ring, Sends, SharedReceives};
pub(crate) use run::Run;
pub(crate) use segments::{SHORT_COPY, Segments, copy_short, copy_words};
pub(crate) use shared::{FreeList, SharedSlots};
pub(crate) use table::Table;
pub(crate) use track::{FIRST, Note, SIGNALED, Shape, Side, Track};
pub(crate) use window::Window;
pub use work::Payload;
pub(crate) use work::{Action, Bind, Target, Work};

/// Keeps a test that nearly always holds a branch of its own, with the other way out of line.
#[inline]
pub(crate) fn likely(holds: bool) -> bool {
    if !holds {
        core::hint::cold_path();
        return false;
    }
    true
}
