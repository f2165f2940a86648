//! What an open card's objects share: its channels, its events and its addresses.

use core::net::Ipv6Addr;
use core::ops::{Deref, DerefMut};
use core::time::Duration;

use super::Mac;
use super::commands::Commands;
use super::ethernet::Ethernet;
use super::function::Function;
use super::neighbours::{self, Neighbours};
use super::quarantine::Quarantine;
use super::requests::Requests;
use super::store::Store;
use crate::backend::{Deadline, DmaBuffer, Lock, Object, Owned, Private};
use crate::driver::events::{Backlog, EventCounts, Listener};
use crate::driver::numbers::Numbers;
use crate::families::bnxt_re::layout::Network;
use crate::families::bnxt_re::queues::Context;
use crate::{Error, Gid, GidEntry, GidKind, Mtu, Path, Result, Route};

/// The longest sleep. Neither a queue pair's failure nor an ARP request interrupts.
const WATCH_INTERVAL: Duration = Duration::from_millis(10);
/// How often a peer's address is asked for, and how long each time.
const ARP_TRIES: u32 = 3;
const ARP_TIMEOUT: Duration = Duration::from_secs(1);
const ARP_POLL: Duration = Duration::from_micros(200);

/// The link-local address, the IPv4 one and the IPv6 one.
pub const ADDRESSES: usize = 3;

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
    /// Each of our addresses, with the card's index for it.
    pub addresses: [Option<(Gid, u16)>; ADDRESSES],
    pub mac: Mac,
    pub port: u16,
    pub mtu: Mtu,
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

    /// Sorts the events, looks at them and answers ARP. It does none of that while another
    /// thread, or the code that was interrupted, has the card.
    pub fn try_drained<T>(&self, look: impl FnOnce(&mut Backlog) -> T) -> Option<T> {
        let mut state = Held { guard: self.listener.try_lock(&self.state)?, _then: CatchUp(self) };
        let State { commands, ethernet, neighbours, .. } = &mut **state;
        let seen = commands.drained(look);
        if self.function.running().is_ok() {
            neighbours.listen(self.function, ethernet);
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
            None => self.function.clock().pause(timeout.min(ARP_POLL)),
        }
    }

    /// As under Linux, each address has two entries: RoCE v1, and then v2.
    pub fn gid(&self, index: u16) -> Option<(GidEntry, u16)> {
        let (gid, source) = (*self.addresses.get(usize::from(index / 2))?)?;
        let kind = if index.is_multiple_of(2) { GidKind::RoceV1 } else { GidKind::RoceV2 };
        Some((GidEntry::new(index, gid, kind), source))
    }

    /// Finds the next station, which may take some seconds.
    pub fn way(&self, path: &Path) -> Result<Way> {
        let route = path
            .route
            .ok_or(Error::Invalid("a path on Ethernet needs a route with the peer's GID"))?;
        if path.vlan.is_some() {
            return Err(Error::Invalid("a VLAN on this card needs a kernel's driver"));
        }
        let (local, source) = self
            .gid(route.gid_index)
            .ok_or(Error::NoGid { port: path.port, index: route.gid_index })?;
        let network = match (local.kind, local.gid.is_ipv4()) {
            (GidKind::RoceV1, _) => Network::V1,
            (_, true) => Network::V2_IPV4,
            (_, false) => Network::V2_IPV6,
        };
        let is_ours = self.addresses.iter().flatten().any(|&(gid, _)| gid == route.gid);
        let known = path.mac.or(neighbours::station(route.gid)).or(is_ours.then_some(self.mac));
        Ok(Way { route, source, network, mac: known.map_or_else(|| self.resolve(route.gid), Ok)? })
    }

    fn resolve(&self, gid: Gid) -> Result<Mac> {
        let address = Ipv6Addr::from(gid).to_ipv4_mapped();
        let address = address.filter(|_| self.state().neighbours.address.is_some()).ok_or(Error::Invalid(
            "the path needs the peer's `mac`: only link-local addresses, and IPv4 ones once the profile has one, are resolved",
        ))?;
        self.service()?;
        for _ in 0..ARP_TRIES {
            {
                let State { ethernet, neighbours, .. } = &mut **self.state();
                neighbours.ask(self.function, ethernet, address);
            }
            let answer = || self.service().map(|()| self.state().neighbours.find(address));
            match Deadline::after(self.function.clock(), ARP_TIMEOUT).wait_for("", ARP_POLL, answer)
            {
                Err(Error::Timeout { .. }) => {}
                outcome => return outcome,
            }
        }
        Err(Error::timeout("the peer's answer to ARP", ARP_TRIES * ARP_TIMEOUT))
    }
}
