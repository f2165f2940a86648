//! The search area: the card finds there which request a lost packet belongs to. The driver counts
//! each request's packets for it.

use core::ptr::NonNull;

use crate::families::bnxt_re::layout::{LongPsnEntry, MsnEntry, PsnEntry, WqeOpcode};
use crate::families::bnxt_re::queues::{SearchFormat, SendGeometry};
use crate::queue::{copy_words, likely};
use crate::{Mtu, Psn};

#[derive(Debug)]
pub(super) struct Search {
    /// The number of the next packet. Only its low 24 bits count.
    psn: u32,
    mtu_shift: u32,
    format: SearchFormat,
    start: NonNull<u8>,
    /// The next entry of a table, and one less than the table's size.
    cursor: u32,
    mask: u32,
}

impl Search {
    /// # Safety
    ///
    /// `ring` is the memory that `geometry` describes, and outlives the value.
    pub unsafe fn new(ring: NonNull<u8>, geometry: &SendGeometry) -> Self {
        // SAFETY: the area follows the ring.
        let start = unsafe { ring.add(geometry.ring_bytes()) };
        let (format, mask) = (geometry.search, geometry.table_entries() - 1);
        Self { psn: 0, mtu_shift: 0, format, start, cursor: 0, mask }
    }

    pub fn begin(&mut self, first: Psn, mtu: Mtu) {
        (self.psn, self.mtu_shift, self.cursor) = (first.0, mtu.bytes().ilog2(), 0);
    }

    /// Notes the request that starts at the doorbell's `index`, and sends `len` bytes or nothing.
    ///
    /// # Safety
    ///
    /// The queue pair is reliable, and the index is inside its ring.
    #[inline(always)]
    pub unsafe fn note(&mut self, index: u32, opcode: WqeOpcode, len: Option<u32>) {
        let first = Psn(self.psn);
        let packets = len.map_or(0, |len| (len.saturating_sub(1) >> self.mtu_shift) + 1);
        self.psn = self.psn.wrapping_add(packets);
        let psns = PsnEntry::ZERO
            .with(PsnEntry::FIRST_PSN, first)
            .with(PsnEntry::OPCODE, opcode.0)
            .with(PsnEntry::NEXT_PSN, Psn(self.psn));
        // SAFETY: the area has an entry for each index, and a table for each masked cursor.
        let put = |index: u32, entry: &[u8]| unsafe {
            copy_words(entry, self.start.add(index as usize * entry.len()))
        };
        if likely(self.format == SearchFormat::LongPsn) {
            let entry = LongPsnEntry::ZERO.with(LongPsnEntry::PSNS, psns);
            put(index, &entry.with(LongPsnEntry::START, index as u16).0);
        } else if self.format == SearchFormat::Psn {
            put(index, &psns.0);
        } else if len.is_some() {
            let entry = MsnEntry::ZERO
                .with(MsnEntry::FIRST_PSN, first)
                .with(MsnEntry::NEXT_PSN, Psn(self.psn))
                .with(MsnEntry::START, index as u16);
            put(self.cursor, &entry.0);
            self.cursor = (self.cursor + 1) & self.mask;
        }
    }
}
