//! The send queue.
//!
//! WQEs lie end to end in blocks of 64 bytes, and the card runs those that the doorbell record
//! counts. A WQE is always written in one piece. If it passes the ring's end, it goes on in spare
//! blocks there, and that part is then copied to the ring's start.

mod descriptor;
mod request;

use core::ptr::NonNull;

use super::layout::{ControlSegment, Fence, QueueRecord, SEGMENT_SIZE, WQE_BLOCK};
use super::queues::SendGeometry;
use crate::Qpn;
use crate::families::mellanox::push::Register;
use crate::hal::barrier;
use crate::memory::Doorbell;
use crate::queue::{self, Action, Payload, Work, likely};

/// The first half of a control segment, as it lies in memory.
type Ringing = u64;

/// Where the next request goes, and what it waits for.
#[derive(Clone, Copy, Debug)]
struct Position {
    /// How many blocks have been posted, in the high half, so that it wraps as the card's count does.
    blocks: u32,
    /// The same with its bytes swapped, as the card wants them. The high byte has the flags of a
    /// request that has no fence of its own.
    swapped: u32,
}

impl Position {
    const START: Self = Self { blocks: 0, swapped: 0 };

    #[inline(always)]
    fn after(self, blocks: usize, fence: Fence) -> Self {
        let blocks = self.blocks.wrapping_add((blocks as u32) << u16::BITS);
        let flags = fence.0 << ControlSegment::FENCE.shift();
        Self { blocks, swapped: (blocks | u32::from(flags)).swap_bytes() }
    }

    /// A control segment's halves, with just the index and the flags.
    #[inline(always)]
    fn control(self) -> [u64; 2] {
        [self.swapped << 8, self.swapped & 0xff00_0000].map(|word| u64::from(word).to_le())
    }
}

#[derive(Debug)]
pub struct SendRing {
    position: Position,
    /// The bits of a block's offset in the ring.
    mask: u32,
    start: NonNull<u8>,
    /// With just the queue's number.
    template: Ringing,
    /// The half of the record that counts blocks.
    record: NonNull<u16>,
    /// The last request that was not rung for.
    last: Ringing,
    register: Register,
    /// The most bytes in a WQE.
    wqe_bytes: usize,
}

// SAFETY: the ring is the only CPU-side user of the memory that it points to.
unsafe impl Send for SendRing {}
// SAFETY: a shared ring gives no access to that memory.
unsafe impl Sync for SendRing {}

#[inline(always)]
fn halves(ControlSegment(bytes): ControlSegment) -> [u64; 2] {
    let ([a, b, c, d, e, f, g, h, ..], [.., i, j, k, l, m, n, o, p]) = (bytes, bytes);
    [[a, b, c, d, e, f, g, h], [i, j, k, l, m, n, o, p]].map(u64::from_ne_bytes)
}

impl SendRing {
    /// `half` is the size of each half of the BlueFlame register at `doorbell`. It is zero unless
    /// that is write-combining, and this queue's alone.
    ///
    /// # Safety
    ///
    /// `start` is the ring that `geometry` describes, with its spare blocks. It, the zeroed record
    /// and the register outlive the value.
    pub(super) unsafe fn new(
        qpn: Qpn,
        (start, geometry): (NonNull<u8>, SendGeometry),
        record: NonNull<u8>,
        (doorbell, half): (Doorbell, usize),
    ) -> Self {
        Self {
            position: Position::START,
            mask: geometry.blocks.saturating_sub(1) * WQE_BLOCK as u32,
            start,
            template: halves(ControlSegment::ZERO.with(ControlSegment::QPN, qpn))[0],
            // SAFETY: the count is the last half of the record.
            record: unsafe { record.add(QueueRecord::SIZE - size_of::<u16>()).cast() },
            last: 0,
            // SAFETY: the caller's duty covers it.
            register: unsafe { Register::new(doorbell, half) },
            wqe_bytes: geometry.wqe_bytes,
        }
    }

    #[inline(always)]
    fn qpn(&self) -> Qpn {
        let [_, _, _, _, a, b, c, _] = self.template.to_ne_bytes();
        Qpn(u32::from_be_bytes([0, a, b, c]))
    }

    /// The next request's first block.
    #[inline(always)]
    fn entry(&self) -> NonNull<u8> {
        let offset = self.position.blocks >> (u16::BITS - WQE_BLOCK.ilog2()) & self.mask;
        // SAFETY: the offset is inside the ring.
        unsafe { self.start.add(offset as usize) }
    }

