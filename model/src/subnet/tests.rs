//! A subnet manager on card 0, with hosts that relay datagrams to their agents as Linux does.

use alloc::vec::Vec;

use bareverbs::layout::Layout;
use bareverbs::{Guid, Lid, Qpn};

use super::agent::BadMad;
use super::mad::*;
use super::{PortEvent, PortState};
use crate::switch::Switch;
use crate::transport::tests::rig::{Card, Medium, QKEY, QPN, Rig, sge};
use crate::transport::{Address, Attributes, Datagram, Global, Operation, SendWqe, Service};
use crate::wire::{Bth, Envelope, Frame, Grh, Headers, Lrh, Opcode, PERMISSIVE_LID, Transport};

const SMI: Qpn = Qpn(0x40);

fn subnet(cards: u8) -> Rig {
    let mut rig = Rig::new(Switch::new(0, false), Medium::Local, cards);
    for card in &mut rig.cards {
        card.open(SMI, Service::Smi { port: 1 }, &Attributes::default());
        card.expect_on(SMI, 0, &[sge(0, 296)]);
    }
    rig
}

fn send(card: &mut Card, mad: &Mad, to: Lid) {
    let source = if to == PERMISSIVE_LID { to } else { Lid(0) };
    let envelope = Envelope::local(Lrh::ZERO.with(Lrh::DESTINATION, to).with(Lrh::SOURCE, source));
    let bth = Bth::ZERO.with(Bth::TRANSPORT, Transport::UD).with(Bth::OPCODE, Opcode::SEND_ONLY);
    let mut frame = Frame::default();
    frame.build(&envelope, Headers::new(bth), Mad::SIZE).copy_from_slice(&mad.0);
    // Half of the senders leave no room for the CRC.
    let inline = frame.bytes()[..frame.bytes().len() - 4 * usize::from(mad.is_request())].to_vec();
    card.post_on(
        SMI,
        SendWqe { operation: Operation::Raw { loopback: false }, inline, ..SendWqe::default() },
    );
}

fn take(card: &mut Card) -> Option<(Mad, Lid)> {
    let source = card.front.received.pop()?.1.unwrap().slid;
    card.expect_on(SMI, 0, &[sge(0, 296)]);
    Some((Mad::read_from(&card.front.memory[Grh::SIZE..])?, source))
}

fn exchange(rig: &mut Rig, mut mad: Mad, to: Lid) -> Option<Mad> {
    rig.settle();
    while take(&mut rig.cards[0]).is_some() {}
    if mad.get(Mad::CLASS) == Class::DIRECTED_ROUTE {
        if mad.get(Mad::HOP_COUNT) == 0 {
            return rig.cards[0].port().process_mad(&mut mad.0, true).ok().map(|()| mad);
        }
        mad.set(Mad::HOP_POINTER, 1);
    }
    send(&mut rig.cards[0], &mad, to);
    for _ in 0..2 {
        rig.settle();
        for card in &mut rig.cards {
            match take(card) {
                Some((mut request, source)) if request.is_request() => {
                    card.port().process_mad(&mut request.0, true).ok()?;
                    send(card, &request, source);
                }
                Some((response, _)) => return Some(response),
                None => {}
            }
        }
    }
    None
}

fn request(attribute: Attribute, modifier: u32, value: Option<Data>) -> Mad {
    let mad = Mad::ZERO
        .with(Mad::BASE_VERSION, 1)
        .with(Mad::CLASS_VERSION, 1)
        .with(Mad::CLASS, Class::SUBNET);
    let mad = mad
        .with(Mad::METHOD, value.map_or(Method::GET, |_| Method::SET))
        .with(Mad::ATTRIBUTE, attribute);
    mad.with(Mad::MODIFIER, modifier).with(Mad::DATA, value.unwrap_or([0; 64]))
}

/// Sends a request out of each port of `path` in turn.
fn ask(rig: &mut Rig, path: &[u8], mad: Mad) -> Option<Result<Data, Refusal>> {
    let mut mad =
        mad.with(Mad::CLASS, Class::DIRECTED_ROUTE).with(Mad::HOP_COUNT, path.len() as u8);
    mad = mad.with(Mad::ROUTE_SOURCE, PERMISSIVE_LID).with(Mad::ROUTE_DESTINATION, PERMISSIVE_LID);
    mad.0[Mad::INITIAL_PATH.offset() + 1..][..path.len()].copy_from_slice(path);
    let response = exchange(rig, mad, PERMISSIVE_LID)?;
    assert!(response.get(Mad::RETURNING));
    Some(match response.get(Mad::STATUS) {
        0 => Ok(response.get(Mad::DATA)),
        status => Err(Refusal(status)),
    })
}

