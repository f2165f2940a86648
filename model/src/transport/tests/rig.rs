//! Cards of the simplest kind, on one switch.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, VecDeque};
use alloc::sync::Arc;
use alloc::vec;
use alloc::vec::Vec;
use core::ops::Range;
use std::sync::Mutex;

use bareverbs::{Gid, Guid, Mtu, Psn, Qpn, Srqn};

use crate::subnet::{Identity, Port, PortEvent, RoceGid};
use crate::switch::Switch;
use crate::transport::*;
use crate::wire::{Bth, Frame, Headers, LinkLayer, Opcode};

pub(crate) const QPN: Qpn = Qpn(0x12_3456);
pub(crate) const KEY: u32 = 0x1234;
pub(crate) const QKEY: u32 = 0x1111_1111;
pub(crate) const MEMORY: usize = 1 << 16;

#[derive(Debug, Default)]
pub(crate) struct Queues {
    pub sends: VecDeque<SendWqe>,
    pub receives: VecDeque<RecvWqe>,
    srqn: Option<Srqn>,
}

#[derive(Debug, Default)]
pub(crate) struct Front {
    pub faults: crate::fault::Faults,
    pub memory: Vec<u8>,
    pub keys: Vec<u32>,
    pub shared: BTreeMap<Srqn, VecDeque<RecvWqe>>,
    pub groups: Vec<(Gid, Qpn)>,
    pub sent: Vec<(u64, Status)>,
    pub received: Vec<(u64, Result<Received, Status>)>,
    pub events: Vec<QpEvent>,
    pub port_events: Vec<PortEvent>,
    pub frames: Vec<Vec<u8>>,
}

impl Front {
    fn range(&self, key: u32, address: u64, length: usize) -> Result<Range<usize>, MemoryFault> {
        let end = address
            .checked_add(length as u64)
            .filter(|&end| end <= MEMORY as u64 && self.keys.contains(&key));
        end.map(|end| address as usize..end as usize).ok_or(MemoryFault)
    }
}

impl Host for Front {
    type Qp = Queues;

    fn faults(&mut self) -> &mut crate::fault::Faults {
        &mut self.faults
    }

    fn next_send(&mut self, qp: &mut Queues, wqe: &mut SendWqe) -> bool {
        qp.sends.pop_front().map(|next| *wqe = next).is_some()
    }

    fn next_recv(&mut self, qp: &mut Queues, wqe: &mut RecvWqe) -> bool {
        let queue = qp.srqn.and_then(|srqn| self.shared.get_mut(&srqn)).unwrap_or(&mut qp.receives);
        queue.pop_front().map(|next| *wqe = next).is_some()
    }

    fn check(&mut self, _: &mut Queues, range: Sge, _: Access) -> Result<(), MemoryFault> {
        self.range(range.key, range.address, range.length as usize).map(drop)
    }

    fn read(
        &mut self,
        _: &mut Queues,
        key: u32,
        address: u64,
        _: Access,
        into: &mut [u8],
    ) -> Result<(), MemoryFault> {
        self.range(key, address, into.len()).map(|range| into.copy_from_slice(&self.memory[range]))
    }

    fn write(
        &mut self,
        _: &mut Queues,
        key: u32,
        address: u64,
        _: Access,
        from: &[u8],
    ) -> Result<(), MemoryFault> {
        self.range(key, address, from.len()).map(|range| self.memory[range].copy_from_slice(from))
    }

    fn complete_send(&mut self, _: &mut Queues, wqe: &SendWqe, status: Status) {
        self.sent.push((wqe.tag, status));
    }

    fn complete_recv(&mut self, _: &mut Queues, wqe: &RecvWqe, result: Result<&Received, Status>) {
        self.received.push((wqe.tag, result.copied()));
    }

    fn qp_event(&mut self, _: &mut Queues, event: QpEvent) {
        self.events.push(event);
    }

    fn port_event(&mut self, _: u8, event: PortEvent) {
        self.port_events.push(event);
    }

    fn invalidate(&mut self, _: &mut Queues, key: u32, _: bool) -> Result<(), MemoryFault> {
        self.keys
            .iter()
            .position(|&valid| valid == key)
            .map(|index| _ = self.keys.remove(index))
            .ok_or(MemoryFault)
    }

    fn select_srq(&mut self, qp: &mut Queues, srqn: Srqn) -> bool {
        qp.srqn = Some(srqn);
        self.shared.contains_key(&srqn)
    }

