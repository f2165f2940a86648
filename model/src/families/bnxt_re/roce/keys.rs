//! Keys: regions, and the windows onto them.

use core::ops::Range;

use bareverbs::Qpn;

use super::qp::Qp;
use crate::Rule;
use crate::families::bnxt_re::backing_store::Kind;
use crate::families::bnxt_re::layout::*;
use crate::families::bnxt_re::pages::{Description, MIN_SHIFT, Pages};
use crate::families::bnxt_re::{Chip, Outcome, Refusal, limits};
use crate::function::table::Table;
use crate::function::{Function, require, violation};
use crate::transport::{self, Access, Status};

/// A key is its entry's index, and below that a tag.
const TAG_BITS: u32 = 8;
const WINDOWS: [KeyKind; 3] = [KeyKind::WINDOW_1, KeyKind::WINDOW_2A, KeyKind::WINDOW_2B];

/// The memory that a valid key names.
#[derive(Clone, Copy)]
struct Span {
    pages: Pages,
    /// Where `start` lies in the pages.
    offset: u64,
    start: u64,
    length: u64,
    access: RegionAccess,
}

impl Span {
    fn new(
        function: &mut Function,
        place: Description,
        (start, length): (u64, u64),
        access: RegionAccess,
    ) -> Result<Self, Rule> {
        if (place.address, place.levels, start, length) == (0, 0, 0, u64::MAX) {
            return Ok(Self { pages: Pages::contiguous(0), offset: 0, start, length, access });
        }
        let fits = length <= limits::MAX_REGION_SIZE && start.checked_add(length).is_some();
        require!(function, fits, BadParameter, "a region of {length} bytes at {start:#x}");
        let offset = start & !(u64::MAX << place.shift);
        let mut pages = Pages::new(function, place, offset + length)?;
        if let Some(last) = length.checked_sub(1) {
            pages.locate(function, offset + last)?;
        }
        let start = if access.get(RegionAccess::ZERO_BASED) { 0 } else { start };
        Ok(Self { pages, offset, start, length, access })
    }

    /// Where a range starts in the pages, if it lies inside.
    #[inline]
    fn offset_of(&self, address: u64, length: u64) -> Option<u64> {
        let inside = address.checked_sub(self.start)?;
        (length <= self.length.checked_sub(inside)?).then(|| self.offset.wrapping_add(inside))
    }
}

struct Entry {
    key: u32,
    allocation: AllocateKey,
    span: Option<Span>,
    /// For a bound window, its region's index and the queue pair that bound it.
    binding: Option<(u32, Qpn)>,
    /// For a region, how many windows are bound to it.
    windows: u32,
}

impl Entry {
    fn kind(&self) -> KeyKind {
        self.allocation.get(AllocateKey::KIND)
    }

    fn is_window(&self) -> bool {
        WINDOWS.contains(&self.kind())
    }

    fn is_in(&self, pd: u32) -> bool {
        self.allocation.get(AllocateKey::PD) == pd
    }

    /// A window of type 2 serves only the queue pair that bound it.
    fn serves(&self, qpn: Qpn) -> bool {
        self.kind() == KeyKind::WINDOW_1 || self.binding.is_none_or(|(_, owner)| owner == qpn)
    }
}

pub(super) struct Keys {
    entries: Table<Entry>,
    /// Each new key gets the next tag, so that an old key does not name a new region.
    tag: u8,
    /// What the reserved key names.
    bus: Pages,
}

