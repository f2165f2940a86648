//! A platform around a software card that may make one mistake.

use std::alloc::{GlobalAlloc, Layout};
use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::time::Duration;

use Mistake::*;
use bareverbs::hal::{
    BusAddr, Clock, DmaAlloc, DmaBlock, DmaError, DmaMapping, Mmio, PciConfig, Platform, Region,
};
use bareverbs_model::{Fabric, Host, Model};

const PAGE: usize = 4096;
const MEMORY: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mistake {
    SmallPages,
    NoDmaMemory,
    RoundsTheLayout,
    MisalignsPointers,
    MisalignsTheBus,
    AlignsToAPageAtMost,
    IgnoresTheLimit,
    LimitsOnlyTheStart,
    OneBusAddress,
    PointersAsBusAddresses,
    OnePointer,
    NeverFreesDma,
    MapsWholePages,
    PagesKeepTheOffset,
    PagesIgnoreTheIndex,
    PagesCountFromOne,
    PagesLoseTheHighHalf,
    NoPrivateMemory,
    MisalignsPrivateMemory,
    NeverFreesPrivateMemory,
    ClockStands,
    ClockWraps,
    NewAllocatorEachTime,
    EmptySlot,
    BigEndianConfig,
    ReadOnlyConfig,
    CountsBars,
    NoBars,
    UnassignedBars,
}

pub struct Port {
    mistake: Option<Mistake>,
    dma: Region,
    private: Region,
    /// The true blocks behind those that were handed out, by the pointers of the latter.
    blocks: Mutex<HashMap<usize, DmaBlock>>,
    /// As large as any block that the checks ask for.
    spare: DmaBlock,
    host: Host,
}

impl Port {
    pub fn new(model: Model, mistake: Option<Mistake>) -> Self {
        let host = Fabric::new().add(model).unwrap().host().unwrap();
        let pages = |size| host.alloc(Layout::from_size_align(size, PAGE).unwrap(), BusAddr::MAX);
        let (all, spare) = (pages(MEMORY).unwrap(), pages(4 * PAGE).unwrap());
        // SAFETY: the block is never freed, and only the region uses it.
        let dma = unsafe {
            let memory = NonNull::slice_from_raw_parts(all.cpu().cast(), MEMORY).as_mut();
            Region::for_dma(memory, all.bus(), PAGE)
        };
        let private = Region::private(vec![MaybeUninit::uninit(); 1 << 16].leak());
        Self { mistake, dma, private, blocks: Mutex::default(), spare, host }
    }

    fn makes(&self, mistake: Mistake) -> bool {
        self.mistake == Some(mistake)
    }
}

// SAFETY: without a mistake every call goes on to a sound part. With one, the checks stay inside
// the regions, and the software card refuses what it cannot reach.
unsafe impl Platform for Port {
    fn config(&self) -> &dyn PciConfig {
        self
    }

    fn bar(&self, index: u8) -> Option<&dyn Mmio> {
        match self.mistake {
            Some(CountsBars) => self.host.bar(2 * index),
            Some(NoBars) => None,
            _ => self.host.bar(index),
        }
    }

    fn dma(&self) -> &dyn DmaAlloc {
        self
    }

    fn private(&self) -> &(dyn GlobalAlloc + Sync) {
        if self.makes(NewAllocatorEachTime) {
            return Box::leak(Box::new(Region::private(&mut [])));
        }
        self
    }

    fn clock(&self) -> &dyn Clock {
        self
    }
}

// SAFETY: as for the platform.
unsafe impl DmaAlloc for Port {
    fn page_size(&self) -> usize {
        if self.makes(SmallPages) { 1024 } else { PAGE }
    }