fn get(rig: &mut Rig, path: &[u8], attribute: Attribute, modifier: u32) -> Data {
    ask(rig, path, request(attribute, modifier, None)).unwrap().unwrap()
}

fn set(rig: &mut Rig, path: &[u8], attribute: Attribute, modifier: u32, start: &[u8]) {
    let mut value = [0; 64];
    value[..start.len()].copy_from_slice(start);
    ask(rig, path, request(attribute, modifier, Some(value))).unwrap().unwrap();
}

fn set_port(
    rig: &mut Rig,
    path: &[u8],
    port: u32,
    change: impl Fn(PortInfo) -> PortInfo,
) -> Result<PortInfo, Refusal> {
    let old = PortInfo(get(rig, path, Attribute::PORT_INFO, port)).with(PortInfo::STATE, 0);
    let new = change(old.with(PortInfo::PHYSICAL_STATE, 0));
    ask(rig, path, request(Attribute::PORT_INFO, port, Some(new.0))).unwrap().map(PortInfo)
}

/// Three cards with LIDs 2 and 3, 4 and 5, and 6 and 7, around a switch with LID 1.
fn configured() -> Rig {
    let mut rig = subnet(3);
    let cards: [&[u8]; 3] = [&[], &[1, 2], &[1, 3]];
    set_port(&mut rig, &[1], 0, |info| {
        info.with(PortInfo::LID, Lid(1)).with(PortInfo::SM_LID, Lid(2))
    })
    .unwrap();
    set(&mut rig, &[1], Attribute::LINEAR_FORWARDING, 0, &[0xff, 0, 1, 1, 2, 2, 3, 3]);
    set(
        &mut rig,
        &[1],
        Attribute::SWITCH_INFO,
        0,
        &SwitchInfo::ZERO.with(SwitchInfo::LINEAR_TOP, 7).0,
    );
    for state in [PortState::Armed, PortState::Active] {
        for (port, path) in (1..).zip(cards) {
            let next = |info: PortInfo| info.with(PortInfo::STATE, state as u8);
            set_port(&mut rig, path, 1, |info| {
                next(info).with(PortInfo::LID, Lid(2 * port)).with(PortInfo::LMC, 1)
            })
            .unwrap();
            set_port(&mut rig, &[1], port.into(), next).unwrap();
        }
    }
    rig.settle();
    rig
}

#[test]
fn directed_routes_find_the_switch_and_the_cards_behind_it() {
    let mut rig = subnet(3);
    let mut node = |path: &[u8]| {
        let info = NodeInfo(ask(&mut rig, path, request(Attribute::NODE_INFO, 0, None))?.unwrap());
        Some((
            info.get(NodeInfo::NODE_TYPE),
            info.get(NodeInfo::PORTS),
            info.get(NodeInfo::PORT_GUID),
        ))
    };
    assert_eq!(node(&[1]), Some((2, 36, Guid(0x0200_0000_0000_0100))));
    assert_eq!(node(&[1, 3]), Some((1, 1, Guid(0x0002_c903_0000_0031))));
    assert_eq!([node(&[1, 4]), node(&[1, 0]), node(&[1, 200])], [None; 3]);
    let states = [1, 3, 4]
        .map(|port| PortInfo(get(&mut rig, &[1], Attribute::PORT_INFO, port)).get(PortInfo::STATE));
    assert_eq!(states, [2, 2, 1]);
    assert!(get(&mut rig, &[1, 2], Attribute::NODE_DESCRIPTION, 0).starts_with(b"test card\0"));
}

