//! Memory regions and windows.

use super::card::{Card, Listed, Number};
use super::plan::Kind;
use crate::backend::{Id, Keys, Lock, MrObject, MrSpec, NewMr, NewWindow, Object};
use crate::driver::pages::{Pages, Pinned};
use crate::mellanox::commands::Commands;
use crate::mellanox::pages::PageList;
use crate::mlx4::layout::{KEY_ROTATION, Mpt, MptStatus, NO_OUTPUT, Opcode, Status};
use crate::{Access, Error, Lkey, Result, Rkey, WindowKind};

/// The [`Mpt::INVALIDATE`] that allows both kinds.
const INVALIDATE_ANY: u8 = 3;

/// The keys of the entry whose [`Mpt::KEY`] is `key`.
pub fn keys(key: u32) -> Keys {
    let key = key.rotate_left(KEY_ROTATION);
    Keys { local: Lkey(key), remote: Rkey(key) }
}

/// The entry of a region of `len` bytes at `start`.
pub fn region(key: u32, pd: u32, (start, len): (u64, u64), access: Access, list: &PageList) -> Mpt {
    Mpt::ZERO
        .with(Mpt::STATUS, MptStatus::SOFTWARE)
        .with(Mpt::MEMORY_IO, true)
        .with(Mpt::REGION, true)
        .with(Mpt::LOCAL_READ, true)
        .with(Mpt::LOCAL_WRITE, access.contains(Access::LOCAL_WRITE))
        .with(Mpt::REMOTE_READ, access.contains(Access::REMOTE_READ))
        .with(Mpt::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE))
        .with(Mpt::REMOTE_ATOMIC, access.contains(Access::REMOTE_ATOMIC))
        .with(Mpt::BIND, access.contains(Access::BIND))
        .with(Mpt::KEY, key)
        .with(Mpt::INVALIDATE, INVALIDATE_ANY)
        .with(Mpt::PD, pd)
        .with(Mpt::START, start)
        .with(Mpt::LENGTH, len)
        .with(Mpt::MTT_OFFSET, list.offset())
        .with(Mpt::PAGE_SHIFT, list.shift)
}

/// Takes the entry at `index` back from the card.
pub fn revoke(commands: &mut Commands, index: u32) -> Result<()> {
    let outcome = commands.take_back(Opcode::HW2SW_MPT.on(index).variant(NO_OUTPUT));
    outcome.map_err(|error| {
        if Status::WINDOW_BOUND.caused(error) { Error::InUse("memory region") } else { error }
    })
}

/// The memory behind a region.
struct Backing {
    pages: Listed,
    _pinned: Option<Pinned>,
}

impl Backing {
    /// # Safety
    ///
    /// The memory outlives the value.
    unsafe fn new(card: &'static Card, spec: &MrSpec) -> Result<Self> {
        // SAFETY: the caller's duty is the same.
        let (pages, pinned) =
            unsafe { Pages::of_region(card.function.dma().source, spec, |it| card.list(it)) }?;
        Ok(Self { pages, _pinned: pinned })
    }

    fn hand_over(self, number: &Number, spec: &MrSpec) -> Result<Self> {
        let range = (spec.start.addr().get() as u64, spec.len as u64);
        let entry = region(number.tagged, spec.pd.number, range, spec.access, &self.pages.list);
        number.card.state().commands.send(Opcode::SW2HW_MPT.on(number.index), &entry.0)?;
        Ok(self)
    }
}

struct Region {
    /// `None` once a change has failed half-way, and the card holds nothing.
    backing: Lock<Option<Backing>>,
    number: Number,
}

/// # Safety
///
/// The memory stays valid until the region is destroyed.
pub unsafe fn register(card: &'static Card, spec: &MrSpec) -> Result<NewMr> {
    let number = card.number(Kind::Key)?;
    // SAFETY: the caller's duty is the same.
    let backing = unsafe { Backing::new(card, spec) }?.hand_over(&number, spec)?;
    let keys = keys(number.tagged);
    Ok(NewMr {
        object: card.own(Region { backing: Lock::new(Some(backing)), number })?.into(),
        keys,
    })
}

impl Region {
    fn revoke(&self, backing: &mut Option<Backing>) -> Result<()> {
        if backing.is_some() {
            revoke(&mut self.number.card.state().commands, self.number.index)?;
            *backing = None;
        }
        Ok(())
    }
}

impl Object for Region {
    fn id(&self) -> Id {
        self.number.id()
    }

    fn destroy(&self) -> Result<()> {
        let mut backing = self.backing.lock(self.number.card.function.clock());
        let outcome = self.revoke(&mut backing);
        // The caller may free the memory as soon as the card has let go, so it is unpinned now.
        if outcome == Err(Error::DeviceGone) {
            *backing = None;
        }
        outcome
    }
}

impl MrObject for Region {
    unsafe fn reregister(&self, _old: &MrSpec, new: &MrSpec) -> Result<Keys> {
        let card = self.number.card;
        // SAFETY: the caller's duty is the same.
        let next = unsafe { Backing::new(card, new) }?;
        let mut backing = self.backing.lock(card.function.clock());
        self.revoke(&mut backing)?;
        *backing = Some(next.hand_over(&self.number, new)?);
        Ok(keys(self.number.tagged))
    }
}

struct Window(Number);

pub fn create_window(card: &'static Card, pd: Id, kind: WindowKind) -> Result<NewWindow> {
    let number = card.number(Kind::Key)?;
    let mut entry = Mpt::ZERO.with(Mpt::KEY, number.tagged).with(Mpt::PD, pd.number);
    if kind == WindowKind::Type2 {
        entry.set(Mpt::STATUS, MptStatus::FREE);
        entry.set(Mpt::BOUND_TO_QP, true);
        entry.set(Mpt::INVALIDATE, INVALIDATE_ANY);
    }
    card.state().commands.send(Opcode::SW2HW_MPT.on(number.index), &entry.0)?;
    let rkey = keys(number.tagged).remote;
    Ok(NewWindow { object: card.own(Window(number))?.into(), rkey })
}

impl Object for Window {
    fn id(&self) -> Id {
        self.0.id()
    }

    fn destroy(&self) -> Result<()> {
        revoke(&mut self.0.card.state().commands, self.0.index)
    }
}
