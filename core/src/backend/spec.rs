//! What a backend is asked to create, and what it hands back.

use core::ptr::NonNull;

use super::{
    AddressVector, AnyMr, AnyQp, CompletionRing, CqObject, Id, Object, Owned, RecvRing, SendRing,
    SharedRing, SrqObject,
};
use crate::hal::BusAddr;
use crate::types::Service;
use crate::{Access, Lkey, QpAttributes, QpSizes, QpState, Rkey};

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub struct MrSpec {
    /// Its protection domain.
    pub pd: Id,
    /// Its first byte.
    pub start: NonNull<u8>,
    /// How work requests and peers name that byte: its IOVA. It is the CPU's address, unless the
    /// memory has a `bus` address; then it may be any that fits the backend's [`Placement`].
    pub address: u64,
    /// Its size, which is not zero.
    pub len: usize,
    /// Its bus address, if it is whole pages from the device's own DMA allocator. Other memory
    /// has to be mapped.
    pub bus: Option<BusAddr>,
    /// What it may be used for.
    pub access: Access,
    /// Where its pages come from.
    pub backing: Backing,
}

/// Where a region's pages come from. A backend is asked only for what its features offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// They stay in place while the region lives.
    Pinned,
    /// The card asks for each when it needs it.
    OnDemand,
    /// They are those of the dma-buf with that file descriptor, from the region's address on. The
    /// region has no `start`.
    DmaBuf(i32),
}

// SAFETY: the pointer is only a description.
unsafe impl Send for MrSpec {}
// SAFETY: as above.
unsafe impl Sync for MrSpec {}

/// The part of a region's address that a card uses as an offset in one of the region's pages.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// The address must have the same offset in a page as this one.
    pub like: u64,
    /// The largest page that the region may get: a power of two, up to [`LARGEST_PAGE`].
    pub page: u64,
}

/// No card has larger pages.
pub const LARGEST_PAGE: u64 = 1 << 31;

impl Placement {
    /// The placement that allows one page for all `len` bytes.
    pub fn whole(like: u64, len: usize) -> Self {
        Self { like, page: (len as u64).clamp(4096, LARGEST_PAGE).next_power_of_two() }
    }
}

/// A region's keys.
#[derive(Clone, Copy, Debug)]
pub struct Keys {
    /// For local requests.
    pub local: Lkey,
    /// For peers.
    pub remote: Rkey,
}

/// A registered region.
#[derive(Debug)]
pub struct NewMr {
    /// The region.
    pub object: AnyMr,
    /// Its keys.
    pub keys: Keys,
}

/// A memory window.
#[derive(Debug)]
pub struct NewWindow {
    /// The window.
    pub object: Owned<dyn Object>,
    /// Its first key. Each bind changes the low byte.
    pub rkey: Rkey,
}

/// An address handle.
#[derive(Debug)]
pub struct NewAddress {
    /// The handle, if the card or the kernel keeps one.
    pub object: Option<Owned<dyn Object>>,
    /// What a datagram's descriptor needs.
    pub vector: AddressVector,
}

/// A completion queue to create.
#[derive(Clone, Copy, Debug)]
pub struct CqSpec {
    /// The least number of completions that it holds.
    pub capacity: u32,
    /// The completion vector for its events, or `None` if it will never be armed.
    pub vector: Option<u32>,
    /// Whether its CQEs carry the card's clock.
    pub timestamps: bool,
}

impl CqSpec {
    /// One for a driver's own use.
    pub(crate) fn plain(capacity: u32) -> Self {
        Self { capacity, vector: Some(0), timestamps: false }
    }
}

/// A completion queue's ring.
#[derive(Debug)]
pub struct NewRing {
    /// The ring.
    pub ring: CompletionRing,
    /// How many completions it holds.
    pub capacity: u32,
}

/// A completion queue.
#[derive(Debug)]
pub struct NewCq {
    /// The queue.
    pub object: Owned<dyn CqObject>,
    /// Its ring.
    pub ring: NewRing,
}

/// A queue pair to create.
#[derive(Clone, Copy, Debug)]
pub struct QpSpec {
    /// Its transport; never `XrcReceive`.
    pub service: Service,
    /// Its protection domain.
    pub pd: Id,
    /// Where sends complete.
    pub send_cq: Id,
    /// Where receives complete.
    pub recv_cq: Id,
    /// Where receives come from, if not from a queue of its own.
    pub srq: Option<Id>,
    /// The least sizes.
    pub sizes: QpSizes,
    /// Whether it would like to push descriptors to the card, where that is possible.
    pub low_latency: bool,
    /// Whether it is an Ethernet port's QP1. Only our own connection manager asks for that.
    pub is_qp1: bool,
}

/// The data path of a queue pair. A ring of no depth is never written.
#[derive(Debug)]
pub struct QpRings {
    /// The send queue.
    pub send: SendRing,
    /// The receive queue.
    pub recv: RecvRing,
    /// The depths that were asked for, and the other sizes as the rings really have them.
    pub sizes: QpSizes,
}

/// A queue pair.
#[derive(Debug)]
pub struct NewQp {
    /// The queue pair. Its number is the QPN.
    pub object: AnyQp,
    /// What its completions carry to name it; for most families, the QPN.
    pub key: u32,
    /// Its rings.
    pub rings: QpRings,
}

/// A step of the queue pair state machine.
#[derive(Clone, Copy, Debug)]
pub struct Transition<'a> {
    /// The present state, as far as it is known. Any state may have become `Error`.
    pub from: QpState,
    /// The state to reach.
    pub to: QpState,
    /// The attributes that this step sets.
    pub changes: &'a QpAttributes,
    /// Every attribute set since the last reset, this step's included.
    pub all: &'a QpAttributes,
}

/// A shared receive queue to create.
#[derive(Clone, Copy, Debug)]
pub struct SrqSpec {
    /// Its protection domain.
    pub pd: Id,
    /// How many receives may be outstanding.
    pub depth: u32,
    /// The least number of scatter entries that a receive may have.
    pub sges: u32,
    /// For XRC: its domain and its completion queue.
    pub xrc: Option<(Id, Id)>,
}

/// A shared receive queue.
#[derive(Debug)]
pub struct NewSrq {
    /// The queue.
    pub object: Owned<dyn SrqObject>,
    /// Its ring, with entries `0..=depth` linked in order.
    pub ring: SharedRing,
    /// How many scatter entries a receive may have.
    pub sges: u32,
}
