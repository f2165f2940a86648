//! A first-fit heap whose blocks have no headers, so that whole pages lie back to back.
//!
//! The free blocks form a Cartesian tree (Stephenson's "fast fits"): it is ordered by address, and
//! no block is larger than its parent. A hash of the address ranks blocks of one size, which keeps
//! the tree shallow. A list would make each call slower with every hole.

use core::alloc::Layout;
use core::ptr::{self, NonNull};

/// Every block starts and ends at a multiple of this, so every hole has room for its node.
pub const GRAIN: usize = size_of::<Hole>().next_power_of_two();

type Link = Option<&'static mut Hole>;

/// The start of a free block.
struct Hole {
    len: usize,
    before: Link,
    after: Link,
}

impl Hole {
    fn start(&self) -> usize {
        ptr::from_ref(self).addr()
    }

    fn outranks(&self, other: &Self) -> bool {
        let hash = |hole: &Self| {
            let mixed = ((hole.start() / GRAIN) as u32).wrapping_mul(0x9e37_79b9);
            (mixed ^ mixed >> 16).wrapping_mul(0x9e37_79b9)
        };
        (self.len, hash(self)) > (other.len, hash(other))
    }

    fn towards(&mut self, address: usize) -> &mut Link {
        if address < self.start() { &mut self.before } else { &mut self.after }
    }
}

pub struct Heap {
    memory: *mut u8,
    root: Link,
    /// How many bytes are allocated.
    pub used: usize,
}

// SAFETY: the heap owns its memory.
unsafe impl Send for Heap {}

impl Heap {
    /// # Safety
    ///
    /// The `len` bytes at `memory` are the heap's alone, for ever.
    pub unsafe fn new(memory: *mut u8, len: usize) -> Self {
        let mut heap = Self { memory, root: None, used: 0 };
        let start = memory.addr().checked_next_multiple_of(GRAIN).unwrap_or(usize::MAX);
        // SAFETY: the range is inside the memory, and nothing has been allocated.
        unsafe { heap.insert(start, (memory.addr() + len) & !(GRAIN - 1)) };
        heap
    }

    /// The lowest block that fits.
    pub fn allocate(&mut self, layout: Layout) -> Option<NonNull<u8>> {
        let (len, mut from) = (layout.size().max(1).next_multiple_of(GRAIN), 0);
        loop {
            let (mut link, mut lowest) = (&self.root, None);
            while let Some(hole) = link.as_deref().filter(|hole| hole.len >= len) {
                link = &hole.after;
                if hole.start() >= from {
                    (link, lowest) = (&hole.before, Some((hole.start(), hole.start() + hole.len)));
                }
            }
            let (start, end) = lowest?;
            let aligned = start.checked_add(layout.align() - 1)? & !(layout.align() - 1);
            if aligned <= end - len {
                self.remove(start);
                // SAFETY: these are what is left of the hole.
                unsafe {
                    self.insert(start, aligned);
                    self.insert(aligned + len, end);
                }
                self.used += len;
                return NonNull::new(self.memory.with_addr(aligned));
            }
            from = end;
        }
    }

    /// # Safety
    ///
    /// `allocate` gave the block for that layout, and it is not used again.
    pub unsafe fn free(&mut self, block: *mut u8, layout: Layout) {
        let len = layout.size().max(1).next_multiple_of(GRAIN);
        let before = self.remove(block.addr() - 1);
        let after = self.remove(block.addr() + len);
        // SAFETY: the block and its two neighbours are free, and not in the tree.
        unsafe { self.insert(block.addr() - before, block.addr() + len + after) };
        self.used -= len;
    }

    /// Adds a hole, unless it is empty.
    ///
    /// # Safety
    ///
    /// It is whole grains of the heap's memory, which nothing else uses.
    unsafe fn insert(&mut self, start: usize, end: usize) {
        if end <= start {
            return;
        }
        let node = self.memory.with_addr(start).cast::<Hole>();
        // SAFETY: a grain has the room and the alignment, and it is the tree's until `remove`.
        let new = unsafe {
            node.write(Hole { len: end - start, before: None, after: None });
            &mut *node
        };
        let mut link = &mut self.root;
        while link.as_ref().is_some_and(|hole| hole.outranks(new)) {
            let Some(hole) = link else { return };
            link = hole.towards(start);
        }
        // The new node takes this place, and what was here is split into its two subtrees.
        let (mut rest, mut before, mut after) = (link.take(), &mut new.before, &mut new.after);
        while let Some(hole) = rest {
            rest = hole.towards(start).take();
            if hole.start() < start {
                before = &mut before.insert(hole).after;
            } else {
                after = &mut after.insert(hole).before;
            }
        }
        *link = Some(new);
    }

