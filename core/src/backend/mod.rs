//! The seam between the verbs and whoever creates queues: our firmware drivers, or a kernel.
//!
//! Only this project's own adapters use it. It is not part of the public API, and may change in
//! any release.

mod control;
mod host;
mod object;
mod spec;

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

/// The queues of the mlx4 family, for a backend to put in a card's or a kernel's hands.
#[cfg(feature = "mlx4")]
pub mod mlx4 {
    pub use crate::families::mlx4::queues::*;
}

/// The queues of the mthca family.
#[cfg(feature = "mthca")]
pub mod mthca {
    pub use crate::families::mthca::queues::*;
}

/// The queues of the bnxt_re family, likewise.
#[cfg(feature = "bnxt_re")]
pub mod bnxt_re {
    pub use crate::families::bnxt_re::queues::*;
}

/// Soft-RoCE's rings, over memory that the kernel shares.
#[cfg(feature = "rxe")]
pub mod rxe {
    pub use crate::families::rxe::queues::*;
}