impl Keys {
    pub(super) fn new(indices: Range<u32>) -> Self {
        Self { entries: Table::new("key index", indices), tag: 0, bus: Pages::contiguous(0) }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    fn find(&mut self, key: u32) -> Option<&mut Entry> {
        self.entries.get(key >> TAG_BITS).filter(|entry| entry.key == key)
    }

    /// The entry that a command names. Requests may have changed its tag.
    fn named(&mut self, function: &mut Function, key: u32) -> Result<&mut Entry, Rule> {
        let entry = self.entries.named(function, key >> TAG_BITS)?;
        let retagged = entry.is_window() || entry.allocation.get(AllocateKey::DRIVER_OWNS_TAG);
        require!(function, entry.key == key || retagged, ObjectState, "key {key:#x} is an old one");
        Ok(entry)
    }

    /// The pages behind an access that is allowed, and where it starts in them.
    #[inline]
    pub(super) fn resolve(
        &mut self,
        qp: &Qp,
        key: u32,
        (address, length): (u64, u64),
        access: Access,
    ) -> Option<(&mut Pages, u64)> {
        let is_local = matches!(access, Access::LocalRead | Access::LocalWrite);
        if key == RESERVED_LKEY.0 {
            let allowed = is_local && qp.creation.get(CreateQp::RESERVED_LKEY);
            return allowed.then_some((&mut self.bus, address));
        }
        let pd = if access == Access::LocalWrite { qp.receive_pds() } else { [qp.pd(); 2] };
        let entry = self.find(key).filter(|entry| pd.into_iter().any(|pd| entry.is_in(pd)))?;
        let usable = !entry.is_window() || !is_local && entry.serves(qp.qpn);
        let span = entry.span.as_mut().filter(|_| usable)?;
        let allowed = match access {
            Access::LocalRead => true,
            Access::LocalWrite => span.access.get(RegionAccess::LOCAL_WRITE),
            Access::RemoteRead => span.access.get(RegionAccess::REMOTE_READ),
            Access::RemoteWrite => span.access.get(RegionAccess::REMOTE_WRITE),
            Access::RemoteAtomic => span.access.get(RegionAccess::REMOTE_ATOMIC),
        };
        let offset = span.offset_of(address, length).filter(|_| allowed)?;
        Some((&mut span.pages, offset))
    }

    /// Where a shared receive queue has another domain than its queue pair, [`Self::resolve`] lets
    /// the card write to both. This keeps each request to its own.
    #[inline]
    pub(super) fn check_domain(
        &mut self,
        qp: &Qp,
        pd: u32,
        sges: &[transport::Sge],
    ) -> Option<Status> {
        let [own, shared] = qp.receive_pds();
        let foreign = own != shared
            && sges.iter().any(|sge| self.find(sge.key).is_some_and(|entry| !entry.is_in(pd)));
        foreign.then_some(Status::LocalProtection)
    }

    /// Takes an entry's memory away.
    fn clear(&mut self, index: u32) {
        let Some(entry) = self.entries.get(index) else { return };
        entry.span = None;
        if let Some(region) = entry.binding.take().and_then(|(index, _)| self.entries.get(index)) {
            region.windows -= 1;
        }
    }

    /// What a key was allocated with.
    pub(super) fn handle(&mut self, key: u32) -> u64 {
        self.find(key).map_or(0, |entry| entry.allocation.get(AllocateKey::HANDLE))
    }

    pub(super) fn invalidate(&mut self, qp: &Qp, key: u32) -> Option<()> {
        self.find(key).filter(|entry| {
            let may = entry.allocation.get(AllocateKey::DRIVER_OWNS_TAG) && entry.windows == 0;
            may && entry.kind() != KeyKind::WINDOW_1 && entry.is_in(qp.pd()) && entry.serves(qp.qpn)
        })?;
        self.clear(key >> TAG_BITS);
        Some(())
    }

    pub(super) fn fast_register(
        &mut self,
        function: &mut Function,
        qp: &Qp,
        wqe: FastRegisterWqe,
    ) -> Option<()> {
        use FastRegisterWqe as F;
        let entry = self.entries.get(wqe.get(F::KEY) >> TAG_BITS).filter(|entry| {
            let free = entry.kind() == KeyKind::PHYSICAL_REGION && entry.span.is_none();
            free && entry.allocation.get(AllocateKey::DRIVER_OWNS_TAG) && entry.is_in(qp.pd())
        })?;
        let place = Description {
            address: wqe.get(F::ADDRESS),
            levels: wqe.get(F::LEVELS),
            shift: MIN_SHIFT + wqe.get(F::PAGE_SHIFT),
            list_shift: MIN_SHIFT + wqe.get(F::LIST_PAGE_SHIFT),
        };
        let access = wqe.get(F::ACCESS).with(RegionAccess::ZERO_BASED, wqe.get(F::ZERO_BASED));
        let span =
            Span::new(function, place, (wqe.get(F::START), wqe.get(F::LENGTH)), access).ok()?;
        (entry.key, entry.span) = (wqe.get(F::KEY), Some(span));
        Some(())
    }

    pub(super) fn bind(&mut self, qp: &Qp, wqe: BindWqe) -> Option<()> {
        use {BindWqe as B, RegionAccess as A};
        let (key, region_key, type_2) =
            (wqe.get(B::KEY).0, wqe.get(B::REGION).0, wqe.get(B::TYPE_2));
        self.entries.get(key >> TAG_BITS).filter(|window| {
            let free = window.kind() == KeyKind::WINDOW_1 || window.span.is_none();
            let of_type = (window.kind() != KeyKind::WINDOW_1) == type_2;
            window.is_window() && of_type && free && window.is_in(qp.pd())
        })?;
        let (start, length, access) = (wqe.get(B::START), wqe.get(B::LENGTH), wqe.get(B::ACCESS));
        // A window of type 1 is unbound by binding it to nothing.
        let mut shown = None;
        if length > 0 || type_2 {
            let region = self.find(region_key).filter(|it| !it.is_window() && it.is_in(qp.pd()))?;
            let changes = access.get(A::REMOTE_WRITE) || access.get(A::REMOTE_ATOMIC);
            let whole = region.span.filter(|span| {
                span.access.get(A::BIND) && (span.access.get(A::LOCAL_WRITE) || !changes)
            })?;
            let offset = whole.offset_of(start, length)?;
            let start = if wqe.get(B::ZERO_BASED) { 0 } else { start };
            shown = Some(Span { pages: whole.pages, offset, start, length, access });
            region.windows += 1;
        }
        self.clear(key >> TAG_BITS);
        let window = self.entries.get(key >> TAG_BITS)?;
        window.binding = shown.map(|_| (region_key >> TAG_BITS, qp.qpn));
        (window.key, window.span) = (key, shown);
        Some(())
    }
}

impl Chip {
    pub(super) fn allocate_key(&mut self, allocation: AllocateKey) -> Outcome<u32> {
        self.check_pd(allocation.get(AllocateKey::PD))?;
        let (function, keys) = (&mut self.function, &mut self.state.roce.keys);
        let kind = allocation.get(AllocateKey::KIND);
        require!(function, kind.name().is_some(), BadParameter, "a key of {kind:?}");
        let index = keys.entries.vacancy()?;
        self.state.store.claim(function, Kind::Region, index)?;
        // No key is zero.
        keys.tag = keys.tag.checked_add(1).unwrap_or(1);
        let key = index << TAG_BITS | u32::from(keys.tag);
        keys.entries.insert(Entry { key, allocation, span: None, binding: None, windows: 0 })?;
        Ok(key)
    }

