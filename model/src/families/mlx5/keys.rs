//! Memory keys, and the accesses that they allow.

use alloc::vec::Vec;
use core::ops::Range;

use bareverbs::Qpn;

use super::command::Call;
use super::layout::{ANY_QP, CreateKey, DataSegment, KeyContext, KeyMode, PAGE_LIST, PAGE_SHIFT};
use super::pages::KEY_BYTES;
use super::{Chip, Outcome, Refusal};
use crate::Rule;
use crate::function::table::Table;
use crate::function::{Function, require};
use crate::transport::{Access, MemoryFault, Sge};

/// The low bits of a listed page, which say that it may be read and written.
const PRESENT: u64 = 3;
/// The most words that all lists hold together. It bounds what UMRs can make us store.
const MAX_LISTED: usize = 1 << 25;

pub(super) struct Key {
    pub(super) context: KeyContext,
    /// As much of its list as has been written: a word for each page, or two for each other key.
    pub(super) list: Vec<u64>,
    /// What it takes of the firmware's memory.
    bytes: u64,
}

pub(super) struct Keys {
    pub(super) table: Table<Key>,
    /// The words in all their lists.
    listed: usize,
}

/// Who asks for an access.
#[derive(Clone, Copy)]
pub(super) struct Asker {
    pub(super) pd: u32,
    pub(super) qpn: Qpn,
}

/// What is done with each contiguous piece of an access: it gets the bus address, and the piece's
/// place among the bytes.
pub(super) type Piece<'a> = &'a mut dyn FnMut(&mut Function, u64, Range<usize>) -> Result<(), Rule>;

impl Key {
    /// Whether it is the key with that low byte, and `asker` may use it.
    #[inline]
    pub(super) fn serves(&self, key: u32, asker: Asker) -> bool {
        let context = &self.context;
        !context.get(KeyContext::FREE)
            && context.get(KeyContext::VARIANT) == key as u8
            && context.get(KeyContext::PD) == asker.pd
            && [ANY_QP, asker.qpn].contains(&context.get(KeyContext::QPN))
    }

    /// How far into the key a range starts, if the access is allowed.
    #[inline]
    fn admit(&self, asker: Asker, range: Sge, access: Access) -> Option<u64> {
        use KeyContext as K;
        let right = match access {
            Access::LocalRead => K::LOCAL_READ,
            Access::LocalWrite => K::LOCAL_WRITE,
            Access::RemoteRead => K::REMOTE_READ,
            Access::RemoteWrite => K::REMOTE_WRITE,
            Access::RemoteAtomic => K::REMOTE_ATOMIC,
        };
        let offset = range.address.checked_sub(self.context.get(K::START))?;
        let end = offset.checked_add(range.length.into())?;
        let is_inside = end <= self.context.get(K::LENGTH) || self.context.get(K::WHOLE_SPACE);
        (is_inside && self.context.get(right) && self.serves(range.key, asker)).then_some(offset)
    }

    /// Visits the pages that hold the bytes `place`, which start at `offset` in the key.
    #[inline]
    fn walk_pages(
        &self,
        function: &mut Function,
        offset: u64,
        mut place: Range<usize>,
        piece: Piece<'_>,
    ) -> Result<(), Rule> {
        let shift = self.context.get(KeyContext::PAGE_SHIFT);
        let within = (1u64 << shift) - 1;
        let mut at = offset.wrapping_add(self.context.get(KeyContext::START) & within);
        while !place.is_empty() {
            let page = usize::try_from(at >> shift)
                .ok()
                .and_then(|it| self.list.get(it))
                .copied()
                .unwrap_or(0);
            require!(function, page & PRESENT != 0, PageAbsent, "page {} of a key", at >> shift);
            let size = (within - (at & within)).saturating_add(1).min(place.len() as u64);
            piece(
                function,
                page & !within | at & within,
                place.start..place.start + size as usize,
            )?;
            (at, place.start) = (at.wrapping_add(size), place.start + size as usize);
        }
        Ok(())
    }

    /// The ranges of other keys that it lies on.
    fn ranges(&self) -> impl Iterator<Item = Sge> {
        self.list.as_chunks().0.iter().map(|&[first, address]| {
            let segment = DataSegment((u128::from(first) << u64::BITS).to_be_bytes());
            Sge {
                address,
                length: segment.get(DataSegment::BYTE_COUNT),
                key: segment.get(DataSegment::LKEY).0,
            }
        })
    }
}

impl Keys {
    pub(super) fn new(numbers: Range<u32>) -> Self {
        Self { table: Table::new("key index", numbers), listed: 0 }
    }

