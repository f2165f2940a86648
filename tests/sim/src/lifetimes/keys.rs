//! The server's regions and windows, and the reference's list of keys that work or once did.

use std::any::Any;
use std::collections::BTreeMap;
use std::ops::Range;

use bareverbs::{Access, Error, Exposed, Features, Remote, Status, WindowKind};
use fastrand::Rng;

use super::links::State;
use super::requests::{Action, naming};
use super::{Id, Server, close, pick};
use crate::faults::Wrecked;
use crate::memory::Memory;
use crate::say;

/// The size of every region, in words of eight bytes.
pub const WORDS: usize = 4;
/// A window's key does not work again until this many more keys have been issued. It is the least
/// of the distances in `docs/cards.md`.
const KEY_DISTANCE: u64 = 256;
const MOST_REGIONS: usize = 12;
/// How many of those still have their handles.
const MOST_REGION_HANDLES: usize = 4;
const MOST_WINDOWS: usize = 4;
/// Enough new regions to take a key's eight bits all the way round.
const CHURN: usize = 300;

pub struct Region {
    pub handle: Option<Exposed>,
    pub remote: Remote,
    pub access: Access,
    pub words: [u64; WORDS],
}

pub struct Window {
    pub handle: Option<bareverbs::Window>,
    pub kind: WindowKind,
    /// What the card lets peers do through it now.
    pub grant: Option<Grant>,
    /// The regions that it may be on, for all that its completions have told.
    holds: Vec<Hold>,
    /// It is of type 2, and was given to a second QP while in use. The driver cannot know which of
    /// them has it, so it may be freed with either.
    pub is_contested: bool,
}

impl Window {
    fn holds(&self, region: Id) -> bool {
        self.holds.iter().any(|it| it.region == region)
    }
}

/// A bind that has ended, and whose region its window may be on.
struct Hold {
    region: Id,
    link: Id,
    /// [`Keys::issued`], when it ended.
    ended: u64,
}

/// What one bind allows.
#[derive(Clone, Debug)]
pub struct Grant {
    pub remote: Remote,
    pub region: Id,
    pub words: Range<usize>,
    pub access: Access,
    /// The QP that it was posted to.
    pub link: Id,
    /// [`Keys::issued`], when it was posted.
    pub issued: u64,
}

/// A `Remote` that must not work.
#[derive(Clone, Copy, Debug)]
pub struct Revoked {
    pub remote: Remote,
    /// For a window's, as in its [`Grant`]. An `Exposed`'s is revoked for ever.
    pub issued: Option<u64>,
    /// What a client that uses it has used.
    pub what: &'static str,
}

impl Revoked {
    fn region(remote: Remote) -> Self {
        Self { remote, issued: None, what: "the `Remote` of a region that has gone" }
    }
}

#[derive(Default)]
pub struct Keys {
    pub regions: BTreeMap<Id, Region>,
    pub windows: BTreeMap<Id, Window>,
    pub revoked: Vec<Revoked>,
    /// How many keys have been asked for, by creating or changing a region or a window, or by a bind.
    pub issued: u64,
}

impl Keys {
    pub fn some_region(&self, random: &mut Rng) -> Option<Id> {
        pick(random, &self.regions, |it| it.handle.is_some())
    }

    /// A window whose state the reference knows.
    pub fn some_window(&self, random: &mut Rng) -> Option<Id> {
        pick(random, &self.windows, |it| it.handle.is_some() && !it.is_contested)
    }

    pub fn revoke(&mut self, grant: &Grant, what: &'static str) {
        self.revoked.push(Revoked { remote: grant.remote, issued: Some(grant.issued), what });
    }

    /// Frees the windows of type 2 that were bound through a QP that has gone.
    pub fn orphan(&mut self, link: Id) {
        let mut freed = Vec::new();
        for window in self.windows.values_mut().filter(|it| it.kind == WindowKind::Type2) {
            freed.extend(window.grant.clone().filter(|grant| grant.link == link));
            // Nobody can use a contested one either, but the second QP's bind still finds it taken.
            window.grant.take_if(|grant| grant.link == link && !window.is_contested);
        }
        for grant in freed {
            self.revoke(&grant, "a window of type 2 whose QP has gone");
            self.issued += 1;
        }
    }

    /// Forgets the revoked keys that may work again by now.
    pub fn expire(&mut self) {
        self.revoked.retain(|it| it.issued.is_none_or(|then| self.issued - then < KEY_DISTANCE));
    }

    pub fn set_grant(&mut self, window: Id, grant: Option<Grant>) {
        let place = &mut self.windows.get_mut(&window).unwrap().grant;
        std::mem::replace(place, grant)
            .iter()
            .for_each(|old| self.revoke(old, "a window's revoked key"));
    }

