//! A lifetime episode: a server creates and drops its handles in any order, while two clients use
//! its keys, old and new.
//!
//! No packet is lost, and the cards come to rest after each step. So the reference knows which
//! requests have run, even if nobody polls. A request stays queued while the fabric is held, or
//! behind a send that its client has no receive for.
//!
//! The server's profile has eight QPs, so numbers return at once and a leak soon shows. The only
//! faults are refused commands and allocations.
//!
//! | | |
//! |---|---|
//! | Handles | CQs, SRQs, XRC receivers, QPs and their halves, regions, windows and address handles are closed or dropped at any step. At the end all that are left go in a random order, with the pool and the PD. |
//! | Requests | Writes, sends, datagrams, binds of both types and invalidations, signalled or not. They run at once, wait in a held fabric or behind a send, or are flushed. |
//! | Clients | They read, write, add and invalidate with their own keys, each other's, and revoked ones. |
//! | What is left out | Each episode leaves out some kinds of step, so some never poll and some never take an event. |
//!
//! The reference demands:
//!
//! - What a request names lives until the request ends. Each datagram reaches its own client, and a
//!   window or region does not close under a queued bind.
//! - With no poll, a QP that has gone gives back its buffers, its shared receives and its number. A
//!   census takes every free buffer and number to check that.
//! - A live key allows exactly its span and its rights. One client cannot invalidate another's key,
//!   or a region's.
//! - The `Remote` of an `Exposed` that has gone never works again, even once its key is back in
//!   use. A window's revoked key stays dead until 256 more keys have been issued; `docs/cards.md`
//!   has the longer distances. A type 2 window serves nobody once its QP has gone.
//! - An event or a completion names only the object that caused it.
//! - At the safe level, a wait for unsignalled requests yields them or says why it cannot.

mod access;
mod census;
mod client;
mod completions;
mod events;
mod keys;
mod links;
mod receives;
mod requests;

use std::any::Any;
use std::collections::BTreeMap;
use std::time::Duration;

use bareverbs::{CloseError, Cq, Device, Error, Features, Pd, Profile};
use bareverbs_model::{Card, Fabric, FabricOptions, Model, Resources};
use fastrand::Rng;

use crate::faults::{Weather, Wrecked};
use crate::memory::{Memory, Stock};
use crate::{Counts, Witness, node, say, weighted};
use census::Census;
use client::Client;
use keys::Keys;
use links::Link;
use receives::SharedQueue;
use requests::Address;

/// Names an object or a request in the reference. Unlike a card's numbers, it is never used again.
type Id = u64;

/// Little more than an episode uses at once, so that numbers soon return and a leak soon shows.
const PROFILE: Profile = Profile::small().qps(8).cqs(16).srqs(4).xrc_domains(4).regions(64);
/// A larger table leaves a Mellanox key fewer bits to vary, so its keys return sooner.
const MANY_REGIONS: u32 = 16384;
/// Enough buffers to fill every queue.
const BUFFERS: usize = 64;

pub struct Server<'a, L: Memory> {
    /// An entry stays after its handle has gone, for as long as another object may keep it alive.
    cqs: BTreeMap<Id, Option<Cq<L>>>,
    srqs: BTreeMap<Id, SharedQueue<L>>,
    links: BTreeMap<Id, Link<L>>,
    addresses: BTreeMap<Id, Address>,
    keys: Keys,
    stock: Stock<L>,
    pd: Pd,
    census: Census,
    clients: [Client; 2],
    weather: Weather,
    is_held: bool,
    /// How often a handle is closed rather than dropped.
    close_rate: f64,
    /// How often a request asks for no completion.
    silence_rate: f64,
    random: Rng,
    next_id: Id,
    verbose: bool,
    counts: &'a mut Counts,
}

type Step<'a, L> = fn(&mut Server<'a, L>) -> Result<(), Wrecked>;

/// A random entry of those that are `wanted`.
fn pick<T>(random: &mut Rng, all: &BTreeMap<Id, T>, wanted: impl Fn(&T) -> bool) -> Option<Id> {
    random.choice(Vec::from_iter(all.iter().filter(|(_, it)| wanted(it)).map(|(&id, _)| id)))
}

