//! The memory behind mlx4's queues, sized as both the firmware and the kernel expect it.
//!
//! A backend allocates a queue's memory here, tells the card or the kernel where it is, and then
//! turns it into rings. It keeps the memory until the queue has been destroyed.

mod address;
mod blueflame;
mod geometry;

pub use address::address_vector;
use blueflame::{BlueFlame, Lease};
pub use geometry::QpGeometry;
pub(super) use geometry::headroom;

use super::layout::{CQ_DOORBELL, CqDoorbell, Cqe, SEND_DOORBELL};
use super::{CompletionRing, RecvRing, SendRing};
use crate::backend::{
    self, Counted, DmaBuffer, Doorbell, NewRing, QpRings, QpSpec, Record, Records, Services,
};
pub use crate::families::mellanox::cq_buffer::CqBuffer;
pub use crate::families::mellanox::geometry::{RingGeometry, srq_geometry};
pub use crate::families::mellanox::shared::SrqMemory;
use crate::hal::Mmio;
use crate::{Error, Qpn, Result};

/// How many bits of the card's clock a CQE has.
pub const CLOCK_BITS: u8 = 48;

/// Where a page of registers lies.
#[derive(Clone, Copy)]
pub struct Page {
    /// The window that holds it. It outlives the context and every ring.
    pub window: &'static dyn Mmio,
    /// Its offset there.
    pub offset: usize,
}

impl core::fmt::Debug for Page {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "Page({:#x})", self.offset)
    }
}

/// The write-combining page that belongs to a UAR page.
#[derive(Clone, Copy, Debug)]
pub struct BlueFlamePage {
    /// Where it lies.
    pub page: Page,
    /// The size of one register in bytes, as the card reports it.
    pub register_bytes: u32,
    /// How many registers a page has, as the card reports it.
    pub registers: u32,
}

/// What all the queues of one user of a card share.
#[derive(Debug)]
pub struct Context {
    services: Services,
    uar: Doorbell,
    blueflame: Option<Counted<BlueFlame>>,
    cqe_bytes: u32,
    records: Records,
}

impl Context {
    /// A context that rings its doorbells in `uar`. Without a usable BlueFlame page, it rings one
    /// for every send.
    pub fn new(
        services: Services,
        uar: Page,
        blueflame: Option<BlueFlamePage>,
        cqe_bytes: u32,
    ) -> Result<Self> {
        if !matches!(cqe_bytes, 32 | 64 | 128 | 256) {
            return Err(Error::bad_card("an impossible completion entry size", cqe_bytes));
        }
        let uar = Doorbell::in_page(uar.window, uar.offset, CQ_DOORBELL + CqDoorbell::SIZE)?;
        let blueflame = blueflame
            .and_then(BlueFlame::new)
            .map(|page| services.private.counted(page))
            .transpose()?;
        Ok(Self { services, uar, blueflame, cqe_bytes, records: Records::default() })
    }

    /// A zeroed doorbell record.
    pub fn record(&self) -> Result<Record> {
        self.records.take(self.services.private, self.services.dma, self.services.clock)
    }

    /// A ring for at least `capacity` completions, for a new queue or a resized one.
    pub fn cq_buffer(&self, capacity: u32) -> Result<CqBuffer> {
        CqBuffer::new(self.services.dma, capacity, self.cqe_bytes as usize, Cqe::OWNER.mask() as u8)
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
        // A 64-byte entry has its fields in the second half; wider strides only add padding.
        let stride = self.cqe_bytes as usize;
        let end = if stride == 2 * Cqe::SIZE { stride } else { Cqe::SIZE };
        // SAFETY: `new` checked that the page holds the doorbell; the caller vouches for the rest.
        let ring = unsafe {
            let doorbell = self.uar.add(CQ_DOORBELL);
            CompletionRing::new(cqn, buffer, (stride, end), record.cpu(), doorbell, first)
        };
        NewRing { ring: backend::CompletionRing::Mlx4(ring), capacity: buffer.entries - 1 }
    }

    /// The memory of a queue pair.
    pub fn qp_memory(&self, spec: &QpSpec) -> Result<QpMemory> {
        let geometry = QpGeometry::new(spec.service, spec.sizes)?;
        Ok(QpMemory {
            buffer: self.services.dma.pages(geometry.bytes())?,
            record: geometry.recv.map(|_| self.record()).transpose()?,
            lease: self.blueflame.as_ref().filter(|_| spec.low_latency).and_then(Lease::take),
            geometry,
        })
    }

    /// The rings of queue pair `qpn`, which is in the reset state.
    ///
    /// # Safety
    ///
    /// The context and the memory outlive the rings, and the memory serves no others.
    pub unsafe fn qp_rings(&self, qpn: Qpn, memory: &QpMemory) -> QpRings {
        let QpMemory { buffer, record, geometry, lease } = memory;
        // SAFETY: the buffer was sized by this geometry, `new` checked that the page holds the
        // doorbell, and the caller vouches for the rest.
        let (send, recv) = unsafe {
            let at = |ring: RingGeometry| buffer.cpu().add(ring.offset);
            let (doorbell, register) =
                (self.uar.add(SEND_DOORBELL), lease.as_ref().map(Lease::register));
            let send = SendRing::new(qpn, at(geometry.send), geometry.send, doorbell, register);
            let recv = geometry.recv.zip(record.as_ref());
            let recv = recv.map(|(ring, record)| RecvRing::new(at(ring), ring, record.cpu()));
            (send, recv.unwrap_or(RecvRing::NONE))
        };
        QpRings {
            send: backend::SendRing::Mlx4(send),
            recv: backend::RecvRing::Mlx4(recv),
            sizes: geometry.sizes,
        }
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
        backend::SharedRing::Mlx4(unsafe { memory.ring() })
    }
}

/// The memory of a queue pair.
#[derive(Debug)]
pub struct QpMemory {
    /// Whole pages, with both rings.
    pub buffer: DmaBuffer,
    /// The receive queue's record, if there is a receive queue.
    pub record: Option<Record>,
    /// How the buffer is divided.
    pub geometry: QpGeometry,
    lease: Option<Lease>,
}
