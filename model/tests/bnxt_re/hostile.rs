//! A driver that does anything at all. The card must neither panic nor hang, and must recover.

use std::collections::HashSet;

use bareverbs::Qpn;
use bareverbs::bnxt_re::layout::*;
use bareverbs::hal::Platform;
use bareverbs_model::Command;
use fastrand::Rng;

use crate::driver::*;
use crate::ethernet::*;
use crate::keys;
use crate::rings::*;

const SEEDS: u64 = 100;
const ACTIONS: usize = 250;

struct Vandal {
    random: Rng,
    end: End,
    interface: Interface,
    /// Requests and commands that once worked, or would have.
    calls: Vec<(u16, Vec<u8>)>,
    /// Work requests that would succeed, and their lengths.
    requests: Vec<([u8; 32], u32)>,
    peer: [u8; 6],
}

impl Vandal {
    fn new(random: Rng, mut end: End, (target, qpn, peer): ((u64, u32), u32, [u8; 6])) -> Self {
        let interface = Interface::new(&mut end.driver);
        end.driver.allow_atomics();
        let [window, region] = [KeyKind::WINDOW_2B, KeyKind::PHYSICAL_REGION]
            .map(|kind| keys::allocate(&mut end, kind));
        let datagram = (SendWqe(rdma(WqeOpcode::SEND, target, 100).0).with(SendWqe::QKEY, QKEY))
            .with(SendWqe::DESTINATION_QPN, Qpn(qpn))
            .with(SendWqe::AH, end.ah);
        let requests = vec![
            (datagram.0, 100),
            (rdma(WqeOpcode::WRITE_IMMEDIATE, target, 3000).0, 3000),
            (rdma(WqeOpcode::READ, target, 3000).0, 3000),
            (fetch_add(target, 1).0, 8),
            (keys::bind(&end, window).with(BindWqe::TYPE_2, true).0, 0),
            (keys::register(&mut end, region).0, 0),
            (keys::invalidate(window).0, 0),
            (keys::invalidate(region).0, 0),
        ];
        let log = end.driver.card.take_commands().into_iter();
        let mut calls: Vec<_> =
            log.skip(2).map(|Command { opcode, inbox, .. }| (opcode, inbox)).collect();
        let resize = ResizeCq::ZERO.with(ResizeCq::CQ, end.cq).with(ResizeCq::ENTRIES, CQ_DEPTH);
        let resize = resize.with(ResizeCq::ADDRESS, end.driver.allocate(PAGE));
        let mut add = |opcode: Opcode, command: &[u8]| {
            calls.push((COMMAND_BIT | u16::from(opcode.0), command.to_vec()));
        };
        add(Opcode::RESIZE_CQ, &resize.0);
        add(Opcode::MODIFY_QP, &end.step(QpState::RESET, &end).0);
        [end.qpn, end.cq, end.srq].into_iter().for_each(|it| add(Opcode::QUERY_QP, &id(it).0));
        Self { random, end, interface, calls, requests, peer }
    }

    fn scribble(&mut self, address: u64, length: usize) {
        scribble(&mut self.random, &self.end.driver, address, length);
    }

    fn maybe_scribble(&mut self, address: u64, length: usize) {
        if self.random.u8(..4) == 0 {
            self.scribble(address, length);
        }
    }

    /// Repeats a call slightly changed, or its body under a neighbouring opcode.
    fn call(&mut self) {
        let random = &mut self.random;
        let (opcode, mut body) = random.choice(&self.calls).unwrap().clone();
        mutate(random, &mut body);
        let opcode = opcode.wrapping_add(random.u16(..16).saturating_sub(11));
        match opcode & COMMAND_BIT {
            0 => _ = self.end.driver.request(RequestKind(opcode), body),
            _ => _ = self.end.driver.command(Opcode(opcode as u8), body),
        }
    }

    fn ring_anything(&mut self) {
        let (random, end) = (&mut self.random, &self.end);
        let id = random.choice([FIRST.into(), end.qpn, end.cq, end.srq]).unwrap();
        let mut doorbell = doorbell(DoorbellKind(random.u8(..16)), id, random.u32(..DEPTH), DEPTH);
        doorbell.set(Doorbell::PATH, DoorbellPath(random.u8(..2)));
        doorbell.set(Doorbell::VALID, random.bool());
        if random.u8(..4) == 0 {
            mutate(random, &mut doorbell.0);
        }
        end.driver.ring(random.u32(..2), doorbell);
    }

