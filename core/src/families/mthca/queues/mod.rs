//! The memory behind mthca's queues, sized as both the firmware and the kernel expect it.
//!
//! A backend allocates a queue's memory here, registers its buffer as a region that starts at
//! address zero, creates the queue, and then turns the memory into rings. It keeps the memory until
//! the queue has been destroyed.

mod address;
mod entries;
mod geometry;
mod slots;

use core::ptr::NonNull;

pub use address::{address_vector, inline_address, registered_address, static_rate};
pub(super) use entries::{Entries, Placing, with_offset};
pub(super) use geometry::inline_in;
pub use geometry::{QpGeometry, RingGeometry, srq_geometry};
pub(super) use slots::RECORD_PAGE_PRIVATE;
use slots::RecordPages;
pub use slots::{DoorbellRecord, Lend, RECORD_PAGE, Slots};

use super::completion::{CompletionRing, Records};
use super::layout::{
    CQ_DOORBELL, Cqe, RECEIVE_DOORBELL, Record, RecordKind, SEND_DOORBELL, TavorCqDoorbell, Variant,
};
use super::recv::RecvRing;
use super::send::SendRing;
use super::shared::{self, SharedRing};
use crate::backend::{self, DmaBuffer, Doorbell, NewRing, QpRings, QpSpec, Services};
pub use crate::families::mellanox::cq_buffer::CqBuffer;
use crate::hal::Mmio;
use crate::memory::store;
use crate::{Qpn, Result};

/// Makes the ring of a context's variant.
macro_rules! of_variant {
    ($context:expr, $kind:ident, $($argument:expr),*) => {
        match $context.variant {
            Variant::Tavor => backend::$kind::Tavor($kind::new($($argument),*)),
            Variant::Arbel => backend::$kind::Arbel($kind::new($($argument),*)),
        }
    };
}

/// What all the queues of one user of a card share.
#[derive(Debug)]
pub struct Context {
    services: Services,
    variant: Variant,
    uar: Doorbell,
    records: RecordPages,
}

/// Tavor has no records, and its rings never touch this.
fn assign(record: Option<&DoorbellRecord>, queue: u32) -> NonNull<u8> {
    record.map_or(NonNull::dangling(), |record| record.assign(queue))
}

impl Context {
    /// A context that rings its doorbells in the page at `offset` of `window`. On Arbel that page's
    /// own context has `record_bytes` for doorbell records.
    pub fn new(
        services: Services,
        variant: Variant,
        window: &'static dyn Mmio,
        offset: usize,
        record_bytes: u32,
    ) -> Result<Self> {
        let uar = Doorbell::in_page(window, offset, CQ_DOORBELL + TavorCqDoorbell::SIZE)?;
        Ok(Self { services, variant, uar, records: RecordPages::new(record_bytes) })
    }

    /// The card's interface.
    pub fn variant(&self) -> Variant {
        self.variant
    }

    fn record(&self, kind: RecordKind, lend: Lend<'_>) -> Result<Option<DoorbellRecord>> {
        (self.variant == Variant::Arbel)
            .then(|| self.records.take(&self.services, kind, lend))
            .transpose()
    }

    /// Runs `each` on the index of every page of records that the card has been lent.
    pub fn lent_pages(&self, each: impl FnMut(u32) -> Result<()>) -> Result<()> {
        self.records.indices(&self.services, each)
    }

    /// A ring for at least `capacity` completions, for a new queue or a resized one.
    pub fn cq_buffer(&self, capacity: u32) -> Result<CqBuffer> {
        CqBuffer::new(self.services.dma, capacity, Cqe::SIZE, Cqe::OWNER.mask() as u8)
    }

    /// The records of a completion queue whose first entry has the index `first`. That is zero,
    /// unless a test starts it near its wrap.
    pub fn cq_records(&self, first: u32, lend: Lend<'_>) -> Result<CqRecords> {
        let consumer = self.record(RecordKind::CONSUMER, lend)?;
        if let Some(record) = &consumer {
            // SAFETY: the record is new.
            unsafe {
                store(record.cpu(), Record::ZERO.with(Record::CONSUMER, first), Record::CONSUMER)
            };
        }
        Ok(CqRecords { consumer, arm: self.record(RecordKind::ARM, lend)?, first })
    }

    /// The poller's side of a new completion queue.
    ///
    /// # Safety
    ///
    /// The context, the buffer and the records outlive the ring, and serve no other live one.
    pub unsafe fn cq_ring(&self, cqn: u32, buffer: &CqBuffer, records: &CqRecords) -> NewRing {
        assign(records.consumer.as_ref(), cqn);
        assign(records.arm.as_ref(), cqn);
        // SAFETY: the caller's duty is the same.
        unsafe { self.resized_cq_ring(cqn, buffer, records) }
    }