/// Closes the handle in `place`. One that is refused stays there.
fn close<T>(
    place: &mut Option<T>,
    close: impl FnOnce(T) -> Result<(), CloseError<T>>,
) -> Result<(), Error> {
    place.take().map_or(Ok(()), close).map_err(|refused| {
        *place = Some(refused.handle);
        refused.error
    })
}

impl<'a, L: Memory> Server<'a, L> {
    /// Each kind of step, and its greatest weight. The first few are part of every episode.
    const STEPS: [(Step<'a, L>, u32); 28] = [
        (Self::add_cq, 30),
        (Self::add_link, 40),
        (Self::end_link, 12),
        (Self::add_region, 20),
        (Self::end_cq, 4),
        (Self::add_srq, 10),
        (Self::end_srq, 4),
        (Self::disturb_link, 10),
        (Self::end_region, 20),
        (Self::change_region, 4),
        (Self::churn_regions, 1),
        (Self::add_window, 30),
        (Self::end_window, 20),
        (Self::add_address, 40),
        (Self::end_address, 15),
        (Self::post_data, 200),
        (Self::post_bind, 200),
        (Self::post_receives, 60),
        (Self::unblock, 30),
        (Self::send_message, 80),
        (Self::use_key, 150),
        (Self::use_revoked_key, 15),
        (Self::poll_some, 300),
        (Self::wait, 20),
        (Self::hold, 40),
        (Self::set_srq_limit, 6),
        (Self::take_events, 10),
        (Self::take_census, 4),
    ];
    const STEPS_OF_ALL: usize = 4;

    pub fn run(model: Model, seed: u64, verbose: bool, counts: &'a mut Counts) {
        let mut random = Rng::with_seed(seed);
        let fabric = Fabric::with(FabricOptions::new().seed(seed));
        let cards = Witness([(); 3].map(|()| fabric.add(model).unwrap()));
        let profile = if random.u32(..4) == 0 { PROFILE.regions(MANY_REGIONS) } else { PROFILE };
        let [server, clients @ ..] = &cards.0;
        let device = node::open(server, profile, &mut random);
        let clients = clients.each_ref().map(|card| node::open(card, PROFILE, &mut random));
        let (census, pd) = (Census::new(&device), device.create_pd().unwrap());
        let mut this = Self {
            cqs: BTreeMap::new(),
            srqs: BTreeMap::new(),
            links: BTreeMap::new(),
            addresses: BTreeMap::new(),
            keys: Keys::default(),
            stock: Stock::new(&pd, BUFFERS),
            pd,
            census,
            clients: clients.map(Client::new),
            weather: Weather::fair(server, device, random.fork()),
            is_held: false,
            close_rate: [0.0, 0.5][random.usize(..2)],
            silence_rate: [0.0, 0.3, 0.9][random.usize(..3)],
            random,
            next_id: 1,
            verbose,
            counts,
        };
        say!(this, "lifetimes, safe: {}, faults: {}", L::IS_SAFE, this.weather.describe());
        let is_whole = this.play().is_ok();
        this.drop_everything(is_whole);
        if is_whole {
            assert_eq!(Vec::from_iter(cards.0.iter().flat_map(Card::take_violations)), []);
        }
        for held in cards.0.iter().map(Card::resources) {
            assert!(held == Resources::default(), "the driver leaked {held:?}");
        }
    }

    fn play(&mut self) -> Result<(), Wrecked> {
        // Leaving steps out gives episodes that never poll, never take an event, or keep every window.
        let mut weights = Self::STEPS.map(|(_, most)| self.random.u32(most.div_ceil(10)..=most));
        for weight in &mut weights[Self::STEPS_OF_ALL..] {
            *weight *= u32::from(!self.one_in(5));
        }
        for _ in 0..self.random.u32(200..2000) {
            Self::STEPS[weighted(&mut self.random, &weights)].0(self)?;
            if self.weather.is_wrecked() {
                return Err(Wrecked);
            }
            self.forget_unused();
        }
        Ok(())
    }

    /// Forgets each object that has no handle, and that nothing keeps alive any more.
    fn forget_unused(&mut self) {
        let (links, stock) = (&self.links, &mut self.stock);
        let is_shared = |id| links.values().any(|link| link.srq == Some(id));
        for (_, srq) in self.srqs.extract_if(.., |&id, it| it.srq.is_none() && !is_shared(id)) {
            srq.inboxes.into_iter().for_each(|inbox| stock.release(inbox.loan));
        }
        self.cqs.retain(|id, cq| {
            cq.is_some()
                || links.values().any(|link| link.cqs.contains(id))
                || self.srqs.values().any(|srq| srq.cq == Some(*id))
        });
        self.keys.forget_unused(|id| requests::naming(links, id).next().is_some());
    }

    /// Drops every handle in a random order, with no poll. Some CQs outlive the last census.
    fn drop_everything(self, is_whole: bool) {
        say!(self, "drop everything");
        self.weather.count(self.counts);
        let Self { cqs, srqs, links, addresses, keys, stock, pd, mut census, .. } = self;
        let Self { weather, mut random, .. } = self;
        let (mut handles, mut last) = (keys.into_handles(), Vec::<Box<dyn Any>>::new());
        let (kept, dropped): (Vec<_>, Vec<_>) =
            cqs.into_values().flatten().partition(|_| random.bool());
        handles.extend(dropped.into_iter().map(|cq| Box::new(cq) as _));
        handles.extend(addresses.into_values().map(|address| Box::new(address) as _));
        handles.extend(srqs.into_values().flat_map(|it| it.srq).flat_map(|it| it.into_parts()));
        for Link { qp, parts, peer, .. } in links.into_values() {
            handles.extend(qp.into_iter().flat_map(|qp| qp.into_parts()).chain(parts));
            last.push(Box::new(peer));
        }
        // Raw memory has to outlive the requests that name it.
        if L::IS_SAFE { &mut handles } else { &mut last }.push(Box::new(stock));
        let closed = random.bool().then(|| pd.clone());
        handles.push(Box::new(pd));
        random.shuffle(&mut handles);
        for handle in handles {
            drop(handle);
            if random.u32(..8) == 0 {
                weather.fabric.hold(random.bool());
            }
        }
        drop(last);
        weather.fabric.hold(false);
        if is_whole {
            closed.map_or(Ok(()), Pd::close).expect("nothing uses the domain any more");
            for kind in census::KINDS {
                census.check(kind, if kind == census::Kind::Cq { kept.len() } else { 0 });
            }
        }
    }

    fn device(&self) -> &Device {
        self.pd.device()
    }

    fn has(&self, feature: Features) -> bool {
        self.device().info().features.contains(feature)
    }

    fn new_id(&mut self) -> Id {
        self.next_id += 1;
        self.next_id - 1
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    /// Chooses between closing a handle and dropping it, which counts as a verb.
    fn closes(&mut self, what: &str, id: Id) -> bool {
        let closes = self.random.f64() < self.close_rate;
        say!(self, "{what} {id}: {}", if closes { "close" } else { "drop" });
        self.counts.add("control verbs", 1);
        closes
    }

    fn hold(&mut self) -> Result<(), Wrecked> {
        let is_held = self.one_in(3);
        self.set_held(is_held);
        Ok(())
    }

    /// For a step that needs packets. It seldom ends a hold, so that a hold lasts for many steps.
    fn packets_flow(&mut self) -> bool {
        if self.is_held && self.one_in(12) {
            self.set_held(false);
        }
        !self.is_held
    }

    fn set_held(&mut self, is_held: bool) {
        if std::mem::replace(&mut self.is_held, is_held) != is_held {
            say!(self, "hold: {is_held}");
            self.weather.fabric.hold(is_held);
            self.come_to_rest(RNR_WAIT);
        }
    }
}

/// Longer than a sender waits for a receive before it tries again.
const RNR_WAIT: Duration = Duration::from_millis(1);
/// Longer than any card takes to flush a request.
const FLUSH_WAIT: Duration = Duration::from_millis(20);
