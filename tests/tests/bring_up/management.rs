//! The host's part in subnet management. The test is the manager, and sends from a second card.
//!
//! Offsets are those of the InfiniBand specification, and not taken from the driver.

use std::sync::mpsc::{Receiver, channel};

use bareverbs::Lid;

use super::*;

const PERMISSIVE: u16 = 0xffff;
const GET: u8 = 0x01;
const SET: u8 = 0x02;
const TRAP: u8 = 0x05;
const TRAP_REPRESS: u8 = 0x07;
const RESPONSE: u8 = 0x81;
const SUBNET: u8 = 0x01;
const PERFORMANCE: u8 = 0x04;
const DIRECTED: u8 = 0x81;
const NODE_INFO: u16 = 0x11;
const PORT_COUNTERS: u16 = 0x12;
const PORT_INFO: u16 = 0x15;
const SM_INFO: u16 = 0x20;

type Mad = [u8; 256];

fn mad(class: u8, method: u8, attribute: u16) -> Mad {
    let mut mad = [0; 256];
    mad[..4].copy_from_slice(&[1, class, 1, method]);
    mad[8..16].copy_from_slice(b"transact");
    mad[16..18].copy_from_slice(&attribute.to_be_bytes());
    mad
}

/// A directed request from the manager's card, through the switch, to the card at its `exit`.
fn directed(method: u8, attribute: u16, exit: u8) -> Mad {
    let mut mad = mad(DIRECTED, method, attribute);
    mad[6..8].copy_from_slice(&[1, 2]);
    mad[32..36].fill(0xff);
    mad[129..131].copy_from_slice(&[1, exit]);
    mad
}

/// A manager's card on the switch's first port, and the card under test on its next two.
struct Subnet {
    manager: Card,
    card: Card,
    device: Device,
    from: Lid,
    packets: Receiver<Vec<u8>>,
    _link: Device,
}

impl Subnet {
    fn new(model: Model, managed: bool) -> Self {
        let fabric = Fabric::with(FabricOptions::new().subnet_manager(managed));
        let (manager, card) =
            (fabric.add(model).unwrap(), fabric.add(CardSpec::new(model).ports(2)).unwrap());
        let (link, device) = (open(&manager), open(&card));
        let (tap, packets) = channel();
        fabric.set_tap(move |packet| _ = tap.send(packet.bytes.to_vec()));
        events(&device);
        Self { manager, card, device, from: link.port(1).unwrap().lid, packets, _link: link }
    }

    fn send(&self, to: u16, route: Option<[u8; 40]>, payload: &[u8]) {
        let general = u8::from(payload[1] & !DIRECTED != 0);
        let route = route.as_ref().map_or(&[][..], |route| route);
        let from = if to == PERMISSIVE { PERMISSIVE } else { self.from.0 };
        let words = (8 + route.len() + 20 + payload.len() + 4) as u16 / 4;
        let kind = [if general == 1 { 0 } else { 0xf0 }, if route.is_empty() { 2 } else { 3 }];
        let local = [kind, to.to_be_bytes(), words.to_be_bytes(), from.to_be_bytes()].concat();
        let transport = [
            0x64,
            0,
            0xff,
            0xff,
            0,
            0,
            0,
            general,
            0,
            0,
            0,
            0,
            0x80 * general,
            general,
            0,
            0,
            0,
            0,
            0,
            general,
        ];
        self.manager.send_packet(1, &[&local, route, &transport, payload].concat()).unwrap();
    }

    /// The last packet on the wire, if it is a response: its headers and its datagram.
    fn response(&self) -> Option<(Vec<u8>, Mad)> {
        let packet = self.packets.try_iter().last()?;
        let (headers, mad) = packet[..packet.len() - 6].split_last_chunk()?;
        Some((headers.to_vec(), *mad)).filter(|(_, mad): &(_, Mad)| mad[3] == RESPONSE)
    }

    fn ask(&self, to: u16, request: &Mad) -> Option<Mad> {
        self.send(to, None, request);
        assert_eq!(self.response(), None, "the card answered without its host");
        self.device.service().unwrap();
        self.response().map(|(_, mad)| mad)
    }

    fn lid(&self) -> u16 {
        self.device.port(1).unwrap().lid.0
    }

    fn end(self) {
        drop(self.device);
        assert_clean(&self.card, "");
    }
}

#[test]
fn a_manager_finds_each_port_by_a_directed_route_and_brings_it_up() {
    for &model in HCR_MODELS {
        let subnet = Subnet::new(model, false);
        for (port, exit) in [(1, 2), (2, 3)] {
            let node = subnet.ask(PERMISSIVE, &directed(GET, NODE_INFO, exit)).unwrap();
            assert_eq!(
                (&node[4..6], &node[8..16], node[64 + 36]),
                (&[0x80, 0][..], &b"transact"[..], port)
            );
            assert_eq!(
                (&node[76..84], node[192 + 2]),
                (&subnet.card.guid().0.to_be_bytes()[..], port)
            );

            for state in [0, 3, 4] {
                let mut request = directed(SET, PORT_INFO, exit);
                request[64..128].copy_from_slice(
                    &subnet.ask(PERMISSIVE, &directed(GET, PORT_INFO, exit)).unwrap()[64..128],
                );
                request[80..84].copy_from_slice(&[0, 40 + port, 0, 9]);
                (request[96], request[97]) = (state, 0);
                assert_eq!(subnet.ask(PERMISSIVE, &request).unwrap()[4..6], [0x80, 0]);
            }
            let info = subnet.device.port(port).unwrap();
            assert_eq!(
                (info.state, info.lid, info.sm_lid),
                (PortState::Active, Lid(40 + u16::from(port)), Lid(9))
            );
            let expected = [PortEvent::LidChanged, PortEvent::SmChanged, PortEvent::Active];
            assert_eq!(events(&subnet.device), expected.map(|event| Event::Port(port, event)));
        }
        subnet.end();
    }
}