    /// The ring that a completion queue moves to. It leaves the records as they are.
    ///
    /// # Safety
    ///
    /// As for [`cq_ring`](Self::cq_ring).
    pub unsafe fn resized_cq_ring(
        &self,
        cqn: u32,
        buffer: &CqBuffer,
        records: &CqRecords,
    ) -> NewRing {
        let [consumer, arm] = [&records.consumer, &records.arm]
            .map(|it| it.as_ref().map_or(NonNull::dangling(), DoorbellRecord::cpu));
        let (start, entries, places) =
            (buffer.buffer.cpu(), buffer.entries, Records { consumer, arm });
        // SAFETY: `new` checked that the page holds the doorbell; the caller vouches for the rest.
        let ring = unsafe {
            let (bell, first) = (self.uar.add(CQ_DOORBELL), records.first);
            of_variant!(self, CompletionRing, cqn, start, entries, places, bell, first)
        };
        NewRing { ring, capacity: entries - 1 }
    }

    /// The memory of a queue pair.
    pub fn qp_memory(&self, spec: &QpSpec, lend: Lend<'_>) -> Result<QpMemory> {
        let geometry = QpGeometry::new(spec.service, spec.sizes)?;
        Ok(QpMemory {
            buffer: self.services.dma.pages(geometry.send.end())?,
            send_record: self.record(RecordKind::SEND, lend)?,
            recv_record: self.record(RecordKind::RECEIVE, lend)?,
            geometry,
        })
    }

    /// The rings of queue pair `qpn`, which is in the reset state. The backend has lowered the
    /// geometry's sizes to what the card allows.
    ///
    /// # Safety
    ///
    /// The context and the memory outlive the rings, and the memory serves no others.
    pub unsafe fn qp_rings(&self, qpn: Qpn, memory: &QpMemory) -> QpRings {
        let QpMemory { buffer, send_record, recv_record, geometry } = memory;
        let [send_record, recv_record] =
            [send_record, recv_record].map(|record| assign(record.as_ref(), qpn.0));
        // SAFETY: the buffer was sized by this geometry, `new` checked that the page holds the
        // doorbells, and the caller vouches for the rest.
        unsafe {
            let [send, recv] =
                [geometry.send, geometry.recv].map(|ring| Entries::new(buffer.cpu(), ring));
            let (send_bell, bell) = (self.uar.add(SEND_DOORBELL), self.uar.add(RECEIVE_DOORBELL));
            let sizes = geometry.sizes;
            QpRings {
                send: of_variant!(self, SendRing, qpn, send, send_bell, send_record),
                recv: of_variant!(self, RecvRing, qpn.0, recv, sizes.recv_sges, bell, recv_record),
                sizes,
            }
        }
    }

    /// The memory of a shared receive queue, with its entries linked in order.
    pub fn srq_memory(&self, depth: u32, sges: u32, lend: Lend<'_>) -> Result<SrqMemory> {
        let geometry = srq_geometry(self.variant, depth, sges)?;
        let buffer = self.services.dma.pages(geometry.end())?;
        // SAFETY: the buffer is new, and was sized by this geometry.
        unsafe { shared::prepare(&Entries::new(buffer.cpu(), geometry)) };
        Ok(SrqMemory { buffer, record: self.record(RecordKind::SHARED, lend)?, geometry })
    }

    /// The poster's side of shared receive queue `srqn`.
    ///
    /// # Safety
    ///
    /// The context and the memory outlive the ring, and the memory serves no other.
    pub unsafe fn srq_ring(&self, srqn: u32, memory: &SrqMemory) -> backend::SharedRing {
        let record = assign(memory.record.as_ref(), srqn);
        // SAFETY: as in `qp_rings`.
        unsafe {
            let entries = Entries::new(memory.buffer.cpu(), memory.geometry);
            of_variant!(self, SharedRing, srqn, entries, self.uar.add(RECEIVE_DOORBELL), record)
        }
    }
}

/// The records of a completion queue, on Arbel.
#[derive(Debug)]
pub struct CqRecords {
    /// The one with its consumer index.
    pub consumer: Option<DoorbellRecord>,
    /// The one with its last arming.
    pub arm: Option<DoorbellRecord>,
    first: u32,
}

/// The memory of a queue pair.
#[derive(Debug)]
pub struct QpMemory {
    /// Whole pages, with both rings.
    pub buffer: DmaBuffer,
    /// The send queue's record, on Arbel.
    pub send_record: Option<DoorbellRecord>,
    /// The receive queue's record, on Arbel.
    pub recv_record: Option<DoorbellRecord>,
    /// How the buffer is divided.
    pub geometry: QpGeometry,
}

/// The memory of a shared receive queue.
#[derive(Debug)]
pub struct SrqMemory {
    /// Whole pages.
    pub buffer: DmaBuffer,
    /// Its record, on Arbel.
    pub record: Option<DoorbellRecord>,
    /// The ring's shape.
    pub geometry: RingGeometry,
}
