//! Memory that a card can reach.

use core::alloc::Layout;
use core::fmt;
use core::ptr::NonNull;

/// An address as the card puts it on the bus. It has 64 bits on every CPU.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
pub struct BusAddr(pub u64);

impl BusAddr {
    /// The limit of a card that reaches the whole bus.
    pub const MAX: Self = Self(u64::MAX);

    /// The address `bytes` further on.
    #[must_use]
    pub const fn offset(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes as u64))
    }
}

impl fmt::Debug for BusAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// Coherent memory that is contiguous both for the CPU and on the bus.
#[derive(Debug)]
pub struct DmaBlock {
    cpu: NonNull<u8>,
    bus: BusAddr,
    layout: Layout,
}

// SAFETY: a block only describes memory; every access through it is `unsafe` on its own.
unsafe impl Send for DmaBlock {}
// SAFETY: as above.
unsafe impl Sync for DmaBlock {}

impl DmaBlock {
    /// Describes the block that satisfies a request for `layout`.
    pub const fn new(cpu: NonNull<u8>, bus: BusAddr, layout: Layout) -> Self {
        Self { cpu, bus, layout }
    }

    /// Where the CPU finds the block.
    pub const fn cpu(&self) -> NonNull<u8> {
        self.cpu
    }

    /// Where the card finds the block.
    pub const fn bus(&self) -> BusAddr {
        self.bus
    }

    /// The size and alignment that were asked for.
    pub const fn layout(&self) -> Layout {
        self.layout
    }
}

/// A caller's own memory, pinned and made visible to the card page by page.
#[derive(Debug)]
pub struct DmaMapping {
    start: NonNull<u8>,
    len: usize,
    token: u64,
}

// SAFETY: a mapping only describes memory; every access through it is `unsafe` on its own.
unsafe impl Send for DmaMapping {}
// SAFETY: as above.
unsafe impl Sync for DmaMapping {}

impl DmaMapping {
    /// Describes a mapping of `len` bytes at `start`. `token` is the allocator's own note.
    pub const fn new(start: NonNull<u8>, len: usize, token: u64) -> Self {
        Self { start, len, token }
    }

    /// The first byte that was asked for.
    pub const fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// How many bytes were asked for.
    pub const fn size(&self) -> usize {
        self.len
    }

    /// The allocator's own note.
    pub const fn token(&self) -> u64 {
        self.token
    }
}

/// Why memory could not be given to a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[cfg_attr(feature = "defmt", derive(defmt::Format))]
#[non_exhaustive]
pub enum DmaError {
    /// No free block is large enough.
    #[error("no contiguous block of DMA memory is large enough")]
    Exhausted,
    /// The memory lies above what the card can address.
    #[error("the memory lies above the card's address limit")]
    AboveLimit,
    /// This platform cannot show that memory to a card.
    #[error("this platform cannot map that memory for DMA")]
    Unmappable,
    /// Pinning it would pass the limit on locked memory, given here in bytes.
    #[error("the locked-memory limit is {0} bytes; raise it with `ulimit -l`")]
    LockLimit(u64),
}

/// A source of coherent DMA memory.
///
/// # Safety
///
/// The implementer promises that:
/// - a block is valid for reads and writes, overlaps no other, and stays in place until freed;
/// - its CPU pointer and its bus address both have the requested alignment, up to the page size;
///   the bus address has it beyond the page size too;
/// - blocks and mapped pages are coherent: neither side needs a cache flush to see the other's
///   writes;
/// - the page size never changes.
pub unsafe trait DmaAlloc: Sync {
    /// The size of a page: a power of two, 4096 or more.
    fn page_size(&self) -> usize;

    /// Allocates a block, with any contents, whose last bus address is at most `limit`.
    ///
    /// The driver never asks for zero bytes.
    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError>;

    /// Frees a block.
    ///
    /// # Safety
    ///
    /// The block came from this allocator, and neither the card nor the CPU uses it any more.
    unsafe fn free(&self, block: DmaBlock);

    /// Pins the pages that hold `len` bytes at `start`, and lets the card reach them.
    ///
    /// # Safety
    ///
    /// The memory stays allocated until it is unmapped, and is writable if `writable` is set.
    unsafe fn map(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<DmaMapping, DmaError>;

    /// The bus address of the start of a mapping's page. Page 0 holds the mapping's first byte.
    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr;

    /// Ends a mapping.
    ///
    /// # Safety
    ///
    /// The mapping came from this allocator, and the card uses it no more.
    unsafe fn unmap(&self, mapping: DmaMapping);
}
