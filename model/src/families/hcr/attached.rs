//! The memory on a Tavor card, of which only the lines that were written take room.

use alloc::collections::BTreeMap;

const LINE: u64 = 256;

pub(crate) struct Attached {
    /// Its first address.
    pub(crate) start: u64,
    lines: BTreeMap<u64, [u8; LINE as usize]>,
}

impl Attached {
    pub(crate) fn new(start: u64) -> Self {
        Self { start, lines: BTreeMap::new() }
    }

    /// What was never written reads as zero.
    pub(crate) fn read(&self, mut address: u64, mut into: &mut [u8]) {
        while !into.is_empty() {
            let within = (address % LINE) as usize;
            let (part, rest) = into.split_at_mut(into.len().min(LINE as usize - within));
            match self.lines.get(&(address / LINE)) {
                Some(line) => part.copy_from_slice(&line[within..][..part.len()]),
                None => part.fill(0),
            }
            (address, into) = (address + part.len() as u64, rest);
        }
    }

    pub(crate) fn write(&mut self, mut address: u64, mut from: &[u8]) {
        while !from.is_empty() {
            let (number, within) = (address / LINE, (address % LINE) as usize);
            let (part, rest) = from.split_at(from.len().min(LINE as usize - within));
            if self.lines.contains_key(&number) || part.iter().any(|&byte| byte != 0) {
                let line = self.lines.entry(number).or_insert([0; _]);
                line[within..][..part.len()].copy_from_slice(part);
            }
            (address, from) = (address + part.len() as u64, rest);
        }
    }
}
