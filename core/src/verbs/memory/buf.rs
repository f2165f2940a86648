//! A registered buffer that has one owner: the program, or the queue that it was posted to.

use core::mem::{self, ManuallyDrop};
use core::ops::{Deref, DerefMut};
use core::ptr::NonNull;
use core::{fmt, iter, slice};

use super::pool::PoolCore;
use crate::backend::Counted;
use crate::memory::Inner;
use crate::raw::Sge;
use crate::{Error, GRH_BYTES, Lkey, Pd, Quantity, Result};

/// The bytes before each buffer: a cache line, whose end takes a datagram's route header.
pub(super) const HEADROOM: usize = 64;
/// The most entries in any gather or scatter list.
pub(crate) const MAX_SGES: usize = 64;

pub(crate) const FOREIGN_BUFFER: Error =
    Error::Invalid("the buffer belongs to another protection domain");

/// The entries of a chain of buffers.
pub(crate) type Chain = heapless::Vec<Sge, MAX_SGES>;

/// Marks a buffer that can hold more than one message, in a bit that no domain's identity has. Such
/// a buffer misses a post's fast path, which does not check the port's limit.
const OVERSIZED: usize = 1;

/// All that is known of a buffer. It lies in private memory.
#[derive(Debug)]
pub(super) struct Header {
    start: NonNull<u8>,
    len: u32,
    lkey: Lkey,
    /// `pd`, or zero if more buffers follow. A post rules both out with one comparison.
    alone_in: usize,
    capacity: u32,
    /// How much of the headroom the last receive offered.
    lead: u32,
    /// Whether its pool had no other left when it was taken.
    is_last: bool,
    /// The next buffer of its chain, which it owns; in the pool, the next free one.
    pub(super) next: Option<NonNull<Header>>,
    /// The identity of its protection domain, perhaps with [`OVERSIZED`].
    pd: usize,
    pool: NonNull<Inner<PoolCore>>,
}

impl Header {
    pub(super) fn new(
        pool: &Counted<PoolCore>,
        pd: &Pd,
        lkey: Lkey,
        start: NonNull<u8>,
        capacity: u32,
    ) -> Self {
        let is_oversized = capacity > pd.device().control().max_message_bytes();
        let mark = if is_oversized { OVERSIZED } else { 0 };
        let (pool, pd) = (Counted::as_raw(pool), pd.identity() | mark);
        Self {
            start,
            len: capacity,
            lkey,
            alone_in: pd,
            capacity,
            lead: 0,
            is_last: false,
            next: None,
            pd,
            pool,
        }
    }

    #[inline]
    fn sge(&self, extent: Extent) -> Sge {
        let (lead, len) = match extent {
            Extent::Contents => (0, self.len),
            Extent::Room { lead } => (lead, self.capacity + lead),
        };
        Sge {
            address: (self.start.as_ptr().expose_provenance() - lead as usize) as u64,
            len,
            lkey: self.lkey,
        }
    }
}

/// Which bytes of a buffer a request uses.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Extent {
    Contents,
    /// Its whole capacity, and `lead` bytes of the headroom of a chain's first part.
    Room {
        lead: u32,
    },
}

/// A registered buffer from a [`Pool`](crate::Pool), and a slice of bytes.
///
/// Posting takes it, and it comes back in the request's completion or beside the error. A send, a
/// write and a read use its length. A receive uses its capacity, and sets its length.
///
/// Buffers can be [chained](Self::chain), to gather one message from several or scatter it to them.
pub struct Buf(NonNull<Header>);

// SAFETY: it owns its header and its bytes, and the pool is `Sync`.
unsafe impl Send for Buf {}
// SAFETY: a shared buffer only reads them.
unsafe impl Sync for Buf {}

impl Buf {
    /// # Safety
    ///
    /// The header is `pool`'s, and its owner gives it up.
    #[inline]
    pub(super) unsafe fn lend(
        header: NonNull<Header>,
        pool: Counted<PoolCore>,
        is_last: bool,
    ) -> Self {
        mem::forget(pool);
        let mut buf = Self(header);
        buf.header_mut().is_last = is_last;
        buf.link(None);
        buf.header_mut().len = buf.header().capacity;
        buf
    }

    /// What a queue keeps in its place. The buffer must then be forgotten.
    #[inline]
    pub(crate) fn as_raw(&self) -> NonNull<()> {
        self.0.cast()
    }

    /// # Safety
    ///
    /// It came from `as_raw`, is taken back once, and the card is done with its bytes.
    #[inline]
    pub(crate) unsafe fn from_raw(raw: NonNull<()>) -> Self {
        Self(raw.cast())
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: the buffer owns its header.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn header_mut(&mut self) -> &mut Header {
        // SAFETY: the buffer owns its header, and is borrowed exclusively.
        unsafe { self.0.as_mut() }
    }

    #[inline]
    fn link(&mut self, next: Option<NonNull<Header>>) {
        let header = self.header_mut();
        (header.next, header.alone_in) = (next, if next.is_none() { header.pd } else { 0 });
    }

    fn headers(&self) -> impl Iterator<Item = &Header> {
        iter::successors(Some(self.header()), |header| {
            // SAFETY: each header owns the next.
            header.next.map(|next| unsafe { next.as_ref() })
        })
    }

    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.header().capacity as usize
    }

