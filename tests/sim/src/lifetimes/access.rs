//! Clients use keys: their own, each other's, and those that have been revoked.

use bareverbs::{Access, QpEvent, Remote, Rkey, Srqn, Status, WindowKind};

use super::client::Ask;
use super::keys::{Revoked, WORDS};
use super::links::{Link, State};
use super::{FLUSH_WAIT, Id, Server, pick};
use crate::faults::Wrecked;
use crate::memory::Memory;
use crate::queues::Kind;
use crate::say;

/// The region and the word that an access reaches, or why it must be refused.
type Verdict = Result<(Id, usize), &'static str>;

const RIGHTS: [Access; 3] = [Access::REMOTE_READ, Access::REMOTE_WRITE, Access::REMOTE_ATOMIC];

impl<L: Memory> Server<'_, L> {
    /// A connection that a client can use keys on.
    fn some_connection(&mut self) -> Option<Id> {
        self.packets_flow().then_some(())?;
        let is_up = |link: &Link<L>| link.kind == Kind::Rc && link.state == State::Up;
        pick(&mut self.random, &self.links, is_up)
    }

    /// Uses the key of a live region or window.
    pub(super) fn use_key(&mut self) -> Result<(), Wrecked> {
        let Some(link) = self.some_connection() else { return Ok(()) };
        let window = self.keys.some_window(&mut self.random).filter(|_| !self.one_in(3));
        let bound = window.map(|id| &self.keys.windows[&id]);
        let (remote, region, words, access, owner) =
            match bound.and_then(|window| Some((window.kind, window.grant.clone()?))) {
                Some((kind, it)) => {
                    let owner = (kind == WindowKind::Type2).then_some(it.link);
                    (it.remote, it.region, it.words, it.access, owner)
                }
                None => {
                    let Some(id) = self.keys.some_region(&mut self.random) else { return Ok(()) };
                    let region = &self.keys.regions[&id];
                    (region.remote, id, 0..WORDS, region.access, None)
                }
            };
        let (word, right) = (self.random.usize(..=words.len()), RIGHTS[self.random.usize(..3)]);
        let verdict = match owner {
            Some(owner) if owner != link => Err("another QP's window"),
            _ if !access.contains(right) => Err("a key without that right"),
            _ if word == words.len() => Err("a key past its end"),
            _ => Ok((region, words.start + word)),
        };
        // A refusal costs the connection.
        if verdict.is_ok() || self.one_in(8) {
            self.access(link, remote.offset(8 * word as u64), right, verdict);
        }
        Ok(())
    }

    /// Uses a revoked key, and for choice one that a live window has.
    pub(super) fn use_revoked_key(&mut self) -> Result<(), Wrecked> {
        if !self.packets_flow() {
            return Ok(());
        }
        self.keys.expire();
        let revoked = &self.keys.revoked;
        let grants = self.keys.windows.values().filter_map(|window| window.grant.as_ref());
        let again = grants.into_iter().find_map(|grant| {
            let is_its =
                |old: &&Revoked| old.issued.is_some() && old.remote.rkey == grant.remote.rkey;
            let what = "a revoked key that a later bind has";
            // The address is no secret: a window of type 2 may even start at zero.
            revoked.iter().find(is_its).map(|&old| Revoked { remote: grant.remote, what, ..old })
        });
        let recent = &revoked[revoked.len().saturating_sub(self.random.usize(1..20))..];
        if let Some(old) = again.or(self.random.choice(recent).copied()) {
            self.try_revoked(old);
        }
        Ok(())
    }

    pub(super) fn try_revoked(&mut self, old: Revoked) {
        let Some(link) = self.some_connection() else { return };
        let right = RIGHTS[self.random.usize(..3)];
        self.access(link, old.remote, right, Err(old.what));
        self.counts.add("revoked keys refused", 1);
    }

    fn access(&mut self, id: Id, at: Remote, right: Access, verdict: Verdict) {
        let value = self.new_id();
        let ask = match right {
            Access::REMOTE_READ => Ask::Read(at),
            Access::REMOTE_WRITE => Ask::Write(at, value),
            _ => Ask::Add(at, value),
        };
        say!(self, "QP {id}: its client asks for {ask:x?}, which is {verdict:?}");
        let link = self.links.get_mut(&id).unwrap();
        let outcome = self.clients[link.client].ask(link.peer.as_mut().unwrap(), ask, Srqn(0));
        self.counts.add("sends", 1);
        match verdict {
            Ok((region, word)) => {
                let word = &mut self.keys.regions.get_mut(&region).unwrap().words[word];
                let (found, left) = match ask {
                    Ask::Read(_) => (*word, *word),
                    Ask::Write(..) => (value, value),
                    _ => (*word, *word + value),
                };
                assert_eq!(outcome, Ok(found), "a live key should work");
                *word = left;
                self.counts.add("accesses checked", 1);
            }
            Err(why) => {
                assert_eq!(outcome, Err(Status::RemoteAccess), "a client used {why}");
                link.causes.push(QpEvent::AccessViolation);
                link.stop(State::Failed);
                self.come_to_rest(FLUSH_WAIT);
            }
        }
        for region in self.keys.regions.values() {
            let Some(memory) = &region.handle else { continue };
            let words = std::array::from_fn(|word| memory.load_u64(8 * word).unwrap());
            assert_eq!(region.words, words, "a region holds what nobody wrote to it");
        }
    }

    /// A live key for a link's client to invalidate, and its window if that client may. It may only
    /// if the window is of type 2, and was bound through that link.
    pub(super) fn key_to_invalidate(&mut self, link: Id) -> Option<(Rkey, Option<Id>)> {
        if self.one_in(6) {
            let region = self.keys.some_region(&mut self.random)?;
            return Some((self.keys.regions[&region].remote.rkey, None));
        }
        let id = self.keys.some_window(&mut self.random)?;
        let (window, is_rare) = (&self.keys.windows[&id], self.random.u32(..4) == 0);
        let grant = window.grant.as_ref()?;
        let is_queued = self.links.values().any(|link| link.queued_for(id).next().is_some());
        let is_type_2 = window.kind == WindowKind::Type2;
        // A reset may have freed the key, and some cards let anyone invalidate a free key.
        if is_queued || is_type_2 && self.links[&grant.link].state == State::Reset {
            return None;
        }
        let may = is_type_2 && grant.link == link;
        (may || is_rare).then_some((grant.remote.rkey, may.then_some(id)))
    }
}
