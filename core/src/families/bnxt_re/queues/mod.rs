//! The memory behind bnxt_re's queues, sized as both the firmware and the kernel expect it.
//!
//! A backend allocates a queue's memory here, tells the card or the kernel where it is, and then
//! turns it into rings. It keeps the memory until the queue has been destroyed.

mod geometry;

use core::ptr::NonNull;

pub use geometry::{Dialect, RingGeometry, SearchFormat, SendGeometry};

use super::bell::Bell;
use super::layout::{self, Cqe, DoorbellKind, HEADER_SLOTS, SLOT_SIZE};
use super::send::Aside;
use super::{CompletionRing, RecvRing, SendRing, SharedRing};
use crate::backend::{
    self, AddressVector, Counted, DmaBuffer, Doorbell, Lock, NewRing, Private, QpRings, QpSpec,
    Service, Services,
};
use crate::driver::numbers::Numbers;
use crate::hal::{Clock, Mmio};
use crate::{Error, QpSizes, Qpn, Result};

/// What a datagram needs of the address handle with that number.
pub fn address_vector(number: u32) -> AddressVector {
    let mut vector = AddressVector([0; _]);
    vector.0[..size_of::<u32>()].copy_from_slice(&number.to_ne_bytes());
    vector
}

#[inline]
pub(super) fn address_number(&AddressVector([a, b, c, d, ..]): &AddressVector) -> u32 {
    u32::from_ne_bytes([a, b, c, d])
}

/// Takes a queue pair from ready-to-send to the same, which datagrams on P4 need now and then.
#[derive(Clone, Copy)]
pub struct Nudge {
    /// What does it. It outlives the ring.
    pub modify: &'static (dyn Fn(u32) + Sync),
    /// What that is given.
    pub handle: u32,
}

impl Nudge {
    pub(super) fn run(self) {
        (self.modify)(self.handle);
    }
}

impl core::fmt::Debug for Nudge {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "Nudge({})", self.handle)
    }
}

/// The keys of queue pairs. They count from 1: Linux takes a handle of zero for none.
struct Keys {
    numbers: Lock<Numbers>,
    clock: &'static dyn Clock,
}

/// What all the queues of one user of a card share.
#[derive(Debug)]
pub struct Context {
    /// How the rings are laid out.
    pub dialect: Dialect,
    services: Services,
    doorbell: Doorbell,
    keys: Counted<Keys>,
}

impl Context {
    /// The most queue pairs that a doorbell can tell apart.
    const MAX_QPS: u32 =
        layout::Doorbell::ID.mask().wrapping_shr(layout::Doorbell::ID.shift()) as u32;

    /// A context that rings its doorbells at `offset` in a window that outlives it and every ring.
    pub fn new(
        services: Services,
        window: &'static dyn Mmio,
        offset: usize,
        dialect: Dialect,
    ) -> Result<Self> {
        let doorbell = Doorbell::in_page(window, offset, layout::Doorbell::SIZE)?;
        let count = dialect.limits.qps.min(Self::MAX_QPS);
        let numbers = Lock::new(Numbers::new(services.private, "queue pairs", 1, count)?);
        let keys = services.private.counted(Keys { numbers, clock: services.clock })?;
        Ok(Self { dialect, services, doorbell, keys })
    }

    /// The size of each allocation that [`new`](Self::new) makes.
    pub(super) fn allocations(qps: u32) -> [usize; 2] {
        [Numbers::bytes(qps), Counted::<Keys>::BYTES]
    }

    /// How many low bits tell the keys of that many queue pairs apart.
    pub fn key_bits(qps: u32) -> u32 {
        u32::BITS - qps.min(Self::MAX_QPS).leading_zeros()
    }

    /// A ring for `capacity` completions, for a new queue or a resized one.
    pub fn cq_buffer(&self, capacity: u32) -> Result<CqBuffer> {
        let (depth, entries) = self.dialect.cq_entries(capacity);
        let buffer = self.services.dma.pages(entries as usize * Cqe::SIZE)?;
        Ok(CqBuffer { buffer, depth, entries, capacity })
    }

    /// The poller's side of completion queue `cqn`.
    ///
    /// # Safety
    ///
    /// The context, the buffer and the toggle outlive the ring, and the buffer serves no other.
    pub unsafe fn cq_ring(&self, cqn: u32, buffer: &CqBuffer, start: CqStart) -> Result<NewRing> {
        if start.index >= buffer.entries {
            return Err(Error::bad_card("a first completion outside its ring", start.index));
        }
        // SAFETY: the start has been checked, and the caller vouches for the rest.
        let ring = unsafe { CompletionRing::new(cqn, buffer, start, self.doorbell) };
        Ok(NewRing { ring: backend::CompletionRing::BnxtRe(ring), capacity: buffer.capacity })
    }