    /// Changes its length. Bytes that this uncovers are whatever they were last.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        Quantity::BufferBytes.at_most(len as u64, self.header().capacity)?;
        self.header_mut().len = len as u32;
        Ok(())
    }

    /// Makes it a copy of `bytes`.
    #[inline]
    pub fn set(&mut self, bytes: &[u8]) -> Result<()> {
        self.set_len(bytes.len())?;
        // SAFETY: the buffer now has that length, and is borrowed exclusively.
        unsafe { self.as_mut_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    /// What the card put before a datagram that was received here. It is a route header only if
    /// the completion's [`Source`](crate::Source) says so.
    #[inline]
    pub fn route_header(&self) -> &[u8; GRH_BYTES] {
        // SAFETY: the headroom is this buffer's own, and is initialised.
        unsafe { self.header().start.sub(GRH_BYTES).cast().as_ref() }
    }

    /// Puts `rest` at the end of this buffer's chain. Each part takes one gather or scatter entry.
    #[must_use]
    pub fn chain(self, rest: Self) -> Self {
        let mut last = ManuallyDrop::new(Self(self.0));
        while let Some(next) = last.header().next {
            last.0 = next;
        }
        last.link(Some(ManuallyDrop::new(rest).0));
        self
    }

    /// Takes off all that follows the first part.
    pub fn unchain(&mut self) -> Option<Self> {
        let rest = self.header().next.map(Self);
        self.link(None);
        rest
    }

    /// The contents of each part of the chain.
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        // SAFETY: the chain owns those bytes, which are initialised.
        self.headers()
            .map(|it| unsafe { slice::from_raw_parts(it.start.as_ptr(), it.len as usize) })
    }

    /// Whether a part of it left its pool empty, so that no request may be able to follow its own.
    #[inline]
    pub(crate) fn emptied_pool(&self) -> bool {
        self.headers().any(|header| header.is_last)
    }

    /// The buffer's one entry, if it is no chain and is of the domain with that identity.
    #[inline]
    pub(crate) fn single(&self, pd: usize, extent: Extent) -> Option<Sge> {
        crate::queue::likely(self.header().alone_in == pd).then(|| self.header().sge(extent))
    }

    /// The entry of its first part, if that is of the domain with that identity.
    pub(super) fn part(&self, pd: usize, extent: Extent) -> Option<Sge> {
        (self.header().pd & !OVERSIZED == pd).then(|| self.header().sge(extent))
    }

    /// Gives it the size of an atomic's result, if it has room for that.
    #[inline]
    pub(crate) fn fit_atomic(&mut self) {
        let header = self.header_mut();
        header.len = header.capacity.min(size_of::<u64>() as u32);
    }

    /// Lists the entries of a chain, if it is all of that domain and has at most `most` parts.
    pub(crate) fn list(
        &self,
        pd: usize,
        mut extent: Extent,
        (what, most): (Quantity, u32),
        sges: &mut Chain,
    ) -> Result<()> {
        what.at_most(self.headers().count() as u64, most.min(MAX_SGES as u32))?;
        for header in self.headers() {
            if header.pd & !OVERSIZED != pd {
                return Err(FOREIGN_BUFFER);
            }
            let _ = sges.push(header.sge(extent));
            if let Extent::Room { lead } = &mut extent {
                *lead = 0;
            }
        }
        Ok(())
    }

    /// Takes note that a receive is about to offer `lead` bytes of the headroom.
    #[inline]
    pub(crate) fn offer(&mut self, lead: u32) {
        self.header_mut().lead = lead;
    }

    /// Sets the lengths after the card wrote `bytes`, and returns how many of them are payload.
    #[inline]
    pub(crate) fn received(&mut self, bytes: u32) -> u32 {
        let payload = bytes.saturating_sub(self.header().lead);
        let (mut header, mut left) = (self.header_mut(), payload);
        header.len = left.min(header.capacity);
        while let Some(mut next) = header.next {
            core::hint::cold_path();
            left -= header.len;
            // SAFETY: the chain owns its headers, and is borrowed exclusively.
            header = unsafe { next.as_mut() };
            header.len = left.min(header.capacity);
        }
        payload
    }
}

impl Deref for Buf {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the buffer owns those bytes, which are initialised, and no request has them.
        unsafe { slice::from_raw_parts(self.header().start.as_ptr(), self.header().len as usize) }
    }
}

impl DerefMut for Buf {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and it is borrowed exclusively.
        unsafe {
            slice::from_raw_parts_mut(self.header().start.as_ptr(), self.header().len as usize)
        }
    }
}

impl AsRef<[u8]> for Buf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buf {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl Drop for Buf {
    fn drop(&mut self) {
        let mut next = Some(self.0);
        while let Some(header) = next {
            // SAFETY: the chain owns each header, and with it one count of that header's pool,
            // which is given up only after the header has been.
            unsafe {
                next = header.as_ref().next;
                let pool = ManuallyDrop::into_inner(Counted::from_raw(header.as_ref().pool));
                pool.give_back(header);
            }
        }
    }
}

impl fmt::Debug for Buf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buf({} of {} bytes)", self.len(), self.capacity())
    }
}
