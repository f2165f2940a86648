//! Rings, completions and events.

use std::time::Duration;

use bareverbs::hal::Platform;
use bareverbs::mlx4::layout::*;
use bareverbs::{Gid, Lid, Qpn};
use bareverbs_model::{Fabric, HostOptions, Model, Rule};

use crate::driver::*;
use crate::rings::*;

fn indices(entries: &[Cqe]) -> Vec<u16> {
    entries.iter().map(|entry| entry.get(Cqe::WQE_INDEX)).collect()
}

#[test]
fn rings_of_both_entry_sizes_can_start_just_before_their_indices_wrap() {
    for large in [false, true] {
        let (fabric, first) = (Fabric::new(), u32::MAX - 40);
        let [mut a, mut b] = End::join([first; 2].map(|first| {
            let mut driver = Driver::with(&fabric.add(Model::Mlx4).unwrap(), HostOptions::new());
            driver.bring_up(profile().with(InitHca::CQE_64, large).with(InitHca::EQE_64, large));
            End::new(driver, ServiceType::RC, first)
        }));
        for round in 0..200u8 {
            b.post_receive();
            b.arm(ArmCommand::ANY);
            a.driver.write(a.buffer, [round; 5]);
            assert_eq!(a.run(SendOpcode::SEND, &[&data(a.buffer, 1, KEY).repeat(5)]), None);
            assert_eq!(indices(&b.poll_all()), [(first as u16).wrapping_add(round.into())]);
            assert_eq!(b.driver.read(b.buffer, 5), [round; 5]);
            assert_eq!(b.driver.event_types(), [EventType::COMPLETION]);
        }
    }
}

#[test]
fn a_blueflame_burst_needs_no_doorbell() {
    let [mut a, mut b] = End::pair();
    b.post_receive();
    let control = ControlSegment::ZERO.with(ControlSegment::OPCODE, SendOpcode::SEND);
    let inline = [&0x8000_002c_u32.to_be_bytes()[..], &[7; 44]];
    let burst = a.build(control.with(ControlSegment::BLUEFLAME_QPN, QPN), &inline);
    a.driver.store(UAR_BAR, BLUEFLAME, &burst[..56]);
    assert_eq!(b.poll(), None);
    a.driver.store(UAR_BAR, BLUEFLAME + 56, &burst[56..]);
    assert_eq!(b.poll().unwrap().get(Cqe::BYTE_COUNT), 44);
}

#[test]
fn an_overrun_spares_the_unread_entries() {
    let [mut a, _b] = End::pair();
    (0..1 << LOG_CQ).for_each(|_| a.post(SendOpcode::NOP, &[]));
    assert_eq!(a.driver.event_types(), []);
    a.post(SendOpcode::NOP, &[]);
    let events = a.driver.events();
    assert_eq!(events[0].get(Eqe::CQ_SYNDROME), CqErrorSyndrome::OVERRUN);
    assert_eq!(events[1].get(Eqe::TYPE), EventType::QP_FATAL);
    assert_eq!(indices(&a.poll_all()), Vec::from_iter(0..1 << LOG_CQ));
}

#[test]
fn a_resize_marks_the_old_ring_and_goes_on_in_the_new() {
    let [mut a, _b] = End::pair();
    (0..4).for_each(|_| a.post(SendOpcode::NOP, &[]));
    let ring = a.driver.allocate(PAGE);
    let new = CqContext::ZERO.with(CqContext::MTT_OFFSET, a.driver.list(&[ring]));
    let too_small = new.with(CqContext::LOG_SIZE, 2);
    assert_eq!(a.driver.command(Opcode::MODIFY_CQ, CQN, too_small), Status::BAD_SIZE);
    a.driver.must(Opcode::MODIFY_CQ, CQN, new.with(CqContext::LOG_SIZE, 3));
    a.post(SendOpcode::NOP, &[]);
    let old = a.poll_all();
    assert_eq!(indices(&old[..4]), [0, 1, 2, 3]);
    assert_eq!((old.len(), old[4].get(Cqe::OPCODE)), (5, CqeOpcode::RESIZE));
    (a.cq_ring, a.log_cq) = (ring, 3);
    assert_eq!(indices(&a.poll_all()), [4]);
}