    /// Writes the control segment of the `bytes`-long request at `entry`, the next, and moves past
    /// it. `control` has no index, queue or size yet.
    #[inline(always)]
    unsafe fn finish(
        &mut self,
        (entry, position): (NonNull<u8>, Position),
        control: ControlSegment,
        bytes: usize,
        next_fence: Fence,
    ) -> Ringing {
        let [first, second] =
            halves(control.with(
                ControlSegment::SIZE_UNITS,
                (bytes as u32).div_ceil(SEGMENT_SIZE as u32) as u8,
            ));
        let [index, flags] = position.control();
        let has_fence = control.get(ControlSegment::FENCE) != Fence::NONE;
        let ringing = self.template | index | first;
        // SAFETY: the entry is ours, and aligned as a block is.
        unsafe { entry.cast().write([ringing, if has_fence { second } else { second | flags }]) };
        if bytes <= WQE_BLOCK {
            self.position = position.after(1, next_fence);
        } else {
            // SAFETY: the request is there.
            unsafe { self.wrap(entry, bytes) };
            self.position = position.after(bytes.div_ceil(WQE_BLOCK), next_fence);
        }
        ringing
    }

    /// Copies any part of a WQE that lies past the ring's end to its start.
    #[inline]
    unsafe fn wrap(&self, entry: NonNull<u8>, bytes: usize) {
        // SAFETY: the spare blocks follow the ring, and its first are as free as this WQE's own.
        unsafe {
            let end = self.start.add(self.mask as usize + WQE_BLOCK);
            let bytes = bytes.next_multiple_of(SEGMENT_SIZE);
            if !likely(entry.add(bytes) <= end) {
                self.start
                    .copy_from_nonoverlapping(end, entry.add(bytes).offset_from_unsigned(end));
            }
        }
    }

    /// Lets the card run all that has been written. It falls back on this if it drops a doorbell.
    #[inline(always)]
    unsafe fn publish(&self) {
        let blocks = (self.position.swapped as u16).to_le();
        barrier::before_handover();
        // SAFETY: the record is this ring's, and the caller vouches for the requests.
        unsafe { self.record.write_volatile(blocks) };
        barrier::before_handover();
    }

    /// A lone request at `entry` is pushed if it has more than its control segment and fits, as
    /// libmlx5 does by default (`post_send_db`).
    #[inline(never)]
    unsafe fn ring_register(&mut self, ringing: Ringing, entry: NonNull<u8>, bytes: usize) {
        // SAFETY: the register is this queue's, and the caller vouches for the requests.
        unsafe {
            match bytes > ControlSegment::SIZE && bytes <= self.register.half {
                true => self.register.push(entry, bytes),
                false => self.register.ring(ringing),
            }
        }
    }
}

impl queue::Ring for SendRing {
    /// The ring has room for as many of the longest requests as may be outstanding.
    #[inline]
    fn open(&mut self, _head: u32, room: u32) -> u32 {
        room
    }

    fn reset(&mut self) {
        self.position = Position::START;
        // SAFETY: a count of zero offers nothing.
        unsafe { self.publish() }
    }

    /// Its low half is the request's [`ControlSegment::INDEX`], with the bytes swapped.
    #[inline]
    fn mark(&self, _is_signaled: bool) -> Option<u32> {
        Some(self.position.swapped)
    }

    /// It makes a WQE of one block.
    #[inline(always)]
    fn is_short(action: &Action<'_>, bytes: &[u8]) -> bool {
        (1..=request::room_in_first_block(action)).contains(&bytes.len())
    }

    #[inline(always)]
    unsafe fn write(&mut self, _: u32, work: &Work<'_>, payload: Payload<'_>, alone: bool) {
        let (entry, position) = (self.entry(), self.position);
        // What follows a UMR waits for it, since it may use the key.
        let next_fence = if work.action.is_local() { Fence::SMALL } else { Fence::NONE };
        // SAFETY: the caller has checked that the request fits, and there is room for any that does.
        unsafe {
            let bytes = request::write(entry, self.qpn(), work, payload);
            let ringing = self.finish((entry, position), request::control(work), bytes, next_fence);
            if !alone {
                return self.last = ringing;
            }
            self.publish();
            let is_one_block = bytes > ControlSegment::SIZE && bytes <= WQE_BLOCK;
            if !likely(self.register.try_ring(ringing, is_one_block.then_some(entry))) {
                self.ring_register(ringing, entry, bytes);
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, _head: u32) {
        // SAFETY: the doorbell is this queue's, and its requests are sound.
        unsafe {
            self.publish();
            if !self.register.try_ring(self.last, None) {
                self.register.ring(self.last);
            }
        }
    }
}