    /// Checks an access, and hands its pieces to `piece` if there is one.
    #[inline]
    pub(super) fn reach(
        &self,
        function: &mut Function,
        asker: Asker,
        range: Sge,
        access: Access,
        mut piece: Option<Piece<'_>>,
    ) -> Result<(), MemoryFault> {
        let (key, mut offset) = self.admit(asker, range, access)?;
        if key.context.get(KeyContext::MODE) != KeyMode::KEYS {
            return reach_pages(function, (key, offset), 0..range.length as usize, piece);
        }
        let reads = matches!(access, Access::LocalRead | Access::RemoteRead);
        let (access, mut done) = (if reads { Access::LocalRead } else { Access::LocalWrite }, 0);
        for under in key.ranges() {
            let length = u64::from(under.length)
                .saturating_sub(offset)
                .min((range.length - done).into()) as u32;
            if length != 0 {
                let part = Sge { address: under.address.wrapping_add(offset), length, ..under };
                let place = done as usize..(done + length) as usize;
                let piece = piece.as_mut().map(|piece| &mut **piece as Piece<'_>);
                reach_pages(function, self.admit(asker, part, access)?, place, piece)?;
            }
            (offset, done) = (offset.saturating_sub(under.length.into()), done + length);
        }
        if done == range.length { Ok(()) } else { Err(MemoryFault) }
    }

    #[inline]
    fn admit(&self, asker: Asker, range: Sge, access: Access) -> Result<(&Key, u64), MemoryFault> {
        let key = self.table.peek(range.key >> u8::BITS).ok_or(MemoryFault)?;
        Ok((key, key.admit(asker, range, access).ok_or(MemoryFault)?))
    }

    pub(super) fn read(
        &self,
        function: &mut Function,
        asker: Asker,
        (key, address): (u32, u64),
        access: Access,
        into: &mut [u8],
    ) -> Result<(), MemoryFault> {
        let range = Sge { address, length: into.len() as u32, key };
        self.reach(
            function,
            asker,
            range,
            access,
            Some(&mut |it, bus, place| it.read(bus, &mut into[place])),
        )
    }

    pub(super) fn write(
        &self,
        function: &mut Function,
        asker: Asker,
        (key, address): (u32, u64),
        access: Access,
        from: &[u8],
    ) -> Result<(), MemoryFault> {
        let range = Sge { address, length: from.len() as u32, key };
        self.reach(
            function,
            asker,
            range,
            access,
            Some(&mut |it, bus, place| it.write(bus, &from[place])),
        )
    }

    /// Writes part of a key's list, from its word `first` on, if the key has room for that.
    pub(super) fn load(&mut self, index: u32, first: usize, words: &[[u8; 8]]) -> Option<()> {
        let (key, end) = (self.table.get(index)?, first.checked_add(words.len())?);
        let more = end.saturating_sub(key.list.len());
        let room = u64::from(key.context.get(KeyContext::LIST_UNITS)).next_multiple_of(4) * 2;
        (end as u64 <= room && more <= MAX_LISTED.saturating_sub(self.listed)).then_some(())?;
        key.list.resize(key.list.len() + more, 0);
        self.listed += more;
        key.list[first..end]
            .iter_mut()
            .zip(words)
            .for_each(|(to, from)| *to = u64::from_be_bytes(*from));
        Some(())
    }
}

/// The same for a key that lies on no other.
#[inline]
fn reach_pages(
    function: &mut Function,
    (key, offset): (&Key, u64),
    place: Range<usize>,
    piece: Option<Piece<'_>>,
) -> Result<(), MemoryFault> {
    let moved = match (key.context.get(KeyContext::MODE), piece) {
        (KeyMode::PAGES | KeyMode::PHYSICAL, None) => Ok(()),
        (KeyMode::PAGES, Some(piece)) => key.walk_pages(function, offset, place, piece),
        (KeyMode::PHYSICAL, Some(piece)) => {
            piece(function, key.context.get(KeyContext::START) + offset, place)
        }
        _ => return Err(MemoryFault),
    };
    moved.or(Err(MemoryFault))
}

impl Chip {
    pub(super) fn create_key(&mut self, call: &mut Call) -> Outcome {
        use KeyContext as K;
        let function = &mut self.function;
        let command: CreateKey = call.load(function)?;
        let (context, words) =
            (command.get(CreateKey::CONTEXT), 2 * u64::from(command.get(CreateKey::LIST_UNITS)));
        let (mode, shift) = (context.get(K::MODE), context.get(K::PAGE_SHIFT));
        mode.name().ok_or(Refusal::Status(super::Status::BAD_PARAMETER))?;
        let is_listed = words <= call.list(PAGE_LIST).len() as u64
            && words <= 2 * u64::from(context.get(K::LIST_UNITS));
        require!(
            function,
            is_listed,
            BadParameter,
            "a key's list of {words} words is cut short, or has no room"
        );
        let mut list: Vec<u64> = call.list(PAGE_LIST).take(words as usize).collect();
        if !context.get(K::FREE) {
            self.objects.pds.named(function, context.get(K::PD))?;
        }
        if mode == KeyMode::PAGES && !context.get(K::FREE) {
            require!(
                function,
                u32::from(shift) >= PAGE_SHIFT,
                BadParameter,
                "pages of 2^{shift} bytes"
            );
            let bytes = context.get(K::LENGTH).saturating_add(context.get(K::START) % (1 << shift));
            let (needed, given) = (
                bytes.div_ceil(1 << shift),
                if command.get(CreateKey::PAGE_RIGHTS) { 0 } else { PRESENT },
            );
            require!(
                function,
                needed <= words,
                PageAbsent,
                "a key lists {words} of {needed} pages"
            );
            for page in &mut list[..needed as usize] {
                require!(
                    function,
                    (*page & !PRESENT).is_multiple_of(1 << shift),
                    Misaligned,
                    "a page of 2^{shift} bytes at {page:#x}"
                );
                *page |= given;
            }
        }
        let bytes = KEY_BYTES + words * size_of::<u64>() as u64;
        self.objects.keys.table.vacancy()?;
        self.reserve(bytes)?;
        self.objects.keys.listed += list.len();
        call.created(self.objects.keys.table.insert(Key { context, list, bytes })?)
    }

    pub(super) fn query_key(&mut self, call: &mut Call) -> Outcome {
        let key = self.objects.keys.table.named(&mut self.function, call.number)?;
        call.reply(CreateKey::ZERO.with(CreateKey::CONTEXT, key.context))
    }

    pub(super) fn destroy_key(&mut self, call: &Call) -> Outcome {
        let key = self.objects.keys.table.remove(&mut self.function, call.number)?;
        self.objects.keys.listed -= key.list.len();
        self.pages.release(key.bytes);
        Ok(())
    }
}
