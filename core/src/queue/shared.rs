//! The slots of an SRQ, which complete in any order and on any thread.
//!
//! A poller claims a slot with an atomic exchange, so a card that reports one twice gains nothing.
//! It pushes all that a poll has claimed on a stack at once. The poster takes the whole stack when
//! it runs out, and alone writes the card's links.

use core::mem;
use core::ptr::{self, NonNull};

use super::work_queue::{Slot, Slots};
use super::{Cursor, Payload, PostCursor, PostedWr, Recording, SharedReceives, Work, likely};
use crate::memory::{Allocator, Private};
use crate::sync::{Acquire, AtomicU32, Relaxed, Release};
use crate::{Error, Result};

/// The values of a slot's sequence number here.
const FREE: u32 = 0;
const POSTED: u32 = 1;
/// The end of a list.
const NONE: u32 = u32::MAX;

#[derive(Debug)]
pub(crate) struct SharedSlots {
    /// One more than the depth: the card may read the link of the last one posted, so there is
    /// always a free one for that to name.
    pub(super) slots: Slots,
    returned: AtomicU32,
}

impl SharedSlots {
    pub fn new(allocator: Allocator, depth: u32) -> Result<Self> {
        let in_order = |index, count| [FREE, if index + 1 == count { NONE } else { index + 1 }];
        let slots = Slots::new(allocator, depth + 1, in_order)?;
        Ok(Self { slots, returned: AtomicU32::new(NONE) })
    }

    pub fn depth(&self) -> u32 {
        self.slots.slots.len() as u32 - 1
    }

    /// Makes the slot with that index the caller's until it is given back, if it is posted.
    #[inline]
    pub(super) fn claim(&self, index: u32) -> Option<&Slot> {
        let slot = self.slots.slots.get(index as usize)?;
        likely(slot.sequence.swap(FREE, Acquire) == POSTED).then_some(slot)
    }

    /// Gives the poster the claimed slots that are linked from `first` to `last`.
    #[inline]
    pub(super) fn give_back(&self, first: u32, last: u32) {
        let Some(last) = self.slots.slots.get(last as usize) else { return };
        _ = self.returned.fetch_update(Release, Relaxed, |top| {
            last.link.store(top, Relaxed);
            Some(first)
        });
    }

    /// Takes every receive that is still posted, for good.
    pub fn abandon(&self) -> impl Iterator<Item = PostedWr> {
        let claimed = (0..=self.depth()).filter_map(|index| self.claim(index));
        // SAFETY: the slot has been claimed.
        claimed.map(|slot| unsafe { slot.wr.with(|wr| *wr) })
    }
}

/// The slots of one SRQ that a poll has claimed, and not given back yet.
#[derive(Debug)]
pub(super) struct Claimed {
    shared: *const SharedSlots,
    first: u32,
    last: u32,
}

impl Claimed {
    pub const NONE: Self = Self { shared: ptr::null(), first: NONE, last: NONE };

    /// Claims the slot with that index, unless it is not posted or is of a second SRQ. After a
    /// refusal, nothing more may be taken before the release.
    #[inline(always)]
    pub fn take<'a>(&mut self, shared: &'a SharedSlots, index: u32) -> Option<&'a Slot> {
        if !ptr::eq(self.shared, shared) {
            self.shared.is_null().then_some(())?;
            (self.shared, self.last) = (shared, index);
        }
        let slot = shared.claim(index)?;
        slot.link.store(mem::replace(&mut self.first, index), Relaxed);
        Some(slot)
    }

    #[inline(always)]
    pub fn release(&mut self) {
        // SAFETY: the poll that has claimed them has not ended, so their QP keeps the SRQ alive.
        if let Some(shared) = unsafe { self.shared.as_ref() } {
            let Self { first, last, .. } = mem::replace(self, Self::NONE);
            if first != NONE {
                shared.give_back(first, last);
            }
        }
    }
}

/// The poster's list of free slots, in the order that the card will take them. It is never empty.
#[derive(Debug)]
pub(crate) struct FreeList {
    first: u32,
    /// The one after it, if there is one. The others follow by their links.
    second: u32,
    /// How many receives have ever been written, with wrapping.
    head: u32,
    slots: NonNull<Slot>,
    shared: NonNull<SharedSlots>,
}

// SAFETY: it points into `SharedSlots`, which are `Sync`.
unsafe impl Send for FreeList {}
// SAFETY: as above.
unsafe impl Sync for FreeList {}

impl FreeList {
    /// # Safety
    ///
    /// The slots are new and more than one, outlive the list, and get no other.
    pub unsafe fn new(shared: &SharedSlots) -> Self {
        let slots = Private::as_ptr(&shared.slots.slots).cast();
        Self { first: 0, second: 1, head: 0, slots, shared: shared.into() }
    }

    #[inline]
    fn shared(&self) -> &SharedSlots {
        // SAFETY: `new`'s caller keeps them alive.
        unsafe { self.shared.as_ref() }
    }

    /// How many receives may be posted. Only the poster changes the links of slots that are free.
    pub fn room(&self) -> u32 {
        let slots = &self.shared().slots.slots;
        let list = |first: u32| {
            let after = |slot: &&Slot| slots.get(slot.link.load(Relaxed) as usize);
            core::iter::successors(slots.get(first as usize), after).count() as u32
        };
        list(self.second) + list(self.shared().returned.load(Acquire))
    }

    /// Whether a slot follows the first. If none does, it takes back those that have been polled.
    #[inline]
    fn has_spare(&mut self) -> bool {
        if !likely(self.second != NONE) {
            self.second = self.shared().returned.swap(NONE, Acquire);
        }
        self.second != NONE
    }
}

impl<R: SharedReceives> Cursor<R> for FreeList {
    #[inline]
    fn head(&self) -> u32 {
        self.head
    }

    #[inline]
    fn is_open(&mut self) -> bool {
        self.has_spare()
    }

    #[inline]
    fn try_reserve(&mut self, _: &mut R) -> bool {
        self.has_spare()
    }

    fn refusal(&self) -> Error {
        Error::QueueFull { depth: self.shared().depth() }
    }

    #[inline]
    fn ordered(&mut self) -> Option<&mut PostCursor> {
        None
    }

    #[inline(always)]
    unsafe fn write(
        &mut self,
        ring: &mut R,
        work: &Work<'_>,
        payload: Payload<'_>,
        recording: Recording,
        alone: bool,
    ) {
        let (index, next) = (self.first, self.second);
        // SAFETY: the list holds only indices of slots, and those are the poster's alone. The caller
        // vouches for the rest.
        unsafe {
            let [slot, spare] = [index, next].map(|index| self.slots.add(index as usize).as_ref());
            (self.first, self.second) = (next, spare.link.load(Relaxed));
            self.head = self.head.wrapping_add(1);
            recording.fill(slot, work, POSTED);
            ring.write(index, next, payload.sges());
            if alone {
                ring.ring(self.head);
            }
        }
    }

    #[inline]
    unsafe fn ring(&mut self, ring: &mut R) {
        // SAFETY: the caller's duty is the same.
        unsafe { ring.ring(self.head) }
    }
}
