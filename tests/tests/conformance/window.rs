//! A register window that may make one mistake.

use std::ptr::NonNull;

use bareverbs::hal::Mmio;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slip {
    SizeInWords,
    OffsetsInWords,
    ReadsHalf,
    ReadsBigEndian,
    WritesBigEndian,
    WritesEightForFour,
    WritesFourForEight,
    SwapsHalves,
    ReadsPastTheEnd,
    WritesPastTheEnd,
    PointsElsewhere,
}

pub struct Window {
    pub base: NonNull<u8>,
    pub size: usize,
    pub slip: Option<Slip>,
}

// SAFETY: one thread uses it.
unsafe impl Sync for Window {}

impl Window {
    fn at(&self, offset: usize) -> *mut u8 {
        let scale = if self.slip == Some(Slip::OffsetsInWords) { 4 } else { 1 };
        self.base.as_ptr().wrapping_add(scale * offset)
    }

    fn store(&self, offset: usize, bytes: &[u8]) {
        if offset < self.size || self.slip == Some(Slip::WritesPastTheEnd) {
            // SAFETY: the check's memory has a margin for these mistakes.
            unsafe { self.at(offset).copy_from(bytes.as_ptr(), bytes.len()) }
        }
    }
}

// SAFETY: no driver is given it.
unsafe impl Mmio for Window {
    fn size(&self) -> usize {
        if self.slip == Some(Slip::SizeInWords) { self.size / 4 } else { self.size }
    }

    fn read32(&self, offset: usize) -> u32 {
        // SAFETY: as in `store`.
        let bytes = unsafe { self.at(offset).cast::<[u8; 4]>().read() };
        match self.slip {
            Some(Slip::ReadsPastTheEnd) => u32::from_le_bytes(bytes),
            _ if offset >= self.size => u32::MAX,
            Some(Slip::ReadsBigEndian) => u32::from_be_bytes(bytes),
            Some(Slip::ReadsHalf) => u32::from_le_bytes(bytes) & 0xffff,
            _ => u32::from_le_bytes(bytes),
        }
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        match self.slip {
            Some(Slip::WritesBigEndian) => self.store(offset, &value.to_be_bytes()),
            Some(Slip::WritesEightForFour) => self.store(offset, &u64::from(value).to_le_bytes()),
            _ => self.store(offset, &value.to_le_bytes()),
        }
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        match self.slip {
            Some(Slip::WritesFourForEight) => self.store(offset, &(value as u32).to_le_bytes()),
            Some(Slip::SwapsHalves) => self.store(offset, &value.rotate_left(32).to_le_bytes()),
            _ => self.store(offset, &value.to_le_bytes()),
        }
    }

    fn direct(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.at(if self.slip == Some(Slip::PointsElsewhere) { 8 } else { 0 }))
    }
}
