//! The host's allocators: counted, failing on request, and never handing out zeroes.

use core::alloc::{GlobalAlloc, Layout};
use core::ptr::{self, NonNull};

use bareverbs::hal::{BusAddr, DmaAlloc, DmaBlock, DmaError, DmaMapping, Heap};

use super::Host;
use super::memory::{Memory, Shape, Window};
use crate::Fault;
use crate::function::violation;

/// What new memory is filled with.
const JUNK: u8 = 0xa5;

impl Host {
    fn allocation_fails(&self) -> bool {
        self.card.function(|function| function.faults.strikes(Fault::Allocation))
    }

    /// A block's layout for the CPU, which owes it no alignment beyond a page.
    fn cpu_layout(&self, layout: Layout) -> Layout {
        let align = layout.align().min(self.options.page_size);
        Layout::from_size_align(layout.size().max(1), align).unwrap_or(layout)
    }

    fn allocate(&self, layout: Layout) -> Option<NonNull<u8>> {
        if self.allocation_fails() {
            return None;
        }
        // SAFETY: both callers pass a layout of at least one byte.
        let start = NonNull::new(unsafe { Heap.alloc(layout) })?;
        // SAFETY: the memory was just allocated with this size.
        unsafe { start.write_bytes(JUNK, layout.size()) };
        Some(start)
    }

    fn bad_free(&self, what: &str, address: u64) {
        self.card.function(|function| violation!(function, BadFree, "the {what} at {address:#x}"));
    }
}

// SAFETY: blocks come from the global allocator, and stay open to the card until they are freed.
// The card's accesses are the CPU's own, so they are coherent.
unsafe impl DmaAlloc for Host {
    fn page_size(&self) -> usize {
        self.options.page_size
    }

    fn alloc(&self, layout: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        if limit.0 < i64::MAX as u64 {
            return Err(DmaError::AboveLimit);
        }
        let start = self.allocate(self.cpu_layout(layout)).ok_or(DmaError::Exhausted)?;
        let shape = Shape::Block { align: layout.align() };
        let base = self.memory(|memory| {
            // SAFETY: `free` closes the window before it frees the memory.
            let base = unsafe { memory.open(Window { start, len: layout.size(), shape }) }?;
            memory.resources.blocks += 1;
            memory.resources.block_bytes += layout.size();
            Some(base)
        });
        let Some(base) = base else {
            // SAFETY: it was allocated above with this layout, and nothing else has seen it.
            unsafe { Heap.dealloc(start.as_ptr(), self.cpu_layout(layout)) };
            return Err(DmaError::Exhausted);
        };
        Ok(DmaBlock::new(start, BusAddr(base).offset(layout.align()), layout))
    }

    unsafe fn free(&self, block: DmaBlock) {
        let (start, layout) = (block.cpu(), block.layout());
        let shape = Shape::Block { align: layout.align() };
        let expected = Window { start, len: layout.size(), shape };
        let closed = self.memory(|memory| {
            memory.close(block.bus().0, |window| *window == expected).then(|| {
                memory.resources.blocks -= 1;
                memory.resources.block_bytes -= layout.size();
            })
        });
        match closed {
            // SAFETY: the window shows that `alloc` made this block, and that it was still live.
            Some(()) => unsafe { Heap.dealloc(start.as_ptr(), self.cpu_layout(layout)) },
            None => self.bad_free("block", block.bus().0),
        }
    }

    unsafe fn map(
        &self,
        start: NonNull<u8>,
        len: usize,
        writable: bool,
    ) -> Result<DmaMapping, DmaError> {
        if self.allocation_fails() {
            return Err(DmaError::Exhausted);
        }
        let shape = Shape::Pages { shift: self.options.page_size.ilog2(), writable };
        self.memory(|memory| {
            // SAFETY: the caller keeps the memory so until `unmap`, which closes the window.
            let base = unsafe { memory.open(Window { start, len, shape }) }?;
            memory.resources.mappings += 1;
            Some(DmaMapping::new(start, len, base))
        })
        .ok_or(DmaError::Unmappable)
    }

    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr {
        BusAddr(Memory::page(mapping.token(), index, self.options.page_size.ilog2()))
    }

    unsafe fn unmap(&self, mapping: DmaMapping) {
        let is_expected = |window: &Window| {
            (window.start, window.len) == (mapping.start(), mapping.size())
                && matches!(window.shape, Shape::Pages { .. })
        };
        let closed = self.memory(|memory| {
            memory.close(mapping.token(), is_expected).then(|| memory.resources.mappings -= 1)
        });
        if closed.is_none() {
            self.bad_free("mapping", mapping.token());
        }
    }
}

/// A host's private memory. It is a type apart so that the host is not itself a global allocator.
#[repr(transparent)]
pub(super) struct Private(Host);

impl Private {
    pub(super) fn of(host: &Host) -> &Self {
        // SAFETY: the two types have the same representation.
        unsafe { &*ptr::from_ref(host).cast() }
    }
}

// SAFETY: the memory comes from the global allocator and goes back to it, with the same layout.
unsafe impl GlobalAlloc for Private {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(start) = self.0.allocate(layout) else { return ptr::null_mut() };
        self.0.memory(|Memory { resources, .. }| {
            resources.private_allocations += 1;
            resources.private_bytes += layout.size();
        });
        start.as_ptr()
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        self.0.memory(|Memory { resources, .. }| {
            resources.private_allocations = resources.private_allocations.wrapping_sub(1);
            resources.private_bytes = resources.private_bytes.wrapping_sub(layout.size());
        });
        // SAFETY: the caller's duty is the same.
        unsafe { Heap.dealloc(start, layout) }
    }
}
