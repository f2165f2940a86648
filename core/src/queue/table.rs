//! The two-level table that leads from a completion to its work queue.
//!
//! Pages are never freed while the device lives, so a lookup cannot dangle. Each seat names the
//! completion queue that may use it, and only that queue's poller ever empties it, so a track that
//! a poller finds stays alive for as long as that poller wants.

use core::ptr::{self, NonNull};

use super::{Side, Track};
use crate::backend::Services;
use crate::memory::{Allocator, List, Private};
use crate::sync::{Acquire, AtomicPtr, AtomicUsize, Lock, Relaxed, Release};
use crate::{Error, Result};

/// Every number on the wire has 24 bits.
const MAX_KEY_BITS: u32 = 24;
const VACANT: usize = 0;

#[derive(Debug)]
struct Seat {
    /// The identity of the completion queue, or `VACANT`.
    owner: AtomicUsize,
    track: AtomicPtr<Track>,
}

/// The seats of one key's send and receive queues.
type Row = [Seat; 2];

#[derive(Debug)]
pub(crate) struct Table {
    key_mask: u32,
    page_bits: u32,
    row_mask: u32,
    directory: Private<[AtomicPtr<Row>]>,
    /// Owns the pages, and is held while a seat is taken.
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

    #[inline]
    fn page(&self, key: u32) -> &AtomicPtr<Row> {
        // SAFETY: the directory has an entry for every masked key.
        unsafe { self.directory.get_unchecked(((key & self.key_mask) >> self.page_bits) as usize) }
    }

    #[inline]
    fn seat(&self, key: u32, side: Side) -> Option<&Seat> {
        let page = NonNull::new(self.page(key).load(Acquire))?;
        // SAFETY: a page has a row for every masked key, and lives as long as the table.
        Some(unsafe { &page.add((key & self.row_mask) as usize).as_ref()[side as usize] })
    }

    /// The work queue with that key, if it completes on `owner`.
    ///
    /// # Safety
    ///
    /// The caller is `owner`'s poller.
    #[inline]
    pub unsafe fn find(&self, key: u32, side: Side, owner: usize) -> Option<NonNull<Track>> {
        let seat = self.seat(key, side).filter(|seat| seat.owner.load(Acquire) == owner)?;
        // SAFETY: a seat that has an owner has a track, which lives until the caller removes it.
        unsafe {
            let track = NonNull::new_unchecked(seat.track.load(Relaxed));
            (track.as_ref().key == key).then_some(track)
        }
    }

    /// Seats all of `tracks`, each with its owner, or none of them.
    ///
    /// # Safety
    ///
    /// Each track stays in place until it has been removed.
    pub unsafe fn insert(&self, services: &Services, tracks: &[(&Track, usize)]) -> Result<()> {
        let mut pages = self.pages.lock(services.clock);
        for (track, _) in tracks {
            if self.page(track.key).load(Relaxed).is_null() {
                let vacant = || Seat {
                    owner: AtomicUsize::new(VACANT),
                    track: AtomicPtr::new(ptr::null_mut()),
                };
                let page = services.private.slice(1 << self.page_bits, |_| [vacant(), vacant()])?;
                let page = Private::as_ptr(pages.push(services.private, page)?);
                self.page(track.key).store(page.as_ptr().cast(), Release);
            }
            if self
                .seat(track.key, track.side)
                .is_none_or(|seat| seat.owner.load(Acquire) != VACANT)
            {
                return Err(Error::BadCard {
                    what: "a queue number that is already in use",
                    value: track.key,
                });
            }
        }
        for &(track, owner) in tracks {
            if let Some(seat) = self.seat(track.key, track.side) {
                seat.track.store(ptr::from_ref(track).cast_mut(), Relaxed);
                seat.owner.store(owner, Release);
            }
        }
        Ok(())
    }

    /// Empties a track's seat.
    ///
    /// # Safety
    ///
    /// The track is seated. The caller is its owner's poller and forgets it, or there is no poller.
    pub unsafe fn remove(&self, track: &Track) {
        if let Some(seat) = self.seat(track.key, track.side) {
            seat.owner.store(VACANT, Release);
        }
    }
}
