//! Receive queues, shared or not. Their only doorbell is a count in memory.

use super::Hca;
use super::limits::MAX_RECEIVE_WQE;
use super::profile::check_record;
use crate::Rule;
use crate::families::hcr::Chip;
use crate::families::hcr::card::{Casualty, Used};
use crate::families::hcr::layout::{
    EventType, ReceiveRecord, SEGMENT_SIZE, SrqContext, SrqLinkSegment,
};
use crate::families::hcr::pages::Pages;
use crate::families::hcr::segments::scatter;
use crate::function::require;
use crate::transport::RecvWqe;

/// A receive's tag has its index in the low bits, and above them the number of its shared queue.
pub(super) const TAG_SRQ_SHIFT: u32 = 16;

pub(super) struct ReceiveRing {
    pages: Pages,
    /// Where the ring starts in its buffer.
    offset: u64,
    size: u16,
    stride: usize,
    record: u64,
    /// The record as it was last read.
    posted: u16,
    pub(super) taken: u16,
}

impl ReceiveRing {
    /// The size of a ring in bytes. `log_size` has four bits, and `log_stride` is less 4.
    pub(super) fn bytes(chip: &mut Chip, log_size: u8, log_stride: u8) -> Result<u64, Rule> {
        let fits = u32::from(log_stride) <= (MAX_RECEIVE_WQE / SEGMENT_SIZE).ilog2();
        require!(chip, fits, BadParameter, "receive WQEs of 2^{log_stride} segments");
        Ok((SEGMENT_SIZE as u64) << log_stride << log_size)
    }

    /// The sizes have passed [`bytes`](Self::bytes).
    pub(super) fn new(
        chip: &mut Chip,
        (pages, offset): (Pages, u64),
        log_size: u8,
        log_stride: u8,
        (record, taken): (u64, u16),
    ) -> Result<Self, Rule> {
        check_record(chip, record, ReceiveRecord::SIZE)?;
        let (size, stride) = (1 << log_size, SEGMENT_SIZE << log_stride);
        Ok(Self { pages, offset, size, stride, record, posted: taken, taken })
    }

    /// How many requests are posted and not yet taken.
    pub(super) fn waiting(&mut self, chip: &mut Chip) -> Result<u16, Rule> {
        let posted = chip.function.load::<ReceiveRecord>(self.record)?.get(ReceiveRecord::COUNT);
        let (waiting, size) = (posted.wrapping_sub(self.taken), self.size);
        require!(
            chip,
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
        chip: &mut Chip,
        index: u16,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>, Rule> {
        if self.posted == self.taken && self.waiting(chip)? == 0 {
            return Ok(None);
        }
        let offset = self.offset + u64::from(index & (self.size - 1)) * self.stride as u64;
        let (bus, mut bytes) = (self.pages.locate(chip, offset)?, [0; MAX_RECEIVE_WQE]);
        chip.function.read(bus, &mut bytes[..self.stride])?;
        self.taken = self.taken.wrapping_add(1);
        Ok(Some(read(&bytes[..self.stride])))
    }

    /// Takes the next request of a queue pair's own ring.
    #[inline]
    pub(super) fn next(&mut self, chip: &mut Chip, wqe: &mut RecvWqe) -> Result<bool, Rule> {
        wqe.tag = self.taken.into();
        Ok(self.take(chip, self.taken, |bytes| scatter(bytes, &mut wqe.sges))?.is_some())
    }
}

pub(super) struct Srq {
    pub(super) context: SrqContext,
    pub(super) ring: ReceiveRing,
    /// The index of the request that is taken next.
    pub(super) next: u16,
    /// The queue pairs that receive from it, other than through XRC.
    pub(super) users: u32,
}

impl Used for Srq {
    fn users(&mut self) -> &mut u32 {
        &mut self.users
    }
}

impl Srq {
    /// Takes the next request, and tells whether that left fewer than the limit.
    fn next(&mut self, chip: &mut Chip, wqe: &mut RecvWqe) -> Result<Option<bool>, Rule> {
        let (srqn, index, size) = (self.context.get(SrqContext::SRQN), self.next, self.ring.size);
        wqe.tag = u64::from(srqn.0) << TAG_SRQ_SHIFT | u64::from(index);
        let link = self.ring.take(chip, index, |bytes| {
            let (link, list) = bytes.split_first_chunk()?;
            scatter(list, &mut wqe.sges);
            Some(SrqLinkSegment(*link).get(SrqLinkSegment::NEXT))
        })?;
        let Some(link) = link.flatten() else { return Ok(None) };
        require!(
            chip,
            link < size && link != index,
            BadIndex,
            "WQE {index} of SRQ {srqn} links to {link}"
        );
        self.next = link;
        let limit = self.context.get(SrqContext::LIMIT);
        Ok(Some(limit != 0 && self.ring.waiting(chip)? < limit))
    }
}

impl Hca {
    pub(super) fn next_shared(&mut self, srqn: u32, wqe: &mut RecvWqe) -> bool {
        let working = |srq: &&mut Srq| srq.context.get(SrqContext::STATE) == 0;
        let Some(srq) = self.objects.srqs.get_mut(&srqn).filter(working) else { return false };
        match srq.next(&mut self.chip, wqe) {
            Ok(Some(true)) => {
                srq.context.set(SrqContext::LIMIT, 0);
                self.raise(EventType::SRQ_LIMIT, srqn);
                true
            }
            Ok(taken) => taken.is_some(),
            Err(_) => {
                srq.context.set(SrqContext::STATE, 1);
                self.raise(EventType::SRQ_FATAL, srqn);
                self.objects.casualties.push(Casualty::Srq(srqn));
                false
            }
        }
    }
}
