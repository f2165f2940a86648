//! The memory behind mlx5's queues, sized as both the firmware and the kernel expect it.
//!
//! A backend allocates a queue's memory here, tells the card or the kernel where it is, and then
//! turns it into rings. It keeps the memory until the queue has been destroyed.

pub(super) mod address;
mod geometry;

pub use address::address_vector;
pub use geometry::{QpGeometry, QueueLimits, SendGeometry};

use super::completion::UNWRITTEN;
use super::layout::{CQ_DOORBELL, CqDoorbell, PAGE_BYTES, SEND_DOORBELL, WQE_BLOCK};
use super::{CompletionRing, RecvRing, SendRing};
use crate::backend::{
    self, DmaBuffer, Doorbell, NewRing, QpRings, Record, Records, Service, Services,
};
pub use crate::families::mellanox::cq_buffer::CqBuffer;
pub use crate::families::mellanox::shared::SrqMemory;
use crate::hal::Mmio;
use crate::{Error, QpSizes, Qpn, Result};

/// Where a send queue rings: a BlueFlame register of the UAR that it was created with.
#[derive(Clone, Copy, Debug)]
pub struct SendRegister {
    doorbell: Doorbell,
    half: usize,
}

impl SendRegister {
    /// The first register of the UAR at `page`, as a doorbell that any number of queues may share.
    /// The window outlives every ring, and does not combine writes there.
    pub fn shared(window: &'static dyn Mmio, page: usize) -> Result<Self> {
        let uar = Doorbell::in_page(window, page, SEND_DOORBELL + size_of::<u64>())?;
        // SAFETY: the window holds that much of the page.
        Ok(Self { doorbell: unsafe { uar.add(SEND_DOORBELL) }, half: 0 })
    }

    /// Register `index` of the UAR at `page`, which combines writes, for one queue alone. `None` if
    /// the figures describe no register in that page.
    pub fn own(window: &'static dyn Mmio, page: usize, index: usize, bytes: usize) -> Option<Self> {
        let offset = index.checked_mul(bytes)?.checked_add(SEND_DOORBELL)?;
        let fits = bytes.is_power_of_two()
            && (2 * WQE_BLOCK..=PAGE_BYTES.checked_sub(offset)?).contains(&bytes);
        let doorbell = Doorbell::new(window, page.checked_add(offset)?, bytes).filter(|_| fits)?;
        Some(Self { doorbell, half: bytes / 2 })
    }
}

/// What all the queues of one user of a card share.
#[derive(Debug)]
pub struct Context {
    services: Services,
    cq_doorbell: Doorbell,
    cqe_bytes: usize,
    limits: QueueLimits,
    records: Records,
}

