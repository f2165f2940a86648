//! Linked requests, as every send queue has them, and Tavor's receive queues.
//!
//! The card keeps no list of doorbells. An idle queue starts at the request that the doorbell
//! describes; a busy one only counts the doorbell, and gets to its request through the links. So a
//! driver must write both, and they must agree.

use bareverbs::layout::Layout;
use bareverbs::mthca::layout::{MAX_WQE, NextSegment, SEGMENT_SIZE, SendOpcode, WQE_BLOCK};

use super::Hca;
use super::limits::LOG_MAX_QUEUE;
use super::memory::Buffer;
use crate::Rule;
use crate::families::hcr::INDEX_MASK;
use crate::function::{require, violation};

/// The most requests that a queue holds.
const LONGEST: u64 = 1 << LOG_MAX_QUEUE;

/// A request, as a link or a doorbell describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Link {
    /// Its offset, in units of [`WQE_BLOCK`].
    pub(super) block: u32,
    pub(super) opcode: SendOpcode,
    pub(super) units: u8,
    pub(super) fence: bool,
}

impl Link {
    fn after(request: &NextSegment) -> Self {
        Self {
            block: request.get(NextSegment::NEXT_BLOCK),
            opcode: request.get(NextSegment::NEXT_OPCODE),
            units: request.get(NextSegment::NEXT_SIZE_UNITS),
            fence: request.get(NextSegment::NEXT_FENCE),
        }
    }

    pub(super) fn offset(&self) -> u32 {
        self.block.wrapping_mul(WQE_BLOCK as u32)
    }
}

/// A request, the ticket that it runs on, and its bytes.
pub(super) type Fetched<'a> = (Link, u64, &'a [u8]);

/// What the engine carries for us from a request's fetch to its completion.
#[derive(Clone, Copy)]
pub(super) struct Tag {
    /// What its completion entry names it by.
    pub(super) offset: u32,
    pub(super) opcode: SendOpcode,
    /// The low 24 bits of the ticket that it ran on.
    pub(super) ticket: u32,
}

impl From<Tag> for u64 {
    fn from(tag: Tag) -> Self {
        Self::from(tag.ticket << 8 | u32::from(tag.opcode.0)) << 32 | Self::from(tag.offset)
    }
}