    /// The memory of a queue pair.
    pub fn qp_memory(&self, spec: &QpSpec) -> Result<QpMemory> {
        let Services { private, dma, clock } = self.services;
        let send = self.dialect.send_ring(spec.service, &spec.sizes)?;
        let recv = spec.srq.is_none().then(|| self.dialect.recv_ring(&spec.sizes));
        let data_slots = send.most_slots - HEADER_SLOTS as u32;
        Ok(QpMemory {
            send: (dma.pages(send.bytes())?, send),
            recv: recv.map(|ring| Ok::<_, Error>((dma.pages(ring.bytes())?, ring))).transpose()?,
            aside: private.boxed([0; _])?,
            sizes: QpSizes {
                send_sges: data_slots,
                inline_bytes: data_slots * SLOT_SIZE as u32,
                recv_sges: recv
                    .filter(|_| spec.sizes.recv_depth != 0)
                    .map_or(0, |ring| ring.sges()),
                ..spec.sizes
            },
            stalls: spec.service == Service::Datagram && self.dialect.is_p4(),
            keys: self.keys.clone(),
            key: self.keys.numbers.lock(clock).take()?,
        })
    }

    /// The rings of queue pair `qpn`, which is in the reset state.
    ///
    /// # Safety
    ///
    /// The context and the memory outlive the rings, and the memory serves no others.
    pub unsafe fn qp_rings(&self, qpn: Qpn, memory: &QpMemory, nudge: Option<Nudge>) -> QpRings {
        let bell = |kind| Bell::new(kind, qpn.0);
        let (start, geometry) = memory.recv.as_ref().map_or(
            (NonNull::dangling(), RingGeometry { entries: 1, slots: 0 }),
            |(buffer, geometry)| (buffer.cpu(), *geometry),
        );
        // SAFETY: each buffer was sized by its geometry, and the caller vouches for the rest.
        let (send, recv) = unsafe {
            let (aside, bells) =
                (Private::as_ptr(&memory.aside), (bell(DoorbellKind::SQ), self.doorbell));
            let nudge = nudge.filter(|_| memory.stalls);
            (
                SendRing::new(memory.send.0.cpu(), aside, memory.send.1, bells, nudge),
                RecvRing::new(start, geometry, bell(DoorbellKind::RQ), self.doorbell),
            )
        };
        QpRings {
            send: backend::SendRing::BnxtRe(send),
            recv: backend::RecvRing::BnxtRe(recv),
            sizes: memory.sizes,
        }
    }

    /// The memory of a shared receive queue.
    pub fn srq_memory(&self, depth: u32) -> Result<(DmaBuffer, RingGeometry)> {
        let geometry = self.dialect.shared_ring(depth);
        Ok((self.services.dma.pages(self.dialect.shared_bytes(geometry))?, geometry))
    }

    /// The poster's side of shared receive queue `srqn`.
    ///
    /// # Safety
    ///
    /// The memory came from [`srq_memory`](Self::srq_memory), and serves no other ring. It and the
    /// context outlive this one.
    pub unsafe fn srq_ring(
        &self,
        srqn: u32,
        memory: &(DmaBuffer, RingGeometry),
    ) -> backend::SharedRing {
        let bell = Bell::new(DoorbellKind::SRQ, srqn);
        // SAFETY: the caller's duty is the same.
        backend::SharedRing::BnxtRe(SharedRing(unsafe {
            RecvRing::new(memory.0.cpu(), memory.1, bell, self.doorbell)
        }))
    }
}

/// The ring of a completion queue.
#[derive(Debug)]
pub struct CqBuffer {
    /// Whole pages.
    pub buffer: DmaBuffer,
    /// What the kernel must be asked for.
    pub depth: u32,
    /// How many entries it has.
    pub entries: u32,
    pub(super) capacity: u32,
}

/// Where the card starts on a completion ring.
#[derive(Clone, Copy, Debug)]
pub struct CqStart {
    /// Its first entry.
    pub index: u32,
    /// The phase bit that makes that valid.
    pub phase: bool,
    /// On P7, where the kernel keeps what an arming doorbell must carry.
    pub toggle: Option<NonNull<u32>>,
}

impl CqStart {
    /// The start of a ring that no kernel has said otherwise of.
    pub const FIRST: Self = Self { index: 0, phase: true, toggle: None };
}

/// The memory of a queue pair.
#[derive(Debug)]
pub struct QpMemory {
    /// The send ring with its search area, in whole pages.
    pub send: (DmaBuffer, SendGeometry),
    /// The receive ring, unless it takes from a shared queue.
    pub recv: Option<(DmaBuffer, RingGeometry)>,
    /// The handle that its completions must carry.
    pub key: u32,
    keys: Counted<Keys>,
    aside: Private<Aside>,
    sizes: QpSizes,
    stalls: bool,
}

impl Drop for QpMemory {
    fn drop(&mut self) {
        self.keys.numbers.lock(self.keys.clock).give(self.key);
    }
}