    fn transmit(&mut self) {
        let frame = segment(self.peer, &vec![0; self.random.usize(..3000)]);
        let options = cut_into(1000).with(TransmitOptions::INSERT_VLAN, self.random.bool());
        let entries = self.interface.build(&self.end.driver, &frame, options);
        self.maybe_scribble(entries, 2 * RING_ENTRY_SIZE);
        self.scribble(self.interface.outgoing + 12, 16);
        self.interface.ring(&self.end.driver);
    }

    fn act(&mut self) {
        match self.random.u8(..32) {
            0..8 => self.call(),
            8..14 => {
                let &(header, length) = self.random.choice(&self.requests).unwrap();
                let slot = self.end.build(header, length);
                self.maybe_scribble(slot, 3 * SLOT_SIZE);
                self.end.ring();
            }
            14..17 => {
                let slot = self.end.post_receive();
                self.maybe_scribble(slot, 3 * SLOT_SIZE);
            }
            17..20 => self.transmit(),
            20..23 => {
                let entry = self.interface.offer(&self.end.driver);
                self.maybe_scribble(entry, RING_ENTRY_SIZE);
            }
            23..25 => _ = (self.end.poll(), self.interface.poll(&self.end.driver)),
            25..29 => self.ring_anything(),
            29 => {
                let offset = self.random.u64(..self.end.driver.used() as u64);
                self.scribble(self.end.driver.base() + offset, PAGE);
            }
            30 if self.random.u8(..8) == 0 => {
                let mut setup = CommandQueueSetup::ZERO.with(CommandQueueSetup::EVENT_RING, FIRST);
                setup.set(CommandQueueSetup::ADDRESS, self.end.driver.base());
                setup.set(CommandQueueSetup::SLOTS, 1 << self.random.u8(..14));
                setup.0[12..].copy_from_slice(&[self.random.u8(..), 0, 0, 0x80]);
                mutate(&mut self.random, setup.as_mut());
                self.end.driver.put(REGISTER_BAR, COMMAND_QUEUE_SETUP, setup);
                self.end.driver.put(REGISTER_BAR, COMMAND_TRIGGER, 1u32.to_le_bytes());
            }
            _ => self.end.driver.host.idle(),
        }
    }
}

#[test]
fn a_card_survives_a_hostile_driver_and_works_after_a_reset() {
    let mut broken = HashSet::new();
    for seed in 0..SEEDS {
        let random = &mut Rng::with_seed(seed);
        let [a, b] = End::pair(Shape {
            kind: random.choice([QpKind::RC, QpKind::RC, QpKind::UD]).unwrap(),
            network: random.choice([Network::V1, Network::V2_IPV4, Network::V2_IPV6]).unwrap(),
            shares_receives: random.bool(),
        });
        let [to_a, to_b] = [&a, &b].map(|end| (end.target(), end.qpn, end.driver.mac));
        let mut sides = [(a, to_b), (b, to_a)].map(|(end, to)| Vandal::new(random.fork(), end, to));
        (0..ACTIONS).for_each(|_| sides[random.usize(..2)].act());
        sides.iter().for_each(|side| side.end.driver.card.remove());
        let cards = sides.map(|side| {
            broken.extend(side.end.driver.broken());
            side.end.driver.card.clone()
        });
        if seed % 10 == 0 {
            cards.iter().for_each(|card| card.clear_faults());
            let [mut a, b] = End::join(cards.map(|card| End::new(Driver::open_on(&card), RC)));
            assert_eq!(a.write_to(b.target(), 8), SendStatus::OK, "seed {seed}");
        }
    }
    assert!(broken.len() >= 15, "the driver only got as far as {broken:?}");
}

#[test]
fn any_backing_store_is_either_refused_or_usable() {
    let (random, mut driver) = (&mut Rng::with_seed(1), Driver::cold());
    driver.reset();
    let accepted = (0..3000).filter(|_| {
        let mut store = driver.store;
        mutate(random, &mut store.0);
        driver.demand(RequestKind::FUNC_RESET, []);
        let status = driver.request(RequestKind::FUNC_BACKING_STORE_CFG, store);
        assert_eq!(status == Some(RequestStatus::OK), driver.broken().is_empty());
        status == Some(RequestStatus::OK)
    });
    assert!((500..2500).contains(&accepted.count()));
}
