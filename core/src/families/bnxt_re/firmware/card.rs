//! What an open card's objects share: its channels, its events and its addresses.

use core::ops::{Deref, DerefMut};
use core::time::Duration;

use super::commands::Commands;
use super::ethernet::Ethernet;
use super::function::Function;
use super::quarantine::Quarantine;
use super::requests::Requests;
use super::store::Store;
use crate::backend::{DmaBuffer, Lock, Object, Owned, Private};
use crate::driver::events::{Backlog, EventCounts, Listener};
use crate::driver::neighbours::{self, Neighbours};
use crate::driver::numbers::Numbers;
use crate::driver::roce::{ADDRESSES, Hop, Mac, RocePort};
use crate::families::bnxt_re::layout::Network;
use crate::families::bnxt_re::queues::Context;
use crate::{Gid, GidKind, Path, Result, Route};

/// The longest sleep. Neither a queue pair's failure nor a neighbour's question interrupts.
pub const WATCH_INTERVAL: Duration = Duration::from_millis(10);

/// All that the firmware is spoken to through, and all the memory that it keeps.
pub struct State {
    /// First, because dropping it stops the card.
    pub requests: Requests,
    pub commands: Private<Commands>,
    pub ethernet: Private<Ethernet>,
    pub neighbours: Neighbours,
    pub pds: Numbers,
    /// They only count: the card chooses the keys, and the numbers of address handles.
    pub keys: Numbers,
    pub handles: Numbers,
    pub quarantine: Quarantine,
    pub store: Store,
    pub statistics: DmaBuffer,
    /// The card's numbers for the contexts that count there: Ethernet's, and RoCE's.
    pub contexts: [u32; 2],
}

pub struct Card {
    /// First, because dropping it stops the card.
    pub state: Lock<Private<State>>,
    pub cq_events: &'static EventCounts,
    pub listener: Listener,
    pub context: Context,
    pub function: &'static Function,
    pub roce: RocePort,
    /// The card's index for each of the port's addresses.
    pub sources: [Option<u16>; ADDRESSES],
    pub port: u16,
}

/// A path as the card wants it.
pub struct Way {
    pub route: Route,
    pub source: u16,
    pub network: Network,
    pub mac: Mac,
}

/// A hold on the [`State`]. Once it has ended, events are read for those that it kept out.
struct Held<'a, G> {
    guard: G,
    _then: CatchUp<'a>,
}

struct CatchUp<'a>(&'a Card);

impl Drop for CatchUp<'_> {
    fn drop(&mut self) {
        self.0.listener.catch_up(&self.0.state, |state| state.commands.drain());
    }
}

impl<G: Deref> Deref for Held<'_, G> {
    type Target = G::Target;

    fn deref(&self) -> &G::Target {
        &self.guard
    }
}

impl<G: DerefMut> DerefMut for Held<'_, G> {
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.guard
    }
}

impl Card {
    pub fn state(&self) -> impl DerefMut<Target = Private<State>> {
        Held { guard: self.state.lock(self.function.clock()), _then: CatchUp(self) }
    }

    pub fn own<T: Object>(&self, object: T) -> Result<Owned<T>> {
        Owned::new(self.function.private(), object)
    }

    /// Sorts the events, looks at them and answers neighbours. It does none of that while another
    /// thread, or the code that was interrupted, has the card.
    pub fn try_drained<T>(&self, look: impl FnOnce(&mut Backlog) -> T) -> Option<T> {
        let mut state = Held { guard: self.listener.try_lock(&self.state)?, _then: CatchUp(self) };
        let State { commands, ethernet, neighbours, .. } = &mut **state;
        let seen = commands.drained(look);
        if self.function.running().is_ok() {
            ethernet.poll(self.function, |ethernet, frame, len| {
                let answer = neighbours.hear(&self.roce, &frame, len);
                answer.into_iter().for_each(|it| ethernet.send(self.function, it));
            });
        }
        Some(seen)
    }

    pub fn service(&self) -> Result<()> {
        self.try_drained(|_| ());
        self.function.check()
    }

    /// Sleeps until something may have happened, unless `ready` already holds or the card has failed.
    pub fn wait(&self, timeout: Duration, ready: &dyn Fn(&Backlog) -> bool) {
        match self.try_drained(|backlog| ready(backlog)) {
            Some(false) if self.function.check().is_ok() => {
                self.listener.sleep(self.function.platform, timeout.min(WATCH_INTERVAL));
            }
            Some(_) => {}
            None => self.function.clock().pause(timeout.min(2 * Listener::FOLLOW_INTERVAL)),
        }
    }

    /// The card's index for the address of the GID with that index.
    pub fn source(&self, gid_index: u16) -> Option<u16> {
        *self.sources.get(usize::from(gid_index / 2))?
    }

    /// Finds the next station, which may take some seconds.
    pub fn way(&self, path: &Path) -> Result<Way> {
        let Hop { route, local, mac } = self.roce.hop(path, &|addresses| {
            let look = |ask| self.service().map(|()| self.station(addresses, ask));
            neighbours::resolve(self.function.clock(), &look)
        })?;
        let network = match (local.kind, local.gid.is_ipv4()) {
            (GidKind::RoceV1, _) => Network::V1,
            (_, true) => Network::V2_IPV4,
            (_, false) => Network::V2_IPV6,
        };
        Ok(Way { route, source: self.source(local.index).unwrap_or(0), network, mac })
    }

    /// The station that has the second address. If `ask`, it is forgotten and asked for.
    pub fn station(&self, addresses: &[Gid; 2], ask: bool) -> Option<Mac> {
        let State { ethernet, neighbours, .. } = &mut **self.state();
        if ask {
            ethernet.send(self.function, neighbours.ask(&self.roce, addresses));
        }
        neighbours.find(&addresses[1])
    }
}
