//! Finds the queue that an event names.

use core::iter;

use crate::Result;
use crate::backend::{Allocator, Private};
use crate::driver::numbers::Numbers;

const NONE: u32 = u32::MAX;

/// The live queues of one kind, by our handle or by the card's number.
///
/// The card numbers queues as it likes. So a handle holds an index into this table, and above it a
/// generation, which keeps a stale notification from matching the index's next holder.
pub struct Registry {
    indices: Numbers,
    entries: Private<[Entry]>,
}

pub struct Entry {
    generation: u32,
    /// The card's number, while a queue has this entry.
    number: Option<u32>,
    /// A QP has had its last-receive event since its reset. The card may report one failure
    /// twice: with its cause, and without.
    pub has_failed: bool,
    /// The entries are also a hash table by number: the first entry of the bucket with this
    /// index, and the next of this entry's own bucket.
    first: u32,
    next: u32,
}

impl Registry {
    /// The size of each allocation that one makes.
    pub fn allocations(count: u32) -> [usize; 2] {
        [Numbers::bytes(count), count as usize * size_of::<Entry>()]
    }

    pub fn new(private: Allocator, what: &'static str, count: u32) -> Result<Self> {
        let empty =
            |_| Entry { generation: 0, number: None, has_failed: false, first: NONE, next: NONE };
        Ok(Self {
            indices: Numbers::new(private, what, 0, count)?,
            entries: private.slice(count as usize, empty)?,
        })
    }

    /// The handle for a new queue. Its low half is the index.
    pub fn reserve(&mut self) -> Result<u64> {
        let index = self.indices.take()?;
        Ok(u64::from(self.indices.turn()) << u32::BITS | u64::from(index))
    }

    /// Records the number of the queue that has the handle.
    pub fn assign(&mut self, handle: u64, number: u32) -> Option<()> {
        let next = core::mem::replace(&mut self.entry(self.bucket(number))?.first, handle as u32);
        let (generation, number) = ((handle >> u32::BITS) as u32, Some(number));
        let entry = self.entry(handle as u32)?;
        *entry = Entry { generation, number, has_failed: false, next, ..*entry };
        Some(())
    }

    /// Frees an index, whether or not it was assigned.
    pub fn free(&mut self, index: u32) -> Option<()> {
        self.indices.give(index);
        let entry = self.entry(index)?;
        let (number, next) = (entry.number.take()?, entry.next);
        let before = self.chain(number).find(|(_, entry)| entry.next == index).map(|it| it.0);
        match before {
            Some(before) => self.entry(before)?.next = next,
            None => self.entry(self.bucket(number))?.first = next,
        }
        Some(())
    }

    /// The number of the queue whose handle has these halves.
    pub fn number(&self, index: u32, generation: u32) -> Option<u32> {
        self.entries.get(index as usize).filter(|entry| entry.generation == generation)?.number
    }

    /// The index of the queue with that number.
    pub fn index(&self, number: u32) -> Option<u32> {
        self.chain(number).find(|(_, entry)| entry.number == Some(number)).map(|it| it.0)
    }

    /// The entry of the queue with that number.
    pub fn find(&mut self, number: u32) -> Option<&mut Entry> {
        self.entry(self.index(number)?)
    }

    fn entry(&mut self, index: u32) -> Option<&mut Entry> {
        self.entries.get_mut(index as usize)
    }

    fn bucket(&self, number: u32) -> u32 {
        ((u64::from(number.wrapping_mul(0x9e37_79b9)) * self.entries.len() as u64) >> u32::BITS)
            as u32
    }

    /// The entries of that number's bucket.
    fn chain(&self, number: u32) -> impl Iterator<Item = (u32, &Entry)> {
        let at = |index: u32| Some((index, self.entries.get(index as usize)?));
        iter::successors(at(self.bucket(number)).and_then(|it| at(it.1.first)), move |it| {
            at(it.1.next)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queue_is_found_in_a_few_steps_until_it_is_freed() {
        let mut registry = Registry::new(Allocator(&std::alloc::System), "queues", 8000).unwrap();
        let number = |index: u32| index * index + 7;
        for index in 0..8000 {
            let handle = registry.reserve().unwrap();
            registry.assign(handle, number(index));
        }
        assert!((0..8000).all(|index| registry.chain(number(index)).count() < 10));
        (0..8000).step_by(3).for_each(|index| _ = registry.free(index));
        for index in 0..8000 {
            assert_eq!(registry.index(number(index)), (index % 3 != 0).then_some(index));
        }
    }
}
