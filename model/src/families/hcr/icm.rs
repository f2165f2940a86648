//! The memory that a driver lends to the firmware: its own area, the auxiliary pages, and the
//! context memory (ICM) that holds the card's tables.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::ops::Range;

use bareverbs::layout::Layout;

use super::attached::Attached;
use super::command::Call;
use super::layout::{ICM_PAGE_SHIFT, MAILBOX_SIZE, MapRecord};
use super::{Chip, Outcome, has_room};
use crate::Rule;
use crate::function::{Function, require, violation};

/// The most pieces of each kind of memory.
const MAX_PIECES: usize = 1 << 18;
/// No piece is larger than two to this many pages.
const MAX_LOG_PAGES: u8 = 20;
/// Linux maps whole chunks of this size, even where its last table ends sooner.
const OVERHANG: u64 = 256 << 10;
/// What the firmware scribbles over the memory that is its own.
const SCRIBBLE: [u8; 4] = [0x5a; 4];

#[derive(Clone, Copy)]
struct Piece {
    bus: u64,
    size: u64,
}

impl Piece {
    fn ends(self) -> [u64; 2] {
        [self.bus, self.bus + (self.size - SCRIBBLE.len() as u64)]
    }

    /// Touches both ends, to find memory that was freed or never there.
    fn probe(self, function: &mut Function) -> Result<(), Rule> {
        self.ends().into_iter().try_for_each(|end| function.read(end, &mut [0; 4]))
    }
}

/// The records of a `MAP_*` command, each with its address in context memory.
fn records(function: &mut Function, call: &mut Call) -> Result<Vec<(u64, Piece)>, Rule> {
    let (opcode, count) = (call.opcode, call.modifier as usize);
    let fits = (1..=MAILBOX_SIZE / MapRecord::SIZE).contains(&count);
    require!(function, fits, BadParameter, "{opcode:?} has {count} records");
    let bytes = call.read(function, count * MapRecord::SIZE)?;
    let piece = |record: MapRecord| {
        let log = record.get(MapRecord::LOG_PAGES);
        require!(function, log <= MAX_LOG_PAGES, BadParameter, "{opcode:?} maps 2^{log} pages");
        let bus = record.get(MapRecord::BUS_PAGE) << ICM_PAGE_SHIFT;
        let size = 1 << (u32::from(log) + ICM_PAGE_SHIFT);
        require!(
            function,
            bus.is_multiple_of(size),
            Misaligned,
            "{opcode:?} maps {size} bytes at {bus:#x}"
        );
        let piece = Piece { bus, size };
        piece.probe(function)?;
        Ok((record.get(MapRecord::ICM_ADDRESS), piece))
    };
    bytes.chunks_exact(MapRecord::SIZE).filter_map(MapRecord::read_from).map(piece).collect()
}

/// Memory that is the firmware's alone.
#[derive(Default)]
pub(crate) struct Area {
    pieces: Vec<Piece>,
    pages: u64,
}

impl Area {
    pub(crate) fn pages(&self) -> u64 {
        self.pages
    }

    pub(crate) fn map(&mut self, function: &mut Function, call: &mut Call) -> Outcome {
        has_room(self.pieces.len(), MAX_PIECES)?;
        let records = records(function, call)?;
        for end in records.iter().flat_map(|(_, piece)| piece.ends()) {
            function.write(end, &SCRIBBLE)?;
        }
        for (_, piece) in records {
            self.pages += piece.size >> ICM_PAGE_SHIFT;
            self.pieces.push(piece);
        }
        Ok(())
    }

    pub(crate) fn unmap(&mut self, function: &mut Function) -> Outcome {
        Ok(core::mem::take(self).pieces.iter().try_for_each(|piece| piece.probe(function))?)
    }
}

/// The map from addresses in context memory to bus addresses.
#[derive(Default)]
pub(crate) struct Icm {
    /// Zero until `SET_ICM_SIZE`.
    pub(crate) size: u64,
    pub(crate) auxiliary: Area,
    /// How many pages that must have, if the card has a figure for it.
    pub(crate) auxiliary_figure: Option<u16>,
    pieces: BTreeMap<u64, Piece>,
    /// The card's own memory, which takes the place of lent pieces up to `size`.
    pub(crate) attached: Option<Attached>,
    /// Where a piece may be mapped again, as Linux does with a page of doorbell records.
    pub(crate) replaceable: Range<u64>,
    /// What has gone with a table that is shorter than the chunk which Linux unmaps for it
    /// (`mthca_free_icm_table`). Linux later unmaps that again.
    swept: Range<u64>,
}

