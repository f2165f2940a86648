use alloc::vec::Vec;

use super::*;
use crate::When;

fn frame(to: u8, from: u8, mark: u8) -> Vec<u8> {
    [&[to; 6][..], &[from; 6], &[0x08, 0x06, mark]].concat()
}

fn bridge<const N: usize>() -> (Switch, [Jack; N]) {
    let mut switch = Switch::new(0, true);
    let jacks = [(); N].map(|()| switch.attach(LinkLayer::Ethernet).unwrap());
    jacks.iter().for_each(|&jack| switch.set_signal(jack, true));
    (switch, jacks)
}

fn marks(switch: &mut Switch, jack: Jack) -> Vec<u8> {
    core::iter::from_fn(|| switch.receive(jack)?.bytes().last().copied()).collect()
}

#[test]
fn the_bridge_floods_until_it_has_learnt_and_never_crosses_to_infiniband() {
    let (mut switch, [a, b, c]) = bridge();
    let other = switch.attach_outside(LinkLayer::InfiniBand).unwrap();
    for (jack, frame) in
        [(a, frame(4, 2, 0)), (b, frame(2, 4, 1)), (a, frame(4, 2, 2)), (a, frame(0xff, 2, 3))]
    {
        assert!(switch.inject(jack, &frame));
    }
    assert_eq!(
        [a, b, c, other].map(|jack| marks(&mut switch, jack)),
        [&[1][..], &[0, 2, 3], &[0, 3], &[]]
    );
}

#[test]
fn each_mishap_does_what_it_says_to_the_nth_packet() {
    for (mishap, expected) in [
        (Fault::PacketLoss, &[0, 2][..]),
        (Fault::PacketDuplication, &[0, 1, 1, 2]),
        (Fault::PacketReordering, &[0, 2, 1]),
        (Fault::PacketCorruption, &[0, 2]),
    ] {
        let (mut switch, [a, b]) = bridge();
        switch.add_fault(PortSet::ALL, mishap, When::Nth(2));
        (0..3).for_each(|mark| assert!(switch.inject(a, &frame(4, 2, mark))));
        assert_eq!(marks(&mut switch, b), expected);
    }
}

#[test]
fn a_held_packet_that_nothing_overtakes_arrives_late() {
    let (mut switch, [a, b]) = bridge();
    switch.add_fault(PortSet::ALL, Fault::PacketReordering, When::Rate(1.0));
    switch.inject(a, &frame(4, 2, 7));
    assert_eq!((switch.step(0), switch.next_deadline()), (false, Some(REORDERING_DELAY)));
    assert!(switch.step(REORDERING_DELAY));
    assert_eq!(marks(&mut switch, b), [7]);
}

#[test]
fn credit_returns_when_frames_are_taken_or_their_link_goes_down() {
    let (mut switch, [a, b]) = bridge();
    switch.set_queue_depth(2);
    assert_eq!([0, 1, 2].map(|mark| switch.inject(a, &frame(4, 2, mark))), [true, true, false]);
    switch.receive(b);
    assert_eq!(switch.credit(a), 1);
    switch.set_cable(b, false);
    assert_eq!(switch.credit(a), 2);
}

#[test]
fn an_outside_wire_that_is_never_read_holds_up_nobody_and_stays_bounded() {
    let (mut switch, [a]) = bridge();
    let wire = switch.attach_outside(LinkLayer::Ethernet).unwrap();
    assert!((0..UNCREDITED_FRAMES + 5).all(|_| switch.inject(a, &frame(4, 2, 0))));
    assert_eq!(
        (marks(&mut switch, wire).len(), switch.statistics().unroutable),
        (UNCREDITED_FRAMES, 5)
    );
}

#[test]
fn the_switch_has_thirty_six_ports() {
    let (mut switch, _) = bridge::<36>();
    assert_eq!(switch.attach(LinkLayer::InfiniBand), None);
}
