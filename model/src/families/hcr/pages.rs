//! Buffers that the card reaches through a page list in the translation table (MTT).

use super::Chip;
use super::layout::MttEntry;
use crate::Rule;
use crate::families::mellanox::receive::Paged;
use crate::function::require;

/// A buffer's page list, and the last page that was looked up in it.
#[derive(Clone, Copy)]
pub(crate) struct Pages {
    /// The address of the first entry in context memory.
    list: u64,
    shift: u32,
    cached: Option<(u64, u64)>,
}

impl Pages {
    /// `shift`, log2 of the page size, is below 64.
    pub(crate) fn new(list: u64, shift: u32) -> Self {
        Self { list, shift, cached: None }
    }

    /// The bus itself around `address`, as one huge page.
    pub(crate) fn physical(address: u64) -> Self {
        let shift = u64::BITS - 1;
        Self { list: 0, shift, cached: Some((address >> shift, address >> shift << shift)) }
    }

    pub(crate) fn page_size(&self) -> u64 {
        1 << self.shift
    }

    /// The address in context memory of a page's entry.
    pub(crate) fn entry(&self, page: u64) -> u64 {
        self.list.wrapping_add(page.wrapping_mul(MttEntry::SIZE as u64))
    }

    /// The bus address of the byte at `offset`. The rest of its page follows it.
    #[inline]
    pub(crate) fn locate(&mut self, chip: &mut Chip, offset: u64) -> Result<u64, Rule> {
        let page = offset >> self.shift;
        let bus = match self.cached {
            Some((cached, bus)) if cached == page => bus,
            _ => self.look_up(chip, page)?,
        };
        Ok(bus | offset & (self.page_size() - 1))
    }

    /// The bytes from `offset` to the end of its page.
    #[inline]
    pub(crate) fn room(&self, offset: u64) -> u64 {
        self.page_size() - (offset & (self.page_size() - 1))
    }

    fn look_up(&mut self, chip: &mut Chip, page: u64) -> Result<u64, Rule> {
        let (at, size) = (self.entry(page), self.page_size());
        let entry: MttEntry = chip.load_icm(at)?;
        require!(chip, entry.get(MttEntry::PRESENT), PageAbsent, "page {page}, listed at {at:#x}");
        let bus = entry.with(MttEntry::PRESENT, false).get(MttEntry::VALUE);
        require!(chip, bus.is_multiple_of(size), Misaligned, "a page of {size} bytes at {bus:#x}");
        self.cached = Some((page, bus));
        Ok(bus)
    }
}

impl Paged for Pages {
    type Card = Chip;

    #[inline]
    fn locate(&mut self, chip: &mut Chip, offset: u64) -> Result<u64, Rule> {
        Self::locate(self, chip, offset)
    }
}

/// What the owner bit of a completion or event entry means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ownership {
    /// The parity of the pass that wrote the entry.
    Parity,
    /// That the card owns the entry: the card clears it, and the driver sets it again.
    Flag,
}

/// A ring of completion or event entries. Each has its contents in its last 32 bytes.
#[derive(Clone, Copy)]
pub(crate) struct EntryRing {
    pub(crate) pages: Pages,
    /// Where it starts in them: a multiple of the stride, and zero under [`Ownership::Parity`].
    pub(crate) start: u64,
    pub(crate) ownership: Ownership,
    pub(crate) log_size: u8,
    /// 32 or 64.
    pub(crate) stride: usize,
}

const CONTENTS: usize = 32;
const OWNER: u8 = 0x80;
/// No page is smaller, so a run of entries this long and this aligned is contiguous.
const RUN: usize = 512;

impl EntryRing {
    pub(crate) fn size(&self) -> u32 {
        1 << self.log_size
    }

    /// How many entries may be unread. With flags, one stays free to tell full from empty.
    pub(crate) fn capacity(&self) -> u32 {
        self.size() - u32::from(self.ownership == Ownership::Flag)
    }

    fn offset(&self, index: u32) -> u64 {
        self.start + u64::from(index & (self.size() - 1)) * self.stride as u64
    }

    fn owner(&self, index: u32) -> u8 {
        if index & self.size() == 0 || self.ownership == Ownership::Flag { 0 } else { OWNER }
    }

    /// Marks the whole ring as not yet written, for a pass that starts at index `next`.
    pub(crate) fn clear(&mut self, chip: &mut Chip, next: u32) -> Result<(), Rule> {
        let per_run = ((RUN / self.stride) as u32).min(self.size());
        let mut run = [0; RUN];
        let run = &mut run[..per_run as usize * self.stride];
        for first in (0..self.size()).step_by(per_run as usize) {
            for (slot, entry) in (first..).zip(run.chunks_exact_mut(self.stride)) {
                let ahead = slot.wrapping_sub(next) & (self.size() - 1);
                entry[self.stride - 1] = self.owner(next.wrapping_add(ahead)) ^ OWNER;
            }
            let bus = self.pages.locate(chip, self.offset(first))?;
            chip.function.write(bus, run)?;
        }
        Ok(())
    }

    /// Whether the driver has set the flag of the entry at `index`.
    fn is_flagged(&mut self, chip: &mut Chip, index: u32) -> Result<bool, Rule> {
        let mut last = [0; 4];
        let bus =
            self.pages.locate(chip, self.offset(index) + (self.stride - last.len()) as u64)?;
        chip.function.read(bus, &mut last)?;
        Ok(last[3] & OWNER != 0)
    }

    /// Checks that the driver has set every entry's flag.
    pub(crate) fn check_flags(&mut self, chip: &mut Chip) -> Result<(), Rule> {
        let (mut index, mut run) = (0, [0; RUN]);
        while index < self.size() {
            let (offset, left) = (self.offset(index), (self.size() - index) as usize * self.stride);
            let run = &mut run[..self.pages.room(offset).min(left.min(RUN) as u64) as usize];
            let bus = self.pages.locate(chip, offset)?;
            chip.function.read(bus, run)?;
            for entry in run.chunks_exact(self.stride) {
                let flagged = entry[self.stride - 1] & OWNER != 0;
                require!(chip, flagged, EntryOwnership, "entry {index} of a new ring");
                index += 1;
            }
        }
        Ok(())
    }

    /// Writes the entry at `index` with its owner bit.
    #[inline]
    pub(crate) fn write(
        &mut self,
        chip: &mut Chip,
        index: u32,
        mut entry: [u8; CONTENTS],
    ) -> Result<(), Rule> {
        if self.ownership == Ownership::Flag {
            let flagged = self.is_flagged(chip, index)?;
            require!(chip, flagged, EntryOwnership, "entry {index} was freed without its flag");
        }
        entry[CONTENTS - 1] = entry[CONTENTS - 1] & !OWNER | self.owner(index);
        let bus = self.pages.locate(chip, self.offset(index) + (self.stride - CONTENTS) as u64)?;
        chip.function.publish(bus, &entry)
    }
}