    /// Takes out the hole that holds `address`, and returns its length, or zero if there is none.
    fn remove(&mut self, address: usize) -> usize {
        let mut link = &mut self.root;
        while link.as_ref().is_some_and(|hole| address.wrapping_sub(hole.start()) >= hole.len) {
            let Some(hole) = link else { return 0 };
            link = hole.towards(address);
        }
        let Some(found) = link.take() else { return 0 };
        // Its two subtrees are merged in its place.
        let mut rest = (found.before.take(), found.after.take());
        loop {
            match rest {
                (Some(before), Some(after)) if before.outranks(after) => {
                    rest = (before.after.take(), Some(after));
                    link = &mut link.insert(before).after;
                }
                (Some(before), Some(after)) => {
                    rest = (Some(before), after.before.take());
                    link = &mut link.insert(after).before;
                }
                (before, after) => {
                    *link = before.or(after);
                    return found.len;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::vec;
    use std::vec::Vec;

    use super::*;

    fn heap(grains: usize) -> Heap {
        let memory = vec![0; (grains + 1) * GRAIN].leak();
        let memory = memory.as_mut_ptr().map_addr(|at| at.next_multiple_of(GRAIN));
        // SAFETY: the memory has been leaked, and has a grain to spare for its alignment.
        unsafe { Heap::new(memory, grains * GRAIN) }
    }

    #[test]
    fn every_block_is_the_lowest_that_fits_and_holes_merge_again() {
        let (mut heap, mut live, mut seed) = (heap(200), Vec::new(), 1u32);
        let (first, mut is_used) = (heap.memory.addr() / GRAIN, [false; 200]);
        for _ in 0..20_000 {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let [_, align, size, pick] = seed.to_le_bytes().map(usize::from);
            if pick < 110 && !live.is_empty() {
                let (block, layout, at, count): (NonNull<u8>, _, usize, usize) =
                    live.swap_remove(pick % live.len());
                is_used[at..at + count].fill(false);
                // SAFETY: the block came from this heap, and is freed once.
                unsafe { heap.free(block.as_ptr(), layout) };
                continue;
            }
            let layout = Layout::from_size_align(size + 1, 1 << (align % 9)).unwrap();
            let count = layout.size().div_ceil(GRAIN);
            let lowest = (0..=200 - count).find(|&at| {
                ((first + at) * GRAIN).is_multiple_of(layout.align())
                    && !is_used[at..at + count].contains(&true)
            });
            let block = heap.allocate(layout);
            assert_eq!(block.map(|it| it.addr().get()), lowest.map(|at| (first + at) * GRAIN));
            if let Some((block, at)) = block.zip(lowest) {
                // SAFETY: the block is ours, and has that size.
                unsafe { block.write_bytes(0xff, layout.size()) };
                is_used[at..at + count].fill(true);
                live.push((block, layout, at, count));
            }
        }
    }

    #[test]
    fn ten_thousand_holes_of_one_size_make_a_shallow_tree() {
        fn depth(link: &Link) -> u32 {
            link.as_ref().map_or(0, |hole| 1 + depth(&hole.before).max(depth(&hole.after)))
        }
        let (mut heap, layout) = (heap(20_000), Layout::new::<u8>());
        let blocks: Vec<_> = core::iter::from_fn(|| heap.allocate(layout)).collect();
        // SAFETY: each block came from this heap, and is freed once.
        blocks.iter().step_by(2).for_each(|it| unsafe { heap.free(it.as_ptr(), layout) });
        assert_eq!(heap.used, 10_000 * GRAIN);
        assert!(depth(&heap.root) < 50, "{}", depth(&heap.root));
    }
}
