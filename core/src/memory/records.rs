//! Doorbell records: counters in memory that the driver writes and the card reads.

use core::mem;
use core::ptr::NonNull;

use super::{Allocator, Counted, Dma, DmaBuffer, List};
use crate::Result;
use crate::hal::{BusAddr, Clock};
use crate::sync::{Acquire, AtomicU32, Lock, Release};

/// Each record has a cache line to itself, so that queues on different threads share none.
const LINE: usize = 64;
const PER_BLOCK: usize = u32::BITS as usize;

#[derive(Debug)]
struct Block {
    memory: DmaBuffer,
    /// One bit for each record in use.
    used: AtomicU32,
}

/// Hands out records, many to a page, because a kernel pins a whole page for each.
#[derive(Debug, Default)]
pub struct Records(Lock<Blocks>);

/// The search for a free record goes round the blocks, and carries on where it last stopped.
#[derive(Debug, Default)]
struct Blocks {
    ahead: List<Counted<Block>>,
    /// Those that were full when this round passed them.
    passed: List<Counted<Block>>,
    /// How many records must still be taken before another round is worth its cost.
    until_next_round: usize,
}

impl Records {
    /// A zeroed record, aligned to its cache line.
    pub fn take(&self, private: Allocator, dma: Dma, clock: &dyn Clock) -> Result<Record> {
        let mut blocks = self.0.lock(clock);
        let Blocks { ahead, passed, until_next_round } = &mut *blocks;
        let block = loop {
            match ahead.first() {
                Some(block) if block.used.load(Acquire) != u32::MAX => break block.clone(),
                Some(_) => ahead.move_first_to(passed),
                None if *until_next_round == 0 && passed.first().is_some() => {
                    mem::swap(ahead, passed);
                    *until_next_round = ahead.iter().count();
                }
                None => {
                    let memory = dma.zeroed(PER_BLOCK * LINE, PER_BLOCK * LINE)?;
                    ahead.push(
                        private,
                        private.counted(Block { memory, used: AtomicU32::new(0) })?,
                    )?;
                }
            }
        };
        *until_next_round = until_next_round.saturating_sub(1);
        // Bits are set only under the lock, so one that is clear now stays clear.
        let index = block.used.load(Acquire).trailing_ones() as usize;
        block.used.fetch_or(1 << index, Acquire);
        let record = Record { block, index };
        // SAFETY: the line is inside the block, and no one else has it.
        unsafe { record.cpu().write_bytes(0, LINE) };
        Ok(record)
    }
}

/// One record, given back on drop.
#[derive(Debug)]
pub struct Record {
    block: Counted<Block>,
    index: usize,
}

impl Record {
    /// Where the CPU finds it.
    pub fn cpu(&self) -> NonNull<u8> {
        // SAFETY: the index is under `PER_BLOCK`.
        unsafe { self.block.memory.cpu().add(self.index * LINE) }
    }

    /// Where the card finds it.
    pub fn bus(&self) -> BusAddr {
        self.block.memory.bus().offset(self.index * LINE)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        self.block.used.fetch_and(!(1 << self.index), Release);
    }
}
