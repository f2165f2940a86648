//! Receive rings whose only doorbell is a count in memory.

use super::layout::{ReceiveRecord, SEGMENT_SIZE, SrqLinkSegment};
use super::segments::scatter;
use crate::Rule;
use crate::function::{Function, require};
use crate::transport::RecvWqe;

/// The most bytes in a receive's WQE.
pub(crate) const MAX_RECEIVE_WQE: usize = 512;
/// A receive's tag has its index in the low bits, and above them the number of its shared queue.
pub(crate) const TAG_SRQ_SHIFT: u32 = 16;

/// A buffer that a card reaches through a list of its pages.
pub(crate) trait Paged {
    type Card: AsMut<Function>;

    /// The bus address of the byte at `offset`. The rest of its page follows it.
    fn locate(&mut self, card: &mut Self::Card, offset: u64) -> Result<u64, Rule>;
}

/// Checks that a doorbell record is aligned, and can be read.
pub(crate) fn check_record(function: &mut Function, address: u64, size: usize) -> Result<(), Rule> {
    let is_aligned = address.is_multiple_of(size as u64);
    require!(function, is_aligned, Misaligned, "a doorbell record at {address:#x}");
    function.read(address, &mut [0; 4])
}

/// The size of a ring in bytes. `log_size` has four bits, and `log_stride` is less 4.
pub(crate) fn ring_bytes(
    function: &mut Function,
    log_size: u8,
    log_stride: u8,
) -> Result<u64, Rule> {
    let fits = u32::from(log_stride) <= (MAX_RECEIVE_WQE / SEGMENT_SIZE).ilog2();
    require!(function, fits, BadParameter, "receive WQEs of 2^{log_stride} segments");
    Ok((SEGMENT_SIZE as u64) << log_stride << log_size)
}

pub(crate) struct ReceiveRing<P> {
    pages: P,
    /// Where the ring starts in its buffer.
    offset: u64,
    pub(crate) size: u16,
    stride: usize,
    record: u64,
    /// The record as it was last read.
    posted: u16,
    pub(crate) taken: u16,
    /// In a shared queue, the index of the request that is taken next.
    link: u16,
}

impl<P: Paged> ReceiveRing<P> {
    /// The sizes have passed [`ring_bytes`].
    pub(crate) fn new(
        function: &mut Function,
        (pages, offset): (P, u64),
        log_size: u8,
        log_stride: u8,
        (record, taken): (u64, u16),
    ) -> Result<Self, Rule> {
        check_record(function, record, ReceiveRecord::SIZE)?;
        let (size, stride) = (1 << log_size, SEGMENT_SIZE << log_stride);
        Ok(Self { pages, offset, size, stride, record, posted: taken, taken, link: 0 })
    }

    /// Starts again at the first request.
    pub(crate) fn reset(&mut self) {
        (self.posted, self.taken) = (0, 0);
    }

    /// How many requests are posted and not yet taken.
    pub(crate) fn waiting(&mut self, function: &mut Function) -> Result<u16, Rule> {
        let posted = function.load::<ReceiveRecord>(self.record)?.get(ReceiveRecord::COUNT);
        let (waiting, size) = (posted.wrapping_sub(self.taken), self.size);
        require!(
            function,
            waiting <= size,
            BadIndex,
            "{waiting} receives are posted to a ring of {size}"
        );
        self.posted = posted;
        Ok(waiting)
    }

    /// Takes the request at `index`, if one more is posted, and passes its bytes to `read`.
    #[inline]
    fn take<T>(
        &mut self,
        card: &mut P::Card,
        index: u16,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Rule> {
        if self.posted == self.taken && self.waiting(card.as_mut())? == 0 {
            return Ok(None);
        }
        let offset = self.offset + u64::from(index & (self.size - 1)) * self.stride as u64;
        let (bus, mut bytes) = (self.pages.locate(card, offset)?, [0; MAX_RECEIVE_WQE]);
        card.as_mut().read(bus, &mut bytes[..self.stride])?;
        self.taken = self.taken.wrapping_add(1);
        Ok(Some(read(&bytes[..self.stride])))
    }

    /// Takes the next request of a ring that is used in order.
    #[inline]
    pub(crate) fn next(&mut self, card: &mut P::Card, wqe: &mut RecvWqe) -> Result<bool, Rule> {
        wqe.tag = self.taken.into();
        Ok(self.take(card, self.taken, |bytes| scatter(bytes, &mut wqe.sges))?.is_some())
    }

    /// Takes the next request of the shared queue `srqn`, and tells whether that left fewer than
    /// `limit`.
    pub(crate) fn next_shared(
        &mut self,
        card: &mut P::Card,
        (srqn, limit): (u32, u16),
        wqe: &mut RecvWqe,
    ) -> Result<Option<bool>, Rule> {
        let index = self.link;
        wqe.tag = u64::from(srqn) << TAG_SRQ_SHIFT | u64::from(index);
        let link = self.take(card, index, |bytes| {
            let (link, list) = bytes.split_first_chunk()?;
            scatter(list, &mut wqe.sges);
            Some(SrqLinkSegment(*link).get(SrqLinkSegment::NEXT))
        })?;
        let (Some(link), function) = (link.flatten(), card.as_mut()) else { return Ok(None) };
        let is_sound = link < self.size && link != index;
        require!(function, is_sound, BadIndex, "WQE {index} of SRQ {srqn} links to {link}");
        self.link = link;
        Ok(Some(limit != 0 && self.waiting(function)? < limit))
    }
}
