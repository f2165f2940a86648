use alloc::vec::Vec;

use bareverbs::Qpn;

use super::rig::*;
use crate::subnet::PortSet;
use crate::switch::Switch;
use crate::transport::Status::{Flushed, Success};
use crate::transport::*;
use crate::{Fault, When};

#[test]
fn illegal_transitions_and_attributes_are_named_and_change_nothing() {
    let mut rig = Rig::new(Switch::new(0, true), Medium::Global, 1);
    let good = rig.attributes_toward(0);
    let engine = &mut rig.cards[0].engine;
    assert_eq!(engine.modify(QPN, State::Init, &good), Err(QpError::Missing));
    engine.create(QPN, Service::Rc, Queues::default()).unwrap();
    assert_eq!(engine.create(QPN, Service::Rc, Queues::default()), Err(QpError::Exists));
    assert_eq!(
        engine.create(Qpn(9), Service::Smi { port: 2 }, Queues::default()),
        Err(QpError::Port)
    );
    assert_eq!(
        engine.modify(QPN, State::Rts, &good),
        Err(QpError::Transition { from: State::Reset, to: State::Rts })
    );
    engine.modify(QPN, State::Init, &good).unwrap();
    let mut bad = [good; 4];
    (bad[0].path.port, bad[1].path.pkey_index, bad[3].alternate) = (0, 40, Some(Path::default()));
    bad[2].path.address.global.as_mut().unwrap().sgid_index = 8;
    let errors = bad.map(|attributes| engine.modify(QPN, State::Rtr, &attributes).unwrap_err());
    assert_eq!(errors, [QpError::Port, QpError::PkeyIndex, QpError::GidIndex, QpError::Port]);
    assert_eq!(engine.state(QPN), Some(State::Init));
}

#[test]
fn a_queue_pair_in_rtr_responds_and_reports_its_first_packet_once() {
    let mut rig = Rig::pair(Service::Rc);
    let attributes = rig.attributes_toward(0);
    for state in [State::Reset, State::Init, State::Rtr] {
        rig.cards[1].engine.modify(QPN, state, &attributes).unwrap();
    }
    (0..2).for_each(|tag| rig.cards[0].post(tag, write(0), &[]));
    rig.run();
    assert_eq!(rig.cards[0].front.sent, [(0, Success), (1, Success)]);
    assert_eq!(rig.cards[1].front.events, [QpEvent::Established]);
}

#[test]
fn draining_finishes_what_has_started_and_holds_the_rest() {
    let mut rig = Rig::pair(Service::Rc);
    rig.switch.add_fault(PortSet::ALL, Fault::PacketLoss, When::Nth(1));
    rig.cards[0].post(0, write(0), &[]);
    rig.settle();
    rig.cards[0].modify(State::Sqd, |attributes| attributes.notify_drained = true);
    rig.cards[0].post(1, write(0), &[]);
    rig.settle();
    assert_eq!(rig.cards[0].state(), State::Draining);
    rig.run();
    assert_eq!(
        (rig.cards[0].state(), &rig.cards[0].front.events[..]),
        (State::Sqd, &[QpEvent::Drained][..])
    );
    assert_eq!(rig.cards[0].front.sent, [(0, Success)]);
    rig.cards[0].modify(State::Rts, |_| {});
    rig.run();
    assert_eq!(rig.cards[0].front.sent, [(0, Success), (1, Success)]);
}

#[test]
fn the_error_state_flushes_everything_in_order_and_what_is_posted_later() {
    let mut rig = Rig::pair(Service::Rc);
    (0..100).for_each(|tag| rig.cards[0].post(tag, Operation::Send, &[]));
    (0..100).for_each(|tag| rig.cards[0].expect(tag, &[]));
    rig.settle();
    rig.cards[0].modify(State::Error, |_| {});
    rig.run();
    rig.cards[0].post(100, Operation::Send, &[]);
    rig.run();
    rig.cards[0].expect(100, &[]);
    assert!(rig.cards[0].engine.any_failed());
    rig.cards[0].engine.recheck_failed(crate::transport::Recheck::Some);
    rig.run();
    assert_eq!(rig.cards[0].front.sent, (0..=100).map(|tag| (tag, Flushed)).collect::<Vec<_>>());
    assert_eq!(
        rig.cards[0].lengths(),
        (0..=100).map(|tag| (tag, Err(Flushed))).collect::<Vec<_>>()
    );
    rig.cards[0].modify(State::Reset, |_| {});
    assert!(!rig.cards[0].engine.any_failed());
}

#[test]
fn a_shared_queue_loses_only_the_receive_in_use_and_hears_of_the_last() {
    let mut rig = Rig::connected(0, Medium::Local, Service::Rc, |attributes| {
        attributes.shared_receives = true
    });
    (0..2).for_each(|tag| rig.cards[1].expect(tag, &[sge(0, 600)]));
    rig.switch.add_fault(PortSet::ALL, Fault::PacketLoss, When::Nth(3));
    rig.cards[0].post(0, Operation::Send, &[sge(0, 600)]);
    rig.settle();
    for _ in 0..2 {
        rig.cards[1].engine.fail(QPN);
        rig.run();
    }
    assert_eq!(rig.cards[1].lengths(), [(0, Err(Flushed))]);
    assert_eq!(rig.cards[1].front.events, [QpEvent::LastWqe]);
}

#[test]
fn a_destroyed_queue_pair_leaves_no_completion_turn_or_timer() {
    let mut rig = Rig::pair(Service::Rc);
    rig.cards[0].post(0, Operation::Send, &[]);
    rig.settle();
    rig.cards[0].post(1, Operation::Send, &[]);
    assert!(rig.cards[0].engine.destroy(QPN).is_some());
    assert_eq!((rig.cards[0].engine.next_deadline(), rig.step()), (None, false));
    assert_eq!(rig.cards[0].front.sent, []);
}

#[test]
fn both_ends_move_to_the_alternate_path_when_the_first_fails() {
    let mut rig = Rig::connected(0, Medium::Local, Service::Rc, |attributes| {
        attributes.alternate = Some(attributes.path)
    });
    rig.cards[0].post(0, write(0), &[]);
    rig.run();
    rig.cards[0].modify(State::Rts, |attributes| attributes.path.address.dlid.0 = 99);
    rig.cards[0].post(1, write(0), &[]);
    rig.run();
    assert_eq!(rig.cards[0].front.sent, [(0, Success), (1, Success)]);
    assert!(rig.cards.iter().all(|card| card.front.events == [QpEvent::PathMigrated]));
}
