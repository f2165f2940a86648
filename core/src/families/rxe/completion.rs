//! The CQ. Its CQEs are valid from the consumer's index up to the producer's.

use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::layout::{Completion, RECEIVE_TAG};
use super::queues::{Doorbells, Queue};
use crate::queue::{self, CqCursor, Failure, Role, Side, WorkQueue};
use crate::types::{self, Extra};
use crate::{Notify, Opcode, Qpn, Rkey, Source, Status};

#[derive(Debug)]
#[repr(C)]
pub struct CompletionRing {
    /// Its word is the producer's index, and the ring is empty while that is the consumer's.
    cursor: CqCursor,
    queue: Queue,
    doorbells: &'static dyn Doorbells,
    handle: u32,
}

impl CompletionRing {
    pub(super) fn new(queue: Queue, doorbells: &'static dyn Doorbells, handle: u32) -> Self {
        let word = NonNull::from(&queue.header().producer).cast();
        Self {
            cursor: CqCursor { word, empty: 0, mask: queue.wrap(u32::MAX) },
            queue,
            doorbells,
            handle,
        }
    }
}

impl queue::Completes for CompletionRing {
    type Cqe = Entry;

    #[inline]
    fn cursor(&self) -> &CqCursor {
        &self.cursor
    }

    #[inline]
    fn run_len(&self) -> usize {
        self.cursor.mask as usize
    }

    #[inline]
    fn is_in_run(&self, at: CqCursor) -> bool {
        at.empty != self.cursor.empty
    }

    #[inline]
    unsafe fn read(&self, at: CqCursor) -> Entry {
        let is_valid = self.queue.wrap(self.queue.header().producer.load(Acquire)) != at.empty;
        Entry { at: self.queue.entry(at.empty), is_valid }
    }

    #[inline]
    unsafe fn next(&self, at: CqCursor) -> CqCursor {
        CqCursor { empty: self.queue.wrap(at.empty + 1), ..at }
    }

    #[inline]
    unsafe fn consume(&mut self, at: CqCursor, _: u32) {
        self.cursor = at;
        self.queue.header().consumer.store(at.empty, Release);
    }

    fn arm(&mut self, notify: Notify) {
        self.doorbells.arm(self.handle, notify);
    }

    /// The kernel has already copied what was not polled to the start of the new ring.
    fn hand_over(&mut self, _: &mut Self) -> bool {
        true
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    at: NonNull<Completion>,
    is_valid: bool,
}

impl Entry {
    #[inline]
    fn get(&self) -> &Completion {
        // SAFETY: only a valid CQE is read. The kernel leaves it until the consumer passes.
        unsafe { self.at.as_ref() }
    }

    #[inline]
    fn side(self) -> Side {
        if self.get().tag & RECEIVE_TAG == 0 { Side::Send } else { Side::Recv }
    }

    #[inline]
    fn is_good(self, side: Side) -> bool {
        self.is_valid && self.side() == side && self.get().status() == Status::Success
    }
}

impl queue::Cqe for Entry {
    #[inline]
    fn is_valid(self) -> bool {
        self.is_valid
    }

    #[inline]
    fn is_good_send(self) -> bool {
        self.is_good(Side::Send)
    }

    #[inline]
    fn is_good_recv(self) -> bool {
        self.is_good(Side::Recv)
    }

    fn role(self) -> Role {
        Role::Request(self.side())
    }

    #[inline]
    fn key(self, _: Side) -> u32 {
        self.get().qpn
    }

    fn failure(self) -> Option<Failure> {
        let (status, vendor_code) = (self.get().status(), self.get().vendor_code);
        (status != Status::Success).then_some(Failure { status, vendor_code })
    }

    #[inline]
    fn ahead(self, oldest: u32, _: &WorkQueue) -> u32 {
        // A request before the oldest must not be taken for one that is outstanding.
        (self.get().tag as u32).wrapping_sub(oldest) & (u32::MAX >> 1)
    }

    #[inline]
    fn is_for(self, sequence: u32, _: impl FnOnce() -> u32) -> bool {
        self.get().tag as u32 == sequence
    }

    #[inline]
    fn shared_index(self, _: &WorkQueue) -> u32 {
        self.get().tag as u32
    }

    #[inline]
    fn arrival(self) -> Option<types::Completion> {
        let cqe = self.get();
        let opcode = match cqe.opcode {
            Completion::RECEIVED => Opcode::Recv,
            Completion::RECEIVED_WRITE => Opcode::RecvWrite,
            _ => return None,
        };
        let extra = if cqe.flags & Completion::HAS_IMMEDIATE != 0 {
            Extra::Immediate(u32::from_be(cqe.word))
        } else if cqe.flags & Completion::HAS_INVALIDATED != 0 {
            Extra::Invalidated(Rkey(cqe.word))
        } else {
            Extra::None
        };
        Some(types::Completion::arrived(opcode, cqe.bytes, extra))
    }

    #[inline]
    fn source(self) -> Source {
        let has_route_header = self.get().flags & Completion::HAS_GRH != 0;
        Source { qpn: Qpn(self.get().source_qpn), has_route_header, ..Source::NONE }
    }
}
