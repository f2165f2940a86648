//! The completion queue. Its entries are valid from the consumer's index up to the producer's.

use core::sync::atomic::Ordering::{Acquire, Release};

use super::layout::{Completion, RECEIVE_TAG};
use super::queues::{Doorbells, Queue};
use crate::queue::{self, Arrival, Extra, Failure, Track};
use crate::sync::Deadline;
use crate::{Notify, Opcode, Qpn, Result, Rkey, Source, Status};

#[derive(Debug)]
pub struct CompletionRing {
    queue: Queue,
    consumer: u32,
    doorbells: &'static dyn Doorbells,
    handle: u32,
}

impl CompletionRing {
    pub(super) fn new(queue: Queue, doorbells: &'static dyn Doorbells, handle: u32) -> Self {
        Self { queue, consumer: 0, doorbells, handle }
    }
}

impl queue::Completes for CompletionRing {
    type Entry = Completion;

    #[inline]
    fn peek(&self) -> Option<Completion> {
        self.peek_at(0)
    }

    #[inline]
    fn consume(&mut self) {
        self.consumer = self.queue.wrap(self.consumer + 1);
        self.queue.header().consumer.store(self.consumer, Release);
    }

    #[inline]
    fn peek_at(&self, ahead: u32) -> Option<Completion> {
        let pending =
            self.queue.wrap(self.queue.header().producer.load(Acquire).wrapping_sub(self.consumer));
        // SAFETY: the kernel has finished that entry, and leaves it until the consumer passes.
        (ahead < pending).then(|| unsafe { self.queue.entry(self.consumer + ahead).read() })
    }

    fn shift(&mut self, from: u32, to: u32) {
        if let Some(entry) = self.peek_at(from) {
            // SAFETY: the caller has seen that entry, so it is ours until the consumer passes.
            unsafe { self.queue.entry(self.consumer + to).write(entry) }
        }
    }

    fn arm(&mut self, notify: Notify) {
        self.doorbells.arm(self.handle, notify);
    }

    fn count_events(&mut self, _events: u32) {}

    /// The kernel has already copied what was not polled to the start of the new ring.
    fn move_to(&mut self, new: Self, _: Deadline<'_>) -> Result<()> {
        *self = new;
        Ok(())
    }
}

impl queue::Entry for Completion {
    #[inline]
    fn is_send(self) -> bool {
        self.tag & RECEIVE_TAG == 0
    }

    #[inline]
    fn key(self) -> u32 {
        self.qpn
    }

    #[inline]
    fn failed(self) -> bool {
        self.status() != Status::Success
    }

    fn failure(self) -> Failure {
        Failure { status: self.status(), vendor_code: self.vendor_code }
    }

    #[inline]
    fn ahead(self, tail: u32, _: &Track) -> u32 {
        // A request before the tail must not be taken for one that is outstanding.
        (self.tag as u32).wrapping_sub(tail) & (u32::MAX >> 1)
    }

    #[inline]
    fn ends(self, _: bool, sequence: u32, _: impl FnOnce() -> u32) -> bool {
        self.tag as u32 == sequence
    }

    #[inline]
    fn shared_index(self, _: &Track) -> u32 {
        self.tag as u32
    }

    #[inline]
    fn arrival(self) -> Option<Arrival> {
        let opcode = match self.opcode {
            Self::RECEIVED => Opcode::Recv,
            Self::RECEIVED_WRITE => Opcode::RecvWrite,
            _ => return None,
        };
        let extra = if self.flags & Self::HAS_IMMEDIATE != 0 {
            Extra::Immediate(u32::from_be(self.word))
        } else if self.flags & Self::HAS_INVALIDATED != 0 {
            Extra::Invalidated(Rkey(self.word))
        } else {
            Extra::None
        };
        let has_route_header = self.flags & Self::HAS_GRH != 0;
        let source = Source { qpn: Qpn(self.source_qpn), has_route_header, ..Source::NONE };
        Some(Arrival { opcode, len: self.bytes, extra, source })
    }
}
