//! Plain values that the verbs, the queues and the drivers all use.

mod clock;
mod completion;
pub(crate) mod connection;
mod event;
mod info;
mod memory;
mod path;
mod qp;

pub use completion::Completion;
pub(crate) use completion::{Details, Extra, Summary};
pub use memory::Sge;
pub(crate) use memory::bounds;
pub use path::AddressVector;
pub use public::*;
pub use qp::Service;

/// What the crate's root offers.
pub(crate) mod public {
    pub use super::clock::{CardClock, Ticks};
    pub use super::completion::{Notify, Opcode, Source, Status};
    pub use super::event::{Event, PortEvent, QpEvent};
    pub use super::info::{
        DeviceInfo, Features, GidEntry, GidKind, Limits, LinkLayer, PortInfo, PortState,
        RoceVersions,
    };
    pub use super::memory::{Access, Remote, RemoteRange, WindowKind};
    pub use super::path::{GRH_BYTES, Path, Route};
    pub use super::qp::{AlternatePath, Attribute, Migration, QpAttributes, QpSizes, QpState};
}
