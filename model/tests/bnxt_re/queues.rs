//! What the queues do for a driver that makes no mistake.

use bareverbs::Qpn;
use bareverbs::bnxt_re::layout::*;

use crate::driver::*;
use crate::rings::*;

const NETWORKS: [Network; 3] = [Network::V1, Network::V2_IPV4, Network::V2_IPV6];
/// The room that a datagram's receive keeps for the network header.
const GRH: usize = 40;

fn send(length: u32) -> RdmaWqe {
    rdma(WqeOpcode::SEND, (0, 0), length)
}

#[test]
fn data_arrives_on_each_network_while_rings_and_sequence_numbers_wrap() {
    for network in NETWORKS {
        let [mut a, mut b] = End::pair(Shape { network, ..RC });
        for round in 0..3 * CQ_DEPTH {
            let length = 1 + round * 85;
            let bytes: Vec<_> = (0..length).map(|at| (at + round) as u8).collect();
            let opcode = [WqeOpcode::SEND, WqeOpcode::WRITE, WqeOpcode::READ][round as usize % 3];
            let source = if opcode == WqeOpcode::READ { &b } else { &a };
            source.driver.write(source.buffer, &bytes);
            if opcode == WqeOpcode::SEND {
                b.post_receive();
            }
            assert_eq!(a.run(rdma(opcode, b.target(), length), length), SendStatus::OK);
            let received = b.poll().map(|entry| ReceiveCqe(entry.0).get(ReceiveCqe::LENGTH));
            assert_eq!(received, (opcode == WqeOpcode::SEND).then_some(length));
            assert!([&a, &b].iter().all(|end| end.driver.read(end.buffer, bytes.len()) == bytes));
        }
    }
}

#[test]
fn a_datagram_names_its_sender_and_its_network() {
    for network in NETWORKS {
        let [mut a, mut b] = End::pair(Shape { kind: QpKind::UD, network, ..RC });
        a.driver.write(a.buffer, b"hello");
        b.post_receive();
        let header = (SendWqe(send(5).0).with(SendWqe::QKEY, QKEY))
            .with(SendWqe::DESTINATION_QPN, Qpn(b.qpn))
            .with(SendWqe::AH, a.ah);
        assert_eq!(a.run(header, 5), SendStatus::OK);
        let entry = DatagramCqe(b.poll().unwrap().0);
        assert_eq!(entry.get(DatagramCqe::SOURCE_MAC), a.driver.mac);
        assert_eq!(u32::from(entry.get(DatagramCqe::SOURCE_QPN_LOW)), a.qpn);
        assert_eq!(entry.get(DatagramCqe::TRAILER).get(CqeTrailer::NETWORK), network);
        assert_eq!(b.driver.read(b.buffer + GRH as u64, 5), b"hello");
    }
}

#[test]
fn an_atomic_returns_the_old_value() {
    let [mut a, b] = End::pair(RC);
    b.driver.allow_atomics();
    (0..2).for_each(|_| assert_eq!(a.run(fetch_add(b.target(), 7), 8), SendStatus::OK));
    assert_eq!(a.driver.read(a.buffer, 8), 7u64.to_ne_bytes());
    assert_eq!(b.driver.read(b.buffer, 8), 14u64.to_ne_bytes());
}

#[test]
fn sends_that_end_together_share_one_entry() {
    let [mut a, b] = End::pair(RC);
    (0..3).for_each(|_| _ = a.build(rdma(WqeOpcode::WRITE, b.target(), 8), 8));
    a.ring();
    assert_eq!(SendCqe(a.poll().unwrap().0).get(SendCqe::CONSUMER), 3);
    assert_eq!(a.poll(), None);
}

