//! Receive queues. Tavor follows a chain that doorbells announce, and Arbel a count in a record.

use bareverbs::layout::Layout;
use bareverbs::mthca::layout::*;

use super::chain::{Chain, Kind, Link, Tag};
use super::memory::{Buffer, RecordPlace};
use super::{Hca, limits};
use crate::Rule;
use crate::families::hcr::Chip;
use crate::families::mellanox::segments::scatter;
use crate::function::require;
use crate::transport::{Access, RecvWqe};

/// Where one of Arbel's rings lies in its buffer.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    start: u32,
    log_size: u8,
    /// Log2 of a request's room, in segments.
    log_stride: u8,
}

impl Geometry {
    pub(super) fn new(
        hca: &mut Hca,
        buffer: Buffer,
        start: u32,
        (log_size, log_stride): (u8, u8),
        (log_most, widest): (u8, usize),
    ) -> Result<Self, Rule> {
        let ring = Self { start, log_size, log_stride };
        let (stride, chip) = (ring.stride(), &mut hca.chip);
        let possible = log_size <= log_most && (WQE_BLOCK..=widest).contains(&stride);
        require!(chip, possible, BadParameter, "a ring of 2^{log_size} WQEs of {stride} bytes");
        require!(
            chip,
            start.is_multiple_of(stride as u32),
            Misaligned,
            "WQEs of {stride} bytes from {start:#x}"
        );
        // A queue with no requests is given as a ring of one, and has no memory.
        let bytes = if log_size == 0 { 0 } else { (stride as u64) << log_size };
        buffer.check(hca, (start.into(), bytes), Access::LocalRead)?;
        Ok(ring)
    }

    pub(super) fn size(&self) -> u16 {
        1 << self.log_size
    }

    pub(super) fn stride(&self) -> usize {
        SEGMENT_SIZE << self.log_stride
    }

    pub(super) fn offset(&self, index: u16) -> u32 {
        self.start.wrapping_add(u32::from(index & (self.size() - 1)) * self.stride() as u32)
    }
}

/// One of Arbel's receive queues, shared or not.
#[derive(Clone, Copy)]
pub(super) struct Counted {
    buffer: Buffer,
    pub(super) ring: Geometry,
    record: RecordPlace,
    /// Whether the links may go anywhere in the ring, and not only to the next place.
    shared: bool,
    /// The offset of the request that is taken next.
    next: u32,
    /// The record as it was last read.
    posted: u16,
    pub(super) taken: u16,
}

impl Counted {
    pub(super) fn new(
        buffer: Buffer,
        ring: Geometry,
        record: RecordPlace,
        shared: bool,
        taken: u16,
    ) -> Self {
        let next = ring.offset(if shared { 0 } else { taken });
        Self { buffer, ring, record, shared, next, posted: taken, taken }
    }

    fn waiting(&mut self, chip: &mut Chip) -> Result<u16, Rule> {
        let posted = self.record.load(chip)?.get(Record::COUNT);
        let (waiting, size) = (posted.wrapping_sub(self.taken), self.ring.size());
        require!(
            chip,
            waiting <= size,
            BadIndex,
            "{waiting} receives are posted to a ring of {size}"
        );
        self.posted = posted;
        Ok(waiting)
    }

    #[inline]
    fn next(&mut self, hca: &mut Hca, wqe: &mut RecvWqe) -> Result<bool, Rule> {
        if self.posted == self.taken && self.waiting(&mut hca.chip)? == 0 {
            return Ok(false);
        }
        let (offset, stride, mut bytes) =
            (self.next, self.ring.stride(), [0; limits::MAX_RECEIVE_WQE]);
        self.buffer.read(hca, offset, &mut bytes[..stride])?;
        let header = NextSegment::read_from(&bytes).unwrap_or(NextSegment::ZERO);
        let link = header.get(NextSegment::NEXT_BLOCK) * WQE_BLOCK as u32;
        self.taken = self.taken.wrapping_add(1);
        let sound = match self.shared {
            true => link != offset && link == self.ring.offset((link / stride as u32) as u16),
            false => {
                link == self.ring.offset(self.taken)
                    && header.get(NextSegment::NEXT_SIZE_UNITS) != 0
            }
        };
        require!(hca.chip, sound, BrokenLink, "the receive at {offset:#x} starts with {header:?}");
        self.next = link;
        wqe.tag = offset.into();
        scatter(&bytes[NextSegment::SIZE..stride], &mut wqe.sges);
        Ok(true)
    }
}

#[derive(Clone, Copy)]
pub(super) enum ReceiveQueue {
    Tavor(Chain),
    Arbel(Counted),
}

impl ReceiveQueue {
    /// A queue pair's own queue.
    pub(super) fn new(hca: &mut Hca, given: &QpContext, buffer: Buffer) -> Result<Self, Rule> {
        use QpContext as C;
        let qpn = given.get(C::QPN).0;
        if hca.profile.variant() == Variant::Tavor {
            return Ok(Self::Tavor(Chain::new(buffer, Kind::Counted, qpn)));
        }
        let logs = (given.get(C::LOG_RQ_SIZE), given.get(C::LOG_RQ_STRIDE));
        let most = (limits::LOG_MAX_QUEUE, limits::MAX_RECEIVE_WQE);
        let ring = Geometry::new(hca, buffer, given.get(C::RECEIVE_OFFSET), logs, most)?;
        let place = (given.get(C::UAR), given.get(C::RECEIVE_RECORD));
        let record = RecordPlace::new(hca, place, RecordKind::RECEIVE, qpn)?;
        Ok(Self::Arbel(Counted::new(buffer, ring, record, false, given.get(C::RQ_COUNTER))))
    }

    /// Takes Tavor's doorbell.
    pub(super) fn announce(
        &mut self,
        hca: &mut Hca,
        doorbell: TavorReceiveDoorbell,
    ) -> Result<(), Rule> {
        use TavorReceiveDoorbell as D;
        let Self::Tavor(chain) = self else { return Ok(()) };
        let first = Link {
            block: doorbell.get(D::BLOCK),
            opcode: RECEIVE_LINK,
            units: doorbell.get(D::SIZE_UNITS),
            fence: false,
        };
        let count = doorbell.get(D::COUNT);
        chain.announce(hca, first, if count == 0 { TAVOR_MAX_RECEIVES } else { count.into() })
    }

    /// How many requests are posted and not yet taken.
    pub(super) fn waiting(&mut self, chip: &mut Chip) -> Result<u16, Rule> {
        match self {
            Self::Tavor(chain) => Ok(chain.waiting() as u16),
            Self::Arbel(queue) => queue.waiting(chip),
        }
    }

    /// Takes the next request into `wqe`, if there is one.
    #[inline]
    pub(super) fn next(&mut self, hca: &mut Hca, wqe: &mut RecvWqe) -> Result<bool, Rule> {
        let (chain, mut bytes) = match self {
            Self::Tavor(chain) => (chain, [0; MAX_WQE]),
            Self::Arbel(queue) => return queue.next(hca, wqe),
        };
        let Some((link, ticket, bytes)) = chain.fetch(hca, &mut bytes)? else { return Ok(false) };
        let offset = link.offset() | u32::from(link.units);
        wqe.tag = Tag { offset, opcode: link.opcode, ticket: ticket as u32 }.into();
        scatter(bytes.get(NextSegment::SIZE..).unwrap_or_default(), &mut wqe.sges);
        Ok(true)
    }
}
