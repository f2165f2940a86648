//! The half of the data path that is the same for every family.
//!
//! A family only encodes WQEs ([`Ring`]) and decodes CQEs ([`Completes`]). Room, identifiers, buffers
//! and every check on what the card reports are handled here, once.

mod backlog;
mod cqe;
mod cursor;
mod descriptor;
mod flush;
mod hold;
mod matching;
mod poller;
mod ring;
mod run;
mod segments;
mod shared;
mod signals;
mod table;
mod work;
mod work_queue;

pub(crate) use cqe::{Completes, CqCursor, Cqe, FLUSH_ALL, Failure, Role};
pub(crate) use cursor::{Cursor, PostCursor, Recording};
pub(crate) use descriptor::{DESCRIPTOR_UNIT, Descriptors, Outline};
pub(crate) use hold::Hold;
pub(crate) use matching::Cqes;
pub use poller::Completed;
pub(crate) use poller::{MOST_IN_A_RING, Poller, Tables};
pub(crate) use ring::{Ring, Shape, SharedReceives};
pub(crate) use segments::{SHORT_COPY, Segments, copy_short, copy_words};
pub(crate) use shared::{FreeList, SharedSlots};
pub(crate) use signals::{FAILED, Signals};
pub(crate) use table::Table;
pub use work::Payload;
pub(crate) use work::{Action, Address, Bound, Work, verb};
pub(crate) use work_queue::{FIRST, PostedWr, SIGNALED, Side, WorkQueue};

/// Tells the compiler that a test nearly always holds.
#[inline(always)]
pub(crate) fn likely(holds: bool) -> bool {
    if !holds {
        core::hint::cold_path();
        return false;
    }
    true
}