    fn multicast_members(&mut self, _: u8, group: Gid, members: &mut Vec<Qpn>) {
        members.extend(self.groups.iter().filter(|entry| entry.0 == group).map(|entry| entry.1));
    }

    fn ethernet(&mut self, _: u8, frame: &[u8]) {
        self.frames.push(frame.to_vec());
    }
}

pub(crate) struct Card {
    pub engine: Engine<Queues>,
    pub front: Front,
}

impl Card {
    pub(crate) fn port(&mut self) -> &mut Port {
        self.engine.port_mut(1).unwrap()
    }

    pub(crate) fn post_on(&mut self, qpn: Qpn, wqe: SendWqe) {
        self.engine.front_mut(qpn).unwrap().sends.push_back(wqe);
        assert!(self.engine.doorbell(qpn));
    }

    pub(crate) fn post(&mut self, tag: u64, operation: Operation, sges: &[Sge]) {
        self.post_on(QPN, SendWqe { tag, operation, sges: sges.to_vec(), ..SendWqe::default() });
    }

    pub(crate) fn expect_on(&mut self, qpn: Qpn, tag: u64, sges: &[Sge]) {
        self.engine.front_mut(qpn).unwrap().receives.push_back(RecvWqe {
            tag,
            sges: sges.to_vec(),
            fault: None,
        });
    }

    pub(crate) fn expect(&mut self, tag: u64, sges: &[Sge]) {
        self.expect_on(QPN, tag, sges);
    }

    pub(crate) fn open(&mut self, qpn: Qpn, service: Service, attributes: &Attributes) {
        self.engine.create(qpn, service, Queues::default()).unwrap();
        for state in [State::Init, State::Rtr, State::Rts] {
            self.engine.modify(qpn, state, attributes).unwrap();
        }
    }

    pub(crate) fn modify(&mut self, to: State, change: impl FnOnce(&mut Attributes)) {
        let mut attributes = self.engine.attributes(QPN).unwrap();
        change(&mut attributes);
        self.engine.modify(QPN, to, &attributes).unwrap();
    }

    pub(crate) fn state(&self) -> State {
        self.engine.state(QPN).unwrap()
    }

    /// Each receive's tag, and its length or its error.
    pub(crate) fn lengths(&self) -> Vec<(u64, Result<u32, Status>)> {
        self.front
            .received
            .iter()
            .map(|(tag, result)| (*tag, result.map(|received| received.length)))
            .collect()
    }
}

/// What the cards are joined by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Medium {
    Local,
    Global,
    RoceV1,
    RoceIpv4,
    RoceIpv6,
}

impl Medium {
    pub(crate) const ALL: [Self; 5] =
        [Self::Local, Self::Global, Self::RoceV1, Self::RoceIpv4, Self::RoceIpv6];

    pub(crate) fn layer(self) -> LinkLayer {
        if matches!(self, Self::Local | Self::Global) {
            LinkLayer::InfiniBand
        } else {
            LinkLayer::Ethernet
        }
    }
}

pub(crate) struct Rig {
    pub switch: Switch,
    pub cards: Vec<Card>,
    pub now: u64,
    medium: Medium,
}

pub(crate) type Capture = Arc<Mutex<Vec<Vec<u8>>>>;

