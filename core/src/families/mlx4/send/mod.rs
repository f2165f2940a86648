//! The send queue.
//!
//! The card runs a request as soon as its owner bit flips, and reads ahead in 64-byte blocks. So a
//! request is written back to front, and blocks that hold nothing yet carry a stamp.

mod data;
mod descriptor;
mod packet;
mod request;

use core::ptr::NonNull;

use super::layout::{ControlSegment, SEGMENT_SIZE, STAMP, SendDoorbell, WQE_BLOCK};
use super::queues::{RingGeometry, headroom};
use crate::Qpn;
use crate::families::mellanox::push::Register;
use crate::hal::barrier;
use crate::memory::{Doorbell, store};
use crate::queue::{self, Action, FIRST, Payload, Work, copy_words};

/// How many entries are stamped at a time, which bounds the delay that it adds to one post.
const STAMP_RUN: u32 = 32;

#[derive(Debug)]
pub struct SendRing {
    /// The entry to write next.
    next: NonNull<u8>,
    stride: usize,
    /// The word of a control segment that has just this pass's owner bit.
    pass: u32,
    doorbell: Doorbell,
    ringing: SendDoorbell,
    /// A register whose halves hold nothing, if none is leased.
    register: Register,
    /// The latest request of more than one block, until its entry has been stamped again.
    long: Option<u32>,
    /// The first request whose entry may not have been stamped for it.
    stamped: u32,
    start: NonNull<u8>,
    geometry: RingGeometry,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl Send for SendRing {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl Sync for SendRing {}

/// The word with the owner bit, as it lies in memory.
#[inline]
fn first_word(ControlSegment([a, b, c, d, ..]): ControlSegment) -> u32 {
    u32::from_ne_bytes([a, b, c, d])
}

impl SendRing {
    /// # Safety
    ///
    /// `start` is the ring that `geometry` describes. It and the registers outlive the value.
    pub(super) unsafe fn new(
        qpn: Qpn,
        start: NonNull<u8>,
        geometry: RingGeometry,
        doorbell: Doorbell,
        register: Option<Register>,
    ) -> Self {
        let mut ring = Self {
            next: start,
            stride: geometry.stride(),
            pass: 0,
            doorbell,
            ringing: SendDoorbell::ZERO.with(SendDoorbell::QPN, qpn),
            // SAFETY: halves of no size are in any window.
            register: register.unwrap_or(unsafe { Register::new(doorbell, 0) }),
            long: None,
            stamped: FIRST,
            start,
            geometry,
        };
        queue::Ring::reset(&mut ring);
        ring
    }

    fn entry(&self, sequence: u32) -> NonNull<u8> {
        let index = sequence & (self.geometry.entries() - 1);
        // SAFETY: the index is inside the ring.
        unsafe { self.start.add(index as usize * self.stride) }
    }

    /// Marks every block after the first as empty. The first has the owner bit for that.
    fn stamp(&mut self, sequence: u32) {
        let entry = self.entry(sequence);
        for block in 1..self.stride / WQE_BLOCK {
            // SAFETY: the block is inside the entry, which holds no live request.
            unsafe { entry.add(block * WQE_BLOCK).cast().write_volatile(STAMP) };
        }
    }

    /// Writes the control segment of the `bytes`-long request at `entry`, the next, which makes it live.
    #[inline]
    unsafe fn hand_over(
        &mut self,
        entry: NonNull<u8>,
        sequence: u32,
        control: ControlSegment,
        bytes: usize,
    ) {
        if bytes > WQE_BLOCK {
            self.long = Some(sequence);
        }
        let control = control.with(ControlSegment::SIZE_UNITS, (bytes / SEGMENT_SIZE) as u8);
        // SAFETY: the entry is ours until the last store, and one past the ring is still in bounds.
        unsafe {
            let ControlSegment([_, _, _, _, rest @ ..]) = &control;
            copy_words(rest, entry.add(4));
            self.next = entry.add(self.stride);
            barrier::before_handover();
            entry.cast().write_volatile(first_word(control) | self.pass);
        }
    }

    /// Hands over a request that is posted alone. It is pushed if it is `whole` and fits the
    /// register, and rung for otherwise.
    #[inline(always)]
    unsafe fn launch(
        &mut self,
        entry: NonNull<u8>,
        sequence: u32,
        control: ControlSegment,
        bytes: usize,
        whole: bool,
    ) {
        // SAFETY: the caller has written the rest of the request.
        unsafe {
            if whole && bytes <= self.register.half {
                let control = control
                    .with(ControlSegment::BLUEFLAME_INDEX, sequence as u16)
                    .with(ControlSegment::BLUEFLAME_QPN, self.ringing.get(SendDoorbell::QPN));
                self.hand_over(entry, sequence, control, bytes);
                self.register.push(entry, bytes);
            } else {
                self.hand_over(entry, sequence, control, bytes);
                queue::Ring::ring(self, sequence.wrapping_add(1));
            }
        }
    }
}

impl queue::Ring for SendRing {
    fn open(&mut self, head: u32, room: u32) -> u32 {
        let entries = self.geometry.entries();
        self.next = self.entry(head);
        self.pass =
            first_word(ControlSegment::ZERO.with(ControlSegment::OWNER, head & entries != 0));
        let mut room = room.min(entries - (head & (entries - 1)));
        if self.long.is_some() {
            room = room.min(STAMP_RUN);
        }
        // The headroom past the last of these requests holds only requests that have completed.
        let end = head.wrapping_add(room + headroom(&self.geometry));
        if let Some(long) = self.long {
            for ahead in 0..end.wrapping_sub(self.stamped) {
                self.stamp(self.stamped.wrapping_add(ahead));
            }
            self.long = Some(long).filter(|&long| end.wrapping_sub(long) <= entries);
        }
        self.stamped = end;
        room
    }

    fn reset(&mut self) {
        let second_pass = ControlSegment::ZERO.with(ControlSegment::OWNER, true);
        for index in 0..self.geometry.entries() {
            // SAFETY: the card does not use the ring of a queue pair that is reset.
            unsafe { store(self.entry(index), second_pass, ControlSegment::OWNER) };
            self.stamp(index);
        }
        (self.long, self.stamped) = (None, FIRST);
    }

    #[inline(always)]
    fn is_short(action: &Action<'_>, bytes: &[u8]) -> bool {
        data::is_one_piece(request::inline_offset(action), bytes)
    }

    #[inline(always)]
    unsafe fn write(&mut self, sequence: u32, work: &Work<'_>, payload: Payload<'_>, alone: bool) {
        // Pushing pays only when the card then has nothing left to fetch.
        let whole = match work.action {
            Action::Read(_) => true,
            Action::Write(_) | Action::WriteImmediate(..) => {
                payload.is_inline() || payload.is_none()
            }
            _ => payload.is_inline() && !payload.is_none(),
        };
        // SAFETY: the caller has opened the entry, and checked that the request fits it.
        unsafe {
            let entry = self.next;
            let bytes = data::write(entry, request::write_headers(entry, work), payload);
            match alone {
                true => self.launch(entry, sequence, request::control(work), bytes, whole),
                false => self.hand_over(entry, sequence, request::control(work), bytes),
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, _head: u32) {
        barrier::before_handover();
        // SAFETY: the doorbell is this queue's, and its requests are sound.
        unsafe { self.doorbell.write32(self.ringing.0) }
    }
}
