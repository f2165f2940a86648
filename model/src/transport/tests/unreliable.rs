use alloc::vec;
use alloc::vec::Vec;
use core::net::Ipv6Addr;

use bareverbs::layout::Layout;
use bareverbs::{Gid, Lid, Qpn};

use super::rig::*;
use crate::subnet::PortSet;
use crate::switch::Switch;
use crate::transport::Status::*;
use crate::transport::*;
use crate::wire::{Grh, Ipv4};
use crate::{Fault, When};

fn datagram(address: Address, qkey: u32, length: u32) -> SendWqe {
    SendWqe {
        datagram: Datagram { address, qpn: QPN, qkey },
        sges: vec![sge(0, length)],
        ..SendWqe::default()
    }
}

#[test]
fn a_datagram_lands_after_forty_bytes_that_hold_its_routing_header() {
    for medium in Medium::ALL {
        let mut rig = Rig::connected(0, medium, Service::Ud, |_| {});
        let wqe = datagram(rig.address_of(1), QKEY, 256);
        rig.cards[1].expect(0, &[sge(0, 30), sge(30, 266)]);
        rig.cards[0].post_on(
            QPN,
            SendWqe { operation: Operation::SendWithImmediate(9), solicited: true, ..wqe },
        );
        rig.run();
        let (source, front) = (rig.address_of(0), &rig.cards[1].front);
        let got = front.received[0].1.unwrap();
        assert_eq!(
            (got.kind, got.length, got.source_qpn),
            (ReceivedKind::SendWithImmediate(9), 296, QPN)
        );
        assert_eq!(
            (got.solicited, got.grh, got.slid),
            (true, medium != Medium::Local, source.dlid)
        );
        assert_eq!(got.vlan, source.vlan.map(|id| 3 << 13 | id));
        assert_eq!(front.memory[40..296], pattern(0)[..256]);
        match medium {
            Medium::Local => assert_eq!(front.memory[..40], pattern(1)[..40]),
            Medium::RoceIpv4 => assert_eq!(
                Ipv4::read_from(&front.memory[20..]).unwrap().get(Ipv4::SOURCE),
                [192, 0, 2, 1]
            ),
            _ => assert_eq!(
                Grh::read_from(&front.memory).unwrap().get(Grh::SOURCE),
                source.global.unwrap().dgid
            ),
        }
    }
}

#[test]
fn a_datagram_needs_the_receivers_qkey_and_a_controlled_one_means_the_senders() {
    let mut rig = Rig::pair(Service::Ud);
    let address = rig.address_of(1);
    (0..2).for_each(|tag| rig.cards[1].expect(tag, &[sge(0, 296)]));
    rig.cards[0].post_on(QPN, datagram(address, QKEY + 1, 1));
    rig.cards[0].post_on(QPN, datagram(address, 1 << 31, 2));
    rig.run();
    assert_eq!(rig.cards[0].front.sent, [(0, Success); 2]);
    assert_eq!(rig.cards[1].lengths(), [(0, Ok(42))]);
}

#[test]
fn a_burst_of_datagrams_waits_for_credit_and_loses_nothing() {
    let mut rig = Rig::pair(Service::Ud);
    rig.switch.set_queue_depth(2);
    let wqe = datagram(rig.address_of(1), QKEY, 8);
    for tag in 0..500 {
        rig.cards[1].expect(tag, &[sge(0, 48)]);
        rig.cards[0].post_on(QPN, wqe.clone());
    }
    rig.run();
    assert_eq!(rig.cards[1].lengths(), (0..500).map(|tag| (tag, Ok(48))).collect::<Vec<_>>());
}

#[test]
fn a_receive_with_no_room_for_the_routing_header_fails() {
    let mut rig = Rig::pair(Service::Ud);
    let wqe = datagram(rig.address_of(1), QKEY, 8);
    rig.cards[1].expect(0, &[sge(0, 47)]);
    rig.cards[0].post_on(QPN, wqe);
    rig.run();
    assert_eq!(
        (rig.cards[1].lengths(), rig.cards[1].state()),
        (vec![(0, Err(LocalLength))], State::Error)
    );
}

