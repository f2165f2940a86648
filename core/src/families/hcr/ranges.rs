//! Runs of entries in the memory translation table.

use core::ops::Range;

use crate::Result;
use crate::backend::{Allocator, Private};

/// A first-fit allocator that keeps its holes in order. Giving back never allocates, because
/// there is at most one hole more than there are runs.
pub struct Ranges {
    holes: Private<[Range<u32>]>,
    len: usize,
    runs: usize,
}

impl Ranges {
    /// The private memory that up to `runs` runs take.
    pub const fn bytes(runs: u32) -> usize {
        (runs as usize + 1) * size_of::<Range<u32>>()
    }

    /// For up to `runs` runs at a time out of `all`.
    pub fn new(private: Allocator, all: Range<u32>, runs: u32) -> Result<Self> {
        Ok(Self { holes: private.slice(runs as usize + 1, |_| all.clone())?, len: 1, runs: 0 })
    }

    /// Takes `count` entries, which is not zero.
    pub fn take(&mut self, count: u32) -> Option<Range<u32>> {
        if self.runs + 1 >= self.holes.len() {
            return None;
        }
        let mut holes = self.holes.iter_mut().take(self.len).enumerate();
        let (index, hole) = holes.find(|(_, hole)| hole.end - hole.start >= count)?;
        let run = hole.start..hole.start + count;
        hole.start = run.end;
        if hole.start == hole.end {
            self.remove(index);
        }
        self.runs += 1;
        Some(run)
    }

    /// Gives back a run that `take` returned.
    pub fn give(&mut self, mut run: Range<u32>) {
        let mut index =
            self.holes.iter().take(self.len).take_while(|hole| hole.start < run.start).count();
        if let Some(next) = self.hole(index).filter(|next| next.start == run.end) {
            run.end = next.end;
            self.remove(index);
        }
        if let Some(last) = self.hole(index.wrapping_sub(1)).filter(|last| last.end == run.start) {
            run.start = last.start;
            index -= 1;
            self.remove(index);
        }
        self.len += 1;
        self.runs -= 1;
        for hole in self.holes.iter_mut().take(self.len).skip(index) {
            core::mem::swap(hole, &mut run);
        }
    }

    fn hole(&self, index: usize) -> Option<Range<u32>> {
        self.holes.get(index).filter(|_| index < self.len).cloned()
    }

    fn remove(&mut self, index: usize) {
        let mut moved = 0..0;
        for hole in self.holes.get_mut(index..self.len).into_iter().flatten().rev() {
            core::mem::swap(hole, &mut moved);
        }
        self.len -= 1;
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