    pub(super) fn deallocate_key(&mut self, command: DeallocateKey) -> Outcome<u32> {
        let (key, kind) = (command.get(DeallocateKey::KEY), command.get(DeallocateKey::KIND));
        let own = self.state.roce.keys.named(&mut self.function, key)?.kind();
        require!(self.function, own == kind, BadParameter, "key {key:#x} is {own:?}, not {kind:?}");
        self.deregister_region(key)?;
        self.state.roce.keys.entries.remove(&mut self.function, key >> TAG_BITS)?;
        self.state.store.release(&mut self.function, Kind::Region, key >> TAG_BITS);
        Ok(key)
    }

    pub(super) fn register_region(&mut self, command: RegisterRegion) -> Outcome<u32> {
        use {RegionAccess as A, RegisterRegion as R};
        let (function, key, access) =
            (&mut self.function, command.get(R::KEY), command.get(R::ACCESS));
        if command.get(R::ALLOCATE) {
            return Err(violation!(function, BadParameter, "REGISTER_MR does not allocate").into());
        }
        let entry = self.state.roce.keys.named(function, key)?;
        let free = !entry.is_window() && entry.span.is_none();
        require!(function, free, ObjectState, "key {key:#x} is a window, or has its memory");
        let changes = access.get(A::REMOTE_WRITE) || access.get(A::REMOTE_ATOMIC);
        let sound = access.get(A::LOCAL_WRITE) || !changes;
        require!(function, sound, BadParameter, "a region that only a peer may write");
        let place = Description {
            address: command.get(R::ADDRESS),
            levels: command.get(R::LEVELS),
            shift: command.get(R::PAGE_SHIFT),
            list_shift: command.get(R::LIST_PAGE_SHIFT),
        };
        let range = (command.get(R::START), command.get(R::LENGTH));
        entry.span = Some(Span::new(function, place, range, access)?);
        Ok(key)
    }

    pub(super) fn deregister_region(&mut self, key: u32) -> Outcome {
        let keys = &mut self.state.roce.keys;
        if keys.named(&mut self.function, key)?.windows > 0 {
            return Err(Refusal::Failed);
        }
        keys.clear(key >> TAG_BITS);
        Ok(())
    }
}