    /// Runs a bind.
    pub fn bind(&mut self, window: Id, grant: &Grant) -> Status {
        if let Window { kind: WindowKind::Type2, grant: Some(_), .. } = self.windows[&window] {
            return Status::WindowBind;
        }
        self.set_grant(window, Some(grant.clone()));
        Status::Success
    }

    /// Only a success tells the program where a window is. Any other bind may have run unseen.
    pub fn bind_ended(&mut self, window: Id, grant: &Grant, has_succeeded: bool) {
        let holds = &mut self.windows.get_mut(&window).unwrap().holds;
        if has_succeeded {
            // Binds that were outstanding on two QPs at once may have run in either order.
            holds.retain(|it| it.link != grant.link && it.ended >= grant.issued);
        }
        holds.push(Hold { region: grant.region, link: grant.link, ended: self.issued });
    }

    fn is_held(&self, region: Id) -> bool {
        self.windows.values().any(|window| window.holds(region))
    }

    /// Forgets each window and region that nothing keeps alive any more, and revokes a window's key.
    pub fn forget_unused(&mut self, is_named: impl Fn(Id) -> bool) {
        let unused = self.windows.extract_if(.., |&id, it| it.handle.is_none() && !is_named(id));
        for grant in Vec::from_iter(unused.filter_map(|(_, window)| window.grant)) {
            self.revoke(&grant, "the key of a window that has gone");
        }
        let is_held = |id| self.windows.values().any(|window| window.holds(id));
        self.regions.retain(|&id, it| it.handle.is_some() || is_named(id) || is_held(id));
    }

    pub fn into_handles(self) -> Vec<Box<dyn Any>> {
        let regions = self.regions.into_values().map(|it| Box::new(it.handle) as _);
        regions.chain(self.windows.into_values().map(|it| Box::new(it.handle) as _)).collect()
    }
}

