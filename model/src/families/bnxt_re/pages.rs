//! Memory that the card reaches through a page list. The list is read at each use.

use core::ops::Range;

use super::layout::{PageEntry, PageSize};
use crate::Rule;
use crate::function::{Function, require, violation};

/// No page is smaller, and a page list's entries count in these.
pub(super) const MIN_SHIFT: u8 = 12;
const MAX_SHIFT: u8 = 30;
const MAX_LEVELS: u8 = 2;
/// A page that holds half of all addresses.
const UNPAGED_SHIFT: u8 = 63;

/// Where a driver says that some paged memory is.
#[derive(Clone, Copy)]
pub(super) struct Description {
    pub(super) address: u64,
    pub(super) levels: u8,
    pub(super) shift: u8,
    pub(super) list_shift: u8,
}

impl Description {
    /// For a ring or a table, whose list has pages of the same size.
    pub(super) fn coded(address: u64, levels: u8, size: PageSize) -> Self {
        let shift = size.shift().unwrap_or(0);
        Self { address, levels, shift, list_shift: shift }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Pages {
    place: Description,
    /// The lists of Ethernet rings have no valid bits.
    marked: bool,
    /// The last page that was looked up, and its address.
    cached: Option<(u64, u64)>,
}

impl Pages {
    pub(super) fn contiguous(address: u64) -> Self {
        let place = Description { address, levels: 0, shift: UNPAGED_SHIFT, list_shift: 0 };
        Self { place, marked: false, cached: None }
    }

    /// Memory of `length` bytes, whose list has valid bits.
    pub(super) fn new(
        function: &mut Function,
        place: Description,
        length: u64,
    ) -> Result<Self, Rule> {
        let Description { address, levels, shift, list_shift } = place;
        let known = [shift, list_shift].iter().all(|shift| (MIN_SHIFT..=MAX_SHIFT).contains(shift));
        require!(
            function,
            known && levels <= MAX_LEVELS,
            BadParameter,
            "{levels} levels of pages of 2^{shift} bytes, listed in pages of 2^{list_shift}"
        );
        let (size, alignment) = (1 << shift, 1 << if levels == 0 { shift } else { MIN_SHIFT });
        require!(function, address.is_multiple_of(alignment), Misaligned, "pages at {address:#x}");
        let listed = levels > 0 || length <= size;
        require!(function, listed, PageAbsent, "{length} bytes in one page of {size}");
        Ok(Self { place, marked: true, cached: None })
    }

    pub(super) fn unmarked(self) -> Self {
        Self { marked: false, ..self }
    }

    /// A RoCE ring. The card finds its end by the marks on the last two entries of its list, which
    /// Linux may have rounded up to twice the size.
    pub(super) fn ring(
        function: &mut Function,
        place: Description,
        length: u64,
    ) -> Result<Self, Rule> {
        let pages = Self::new(function, place, length)?;
        if place.levels == 0 {
            return Ok(pages);
        }
        let (needed, mut announced) = (length.div_ceil(1 << place.shift), true);
        for page in 0..2 * needed + 2 {
            let entry = pages.entry(function, page)?;
            if entry.get(PageEntry::LAST) {
                let whole = page + 1 >= needed;
                require!(function, whole, PageAbsent, "a ring of {needed} pages ends at {page}");
                require!(function, announced, BadParameter, "a ring has no next-to-last page");
                return Ok(pages);
            }
            announced = entry.get(PageEntry::NEXT_TO_LAST);
        }
        Err(violation!(function, BadParameter, "a ring of {needed} pages has no last page"))
    }

    fn entry(&self, function: &mut Function, page: u64) -> Result<PageEntry, Rule> {
        let mut load = |list: u64, index: u64| {
            let at = list.wrapping_add(index.wrapping_mul(PageEntry::SIZE as u64));
            let entry: PageEntry = function.load(at)?;
            let present = entry.get(PageEntry::VALID) || !self.marked;
            require!(function, present, PageAbsent, "page {page}, listed at {at:#x}");
            Ok(entry)
        };
        if self.place.levels == 1 {
            return load(self.place.address, page);
        }
        let per_list = (1 << self.place.list_shift) / PageEntry::SIZE as u64;
        let list = load(self.place.address, page / per_list)?;
        load(list.get(PageEntry::FRAME) << MIN_SHIFT, page % per_list)
    }

    /// The bus address of the byte at `offset`. The rest of its page follows it.
    #[inline]
    pub(super) fn locate(&mut self, function: &mut Function, offset: u64) -> Result<u64, Rule> {
        if self.place.levels == 0 {
            return Ok(self.place.address.wrapping_add(offset));
        }
        let (page, size) = (offset >> self.place.shift, 1 << self.place.shift);
        let bus = match self.cached {
            Some((cached, bus)) if cached == page => bus,
            _ => self.entry(function, page)?.get(PageEntry::FRAME) << MIN_SHIFT,
        };
        require!(function, bus.is_multiple_of(size), Misaligned, "a page of {size} at {bus:#x}");
        self.cached = Some((page, bus));
        Ok(bus | offset & (size - 1))
    }

    /// Gives `visit` the bus address of each piece of `length` bytes from `offset`, and its place
    /// among them.
    #[inline]
    pub(super) fn walk(
        &mut self,
        function: &mut Function,
        offset: u64,
        length: usize,
        mut visit: impl FnMut(&mut Function, u64, Range<usize>) -> Result<(), Rule>,
    ) -> Result<(), Rule> {
        let (size, mut done) = (1 << self.place.shift, 0);
        while done < length {
            let at = offset.wrapping_add(done as u64);
            let piece = (size - (at & (size - 1))).min((length - done) as u64) as usize;
            let bus = self.locate(function, at)?;
            visit(function, bus, done..done + piece)?;
            done += piece;
        }
        Ok(())
    }
}
