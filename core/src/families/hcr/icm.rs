//! Memory that is lent to the firmware: its own areas, and the tables of context memory (ICM).

use core::ops::Range;
use core::ptr::NonNull;

use super::commands::Commands;
use super::layout::{ICM_PAGE_SHIFT, ICM_PAGE_SIZE, MAILBOX_SIZE, MapRecord, Opcode};
use crate::backend::{Allocator, DmaBuffer, List, Private};
use crate::hal::{BusAddr, Region};
use crate::{Error, Result};

/// The largest block that is asked of the platform. Even in single pages, it fits one command.
pub const BLOCK_BYTES: usize = 256 << 10;
const _: () = assert!(BLOCK_BYTES / ICM_PAGE_SIZE * MapRecord::SIZE <= MAILBOX_SIZE);
/// A table is cut into about this many chunks, which weighs its index against its slack.
const LOG_CHUNKS: u32 = 8;

/// Lends a block, in pieces that are aligned to their size on the bus and in context memory.
fn lend(
    commands: &mut Commands,
    opcode: Opcode,
    address: Option<u64>,
    (start, bytes): (BusAddr, usize),
) -> Result<()> {
    let (mut done, mut records) = (0, 0);
    commands.stage(&[]);
    while let Some(most) = (bytes - done).checked_ilog2() {
        let (bus, icm) = (start.offset(done).0, address.map_or(0, |at| at + done as u64));
        let shift = most.min((bus | icm).trailing_zeros());
        let record = MapRecord::ZERO
            .with(MapRecord::ICM_ADDRESS, icm)
            .with(MapRecord::BUS_PAGE, bus >> ICM_PAGE_SHIFT)
            .with(MapRecord::LOG_PAGES, (shift - ICM_PAGE_SHIFT) as u8);
        commands.put(records * MapRecord::SIZE, &record.0);
        records += 1;
        done += 1 << shift;
    }
    commands.order(opcode.on(records as u32).staged())
}

/// Puts `bytes` at `address` in context memory. The caller keeps them until they are unmapped.
pub fn lend_context(
    commands: &mut Commands,
    address: u64,
    bus: BusAddr,
    bytes: usize,
) -> Result<()> {
    lend(commands, Opcode::MAP_ICM, Some(address), (bus, bytes))
}

/// Memory that the firmware uses as it likes. It is dropped only once the card has let go.
#[derive(Default)]
pub struct Areas {
    blocks: List<DmaBuffer>,
    bytes: usize,
}

impl Areas {
    /// Lends `pages` more with `MAP_FA` or `MAP_ICM_AUX`.
    pub fn lend(&mut self, commands: &mut Commands, opcode: Opcode, pages: u16) -> Result<()> {
        let function = commands.function;
        let mut left = usize::from(pages) << ICM_PAGE_SHIFT;
        self.bytes += left;
        while left != 0 {
            let block = function.dma().zeroed(left.min(BLOCK_BYTES), ICM_PAGE_SIZE);
            // One block's size would not tell anybody how much memory to find.
            let block = block.map_err(|error| match error {
                Error::Dma { cause, .. } => Error::Dma { bytes: self.bytes, cause },
                other => other,
            })?;
            left -= block.size();
            let block = self.blocks.push(function.private(), block)?;
            lend(commands, opcode, None, (block.bus(), block.size()))?;
        }
        Ok(())
    }

    /// The private memory that lending `bytes` takes: a block and a link for each piece.
    pub fn private_bytes(bytes: usize) -> usize {
        bytes.div_ceil(BLOCK_BYTES) * Region::footprint(size_of::<(DmaBuffer, List<DmaBuffer>)>())
    }

    /// How much the firmware has asked for.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// The place and size of a table. Both of its dimensions are powers of two.
#[derive(Clone, Copy, Default)]
pub struct Shape {
    pub base: u64,
    pub log_entry: u8,
    pub log_entries: u8,
}

impl Shape {
    /// Log2 of the table's size, which is at least a page.
    pub fn log_bytes(self) -> u32 {
        ICM_PAGE_SHIFT.max((self.log_entry + self.log_entries).into())
    }

    fn log_chunk(self) -> u32 {
        let wanted = self.log_bytes().saturating_sub(LOG_CHUNKS).max(self.log_entry.into());
        wanted.clamp(ICM_PAGE_SHIFT, BLOCK_BYTES.ilog2())
    }

    /// The chunks that hold `entries`.
    fn chunks(self, entries: Range<u32>) -> Range<usize> {
        let byte = |entry| u64::from(entry) << self.log_entry;
        let end = byte(entries.end) + (1 << self.log_chunk()) - 1;
        (byte(entries.start) >> self.log_chunk()) as usize..(end >> self.log_chunk()) as usize
    }

