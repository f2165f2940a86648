//! The pages that the firmware keeps its own data in. It asks for them at any time, and gives any
//! of them back.

use core::cell::Cell;

use super::function::Function;
use crate::backend::{DmaBuffer, List};
use crate::families::mlx5::layout::{PAGE_BYTES, PAGE_SHIFT};
use crate::hal::Region;
use crate::{Error, Result};

/// The most pages that the firmware may hold: 4 GiB.
const MOST_PAGES: u32 = 1 << 20;
/// The least and the most pages that are allocated at once.
const CHUNK_PAGES: [u32; 2] = [8, 256];

struct Chunk {
    memory: DmaBuffer,
    /// One bit for each page that the firmware has.
    lent: [Cell<u32>; (CHUNK_PAGES[1] / u32::BITS) as usize],
}

impl Chunk {
    fn pages(&self) -> u32 {
        ((self.memory.size() >> PAGE_SHIFT) as u32).min(CHUNK_PAGES[1])
    }

    /// Marks a page as lent or not, and tells whether that has changed it.
    fn mark(&self, page: u32, is_lent: bool) -> bool {
        let word = self.lent.get((page / u32::BITS) as usize).filter(|_| page < self.pages());
        let bit = 1 << (page % u32::BITS);
        word.is_some_and(|word| {
            let before = word.get();
            word.set(if is_lent { before | bit } else { before & !bit });
            word.get() != before
        })
    }
}

/// It is dropped only once the card has been stopped.
#[derive(Default)]
pub struct Pool {
    chunks: List<Chunk>,
    /// How many pages the firmware has, and how many more the chunks have.
    pub lent: u32,
    spare: u32,
}

impl Pool {
    /// The most DMA memory and private memory that `pages` take, if they are asked for all at once
    /// or else a few at a time.
    pub fn bytes(pages: usize, at_once: bool, page_size: usize) -> [usize; 2] {
        let least = (CHUNK_PAGES[0] as usize * PAGE_BYTES).max(page_size);
        let bytes = pages.saturating_mul(PAGE_BYTES).div_ceil(least).saturating_mul(least);
        let chunks =
            bytes.div_ceil(if at_once { CHUNK_PAGES[1] as usize * PAGE_BYTES } else { least });
        [
            bytes,
            chunks.saturating_mul(Region::footprint(size_of::<Chunk>() + 4 * size_of::<usize>())),
        ]
    }

    /// Refuses a demand for `wanted` more pages that is past the limit.
    pub fn allow(&self, wanted: u32) -> Result<()> {
        if wanted > MOST_PAGES - self.lent {
            return Err(Error::bad_card("a need for more pages than make 4 GiB", wanted));
        }
        Ok(())
    }

    /// Marks up to `most` pages in a row as lent, and returns the first one's address and how many.
    /// `wanted` is how many are needed in all.
    pub fn lend(
        &mut self,
        function: &'static Function,
        wanted: u32,
        most: u32,
    ) -> Result<(u64, u32)> {
        if self.spare == 0 {
            let pages = wanted.min(CHUNK_PAGES[1]).next_multiple_of(CHUNK_PAGES[0]);
            let memory =
                function.dma().pages(pages as usize * PAGE_BYTES).map_err(|error| match error {
                    Error::Dma { cause, .. } => Error::dma(wanted as usize * PAGE_BYTES, cause),
                    error => error,
                })?;
            self.spare = self
                .chunks
                .push(function.private(), Chunk { memory, lent: Default::default() })?
                .pages();
        }
        let run = self.chunks.iter().find_map(|chunk| {
            let first = (0..chunk.pages()).find(|&page| chunk.mark(page, true))?;
            let more =
                (first + 1..first + most.min(wanted)).take_while(|&page| chunk.mark(page, true));
            Some((
                chunk.memory.bus().offset(first as usize * PAGE_BYTES).0,
                1 + more.count() as u32,
            ))
        });
        let (address, count) = run.ok_or(Error::Invalid("the firmware's pages are miscounted"))?;
        (self.lent, self.spare) = (self.lent + count, self.spare - count);
        Ok((address, count))
    }

    /// Takes back a page. As in Linux's `free_4k`, one that was not lent is ignored.
    pub fn take_back(&mut self, address: u64) {
        let is_ours = self.chunks.iter().any(|chunk| {
            let page = address.wrapping_sub(chunk.memory.bus().0) >> PAGE_SHIFT;
            u32::try_from(page).is_ok_and(|page| chunk.mark(page, false))
        });
        (self.lent, self.spare) = (self.lent - u32::from(is_ours), self.spare + u32::from(is_ours));
    }

    /// Frees the chunks of which the firmware has no page.
    pub fn shrink(&mut self) {
        self.chunks.retain(|chunk| {
            let is_used = chunk.lent.iter().any(|word| word.get() != 0);
            self.spare -= if is_used { 0 } else { chunk.pages() };
            is_used
        });
    }
}
