//! A traffic episode, from opening the cards to closing them.

use std::time::Duration;

use bareverbs::{AddressHandle, Exposed, Profile, Qpn};
use bareverbs_model::{CardSpec, Fabric, FabricOptions, Model, Resources, Rule};
use fastrand::Rng;

use crate::faults::{Weather, Wrecked};
use crate::handles::Pane;
use crate::ledger::{Flow, Terms};
use crate::memory::Memory;
use crate::node::{self, CQS, Node};
use crate::queues::{Kind, Qp, Shape};
use crate::{Counts, Witness, say, weighted};

/// It has few numbers, so they are soon used again.
const PROFILE: Profile =
    Profile::small().qps(40).cqs(32).srqs(8).xrc_domains(8).regions(128).pages(8192);

/// A queue pair, which lives on the node with its own index in its link.
pub struct End<L: Memory> {
    /// None once it has been dropped or closed.
    pub qp: Option<Qp<L>>,
    pub qpn: Qpn,
    /// Whether it is connected. One that has failed still is.
    pub is_up: bool,
    pub shape: Shape,
    /// Where its sends and its receives complete.
    pub cqs: [usize; 2],
    pub shared: Option<usize>,
    pub target: Exposed,
    pub address: Option<AddressHandle>,
    pub pane: Option<Pane>,
    /// Whether its requests may be all that keeps a dropped handle alive.
    pub keeps_handles: bool,
}

/// Two queue pairs that talk to each other.
pub struct Link<L: Memory> {
    pub kind: Kind,
    pub ends: [End<L>; 2],
    /// By their sending end.
    pub flows: [Flow<L>; 2],
    /// The program has done something that fails it.
    pub is_doomed: bool,
    /// How many faults that end connections had struck before it was connected.
    pub breaks: u64,
}

pub struct World<'a, L: Memory> {
    pub links: Vec<Link<L>>,
    pub nodes: [Node<L>; 2],
    /// Both nodes are one card.
    pub is_loopback: bool,
    pub weather: Weather,
    pub random: Rng,
    /// The next request's identifier.
    pub next_id: u64,
    pub verbose: bool,
    pub counts: &'a mut Counts,
}

type Step<'a, L> = fn(&mut World<'a, L>) -> Result<(), Wrecked>;

impl<'a, L: Memory> World<'a, L> {
    /// Each kind of step, and its greatest weight. The first few need no firmware.
    const STEPS: [(Step<'a, L>, u32); 14] = [
        (Self::post_sends, 300),
        (Self::post_receives, 300),
        (Self::poll_some, 400),
        (Self::pass_time, 60),
        (Self::hold, 10),
        (Self::arm, 30),
        (Self::take_events, 10),
        (Self::add_link, 12),
        (Self::disturb_link, 8),
        (Self::resize, 16),
        (Self::replace_cq, 4),
        (Self::replace_shared, 4),
        (Self::replace_handle, 20),
        (Self::settle, 3),
    ];
    const DATA_PATH_STEPS: usize = 5;

    pub fn run(model: Model, seed: u64, verbose: bool, counts: &'a mut Counts) {
        let mut random = Rng::with_seed(seed);
        let fabric = Fabric::with(FabricOptions::new().seed(seed));
        let spec = CardSpec::new(model).large_entries(random.bool()).blueflame(random.bool());
        let mut open = || {
            let card = fabric.add(spec).unwrap();
            let device = node::open(&card, PROFILE, &mut random);
            (card, device)
        };
        let first = open();
        let is_loopback = seed % 10 < 2;
        let second = if is_loopback { first.clone() } else { open() };
        let (cards, devices) = (Witness([first.0, second.0]), [first.1, second.1]);

        let nodes = devices.each_ref().map(Node::new);
        let weather = Weather::new(cards.0.clone(), devices, random.fork());
        let mut world = Self {
            links: Vec::new(),
            nodes,
            is_loopback,
            weather,
            random,
            next_id: 1,
            verbose,
            counts,
        };
        say!(world, "safe: {}, faults: {}", L::IS_SAFE, world.weather.describe());
        world.play();
        let (is_wrecked, may_leak) = (world.weather.is_wrecked(), world.weather.may_leak);
        drop(world);
        for card in &cards.0 {
            // The driver takes no more events from a failed card.
            let mut violations = card.take_violations();
            violations.retain(|it| !is_wrecked || it.rule() != Rule::EventOverrun);
            assert_eq!(violations, [], "the driver broke a rule");
            let held = card.resources();
            assert!(held == Resources::default() || may_leak, "the driver leaked {held:?}");
        }
    }

    fn play(&mut self) {
        // Uneven weights give episodes that keep their queues full, and others that keep them empty.
        let weights = Self::STEPS.map(|(_, most)| self.random.u32(most.div_ceil(10)..=most));
        let steps = self.random.u32(300..3000);
        let doom = (self.random.u32(..3) == 0).then(|| steps - 200);
        let mut outcome = self.add_link();
        for step in 0..steps {
            if Some(step) == doom && !self.weather.is_wrecked() {
                let fault = self.weather.doom();
                say!(self, "arm {fault:?}");
            }
            let is_whole = outcome.is_ok() && !self.weather.is_wrecked();
            let weights = if is_whole { &weights[..] } else { &weights[..Self::DATA_PATH_STEPS] };
            outcome = Self::STEPS[weighted(&mut self.random, weights)].0(self).and(outcome);
        }
        self.weather.calm();
        if !self.weather.is_wrecked() {
            self.settle().unwrap();
        }
        self.wind_down();
        self.weather.count(self.counts);
    }

    /// Gets every request back, whatever state the cards are in.
    fn wind_down(&mut self) {
        say!(self, "wind down");
        while let Some(link) = self.links.len().checked_sub(1) {
            for side in 0..2 {
                self.drain(link, side).expect("a drain should work on any card");
            }
            self.remove_link(link);
        }
        for side in 0..2 {
            for slot in 0..2 {
                self.remove_shared(side, slot).expect("no fault is left");
            }
            (0..CQS).for_each(|cq| self.poll_dry(side, cq));
            if !self.weather.may_leak {
                self.nodes[side].stock.assert_whole();
            }
        }
    }

    pub fn terms(&self, link: usize) -> Terms {
        let (Link { kind, is_doomed, breaks, .. }, weather) = (&self.links[link], &self.weather);
        Terms {
            kind: *kind,
            may_fail: *is_doomed || weather.breaks() != *breaks || weather.is_wrecked(),
            is_noisy: weather.is_noisy(),
            has_lied: weather.has_lied(),
        }
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.u32(..count) == 0
    }

    /// A random link, and one of its ends.
    pub fn some_end(&mut self) -> Option<(usize, usize)> {
        Some((self.random.choice(0..self.links.len())?, self.random.usize(..2)))
    }

    /// A random node, and one of its completion queues.
    pub fn some_cq(&mut self) -> (usize, usize) {
        (self.random.usize(..2), self.random.usize(..CQS))
    }

    fn pass_time(&mut self) -> Result<(), Wrecked> {
        self.weather.pass(Duration::from_micros(1 << self.random.u32(..13)));
        Ok(())
    }

    fn hold(&mut self) -> Result<(), Wrecked> {
        let is_held = self.one_in(3);
        say!(self, "hold: {is_held}");
        self.weather.fabric.hold(is_held);
        Ok(())
    }
}
