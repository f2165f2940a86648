//! Everything inside a fabric's lock, and how it is stepped through time.

use alloc::boxed::Box;
use alloc::sync::Arc;
use alloc::vec::Vec;
use core::ops::Range;

use bareverbs::Guid;
use bareverbs::hal::Directory;

use crate::fault::tally;
use crate::function::FrontEnd;
use crate::pace::Pace;
use crate::subnet::PortSet;
use crate::switch::Switch;
use crate::transport::Recheck;
use crate::{CardSpec, Error, Fault, FaultSpec, Time, When, families};

/// The most steps that one call takes, so that no driver can keep the lock for ever.
const STEP_BUDGET: u32 = 1024;
/// How often a card with no polling host looks at the failed queues that have no doorbell.
const RECHECK_PERIOD: u64 = 10_000_000;
/// With many of those it looks less often, so that they take a fixed share of the time.
const RECHECK_PERIOD_EACH: u64 = 20_000;
/// Node GUIDs count up from here, with room for their ports. The bit 0x02 marks them as local.
const FIRST_GUID: u64 = 0x0202_c903_0000_0100;

pub(crate) fn node_guid(index: usize) -> Guid {
    Guid(FIRST_GUID + 0x10 * index as u64)
}

pub(crate) struct Seat {
    front: Box<dyn FrontEnd>,
    /// The switch's ports that it is cabled to.
    ports: PortSet,
    /// A host or slot holds the card.
    pub(crate) taken: bool,
}

pub(crate) struct World {
    pub(crate) switch: Switch,
    pub(crate) seats: Vec<Seat>,
    /// The fabric's time in nanoseconds.
    pub(crate) now: u64,
    pub(crate) pace: Pace,
    pub(crate) held: bool,
    /// Threads that wait for another to cause an interrupt.
    pub(crate) sleepers: usize,
    /// The faults that cards get when they are added.
    planned: Vec<FaultSpec>,
    seed: u64,
    /// How many cards come before its first, in other processes.
    pub(crate) first_card: usize,
    /// On a shared fabric, the other cards' listeners.
    pub(crate) directory: Option<Arc<dyn Directory>>,
    next_recheck: u64,
}

impl World {
    pub(crate) fn new(switch: Switch, seed: u64, time: Time) -> Self {
        Self {
            switch,
            seats: Vec::new(),
            now: 0,
            pace: Pace::new(time),
            held: false,
            sleepers: 0,
            planned: Vec::new(),
            seed,
            first_card: 0,
            directory: None,
            next_recheck: 0,
        }
    }

    pub(crate) fn add(&mut self, spec: &CardSpec) -> Result<(usize, Guid), Error> {
        let index = self.seats.len();
        let guid = node_guid(self.first_card + index);
        let mut front = families::build(spec, guid, self.seed ^ guid.0, &mut self.switch)?;
        let jacks = (1..=spec.ports).filter_map(|number| Some(front.port(number)?.jack().number()));
        let ports = jacks.fold(PortSet::default(), PortSet::with);
        self.seats.push(Seat { front, ports, taken: false });
        self.planned.clone().into_iter().for_each(|planned| self.offer(index, planned));
        Ok((index, guid))
    }

    pub(crate) fn arm(&mut self, spec: FaultSpec) {
        if spec.card.is_none() && spec.fault.is_on_the_wire() {
            return self.switch.add_fault(PortSet::ALL, spec.fault, spec.when);
        }
        (0..self.seats.len()).for_each(|index| self.offer(index, spec));
        self.planned.push(spec);
    }

    fn offer(&mut self, index: usize, FaultSpec { fault, when, card }: FaultSpec) {
        if card.is_none_or(|card| card == self.first_card + index + 1) {
            self.inject(index, fault, when);
        }
    }

    pub(crate) fn inject(&mut self, index: usize, fault: Fault, when: When) {
        // Each packet has its own occasions, whether or not a tap is watching.
        self.switch.send_singly();
        match fault.is_on_the_wire() {
            true => self.switch.add_fault(self.seats[index].ports, fault, when),
            false => self.card(index).function().faults.add(fault, when),
        }
    }