#[test]
fn a_solicited_arm_ignores_other_entries_and_sees_one_that_is_waiting() {
    let [mut a, mut b] = End::pair();
    let mut send = |b: &mut End, solicited| {
        b.post_receive();
        let control = ControlSegment::ZERO.with(ControlSegment::OPCODE, SendOpcode::SEND);
        a.build(control.with(ControlSegment::SOLICITED, solicited), &[]);
        a.ring(UAR, QPN);
        b.driver.event_types()
    };
    b.arm(ArmCommand::SOLICITED);
    assert_eq!(send(&mut b, false), []);
    assert_eq!(send(&mut b, true), [EventType::COMPLETION]);
    assert_eq!(send(&mut b, true), []);
    b.arm(ArmCommand::SOLICITED);
    assert_eq!(b.driver.event_types(), [EventType::COMPLETION]);
}

#[test]
fn moderation_holds_an_event_until_its_count_or_its_period() {
    let [mut a, _b] = End::pair();
    let moderation = CqContext::ZERO.with(CqContext::PERIOD, 50).with(CqContext::MAX_COUNT, 2);
    a.driver.write(a.driver.inbox, moderation);
    let call = a.driver.call(Opcode::MODIFY_CQ, CQN);
    a.driver.run(call.with(CommandRegister::OP_MODIFIER, MODIFY_CQ_MODERATION));
    let releases: [fn(&mut End); 2] =
        [|a| a.post(SendOpcode::NOP, &[]), |a| a.driver.sleep(Duration::from_micros(50))];
    for release in releases {
        a.poll_all();
        a.arm(ArmCommand::ANY);
        a.post(SendOpcode::NOP, &[]);
        assert_eq!(a.driver.event_types(), []);
        release(&mut a);
        assert_eq!(a.driver.event_types(), [EventType::COMPLETION]);
    }
}

#[test]
fn a_receive_that_is_posted_after_a_failure_is_flushed() {
    let [mut a, _b] = End::pair();
    a.driver.must(Opcode::TO_ERR_QP, QPN.0, []);
    a.post_receive();
    a.driver.host.idle();
    assert_eq!(syndrome(&a.poll().unwrap()), Some(Syndrome::FLUSHED));
}

#[test]
fn a_drained_queue_keeps_its_requests_until_it_restarts() {
    let [mut a, _b] = End::pair();
    a.driver.must(Opcode::RTS2SQD_QP, QPN.0 | NOTIFY_DRAINED, QpMailbox::ZERO);
    assert_eq!(a.driver.event_types(), [EventType::SQ_DRAINED]);
    a.post(SendOpcode::NOP, &[]);
    assert_eq!((a.poll(), a.state()), (None, QpState::SQ_DRAINED));
    a.driver.must(Opcode::SQD2RTS_QP, QPN.0, QpMailbox::ZERO);
    assert_eq!(indices(&a.poll_all()), [0]);
}

fn with_srq(order: &[u16]) -> [End; 2] {
    let [a, mut b] = End::apart(ServiceType::RC);
    b.create_srq(SrqContext::ZERO, order);
    b.context = b.context.with(QpContext::HAS_SRQ, true).with(QpContext::SRQN, SRQN);
    End::join([a, b])
}

#[test]
fn a_shared_queue_follows_its_links_and_reports_its_limit_once() {
    let [mut a, mut b] = with_srq(&[0, 3, 1, 2]);
    b.driver.run(b.driver.call(Opcode::ARM_SRQ, SRQN.0).with(CommandRegister::INPUT, 2));
    for expected in [&[][..], &[EventType::SRQ_LIMIT], &[]] {
        assert_eq!(a.run(SendOpcode::SEND, &[]), None);
        assert_eq!(b.driver.event_types(), expected);
    }
    assert_eq!(indices(&b.poll_all()), [0, 3, 1]);
    assert_eq!(a.run(SendOpcode::SEND, &[]), Some(Syndrome::RNR_RETRY_EXCEEDED));
    b.driver.must(Opcode::TO_ERR_QP, QPN.0, []);
    assert_eq!(b.driver.event_types(), [EventType::LAST_WQE]);
}

#[test]
fn a_broken_link_fails_the_shared_queue_and_its_users() {
    let [mut a, mut b] = with_srq(&[0, 4]);
    a.post(SendOpcode::SEND, &[]);
    let expected = [EventType::SRQ_FATAL, EventType::QP_FATAL, EventType::LAST_WQE];
    assert_eq!(b.driver.event_types(), expected);
    assert_eq!(b.driver.broken(), [Rule::BadIndex]);
}

