use alloc::vec;

use bareverbs::{Lid, Mtu, Srqn};

use super::rig::*;
use crate::subnet::PortEvent;
use crate::transport::Status::*;
use crate::transport::*;

const BAD_KEY: u32 = 0xbad;

/// Posts `wqe` between two good writes, and checks that it alone has the error.
#[track_caller]
fn assert_fails(rig: &mut Rig, wqe: SendWqe, status: Status) {
    rig.cards[0].post(0, write(0), &[sge(0, 600)]);
    rig.cards[0].post_on(QPN, SendWqe { tag: 1, ..wqe });
    rig.cards[0].post(2, write(0), &[sge(0, 8)]);
    rig.run();
    assert_eq!(rig.cards[0].front.sent, [(0, Success), (1, status), (2, Flushed)]);
    assert_eq!(rig.cards[0].state(), State::Error);
    assert_eq!(rig.cards[1].front.memory[..600], pattern(0)[..600]);
}

fn request(operation: Operation, sge: Sge) -> SendWqe {
    SendWqe { operation, sges: vec![sge], ..SendWqe::default() }
}

fn add(remote: Remote) -> Operation {
    Operation::FetchAdd { remote, add: 1 }
}

#[test]
fn a_request_that_the_responder_refuses_fails_both_ends_and_changes_nothing() {
    let (bad, end) = (Remote { address: 1024, key: BAD_KEY }, MEMORY as u64 - 300);
    let access = (RemoteAccess, QpEvent::AccessViolation);
    for (operation, length, (status, event)) in [
        (Operation::Write { remote: bad, immediate: None }, 8, access),
        (write(end), 301, access),
        (write(u64::MAX), 2, access),
        (Operation::Read(bad), 8, access),
        (Operation::Read(remote(end)), 301, access),
        (add(bad), 8, access),
        (add(remote(1028)), 8, (RemoteInvalidRequest, QpEvent::InvalidRequest)),
    ] {
        let mut rig = Rig::pair(Service::Rc);
        assert_fails(&mut rig, request(operation, sge(1024, length)), status);
        assert_eq!(
            (rig.cards[1].state(), &rig.cards[1].front.events[..]),
            (State::Error, &[event][..])
        );
        assert!(rig.cards[1].front.memory[600..] == pattern(1)[600..]);
    }
}

#[test]
fn an_empty_read_or_write_needs_no_key() {
    let (mut rig, remote) = (Rig::pair(Service::Rc), Remote { address: 0, key: BAD_KEY });
    rig.cards[0].post(0, Operation::Read(remote), &[]);
    rig.cards[0].post(1, Operation::Write { remote, immediate: None }, &[]);
    rig.run();
    assert_eq!(rig.cards[0].front.sent, [(0, Success), (1, Success)]);
}

#[test]
fn what_the_responder_has_not_enabled_or_has_no_room_for_is_an_invalid_request() {
    type Change = fn(&mut Attributes);
    let cases: [(Operation, Change); 4] = [
        (Operation::Read(remote(0)), |it| it.remote_read = false),
        (add(remote(0)), |it| it.remote_atomic = false),
        (Operation::Read(remote(0)), |it| it.max_reads_in = 0),
        (add(remote(0)), |it| it.max_reads_in = 0),
    ];
    for (operation, change) in cases {
        let mut rig = Rig::connected(0, Medium::Local, Service::Rc, change);
        assert_fails(&mut rig, request(operation, sge(1024, 8)), RemoteInvalidRequest);
    }
    let changes: [Change; 2] = [|it| it.remote_write = false, |it| it.mtu = Mtu::B512];
    for change in changes {
        let mut rig = Rig::pair(Service::Rc);
        rig.cards[1].modify(State::Rts, change);
        rig.cards[0].post(0, write(0), &[sge(0, 600)]);
        rig.run();
        assert_eq!(rig.cards[0].front.sent, [(0, RemoteInvalidRequest)]);
    }
}

#[test]
fn reads_before_a_refused_one_are_answered_first() {
    let mut rig =
        Rig::connected(0, Medium::Local, Service::Rc, |attributes| attributes.max_reads_in = 2);
    (0..4).for_each(|tag| rig.cards[0].post(tag, Operation::Read(remote(0)), &[sge(0, 5000)]));
    rig.run();
    assert_eq!(
        rig.cards[0].front.sent,
        [(0, Success), (1, Success), (2, RemoteInvalidRequest), (3, Flushed)]
    );
}

#[test]
fn memory_that_goes_away_during_a_read_is_an_access_error() {
    let mut rig = Rig::pair(Service::Rc);
    rig.cards[0].post(0, Operation::Read(remote(0)), &[sge(0, 30_000)]);
    rig.step();
    rig.cards[1].front.keys.clear();
    rig.run();
    assert_eq!(rig.cards[0].front.sent, [(0, RemoteAccess)]);
    assert_eq!(rig.cards[1].front.events, [QpEvent::AccessViolation]);
}

