//! DMA memory behind the IOMMU.
//!
//! Blocks are cut from chunks the size of a huge page, and each chunk is one if the system has one
//! free. That keeps the IOMMU's entries few, and its cache effective.

use std::alloc::Layout;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bareverbs::hal::{BusAddr, DmaAlloc, DmaBlock, DmaError, DmaMapping};
use vm_allocator::{AddressAllocator, AllocPolicy, RangeInclusive};

use super::iommu::{Iommu, Placement, Window};
use crate::fork::Guard;
use crate::sys::{self, Mapping};

const CHUNK: usize = 2 << 20;
/// No two blocks share a cache line.
const GRAIN: usize = 128;

#[derive(Debug)]
pub struct Memory(Mutex<State>);

/// The IOMMU is dropped first: memory is unmapped only once the card cannot reach it.
#[derive(Debug)]
struct State {
    iommu: Iommu,
    /// By their first bus address.
    chunks: BTreeMap<BusAddr, Chunk>,
    /// Callers' own memory, likewise.
    lent: BTreeMap<BusAddr, Window>,
}

#[derive(Debug)]
struct Chunk {
    window: Window,
    mapping: Mapping,
    /// Hands out its bus addresses.
    space: AddressAllocator,
    blocks: usize,
}

fn rounded(layout: Layout) -> u64 {
    layout.size().next_multiple_of(GRAIN) as u64
}

impl Chunk {
    fn new(iommu: &mut Iommu, layout: Layout, limit: BusAddr) -> Result<Self, DmaError> {
        let len = layout.size().checked_next_multiple_of(CHUNK).ok_or(DmaError::Exhausted)?;
        let mapping = Mapping::anonymous(len, libc::MAP_HUGETLB | libc::MAP_HUGE_2MB)
            .or_else(|_| Mapping::anonymous(len, 0));
        let mapping = mapping.map_err(|_| DmaError::Exhausted)?;
        let window = iommu.map(
            mapping.memory(),
            true,
            Placement { align: layout.align().max(CHUNK), limit },
            Guard::until_unmapped,
        )?;
        match AddressAllocator::new(window.bus().0, len as u64) {
            Ok(space) => Ok(Self { window, mapping, space, blocks: 0 }),
            Err(_) => {
                iommu.unmap(window);
                Err(DmaError::Exhausted)
            }
        }
    }

    fn take(&mut self, layout: Layout, limit: BusAddr) -> Option<DmaBlock> {
        let first = self.window.bus();
        if first.offset(self.mapping.memory().len() - 1) > limit {
            return None;
        }
        let align = layout.align().max(GRAIN) as u64;
        let bus =
            self.space.allocate(rounded(layout), align, AllocPolicy::FirstMatch).ok()?.start();
        self.blocks += 1;
        // SAFETY: the space has exactly the mapping's addresses.
        Some(DmaBlock::new(
            unsafe { self.mapping.start().add((bus - first.0) as usize) },
            BusAddr(bus),
            layout,
        ))
    }
}

impl Memory {
    pub fn new(iommu: Iommu) -> Self {
        Self(Mutex::new(State { iommu, chunks: BTreeMap::new(), lent: BTreeMap::new() }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

// SAFETY: blocks are disjoint parts of chunks, which stay mapped while they have any. A chunk starts
// on a page for the CPU and on the bus, and VFIO maps coherently.
unsafe impl DmaAlloc for Memory {
    fn page_size(&self) -> usize {
        sys::page_size()
    }

    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        let State { iommu, chunks, .. } = &mut *self.state();
        if let Some(block) = chunks.values_mut().rev().find_map(|chunk| chunk.take(layout, limit)) {
            return Ok(block);
        }
        let chunk = Chunk::new(iommu, layout, limit)?;
        chunks
            .entry(chunk.window.bus())
            .or_insert(chunk)
            .take(layout, limit)
            .ok_or(DmaError::Exhausted)
    }

    unsafe fn free(&self, block: DmaBlock) {
        let State { iommu, chunks, .. } = &mut *self.state();
        let Some((&first, chunk)) = chunks.range_mut(..=block.bus()).next_back() else { return };
        let addresses =
            RangeInclusive::new(block.bus().0, block.bus().0 + rounded(block.layout()) - 1);
        if addresses.and_then(|addresses| chunk.space.free(&addresses)).is_ok() {
            chunk.blocks -= 1;
        }
        if chunk.blocks == 0
            && let Some(chunk) = chunks.remove(&first)
        {
            iommu.unmap(chunk.window);
        }
    }

    unsafe fn map(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<DmaMapping, DmaError> {
        let page = self.page_size();
        let before = start.addr().get() % page;
        let size = before.checked_add(len).and_then(|end| end.checked_next_multiple_of(page));
        let (first, size) = NonNull::new(start.as_ptr().wrapping_sub(before))
            .zip(size)
            .ok_or(DmaError::Unmappable)?;
        // Memory that starts on a huge page can be one in the IOMMU too.
        let align = if size >= CHUNK && first.addr().get() % CHUNK == 0 { CHUNK } else { page };
        let mut state = self.state();
        let window = state.iommu.map(
            NonNull::slice_from_raw_parts(first, size),
            writable,
            Placement { align, limit: BusAddr::MAX },
            Guard::new,
        )?;
        let bus = window.bus();
        state.lent.insert(bus, window);
        Ok(DmaMapping::new(start, len, bus.0))
    }

    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr {
        BusAddr(mapping.token()).offset(index.wrapping_mul(self.page_size()))
    }

    unsafe fn unmap(&self, mapping: DmaMapping) {
        let mut state = self.state();
        if let Some(window) = state.lent.remove(&BusAddr(mapping.token())) {
            state.iommu.unmap(window);
        }
    }
}
