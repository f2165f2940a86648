//! What goes wrong in an episode, and what that excuses.

use std::time::Duration;

use bareverbs::{Device, Error, Result, Status};
use bareverbs_model::{Card, Fabric, Fault, When};
use fastrand::Rng;

use crate::Counts;

/// A reliable connection must make these good.
const NOISE: [Fault; 4] =
    [Fault::PacketLoss, Fault::PacketDuplication, Fault::PacketReordering, Fault::PacketCorruption];
/// These must change nothing.
const HARMLESS: [Fault; 2] = [Fault::LostInterrupt, Fault::SpuriousInterrupt];
/// These end connections.
const BREAKS: [Fault; 5] = [
    Fault::SendStatus(Status::LocalProtection),
    Fault::SendStatus(Status::RemoteOperation),
    Fault::ReceiveStatus(Status::LocalProtection),
    Fault::LinkFlap(Duration::from_millis(1)),
    Fault::LinkFlap(Duration::from_millis(100)),
];
/// These fail one control verb, which must work when it is tried again.
const REFUSALS: [Fault; 2] = [Fault::Allocation, Fault::CommandStatus { opcode: None, status: 3 }];
/// After one of these, all that is left is to get every request back and close the card.
const WRECKS: [Fault; 6] = [
    Fault::Dma,
    Fault::CqOverrun,
    Fault::MalformedCqe,
    Fault::Fatal,
    Fault::Removal,
    Fault::CommandHang { opcode: None },
];

/// A card can no longer be relied on.
#[derive(Debug)]
pub struct Wrecked;

pub struct Weather {
    pub fabric: Fabric,
    cards: [Card; 2],
    devices: [Device; 2],
    random: Rng,
    /// What strikes all through the episode, and at which rate.
    standing: Vec<(Fault, f64)>,
    /// How often a control verb meets a refusal.
    refusal_rate: f64,
    wreck: Option<Fault>,
    /// The driver has stopped a card that would not give something back.
    is_halted: bool,
    /// A command of a drop has failed, so the driver must keep what the card may still use.
    pub may_leak: bool,
}

impl Weather {
    pub fn new(cards: [Card; 2], devices: [Device; 2], mut random: Rng) -> Self {
        let mut standing = Vec::new();
        for (faults, most) in [(&NOISE[..], 0.02), (&HARMLESS[..], 0.3), (&BREAKS[..], 0.002)] {
            if random.bool() {
                let rates = faults.iter().map(|&fault| (fault, most * (2.0 * random.f64() - 1.0)));
                standing.extend(rates.filter(|(_, rate)| *rate > 0.0));
            }
        }
        Self::with(standing, cards, devices, random)
    }

    /// No fault but refusals, on one card.
    pub fn fair(card: &Card, device: Device, random: Rng) -> Self {
        Self::with(Vec::new(), [card.clone(), card.clone()], [device.clone(), device], random)
    }

    fn with(
        standing: Vec<(Fault, f64)>,
        cards: [Card; 2],
        devices: [Device; 2],
        mut random: Rng,
    ) -> Self {
        let (fabric, refusal_rate) = (cards[0].fabric().clone(), [0.0, 0.3][random.usize(..2)]);
        let weather = Self {
            fabric,
            cards,
            devices,
            random,
            standing,
            refusal_rate,
            wreck: None,
            is_halted: false,
            may_leak: false,
        };
        weather.restore();
        weather
    }

    pub fn describe(&self) -> String {
        format!("{:?}, refusals at {}", self.standing, self.refusal_rate)
    }

    /// Arms the standing faults, and no others.
    fn restore(&self) {
        self.fabric.clear_faults();
        for &(fault, rate) in &self.standing {
            self.cards.iter().for_each(|card| card.inject(fault, When::Rate(rate)));
        }
    }

    fn struck(&self, faults: &[Fault]) -> u64 {
        let strikes = self.fabric.strikes().into_iter();
        strikes.filter(|(fault, _)| faults.contains(fault)).map(|(_, times)| times).sum()
    }

