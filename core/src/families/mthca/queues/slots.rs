//! Pages that are handed out in small equal parts: Arbel's doorbell records, and Tavor's address vectors.

use core::ptr::NonNull;

use crate::backend::{Counted, DmaBuffer, List, Lock, Services};
use crate::families::mthca::layout::{RECORDS_PER_PAGE, Record, RecordKind};
use crate::hal::{BusAddr, Region};
use crate::memory::store;
use crate::sync::{AcqRel, Acquire, AtomicU32, Release};
use crate::{Error, Result};

/// The size of a page of records, whatever the system's pages are.
pub const RECORD_PAGE: usize = RECORDS_PER_PAGE as usize * Record::SIZE;

/// The private memory of such a page: its owner, and its link in the list.
pub const RECORD_PAGE_PRIVATE: usize = Region::footprint(Counted::<Page>::BYTES)
    + Region::footprint(size_of::<(Counted<Page>, List<Counted<Page>>)>());

/// Which parts of a page are in use.
#[derive(Debug, Default)]
pub struct Slots([AtomicU32; (RECORDS_PER_PAGE / u32::BITS) as usize]);

impl Slots {
    /// Takes the lowest free one of the first `count`, which is a multiple of 32.
    pub fn take(&self, count: u32) -> Option<u32> {
        self.0.iter().zip((0..count).step_by(u32::BITS as usize)).find_map(|(word, first)| {
            let used = word
                .fetch_update(AcqRel, Acquire, |used| Some(used | used.checked_add(1)?))
                .ok()?;
            Some(first + used.trailing_ones())
        })
    }

    /// Gives one back.
    pub fn give(&self, slot: u32) {
        if let Some(word) = self.0.get((slot / u32::BITS) as usize) {
            word.fetch_and(!(1 << (slot % u32::BITS)), Release);
        }
    }
}

#[derive(Debug)]
struct Page {
    /// Its place in the doorbell page's context.
    index: u32,
    /// Whether its records are taken from the context's end.
    is_high: bool,
    memory: DmaBuffer,
    slots: Slots,
}

/// The records of one doorbell page's context. A page stays once the card has been lent it.
#[derive(Debug)]
pub(super) struct RecordPages {
    pages: Lock<List<Counted<Page>>>,
    most: u32,
}

/// Lends the card a new page of records, given its index in the context and its bus address.
pub type Lend<'a> = &'a dyn Fn(u32, BusAddr) -> Result<()>;

impl RecordPages {
    pub fn new(context_bytes: u32) -> Self {
        Self { pages: Lock::default(), most: context_bytes / RECORD_PAGE as u32 }
    }

    pub fn take(
        &self,
        services: &Services,
        kind: RecordKind,
        lend: Lend<'_>,
    ) -> Result<DoorbellRecord> {
        let Services { private, dma, clock } = *services;
        let is_high = !matches!(kind, RecordKind::ARM | RecordKind::SEND);
        let mut pages = self.pages.lock(clock);
        loop {
            let (mut all, mut nth) = (0, 0);
            for page in pages.iter().inspect(|_| all += 1).filter(|page| page.is_high == is_high) {
                if let Some(slot) = page.slots.take(RECORDS_PER_PAGE) {
                    return Ok(DoorbellRecord { page: page.clone(), slot, kind });
                }
                nth += 1;
            }
            if all >= self.most {
                let limit = self.most * RECORDS_PER_PAGE;
                return Err(Error::Exhausted { what: "doorbell records", limit });
            }
            let index = if is_high { self.most - 1 - nth } else { nth };
            let memory = dma.zeroed(RECORD_PAGE, RECORD_PAGE)?;
            let page = private.counted(Page { index, is_high, memory, slots: Slots::default() })?;
            let bus = pages.push(private, page)?.memory.bus();
            lend(index, bus).inspect_err(|_| pages.move_first_to(&mut List::default()))?;
        }
    }

    pub fn indices(
        &self,
        services: &Services,
        mut each: impl FnMut(u32) -> Result<()>,
    ) -> Result<()> {
        self.pages.lock(services.clock).iter().try_for_each(|page| each(page.index))
    }
}

/// One of Arbel's doorbell records. It is zeroed and given back on drop.
#[derive(Debug)]
pub struct DoorbellRecord {
    page: Counted<Page>,
    slot: u32,
    kind: RecordKind,
}

impl DoorbellRecord {
    fn place(&self) -> u32 {
        if self.page.is_high { RECORDS_PER_PAGE - 1 - self.slot } else { self.slot }
    }

    /// The index by which contexts name it.
    pub fn index(&self) -> u32 {
        self.page.index * RECORDS_PER_PAGE + self.place()
    }

    /// Where the CPU finds its page.
    pub fn page(&self) -> NonNull<u8> {
        self.page.memory.cpu()
    }

    pub(super) fn cpu(&self) -> NonNull<u8> {
        // SAFETY: the place is inside the page.
        unsafe { self.page().add(self.place() as usize * Record::SIZE) }
    }

    /// Says whose it is, and returns where the CPU finds it.
    pub(super) fn assign(&self, queue: u32) -> NonNull<u8> {
        let record = Record::ZERO.with(Record::QUEUE, queue).with(Record::KIND, self.kind);
        // SAFETY: the record is ours, and the card only reads it.
        unsafe { store(self.cpu(), record, Record::QUEUE) };
        self.cpu()
    }
}

impl Drop for DoorbellRecord {
    fn drop(&mut self) {
        // SAFETY: the record is ours, and its queue has been destroyed.
        unsafe { self.cpu().cast().write_volatile([0u32; 2]) };
        self.page.slots.give(self.slot);
    }
}
