//! Memory keys: those of regions, and those that the driver needs itself.

use super::Family;
use super::card::{Card, Listed, Number};
use super::plan::Kind;
use crate::backend::{Id, Keys, Lock, MrObject, MrSpec, NewMr, Object};
use crate::driver::pages::{Pages, Pinned};
use crate::families::hcr::layout::{NO_OUTPUT, Opcode, Status};
use crate::{Access, Error, Lkey, Result, Rkey};

/// Which addresses a region has, and who may use them.
pub struct RegionSpec {
    pub pd: u32,
    pub start: u64,
    pub len: u64,
    pub access: Access,
}

impl<F: Family> Number<F> {
    /// The keys of the entry with this number.
    pub fn keys(&self) -> Keys {
        let key = self.card.family.key(self.tagged);
        Keys { local: Lkey(key), remote: Rkey(key) }
    }

    /// Hands the entry with this number to the card.
    pub fn grant(&self, entry: &F::Mpt) -> Result<()> {
        self.card.send(Opcode::SW2HW_MPT.on(self.index), entry.as_ref())
    }

    /// Takes it back.
    pub fn revoke(&self) -> Result<()> {
        let command = Opcode::HW2SW_MPT.on(self.index).variant(NO_OUTPUT);
        self.card.state().commands.take_back(command).map_err(|error| {
            if Status::WINDOW_BOUND.caused(error) { Error::InUse("memory region") } else { error }
        })
    }
}

/// A key that the driver made for its own purposes, and takes back on drop.
pub struct OwnKey<F: Family>(Number<F>);

impl<F: Family> OwnKey<F> {
    pub fn new(number: Number<F>, entry: &F::Mpt) -> Result<Self> {
        number.grant(entry).map(|()| Self(number))
    }

    pub fn local(&self) -> Lkey {
        self.0.keys().local
    }
}

impl<F: Family> Drop for OwnKey<F> {
    /// The memory is about to be freed and nobody is left to tell, so a card that insists on
    /// keeping the key is stopped.
    fn drop(&mut self) {
        let function = self.0.card.function;
        if self.0.revoke().or_else(|_| self.0.revoke()).is_err() && function.running().is_ok() {
            function.halt();
        }
    }
}

/// The memory behind a region.
struct Backing<F: Family> {
    pages: Listed<F>,
    _pinned: Option<Pinned>,
}

impl<F: Family> Backing<F> {
    /// # Safety
    ///
    /// The memory outlives the value.
    unsafe fn new(card: &'static Card<F>, spec: &MrSpec) -> Result<Self> {
        // SAFETY: the caller's duty is the same.
        let (pages, pinned) =
            unsafe { Pages::of_region(card.function.dma().source, spec, |it| card.list(it)) }?;
        Ok(Self { pages, _pinned: pinned })
    }

    fn hand_over(self, number: &Number<F>, spec: &MrSpec) -> Result<Self> {
        let &MrSpec { pd, address: start, len, access, .. } = spec;
        let spec = RegionSpec { pd: pd.number, start, len: len as u64, access };
        let entry = F::region(number, &spec, &self.pages.list);
        number.grant(&entry).map(|()| self)
    }
}

pub struct Region<F: Family> {
    /// `None` once a change has failed half-way, and the card holds nothing.
    backing: Lock<Option<Backing<F>>>,
    number: Number<F>,
}

/// # Safety
///
/// The memory stays valid until the region is destroyed.
pub unsafe fn register<F: Family>(card: &'static Card<F>, spec: &MrSpec) -> Result<NewMr> {
    let number = card.number(Kind::Key)?;
    // SAFETY: the caller's duty is the same.
    let backing = unsafe { Backing::new(card, spec) }?.hand_over(&number, spec)?;
    let keys = number.keys();
    let region = card.own(Region { backing: Lock::new(Some(backing)), number })?;
    Ok(NewMr { object: F::ANY_MR(region), keys })
}

impl<F: Family> Region<F> {
    fn revoke(&self, backing: &mut Option<Backing<F>>) -> Result<()> {
        if backing.is_some() {
            self.number.revoke()?;
            *backing = None;
        }
        Ok(())
    }
}

impl<F: Family> Object for Region<F> {
    fn id(&self) -> Id {
        self.number.id()
    }

    fn destroy(&self) -> Result<()> {
        let mut backing = self.backing.lock(self.number.card.function.clock());
        let outcome = self.revoke(&mut backing);
        // The caller may free the memory as soon as the card has let go, so it is unpinned now.
        if matches!(outcome, Err(Error::DeviceGone)) {
            *backing = None;
        }
        outcome
    }
}

impl<F: Family> MrObject for Region<F> {
    unsafe fn reregister(&self, _old: &MrSpec, new: &MrSpec) -> Result<Keys> {
        let card = self.number.card;
        // SAFETY: the caller's duty is the same.
        let next = unsafe { Backing::new(card, new) }?;
        let mut backing = self.backing.lock(card.function.clock());
        self.revoke(&mut backing)?;
        *backing = Some(next.hand_over(&self.number, new)?);
        Ok(self.number.keys())
    }
}
