//! The slots of a shared receive queue, which complete in any order and on any thread.
//!
//! A poller claims a slot by compare-and-swap, so a card that reports one twice gains nothing, and
//! pushes it on a stack. The poster takes the whole stack, and alone writes the card's links.

use super::track::Slot;
use super::{Note, SharedReceives};
use crate::memory::{Allocator, Private};
use crate::raw::Sge;
use crate::sync::{Acquire, AtomicU32, Relaxed, Release};
use crate::{Error, Result};

/// The values of a slot's sequence number here.
const FREE: u32 = 0;
const POSTED: u32 = 1;
/// The end of the stack.
const NONE: u32 = u32::MAX;

#[derive(Debug)]
pub(crate) struct SharedSlots {
    /// One more than the depth: the card may read the link of the last one posted, so there is
    /// always a free one for that to name.
    slots: Private<[Slot]>,
    returned: AtomicU32,
}

impl SharedSlots {
    pub fn new(allocator: Allocator, depth: u32) -> Result<Self> {
        let slots =
            allocator.slice(depth as usize + 1, |index| Slot::new(FREE, index as u32 + 1))?;
        Ok(Self { slots, returned: AtomicU32::new(NONE) })
    }

    pub fn depth(&self) -> u32 {
        self.slots.len() as u32 - 1
    }

    /// Takes the receive with that index, if it is posted. `consume` runs before the poster can
    /// use its slot again.
    #[inline]
    pub fn claim(&self, index: u32, consume: impl FnOnce()) -> Option<Note> {
        let slot = self.slots.get(index as usize)?;
        slot.sequence.compare_exchange(POSTED, FREE, Acquire, Relaxed).ok()?;
        // SAFETY: the exchange made the slot ours, until it is on the stack.
        let note = unsafe { slot.note.with(|note| *note) };
        consume();
        let _ = self.returned.fetch_update(Release, Relaxed, |top| {
            slot.link.store(top, Relaxed);
            Some(index)
        });
        Some(note)
    }

    /// Takes every receive that is still posted.
    pub fn abandon(&self) -> impl Iterator<Item = Note> {
        (0..=self.depth()).filter_map(|index| self.claim(index, || {}))
    }
}

/// The poster's list of free slots, in the order that the card will take them.
#[derive(Debug)]
pub(crate) struct FreeList {
    first: u32,
    last: u32,
}

impl FreeList {
    /// The list of new slots, which has them all.
    pub fn new(shared: &SharedSlots) -> Self {
        Self { first: 0, last: shared.depth() }
    }

    /// Whether one more receive may be written, with no call to [`reserve`](Self::reserve).
    #[inline]
    pub fn is_open(&self) -> bool {
        super::likely(self.first != self.last)
    }

    /// Writes one receive. The doorbell is the caller's to ring.
    ///
    /// # Safety
    ///
    /// The list is open, the slots and the ring are its own, the scatter list is within the ring's
    /// size, and the memory that it names is the card's until it completes.
    #[inline]
    pub unsafe fn push(
        &mut self,
        shared: &SharedSlots,
        ring: &mut impl SharedReceives,
        note: Note,
        sges: &[Sge],
    ) {
        let index = self.first;
        // SAFETY: the list holds only indices of slots, and a slot on it is the poster's alone.
        unsafe {
            let slot = shared.slots.get_unchecked(index as usize);
            self.first = slot.link.load(Relaxed);
            slot.note.with(|place| *place = note);
            slot.sequence.store(POSTED, Release);
            ring.write(index, sges);
        }
    }

    /// Takes back the slots that have been polled, and makes sure that there is a free one.
    ///
    /// # Safety
    ///
    /// The slots and the ring are this list's.
    pub unsafe fn reserve(
        &mut self,
        shared: &SharedSlots,
        ring: &mut impl SharedReceives,
    ) -> Result<()> {
        let mut index = shared.returned.swap(NONE, Acquire);
        while let Some(slot) = shared.slots.get(index as usize) {
            // SAFETY: both are indices of slots that are not posted.
            unsafe {
                shared.slots.get_unchecked(self.last as usize).link.store(index, Relaxed);
                ring.link(self.last, index);
            }
            (self.last, index) = (index, slot.link.load(Relaxed));
        }
        if self.is_open() { Ok(()) } else { Err(Error::QueueFull { depth: shared.depth() }) }
    }
}