#[test]
fn a_local_mistake_fails_in_its_turn_and_spares_the_peer() {
    let bad = Sge { key: BAD_KEY, ..sge(1024, 8) };
    for (wqe, status) in [
        (request(write(1024), bad), LocalProtection),
        (request(Operation::Read(remote(0)), bad), LocalProtection),
        (request(write(1024), sge(MEMORY as u64 - 300, 301)), LocalProtection),
        (request(write(1024), sge(0, (1 << 31) + 1)), LocalLength),
        (request(add(remote(1024)), sge(0, 4)), LocalLength),
        (request(Operation::Raw { loopback: false }, sge(0, 64)), LocalOperation),
        (request(Operation::Local, bad), LocalOperation),
        (request(Operation::LocalInvalidate(BAD_KEY), bad), LocalProtection),
        (SendWqe { fault: Some(WindowBind), ..SendWqe::default() }, WindowBind),
    ] {
        let mut rig = Rig::pair(Service::Rc);
        assert_fails(&mut rig, wqe, status);
        assert_eq!(rig.cards[1].state(), State::Rts);
    }
}

#[test]
fn a_receive_that_cannot_take_its_message_fails_and_the_rest_are_flushed() {
    let bad_write =
        Operation::Write { remote: Remote { address: 0, key: BAD_KEY }, immediate: Some(1) };
    for (operation, length, receive, local, remote) in [
        (Operation::Send, 600, sge(1024, 599), LocalLength, RemoteInvalidRequest),
        (
            Operation::Send,
            8,
            Sge { key: BAD_KEY, ..sge(1024, 8) },
            LocalProtection,
            RemoteOperation,
        ),
        (
            Operation::SendWithInvalidate(BAD_KEY),
            8,
            sge(1024, 8),
            RemoteInvalidRequest,
            RemoteInvalidRequest,
        ),
        (bad_write, 8, sge(1024, 8), LocalAccess, RemoteAccess),
    ] {
        let mut rig = Rig::pair(Service::Rc);
        (0..2).for_each(|tag| rig.cards[1].expect(tag, &[receive]));
        assert_fails(&mut rig, request(operation, sge(0, length)), remote);
        assert_eq!(rig.cards[1].lengths(), [(0, Err(local)), (1, Err(Flushed))]);
        assert_eq!(rig.cards[1].front.events, []);
    }
}

#[test]
fn an_xrc_request_for_an_unknown_queue_is_invalid() {
    let mut rig = Rig::pair(Service::Xrc);
    rig.cards[1].front.shared.insert(Srqn(0), Default::default());
    assert_fails(&mut rig, SendWqe { srqn: Srqn(1), ..SendWqe::default() }, RemoteInvalidRequest);
}

#[test]
fn a_send_with_no_receive_fails_after_its_retries() {
    let mut rig =
        Rig::connected(0, Medium::Local, Service::Rc, |attributes| attributes.rnr_retry = 2);
    let capture = rig.capture();
    assert_fails(&mut rig, SendWqe::default(), RnrRetryExceeded);
    assert_eq!(
        opcodes(&capture)
            .iter()
            .filter(|&&opcode| opcode == crate::wire::Opcode::SEND_ONLY)
            .count(),
        3
    );
    assert_eq!(rig.cards[1].state(), State::Rts);
}

#[test]
fn a_peer_that_does_not_take_our_packets_is_tried_once_more_than_the_retry_count() {
    type Change = fn(&mut Attributes);
    let changes: [Change; 2] = [|it| it.path.address.dlid = Lid(99), |it| it.path.pkey_index = 1];
    for change in changes {
        let mut rig =
            Rig::connected(0, Medium::Local, Service::Rc, |attributes| attributes.retry_count = 3);
        rig.cards[1].modify(State::Rts, change);
        rig.cards[0].post(0, write(0), &[]);
        rig.run();
        assert_eq!(rig.cards[0].front.sent, [(0, RetryExceeded)]);
        assert_eq!((rig.switch.statistics().packets, rig.now), (4, 4 * (4096 << 8)));
    }
}

#[test]
fn a_cut_cable_ends_in_retry_exceeded_with_port_events() {
    let mut rig = Rig::pair(Service::Rc);
    let jack = rig.cards[0].port().jack();
    rig.cards[0].front.port_events.clear();
    rig.switch.set_cable(jack, false);
    (0..2).for_each(|tag| rig.cards[0].post(tag, write(0), &[]));
    rig.run();
    assert_eq!(rig.cards[0].front.sent, [(0, RetryExceeded), (1, Flushed)]);
    rig.switch.set_cable(jack, true);
    rig.run();
    assert_eq!(rig.cards[0].front.port_events, [PortEvent::Down, PortEvent::Active]);
}