impl Icm {
    /// A real card takes 2 MiB for each GiB. This one takes a page, so that it fits a small board.
    pub(crate) fn auxiliary_pages(&self) -> u64 {
        self.auxiliary_figure.map_or(1 + (self.size >> 30), u64::from)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.pieces.is_empty()
    }

    /// The bus address of a byte, and how many follow it in the same piece.
    #[inline]
    fn locate(&self, address: u64) -> Option<(u64, u64)> {
        let (start, piece) = self.pieces.range(..=address).next_back()?;
        let offset = address - start;
        (offset < piece.size).then(|| (piece.bus + offset, piece.size - offset))
    }

    pub(crate) fn covers(&self, mut range: Range<u64>) -> bool {
        if let Some(memory) = &self.attached {
            return memory.start <= range.start && range.end <= self.size;
        }
        while !range.is_empty() {
            let Some((_, room)) = self.locate(range.start) else { return false };
            range.start += room;
        }
        true
    }

    fn touches(&self, range: &Range<u64>) -> bool {
        self.locate(range.start).is_some() || self.pieces.range(range.clone()).next().is_some()
    }

    /// Makes `address` the start of a piece, if it lies inside one.
    fn split(&mut self, address: u64) {
        if let Some((bus, size)) = self.locate(address)
            && let Some((start, piece)) = self.pieces.range_mut(..=address).next_back()
        {
            piece.size = address - start;
            self.pieces.insert(address, Piece { bus, size });
        }
    }
}

impl Chip {
    pub(crate) fn map_icm(&mut self, call: &mut Call) -> Outcome {
        let (have, need) = (self.icm.auxiliary.pages(), self.icm.auxiliary_pages());
        require!(self, self.icm.size != 0, CommandOrder, "MAP_ICM before SET_ICM_SIZE");
        require!(
            self,
            have >= need,
            FirmwareMemory,
            "MAP_ICM with {have} of {need} auxiliary pages"
        );
        has_room(self.icm.pieces.len(), MAX_PIECES)?;
        for (address, piece) in records(&mut self.function, call)? {
            let range = address..address.saturating_add(piece.size);
            let aligned = address.is_multiple_of(1 << ICM_PAGE_SHIFT);
            require!(self, aligned, Misaligned, "MAP_ICM at {address:#x}");
            let inside = range.end <= self.icm.size + OVERHANG;
            require!(self, inside, IcmLayout, "{range:#x?} lies past SET_ICM_SIZE");
            let again = self.icm.replaceable.contains(&address)
                && self.icm.pieces.get(&address).is_some_and(|old| old.size == piece.size);
            require!(
                self,
                again || !self.icm.touches(&range),
                IcmLayout,
                "{address:#x} is mapped already"
            );
            self.icm.pieces.insert(address, piece);
        }
        Ok(())
    }

    /// The range that an `UNMAP_ICM` names. Some of it, though not all, must be mapped.
    pub(crate) fn unmap_range(&mut self, call: &Call) -> Outcome<Range<u64>> {
        let (start, size) = (call.input, u64::from(call.modifier) << ICM_PAGE_SHIFT);
        let range = start..start.saturating_add(size);
        require!(
            self,
            start.is_multiple_of(1 << ICM_PAGE_SHIFT),
            Misaligned,
            "UNMAP_ICM at {start:#x}"
        );
        let mapped =
            !range.is_empty() && (self.icm.touches(&range) || self.icm.swept.contains(&start));
        require!(self, mapped, IcmUnmapped, "UNMAP_ICM of {size} bytes at {start:#x}");
        if self.icm.touches(&range) && !self.icm.covers(range.clone()) {
            let swept = if self.icm.swept.is_empty() { &range } else { &self.icm.swept };
            self.icm.swept = swept.start.min(range.start)..swept.end.max(range.end);
        }
        Ok(range)
    }

    pub(crate) fn unmap_icm(&mut self, range: Range<u64>) -> Outcome {
        has_room(self.icm.pieces.len(), 2 * MAX_PIECES)?;
        self.icm.split(range.start);
        self.icm.split(range.end);
        let pieces: Vec<_> = self.icm.pieces.extract_if(range, |_, _| true).collect();
        Ok(pieces.iter().try_for_each(|(_, piece)| piece.probe(&mut self.function))?)
    }

