//! Runs of entries in the memory translation table.

use core::mem;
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
        let hole = self.holes.get_mut(index)?;
        let (start, end) = *hole;
        hole.0 += count;
        if start + count == end {
            self.remove(index);
        }
        if start >= self.too_small.0 {
            self.too_small = (start, count);
        }
        self.runs += 1;
        Some(start..start + count)
    }

    /// Gives back a run that `take` returned.
    pub fn give(&mut self, run: Range<u32>) {
        let index = self.place(run.start);
        let holes = self.holes.get_mut(..self.len).unwrap_or_default();
        let (earlier, later) = holes.split_at_mut_checked(index).unwrap_or_default();
        let before = earlier.last_mut().filter(|hole| hole.1 == run.start);
        let after = later.first_mut().filter(|hole| hole.0 == run.end);
        self.too_small.0 = self.too_small.0.min(before.as_ref().map_or(run.start, |hole| hole.0));
        self.runs -= 1;
        match (before, after) {
            (Some(before), Some(after)) => {
                before.1 = after.1;
                self.remove(index);
            }
            (Some(before), None) => before.1 = run.end,
            (None, Some(after)) => after.0 = run.start,
            (None, None) => {
                self.len += 1;
                shift((run.start, run.end), self.tail(index).iter_mut());
            }
        }
    }

    /// How many holes start before `entry`.
    fn place(&self, entry: u32) -> usize {
        self.holes.get(..self.len).map_or(0, |holes| holes.partition_point(|it| it.0 < entry))
    }

    fn tail(&mut self, index: usize) -> &mut [(u32, u32)] {
        self.holes.get_mut(index..self.len).unwrap_or_default()
    }

    fn remove(&mut self, index: usize) {
        shift((0, 0), self.tail(index).iter_mut().rev());
        self.len -= 1;
    }
}

/// Moves each hole one place on, behind `new`. `copy_within` would bring `memmove` into a small image.
fn shift<'a>(mut new: (u32, u32), holes: impl Iterator<Item = &'a mut (u32, u32)>) {
    holes.for_each(|hole| mem::swap(hole, &mut new));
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
