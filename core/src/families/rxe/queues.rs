//! Turns the memory that the kernel shares into rings.

use core::fmt;
use core::ptr::NonNull;

use super::layout::{Completion, Receive, Request, RingHeader, Segment};
use super::{CompletionRing, RecvRing, SendRing, SharedRing};
use crate::backend::{self, AddressVector, NewRing, QpRings};
use crate::{Error, Notify, QpSizes, Result};

/// The system calls that stand in for doorbells. Like a doorbell, neither reports anything.
pub trait Doorbells: Sync + fmt::Debug {
    /// Has the kernel look at the send queue of the queue pair with that handle.
    fn send(&self, qp: u32);

    /// Asks for one event from the completion queue with that handle.
    fn arm(&self, cq: u32, notify: Notify);
}

/// One ring, with private copies of its shape.
#[derive(Clone, Copy, Debug)]
pub struct Queue {
    header: NonNull<RingHeader>,
    log_stride: u32,
    mask: u32,
}

// SAFETY: it only describes memory; every access to an entry is `unsafe` on its own.
unsafe impl Send for Queue {}
// SAFETY: as above.
unsafe impl Sync for Queue {}

impl Queue {
    /// Reads the shape of the ring in `memory`, and refuses one that does not fit there.
    ///
    /// # Safety
    ///
    /// The memory is aligned to a page, serves no other value, and outlives this one and every ring
    /// that is made from it.
    pub unsafe fn new(memory: NonNull<[u8]>) -> Result<Self> {
        let misfit =
            Error::bad_card("a ring that does not fit its memory, of size", memory.len() as u32);
        let room = memory.len().checked_sub(size_of::<RingHeader>()).ok_or(misfit)?;
        let header = memory.cast::<RingHeader>();
        // SAFETY: the memory holds a header, whose shape never changes.
        let &RingHeader { log_stride, index_mask: mask, .. } = unsafe { header.as_ref() };
        let entries = u64::from(mask) + 1;
        let fits = (align_of::<u64>().ilog2()..u32::BITS).contains(&log_stride)
            && entries << log_stride <= room as u64;
        (fits && entries.is_power_of_two())
            .then_some(Self { header, log_stride, mask })
            .ok_or(misfit)
    }

    /// Refuses a ring that cannot hold `entries` of `bytes` each. One entry always stays free.
    fn holding(self, entries: u32, bytes: usize) -> Result<Self> {
        let small =
            Error::bad_card("a ring that is smaller than was asked for, with entries", self.mask);
        (entries <= self.mask && bytes <= 1 << self.log_stride).then_some(self).ok_or(small)
    }

    #[inline]
    pub(super) fn header(&self) -> &RingHeader {
        // SAFETY: `new`'s caller keeps the memory, and the kernel changes only the atomic fields.
        unsafe { self.header.as_ref() }
    }

    pub(super) fn stride(&self) -> usize {
        1 << self.log_stride
    }

    /// Brings an index back into the ring.
    #[inline]
    pub(super) fn wrap(&self, index: u32) -> u32 {
        index & self.mask
    }

    #[inline]
    pub(super) fn entry<T>(&self, index: u32) -> NonNull<T> {
        // SAFETY: `new` checked that every wrapped index lies inside the memory.
        unsafe {
            self.header.add(1).byte_add((self.wrap(index) as usize) << self.log_stride).cast()
        }
    }
}

/// How many entries to ask the kernel for, so that `depth` requests may be outstanding. When it
/// flushes a queue it reports each request before it lets go of the entry, so one more is needed.
pub fn entries_for(depth: u32) -> u32 {
    depth.saturating_add(1)
}

fn receive_bytes(sges: u32) -> usize {
    size_of::<Receive>() + sges as usize * size_of::<Segment>()
}

/// The poller's side of the completion queue with that handle.
pub fn cq_ring(queue: Queue, doorbells: &'static dyn Doorbells, handle: u32) -> Result<NewRing> {
    let ring = CompletionRing::new(queue.holding(1, size_of::<Completion>())?, doorbells, handle);
    Ok(NewRing { ring: backend::CompletionRing::Rxe(ring), capacity: queue.mask })
}

/// The rings of the new queue pair with that handle.
pub fn qp_rings(
    send: Queue,
    recv: Option<Queue>,
    sizes: QpSizes,
    doorbells: &'static dyn Doorbells,
    handle: u32,
) -> Result<QpRings> {
    let payload =
        (sizes.inline_bytes as usize).max(sizes.send_sges as usize * size_of::<Segment>());
    let send = send.holding(entries_for(sizes.send_depth), size_of::<Request>() + payload)?;
    let recv = recv
        .map(|recv| recv.holding(entries_for(sizes.recv_depth), receive_bytes(sizes.recv_sges)));
    Ok(QpRings {
        send: backend::SendRing::Rxe(SendRing::new(send, doorbells, handle)),
        recv: backend::RecvRing::Rxe(RecvRing::new(recv.transpose()?)),
        sizes,
    })
}

/// The poster's side of a new shared receive queue.
pub fn srq_ring(queue: Queue, depth: u32, sges: u32) -> Result<backend::SharedRing> {
    Ok(backend::SharedRing::Rxe(SharedRing::new(Some(queue.holding(depth, receive_bytes(sges))?))))
}

/// What a datagram needs to name the kernel's address handle with that number.
pub fn address_vector(number: u32) -> AddressVector {
    let mut vector = AddressVector([0; _]);
    vector.0[..size_of::<u32>()].copy_from_slice(&number.to_ne_bytes());
    vector
}

pub(super) fn address_number(vector: &AddressVector) -> u32 {
    vector.0.first_chunk().map_or(0, |&bytes| u32::from_ne_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_that_does_not_fit_its_memory_or_its_requests_is_refused() {
        let queue = |log_stride: u32, mask: u32, bytes: usize| {
            let memory = std::vec![0u64; 512].leak();
            let start = NonNull::from(memory).cast::<[u32; 2]>();
            // SAFETY: the memory is never freed, and is aligned for every entry.
            unsafe {
                start.write([log_stride, mask]);
                Queue::new(NonNull::slice_from_raw_parts(start.cast(), bytes))
            }
        };
        let fits = queue(6, 7, 384 + 512).unwrap();
        assert!(
            srq_ring(fits, 7, 1).is_ok()
                && srq_ring(fits, 8, 1).is_err()
                && srq_ring(fits, 7, 2).is_err()
        );
        for (log_stride, mask, bytes) in
            [(6, 7, 384 + 511), (6, 6, 4096), (64, 0, 4096), (31, u32::MAX, 4096), (6, 0, 8)]
        {
            assert!(queue(log_stride, mask, bytes).is_err());
        }
    }
}