#[test]
fn an_xrc_send_reaches_only_a_shared_queue_of_its_domain() {
    let receiver = Qpn(QPN.0 | XRC_QPN_BIT);
    for (domain, result) in [(1, None), (2, Some(Syndrome::REMOTE_INVALID_REQUEST))] {
        let [mut a, mut b] = End::apart(ServiceType::XRC);
        let srq = SrqContext::ZERO.with(SrqContext::CQN, CQN).with(SrqContext::XRCD, domain);
        b.create_srq(srq, &[0, 1]);
        a.context.set(QpContext::REMOTE_QPN, receiver);
        b.context.set(QpContext::XRCD, 1);
        a.connect(QPN, b.lid());
        b.connect(receiver, a.lid());
        let control = ControlSegment::ZERO.with(ControlSegment::OPCODE, SendOpcode::SEND);
        a.build(control.with(ControlSegment::XRC_SRQN, SRQN), &[]);
        a.ring(UAR, QPN);
        assert_eq!(syndrome(&a.poll().unwrap()), result);
        let arrival = b.poll().map(|entry| (entry.get(Cqe::QPN), entry.get(Cqe::XRC_SRQN)));
        assert_eq!(arrival, result.is_none().then_some((receiver, SRQN)));
    }
}

#[test]
fn a_multicast_reaches_the_members_in_the_table() {
    let group = Gid([0xff; 16]);
    let [mut a, mut b] = End::join(End::apart(ServiceType::UD));
    b.driver.must(Opcode::MGID_HASH, 0, group.0);
    let low_word = COMMAND_REGISTER + CommandRegister::OUTPUT.offset() + 4;
    let hash = b.driver.read_register(low_word);
    let vector = AddressVector::ZERO
        .with(AddressVector::PD, PD)
        .with(AddressVector::HAS_GRH, true)
        .with(AddressVector::DGID, group)
        .with(AddressVector::DLID, Lid(0xc001));
    let datagram = DatagramSegment::ZERO
        .with(DatagramSegment::ADDRESS, vector)
        .with(DatagramSegment::QPN, Qpn(0xff_ffff))
        .with(DatagramSegment::QKEY, QKEY);
    for members in [1, 0] {
        let head = MulticastEntry::ZERO.with(MulticastEntry::GID, group);
        let member = MulticastMember::ZERO.with(MulticastMember::QPN, QPN);
        let entry = [&head.with(MulticastEntry::MEMBERS, members).0[..], &member.0].concat();
        b.driver.must(Opcode::WRITE_MCG, hash, entry);
        b.post_receive();
        assert_eq!(a.run(SendOpcode::SEND, &[&datagram.0, &data(a.buffer, 9, KEY)]), None);
        let arrival = b.poll().map(|entry| (entry.get(Cqe::HAS_GRH), entry.get(Cqe::BYTE_COUNT)));
        assert_eq!(arrival, (members == 1).then_some((true, 49)));
    }
}

#[test]
fn a_full_queue_of_completion_events_is_reported_on_the_other() {
    let [mut a, _] = End::apart(ServiceType::RC);
    let ring = a.driver.allocate(PAGE);
    let one_entry = EqContext::ZERO.with(EqContext::MTT_OFFSET, a.driver.list(&[ring]));
    a.driver.must(Opcode::SW2HW_EQ, EQN + 1, one_entry.with(EqContext::STATE, EqState::FIRED));
    a.driver.must(Opcode::HW2SW_CQ, CQN, []);
    let cq: CqContext = a.driver.load(a.driver.outbox);
    a.driver.must(Opcode::SW2HW_CQ, CQN, cq.with(CqContext::EQN, EQN as u8 + 1));
    a.connect(QPN, Lid(9));
    a.post(SendOpcode::NOP, &[]);
    (0..2).for_each(|_| a.arm(ArmCommand::ANY));
    assert_eq!(a.driver.event_types(), [EventType::EQ_OVERFLOW]);
    assert_eq!(a.driver.broken(), [Rule::EventOverrun]);
}

#[test]
fn only_the_largest_stride_may_start_unstamped() {
    for (log_stride, broken) in [(5, &[Rule::StaleBlock][..]), (6, &[])] {
        let [mut a, _] = End::apart(ServiceType::RC);
        a.context = a.context.with(QpContext::LOG_SQ_STRIDE, log_stride);
        a.context.set(QpContext::LOG_SQ_SIZE, 8 - log_stride);
        a.driver.write(a.slot(0) + WQE_BLOCK as u64, [0; WQE_BLOCK]);
        a.connect(QPN, Lid(9));
        a.post(SendOpcode::NOP, &[&[1; WQE_BLOCK]]);
        assert_eq!(a.driver.broken(), broken);
    }
}
