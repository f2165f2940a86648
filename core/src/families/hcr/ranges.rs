//! Runs of entries in the memory translation table.

use core::cell::Cell;
use core::cmp::Ordering;
use core::ops::Range;

use crate::Result;
use crate::backend::{Allocator, Private};

/// A first-fit allocator that keeps its holes in order. Giving back never allocates, because
/// there is at most one hole more than there are runs.
pub struct Ranges {
    /// The start and the end of each.
    holes: Private<[(u32, u32)]>,
    len: usize,
    runs: usize,
    /// Every hole that starts before the first figure has fewer entries than the second. So a
    /// search for that many need not pass the same small holes again.
    too_small: (u32, u32),
}

impl Ranges {
    /// The private memory that up to `runs` runs take.
    pub const fn bytes(runs: u32) -> usize {
        (runs as usize + 1) * size_of::<Range<u32>>()
    }

    /// For up to `runs` runs at a time out of `all`.
    pub fn new(private: Allocator, all: Range<u32>, runs: u32) -> Result<Self> {
        let holes = private.slice(runs as usize + 1, |_| (all.start, all.end))?;
        Ok(Self { holes, len: 1, runs: 0, too_small: (0, 0) })
    }

    /// Takes `count` entries, which is not zero.
    pub fn take(&mut self, count: u32) -> Option<Range<u32>> {
        if self.runs + 1 >= self.holes.len() {
            return None;
        }
        let first = if count >= self.too_small.1 { self.place(self.too_small.0) } else { 0 };
        let holes = self.holes.get(first..self.len)?;
        let index = first + holes.iter().position(|&(start, end)| end - start >= count)?;
        let (start, end) = *self.holes.get(index)?;
        if start >= self.too_small.0 {
            self.too_small = (start, count);
        }
        self.replace(index..index + 1, (start + count, end));
        self.runs += 1;
        Some(start..start + count)
    }

    /// Gives back a run that `take` returned.
    pub fn give(&mut self, run: Range<u32>) {
        let index = self.place(run.start);
        let hole = |index| self.holes.get(index).filter(|_| index < self.len).copied();
        let before = hole(index.wrapping_sub(1)).filter(|&(_, end)| end == run.start);
        let after = hole(index).filter(|&(start, _)| start == run.end);
        let merged = (before.map_or(run.start, |it| it.0), after.map_or(run.end, |it| it.1));
        self.replace(
            index - usize::from(before.is_some())..index + usize::from(after.is_some()),
            merged,
        );
        self.too_small.0 = self.too_small.0.min(merged.0);
        self.runs -= 1;
    }

    /// How many holes start before `entry`.
    fn place(&self, entry: u32) -> usize {
        self.holes.get(..self.len).map_or(0, |holes| holes.partition_point(|it| it.0 < entry))
    }

    /// Puts one hole, or none if it is empty, in the place of some.
    fn replace(&mut self, old: Range<usize>, hole: (u32, u32)) {
        let end = old.start + usize::from(hole.0 != hole.1);
        // `copy_within` would bring `memmove` into a small image.
        let holes = Cell::from_mut(&mut *self.holes).as_slice_of_cells();
        let later = holes.get(old.end..self.len).unwrap_or_default();
        let moves = later.iter().zip(holes.get(end..).unwrap_or_default());
        match end.cmp(&old.end) {
            Ordering::Less => moves.for_each(|(from, to)| to.set(from.get())),
            Ordering::Greater => moves.rev().for_each(|(from, to)| to.set(from.get())),
            Ordering::Equal => {}
        }
        self.len = self.len + end - old.end;
        self.holes.get_mut(old.start..end).unwrap_or_default().fill(hole);
    }
}

#[cfg(test)]
mod tests {
    use std::alloc::System;
    use std::vec::Vec;

    use super::*;

    #[test]
    fn runs_never_overlap_and_holes_merge_again() {
        let mut ranges = Ranges::new(Allocator(&System), 16..272, 24).unwrap();
        let (mut live, mut seed) = (Vec::<Range<u32>>::new(), 1u32);
        for _ in 0..20_000 {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            let (pick, count) = (seed >> 24, (seed >> 16) % 24 + 1);
            if pick < 100 && !live.is_empty() {
                ranges.give(live.swap_remove(pick as usize % live.len()));
                continue;
            }
            let free = |start: &u32| {
                live.iter().all(|run| run.end <= *start || start + count <= run.start)
            };
            let first_fit = (16..=272 - count).find(free).filter(|_| live.len() < 24);
            let run = ranges.take(count);
            assert_eq!(run, first_fit.map(|start| start..start + count));
            live.extend(run);
        }
        live.into_iter().for_each(|run| ranges.give(run));
        assert_eq!(ranges.take(256), Some(16..272));
    }
}
