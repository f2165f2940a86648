//! The cards' memory and the stack, and how much of each has been used.
//!
//! Both are painted beforehand, and measured by how far the paint has been disturbed. That counts
//! the gaps between blocks too, so a figure is a size that would do.

use core::hint::black_box;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::{array, ptr};

use bareverbs::hal::{BusAddr, Region};

use crate::Board;

const CARDS: usize = 2;
const PAGE: usize = 4096;
/// Enough for the software cards. Real firmware asks for tens of MiB.
const DMA_BYTES: usize = 2 << 20;
const PRIVATE_BYTES: usize = 192 << 10;
const STACK_BYTES: usize = 60 << 10;
const PAINT: u32 = 0xa5c3_5a3c;

#[repr(C, align(4096))]
struct Memory {
    dma: [[MaybeUninit<u8>; DMA_BYTES]; CARDS],
    private: [[MaybeUninit<u8>; PRIVATE_BYTES]; CARDS],
}

/// Words that have been painted.
struct Painted(Range<usize>);

impl Painted {
    /// # Safety
    ///
    /// The addresses are aligned, and hold nothing that is in use.
    #[inline(always)]
    unsafe fn new(addresses: Range<usize>) -> Self {
        let mut at = addresses.start;
        // Calls would have frames, where the stack is being painted.
        while at < addresses.end {
            // SAFETY: the caller vouches for the word.
            unsafe { (at as *mut u32).write_volatile(PAINT) };
            at += size_of::<u32>();
        }
        Self(addresses)
    }

    /// The addresses of the words that have been written since.
    fn disturbed(&self) -> impl DoubleEndedIterator<Item = usize> {
        // SAFETY: the words are mapped, and a volatile read disturbs none of their owners.
        let read = |at| unsafe { ptr::with_exposed_provenance::<u32>(at).read_volatile() };
        self.0.clone().step_by(size_of::<u32>()).filter(move |&at| read(at) != PAINT)
    }

    fn used_from_below(&self) -> usize {
        self.disturbed().next_back().map_or(0, |last| last - self.0.start)
    }
}

/// One card's memory.
pub struct Share {
    pub dma: Region,
    pub private: Region,
    painted: [Painted; 2],
}

impl Share {
    /// # Safety
    ///
    /// It is called once.
    #[inline(never)]
    pub unsafe fn all<B: Board>() -> &'static [Self; CARDS] {
        static mut MEMORY: MaybeUninit<Memory> = MaybeUninit::uninit();
        static mut SHARES: MaybeUninit<[Share; CARDS]> = MaybeUninit::uninit();
        let (memory, shares) = ((&raw mut MEMORY).cast::<Memory>(), &raw mut SHARES);
        let first = memory.expose_provenance();
        let bus = BusAddr(B::map_dma(first..first + CARDS * DMA_BYTES));
        // SAFETY: nothing else names the statics, and each card gets parts of its own. The board
        // vouches for the bus address.
        unsafe {
            (*shares).write(array::from_fn(|card| {
                let parts: [*mut [MaybeUninit<u8>]; 2] =
                    [&raw mut (*memory).dma[card], &raw mut (*memory).private[card]];
                let painted = parts.map(|part| Painted::new(part.addr()..part.addr() + part.len()));
                let dma = Region::for_dma(&mut *parts[0], bus.offset(card * DMA_BYTES), PAGE);
                Self { dma, private: Region::private(&mut *parts[1]), painted }
            }))
        }
    }

    /// The most DMA memory and private memory that have been in use.
    pub fn used(&self) -> (usize, usize) {
        (self.painted[0].used_from_below(), self.painted[1].used_from_below())
    }

    pub fn is_free(&self) -> bool {
        self.dma.used() == 0 && self.private.used() == 0
    }
}

/// The stack below a function's frame.
pub struct Stack {
    top: usize,
    painted: Painted,
    /// What had been used when it was last painted.
    earlier: usize,
}

impl Stack {
    /// # Safety
    ///
    /// The stack has 64 KiB to spare.
    #[inline(never)]
    pub unsafe fn paint() -> Self {
        /// Keeps clear of this function's own frame.
        const MARGIN: usize = 1024;
        let top = ptr::from_mut(black_box(&mut 0u32)).addr();
        // SAFETY: the caller vouches for the room, and no frame lies so far down.
        Self { top, earlier: 0, painted: unsafe { Painted::new(top - STACK_BYTES..top - MARGIN) } }
    }

    /// The most that calls from there have used.
    pub fn used(&self) -> usize {
        self.earlier.max(self.top - self.painted.disturbed().next().unwrap_or(self.painted.0.end))
    }

    /// Runs `work`, and tells how deep the stack went, which [`used`](Self::used) then leaves out.
    pub fn apart<E>(&mut self, work: impl FnOnce() -> Result<(), E>) -> Result<usize, E> {
        #[inline(never)]
        fn call<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        let earlier = self.used();
        call(work)?;
        let used = self.used();
        // SAFETY: the room was there before, and the caller's frame is small beside what is spare.
        *self = Self { top: self.top, earlier, ..unsafe { Self::paint() } };
        Ok(used)
    }
}