#[test]
fn the_switch_forwards_by_the_tables_that_a_manager_sets() {
    let mut rig = configured();
    assert_eq!(rig.cards[1].front.port_events, [PortEvent::LidChanged, PortEvent::Active]);
    assert_eq!(
        exchange(&mut rig, request(Attribute::PORT_INFO, 0, None), Lid(5))
            .unwrap()
            .get(Mad::STATUS),
        0
    );
    set(&mut rig, &[1], Attribute::MULTICAST_FORWARDING, 0, &[0, 0, 0, 0b1010]);
    let (attributes, dgid) = (rig.attributes_toward(0), bareverbs::Gid([0xff; 16]));
    for card in &mut rig.cards {
        card.open(QPN, Service::Ud, &attributes);
        (0..2).for_each(|tag| card.expect(tag, &[sge(0, 40)]));
        card.front.groups.push((dgid, QPN));
    }
    let group = Address {
        dlid: Lid(0xc001),
        global: Some(Global { dgid, ..Global::default() }),
        ..Address::default()
    };
    for (address, qpn) in [
        (Address { dlid: Lid(5), path_bits: 1, ..Address::default() }, QPN),
        (group, Qpn(0xff_ffff)),
    ] {
        rig.cards[0].post_on(
            QPN,
            SendWqe { datagram: Datagram { address, qpn, qkey: QKEY }, ..SendWqe::default() },
        );
    }
    rig.run();
    let seen = |card: &Card| {
        card.front
            .received
            .iter()
            .map(|it| it.1.map(|it| (it.slid.0, it.path_bits)).unwrap())
            .collect()
    };
    assert_eq!(rig.cards[1..].iter().map(seen).collect::<Vec<Vec<_>>>(), [[(3, 1)], [(2, 0)]]);
}

#[test]
fn a_port_cannot_skip_a_state_and_a_refused_set_changes_nothing() {
    let mut rig = subnet(1);
    let skip = |info: PortInfo| {
        info.with(PortInfo::STATE, PortState::Active as u8).with(PortInfo::LID, Lid(9))
    };
    assert_eq!(set_port(&mut rig, &[], 1, skip), Err(Refusal::INVALID_VALUE));
    assert_eq!((rig.cards[0].port().state(), rig.cards[0].port().lid()), (PortState::Init, Lid(0)));
}

#[test]
fn a_link_that_a_manager_disables_sends_a_trap_and_comes_back_in_init() {
    let mut rig = configured();
    set_port(&mut rig, &[1], 2, |info| info.with(PortInfo::PHYSICAL_STATE, 3)).unwrap();
    assert_eq!(rig.cards[1].front.port_events.last(), Some(&PortEvent::Down));
    set_port(&mut rig, &[1], 2, |info| info.with(PortInfo::PHYSICAL_STATE, 2)).unwrap();
    assert_eq!(rig.cards[1].port().state(), PortState::Init);

    rig.cards[2].port().set_enabled(false);
    rig.settle();
    let (trap, source) = take(&mut rig.cards[0]).unwrap();
    assert_eq!(
        (trap.get(Mad::METHOD), Notice(trap.get(Mad::DATA)).get(Notice::TRAP), source),
        (Method::TRAP, 128, Lid(1))
    );
    let changed = |rig: &mut Rig| {
        SwitchInfo(get(rig, &[1], Attribute::SWITCH_INFO, 0)).get(SwitchInfo::PORT_STATE_CHANGED)
    };
    assert!(changed(&mut rig));
    set(
        &mut rig,
        &[1],
        Attribute::SWITCH_INFO,
        0,
        &SwitchInfo::ZERO.with(SwitchInfo::PORT_STATE_CHANGED, true).0,
    );
    assert!(!changed(&mut rig));
}

#[test]
fn tables_keep_what_is_set_and_the_first_guid_is_read_only() {
    let mut rig = subnet(1);
    set(&mut rig, &[], Attribute::PKEY_TABLE, 1, &[0x00, 0x05]);
    set(&mut rig, &[], Attribute::GUID_INFO, 0, &[7; 16]);
    set(&mut rig, &[], Attribute::SL_TO_VL, 0, &[0x01, 0x23]);
    assert_eq!(get(&mut rig, &[], Attribute::SL_TO_VL, 0)[..2], [0x01, 0x23]);
    assert_eq!(
        ask(&mut rig, &[], request(Attribute::PKEY_TABLE, 2, None)),
        Some(Err(Refusal::INVALID_VALUE))
    );
    assert_eq!(rig.cards[0].front.port_events, [PortEvent::PkeysChanged, PortEvent::GuidsChanged]);
    let port = rig.cards[0].port();
    assert_eq!(
        (port.guid(), &port.gid(1).unwrap().0[8..]),
        (Guid(0x0002_c903_0000_0011), &[7; 8][..])
    );
    // Two limited members of a partition cannot talk.
    assert_eq!(
        [0x8005, 0x0005, 0x7fff, 0x8000].map(|pkey| port.find_pkey(pkey)),
        [Some(32), None, Some(0), None]
    );
}

