//! The rings that requests make: notifications, and the Ethernet side's.

use core::ptr::NonNull;

use super::function::Function;
use super::pages::{PAGE_SHIFT, PageList, Use};
use super::requests::Requests;
use crate::Result;
use crate::backend::{Dma, DmaBuffer};
use crate::families::bnxt_re::layout::{
    AllocateRing, Doorbell, DoorbellKind, DoorbellPath, FreeRing, IdReply, RING_ENTRY_SIZE,
    RequestKind, RingEntry, RingKind,
};
use crate::hal::barrier;
use crate::layout::Layout;
use crate::memory::copy_out;
use crate::memory::load;

pub struct Ring {
    /// The card's number for it.
    pub id: u16,
    /// How many entries have been taken or given, free-running.
    pub cursor: u32,
    pub entries: u32,
    path: DoorbellPath,
    list: PageList,
    buffer: DmaBuffer,
}

impl Ring {
    /// What one page list reaches.
    pub const MOST_ENTRIES: u32 = 1 << 17;

    /// The size of each block of DMA memory that one takes.
    pub fn blocks(entries: u32) -> [usize; 2] {
        let bytes = entries as usize * RING_ENTRY_SIZE;
        [bytes, PageList::bytes(bytes)]
    }

    /// A ring of a power of two of entries, which the card does not know of yet.
    pub fn new(dma: Dma, entries: u32, path: DoorbellPath) -> Result<Self> {
        let [bytes, _] = Self::blocks(entries);
        let buffer = dma.pages(bytes)?;
        let list = PageList::of(dma, &buffer, bytes, Use::Ring)?;
        Ok(Self { id: 0, cursor: 0, entries, path, list, buffer })
    }

    /// Hands it to the card, with what `request` says beyond its memory.
    pub fn start(&mut self, requests: &mut Requests, request: AllocateRing) -> Result<()> {
        let request = request
            .with(AllocateRing::ADDRESS, self.list.address)
            .with(AllocateRing::LEVELS, self.list.levels)
            .with(
                AllocateRing::PAGE_SHIFT,
                if self.list.levels == 0 { 0 } else { PAGE_SHIFT as u8 },
            )
            .with(AllocateRing::ENTRIES, self.entries);
        self.id = requests.ask::<IdReply>(RequestKind::RING_ALLOC, request)?.get(IdReply::SHORT_ID);
        Ok(())
    }

    /// Takes it back from the card.
    pub fn stop(&self, requests: &mut Requests, kind: RingKind) -> Result<()> {
        let request = FreeRing::ZERO.with(FreeRing::KIND, kind).with(FreeRing::RING, self.id);
        requests.order(RequestKind::RING_FREE, request)
    }

    fn entry(&self, cursor: u32) -> NonNull<u8> {
        // SAFETY: the masked cursor is inside the ring.
        unsafe { self.buffer.cpu().add((cursor & (self.entries - 1)) as usize * RING_ENTRY_SIZE) }
    }

    /// The entry `ahead` after the oldest, if the card has written it.
    pub fn peek(&self, ahead: u32) -> Option<RingEntry> {
        let cursor = self.cursor.wrapping_add(ahead);
        // SAFETY: it is an entry of the ring.
        unsafe {
            let is_valid =
                load(self.entry(cursor), RingEntry::PHASE) == (cursor & self.entries == 0);
            barrier::after_ownership();
            is_valid.then(|| copy_out(self.entry(cursor)))
        }
    }

    pub fn take(&mut self) -> Option<RingEntry> {
        self.peek(0).inspect(|_| self.cursor = self.cursor.wrapping_add(1))
    }

    /// Writes the next entry of a ring that the driver fills. The card does not own it.
    pub fn give<L: Layout>(&mut self, entry: L) {
        const { assert!(L::SIZE == RING_ENTRY_SIZE) };
        // SAFETY: it is an entry of the ring, and a layout needs no alignment.
        unsafe { self.entry(self.cursor).cast().write(entry) };
        self.cursor = self.cursor.wrapping_add(1);
    }

    /// Tells the card the cursor.
    pub fn publish(&self, function: &Function, kind: DoorbellKind) {
        self.publish_at(function, kind, self.cursor);
    }

    /// Tells the card a cursor from the last that it was told up to the present one.
    pub fn publish_at(&self, function: &Function, kind: DoorbellKind, cursor: u32) {
        // On P5, only RoCE's doorbells have the valid bit and an epoch.
        let is_roce = self.path == DoorbellPath::ROCE;
        let bell = Doorbell::ZERO
            .with(Doorbell::KIND, kind)
            .with(Doorbell::PATH, self.path)
            .with(Doorbell::VALID, is_roce)
            .with(Doorbell::EPOCH, is_roce && cursor & self.entries != 0)
            .with(Doorbell::ID, self.id.into())
            .with(Doorbell::INDEX, cursor & (self.entries - 1));
        function.ring(bell);
    }
}