    /// The bus address of an entry in context memory. Entries never straddle a page.
    #[inline]
    pub(crate) fn bus_address(&mut self, address: u64, length: usize) -> Result<u64, Rule> {
        match self.icm.locate(address) {
            Some((bus, room)) if length as u64 <= room => Ok(bus),
            _ => Err(violation!(self, IcmUnmapped, "{length} bytes at {address:#x}")),
        }
    }

    /// The card's own memory, if it has any. An entry must lie inside it.
    fn attached(&mut self, address: u64, length: usize) -> Result<Option<&mut Attached>, Rule> {
        let inside = self.icm.attached.is_none()
            || self.icm.covers(address..address.saturating_add(length as u64));
        require!(self, inside, IcmLayout, "{length} bytes at {address:#x} are not the card's");
        Ok(self.icm.attached.as_mut())
    }

    pub(crate) fn read_icm(&mut self, address: u64, into: &mut [u8]) -> Result<(), Rule> {
        if let Some(memory) = self.attached(address, into.len())? {
            memory.read(address, into);
            return Ok(());
        }
        let bus = self.bus_address(address, into.len())?;
        self.function.read(bus, into)
    }

    pub(crate) fn load_icm<L: Layout>(&mut self, address: u64) -> Result<L, Rule> {
        let mut value = L::ZERO;
        self.read_icm(address, value.as_mut())?;
        Ok(value)
    }

    pub(crate) fn store_icm(&mut self, address: u64, bytes: impl AsRef<[u8]>) -> Result<(), Rule> {
        let bytes = bytes.as_ref();
        if let Some(memory) = self.attached(address, bytes.len())? {
            memory.write(address, bytes);
            return Ok(());
        }
        let bus = self.bus_address(address, bytes.len())?;
        self.function.write(bus, bytes)
    }
}

/// An array of equal entries in context memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Table {
    pub(crate) name: &'static str,
    pub(crate) base: u64,
    pub(crate) entry: u64,
    pub(crate) count: u32,
    /// The firmware keeps this many entries, from the first.
    pub(crate) reserved: u32,
}

impl Table {
    pub(crate) fn address(&self, index: u32) -> u64 {
        self.base.saturating_add(u64::from(index) * self.entry)
    }

    /// An object's place. The bits of its number above that tell reuses of the place apart.
    #[inline]
    pub(crate) fn index(&self, number: u32) -> u32 {
        number & (self.count - 1)
    }

    pub(crate) fn range(&self) -> Range<u64> {
        self.base..self.address(self.count)
    }

    /// The entries that have a byte in `range`.
    pub(crate) fn indices(&self, range: &Range<u64>) -> Range<u32> {
        let offset = |address: u64| address.clamp(self.base, self.range().end) - self.base;
        (offset(range.start) / self.entry) as u32..offset(range.end).div_ceil(self.entry) as u32
    }

    /// Checks that an entry is the driver's to use, and is mapped.
    pub(crate) fn claim(&self, chip: &mut Chip, index: u32) -> Result<(), Rule> {
        let Self { name, reserved, count, .. } = *self;
        let valid = (reserved..count).contains(&index);
        require!(chip, valid, BadNumber, "{name} entry {index} is outside {reserved}..{count}");
        let mapped = chip.icm.covers(self.address(index)..self.address(index + 1));
        require!(chip, mapped, IcmUnmapped, "{name} entry {index}");
        Ok(())
    }

    /// Checks, at `INIT_HCA`, where the table lies and that its reserved entries are mapped.
    pub(crate) fn check(&self, chip: &mut Chip, others: &[Self]) -> Result<(), Rule> {
        let (name, range) = (self.name, self.range());
        let aligned = self.base.is_multiple_of((range.end - range.start).max(1));
        require!(
            chip,
            range.end <= chip.icm.size,
            IcmLayout,
            "the {name} table ends past context memory"
        );
        require!(chip, aligned, Misaligned, "the {name} table at {:#x}", self.base);
        for other in others {
            let apart = range.end <= other.base || other.range().end <= range.start;
            require!(chip, apart, IcmLayout, "the {name} and {} tables overlap", other.name);
        }
        let (count, reserved) = (self.count, self.reserved);
        require!(
            chip,
            reserved <= count,
            BadParameter,
            "{count} {name} entries, of which {reserved} are reserved"
        );
        let mapped = chip.icm.covers(self.base..self.address(reserved));
        require!(chip, mapped, IcmUnmapped, "the {reserved} reserved {name} entries");
        Ok(())
    }
}