    /// The cards that `only` stands for, and their ports unless that is all.
    fn scope(&self, only: Option<usize>) -> (Range<usize>, Option<PortSet>) {
        (only.map_or(0..self.seats.len(), |it| it..it + 1), only.map(|it| self.seats[it].ports))
    }

    /// Disarms the faults of one card, or all.
    pub(crate) fn clear_faults(&mut self, only: Option<usize>) {
        let (cards, ports) = self.scope(only);
        self.switch.faults(ports).for_each(|faults| faults.clear());
        if only.is_none() {
            self.planned.clear();
        }
        for index in cards {
            let front = self.card(index);
            front.function().faults.clear();
            if core::mem::take(&mut front.function().removed) {
                front.reset_function();
            }
        }
        self.run();
    }

    /// What has struck in one card, or anywhere.
    pub(crate) fn strikes(&mut self, only: Option<usize>) -> Vec<(Fault, u64)> {
        let ((cards, ports), mut sum) = (self.scope(only), Vec::new());
        cards.for_each(|index| tally(&mut sum, &self.card(index).function().faults.strikes));
        self.switch.faults(ports).for_each(|faults| tally(&mut sum, &faults.strikes));
        sum
    }

    /// A card, with its clock brought up to date.
    pub(crate) fn card(&mut self, index: usize) -> &mut (dyn FrontEnd + 'static) {
        let front = &mut *self.seats[index].front;
        front.function().now = self.now;
        front
    }

    pub(crate) fn step(&mut self) -> bool {
        let mut busy = !self.held && self.switch.step(self.now);
        for Seat { front, .. } in &mut self.seats {
            front.function().now = self.now;
            busy |= front.step_firmware();
            busy |= !self.held && front.step_transport(&mut self.switch, self.now);
            while let Some(fault) = front.function().faults.sudden.pop() {
                if fault == Fault::Fatal { front.fail() } else { front.function().signal(0) }
            }
        }
        busy
    }

    /// Steps until nothing more can happen now, and tells whether anything did.
    pub(crate) fn run(&mut self) -> bool {
        (0..STEP_BUDGET).take_while(|_| self.step()).count() != 0
    }

    /// Has the cards look for receives that were posted to failed queue pairs.
    pub(crate) fn recheck(&mut self, which: Recheck) {
        let fronts = self.seats.iter_mut().map(|seat| &mut seat.front);
        let looked_at: usize =
            fronts.filter(|front| front.needs_recheck()).map(|front| front.recheck(which)).sum();
        let period = RECHECK_PERIOD.max(looked_at as u64 * RECHECK_PERIOD_EACH);
        self.next_recheck = self.now.saturating_add(period);
    }

    /// When a timer of a card or the switch next runs out.
    pub(crate) fn next_timer(&self) -> Option<u64> {
        let fronts = self.seats.iter().map(|seat| &seat.front);
        let firmware = fronts.clone().map(|front| front.firmware_deadline());
        let transport = fronts.map(|front| front.transport_deadline());
        let packets = transport.chain([self.switch.next_deadline()]).filter(|_| !self.held);
        firmware.chain(packets).flatten().min()
    }

    /// The same, or when failed queues are next looked at.
    pub(crate) fn next_deadline(&self) -> Option<u64> {
        let recheck = self.seats.iter().any(|seat| seat.front.needs_recheck());
        self.next_timer().into_iter().chain(recheck.then_some(self.next_recheck)).min()
    }

    /// Runs each timer up to `end` at its own time, unless `done` says to stop sooner.
    pub(crate) fn advance(&mut self, end: u64, mut done: impl FnMut(&mut Self) -> bool) {
        if end >= self.next_recheck {
            self.recheck(Recheck::All);
            if self.held {
                let (switch, now) = (&mut self.switch, self.now);
                self.seats.iter_mut().for_each(|seat| seat.front.flush_failed(switch, now));
            }
        }
        for _ in 0..STEP_BUDGET {
            let busy = self.step();
            if done(self) {
                return;
            }
            match self.next_timer() {
                _ if busy => {}
                Some(timer) if timer <= end => self.now = self.now.max(timer),
                _ => break,
            }
        }
        self.now = self.now.max(end);
    }
}
