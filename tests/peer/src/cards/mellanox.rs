//! What the stand-ins for the Mellanox families share.

use bareverbs::mlx4::layout::{DataSegment, END_OF_LIST, ReceiveRecord, SrqLinkSegment, Syndrome};

use super::{Memory, Ring, view};

/// A scatter list, up to and with the entry that ends it.
pub fn scatter_list(bytes: &[u8]) -> Vec<u8> {
    let ends = |entry: &[u8]| view::<DataSegment>(entry).get(DataSegment::LKEY) == END_OF_LIST;
    let len = bytes
        .chunks(DataSegment::SIZE)
        .position(ends)
        .map_or(bytes.len(), |last| (last + 1) * DataSegment::SIZE);
    bytes[..len].into()
}

/// Each syndrome that verbs define, or one that they do not.
pub fn syndrome(choice: u32) -> Syndrome {
    const SYNDROMES: [u8; 14] =
        [1, 2, 4, 5, 6, 0x10, 0x11, 0x12, 0x13, 0x14, 0x15, 0x16, 0x22, 0x7f];
    Syndrome(SYNDROMES[choice as usize % SYNDROMES.len()])
}

/// A ConnectX's receive queue.
pub struct Receives {
    ring: Ring,
    record: Memory,
    offered: u16,
    taken: u16,
}

impl Receives {
    pub fn new(ring: Ring, record: Memory) -> Self {
        Self { ring, record, offered: 0, taken: 0 }
    }

    pub fn reset(&mut self) {
        (self.offered, self.taken) = (0, 0);
    }

    pub fn look(&mut self, mut see: impl FnMut(&'static str, Vec<u8>)) {
        see("a receive queue's record", self.record.bytes());
        while self.offered != self.record.get::<ReceiveRecord>(0).get(ReceiveRecord::COUNT) {
            let entry = self.ring.entry(self.offered.into());
            see("a receive descriptor", scatter_list(&entry.bytes()));
            self.offered = self.offered.wrapping_add(1);
        }
    }

    /// Uses the oldest receive, and returns its index.
    pub fn take(&mut self) -> u16 {
        let next = self.taken.wrapping_add(1);
        std::mem::replace(&mut self.taken, next)
    }
}

/// A ConnectX's shared receive queue.
pub struct Srq {
    ring: Ring,
    record: Memory,
    offered: u16,
    next: u16,
    outstanding: Vec<u16>,
}

impl Srq {
    /// `ring` and `record` give the memory of the sizes that the kernel pins.
    pub fn new(
        ring: impl FnOnce(u32, usize) -> Ring,
        depth: u32,
        sges: u32,
        record: impl FnOnce(usize) -> Memory,
    ) -> Self {
        let stride = (SrqLinkSegment::SIZE + sges as usize * DataSegment::SIZE).next_power_of_two();
        let ring = ring((depth + 1).next_power_of_two(), stride);
        Self {
            ring,
            record: record(ReceiveRecord::SIZE),
            offered: 0,
            next: 0,
            outstanding: Vec::new(),
        }
    }

    pub fn look(&mut self, mut see: impl FnMut(&'static str, Vec<u8>)) {
        see("a shared queue's record", self.record.bytes());
        while self.offered != self.record.get::<ReceiveRecord>(0).get(ReceiveRecord::COUNT) {
            let entry = self.ring.entry(self.next.into());
            let list = scatter_list(&entry.bytes()[SrqLinkSegment::SIZE..]);
            see("a shared receive descriptor", list);
            self.outstanding.push(self.next);
            self.next = entry.get::<SrqLinkSegment>(0).get(SrqLinkSegment::NEXT);
            self.offered = self.offered.wrapping_add(1);
        }
    }

    /// Uses one of the outstanding receives, counted from the oldest, and returns its place.
    pub fn take(&mut self, nth: usize) -> u16 {
        self.outstanding.remove(nth)
    }
}