impl Context {
    /// A context whose CQs belong to the UAR at `page`. The window outlives it and every ring.
    pub fn new(
        services: Services,
        (window, page): (&'static dyn Mmio, usize),
        cqe_bytes: u32,
        limits: QueueLimits,
    ) -> Result<Self> {
        if !matches!(cqe_bytes, 64 | 128) {
            return Err(Error::bad_card("an impossible completion entry size", cqe_bytes));
        }
        let uar = Doorbell::in_page(window, page, CQ_DOORBELL + CqDoorbell::SIZE)?;
        // SAFETY: the window holds that much of the page.
        let cq_doorbell = unsafe { uar.add(CQ_DOORBELL) };
        let (cqe_bytes, records) = (cqe_bytes as usize, Records::default());
        Ok(Self { services, cq_doorbell, cqe_bytes, limits, records })
    }

    /// A zeroed doorbell record.
    pub fn record(&self) -> Result<Record> {
        self.records.take(self.services.private, self.services.dma, self.services.clock)
    }

    /// A ring for at least `capacity` completions, for a new queue or a resized one.
    pub fn cq_buffer(&self, capacity: u32) -> Result<CqBuffer> {
        CqBuffer::new(self.services.dma, capacity, self.cqe_bytes, UNWRITTEN)
    }

    /// As [`cq_ring`](Self::cq_ring), and as unsafe.
    pub(super) unsafe fn own_cq_ring(
        &self,
        cqn: u32,
        buffer: &CqBuffer,
        record: &Record,
        first: u32,
    ) -> CompletionRing {
        // A longer entry has its fields in its last 64 bytes.
        let shape = (self.cqe_bytes, self.cqe_bytes);
        // SAFETY: the buffer came from `cq_buffer`, and the caller vouches for the rest.
        unsafe { CompletionRing::new(cqn, buffer, shape, record.cpu(), self.cq_doorbell, first) }
    }

    /// The poller's side of completion queue `cqn`, whose first entry has the index `first`. That
    /// is zero, unless a test starts it near its wrap; a resized ring takes over the old one's.
    ///
    /// # Safety
    ///
    /// The context, the buffer and the record outlive the ring, and serve no other live one.
    pub unsafe fn cq_ring(
        &self,
        cqn: u32,
        buffer: &CqBuffer,
        record: &Record,
        first: u32,
    ) -> NewRing {
        // SAFETY: the caller's duty is the same.
        let ring = unsafe { self.own_cq_ring(cqn, buffer, record, first) };
        NewRing { ring: backend::CompletionRing::Mlx5(ring), capacity: buffer.entries - 1 }
    }

    /// The memory of a queue pair.
    pub fn qp_memory(&self, service: Service, sizes: QpSizes) -> Result<QpMemory> {
        let geometry = QpGeometry::new(service, sizes, &self.limits)?;
        Ok(QpMemory {
            buffer: self.services.dma.pages(geometry.bytes())?,
            record: self.record()?,
            geometry,
        })
    }

    /// The memory of a shared receive queue.
    pub fn srq_memory(&self, depth: u32, sges: u32) -> Result<SrqMemory> {
        SrqMemory::new(self.services.dma, depth, sges, self.record()?)
    }

    /// The poster's side of a shared receive queue. Call it before the card is told of the queue.
    ///
    /// # Safety
    ///
    /// The memory outlives the ring, and serves no other.
    pub unsafe fn srq_ring(&self, memory: &SrqMemory) -> backend::SharedRing {
        // SAFETY: the caller's duty is the same.
        backend::SharedRing::Mlx5(unsafe { memory.ring() })
    }
}

/// The memory of a queue pair.
#[derive(Debug)]
pub struct QpMemory {
    /// Whole pages, with both rings.
    pub buffer: DmaBuffer,
    /// The record of both.
    pub record: Record,
    /// How the buffer is divided.
    pub geometry: QpGeometry,
}

impl QpMemory {
    /// As [`rings`](Self::rings), and as unsafe.
    pub(super) unsafe fn own_rings(
        &self,
        qpn: Qpn,
        register: SendRegister,
    ) -> (SendRing, RecvRing) {
        let (start, record, geometry) = (self.buffer.cpu(), self.record.cpu(), &self.geometry);
        // SAFETY: the buffer was sized by this geometry, and the caller vouches for the rest.
        unsafe {
            let sends = (start.add(geometry.send_offset()), geometry.send);
            (
                SendRing::new(qpn, sends, record, (register.doorbell, register.half)),
                geometry.recv.map_or(RecvRing::NONE, |ring| RecvRing::new(start, ring, record)),
            )
        }
    }

    /// The rings of queue pair `qpn`, which is in the reset state.
    ///
    /// # Safety
    ///
    /// The memory and the register outlive the rings, and the memory serves no others.
    pub unsafe fn rings(&self, qpn: Qpn, register: SendRegister) -> QpRings {
        // SAFETY: the caller's duty is the same.
        let (send, recv) = unsafe { self.own_rings(qpn, register) };
        let (send, recv) = (backend::SendRing::Mlx5(send), backend::RecvRing::Mlx5(recv));
        QpRings { send, recv, sizes: self.geometry.sizes }
    }
}