#[test]
fn a_send_error_stops_only_the_send_queue_until_it_is_restarted() {
    for (service, operation, length, status) in [
        (Service::Ud, Operation::Send, 257, LocalLength),
        (Service::Ud, write(0), 8, LocalOperation),
        (Service::Uc, Operation::Read(remote(0)), 8, LocalOperation),
        (Service::Uc, Operation::Send, MEMORY as u32 + 1, LocalProtection),
    ] {
        let mut rig = Rig::pair(service);
        let [back, out] = [0, 1].map(|card| datagram(rig.address_of(card), QKEY, 8));
        rig.cards[0].post_on(QPN, SendWqe { operation, sges: vec![sge(0, length)], ..out.clone() });
        rig.cards[0].post_on(QPN, out.clone());
        rig.run();
        rig.cards.iter_mut().for_each(|card| card.expect(0, &[sge(0, 48)]));
        rig.cards[1].post_on(QPN, back);
        rig.run();
        assert_eq!(rig.cards[0].state(), State::Sqe);
        rig.cards[0].modify(State::Rts, |_| {});
        rig.cards[0].post_on(QPN, out);
        rig.run();
        assert_eq!(rig.cards[0].front.sent, [(0, status), (0, Flushed), (0, Success)]);
        assert!(rig.cards.iter().all(|card| matches!(card.lengths()[..], [(0, Ok(_))])));
    }
}

#[test]
fn an_unreliable_connection_drops_a_damaged_message_and_reuses_its_receive() {
    for lost in 1..=3 {
        let mut rig = Rig::pair(Service::Uc);
        rig.switch.add_fault(PortSet::ALL, Fault::PacketLoss, When::Nth(lost));
        (0..2).for_each(|tag| rig.cards[1].expect(tag, &[sge(0, 700)]));
        rig.cards[0].post(0, Operation::Send, &[sge(0, 600)]);
        rig.cards[0].post(1, Operation::Send, &[sge(1000, 700)]);
        rig.cards[0].post(
            2,
            Operation::Write { remote: Remote { address: 0, key: 0 }, immediate: None },
            &[sge(0, 600)],
        );
        rig.cards[0].post(3, write(700), &[sge(1700, 600)]);
        rig.run();
        assert_eq!(rig.cards[0].front.sent, [0, 1, 2, 3].map(|tag| (tag, Success)));
        assert_eq!(rig.cards[1].lengths(), [(0, Ok(700))]);
        assert_eq!(rig.cards[1].front.memory[..1300], pattern(0)[1000..2300]);
    }
}

#[test]
fn a_multicast_reaches_each_member_once_and_its_sender_unless_blocked() {
    let group = Gid::from("ff12:401b::1".parse::<Ipv6Addr>().unwrap());
    for (medium, block) in
        [(Medium::Global, false), (Medium::Global, true), (Medium::RoceV1, false)]
    {
        let mut rig = Rig::new(Switch::new(0, true), medium, 3);
        let attributes = rig.attributes_toward(0);
        for (card, members) in rig.cards.iter_mut().zip([2, 2, 0]) {
            for (tag, qpn) in (0..).zip([QPN, Qpn(9)]) {
                card.open(qpn, Service::Ud, &attributes);
                (0..2).for_each(|_| card.expect_on(qpn, tag, &[sge(0, 48)]));
                card.front.groups.extend((tag < members).then_some((group, qpn)));
            }
        }
        rig.cards[0].engine.set_block_multicast_loopback(QPN, block);
        let global = Some(Global { dgid: group, ..Global::default() });
        let mut wqe = datagram(
            Address { dlid: Lid(0xc001), global, mac: [0x33; 6], ..Address::default() },
            QKEY,
            8,
        );
        wqe.datagram.qpn = Qpn(0xff_ffff);
        rig.cards[0].post_on(QPN, wqe);
        rig.run();
        let both = [(0, Ok(48)), (1, Ok(48))];
        assert_eq!(rig.cards[0].lengths(), both[usize::from(block)..]);
        assert_eq!((rig.cards[1].lengths(), rig.cards[2].lengths()), (both.to_vec(), vec![]));
    }
}