impl<L: Memory> Server<'_, L> {
    pub(super) fn some_rights(&mut self) -> Access {
        let narrow = [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::empty()];
        if self.one_in(4) { narrow[self.random.usize(..3)] } else { Access::REMOTE }
    }

    /// Lets windows be bound, on a card that has them.
    fn with_bind(&self, access: Access) -> Access {
        if self.has(Features::WINDOWS_TYPE_1) { access | Access::BIND } else { access }
    }

    fn expose(&mut self, access: Access) -> Result<Region, Wrecked> {
        let access = self.with_bind(access);
        let handle = self.weather.attempt(self.counts, || {
            self.keys.issued += 1;
            self.pd.expose(8 * WORDS, access)
        })?;
        Ok(Region { remote: handle.remote(), handle: Some(handle), access, words: [0; WORDS] })
    }

    fn insert_region(&mut self, region: Region) {
        let id = self.new_id();
        say!(self, "region {id}: {:x?}, {:?}", region.remote, region.access);
        self.keys.regions.insert(id, region);
    }

    pub(super) fn add_region(&mut self) -> Result<(), Wrecked> {
        let regions = &self.keys.regions;
        let handles = regions.values().filter(|it| it.handle.is_some()).count();
        if regions.len() < MOST_REGIONS && handles < MOST_REGION_HANDLES {
            let access = self.some_rights();
            self.expose(access).map(|region| self.insert_region(region))?;
        }
        Ok(())
    }

    /// Exposes and closes regions of one size, until one has the key of an earlier one, and if
    /// possible its address. A client then tries the earlier one's `Remote`.
    pub(super) fn churn_regions(&mut self) -> Result<(), Wrecked> {
        if self.keys.regions.len() >= MOST_REGIONS || !self.one_in(4) {
            return Ok(());
        }
        say!(self, "expose and close many regions");
        for _ in 0..CHURN {
            let Region { handle, remote, access, words } = self.expose(Access::REMOTE)?;
            let is_its = |old: &&Revoked| old.issued.is_none() && old.remote.rkey == remote.rkey;
            let same_key = self.keys.revoked.iter().filter(is_its);
            let closest = same_key.max_by_key(|old| old.remote == remote).copied();
            if let Some(old) = closest.filter(|old| old.remote == remote || self.one_in(50)) {
                self.insert_region(Region { handle, remote, access, words });
                self.counts.add("region keys seen again", 1);
                self.try_revoked(old);
                break;
            }
            if self.weather.is_wrecked() {
                return Err(Wrecked);
            }
            handle.unwrap().close().unwrap();
            self.counts.add("control verbs", 1);
            self.keys.revoked.push(Revoked::region(remote));
        }
        Ok(())
    }

    pub(super) fn end_region(&mut self) -> Result<(), Wrecked> {
        let Some(id) = self.keys.some_region(&mut self.random) else { return Ok(()) };
        let is_named = naming(&self.links, id).next().is_some();
        let is_awaited = self.is_awaited(id);
        let is_on_it = |grant: &Grant| grant.region == id && !grant.words.is_empty();
        let mut windows =
            self.keys.windows.values().filter(|it| it.handle.is_some() && !it.is_contested);
        let is_bound = windows.any(|window| {
            // A reset may free a window of type 2.
            let lasts = |it: &&Grant| {
                window.kind == WindowKind::Type1 || self.links[&it.link].state != State::Reset
            };
            window.grant.as_ref().filter(lasts).is_some_and(is_on_it)
        });
        let (closes, is_held) = (self.closes("region", id), self.keys.is_held(id));
        // mlx5 would close it, and leave the window leading nowhere. The shared tests check that.
        let closes =
            closes && !(is_bound && self.device().info().family == bareverbs::Family::Mlx5);
        let region = self.keys.regions.get_mut(&id).unwrap();
        if !closes {
            region.handle = None;
        } else if let Err(error) = close(&mut region.handle, Exposed::close) {
            assert!(is_named || is_held, "an unused region did not close: {error}");
            return Ok(());
        } else {
            assert!(!is_awaited, "a region closed while its bind is queued");
            assert!(!is_bound, "a region closed under a window");
        }
        // A window may keep the memory alive, but not the region's own key.
        self.keys.revoked.push(Revoked::region(region.remote));
        Ok(())
    }

    /// Changes the rights of a region that no window is near.
    pub(super) fn change_region(&mut self) -> Result<(), Wrecked> {
        let Some(id) = self.keys.some_region(&mut self.random) else { return Ok(()) };
        let is_used = self.keys.is_held(id) || naming(&self.links, id).next().is_some();
        if is_used || !self.has(Features::REREGISTER) {
            return Ok(());
        }
        let access = self.some_rights();
        let (access, region) = (self.with_bind(access), self.keys.regions.get_mut(&id).unwrap());
        say!(self, "region {id}: change to {access:?}");
        let handle = region.handle.as_mut().unwrap();
        handle.set_access(access).expect("an unused region should change");
        if handle.remote() != region.remote {
            self.keys.revoked.push(Revoked::region(region.remote));
        }
        (region.remote, region.access) = (handle.remote(), access);
        self.keys.issued += 1;
        self.counts.add("control verbs", 1);
        Ok(())
    }

    pub(super) fn add_window(&mut self) -> Result<(), Wrecked> {
        let (kind, feature) = [
            (WindowKind::Type1, Features::WINDOWS_TYPE_1),
            (WindowKind::Type2, Features::WINDOWS_TYPE_2),
        ][self.random.usize(..2)];
        if self.has(feature) && self.keys.windows.len() < MOST_WINDOWS {
            let handle = Some(self.weather.attempt(self.counts, || {
                self.keys.issued += 1;
                self.pd.create_window(kind)
            })?);
            let id = self.new_id();
            say!(self, "window {id}: {kind:?}");
            self.keys.windows.insert(
                id,
                Window { handle, kind, grant: None, holds: Vec::new(), is_contested: false },
            );
        }
        Ok(())
    }

    pub(super) fn end_window(&mut self) -> Result<(), Wrecked> {
        let any = pick(&mut self.random, &self.keys.windows, |it| it.handle.is_some());
        let Some(id) = any else { return Ok(()) };
        let is_awaited = self.is_awaited(id);
        // The card reports a bind that it has flushed, or that was silent, only later if at all.
        let is_done =
            naming(&self.links, id).all(|it| it.signaled && it.status == Some(Status::Success));
        let (closes, window) = (self.closes("window", id), self.keys.windows.get_mut(&id).unwrap());
        if !closes {
            window.handle = None;
            self.counts.add("handles dropped under a request", is_awaited.into());
        } else if let Err(error) = close(&mut window.handle, bareverbs::Window::close) {
            let is_busy = !is_done && matches!(error, Error::InUse(_));
            assert!(is_busy, "a window with no bind under way did not close: {error}");
            self.counts.add("closes refused", 1);
            return Ok(());
        } else {
            assert!(!is_awaited, "a window closed while its bind is queued");
            self.keys.set_grant(id, None);
        }
        // An invalidation names only a key, and cards differ on one whose window has gone.
        let is_invalidation = |action: &Action| matches!(action, Action::Invalidate { .. });
        let in_doubt = self.links.iter().find(|(_, link)| link.queued_for(id).any(is_invalidation));
        in_doubt.map(|(&link, _)| link).map_or(Ok(()), |link| self.remove_link(link))
    }
}