#[test]
fn only_what_is_for_the_agents_is_answered_and_the_rings_wrap() {
    for &model in HCR_MODELS {
        let subnet = Subnet::new(model, true);
        let lid = subnet.lid();
        let mut onward = directed(GET, NODE_INFO, 2);
        onward[7] = 3;
        for _ in 0..40 {
            assert_eq!(subnet.ask(lid, &mad(SUBNET, GET, NODE_INFO)).unwrap()[4..6], [0, 0]);
            assert_eq!(subnet.ask(lid, &mad(SUBNET, GET, SM_INFO)).unwrap()[4..6], [0, 0x0c]);
            assert_eq!(subnet.ask(lid, &mad(SUBNET, TRAP_REPRESS, 2)), None);
            assert_eq!(subnet.ask(PERMISSIVE, &onward), None);
        }
        subnet.end();
    }
}

#[test]
fn counters_are_read_on_qp1_with_and_without_a_global_route() {
    for &model in HCR_MODELS {
        let subnet = Subnet::new(model, true);
        let mut request = mad(PERFORMANCE, GET, PORT_COUNTERS);
        request[65] = 1;
        assert_eq!(subnet.ask(subnet.lid(), &request).unwrap()[4..6], [0, 0]);

        let (ours, theirs) = (subnet.device.gid(1, 0).unwrap().unwrap().gid.0, [0xfe; 16]);
        let route = [&[0x60, 0, 0, 0, 0x01, 0x18, 0x1b, 1][..], &theirs, &ours].concat();
        subnet.send(subnet.lid(), route.try_into().ok(), &request);
        subnet.device.service().unwrap();
        let (headers, answer) = subnet.response().unwrap();
        assert_eq!(
            (&headers[16..32], &headers[32..48], &answer[4..6]),
            (&ours[..], &theirs[..], &[0, 0][..])
        );
        subnet.end();
    }
}

#[test]
fn a_trap_of_the_firmware_goes_on_to_the_manager() {
    for &model in HCR_MODELS {
        let mut subnet = Subnet::new(model, true);
        let (port, trap) = (subnet.device.port(1).unwrap(), mad(SUBNET, TRAP, 2));
        subnet.from = Lid(0);
        subnet.send(port.lid.0, None, &trap);
        subnet.device.service().unwrap();
        let packet = subnet.packets.try_iter().last().unwrap();
        let lids = [2, 6].map(|at| Lid(u16::from_be_bytes([packet[at], packet[at + 1]])));
        assert_eq!((lids, &packet[28..284]), ([port.sm_lid, port.lid], &trap[..]));
        subnet.end();
    }
}

#[test]
fn a_thread_that_waits_answers_the_manager_meanwhile() {
    for &model in HCR_MODELS {
        let subnet = Subnet::new(model, true);
        let mut cq = subnet.device.create_cq(1).unwrap();
        subnet.send(subnet.lid(), None, &mad(SUBNET, GET, NODE_INFO));
        assert!(matches!(cq.wait(Duration::from_millis(1)), Err(Error::Timeout { .. })));
        assert!(subnet.response().is_some());
    }
}

#[test]
fn answers_go_on_after_a_flood_and_a_datagram_of_the_wrong_size() {
    for &model in HCR_MODELS {
        let subnet = Subnet::new(model, true);
        let (lid, request) = (subnet.lid(), mad(PERFORMANCE, GET, 1));
        let still_answers = || {
            subnet.device.service().unwrap();
            subnet.response();
            assert!(subnet.ask(lid, &request).is_some());
        };
        (0..100).for_each(|_| subnet.send(lid, None, &request));
        still_answers();
        subnet.send(lid, None, &request[..64]);
        still_answers();
        subnet.send(lid, None, &[request; 2].concat());
        still_answers();
        subnet.end();
    }
}

#[test]
fn a_datagram_that_the_firmware_refuses_is_dropped_and_counted() {
    for &model in HCR_MODELS {
        let subnet = Subnet::new(model, true);
        let (lid, request) = (subnet.lid(), mad(PERFORMANCE, GET, 1));
        let mut count = 0;
        // An answer on QP1 takes three commands: the question, its lane and its P_Key.
        for step in 1..=3 {
            for status in [0x01, 0x02, 0x03, 0x06, 0x30, 0xff] {
                subnet.send(lid, None, &request);
                subnet.card.inject(Fault::CommandStatus { opcode: None, status }, When::Nth(step));
                subnet.device.wait_until_active(1, PATIENCE).unwrap();
                assert_eq!(subnet.response(), None);
                count += 1;
            }
        }
        assert_eq!([1, 2].map(|port| subnet.device.port(port).unwrap().refused_mads), [count, 0]);
        assert!(subnet.ask(lid, &request).is_some());
        subnet.end();
    }
}