impl From<u64> for Tag {
    fn from(tag: u64) -> Self {
        Self {
            offset: tag as u32,
            opcode: SendOpcode((tag >> 32) as u8),
            ticket: (tag >> 40) as u32,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    /// Tavor's sends: a ticket is good for a batch, whose inner links wait for no doorbell.
    Batches,
    /// Each request takes a ticket.
    Counted,
    /// The same in a shared queue, whose links give no size: every request has this many units.
    Shared(u8),
}

/// Doorbells give out tickets, numbered from 1, and each link that waits for a doorbell takes one.
#[derive(Clone, Copy)]
pub(super) struct Chain {
    pub(super) buffer: Buffer,
    kind: Kind,
    /// The number of the queue, for messages.
    queue: u32,
    /// The last ticket that was given out.
    pub(super) issued: u64,
    /// The last that was taken. While there is no `next`, all are.
    taken: u64,
    /// The last that an error entry has stood for.
    flushed: u64,
    next: Option<Link>,
    /// The offset of the last request that was fetched.
    last: Option<u32>,
    /// The latest doorbell that came while the queue was busy, and its first ticket.
    latest: Option<(u64, Link)>,
    /// A request could not be read. An entry for a later one would pass that off as a success.
    is_lost: bool,
}

impl Chain {
    pub(super) fn new(buffer: Buffer, kind: Kind, queue: u32) -> Self {
        Self {
            buffer,
            kind,
            queue,
            issued: 0,
            taken: 0,
            flushed: 0,
            next: None,
            last: None,
            latest: None,
            is_lost: false,
        }
    }

    /// How many tickets have a request that has not been fetched.
    pub(super) fn waiting(&self) -> u64 {
        self.issued - self.taken + u64::from(self.next.is_some())
    }

    /// Takes a doorbell for `tickets` tickets, at least one, whose first request is `first`.
    pub(super) fn announce(
        &mut self,
        hca: &mut Hca,
        first: Link,
        tickets: u32,
    ) -> Result<(), Rule> {
        let (queue, waiting) = (self.queue, self.waiting() + u64::from(tickets));
        require!(
            hca.chip,
            waiting <= LONGEST,
            BadIndex,
            "{waiting} requests wait in queue {queue}"
        );
        let ticket = self.issued + 1;
        self.issued += u64::from(tickets);
        if self.is_lost {
            self.forget();
            return Ok(());
        }
        if self.next.is_some() {
            self.latest = Some((ticket, first));
            return Ok(());
        }
        (self.next, self.taken) = (Some(first), ticket);
        // Had the card been a little slower, it would have needed the link. A late doorbell, or
        // one for a shared queue, may find the earlier request's place in use again.
        match self.last {
            Some(last)
                if hca.chip.function.synchronous && !matches!(self.kind, Kind::Shared(_)) =>
            {
                self.check_link(hca, last, first)
            }
            _ => Ok(()),
        }
    }

    fn header(&self, hca: &mut Hca, offset: u32) -> Result<NextSegment, Rule> {
        let mut header = NextSegment::ZERO;
        self.buffer.read(hca, offset, &mut header.0)?;
        Ok(header)
    }

    fn check_link(&self, hca: &mut Hca, last: u32, first: Link) -> Result<(), Rule> {
        let header = self.header(hca, last)?;
        let link = Link::after(&header);
        if link == first && header.get(NextSegment::NEXT_HAS_DOORBELL) {
            return Ok(());
        }
        // A batch that fills the ring ends in the earlier request's place, and clears its link.
        let mut step = first;
        for _ in 0..LONGEST {
            if link.units != 0 || step.units == 0 {
                break;
            }
            if step.offset() == last {
                return Ok(());
            }
            step = Link::after(&self.header(hca, step.offset())?);
        }
        Err(violation!(
            hca.chip,
            BrokenLink,
            "queue {} was rung with {first:?} after {header:?}",
            self.queue
        ))
    }

    /// Copies the next request into `bytes`, if there is one. A broken chain forgets the rest.
    #[inline]
    pub(super) fn fetch<'a>(
        &mut self,
        hca: &mut Hca,
        bytes: &'a mut [u8; MAX_WQE],
    ) -> Result<Option<Fetched<'a>>, Rule> {
        let Some(link) = self.next.take() else { return Ok(None) };
        let units = if let Kind::Shared(units) = self.kind { units } else { link.units };
        let (ticket, length) = (self.taken, usize::from(units) * SEGMENT_SIZE);
        self.buffer
            .read(hca, link.offset(), &mut bytes[..length.max(NextSegment::SIZE)])
            .inspect_err(|_| self.is_lost = true)
            .and_then(|()| {
                self.follow(hca, &NextSegment::read_from(bytes).unwrap_or(NextSegment::ZERO))
            })
            .inspect_err(|_| self.forget())?;
        self.last = Some(link.offset());
        Ok(Some((link, ticket, &bytes[..length])))
    }

    /// The driver cannot reuse a request that has only just been fetched, so its link is safe now.
    #[inline]
    fn follow(&mut self, hca: &mut Hca, header: &NextSegment) -> Result<(), Rule> {
        let (link, waits) = (Link::after(header), header.get(NextSegment::NEXT_HAS_DOORBELL));
        if self.kind == Kind::Batches && !waits && link.units != 0 {
            self.next = Some(link);
        } else if self.taken != self.issued {
            self.taken += 1;
            let rung =
                self.latest.filter(|&(ticket, _)| ticket == self.taken).map(|(_, first)| first);
            let sized = (link.units == 0) == matches!(self.kind, Kind::Shared(_));
            let sound = waits && sized && rung.is_none_or(|first| first == link);
            require!(
                hca.chip,
                sound,
                BrokenLink,
                "queue {} has more after {header:?}, rung as {rung:?}",
                self.queue
            );
            self.next = Some(link);
        }
        Ok(())
    }

    fn forget(&mut self) {
        (self.taken, self.next, self.last) = (self.issued, None, None);
    }

    /// On Tavor one error entry stands for its request and all that were rung after it. Returns
    /// how many later tickets that covers, or `None` if an earlier entry has covered this one.
    pub(super) fn flush(&mut self, tag: Tag) -> Option<u16> {
        let later = (self.issued as u32).wrapping_sub(tag.ticket) & INDEX_MASK;
        if u64::from(later) >= self.issued - self.flushed {
            return None;
        }
        self.flushed = self.issued;
        self.forget();
        Some(later as u16)
    }
}
