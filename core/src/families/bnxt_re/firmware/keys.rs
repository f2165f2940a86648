//! Protection domains, memory regions, windows and address handles.

use super::card::{Card, State};
use super::commands::naming;
use super::pages::{PAGE_SHIFT, PageList, Use};
use crate::backend::{
    AnyMr, Id, Keys, Lock, MrObject, MrSpec, NewAddress, NewMr, NewWindow, Object, Owned,
};
use crate::driver::numbers::Numbers;
use crate::driver::pages::{Pages, Pinned};
use crate::families::bnxt_re::layout::{
    AllocateKey, CreateAh, DeallocateKey, KeyKind, Opcode, RegionAccess, RegisterRegion,
};
use crate::families::bnxt_re::queues::address_vector;
use crate::{Error, Lkey, Path, Result, Rkey, WindowKind};

/// The largest pages that a region can have.
const LARGEST_SHIFT: u32 = 30;

/// One of the profile's share of something, given back on drop. A protection domain is nothing more.
pub struct Number {
    card: &'static Card,
    of: fn(&mut State) -> &mut Numbers,
    index: u32,
}

impl Number {
    pub fn take(card: &'static Card, of: fn(&mut State) -> &mut Numbers) -> Result<Self> {
        card.function.running()?;
        let index = of(&mut card.state()).take()?;
        Ok(Self { card, of, index })
    }
}

impl Drop for Number {
    fn drop(&mut self) {
        (self.of)(&mut self.card.state()).give(self.index);
    }
}

impl Object for Number {
    fn id(&self) -> Id {
        Id { number: self.index, handle: 0 }
    }

    fn destroy(&self) -> Result<()> {
        Ok(())
    }
}

/// A window, or a region with its memory.
pub struct Key {
    key: u32,
    kind: KeyKind,
    memory: Lock<Option<(PageList, Option<Pinned>)>>,
    share: Number,
}

impl Key {
    fn allocate(card: &'static Card, pd: Id, kind: KeyKind) -> Result<Owned<Self>> {
        let share = Number::take(card, |state| &mut state.keys)?;
        let command = AllocateKey::ZERO
            .with(AllocateKey::PD, pd.number)
            .with(AllocateKey::KIND, kind)
            .with(AllocateKey::DRIVER_OWNS_TAG, kind == KeyKind::WINDOW_2B);
        let key = {
            let State { commands, keys, quarantine, .. } = &mut **card.state();
            quarantine.allocate(commands, command, keys.taken())?
        };
        card.own(Self { key, kind, memory: Lock::new(None), share })
    }
}

impl Object for Key {
    fn id(&self) -> Id {
        Id { number: self.key, handle: 0 }
    }

    fn destroy(&self) -> Result<()> {
        let card = self.share.card;
        let command = DeallocateKey::ZERO
            .with(DeallocateKey::KIND, self.kind)
            .with(DeallocateKey::KEY, self.key);
        let outcome = {
            let State { commands, quarantine, .. } = &mut **card.state();
            let outcome = commands.take_back(Opcode::DEALLOCATE_KEY, command);
            outcome.inspect(|()| quarantine.hold_freed(commands))
        };
        // The caller may free the memory as soon as the card has let go, so it is unpinned now.
        if matches!(outcome, Ok(()) | Err(Error::DeviceGone)) {
            *self.memory.lock(card.function.clock()) = None;
        }
        outcome
    }
}

impl MrObject for Key {}

/// # Safety
///
/// The memory stays valid until the region is destroyed.
pub unsafe fn register(card: &'static Card, spec: &MrSpec) -> Result<NewMr> {
    let dma = card.function.dma();
    let list = |pages: &Pages<'_>| {
        let pages = pages.at_most(LARGEST_SHIFT);
        Ok((PageList::new(dma, &pages, Use::Region)?, pages.shift))
    };
    // SAFETY: the caller's duty is the same.
    let ((list, shift), pinned) = unsafe { Pages::of_region(dma.source, spec, list) }?;
    let region = Key::allocate(card, spec.pd, KeyKind::REGION)?;
    let command = RegisterRegion::ZERO
        .with(RegisterRegion::KEY, region.key)
        .with(RegisterRegion::ACCESS, RegionAccess::of(spec.access))
        .with(RegisterRegion::START, spec.address)
        .with(RegisterRegion::LENGTH, spec.len as u64)
        .with(RegisterRegion::PAGE_SHIFT, shift as u8)
        .with(RegisterRegion::LIST_PAGE_SHIFT, PAGE_SHIFT as u8)
        .with(RegisterRegion::LEVELS, list.levels)
        .with(RegisterRegion::ADDRESS, list.address);
    card.state().commands.run(Opcode::REGISTER_MR, command)?;
    *region.memory.lock(card.function.clock()) = Some((list, pinned));
    let keys = Keys { local: Lkey(region.key), remote: Rkey(region.key) };
    Ok(NewMr { object: AnyMr::BnxtRe(region), keys })
}

pub fn create_window(card: &'static Card, pd: Id, kind: WindowKind) -> Result<NewWindow> {
    let kind = if kind == WindowKind::Type1 { KeyKind::WINDOW_1 } else { KeyKind::WINDOW_2B };
    let window = Key::allocate(card, pd, kind)?;
    Ok(NewWindow { rkey: Rkey(window.key), object: window.into() })
}

struct Address {
    number: u32,
    share: Number,
}

pub fn create_address(card: &'static Card, pd: Id, path: &Path) -> Result<NewAddress> {
    let (way, share) = (card.way(path)?, Number::take(card, |state| &mut state.handles)?);
    let command = CreateAh::ZERO
        .with(CreateAh::PD, pd.number)
        .with(CreateAh::DGID, way.route.gid)
        .with(CreateAh::DMAC, way.mac)
        .with(CreateAh::NETWORK, way.network)
        .with(CreateAh::SGID_INDEX, way.source)
        .with(CreateAh::VLAN, u16::MAX)
        .with(CreateAh::HOP_LIMIT, way.route.hop_limit)
        .with(CreateAh::FLOW_LABEL, way.route.flow_label)
        .with(CreateAh::TRAFFIC_CLASS, way.route.traffic_class);
    let number = card.state().commands.run(Opcode::CREATE_AH, command)?;
    Ok(NewAddress {
        object: Some(card.own(Address { number, share })?.into()),
        vector: address_vector(number),
    })
}

impl Object for Address {
    fn id(&self) -> Id {
        Id { number: self.number, handle: 0 }
    }

    fn destroy(&self) -> Result<()> {
        self.share.card.state().commands.take_back(Opcode::DESTROY_AH, naming(self.number))
    }
}