#[test]
fn an_m_key_is_hidden_from_and_refuses_those_who_lack_it() {
    let mut rig = subnet(1);
    set_port(&mut rig, &[], 1, |info| {
        info.with(PortInfo::M_KEY, 5).with(PortInfo::M_KEY_PROTECTION, 1)
    })
    .unwrap();
    let change = request(Attribute::SL_TO_VL, 0, Some([0; 64]));
    assert_eq!(rig.cards[0].port().process_mad(&mut { change.0 }, true), Err(BadMad));
    assert_eq!(rig.cards[0].port().process_mad(&mut { change.0 }, false), Ok(()));
    assert!(ask(&mut rig, &[], change.with(Mad::M_KEY, 5)).is_some());
    let info = PortInfo(get(&mut rig, &[], Attribute::PORT_INFO, 1));
    assert_eq!((info.get(PortInfo::M_KEY), info.get(PortInfo::M_KEY_VIOLATIONS)), (0, 1));
}

#[test]
fn counters_count_packets_and_words_until_they_are_cleared() {
    let mut rig = subnet(1);
    get(&mut rig, &[1], Attribute::NODE_INFO, 0);
    let mut counters = |method, select| {
        let mut mad = request(Attribute(PerformanceAttribute::PORT_COUNTERS.0), 0, None)
            .with(Mad::METHOD, method);
        mad.set(Mad::CLASS, Class::PERFORMANCE);
        mad.set(Mad::PERFORMANCE_DATA, PortCounters::ZERO.with(PortCounters::SELECT, select).0);
        rig.cards[0].port().process_mad(&mut mad.0, true).unwrap();
        let counters = PortCounters(mad.get(Mad::PERFORMANCE_DATA));
        (
            counters.get(PortCounters::TRANSMITTED_WORDS),
            counters.get(PortCounters::RECEIVED_PACKETS),
        )
    };
    assert_eq!([counters(Method::GET, !0), counters(Method::SET, 1 << 12)], [(72, 1), (0, 1)]);
}

#[test]
fn the_built_in_manager_gives_each_card_the_same_lid_after_every_reset() {
    let mut rig = Rig::new(Switch::new(0, true), Medium::Local, 2);
    rig.cards[1].engine.reset();
    rig.settle();
    assert_eq!((rig.cards[1].port().state(), rig.cards[1].port().lid()), (PortState::Down, Lid(0)));
    rig.cards[1].port().set_enabled(true);
    rig.step();
    for (card, lid) in rig.cards.iter_mut().zip(2..) {
        assert_eq!((card.port().state(), card.port().lid()), (PortState::Active, Lid(lid)));
    }
}

#[test]
fn a_port_that_is_set_down_answers_from_init_with_its_new_lid() {
    let mut rig = configured();
    let down = |info: PortInfo| info.with(PortInfo::STATE, 1).with(PortInfo::LID, Lid(8));
    let info = set_port(&mut rig, &[], 1, down).unwrap();
    assert_eq!((info.get(PortInfo::STATE), info.get(PortInfo::LID)), (2, Lid(8)));
    rig.settle();
    assert_eq!(rig.cards[0].port().state(), PortState::Init);
}

#[test]
fn no_datagram_panics_an_agent() {
    let (mut random, mut answered) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..100 {
        let mut rig = configured();
        for _ in 0..40 {
            let value =
                core::array::from_fn(|_| if random.u8(..4) == 0 { random.u8(..) } else { 0 });
            let modifier = random.u32(..) & [3, 0xff, 0x30_0003, !0][random.usize(..4)];
            let mut mad = request(
                Attribute(random.u16(0x10..0x1c)),
                modifier,
                random.bool().then_some(value),
            );
            if random.u8(..4) == 0 {
                mad.set(Mad::CLASS, Class::DIRECTED_ROUTE);
                mad.0[random.usize(4..8)] = random.u8(..);
                random.fill(&mut mad.0[Mad::INITIAL_PATH.offset()..]);
                send(&mut rig.cards[0], &mad, PERMISSIVE_LID);
            }
            answered +=
                usize::from(exchange(&mut rig, mad, Lid([1, 4][random.usize(..2)])).is_some());
        }
    }
    assert!(answered > 1000, "{answered}");
}