    /// The DMA memory that the first `entries` take.
    pub fn dma_bytes(self, entries: u32) -> usize {
        self.chunks(0..entries).len().saturating_mul(1 << self.log_chunk())
    }

    /// The private memory of a table in which only the first `entries` are ever used.
    pub fn private_bytes(self, entries: u32) -> usize {
        self.chunks(0..entries).len() * size_of::<Chunk>()
    }
}

#[derive(Default)]
struct Chunk {
    memory: Option<DmaBuffer>,
    users: u32,
}

/// A table whose chunks are mapped while they have users.
pub struct Table {
    pub shape: Shape,
    chunks: Private<[Chunk]>,
}

impl Table {
    /// A table with nothing mapped, of which only the first `entries` will be used.
    pub fn new(private: Allocator, shape: Shape, entries: u32) -> Result<Self> {
        Ok(Self {
            shape,
            chunks: private.slice(shape.chunks(0..entries).len(), |_| Chunk::default())?,
        })
    }

    fn address(&self, chunk: usize) -> u64 {
        self.shape.base + ((chunk as u64) << self.shape.log_chunk())
    }

    /// Becomes a user of every chunk that holds one of `entries`, or of none.
    pub fn hold(&mut self, commands: &mut Commands, entries: Range<u32>) -> Result<()> {
        let chunks = self.shape.chunks(entries);
        for index in chunks.clone() {
            self.enter(commands, index)
                .inspect_err(|_| self.leave(commands, chunks.start..index))?;
        }
        Ok(())
    }

    /// Undoes [`hold`](Self::hold).
    pub fn release(&mut self, commands: &mut Commands, entries: Range<u32>) {
        self.leave(commands, self.shape.chunks(entries));
    }

    /// Takes every chunk back, whoever uses it.
    pub fn unmap_all(&mut self, commands: &mut Commands) -> Result<()> {
        (0..self.chunks.len()).try_for_each(|index| self.unmap(commands, index))
    }

    /// Where the CPU finds an entry that is held.
    pub fn entry(&self, entry: u32) -> Option<NonNull<u8>> {
        let byte = u64::from(entry) << self.shape.log_entry;
        let memory = self.chunks.get((byte >> self.shape.log_chunk()) as usize)?.memory.as_ref()?;
        // SAFETY: a chunk's size is a power of two, so the offset is inside it.
        Some(unsafe { memory.cpu().add(byte as usize & (memory.size() - 1)) })
    }

    fn enter(&mut self, commands: &mut Commands, index: usize) -> Result<()> {
        let (address, bytes) = (self.address(index), 1 << self.shape.log_chunk());
        let chunk =
            self.chunks.get_mut(index).ok_or(Error::Invalid("an entry lies outside its table"))?;
        if chunk.memory.is_none() {
            let memory = commands.function.dma().zeroed(bytes, ICM_PAGE_SIZE)?;
            lend_context(commands, address, memory.bus(), bytes)?;
            chunk.memory = Some(memory);
        }
        chunk.users += 1;
        Ok(())
    }

    fn leave(&mut self, commands: &mut Commands, chunks: Range<usize>) {
        for index in chunks {
            let Some(chunk) = self.chunks.get_mut(index) else { return };
            chunk.users -= 1;
            if chunk.users == 0 {
                // A chunk that the card keeps stays here, for its next user or the card's end.
                _ = self.unmap(commands, index);
            }
        }
    }

    fn unmap(&mut self, commands: &mut Commands, index: usize) -> Result<()> {
        let address = self.address(index);
        if let Some(Chunk { memory, .. }) = self.chunks.get_mut(index)
            && let Some(block) = memory
        {
            let pages = (block.size() >> ICM_PAGE_SHIFT) as u32;
            commands.order_with(Opcode::UNMAP_ICM.on(pages), address)?;
            *memory = None;
        }
        Ok(())
    }
}

/// Places tables from `start` on, largest first so that each is aligned to its size with no gap,
/// and returns their end.
pub fn pack<K>(start: u64, tables: &mut [(K, Shape)]) -> u64 {
    let mut end = start;
    for log_bytes in (ICM_PAGE_SHIFT..u64::BITS).rev() {
        for (_, shape) in tables.iter_mut().filter(|(_, shape)| shape.log_bytes() == log_bytes) {
            let slack = (1u64 << log_bytes) - 1;
            shape.base = (end + slack) & !slack;
            end = shape.base + slack + 1;
        }
    }
    end
}