#[test]
fn a_failure_ends_with_a_terminal_entry_and_leaves_the_flush_to_the_driver() {
    let [mut a, mut b] = End::pair(RC);
    a.post_receive();
    a.build(rdma(WqeOpcode::WRITE, (b.buffer, b.key + 1), 8), 8);
    assert_eq!(a.write_to(b.target(), 8), SendStatus::REMOTE_ACCESS);
    let last = TerminalCqe(a.poll().unwrap().0);
    let ended = [TerminalCqe::SEND_CONSUMER, TerminalCqe::RECEIVE_CONSUMER].map(|it| last.get(it));
    assert_eq!((kind(&Cqe(last.0)), ended, a.poll()), (CqeKind::TERMINAL, [1, 0], None));
    let [here, there] = [&mut a, &mut b].map(|end| QpErrorEvent(end.driver.events()[0]));
    assert_eq!(here.get(QpErrorEvent::REQUESTER), RequesterFailure::NAK_ACCESS);
    assert_eq!(there.get(QpErrorEvent::RESPONDER), ResponderFailure::INVALID_KEY);
    assert_eq!([a.state(), b.state()], [QpState::ERROR; 2]);
}

#[test]
fn each_notification_needs_both_an_arm_and_an_enable() {
    let [mut a, b] = End::pair(RC);
    a.ring_cq(DoorbellKind::CQ_ARM_ENABLE);
    for waits_for in [DoorbellKind::CQ_ARM_ALL, DoorbellKind::CQ_ARM_ENABLE] {
        a.post(rdma(WqeOpcode::WRITE, b.target(), 8), 8);
        assert_eq!(a.driver.event_kinds(), []);
        a.ring_cq(waits_for);
        assert_eq!(a.driver.event_kinds(), [EntryKind::CQ]);
        a.poll().unwrap();
        a.ring_cq(DoorbellKind::CQ_ARM_ALL);
    }
}

#[test]
fn a_shared_queue_notifies_once_when_it_falls_below_its_limit() {
    let [mut a, mut b] = End::pair(Shape { shares_receives: true, ..RC });
    (0..4).for_each(|_| _ = b.post_receive());
    b.driver.ring(0, doorbell(DoorbellKind::SRQ_ARM_ENABLE, b.srq, 0, DEPTH));
    b.driver.ring(DOORBELL_PAGE, doorbell(DoorbellKind::SRQ_ARM, b.srq, 3, DEPTH));
    let notifications = [(); 4].map(|()| {
        assert_eq!(a.run(send(8), 8), SendStatus::OK);
        b.driver.events().len()
    });
    assert_eq!(notifications, [0, 1, 0, 0]);
}

#[test]
fn a_resize_ends_the_old_ring_with_a_cut_off() {
    let [mut a, b] = End::pair(RC);
    let (ring, write) = (a.driver.allocate(PAGE), rdma(WqeOpcode::WRITE, b.target(), 8));
    a.post(write, 8);
    let resize = ResizeCq::ZERO.with(ResizeCq::CQ, a.cq).with(ResizeCq::ENTRIES, CQ_DEPTH);
    a.driver.must(Opcode::RESIZE_CQ, resize.with(ResizeCq::ADDRESS, ring));
    a.post(write, 8);
    assert_eq!(a.poll_kinds(), [CqeKind::SEND, CqeKind::CUTOFF]);
    (a.completions, a.polled) = (ring, 0);
    a.ring_cq(DoorbellKind::CQ_CUTOFF_ACK);
    assert_eq!(a.poll_kinds(), [CqeKind::SEND]);
}

#[test]
fn a_full_table_is_no_mistake_and_a_freed_number_comes_back() {
    let [mut a, _] = End::apart(RC);
    let statuses = [(); 14].map(|()| a.driver.status(Opcode::CREATE_QP, a.creation));
    assert_eq!(statuses[12..], [CommandStatus::OK, CommandStatus::NO_RESOURCES]);
    a.driver.must(Opcode::DESTROY_QP, id(a.qpn));
    assert_eq!(a.driver.must(Opcode::CREATE_QP, a.creation), a.qpn);
}
