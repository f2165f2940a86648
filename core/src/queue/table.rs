//! The two-level table that leads from a CQE to its work queue.
//!
//! Pages are never freed while the device lives, so a lookup cannot dangle. Each entry names the CQ
//! that may use it, and only that CQ's poller ever empties it, so a work queue that a poller finds
//! stays alive for as long as that poller wants.

use core::ptr::{self, NonNull};

use super::{Side, WorkQueue};
use crate::backend::Services;
use crate::memory::{Allocator, List, Private};
use crate::sync::{Acquire, AtomicPtr, AtomicUsize, Lock, Relaxed, Release};
use crate::{Error, Result};

/// Every number on the wire has 24 bits.
const MAX_KEY_BITS: u32 = 24;
const VACANT: usize = 0;

#[derive(Debug)]
struct TableEntry {
    /// The identity of the completion queue, or `VACANT`.
    owner: AtomicUsize,
    queue: AtomicPtr<WorkQueue>,
}

/// The entries of one key's send and receive queues.
type Row = [TableEntry; 2];

#[derive(Debug)]
pub(crate) struct Table {
    key_mask: u32,
    page_bits: u32,
    row_mask: u32,
    directory: Private<[AtomicPtr<Row>]>,
    /// Owns the pages, and is held while an entry is taken.
    pages: Lock<List<Private<[Row]>>>,
}

impl Table {
    /// The private memory of a table with no pages yet.
    pub fn empty_bytes(key_bits: u32) -> usize {
        size_of::<AtomicPtr<Row>>() << key_bits.min(MAX_KEY_BITS).div_ceil(2)
    }

    /// A table for keys that differ in their low `key_bits` bits.
    pub fn new(allocator: Allocator, key_bits: u32) -> Result<Self> {
        let key_bits = key_bits.min(MAX_KEY_BITS);
        let page_bits = key_bits / 2;
        Ok(Self {
            key_mask: (1 << key_bits) - 1,
            page_bits,
            row_mask: (1 << page_bits) - 1,
            directory: allocator
                .slice(1 << (key_bits - page_bits), |_| AtomicPtr::new(ptr::null_mut()))?,
            pages: Lock::default(),
        })
    }

    pub fn key_bits(&self) -> u32 {
        self.key_mask.count_ones()
    }

    #[inline]
    fn page(&self, key: u32) -> &AtomicPtr<Row> {
        // SAFETY: the directory has an entry for every masked key.
        unsafe { self.directory.get_unchecked(((key & self.key_mask) >> self.page_bits) as usize) }
    }

    #[inline]
    fn entry(&self, key: u32, side: Side) -> Option<&TableEntry> {
        let page = NonNull::new(self.page(key).load(Acquire))?;
        // SAFETY: a page has a row for every masked key, and lives as long as the table.
        Some(unsafe { &page.add((key & self.row_mask) as usize).as_ref()[side as usize] })
    }

    /// The work queue with that key, if it completes on `owner`.
    ///
    /// # Safety
    ///
    /// The caller is `owner`'s poller, and does not use the queue once it has removed it.
    #[inline]
    pub unsafe fn find<'a>(&self, key: u32, side: Side, owner: usize) -> Option<&'a WorkQueue> {
        let entry = self.entry(key, side).filter(|entry| entry.owner.load(Acquire) == owner)?;
        // SAFETY: an entry that has an owner has a queue, which lives until the caller removes it.
        unsafe {
            let queue = &*entry.queue.load(Relaxed);
            (queue.key == key).then_some(queue)
        }
    }

    /// Enters all of `queues`, each with its owner, or none of them.
    ///
    /// # Safety
    ///
    /// Each queue stays in place until it has been removed.
    pub unsafe fn insert(&self, services: &Services, queues: &[(&WorkQueue, usize)]) -> Result<()> {
        let mut pages = self.pages.lock(services.clock);
        for (queue, _) in queues {
            if self.page(queue.key).load(Relaxed).is_null() {
                let vacant = || TableEntry {
                    owner: AtomicUsize::new(VACANT),
                    queue: AtomicPtr::new(ptr::null_mut()),
                };
                let page = services.private.slice(1 << self.page_bits, |_| [vacant(), vacant()])?;
                let page = Private::as_ptr(pages.push(services.private, page)?);
                self.page(queue.key).store(page.as_ptr().cast(), Release);
            }
            if self
                .entry(queue.key, queue.side)
                .is_none_or(|entry| entry.owner.load(Acquire) != VACANT)
            {
                return Err(Error::BadCard {
                    what: "a queue number that is already in use",
                    value: queue.key,
                });
            }
        }
        for &(queue, owner) in queues {
            if let Some(entry) = self.entry(queue.key, queue.side) {
                entry.queue.store(ptr::from_ref(queue).cast_mut(), Relaxed);
                entry.owner.store(owner, Release);
            }
        }
        Ok(())
    }

    /// Empties a work queue's entry.
    ///
    /// # Safety
    ///
    /// The queue is in the table. The caller is its owner's poller and forgets it, or there is no poller.
    pub unsafe fn remove(&self, queue: &WorkQueue) {
        if let Some(entry) = self.entry(queue.key, queue.side) {
            entry.owner.store(VACANT, Release);
        }
    }
}
