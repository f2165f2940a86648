//! Receive queues. They have no doorbell: the kernel reads the index when a packet arrives.

use core::sync::atomic::Ordering::Release;

use super::layout::{RECEIVE_TAG, Receive, Segment, Transfer};
use super::queues::Queue;
use crate::queue::{self, Payload, Work};
use crate::types::Sge;

/// A shared queue's ring is a plain one: the kernel takes its entries in order, and copies them.
pub type SharedRing = RecvRing;

#[derive(Debug)]
pub struct RecvRing {
    queue: Option<Queue>,
    producer: u32,
}

impl RecvRing {
    pub(super) fn new(queue: Option<Queue>) -> Self {
        Self { queue, producer: 0 }
    }

    /// # Safety
    ///
    /// The ring has room, and the list fits an entry.
    #[inline]
    unsafe fn push(&mut self, name: u32, sges: &[Sge]) {
        let Some(queue) = self.queue else { return };
        let bytes = Payload::List(sges).bytes().try_into().unwrap_or(u32::MAX);
        let transfer = Transfer::new(bytes, sges.len());
        let entry = queue.entry::<Receive>(self.producer);
        self.producer = queue.wrap(self.producer + 1);
        // SAFETY: the caller vouches for the room.
        unsafe {
            entry.write(Receive { tag: RECEIVE_TAG | u64::from(name), reserved: 0, transfer });
            for (index, sge) in sges.iter().enumerate() {
                entry.add(1).cast::<Segment>().add(index).write(sge.into());
            }
        }
    }

    #[inline]
    fn publish(&self) {
        if let Some(queue) = &self.queue {
            queue.header().producer.store(self.producer, Release);
        }
    }
}

impl queue::Ring for RecvRing {
    fn open(&mut self, _head: u32, room: u32) -> u32 {
        room
    }

    /// The kernel has moved its own index up to ours.
    fn reset(&mut self) {}

    unsafe fn write(&mut self, sequence: u32, _: &Work<'_>, payload: Payload<'_>, alone: bool) {
        // SAFETY: the caller's duty covers it.
        unsafe { self.push(sequence, payload.sges()) };
        if alone {
            self.publish();
        }
    }

    unsafe fn ring(&mut self, _head: u32) {
        self.publish();
    }
}

impl queue::SharedReceives for SharedRing {
    unsafe fn write(&mut self, index: u32, _next: u32, sges: &[Sge]) {
        // SAFETY: the caller's duty covers it.
        unsafe { self.push(index, sges) }
    }

    unsafe fn ring(&mut self, _count: u32) {
        self.publish();
    }
}