    fn alloc(&self, asked: Layout, limit: BusAddr) -> Result<DmaBlock, DmaError> {
        let (size, align) = (asked.size(), asked.align());
        let (size, align, limit) = match self.mistake {
            Some(NoDmaMemory) => return Err(DmaError::Exhausted),
            Some(AlignsToAPageAtMost) => (size, align.min(PAGE), limit),
            Some(MisalignsPointers) => (size + 4, align, limit),
            Some(IgnoresTheLimit) => (size, align, BusAddr::MAX),
            Some(LimitsOnlyTheStart) => (size, align, BusAddr(limit.0.saturating_add(size as u64))),
            _ => (size, align, limit),
        };
        let real =
            DmaAlloc::alloc(&self.dma, Layout::from_size_align(size, align).unwrap(), limit)?;
        let (cpu, bus) = (real.cpu(), real.bus());
        let block = match self.mistake {
            Some(RoundsTheLayout) => DmaBlock::new(cpu, bus, asked.align_to(PAGE).unwrap()),
            // SAFETY: the block is four bytes longer.
            Some(MisalignsPointers) => DmaBlock::new(unsafe { cpu.add(4) }, bus, asked),
            Some(MisalignsTheBus) => DmaBlock::new(cpu, bus.offset(8), asked),
            Some(OnePointer) => DmaBlock::new(self.spare.cpu(), bus, asked),
            Some(OneBusAddress) => DmaBlock::new(cpu, BusAddr(1 << 20), asked),
            Some(PointersAsBusAddresses) => {
                let bus = BusAddr(cpu.addr().get() as u64);
                if bus.offset(size - 1) > limit || !bus.0.is_multiple_of(align as u64) {
                    // SAFETY: nothing has seen it.
                    unsafe { self.dma.free(real) };
                    return Err(DmaError::AboveLimit);
                }
                DmaBlock::new(cpu, bus, asked)
            }
            _ => DmaBlock::new(cpu, bus, asked),
        };
        self.blocks.lock().unwrap().insert(block.cpu().addr().get(), real);
        Ok(block)
    }

    unsafe fn free(&self, block: DmaBlock) {
        if !self.makes(NeverFreesDma) && !self.makes(OnePointer) {
            let real = self.blocks.lock().unwrap().remove(&block.cpu().addr().get()).unwrap();
            // SAFETY: the caller's duty is the same.
            unsafe { self.dma.free(real) }
        }
    }

    unsafe fn map(&self, start: NonNull<u8>, len: usize, w: bool) -> Result<DmaMapping, DmaError> {
        let len = if self.makes(MapsWholePages) { len.next_multiple_of(PAGE) } else { len };
        // SAFETY: the caller's duty is the same.
        unsafe { self.dma.map(start, len, w) }
    }

    fn page(&self, mapping: &DmaMapping, index: usize) -> BusAddr {
        let page = |index| self.dma.page(mapping, index);
        match self.mistake {
            Some(PagesKeepTheOffset) => page(index).offset(mapping.start().addr().get() % PAGE),
            Some(PagesIgnoreTheIndex) => page(0),
            Some(PagesCountFromOne) => page(index + 1),
            Some(PagesLoseTheHighHalf) => BusAddr(page(index).0 & 0xffff_ffff),
            _ => page(index),
        }
    }

    unsafe fn unmap(&self, _: DmaMapping) {}
}

// SAFETY: as for the platform.
unsafe impl GlobalAlloc for Port {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let layout = match self.mistake {
            Some(NoPrivateMemory) => return ptr::null_mut(),
            Some(MisalignsPrivateMemory) => Layout::array::<u8>(layout.size()).unwrap(),
            _ => layout,
        };
        // SAFETY: the caller's duty is the same.
        unsafe { GlobalAlloc::alloc(&self.private, layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        if !self.makes(NeverFreesPrivateMemory) && !self.makes(MisalignsPrivateMemory) {
            // SAFETY: the caller's duty is the same.
            unsafe { self.private.dealloc(pointer, layout) }
        }
    }
}

// SAFETY: it reaches the host's card or nothing.
unsafe impl PciConfig for Port {
    fn read32(&self, offset: u16) -> u32 {
        let word = self.host.config().read32(offset);
        match self.mistake {
            Some(EmptySlot) => u32::MAX,
            Some(BigEndianConfig) => word.swap_bytes(),
            Some(UnassignedBars) if (0x10..0x28).contains(&offset) => word & 0xf,
            _ => word,
        }
    }

    unsafe fn write32(&self, offset: u16, value: u32) {
        if !self.makes(ReadOnlyConfig) {
            // SAFETY: the caller's duty is the same.
            unsafe { self.host.config().write32(offset, value) }
        }
    }
}

impl Clock for Port {
    fn now(&self) -> Duration {
        match self.mistake {
            Some(ClockStands) => Duration::ZERO,
            Some(ClockWraps) => Duration::from_micros(self.host.now().as_micros() as u64 % 4096),
            _ => self.host.now(),
        }
    }

    fn pause(&self, duration: Duration) {
        if !self.makes(ClockStands) {
            self.host.pause(duration);
        }
    }
}