    fn has(&self, faults: &[Fault]) -> bool {
        self.standing.iter().any(|(fault, _)| faults.contains(fault))
    }

    pub fn is_noisy(&self) -> bool {
        self.has(&NOISE)
    }

    /// How many faults have struck that end connections.
    pub fn breaks(&self) -> u64 {
        if self.has(&BREAKS) { self.struck(&BREAKS) } else { 0 }
    }

    /// Arms a fault that wrecks a card, some way ahead.
    pub fn doom(&mut self) -> Fault {
        let fault = WRECKS[self.random.usize(..WRECKS.len())];
        self.cards[self.random.usize(..2)].inject(fault, When::Nth(self.random.u64(1..60)));
        *self.wreck.insert(fault)
    }

    pub fn is_wrecked(&self) -> bool {
        self.is_halted || self.wreck.is_some_and(|fault| self.struck(&[fault]) != 0)
    }

    pub fn has_lied(&self) -> bool {
        self.wreck == Some(Fault::MalformedCqe) && self.is_wrecked()
    }

    /// Ends all faults, but revives no card.
    pub fn calm(&mut self) {
        self.refusal_rate = 0.0;
        if !self.is_wrecked() {
            self.fabric.clear_faults();
        }
    }

    /// Drops a handle, which has no way to report a fault.
    pub fn discard<T>(&mut self, handle: T) {
        self.freeing(true, |_| drop(handle));
    }

    /// Runs a call that ends requests. If it `may_free` a dropped handle that one of them kept
    /// alive, then it has no way to report a fault in that either, and so meets no refusal.
    pub fn freeing<T>(&mut self, may_free: bool, call: impl FnOnce(&mut Self) -> T) -> T {
        let is_exposed = may_free && self.wreck == Some(Fault::Dma) && !self.is_wrecked();
        let rate = self.refusal_rate;
        self.refusal_rate = if may_free { 0.0 } else { rate };
        let outcome = call(self);
        self.refusal_rate = rate;
        self.may_leak |= is_exposed && self.is_wrecked();
        outcome
    }

    /// Lets time pass.
    pub fn pass(&self, time: Duration) {
        self.fabric.advance_to(self.fabric.now() + time);
    }

    /// Runs a control verb until it works, perhaps with a refusal at one of its steps. It may fail
    /// only where a fault has struck.
    #[track_caller]
    pub fn attempt<T>(
        &mut self,
        counts: &mut Counts,
        mut verb: impl FnMut() -> Result<T>,
    ) -> Result<T, Wrecked> {
        for _ in 0..1000 {
            let before =
                (self.wreck.is_none() && self.random.f64() < self.refusal_rate).then(|| {
                    let (fault, step) = (REFUSALS[self.random.usize(..2)], self.random.u64(1..8));
                    self.cards.iter().for_each(|card| card.inject(fault, When::Nth(step)));
                    self.struck(&REFUSALS)
                });
            let outcome = verb();
            counts.add("control verbs", 1);
            let is_refused = before
                .inspect(|_| self.restore())
                .is_some_and(|before| self.struck(&REFUSALS) != before);
            self.is_halted |= is_refused && self.devices.iter().any(|it| it.service().is_err());
            match outcome {
                Ok(value) => return Ok(value),
                Err(_) if self.is_wrecked() => return Err(Wrecked),
                Err(_) if is_refused => counts.add("control verbs refused", 1),
                Err(Error::PortDown { .. } | Error::NoSubnetManager { .. })
                    if self.breaks() != 0 =>
                {
                    self.pass(Duration::from_millis(20));
                }
                Err(error) => panic!("a verb failed with no cause: {error}"),
            }
        }
        panic!("a verb never works");
    }

    pub fn count(&self, counts: &mut Counts) {
        counts.add("faults struck", self.fabric.strikes().iter().map(|(_, times)| times).sum());
        counts.add("cards wrecked", self.is_wrecked().into());
    }
}
