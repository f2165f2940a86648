//! The entries of the state machine, and the lists that they are on. No step grows with their number.

use core::time::Duration;

use crate::backend::{Allocator, Private};
use crate::{Error, Result};

/// An entry's place in its table.
pub type Index = u32;

const NONE: Index = Index::MAX;
/// The low bits of an ID are its index, and the others count the uses of that.
const INDEX_BITS: u32 = 20;
const FIRST_SIZE: usize = 8;

/// An entry can be on one list of each sort at a time.
#[derive(Clone, Copy)]
pub enum Sort {
    /// Waiting to be sent, to be offered, or to be forgotten; or free.
    Queue,
    /// With those whose request has the same hash.
    ByRequest,
    /// With those whose peer's QP has the same hash.
    ByQp,
    /// Ended by its peer, which the program has not heard yet.
    Ended,
    /// Changed since a future has looked.
    Changed,
}

/// A circular list, oldest first.
#[derive(Clone, Copy)]
pub struct Chain {
    first: Index,
    len: u32,
}

impl Chain {
    pub const EMPTY: Self = Self { first: NONE, len: 0 };

    pub fn first(self) -> Option<Index> {
        (self.len != 0).then_some(self.first)
    }

    pub fn len(self) -> u32 {
        self.len
    }
}

struct Slot<T> {
    entry: Option<Private<T>>,
    uses: u32,
    /// For each [`Sort`], the entries before and after it.
    links: [[Index; 2]; 5],
    due: Duration,
}

pub struct Table<T> {
    private: Allocator,
    slots: Private<[Slot<T>]>,
    free: Chain,
    /// Mixed into each ID, so that those of an earlier run name nothing.
    seed: u32,
    /// No timer runs out before this.
    earliest: Duration,
}

impl<T> Slot<T> {
    const FREE: Self = Self { entry: None, uses: 0, links: [[NONE; 2]; 5], due: Duration::MAX };
}

impl<T> Table<T> {
    pub fn new(private: Allocator, seed: u32) -> Result<Self> {
        let slots = private.slice(0, |_| Slot::FREE)?;
        Ok(Self { private, slots, free: Chain::EMPTY, seed, earliest: Duration::MAX })
    }

    fn slot(&mut self, index: Index) -> &mut Slot<T> {
        &mut self.slots[index as usize]
    }

    pub fn insert(&mut self, entry: T) -> Result<Index> {
        let entry = self.private.boxed(entry)?;
        if self.free.len == 0 {
            self.grow()?;
        }
        let (mut free, index) = (self.free, self.free.first);
        self.unlink(&mut free, Sort::Queue, index);
        (self.free, self.slot(index).entry) = (free, Some(entry));
        Ok(index)
    }

    fn grow(&mut self) -> Result<()> {
        let (old, limit) = (self.slots.len(), 1 << INDEX_BITS);
        if old == limit as usize {
            return Err(Error::Exhausted { what: "connections", limit });
        }
        self.slots = self.private.slice((2 * old).max(FIRST_SIZE), |index| {
            self.slots.get_mut(index).map_or(Slot::FREE, |it| core::mem::replace(it, Slot::FREE))
        })?;
        (old..self.slots.len()).for_each(|index| self.free_slot(index as Index));
        Ok(())
    }

    fn free_slot(&mut self, index: Index) {
        let mut free = self.free;
        self.link(&mut free, Sort::Queue, index);
        self.free = free;
    }

    /// Drops an entry that is on no list.
    pub fn remove(&mut self, index: Index) {
        self.renumber(index);
        let slot = self.slot(index);
        (slot.entry, slot.due) = (None, Duration::MAX);
        self.free_slot(index);
    }

    pub fn get(&self, index: Index) -> Option<&T> {
        self.slots.get(index as usize)?.entry.as_deref()
    }

    pub fn indices(&self) -> core::ops::Range<Index> {
        0..self.slots.len() as Index
    }

    /// The number by which peers name an entry.
    pub fn id(&self, index: Index) -> u32 {
        (self.slots[index as usize].uses << INDEX_BITS | index) ^ self.seed
    }

    pub fn renumber(&mut self, index: Index) {
        let slot = self.slot(index);
        slot.uses = slot.uses.wrapping_add(1);
    }

    pub fn find(&self, id: u32) -> Option<Index> {
        let index = (id ^ self.seed) % (1 << INDEX_BITS);
        self.get(index).filter(|_| self.id(index) == id).map(|_| index)
    }

    /// Puts an entry last.
    pub fn link(&mut self, chain: &mut Chain, sort: Sort, index: Index) {
        let (sort, next) = (sort as usize, chain.first().unwrap_or(index));
        let last = if next == index { index } else { self.slot(next).links[sort][0] };
        self.slot(index).links[sort] = [last, next];
        self.slot(last).links[sort][1] = index;
        self.slot(next).links[sort][0] = index;
        *chain = Chain { first: next, len: chain.len + 1 };
    }

    /// Takes an entry off `chain`, unless it is on no list of that sort.
    pub fn unlink(&mut self, chain: &mut Chain, sort: Sort, index: Index) {
        let sort = sort as usize;
        let [before, after] = core::mem::replace(&mut self.slot(index).links[sort], [NONE; 2]);
        if after == NONE {
            return;
        }
        if after != index {
            self.slot(before).links[sort][1] = after;
            self.slot(after).links[sort][0] = before;
        }
        let first = if chain.first == index { after } else { chain.first };
        *chain = Chain { first, len: chain.len - 1 };
    }

    pub fn members(&self, chain: Chain, sort: Sort) -> impl Iterator<Item = Index> {
        let after = move |&index: &Index| Some(self.slots[index as usize].links[sort as usize][1]);
        core::iter::successors(chain.first(), after).take(chain.len as usize)
    }

    /// Sets an entry's one timer. The longest time stops it.
    pub fn set_timer(&mut self, index: Index, due: Duration) {
        (self.slot(index).due, self.earliest) = (due, self.earliest.min(due));
    }

    pub fn earliest(&self) -> Duration {
        self.earliest
    }

    /// Starts a look at every timer, with [`take_due`](Self::take_due), if any may have run out.
    pub fn start_sweep(&mut self, now: Duration) -> bool {
        let is_due = self.earliest <= now;
        if is_due {
            self.earliest = Duration::MAX;
        }
        is_due
    }

    /// Stops an entry's timer if it has run out, and tells whether it has.
    pub fn take_due(&mut self, index: Index, now: Duration) -> bool {
        let due = self.slot(index).due;
        self.set_timer(index, if due <= now { Duration::MAX } else { due });
        due <= now
    }
}

impl<T> core::ops::Index<Index> for Table<T> {
    type Output = T;

    fn index(&self, index: Index) -> &T {
        self.get(index).expect("an index is used only while its entry lives")
    }
}

impl<T> core::ops::IndexMut<Index> for Table<T> {
    fn index_mut(&mut self, index: Index) -> &mut T {
        self.slot(index).entry.as_deref_mut().expect("an index is used only while its entry lives")
    }
}
