//! The seam between the verbs and whoever creates queues: our firmware drivers, or a kernel.
//!
//! Only this project's own adapters use it. It is not part of the public API, and may change in
//! any release.

mod any;
mod clock;
mod control;
mod host;
pub mod manager;
mod object;
mod spec;

pub(crate) use any::AnyControl;
pub use any::{AnyMr, AnyQp};
pub use clock::read_clock;
pub use control::{Control, Services, Setup};
pub use host::Host;
pub(crate) use object::stopped;
pub use object::{CqObject, Id, MrObject, Object, Owned, QpObject, SrqObject, await_last_receive};
pub use spec::*;

pub use crate::families::{CompletionRing, RecvRing, SendRing, SharedRing};
pub use crate::memory::{
    Allocator, Counted, Dma, DmaBuffer, Doorbell, List, Private, Record, Records,
};
pub use crate::sync::{Deadline, Lock};
pub use crate::types::{AddressVector, Service};

macro_rules! queues {
    (() $($(#[$doc:meta])* $vis:vis $family:ident $feature:literal $module:ident $rings:tt;)*) => {$(
        #[doc = concat!("The queues of ", $feature, ", for a backend to hand to a card or a kernel.")]
        #[cfg(feature = $feature)]
        pub mod $module {
            pub use crate::families::$module::queues::*;
        }
    )*};
}

crate::families::families!(queues, ());