impl Rig {
    pub(crate) fn new(mut switch: Switch, medium: Medium, cards: u8) -> Self {
        let cards = (0..cards).map(|index| {
            let identity = Identity {
                node_guid: Guid(0x0002_c903_0000_0010 + 0x10 * u64::from(index)),
                vendor_id: 0x2c9,
                device_id: 0x1003,
                revision: 1,
                ports: 1,
                max_mtu: Mtu::B4096,
                gids: 8,
                pkeys: 40,
                description: "test card",
            };
            let mut port = Port::new(identity, 1, switch.attach(medium.layer()).unwrap());
            let address = match medium {
                Medium::RoceIpv4 => core::net::Ipv4Addr::new(192, 0, 2, index + 1).to_ipv6_mapped(),
                _ => core::net::Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, u16::from(index) + 1),
            };
            port.set_roce_gid(
                0,
                Some(RoceGid { gid: address.into(), v2: medium != Medium::RoceV1 }),
            );
            port.set_mac([2, 0, 0, 0, 0, index + 1]);
            port.set_enabled(true);
            let front = Front { memory: pattern(index), keys: vec![KEY], ..Front::default() };
            Card { engine: Engine::new(vec![port]), front }
        });
        let mut rig = Self { cards: cards.collect(), switch, now: 0, medium };
        rig.settle();
        rig
    }

    /// Two cards with a queue pair each, about to wrap their sequence numbers.
    pub(crate) fn connected(
        seed: u64,
        medium: Medium,
        service: Service,
        change: impl Fn(&mut Attributes),
    ) -> Self {
        let mut rig = Self::new(Switch::new(seed, true), medium, 2);
        for index in 0..2 {
            let mut attributes = rig.attributes_toward(1 - index);
            change(&mut attributes);
            rig.cards[index].open(QPN, service, &attributes);
        }
        rig
    }

    pub(crate) fn pair(service: Service) -> Self {
        Self::connected(0, Medium::Local, service, |_| {})
    }

    pub(crate) fn address_of(&mut self, card: usize) -> Address {
        let (port, medium) = (self.cards[card].port(), self.medium);
        let global = Global {
            dgid: port.gid(0).unwrap(),
            hop_limit: 64,
            traffic_class: 8,
            ..Global::default()
        };
        let (global, vlan) = (
            (medium != Medium::Local).then_some(global),
            (medium == Medium::RoceIpv6).then_some(5),
        );
        Address { dlid: port.lid(), sl: 3, global, mac: port.mac(), vlan, ..Address::default() }
    }

    pub(crate) fn attributes_toward(&mut self, card: usize) -> Attributes {
        Attributes {
            path: Path { port: 1, pkey_index: 0, ack_timeout: 8, address: self.address_of(card) },
            remote_qpn: QPN,
            send_psn: Psn(0xff_fff0),
            recv_psn: Psn(0xff_fff0),
            qkey: QKEY,
            remote_read: true,
            remote_write: true,
            remote_atomic: true,
            max_reads_out: 4,
            max_reads_in: 4,
            retry_count: 7,
            rnr_retry: 7,
            min_rnr_timer: 1,
            ..Attributes::default()
        }
    }

    pub(crate) fn step(&mut self) -> bool {
        let busy = self.switch.step(self.now);
        self.cards.iter_mut().fold(busy, |busy, card| {
            card.engine.step(&mut card.front, &mut self.switch, self.now) | busy
        })
    }

    /// Steps until only time can change anything.
    pub(crate) fn settle(&mut self) {
        assert!((0..1_000_000).any(|_| !self.step()), "the fabric never comes to rest");
    }

    /// Lets time pass until nothing is left to do.
    pub(crate) fn run(&mut self) {
        for _ in 0..100_000 {
            self.settle();
            let deadlines = self.cards.iter().filter_map(|card| card.engine.next_deadline());
            let Some(deadline) = deadlines.chain(self.switch.next_deadline()).min() else { return };
            assert!(deadline > self.now, "a deadline has passed while the fabric was at rest");
            self.now = deadline;
        }
        panic!("the timers never end");
    }

    pub(crate) fn capture(&mut self) -> Capture {
        let capture = Capture::default();
        let sink = capture.clone();
        self.switch.set_tap(Some(Box::new(move |packet| {
            sink.lock().unwrap().push(packet.bytes.to_vec())
        })));
        capture
    }
}

/// The headers of captured InfiniBand packets.
pub(crate) fn headers(capture: &Capture) -> Vec<Headers> {
    let parse = |bytes: &Vec<u8>| {
        let mut frame = Frame::default();
        frame.fill(&bytes[..bytes.len() - 2]);
        frame.parse(LinkLayer::InfiniBand).unwrap().headers
    };
    capture.lock().unwrap().iter().map(parse).collect()
}

pub(crate) fn opcodes(capture: &Capture) -> Vec<Opcode> {
    headers(capture).iter().map(|headers| headers.bth.get(Bth::OPCODE)).collect()
}

/// What a card's memory holds at first.
pub(crate) fn pattern(card: u8) -> Vec<u8> {
    let mut memory = vec![0; MEMORY];
    fastrand::Rng::with_seed(card.into()).fill(&mut memory);
    memory
}

pub(crate) fn sge(address: u64, length: u32) -> Sge {
    Sge { address, length, key: KEY }
}

pub(crate) fn remote(address: u64) -> Remote {
    Remote { address, key: KEY }
}

pub(crate) fn write(address: u64) -> Operation {
    Operation::Write { remote: remote(address), immediate: None }
}
