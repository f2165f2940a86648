//! A ring's entries, which links and completions name by their offset in the queue's buffer.

use core::ptr::NonNull;

use super::RingGeometry;
use crate::families::mthca::layout::NextSegment;
use crate::memory::store;
use crate::queue::Shape;

#[derive(Clone, Copy, Debug)]
pub(in crate::families::mthca) struct Entries {
    buffer: NonNull<u8>,
    pub stride: usize,
    start: NonNull<u8>,
    pub count: u32,
}

/// A work queue's [`Shape`]: where its WQEs lie. The ring lives for as long as the queue is in a table.
#[derive(Clone, Copy)]
pub(in crate::families::mthca) struct Placing {
    /// The offset by which the card names the first.
    pub offset: u32,
    pub log_stride: u32,
    pub start: NonNull<u8>,
}

/// Puts an entry's offset in the first word of a link or a doorbell, which has none yet. Its low six
/// bits are zero, and other fields use them.
#[inline]
pub(in crate::families::mthca) fn with_offset<const N: usize>(
    mut bytes: [u8; N],
    offset: u32,
) -> [u8; N] {
    const { assert!(N >= size_of::<u32>()) };
    [bytes[0], bytes[1], bytes[2], bytes[3]] = offset.to_be_bytes();
    bytes
}

impl Entries {
    /// # Safety
    ///
    /// The buffer holds the ring that `geometry` describes.
    pub unsafe fn new(buffer: NonNull<u8>, geometry: RingGeometry) -> Self {
        // SAFETY: the caller's duty covers it.
        let start = unsafe { buffer.add(geometry.offset) };
        Self { buffer, stride: geometry.stride(), start, count: geometry.entries }
    }

    /// # Safety
    ///
    /// The index is under the count, or is zero.
    #[inline]
    pub unsafe fn nth(&self, index: u32) -> NonNull<u8> {
        // SAFETY: the caller keeps inside the ring.
        unsafe { self.start.add(index as usize * self.stride) }
    }

    /// The entry of a request, in a ring whose size is a power of two.
    pub fn at(&self, sequence: u32) -> NonNull<u8> {
        // SAFETY: the masked index is under the count, or is zero.
        unsafe { self.nth(sequence & self.count.saturating_sub(1)) }
    }

    pub fn last(&self) -> NonNull<u8> {
        self.at(u32::MAX)
    }

    #[inline]
    pub fn offset_of(&self, entry: NonNull<u8>) -> u32 {
        let offset = (entry.addr().get() - self.buffer.addr().get()) as u32;
        // SAFETY: every stride, and so every entry's offset, is whole blocks.
        unsafe {
            core::hint::assert_unchecked(
                offset.is_multiple_of(crate::families::mthca::layout::WQE_BLOCK as u32),
            )
        };
        offset
    }

    pub fn shape(&self) -> Shape {
        let (offset, log_stride) = (self.offset_of(self.start), self.stride.ilog2());
        Shape::new(Placing { offset, log_stride, start: self.start })
    }

    /// Makes each entry's link that of `template`, leading to the entry after it.
    ///
    /// # Safety
    ///
    /// The card does not use the entries.
    pub unsafe fn link_in_order(&self, template: NextSegment) {
        for index in 0..self.count {
            // SAFETY: both indices are under the count.
            unsafe {
                let link = NextSegment(with_offset(
                    template.0,
                    self.offset_of(self.nth((index + 1) % self.count)),
                ));
                let link =
                    link.with(NextSegment::NEXT_OPCODE, template.get(NextSegment::NEXT_OPCODE));
                store(self.nth(index), link, NextSegment::NEXT_OPCODE);
                store(self.nth(index), link, NextSegment::NEXT_SIZE_UNITS);
            }
        }
    }
}
