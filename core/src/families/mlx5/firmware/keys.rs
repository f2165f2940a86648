//! Memory keys: regions and windows.

use super::call::Call;
use super::card::{Card, Counted, Handle, Kind, State};
use super::parking::LEFT;
use crate::backend::{AnyMr, Id, Keys, Lock, MrObject, MrSpec, NewMr, NewWindow, Object, stopped};
use crate::driver::pages::{Pages, Pinned};
use crate::families::mlx5::layout::{
    ANY_QP, CreateKey, KeyContext, KeyMode, Opcode, PAGE_LIST, SEGMENT_SIZE, WQE_BLOCK,
};
use crate::{Access, Error, Lkey, Result, Rkey, WindowKind};

const KEY: Kind = (Opcode::CREATE_MKEY, Opcode::DESTROY_MKEY, Some(Counted::Keys));

pub type Make = fn(&'static Card, KeyContext, Option<&Pages<'_>>) -> Result<Key>;

/// A key's entry in the card, and the key.
pub struct Key(pub Handle, pub u32);

impl Key {
    fn new(card: &'static Card, context: KeyContext, pages: Option<&Pages<'_>>) -> Result<Self> {
        let make = card.state().make_key.unwrap_or(Self::anywhere);
        make(card, context, pages)
    }

    /// Passes over the entries that windows have left.
    fn elsewhere(
        card: &'static Card,
        context: KeyContext,
        pages: Option<&Pages<'_>>,
    ) -> Result<Self> {
        loop {
            let key = Self::anywhere(card, context, pages)?;
            if card.state().parking.place_of(key.0.number).is_none() {
                return Ok(key);
            }
            key.0.destroy()?;
            drop(key);
            let State { commands, parking, own, .. } = &mut *card.state();
            parking.fill_next(commands, own.pd)?;
        }
    }

    fn anywhere(
        card: &'static Card,
        context: KeyContext,
        pages: Option<&Pages<'_>>,
    ) -> Result<Self> {
        let variant = {
            let State { commands, parking, own, .. } = &mut *card.state();
            parking.next_variant(commands, own.pd)?
        };
        let context = context
            .with(KeyContext::LOCAL_READ, true)
            .with(KeyContext::QPN, ANY_QP)
            .with(KeyContext::VARIANT, variant);
        let mut command = CreateKey::ZERO.with(CreateKey::CONTEXT, context);
        let handle = match pages {
            Some(pages) => {
                let units = context.get(KeyContext::LIST_UNITS);
                command.set(CreateKey::LIST_UNITS, units);
                let least_bytes = PAGE_LIST + units as usize * SEGMENT_SIZE;
                Call { least_bytes, ..KEY.0.with(&command) }
                    .with_pages(pages, |call| card.create(KEY, call))
            }
            None => card.create(KEY, KEY.0.with(&command)),
        }?;
        let key = handle.number << u8::BITS | u32::from(variant);
        Ok(Self(handle, key))
    }

    /// A region of `len` bytes from `start`. No UMR may change it, so no peer can invalidate it.
    pub fn region(
        card: &'static Card,
        pd: u32,
        (start, len): (u64, usize),
        access: Access,
        pages: &Pages<'_>,
    ) -> Result<Self> {
        card.state().require_room(Counted::Keys, pages.count())?;
        let context = KeyContext::ZERO
            .with_remote(access)
            .with(KeyContext::LOCAL_WRITE, access.contains(Access::LOCAL_WRITE))
            .with(KeyContext::MODE, KeyMode::PAGES)
            .with(KeyContext::PD, pd)
            .with(KeyContext::START, start)
            .with(KeyContext::LENGTH, len as u64)
            .with(KeyContext::LIST_UNITS, pages.count().div_ceil(2) as u32)
            .with(KeyContext::PAGE_SHIFT, pages.shift as u8);
        Self::new(card, context, Some(pages))
    }

    fn keys(&self) -> Keys {
        Keys { local: Lkey(self.1), remote: Rkey(self.1) }
    }
}

struct Window(Handle);

impl Object for Window {
    fn id(&self) -> Id {
        self.0.id()
    }

    fn destroy(&self) -> Result<()> {
        self.0.destroy_then(|state, entry| {
            state.parking.park(&mut state.commands, entry | LEFT);
            state.make_key = Some(Key::elsewhere);
        })
    }
}

/// As Linux's `mlx5_ib_alloc_mw` makes one: free, and with room for one block of a list.
pub fn create_window(card: &'static Card, pd: Id, kind: WindowKind) -> Result<NewWindow> {
    let context = KeyContext::ZERO
        .with(KeyContext::FREE, true)
        .with(KeyContext::UMR, true)
        .with(KeyContext::MODE, KeyMode::KEYS)
        .with(KeyContext::REMOTE_INVALIDATE, kind == WindowKind::Type2)
        .with(KeyContext::PD, pd.number)
        .with(KeyContext::LIST_UNITS, (WQE_BLOCK / SEGMENT_SIZE) as u32);
    let Key(handle, key) = Key::new(card, context, None)?;
    Ok(NewWindow { object: card.own(Window(handle))?.into(), rkey: Rkey(key) })
}

/// A key, and the pin of its memory if that is the caller's own.
type Registration = (Key, Option<Pinned>);

/// # Safety
///
/// The memory outlives the result.
unsafe fn registration(card: &'static Card, spec: &MrSpec) -> Result<Registration> {
    let key = |pages: &Pages<'_>| {
        Key::region(card, spec.pd.number, (spec.address, spec.len), spec.access, pages)
    };
    // SAFETY: the caller's duty is the same, and the key is dropped before the pin.
    unsafe { Pages::of_region(card.function.dma().source, spec, key) }
}

pub struct Region {
    card: &'static Card,
    /// `None` once the card holds nothing, as after a change that has failed half-way.
    registration: Lock<Option<Registration>>,
}

/// # Safety
///
/// The memory stays valid until the region is destroyed.
pub unsafe fn register(card: &'static Card, spec: &MrSpec) -> Result<NewMr> {
    // SAFETY: the caller's duty is the same.
    let registration = unsafe { registration(card, spec) }?;
    let keys = registration.0.keys();
    let region = card.own(Region { card, registration: Lock::new(Some(registration)) })?;
    Ok(NewMr { object: AnyMr::Mlx5(region), keys })
}

impl Object for Region {
    fn id(&self) -> Id {
        let registration = self.registration.lock(self.card.function.clock());
        registration.as_ref().map_or(Id::default(), |(key, _)| key.0.id())
    }

    /// The caller may free the memory as soon as the card has let go, so it is unpinned now.
    fn destroy(&self) -> Result<()> {
        let mut registration = self.registration.lock(self.card.function.clock());
        let outcome = registration.as_ref().map_or(Ok(()), |(key, _)| key.0.destroy());
        if stopped(outcome).is_ok() {
            *registration = None;
        }
        outcome
    }
}

impl MrObject for Region {
    unsafe fn reregister(&self, _old: &MrSpec, new: &MrSpec) -> Result<Keys> {
        // SAFETY: the caller's duty is the same.
        let make = || unsafe { registration(self.card, new) };
        // The old key stays until the new one exists, unless the profile has room for only one.
        let next = match make() {
            Err(Error::Exhausted { .. } | Error::NoPages { .. }) => {
                self.destroy().and_then(|()| make())
            }
            next => next,
        }?;
        self.destroy()?;
        Ok(self.registration.lock(self.card.function.clock()).insert(next).0.keys())
    }
}
